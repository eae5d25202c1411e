"""What it costs to keep save points inside epochs, and whether a large trainer keeps them.

The arrays, the copies and the files are real. The length of a step is not: the library's clock is set forward, and
the step waits for a write that would have ended by then.
"""

import argparse
import json
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from common import clocks, in_new_process, table

import resumable
from resumable._loops import meter
from resumable._storage.format import tensor_files

STEPS = 10


class Clock:
    skipped = waited = 0.0

    @classmethod
    def install(cls):
        meter.clock = lambda: time.monotonic() + cls.skipped

    @classmethod
    def let_pass(cls, seconds):
        began = time.perf_counter()
        for writer in (it for it in threading.enumerate() if it.name == "resumable-writer"):
            writer.join(seconds)
        waited = time.perf_counter() - began
        cls.waited += waited
        cls.skipped += max(seconds - waited, 0)


class Disk:
    most = 0

    @classmethod
    def look(cls, folder):
        """At the checkpoints that are whole."""
        sizes = {}
        for manifest in Path(folder).glob("ckpt-*/manifest.json"):
            with suppress(FileNotFoundError):
                sizes |= {it.stat().st_ino: it.stat().st_size for it in manifest.parent.iterdir()}
        cls.most = max(cls.most, sum(sizes.values()))


def layers(megabytes):
    return [np.full(1_000_000, number, np.float32) for number in range(megabytes // 4)]


def slow_down(megabytes_per_second):
    """As a distant bucket is."""
    write = tensor_files.write_arrays

    def write_slowly(arrays, *others):
        time.sleep(sum(array.nbytes for array in arrays.values()) / 1e6 / megabytes_per_second)
        return write(arrays, *others)

    tensor_files.write_arrays = write_slowly


def cost(megabytes, seconds, epochs, speed, is_inner_wrapped):
    Clock.install()
    if speed:
        slow_down(speed)
    weights, inner = layers(megabytes), resumable.loop if is_inner_wrapped else iter
    with tempfile.TemporaryDirectory(dir=".") as folder:
        before = clocks()
        with resumable.Run(folder, bar="none", ignore=["Clock", "Disk"]):
            for _ in resumable.loop(range(epochs)):
                for _ in inner(range(STEPS)):
                    for layer in weights:
                        layer[0] += 1
                    Clock.let_pass(seconds / STEPS)
                    Disk.look(folder)
            wall, cpu, written = clocks() - before
    return {"pause": wall - Clock.waited, "cpu": cpu, "written": written, "disk": Disk.most}


def large(megabytes, form, folder, stop_at):
    """Each epoch begins by reading the whole state."""
    Clock.install()
    weights, done, wrap = layers(megabytes), 0, getattr(resumable, form)
    with suppress(resumable.Stopped), resumable.Run(folder, bar="none", ignore=["Clock", "done", "stop_at"]):
        for epoch in wrap(range(4)):
            rate = float(sum(layer.sum(dtype=np.float64) for layer in weights)) % 7 + 1
            for step, item in enumerate(wrap([rate] * STEPS)):
                for layer in weights:
                    layer[step] += item
                Clock.let_pass(60)
                done += 1
                if epoch * STEPS + step == stop_at:
                    signal.raise_signal(signal.SIGTERM)
    return {"steps": done, "result": [layer[:STEPS].tolist() for layer in weights[::100]]}


def cost_row(megabytes, seconds, epochs, speed=None):
    run = [megabytes, seconds, epochs, speed]
    outer, both = (in_new_process(__file__, "cost", json.dumps([*run, it])) for it in (0, 1))
    pause, cpu = ((both[name] - outer[name]) / (seconds * epochs) for name in ("pause", "cpu"))
    written = [f"{it['written'] / epochs / 1e6:,.1f}" for it in (outer, both)]
    states = [f"{it['disk'] / megabytes / 1e6:.1f}" for it in (outer, both)]
    return (
        f"{megabytes:,} MB" + (f", stored at {speed} MB/s" if speed else ""),
        f"{epochs} of {seconds} s",
        f"{pause:.2%}",
        f"{cpu:.2%}",
        " / ".join(written),
        " / ".join(states),
    )


def large_row(form):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        launches = [(f"{folder}/stopped", 24), (f"{folder}/stopped", -1), (f"{folder}/unbroken", -1)]
        first, second, unbroken = (in_new_process(__file__, "large", json.dumps([2400, form, *it])) for it in launches)
    return f"`{form}`", first["steps"], second["steps"], second["result"] == unbroken["result"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    runs = [(400, 1, 1200), (400, 30, 80), (400, 600, 10), (2400, 600, 10), (400, 500, 1)]
    runs += [(40, 5, 300, 10), (40, 600, 6, 10)]
    header = ["State", "Epochs", "Pause", "CPU", "MB written per epoch", "States on disk"]
    table(header, (cost_row(*it) for it in runs))
    table(["2.4 GB, with", "Steps before SIGTERM", "Steps after", "Identical"], map(large_row, ["loop", "tqdm"]))


if __name__ == "__main__":
    if sys.argv[1:2] in (["cost"], ["large"]):
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
    else:
        main()
