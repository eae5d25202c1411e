"""What large things in scope cost, at one size and at ten times that. Name cases to run only those."""

import json
import pickle
import resource
import statistics
import sys
import tempfile
import time
from collections import deque, namedtuple
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
from common import Measured, clocks, in_new_process, table, timed, wait_for_checkpoint

from resumable import Run, loop

EPOCHS, SAVES = 8, 4
Transition = namedtuple("Transition", "state action reward following done")


class Sample:
    def __init__(self, number):
        self.path, self.label, self.weight = f"images/{number:08d}.jpg", number % 1000, number / 7


class Batches:
    """Three items an epoch, from a source that holds data which does not change."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (len(self.data) for _ in range(3))


class Recorder:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def row(number):
    return {"step": number, "loss": 1 / (number + 1), "rate": 0.1, "split": "train", "best": None, "name": f"n{number}"}


def transition(number, make=np.array):
    return Transition(make([number / 3] * 8), number % 4, number / 7, make([number / 5] * 8), number % 100 == 0)


# Each case gives its data, and what a step does to it.


def objects(count):
    return [Sample(number) for number in range(count)], len


def short_lists(count):
    return [[row(number) for number in range(count // 900)] for _ in range(900)], len


def replay_deque(count):
    return deque(map(transition, range(count)), count), lambda data: data.append(transition(1))


def replay_deque_of_tensors(count):
    import torch

    rows = (transition(number, torch.tensor) for number in range(count))
    return deque(rows, count), lambda data: data.append(transition(1, torch.tensor))


def array_cache(count):
    return {f"key {n}": np.full(16, n / 3) for n in range(count)}, lambda data: data.update({len(data): np.ones(16)})


def history(count):
    return {epoch: row(epoch) for epoch in range(count)}, lambda data: data.update({len(data): row(1)})


def memory_map(megabytes):
    import torch

    with Path("data.bin").open("wb") as file:
        file.truncate(megabytes * 10**6)
    return torch.from_numpy(np.memmap("data.bin", np.uint8, "r")), len


def dict_rows(count):
    return list(map(row, range(count))), lambda data: data.append(row(1))


def dict_rows_in_a_state_dict(count):
    return Recorder(list(map(row, range(count)))), lambda data: data.rows.append(row(1))


def log_file(megabytes):
    log, generator = open("steps.log", "a"), np.random.default_rng(0)
    for _ in range(megabytes):
        log.write(generator.bytes(500_000).hex())
    return [log], lambda data: data[0].write("one more line\n")


CASES = {
    objects: (300_000, 1_000_000, 3_000_000),
    short_lists: (10_000, 100_000),
    replay_deque: (200_000, 2_000_000),
    replay_deque_of_tensors: (20_000, 200_000),
    array_cache: (100_000, 1_000_000),
    history: (400, 4000),
    memory_map: (3000, 30_000),
    dict_rows: (381_000, 3_810_000),
    dict_rows_in_a_state_dict: (381_000, 3_810_000),
    log_file: (300, 3000),
}


def measure(case, size):
    """The start is all that two epochs cost, since each loop looks at the program once after its first item."""
    with Run("imports", bar="none"):
        for _ in loop(range(2)):
            pass
    data, change = case(size)
    source = Batches(data) if change is len else range(3)
    began, epochs, saves, before = time.perf_counter(), [], [], None
    with suppress(Measured), Run("run", every=None, bar="none") as run:
        for epoch in loop(range(EPOCHS + SAVES + 1), "epoch"):
            epochs.append(time.perf_counter())
            for step, _ in enumerate(loop(source, "step")):
                if before is not None:
                    blocked = time.perf_counter() - before[0]
                    wait_for_checkpoint("run", len(saves) + 1)
                    saves.append([blocked, *(clocks() - before)[1:]])
                    before = None
                if len(saves) == SAVES:
                    raise Measured
                change(data)
                if epoch >= EPOCHS and step == 0:
                    run.save()
                    before = clocks()
    found = dict(zip(("blocked", "cpu", "bytes"), np.median(saves[1:], axis=0)))
    found |= {"start": epochs[2] - began, "epoch": statistics.median(np.diff(epochs[2:EPOCHS]))}
    found["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return found | ({"pickle": timed(lambda: pickle.dumps(data))} if case is objects else {})


def rows(names):
    for case, sizes in CASES.items():
        for size in sizes if case.__name__ in names or not names else ():
            found = in_new_process(__file__, "--one", case.__name__, size)
            title = case.__name__.replace("_", " "), f"{size:,}"
            if "error" in found:
                yield *title, found["error"]
                continue
            times = (f"{found[key] * 1e3:,.0f}" for key in ("start", "epoch", "blocked", "cpu"))
            yield *title, *times, f"{found['bytes'] / 1e6:.1f}", f"{found['memory'] / 1e9:.2f}"
            if "pickle" in found:
                yield "one `pickle.dumps` of them", "", "", "", f"{found['pickle'] * 1e3:,.0f}", "", "", ""


if __name__ == "__main__" and sys.argv[1:2] == ["--one"]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(json.dumps(measure(globals()[sys.argv[2]], int(sys.argv[3]))))
elif __name__ == "__main__":
    columns = "start, ms", "an epoch, ms", "a save blocks, ms", "its CPU, ms", "it writes, MB", "peak memory, GB"
    table(["in scope", "size", *columns], rows(sys.argv[1:]))
