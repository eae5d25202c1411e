"""Replayed code sees its past, and a replayed source its own draws."""

import itertools
import random
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import resumable
from harness import Crash
from replaying import Steps, assert_exact_at_every_step, attempt, tick
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._data import tape
from resumable._storage.writing.shelf import Shelf

LARGE = 10_000  # floats: over the size at which an array is no longer copied in any case


def order_by_a_large_array(run, loop):
    scores, seen = np.ones(LARGE), []
    with run:
        for _ in loop(range(3)):
            for index in loop(np.random.choice(LARGE, 3, p=scores / scores.sum())):
                tick()
                scores[index % 2 :: 2] *= 0.1
                seen.append(int(index))
    return seen


def order_by_a_large_list_that_a_property_holds(run, loop):
    class Pool:
        def __init__(self):
            self._items = list(range(2000))

        @property
        def newest(self):
            return self._items[-3:]

    pool, seen = Pool(), []
    with run:
        for _ in loop(range(3)):
            for item in loop(pool.newest):
                tick()
                pool._items.append(item * 7)
                seen.append(item)
    return seen


def a_large_array_that_the_loops_make_and_change(run, loop):
    seen = []
    with run:
        for epoch in loop(range(3)):
            if epoch == 0:
                scores = np.ones(LARGE)
            for item in loop([scores.sum()] * 3):
                tick()
                scores += 1
                seen.append(float(item))
    return seen


def files_above_and_between_the_loops(run, loop):
    weights = np.zeros(LARGE)

    def phase(name):
        Path(f"{name}.txt").write_text(str(weights.sum()))
        for _ in loop(range(2), "phase"):
            tick()
            weights[:] += 1

    with run:
        for epoch in loop(range(2)):
            weights *= 0.5
            for name in "first", "second", "third":
                phase(f"{name}-{epoch}")
    return weights.sum()


def three_levels(run, loop):
    weights, seen = np.zeros(LARGE), []
    with run:
        for _ in loop(range(2)):
            for task in loop([weights.sum(), weights.max()]):
                for item in loop([weights.sum() + task] * 2):
                    tick()
                    weights += 1
                    seen.append(float(item))
    return seen


def validation_inside_a_step(run, loop):
    weights, seen = np.zeros(LARGE), []
    with run:
        for step in loop(range(6)):
            weights += random.random()
            if step % 3 == 2:
                for item in loop([weights.sum()] * 2):
                    tick()
                    seen.append(float(item))
    return seen


def a_loop_left_by_break_and_then_another(run, loop):
    seen = []
    with run:
        for _ in loop(range(2)):
            for item in loop(itertools.count()):
                if item == 2:
                    break
                tick()
            for other in loop(range(item + 1)):
                tick()
                seen.append(other)
    return seen


def a_list_that_grows(run, loop):
    queue = [1, 2]
    with run:
        for item in loop(queue):
            tick()
            if len(queue) < 7:
                queue.append(item + random.randrange(9))
    return queue


def lazily(items, draw):
    pool = list(items)
    while pool:
        yield pool.pop(int(draw() * len(pool)))


def sharing(make_draw, is_nested=True):
    def trainer(run, loop):
        draw, seen = make_draw(), []

        def one_pass():
            for item in loop(itertools.chain(lazily("abcd", draw), lazily("efg", draw))):
                tick()
                seen.append((item, draw()))

        with run:
            for _ in loop(range(2)) if is_nested else range(1):
                one_pass()
        return seen

    return trainer


def a_row_of_a_large_nested_list(run, loop):
    counts, seen = [[0] * 400 for _ in range(5)], []
    with run:
        for _ in loop(range(2)):
            for item in loop([counts[0][0]] * 3):
                tick()
                counts[0][0] += 1
                seen.append(item)
    return seen


def a_loop_without_save_points_that_reads_the_weights(run, loop):
    def doubled(items):
        for item in items:
            yield item * 2

    weights = np.zeros(LARGE)
    with run:
        for epoch in loop(range(3)):
            for item in doubled(loop(range(2), "val")):
                Path(f"{epoch}.txt").write_text(str(weights.sum() + item))
            for _ in loop(range(3), "train"):
                tick()
                weights += 1


def a_guarded_loop(run, loop):
    total = 0
    with run:
        for _ in loop(range(2)):
            if not getattr(run, "replaying", False):
                for item in loop(range(2)):
                    total += item
            for item in loop(range(3)):
                tick()
                total = total * 2 + item
    return total


