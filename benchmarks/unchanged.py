"""What `resumable run` costs, beside `python` on the same scripts. Name a function to run only that."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import table

UNCHOSEN = """
import time

class Loss:
    def backward(self):
        pass

def arithmetic():
    start, total = time.perf_counter(), 0
    for number in range(1_000_000):
        total += number % 7
    return time.perf_counter() - start

times = []
for step in range(20):
    times.append(arithmetic())
    Loss().backward()
print(min(times))
"""
TRAINER = """
import time, torch

torch.set_num_threads(1)
loader = torch.utils.data.DataLoader(torch.rand(256 * 200, 250), 256, shuffle=True, num_workers=1)
model = torch.nn.Sequential(torch.nn.Linear(250, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
optimizer = torch.optim.Adam(model.parameters())
start, inside = time.perf_counter(), 0.0
for epoch in range(12):
    for batch in loader:
        begun = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        inside += time.perf_counter() - begun
print([time.perf_counter() - start, inside])
"""
STREAM = """
import os, random, signal, sys

def packed():
    waiting = []
    while True:
        waiting += [random.random() for _ in range(random.randrange(2000))]
        while len(waiting) >= 1000:
            yield waiting[:1000]
            del waiting[:1000]

batches, weight, step = packed(), 0.0, 0
while True:
    weight += sum(next(batches))
    step += 1
    if step == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGTERM)
    if step > int(sys.argv[1]):
        print(step, flush=True)
        os._exit(0)
"""
PYTHON, OURS = [sys.executable], [sys.executable, "-m", "resumable", "run"]


def run(launcher, source, *arguments, folder=None):
    """The seconds that the process takes, and what it prints."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(folder or scratch, "train.py").write_text(source)
        start = time.perf_counter()
        done = subprocess.run([*launcher, "train.py", *arguments], cwd=folder or scratch, capture_output=True)
        return time.perf_counter() - start, json.loads(done.stdout or "null")


def unchosen_loop():
    pairs = [[run(launcher, UNCHOSEN)[1] for launcher in (PYTHON, OURS)] for _ in range(5)]
    theirs, ours = map(min, zip(*pairs))
    yield "A loop that was not chosen, inside one that was", f"{ours * 1e3:.1f} ms, {ours / theirs - 1:+.1%}"


def real_trainer():
    """Whole runs differ by more than 1% from noise alone. So this compares the time spent outside the steps."""
    (_, (whole, plain)), (_, (longer, inside)) = run(PYTHON, TRAINER), run(OURS, TRAINER)
    added = (longer - inside) - (whole - plain)
    yield (
        "A PyTorch trainer, with its last save",
        f"{added:+.2f} s on {whole:.0f} s, {added / whole:+.1%}",
    )


def launching():
    theirs, ours = (statistics.median(run(launcher, "")[0] for _ in range(5)) for launcher in (PYTHON, OURS))
    yield "The launch of an empty script", f"{ours - theirs:+.2f} s"


def resume_at(step):
    with tempfile.TemporaryDirectory() as folder:
        first, _ = run(OURS, STREAM, str(step), folder=folder)
        reruns = [run(OURS, STREAM, str(step), folder=folder) for _ in range(5)]
    assert all(printed == step + 1 for _, printed in reruns)
    return first, statistics.median(seconds for seconds, _ in reruns)


def endless_stream():
    (_, early), (reading, late) = resume_at(10), resume_at(100_000)
    yield (
        "A resume in an endless generator, at item 10 and at item 100,000",
        f"{early:.2f} s and {late:.2f} s; getting there took {reading:.0f} s",
    )


if __name__ == "__main__":
    measures = [globals()[it] for it in sys.argv[1:]] or [unchosen_loop, real_trainer, launching, endless_stream]
    table(["Measure", "Result"], (row for measure in measures for row in measure()))
