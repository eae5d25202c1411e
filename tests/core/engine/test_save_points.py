"""Which loops have save points: the decision as a table, and then the facts as a run gathers them."""

import io
import itertools
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from tqdm import tqdm

import resumable
from harness import Crash
from resumable import Run, Stopped, loop
from resumable._engine.saving import forecast
from resumable._engine.shared import observers
from resumable._engine.shared.save_points import MAX_SIBLINGS, Facts, Obstacle, obstacle
from resumable._loops import counters, meter
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._program.program import Program


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts(), None),
        (Facts(is_top_level=True), None),
        (Facts(is_top_level=True, is_driven_by_for=False), Obstacle.NO_FOR),
        (Facts(is_top_level=True, has_trained=True), Obstacle.SECOND_TOP_LEVEL),
        (Facts(has_trained=True), None),
        (Facts(is_driven_by_for=False, parent_can_save=False), Obstacle.NO_FOR),
        (Facts(parent_can_save=False, lost_past=Obstacle.UNRECORDED), Obstacle.PARENT),
        (Facts(is_guarded=True, lost_past=Obstacle.UNFORESEEN), Obstacle.GUARDED),
        (Facts(is_unexpected=True), Obstacle.UNEXPECTED),
        (Facts(is_parent_leaving=True), Obstacle.LEAVING),
        (Facts(finished_siblings=MAX_SIBLINGS - 1), None),
        (Facts(finished_siblings=MAX_SIBLINGS), Obstacle.TOO_MANY),
        (Facts(lost_past=Obstacle.NO_ROOM), Obstacle.NO_ROOM),
    ],
)
def test_the_decision(facts, expected):
    assert obstacle(facts) is expected


def places():
    """Of every checkpoint, as in "epoch 1, val 2"."""
    store = resumable.Store("run")
    return [", ".join(f"{it.name} {it.index}" for it in store.manifest(name).progress) for name in store.names()]


def saving_run():
    return Run("run", keep=999, background=False, bar="none")


@pytest.mark.parametrize("name", ["epoch", "train", "val", "inner"])
def test_a_signal_in_any_loop_is_answered_within_one_item(name, caplog):
    def work(where, *place):
        if where == name and set(place) == {1}:
            signal.raise_signal(signal.SIGTERM)
        Crash.done.append((where, *place))

    Crash.done = []  # out of discovery's reach
    with pytest.raises(Stopped), Run("run"):
        for epoch in loop(range(3), "epoch"):
            for step in loop(range(3), "train"):
                work("train", epoch, step)
            for task in loop(range(3), "val"):
                for item in loop(range(3), "inner"):
                    work("inner", epoch, task, item)
                work("val", epoch, task)
            work("epoch", epoch)
    assert Crash.done[-1][0] == name and set(Crash.done.pop()[1:]) == {1}
    del Crash.done
    assert places()[-1].endswith(f"{name} 2")
    assert "SIGTERM: waiting to save before the next item of" in caplog.text


def test_a_validation_at_a_fixed_period_is_foreseen_from_its_second_time(monkeypatch, caplog):
    monkeypatch.setattr(forecast, "FEW_STEPS", 0)
    with saving_run():
        for step in loop(range(30), "step"):
            if step % 7 == 6:
                for _ in loop(range(2), "val", save_every=1):
                    pass
    assert sorted({place.partition(",")[0] for place in places() if "val" in place}) == [
        "step 13",
        "step 20",
        "step 27",
    ]
    assert caplog.text.count(Obstacle.UNRECORDED.value) == 1


def test_a_long_loop_of_short_iterations_saves_between_them_and_still_honours_save_every(monkeypatch, caplog):
    scans, scan = itertools.count(), Program.scan
    monkeypatch.setattr(Program, "scan", lambda *given, **named: (next(scans), scan(*given, **named))[1])
    with pytest.raises(Stopped), Run("run", keep=9, bar="none", ignore=["scans", "named"]):
        for step in loop(range(1000), "step"):
            for micro in loop(range(4), "micro", save_every=1002):
                if (step, micro) == (900, 1):
                    signal.raise_signal(signal.SIGTERM)
    assert places() == ["step 250, micro 2", "step 500, micro 4", "step 751, micro 2", "step 901"]
    assert Obstacle.SHORT.value in caplog.text
    assert next(scans) < 60


def test_a_long_validation_among_short_iterations_is_foreseen(monkeypatch):
    monkeypatch.setattr(meter, "clock", lambda: sys.modules[__name__].__dict__["__now"])
    monkeypatch.setitem(globals(), "__now", 0)
    with saving_run() as run:
        for step in loop(range(100), "step"):
            for _ in loop(range(2), "micro"):
                pass
            if step % 30 == 29:
                for _ in loop(range(1), "val"):
                    globals()["__now"] += 60
                    run.save()
    assert places() == ["step 30", "step 59, val 1", "step 89, val 1", "step 100"]


def test_past_the_number_of_siblings(caplog):
    with saving_run():
        for _ in loop(range(1), "epoch"):
            for task in range(MAX_SIBLINGS + 2):
                for _ in loop(range(1), f"task{task}", save_every=1):
                    pass
    # The last save point, the save that makes up for the later loops' `save_every`, and the end.
    assert places()[-3:] == [f"epoch 0, task{MAX_SIBLINGS - 1} 1", "epoch 1", "epoch 1"]
    assert Obstacle.TOO_MANY.value in caplog.text


