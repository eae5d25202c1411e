"""What the benchmarks share."""

import json
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil


def timed(action, repeats=3):
    """The median of the seconds that `action` takes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_new_process(script, *arguments):
    """The JSON on the last line that the script prints, or the last line of its error."""
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr.strip().splitlines()[-1][:100]}
    return json.loads(done.stdout.splitlines()[-1])


def table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def private_memory():
    """Without mapped files, whose pages the system takes back at will."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


class Peak:
    """The most private memory while it is entered."""

    def __init__(self, interval=0.01):
        self._interval = interval

    def __enter__(self):
        self.bytes, self._done = private_memory(), threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self):
        while not self._done.wait(self._interval):
            self.bytes = max(self.bytes, private_memory())

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()


def clocks():
    """Seconds, CPU seconds of all threads, and bytes sent to a disk."""
    written = Path("/proc/self/io").read_text().partition("\nwrite_bytes:")[2].split()[0]
    return np.array([time.perf_counter(), time.process_time(), int(written)])


def wait_for_checkpoint(run, number):
    """Until it is durable. Without a busy wait, which would count as CPU time."""
    deadline = time.monotonic() + 300
    while not Path(run, f"ckpt-{number:08d}", "manifest.json").exists():
        assert time.monotonic() < deadline, f"save {number} was never committed"
        time.sleep(0.005)


class Measured(Exception):
    """Leaves a run without its last save."""
