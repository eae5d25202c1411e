"""What the check after a restore adds to a resume. Exits with 1 if that is over a fifth."""

import json
import statistics
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress

import numpy as np
from common import Measured, in_new_process, table

from resumable import Run, loop
from resumable._program import resuming

ROUNDS, TARGET = 5, 0.2


def trained(layers, width):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.ones(width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def replay_buffer():
    buffer = deque()
    return lambda: buffer.extend((np.full(8, it / 3), it % 4, it / 7, np.full(8, it / 5)) for it in range(200_000))


def history():
    rows = []
    return lambda: rows.extend({"step": it, "loss": 1 / (it + 1), "name": f"n{it}"} for it in range(400_000))


CASES = {
    "404 MB in a few large tensors, with Adam": lambda: trained(8, 2050),
    "500 small layers, with Adam": lambda: trained(500, 32),
    "A replay deque of 200,000 tuples of arrays": replay_buffer,
    "A list of 400,000 dictionaries": history,
}


def launch(name, directory):
    """The seconds from entering the run to its first new step, and those of them that went to the check."""
    step, stock, checking = CASES[name](), resuming.differences, []

    def timed_check(*arguments, **options):
        start = time.perf_counter()
        found = stock(*arguments, **options)
        checking.append(time.perf_counter() - start)
        return found

    resuming.differences = timed_check
    start = time.perf_counter()
    with suppress(Measured), Run(directory, bar="none", background=False, ignore=["checking", "start"]):
        for number in loop(range(3), save_every=1):
            if number:
                raise Measured
            step()
    return time.perf_counter() - start, sum(checking)


def measure(name):
    with tempfile.TemporaryDirectory() as directory:
        _, *resumes = (in_new_process(__file__, "--launch", name, directory) for _ in range(ROUNDS + 1))
    whole, check = map(statistics.median, zip(*resumes))
    return whole - check, check


if __name__ == "__main__":
    if sys.argv[1:2] == ["--launch"]:
        print(json.dumps(launch(*sys.argv[2:])))
        sys.exit()
    found = {name: measure(name) for name in CASES if not sys.argv[1:] or any(it in name for it in sys.argv[1:])}
    rows = [
        (name, f"{rest * 1e3:,.0f}", f"{check * 1e3:,.0f}", f"{check / rest:.0%}")
        for name, (rest, check) in found.items()
    ]
    table(["State", "The resume without it, ms", "The check, ms", "It adds"], rows)
    sys.exit(any(check > TARGET * rest for rest, check in found.values()))
