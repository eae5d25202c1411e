"""A value costs what its storage does, and none is too large to save."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from replaying import assert_exact_through_crashes, assert_goes_on_exactly, attempt, crash, tick
from resumable._storage.format import tensor_files


def test_a_text_over_64_mib_is_saved():
    def trainer(run, loop):
        text = ""
        with run:
            for step in loop(range(2)):
                tick()
                text = text[:3] + "x" * (65 << 20) * (step == 0)
        return text

    crash(trainer, "run", 1)
    assert_goes_on_exactly(trainer, "run", 1)


def test_arrays_that_are_too_many_for_one_file_go_into_several(monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_HEADER_BYTES", 2000)

    def trainer(run, loop):
        counters = [np.zeros(2) for _ in range(99)]
        with run:
            for step in loop(range(3)):
                tick()
                for place, counter in enumerate(counters):
                    counter += step * place
        return np.array(counters).tolist()

    assert_exact_through_crashes(trainer)


VIEWS = {
    "writable windows": lambda data: as_strided(data, (len(data) - 999, 1000), (8, 8)),
    "windows": lambda data: sliding_window_view(data, 1000),
    "reversed windows": lambda data: sliding_window_view(data, 1000, writeable=True)[::-1],
    "a broadcast": lambda data: np.broadcast_to(data, (1000, len(data))),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_costs_what_its_storage_does(kind):
    view_of = VIEWS[kind]

    def trainer(run, loop):
        series, seen = np.arange(20_000.0), []  # 160 kB, and 160 MB in each view
        old, new, alone = view_of(series), view_of(series), view_of(np.ones(20_000))
        with run:
            for epoch in loop(range(2), "epoch"):
                seen.append(old[0].sum())
                for step in loop(range(2), "train"):
                    tick()
                    series += 1
                    seen += [old[step].sum(), new[step].sum(), alone[step].sum(), alone.strides]
                    new, alone = view_of(series[1:]), view_of(series * epoch)
        return seen

    tracemalloc.start()
    try:
        crash(trainer, "run", 3)
        assert_goes_on_exactly(trainer, "run", 3)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert sum(path.stat().st_size for path in Path("run").rglob("*.safetensors")) < 5e6


BUFFER = """
import os, sys, numpy as np, resumable

def megabytes():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")) >> 10

buffer, most, before = np.zeros(128 << 20, "u1"), 0, megabytes()
with resumable.Run("run", bar="none", ignore=["most", "before"]):
    for step in resumable.loop(range(4), save_every=1, stop_at=int(sys.argv[1])):
        buffer[step << 22] = step + 1
        most = max(most, megabytes() - before)
        print(step)
print(buffer.sum(), most)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_untouched_part_of_a_buffer_takes_no_memory():
    def launch(steps):
        return subprocess.check_output([sys.executable, "-c", BUFFER, steps], text=True).split()

    *steps, total, most = launch("3")
    assert (steps, total) == (["0", "1", "2"], "6")
    assert int(most) < 64
    *steps, total, most = launch("9")
    assert (steps, total) == (["3"], "10")
    assert int(most) < 64


class Link:
    def __init__(self, rest):
        self.rest, self.count = rest, 0


class Chain:
    def __init__(self, length):
        self.first = None
        self.grow(length)

    def grow(self, length):
        for _ in range(length):
            self.first = Link(self.first)

    def count(self):
        link, total = self.first, 0
        while link:
            link.count += link.rest is None or total % 2
            link, total = link.rest, total + link.count
        return total

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def lines_run_for_a_chain(length):
    def trainer(run, loop):
        chain = Chain(length)
        with run:
            for step in loop(range(2)):
                tick()
                chain.grow(length * (step == 0))
                chain.count()
        return chain.count()

    def count(frame, event, argument):
        lines[0] += 1
        return count

    lines, before = [0], sys.gettrace()
    sys.settrace(count)
    try:
        crash(trainer, f"run-{length}", 1, ["lines", "lines_run_for_a_chain:lines"])
        result = attempt(trainer, f"run-{length}", ignore=["lines", "lines_run_for_a_chain:lines"])
    finally:
        sys.settrace(before)
    assert result == attempt(trainer, None)
    return lines[0]


def test_the_work_for_a_linked_list_is_linear():
    lines_run_for_a_chain(1)  # fills the caches
    short, middle, long = map(lines_run_for_a_chain, (100, 200, 300))
    assert long - middle < 1.03 * (middle - short)