def a_state_dict_that_holds_only_the_epoch(run, loop):
    class Batches:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            yield from np.random.default_rng(self.epoch).permutation(4).tolist()

        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    data, seen = Batches(), []
    with run:
        for epoch in loop(range(2)):
            for position, item in enumerate(loop(data)):
                if epoch or position > 1:  # it takes two items to tell
                    tick()
                seen.append(item)
    return seen


def outer_items_that_the_inner_loop_changes(run, loop):
    clients = [np.zeros(LARGE), np.ones(LARGE)]
    with run:
        for client in loop(clients):
            for _ in loop(zip("abc", itertools.cycle([1, 2]))):
                tick()
                client += 1
    return [client.sum() for client in clients]


def a_cycle_over_data_that_draws(run, loop):
    class Shuffled:
        def __iter__(self):
            return lazily("abcde", random.random)

    endless, seen = resumable.cycle(Shuffled()), []
    with run:
        for _ in loop(range(8)):
            tick()
            seen.append((next(endless), random.random()))
    return seen


@pytest.mark.parametrize(
    "trainer",
    [
        order_by_a_large_array,
        order_by_a_large_list_that_a_property_holds,
        a_large_array_that_the_loops_make_and_change,
        files_above_and_between_the_loops,
        three_levels,
        validation_inside_a_step,
        a_loop_left_by_break_and_then_another,
        a_list_that_grows,
        a_row_of_a_large_nested_list,
        a_loop_without_save_points_that_reads_the_weights,
        a_guarded_loop,
        a_state_dict_that_holds_only_the_epoch,
        outer_items_that_the_inner_loop_changes,
        a_cycle_over_data_that_draws,
        pytest.param(sharing(lambda: random.random), id="draws from random"),
        pytest.param(sharing(lambda: np.random.rand, is_nested=False), id="draws from numpy, at the top level"),
        pytest.param(sharing(lambda: np.random.default_rng(0).random), id="draws from a generator object"),
    ],
)
def test_exact(trainer):
    assert_exact_at_every_step(trainer)


def test_the_draws_survive_one_resume_after_another():
    trainer = sharing(lambda: random.random, is_nested=False)
    expected = attempt(trainer, None)
    for _ in range(3):
        with pytest.raises(Crash):
            attempt(trainer, "run", 2)
    assert (attempt(trainer, "run"), Steps.ticks) == (expected, 1)


class Steered:
    def __init__(self):
        self.skip, self.unrelated = 0, 0

    def __iter__(self):
        pool = list(range(5))
        while pool:
            yield pool.pop(self.skip % len(pool))


def steering(attribute, is_nested=True):
    def trainer(run, loop):
        source, seen = Steered(), []
        with run:
            for _ in loop(range(2)) if is_nested else range(1):
                for item in loop(source, "train"):
                    tick()
                    setattr(source, attribute, len(seen))
                    seen.append(item)
        return seen

    return trainer


@pytest.mark.usefixtures("without_sources")
def test_an_inner_loop_whose_body_steers_its_source_gives_up_its_save_points(caplog):
    assert_exact_at_every_step(steering("skip"), is_coarse=True)
    assert "the loop's body changes Steered.skip, which its source reads" in caplog.text


def test_steering_is_noticed_though_a_resume_falls_between_the_change_and_the_next_fetch():
    def trainer(run, loop):
        def steered(wheel):
            pool = list(range(6))
            while pool:
                yield pool.pop(wheel[0] % len(pool))

        wheel, seen = [0], []
        with run:
            for _ in loop(range(1)):
                for item in loop(steered(wheel)):
                    tick()
                    wheel[0] += 1
                    seen.append(item)
        return seen

    expected = attempt(trainer, None)
    for _ in range(2):
        with pytest.raises(Crash):
            attempt(trainer, "run", 1)
    assert attempt(trainer, "run") == expected


def test_an_attribute_that_the_source_never_names_does_not_count():
    assert_exact_at_every_step(steering("unrelated"))


@pytest.mark.usefixtures("without_sources")
def test_a_top_level_loop_whose_body_steers_its_source_is_warned_of_and_the_remedy_works():
    with (
        pytest.warns(InexactWarning, match=r"changes Steered.skip.*Loop over a range and fetch in the body\."),
        pytest.raises(Crash),
    ):
        attempt(steering("skip", is_nested=False), "run", 3)

    def mended(run, loop):
        pool, seen = list(range(5)), []
        with run:
            for _ in loop(range(5)):
                tick()
                seen.append(pool.pop(len(seen) % len(pool)))
        return seen

    assert_exact_at_every_step(mended)


