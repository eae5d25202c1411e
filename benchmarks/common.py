"""What the benchmarks share."""

import json
import statistics
import subprocess
import sys
import threading
import time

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

    def __enter__(self):
        self.bytes, self._done = private_memory(), threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self):
        while not self._done.wait(0.01):
            self.bytes = max(self.bytes, private_memory())

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()