def test_a_huge_value_that_begins_to_change_late_is_in_the_pasts(caplog):
    def train(crash_at=None):
        forget_earlier_runs()
        scores, seen = np.zeros(20_000), []
        with saving_run():
            for epoch in loop(range(4), "epoch"):
                for item in loop([scores.sum()] * 3, "train", save_every=1):
                    if crash_at == (epoch, len(seen) % 3):
                        raise Crash
                    scores[1] += epoch > 1
                    seen.append(float(item))
        return seen

    for crash_at in (2, 2), (3, 1):
        with pytest.raises(Crash):
            train(crash_at)
        assert places()[-1] == {2: "epoch 2, train 2", 3: "epoch 3, train 1"}[crash_at[0]]
    assert "no save points" not in caplog.text
    assert train() == [0] * 9 + [3] * 3


def test_a_loop_that_cannot_be_foreseen_is_exact_too(caplog):
    class Trainer:
        def __init__(self):
            self.weights, self.seen = np.zeros(20_000), []

        def do_train(self, crash_at):
            for item in loop([self.weights.sum()] * 3, "train", save_every=1):
                if len(self.seen) == crash_at:
                    raise Crash
                self.weights[1] += 1
                self.seen.append(float(item))

    def train(crash_at=None, phase="train"):
        forget_earlier_runs()
        trainer = Trainer()
        with saving_run():
            for _ in loop(range(2), "epoch"):
                getattr(trainer, f"do_{phase}")(crash_at)
        return trainer.seen

    for crash_at in 2, 5:
        with pytest.raises(Crash):
            train(crash_at)
        assert places()[-1] == f"epoch {crash_at // 3}, train 2"
    assert train() == [0, 0, 0, 3, 3, 3]
    assert "no save points" not in caplog.text


def delegating(items):
    yield from items


def timing(items):
    for count, item in enumerate(items):
        began = time.monotonic()
        yield item
        if count % 2:
            print(time.monotonic() - began)


def logging(items):
    count = 0
    try:
        for item in items:
            print("before", count)
            yield item
            count += 1
    finally:
        print("after", count)


def long_wrapper():
    """Its jumps need more than a byte."""
    names = {"__name__": "wrappers"}
    exec("def wrap(items):\n i = 0\n for item in items:\n  yield item\n" + "  i += 1\n" * 99, names)
    return names["wrap"]


def quiet_tqdm(items, **options):
    return tqdm(items, file=io.StringIO(), **options)


def other_bar(name):
    def wrap(items):
        module = pytest.importorskip(name)
        return module.track(items) if name == "rich.progress" else module.Bar(file=io.StringIO()).iter(items)

    return wrap


@pytest.mark.parametrize(
    "wrap",
    [
        quiet_tqdm,
        lambda items: quiet_tqdm(items, disable=True),
        lambda items: delegating(quiet_tqdm(items)),
        delegating,
        logging,
        timing,
        long_wrapper(),
        other_bar("rich.progress"),
        other_bar("progress.bar"),
    ],
)
@pytest.mark.parametrize("counted", ["outside", "inside"])
def test_a_wrapper_that_hands_items_on_keeps_the_save_points(wrap, counted):
    if (wrap, counted) == (timing, "inside"):
        pytest.skip("one `enumerate` directly around another has no save points")

    def train(crash):
        forget_earlier_runs()
        seen = []
        with saving_run():
            for epoch in wrap(loop(range(2), "epoch")):
                items = loop("abc", "train", save_every=1)
                for position, item in enumerate(wrap(items)) if counted == "outside" else wrap(enumerate(items)):
                    if crash and (epoch, item) == (1, "c"):
                        raise Crash
                    seen.append((position, item, crash))
        return seen

    with pytest.raises(Crash):
        train(True)
    assert train(False) == [(i % 3, item, i < 5) for i, item in enumerate("abcabc")]


def skipping(items):
    for item in items:
        if item:
            yield item


def changing(items):
    for item in items:
        item += 1
        yield item


def stopping(items):
    for item in items:
        yield item
        if item > 5:
            break


def doubling(items):
    for item in items:
        for _ in range(2):
            yield item


def leading(items):
    yield -1
    yield from items


def repeating(items):
    for _ in range(2):
        yield from items


@pytest.mark.parametrize("wrap", [skipping, changing, stopping, doubling, leading, repeating])
def test_any_other_wrapper_has_no_save_points_and_the_run_says_so_early(wrap, caplog):
    with saving_run():
        for item in wrap(loop(range(9), save_every=1)):
            assert item < 0 or "put loop() outermost" in caplog.text
    assert places() == []


def test_the_count_of_an_enumerate_is_where_it_is_expected():
    counter = enumerate("ab", 5)
    counters.advance(counter, 10)
    assert list(counter) == [(15, "a"), (16, "b")]


def test_an_observer_hears_of_each_event_in_order(monkeypatch):
    class Listener(observers.Observer):
        def __init__(self, store, history):
            self.note = lambda *event: print(*event, file=log)

        def on_start(self, loops, rank):
            self.note("start", [it.index for it in loops])

        def on_save_point(self, loops):
            return loops[-1].index == 1

        def on_commit(self, name, progress):
            self.note("commit", progress[-1].index)

        def on_end(self, outcome, progress):
            self.note(outcome)

    log = io.StringIO()
    monkeypatch.setattr("resumable._job.StatusFile", Listener)
    for crash in True, False:
        with suppress(Crash), Run("run", discover=False, background=False):
            for item in loop(range(3)):
                if crash and item == 2:
                    raise Crash
    assert log.getvalue().splitlines() == ["start []", "commit 1", "failed", "start [1]", "commit 3", "finished"]
