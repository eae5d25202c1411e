"""What wrapping costs between saves and at a resume, and how the costs grow. Name a function to run only that."""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress

import numpy as np
import torch
from common import table, timed
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import resumable
from resumable import Run, loop


class Crash(Exception):
    pass


def per_item(count=3_000_000):
    def bare():
        start = time.perf_counter()
        for i in tqdm(range(count + 1), file=io.StringIO()):
            if i == count:
                return (time.perf_counter() - start) / count

    def wrapped(items=count, loss=None):
        with tempfile.TemporaryDirectory() as folder, Run(folder, bar="tqdm"):
            start = time.perf_counter()
            if loss is None:
                for i in loop(range(items + 1), file=io.StringIO()):
                    if i == items:
                        return (time.perf_counter() - start) / items
            for i in loop(range(items + 1), file=io.StringIO()):
                resumable.show(loss=loss)
                if i == items:
                    return (time.perf_counter() - start) / items

    theirs, ours = np.min([(bare(), wrapped()) for _ in range(9)], axis=0)  # in turns, since a machine's speed drifts
    shown = min(wrapped(count // 3, torch.ones(())) for _ in range(3)) - ours
    yield "an item", f"{ours * 1e9:.0f} ns, {ours / theirs:.2f}x tqdm's {theirs * 1e9:.0f} ns"
    yield "show(loss=tensor)", f"{shown * 1e6:.2f} µs"


def per_outer_iteration(steps=2000):
    """A model of 50 tensors, with Adam's 150. The whole loop is timed, its first and recorded iterations too."""

    def train(count, wrap):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(25)))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder, Run(folder, bar="none"):
            start = time.perf_counter()
            for step in wrap(range(count + 1)):
                if step == count:
                    return (time.perf_counter() - start) / count
                optimizer.zero_grad()
                for _ in wrap(range(4)):
                    pass

    plain = min(train(steps, lambda items: items) for _ in range(3))
    for name, count in ("a step around 4 micro-batches", steps), ("a recorded iteration", 50):
        yield (
            f"{name}, with 200 tensors in scope",
            f"{(min(train(count, loop) for _ in range(3)) - plain) * 1e3:.2f} ms",
        )


def per_replayed_item(count=20_000):
    def train(source):
        with tempfile.TemporaryDirectory() as folder, Run(folder, bar="none"):
            start = time.perf_counter()
            for i, _ in enumerate(loop(source)):
                if i == count:
                    return (time.perf_counter() - start) / count

    for name, draw in ("draws nothing", int), ("draws", np.random.rand):
        yield f"an item of a generator that {name}", f"{train(draw() for _ in range(count + 1)) * 1e6:.1f} µs"


class Rows(Dataset):
    def __init__(self, count):
        self.data = torch.rand(count, 250)
        self.names = [f"images/{i:07d}.jpg" for i in range(count)]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.data[index] + torch.rand(250)


def real_trainer(epochs=3, steps=300):
    """Whole runs differ by more than 1% from noise alone. So this adds up the time spent between the
    loop bodies, which is all that wrapping can lengthen, and relates the difference to the whole."""
    rows = Rows(1_000_000)

    def train(wrap):
        model = torch.nn.Sequential(torch.nn.Linear(250, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
        optimizer = torch.optim.Adam(model.parameters())
        sampler = torch.utils.data.RandomSampler(range(256 * steps))
        loader, inside, start = DataLoader(rows, 256, sampler=sampler, num_workers=1), 0.0, time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, Run(folder, bar="none") if wrap is loop else nullcontext():
            for _ in wrap(range(epochs)):
                for batch in wrap(loader):
                    begun = time.perf_counter()
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
                    inside += time.perf_counter() - begun
        whole = time.perf_counter() - start
        return whole, whole - inside

    torch.set_num_threads(1)
    (whole, plain), (_, wrapped) = train(lambda items: items), train(loop)
    yield (
        "a trainer with 1 GB and a million names in scope",
        f"{wrapped - plain:+.2f} s on {whole:.0f} s ({(wrapped - plain) / whole:+.1%})",
    )


def resume_time(at):
    def train(folder):
        start = time.perf_counter()
        loader = DataLoader(range(1_000_000), 100, shuffle=True, num_workers=2)
        with suppress(Crash), Run(folder, bar="none") as run:
            for i, _ in enumerate(loop(loader, save_every=at)):
                if i >= at:
                    return time.perf_counter() - start if run.resumed else None

    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        return statistics.median(train(folder) for _ in range(3))


def save_and_resume(size=1 << 22, tensors=200, steps=1000, checkpoints=10):
    def train(folder, state):
        history = []
        with Run(folder, {"state": state}, bar="none", keep=checkpoints, background=False):
            for step in loop(range(steps), save_every=steps // checkpoints):
                history.append(step)

    with tempfile.TemporaryDirectory() as folder:
        state = {f"t{i}": np.ones(size // tensors // 8) for i in range(tensors)}
        return timed(lambda: train(folder, state), 1) + timed(lambda: train(folder, state), 1)


def growth():
    save_and_resume()
    for name, base in {"size": 1 << 24, "tensors": 200, "steps": 100_000, "checkpoints": 10}.items():
        ratio = save_and_resume(**{name: base * 10}) / save_and_resume(**{name: base})
        yield f"ten times the {'bytes' if name == 'size' else name}", f"{ratio:.1f}x the time"


def import_time(statement):
    code = f"import time, numpy; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9))


def rows():
    yield from per_item()
    yield from per_outer_iteration()
    yield from per_replayed_item()
    yield from real_trainer()
    early, late = resume_time(1), resume_time(9000)
    yield "resume at 90% of a million samples", f"{late:.2f} s, {late - early:+.2f} s on its start"
    yield from growth()
    for statement in ("import resumable", "from resumable import Run, loop"):
        yield statement, f"{import_time(statement) * 1e3:.0f} ms beyond NumPy"


if __name__ == "__main__":
    table(["measure", "result"], globals()[sys.argv[1]]() if sys.argv[1:] else rows())