def test_a_resume_that_cannot_keep_the_past_for_its_own_saves_goes_on_coarser(monkeypatch, caplog):
    expected = attempt(order_by_a_large_array, None)
    with pytest.raises(Crash):
        attempt(order_by_a_large_array, "run", 4)
    monkeypatch.setattr(Shelf, "keep", Mock(side_effect=MemoryError("no more")))
    assert attempt(order_by_a_large_array, "run") == expected
    assert "no save points in loop" in caplog.text


@pytest.mark.usefixtures("without_sources")
def test_past_the_size_of_the_draws(monkeypatch, caplog):
    monkeypatch.setattr(tape, "MAX_DRAWS_BYTES", 6000)
    assert_exact_at_every_step(sharing(lambda: random.random), is_coarse=True)
    assert "its random draws since the pass began take more than" in caplog.text


class Sample:
    def __init__(self, number):
        self.features = np.full(3, number)


@pytest.mark.parametrize(
    ("source", "other"),
    [
        pytest.param(lambda items: (it for it in items), [9, 1, 2, 3], id="an earlier item of a generator"),
        pytest.param(list, [0, 1, 2, 9], id="a later item of a list"),
        pytest.param(np.array, [0, 1, 2, 9], id="a later item of an array"),
        pytest.param(lambda items: iter([*map(Sample, items)]), [0, 1, 9, 3], id="an array in an object"),
    ],
)
def test_other_data_is_noticed_on_resume(source, other):
    def train(directory, crash):
        with Run(directory, discover=False, background=False):
            for position, _ in enumerate(
                loop(source(range(4) if crash or directory == "same" else other), save_every=2)
            ):
                if crash and position == 2:
                    raise Crash

    for directory in "same", "other":
        with pytest.raises(Crash):
            train(directory, True)
    train("same", False)
    with pytest.raises(ResumeError, match="the data differs"):
        train("other", False)


def test_a_skipped_loop_knows_its_count_and_an_error_in_replayed_code_names_the_remedy():
    def train(crash, is_guarded=False):
        with Run("run") as run:
            for _ in loop(range(1)):
                first = loop(range(3))
                for _ in first:
                    pass
                assert first.index == 3
                if not (is_guarded and run.replaying):
                    Path(".cache").mkdir()  # which no resume undoes
                for item in loop(range(2), save_every=1):
                    if crash and item:
                        raise Crash

    with pytest.raises(Crash):
        train(True)
    with pytest.raises(FileExistsError, match=r"if not run\.replaying"):
        train(False)
    train(False, is_guarded=True)
    assert resumable.load("run").progress[0].index == 1


def test_a_validation_that_goes_by_the_clock_does_not_block_the_resume():
    def trainer(run, loop):
        total = 0
        with run:
            for epoch in loop(range(2)):
                if epoch == 0 or Path("late").exists():
                    for _ in loop(range(2), "val"):
                        pass
                for item in loop(range(3), "train"):
                    tick()
                    total = total * 2 + item
        return total

    expected = attempt(trainer, None)
    with pytest.raises(Crash):
        attempt(trainer, "run", 5)
    Path("late").touch()
    assert (attempt(trainer, "run"), Steps.ticks) == (expected, 1)


@pytest.mark.usefixtures("without_sources")
def test_a_body_that_takes_items_from_the_loops_own_iterator_is_warned_of():
    items = (item for item in range(9))
    with pytest.warns(InexactWarning, match="items is a live iterator"), Run("run"):
        for _ in loop(items):
            next(items, None)


@pytest.mark.parametrize("crash_at", [1, 2, 3])
def test_a_state_dict_that_only_counts_passes_is_not_taken_for_a_position(crash_at):
    def trainer(run, loop):
        class Shuffled:  # a new class each time, as in a new process
            epoch = 0

            def __iter__(self):
                self.epoch += 1
                yield from random.Random(self.epoch).sample(range(9), 4)

            def state_dict(self):
                return {"epoch": self.epoch}

            def load_state_dict(self, state):
                self.epoch = state["epoch"]

        data, seen = Shuffled(), []
        with run:
            for _ in loop(range(2), "epoch"):
                for item in loop(data, "batch"):
                    tick()
                    seen.append(item)
        return seen

    expected = attempt(trainer, None)
    with pytest.raises(Crash):
        attempt(trainer, "run", crash_at)
    assert attempt(trainer, "run") == expected
    assert Steps.ticks == 8 - crash_at
