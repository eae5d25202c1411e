"""Iterators that the loops draw from come back where they stood, wherever they are kept, and nothing is read again."""

import itertools
import random
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import resumable
from harness import Crash
from replaying import (
    Steps,
    assert_exact_at_every_step,
    assert_exact_through_crashes,
    assert_warned_and_refused,
    attempt,
    crash,
    refusal_of,
    tick,
)


def packed(documents, size=3):
    waiting, rng = deque(), np.random.default_rng(0)
    while True:
        random.shuffle(documents)
        for document in documents:
            waiting.extend(document)
            while len(waiting) >= size:
                yield [waiting.popleft() + int(rng.integers(9)) for _ in range(size)]


def documents():
    return [list(range(length, 2 * length)) for length in range(2, 6)]


def noise():
    while True:
        yield random.random()


class Owner:
    def __init__(self):
        self.count, self.items = 0, self.counting()

    def counting(self):
        while True:
            self.count += 1
            yield self.count


def with_a_closure():
    scale = 1
    scaled = map(lambda number: number * scale, itertools.count())  # noqa: C417
    for item in scaled:
        scale += 1
        yield item


def branches():
    ahead, behind = itertools.tee(noise())
    return zip(itertools.islice(ahead, 0, None, 20), behind)


def groups():
    for key, group in itertools.groupby(itertools.count(), lambda number: number // 3):
        for number in group:
            yield key, number


def one_in_two_places():
    shared = noise()
    return map(lambda first, second: first - second, shared, shared)


MAKERS = {
    "tokens in a frame": lambda: packed(documents()),
    "an expression": lambda: (random.random() + number for number in range(99) if number % 3),
    "a method of its holder": lambda: Owner().items,
    "a shared variable": with_a_closure,
    "map and filter": lambda: map(round, filter(lambda number: number > 0.3, noise()), itertools.cycle([2, 3])),
    "zip and enumerate": lambda: enumerate(zip(noise(), itertools.accumulate(noise()))),
    "chain and islice": lambda: itertools.chain(itertools.islice(noise(), 3), itertools.pairwise(noise())),
    "zip_longest": lambda: itertools.zip_longest(itertools.islice(noise(), 2), noise()),
    "tee": branches,
    "groupby": groups,
    "one in two places": one_in_two_places,
}


def drawing(make, where):
    def trainer(run, loop):
        held, seen = SimpleNamespace(items=[make()]), []
        next(held.items[0]) if where == "begun in set-up" else None
        with run:
            for _ in loop(range(2), "epoch"):
                if where == "made each epoch":
                    held.items = [make()]
                for _ in loop(range(3), "train"):
                    tick()
                    seen.append(next(held.items[0]))
        return seen

    return trainer


@pytest.mark.parametrize("where", ["made in set-up", "begun in set-up", "made each epoch"])
@pytest.mark.parametrize("kind", MAKERS)
def test_what_the_body_draws_from_comes_back(kind, where):
    assert_exact_through_crashes(drawing(MAKERS[kind], where))


def working(items):
    """The step is done in the source, so an item that is read again counts as a step that is done again."""
    for item in items:
        tick()
        yield item


@pytest.mark.parametrize("kind", MAKERS)
def test_a_loops_source_is_not_read_again(kind):
    def trainer(run, loop):
        seen = []
        with run:
            for item in loop(working(itertools.islice(MAKERS[kind](), 5)), "train"):
                seen.append(item)
        return seen

    assert_exact_through_crashes(trainer)


def test_nested_sources_and_a_body_that_steers_them():
    def phases(plan):
        while plan.rounds:
            plan.rounds -= 1
            yield random.random()

    def steps(plan):
        for number in range(4):
            if not plan.skips:
                yield number

    def trainer(run, loop):
        plan, seen = SimpleNamespace(rounds=2, skips=False), []
        with run:
            for phase in loop(phases(plan), "epoch"):
                plan.skips = False
                for number in loop(steps(plan), "train"):
                    tick()
                    seen.append(phase + number)
                    plan.skips = len(seen) == 2
                    plan.rounds += len(seen) == 3
        return seen

    assert_exact_at_every_step(trainer)
    assert_exact_through_crashes(trainer)


def test_a_generator_cleans_up_once_and_only_when_the_unbroken_run_does():
    def trainer(run, loop):
        def guarded():
            try:
                yield from itertools.count()
            finally:
                events.append("cleaned")

        events, items = [], guarded()
        next(items)
        with run:
            for epoch in loop(range(2), "epoch"):
                for _ in loop(range(3), "train"):
                    tick()
                    events.append(next(items))
                if epoch:
                    items = None
        return list(events)

    assert_exact_through_crashes(trainer)


def test_a_source_that_cannot_be_saved_is_read_again():
    def locked():
        with threading.Lock():
            yield from (random.random() for _ in range(4))

    def trainer(run, loop):
        seen = []
        with run:
            for _ in loop(range(2), "epoch"):
                for item in loop(locked(), "train"):
                    tick()
                    seen.append(item)
        return seen

    assert_exact_at_every_step(trainer)


def test_one_that_cannot_be_rebuilt_is_told_of_and_refused():
    def locked():
        with threading.Lock():
            yield from itertools.count()

    assert_warned_and_refused(drawing(locked, "begun in set-up"), "stands inside `with` and a lock")


def test_other_arguments_are_refused():
    crash(drawing(lambda: packed(documents()), "made in set-up"), "run", 3)
    refusal_of(drawing(lambda: packed(documents(), 4), "made in set-up"), "run", r"items\[0\].size differs")


def test_data_that_only_the_loops_generator_holds_is_not_saved(tmp_path):
    def rows(table):
        yield from table

    def trainer(run, loop):
        with run:
            for _ in loop(rows(np.ones((4, 500_000))), "train"):
                tick()

    with pytest.raises(Crash):
        attempt(trainer, "run", 2)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 100_000
    attempt(trainer, "run")
    assert Steps.ticks == 2


def handed_on(items):
    yield from items


@pytest.mark.parametrize("through", [iter, enumerate, handed_on])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_bar_that_next_draws_from_goes_on_with_its_count(through, is_kept):
    def trainer(run, loop):
        seen = []
        with run:
            for _ in loop(range(2), "epoch"):
                bar = resumable.tqdm(random.sample(range(9), 4))
                items, bar = through(bar), bar if is_kept else None
                for _ in loop(range(4), "train"):
                    tick()
                    seen.append((bar and bar.n, next(items), bar and bar.n))
        return seen

    assert_exact_at_every_step(trainer)
    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize("between", [lambda bar: bar, enumerate, handed_on])
def test_a_loop_over_a_bar_gets_every_item(between):
    def trainer(run, loop):
        seen = []
        with run:
            for _ in loop(range(2), "epoch"):
                for item in loop(between(resumable.tqdm(random.random() for _ in range(3))), "train"):
                    tick()
                    seen.append((item, random.random()))
        return seen

    assert len(attempt(trainer, "unbroken")[0]) == 6
    assert_exact_at_every_step(trainer)
