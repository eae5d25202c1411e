"""What the journal of files adds to a step, and how it grows with the number of files."""

import os
import resource
import sys
import tempfile
import time
from contextlib import chdir, nullcontext
from pathlib import Path

from common import in_new_process, table

import resumable

ROUNDS = 3


def steps_of(name):
    if name == "writes nothing: empty":
        return 1_000_000, lambda step: None
    if name == "writes nothing: a small PyTorch step":
        import torch

        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
        optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(8, 16)
        return 2000, lambda step: (optimizer.zero_grad(), model(batch).sum().backward(), optimizer.step())
    if name == "appends a row to an open file, and flushes":
        log = open("log.csv", "a")
        return 10_000, lambda step: print(step, 0.5, file=log, flush=True)
    if name == "opens a log, and appends a row":
        return 5000, append
    if name == "writes a new file of 1 kB":
        return 5000, lambda step: Path(f"{step}.bin").write_bytes(bytes(1000))
    return 5000, lambda step: Path("latest.bin").write_bytes(bytes(1000))


STEPS = [
    "writes nothing: empty",
    "writes nothing: a small PyTorch step",
    "appends a row to an open file, and flushes",
    "opens a log, and appends a row",
    "writes a new file of 1 kB",
    "writes over a file of 1 kB",
]


def append(step):
    with open("log.csv", "a") as log:
        print(step, 0.5, file=log)


def seconds_per_step(name, is_wrapped):
    count, do = steps_of(name)
    with resumable.Run("run", bar="none") if is_wrapped else nullcontext():
        for step in resumable.loop(range(count + 11)) if is_wrapped else range(count + 11):
            if step == 10:  # past the rehearsal
                began = time.perf_counter()
            elif step == count + 10:
                return (time.perf_counter() - began) / count
            do(step)


def many_files(count):
    """With a save after every 5,000. Returns the seconds, the peak memory and the journal's largest size."""
    began, largest = time.process_time(), 0
    with resumable.Run("run", bar="none", background=False):
        for step in resumable.loop(range(count), save_every=5000):
            Path(f"{step}.bin").write_bytes(b"x")
            if step % 5000 == 4999:
                largest = max(largest, sum(it.stat().st_size for it in Path("run").glob("resumable-journal/**/*")))
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, largest


def main():
    rows = []
    for name in STEPS:  # each in a process of its own, since the audit hook stays
        rounds = [[in_new_process(__file__, "step", name, way) for way in ("plain", "wrapped")] for _ in range(ROUNDS)]
        plain, wrapped = (min(times) * 1e6 for times in zip(*rounds))
        rows.append((name, f"{plain:.2f}", f"{wrapped:.2f}"))
    table(["A step that", "Unwrapped, µs", "Wrapped, µs"], rows)
    rows = []
    for count in (25_000, 50_000, 100_000):
        seconds, peak, largest = in_new_process(__file__, "files", count)
        rows.append((f"{count:,}", f"{seconds:.1f}", peak, f"{largest / 1e6:.1f}"))
    table(["Files", "CPU, s", "Peak memory, MB", "Largest journal, MB"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            is_step = sys.argv[1] == "step"
            result = (
                seconds_per_step(sys.argv[2], sys.argv[3] == "wrapped") if is_step else many_files(int(sys.argv[2]))
            )
        os.write(1, f"{list(result) if isinstance(result, tuple) else result}\n".encode())
