"""An object comes back by its attributes, or belongs to its own `load_state_dict`, and never gets both in turn."""

import hashlib
import random
import socket
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import resumable
from harness import Crash
from replaying import (
    Steps,
    assert_exact_at_every_step,
    assert_exact_through_crashes,
    attempt,
    epochs_of,
    printed_ignore,
    tick,
)
from resumable import InexactWarning, ResumeError, Run

pytestmark = pytest.mark.usefixtures("without_sources")


class Digest:
    """A subclass keeps the hasher in some other way: `put` stores one, and `get` finds it."""

    def __init__(self):
        self.load_state_dict(b"")

    def put(self, hasher):
        self.held = hasher

    def get(self):
        return self.held

    def update(self):
        self.fed += b"x"
        self.get().update(b"x")
        return self.get().hexdigest()

    def state_dict(self):
        return self.fed

    def load_state_dict(self, fed):
        self.fed = fed
        self.put(hashlib.md5(fed))


class InANewObject(Digest):
    def put(self, hasher):
        self.held = SimpleNamespace(hasher=hasher)

    def get(self):
        return self.held.hasher


class InTheSameObject(InANewObject):
    def __init__(self):
        self.held = SimpleNamespace(forgotten=0)
        super().__init__()

    def put(self, hasher):
        self.held.hasher = hasher

    def update(self):
        self.held.forgotten += 1
        return super().update(), self.held.forgotten


class InNewContainers(Digest):
    def put(self, hasher):
        self.held = {"hashers": [(hasher,)]}

    def get(self):
        return self.held["hashers"][0][0]


class InALongList(Digest):
    def __init__(self):
        self.held = [SimpleNamespace(hasher=None) for _ in range(2000)]
        super().__init__()

    def put(self, hasher):
        self.held[7].hasher = hasher

    def get(self):
        return self.held[7].hasher


class InASubclassOfDict(Digest, dict):
    pass


class RenewedAtEachStep(InNewContainers):
    def update(self):
        self.load_state_dict(self.fed)
        return super().update()


class Stream:
    def __init__(self):
        self.load_state_dict(b"")

    def update(self):
        self.taken += 1
        return next(self.items)

    def state_dict(self):
        return b"x" * self.taken

    def load_state_dict(self, state):
        self.taken, self.items = len(state), (item for item in range(len(state), 99))


class LeavesWorkPending(Stream):
    def update(self):
        if self.items is None:
            self.items, self.skip = (item for item in range(self.skip, 99)), 0
        return super().update()

    def load_state_dict(self, state):
        self.taken, self.skip, self.items = len(state), len(state), None


class RewindsAHelper(Stream):
    def __init__(self):
        self.rng = random.Random()
        super().__init__()

    def shuffled(self, skip):
        yield from self.rng.sample(range(99), 99)[skip:]

    def load_state_dict(self, state):
        self.rng.seed(0)
        self.taken, self.items = len(state), self.shuffled(len(state))


class SkipsThroughItsGenerator(Stream):
    """Its load is right for an object that has just been made, as in a hand-written resume."""

    def __init__(self):
        self.rng = random.Random(0)
        super().__init__()

    def endless(self):
        while True:
            yield from self.rng.sample(range(99), 4)

    def load_state_dict(self, state):
        self.taken, self.items = len(state), self.endless()
        for _ in state:
            next(self.items)


class SkipsThroughItsFile(SkipsThroughItsGenerator):
    def __init__(self):
        Path("numbers").write_text("\n".join(map(str, range(99))))
        self.file = open("numbers")
        super().__init__()

    def __del__(self):
        self.file.close()

    def endless(self):
        while True:
            yield self.file.readline()


class MovesItsCursor(Stream):
    def __init__(self):
        self.taken, self.cursor, self.items = 0, 0, self.endless()

    def endless(self):
        while True:
            self.cursor += 3
            yield self.cursor

    def load_state_dict(self, state):
        self.taken = len(state)
        for _ in state:
            next(self.items)


class CatchesUp(Stream):
    def __init__(self):
        self.taken, self.items = 0, (item for item in range(99))

    def load_state_dict(self, state):
        while self.taken < len(state):
            self.update()


class ForgetsWithoutRebuilding(Stream):
    def update(self):
        self.taken += 1
        self.window.append(self.taken)
        return sum(self.window)

    def load_state_dict(self, state):
        self.taken, self.window = len(state), deque(maxlen=3)


class ReadsItsEpoch(Stream):
    """Its state has the epoch, which its load uses but forgets to set."""

    def __init__(self):
        self.epoch = 0
        super().__init__()

    def update(self):
        if self.taken == 2:
            self.epoch += 1
            self.load_state_dict((0, self.epoch))
        return super().update()

    def state_dict(self):
        return self.taken, self.epoch

    def load_state_dict(self, state):
        self.taken = state[0] if state else 0
        self.items = (item for item in range(10 * self.epoch + self.taken, 99))


class ClosesItsHelper:
    def __init__(self):
        self.helper = SimpleNamespace(taken=0, pool=ThreadPoolExecutor(1))

    def update(self):
        self.helper.taken += 1
        return self.helper.pool.submit(abs, self.helper.taken).result()

    def state_dict(self):
        return self.helper.taken

    def load_state_dict(self, taken):
        self.helper.pool.shutdown()
        self.helper = SimpleNamespace(taken=taken, pool=ThreadPoolExecutor(1))


class MakesItsParts(Stream):
    def update(self):
        return self.parts[0].update()

    def state_dict(self):
        return self.parts[0].state_dict()

    def load_state_dict(self, state):
        self.parts = [LeavesWorkPending()]
        self.parts[0].load_state_dict(state)


class LoadsItsParts(MakesItsParts):
    def __init__(self):
        self.parts = [Stream()]

    def update(self):
        self.parts.append(Stream())
        return [part.update() for part in self.parts]

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states):
        for part, state in zip(self.parts, states):
            part.load_state_dict(state if isinstance(state, bytes) else b"")


@pytest.mark.parametrize("is_reset", [False, True], ids=["kept", "reset in each epoch"])
@pytest.mark.parametrize(
    "kind",
    [
        Digest,
        InANewObject,
        InNewContainers,
        InALongList,
        InASubclassOfDict,
        RenewedAtEachStep,
        Stream,
        LeavesWorkPending,
        ForgetsWithoutRebuilding,
        MakesItsParts,
    ],
)
def test_what_load_state_dict_rebuilds_stays(kind, is_reset):
    def trainer(run, loop):
        holder, readings = kind(), []
        with run:
            for epoch in loop(range(3), "epoch"):
                if is_reset:
                    holder.load_state_dict(b"x" * epoch)
                for _ in loop(range(3), "train"):
                    tick()
                    readings.append(holder.update())
        return readings

    # A part that the loops made has no set-up value, which would show that `skip` holds only pending work.
    ignore = ["holder.parts[0].skip"] if kind is MakesItsParts and is_reset else []
    assert_exact_at_every_step(trainer, ignore=ignore)
    assert_exact_through_crashes(trainer, ignore)


@pytest.mark.parametrize("kind", [SkipsThroughItsGenerator, SkipsThroughItsFile, MovesItsCursor, CatchesUp])
def test_a_load_that_skips_forward_does_so_once(kind):
    assert_exact_at_every_step(epochs_of(kind))
    assert_exact_through_crashes(epochs_of(kind))


def test_a_load_that_would_close_a_helper_is_not_called():
    assert_exact_at_every_step(four_updates_of(ClosesItsHelper))


class DropsItsBuffer(Stream):
    def update(self):
        self.buffer = self.buffer or [super().update()] * 2
        return self.buffer.pop()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.buffer = []


class KeepsItsBuffer(DropsItsBuffer):
    def state_dict(self):
        return super().state_dict(), self.buffer

    def load_state_dict(self, state):
        super().load_state_dict(state and state[0])
        self.buffer = list(state[1]) if state else []


class Skipping(Stream):
    def load_state_dict(self, state):
        super().load_state_dict(state + state)


class NamesItsGeneratorInVain(CatchesUp):
    def load_state_dict(self, state):
        assert self.items
        self.taken = len(state)


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (DropsItsBuffer, "holder.buffer"),
        (RewindsAHelper, "holder.rng"),
        (InTheSameObject, "holder.held.forgotten"),
        (LoadsItsParts, "holder"),
        (ReadsItsEpoch, "holder"),
        (Skipping, "holder"),
        (NamesItsGeneratorInVain, "holder.items"),
    ],
)
def test_a_load_that_does_not_bring_back_what_was_saved_is_refused(kind, path):
    with pytest.raises(Crash):
        attempt(four_updates_of(kind), "run", crash_at=3)
    with pytest.raises(ResumeError, match=rf"after the restore, {path}[ ,].*mirror its state_dict") as refusal:
        attempt(four_updates_of(kind), "run")
    assert "ignore=['holder'" not in str(refusal.value)


def test_a_load_that_mirrors_its_state_is_exact():
    assert_exact_at_every_step(four_updates_of(KeepsItsBuffer))


def test_a_load_that_rewinds_on_purpose_is_exact_with_the_printed_remedy():
    trainer = four_updates_of(RewindsAHelper)
    with pytest.raises(Crash):
        attempt(trainer, "run", crash_at=3)
    with pytest.raises(ResumeError) as refusal:
        attempt(trainer, "run")
    ignore = printed_ignore(refusal.value)
    resumed, steps = attempt(trainer, "run", ignore=ignore), Steps.ticks
    assert (resumed, steps) == (attempt(trainer, None), 1)
    assert_exact_through_crashes(epochs_of(RewindsAHelper), ignore)


def test_what_the_load_of_such_an_object_leaves_out_is_told_before_the_kill():
    class Forgetful(Stream):
        total = 0

        def update(self):
            self.total += super().update()
            return self.total

    class Complete(Forgetful):
        def state_dict(self):
            return super().state_dict(), self.total

        def load_state_dict(self, state):
            taken, self.total = state or (b"", 0)
            super().load_state_dict(taken)

    with (
        pytest.warns(InexactWarning, match=r"loops change holder.total.*Put it in the state_dict"),
        pytest.raises(Crash),
    ):
        attempt(four_updates_of(Forgetful), "run", crash_at=3)
    with pytest.raises(ResumeError, match=r"lacks something.*holder.total"):
        attempt(four_updates_of(Forgetful), "run")
    assert_exact_at_every_step(four_updates_of(Complete))


class CountsItsLoads:
    def __init__(self):
        self.count = 0

    def update(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count
        with open("loads", "a") as file:
            file.write("x")


@pytest.mark.filterwarnings("ignore:the loops append")
@pytest.mark.parametrize("is_named", [False, True])
def test_a_load_is_called_only_if_state_names_the_object(is_named):
    def train(crash):
        holder = CountsItsLoads()
        with Run("run", {"holder": holder} if is_named else None, background=False, ignore="crash"):
            for step in resumable.loop(range(4), save_every=1):
                if step == crash:
                    raise Crash
                holder.update()
        return holder.count

    with pytest.raises(Crash):
        train(crash=2)
    assert train(crash=None) == 4
    assert [path.read_text() for path in Path().glob("loads")] == ["x"] * is_named


def test_a_load_is_called_if_the_state_is_not_in_the_attributes():
    class InAFile:
        def __init__(self):
            self.load_state_dict("")

        def update(self):
            self.load_state_dict(self.state_dict() + "x")
            return self.state_dict()

        def state_dict(self):
            return Path("kept").read_text()

        def load_state_dict(self, text):
            Path("kept").write_text(text)

    assert_exact_at_every_step(epochs_of(InAFile))


@pytest.mark.parametrize("is_called", [False, True])
def test_a_load_that_reopens_a_log_leaves_it_whole(is_called):
    class Logging:
        def __init__(self):
            self.count, self.file = 0, open("log.txt", "w", buffering=1)

        def update(self):
            self.count += 1
            print(self.count, file=self.file)

        def state_dict(self):
            return self.count, time.time() * is_called

        def load_state_dict(self, state):
            self.file.close()
            self.count, self.file = state[0], open("log.txt", "w", buffering=1)

        def __del__(self):
            self.file.close()

    assert_exact_at_every_step(epochs_of(Logging))


def test_a_load_that_hands_its_state_to_something_outside_is_called():
    class Remote:
        def __init__(self):
            self.link = socket.socket()
            self.load_state_dict(0)

        def update(self):
            self.load_state_dict(round(self.link.gettimeout()) + 1)
            return self.count

        def state_dict(self):
            return self.count

        def load_state_dict(self, count):
            self.count = count
            self.link.settimeout(count)

        def __del__(self):
            self.link.close()

    assert_exact_through_crashes(four_updates_of(Remote))


def test_a_load_may_note_where_it_resumed():
    class Noting(Stream):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.first_step = len(state)

    assert_exact_through_crashes(epochs_of(Noting))


def test_a_state_that_is_all_shared_with_the_loop_is_still_loaded():
    class Following(Stream):
        def __init__(self, clock):
            self.clock = clock
            self.load_state_dict(0)

        def update(self):
            return next(self.items)

        def state_dict(self):
            return self.clock.step

        def load_state_dict(self, step):
            self.items = (item for item in range(step, 99))

    def trainer(run, loop):
        clock, seen = SimpleNamespace(step=0), []
        holder = Following(clock)
        with run:
            for _ in loop(range(4)):
                tick()
                clock.step += 1
                seen.append(holder.update())
        return seen

    assert_exact_through_crashes(trainer)


def test_what_the_loop_shares_with_such_an_object_comes_back_as_saved():
    class Sharing(Stream):
        def __init__(self, rng, history):
            self.rng, self.history, self.taken, self.items = rng, history, 0, (item for item in range(99))

        def state_dict(self):
            return super().state_dict(), self.history

        def load_state_dict(self, state):
            super().load_state_dict(state[0])
            self.history = list(state[1])
            self.rng.random()

    def trainer(run, loop):
        rng, history = random.Random(0), []
        holder = Sharing(rng, history)
        with run:
            for _ in loop(range(4)):
                tick()
                history.append((holder.update(), rng.random(), len(holder.history)))
        return history

    assert_exact_through_crashes(trainer)


class CountsFromTheNextStep:
    """As a hand-written resume often does."""

    def __init__(self):
        self.step, self.stream = 0, Stream()

    def update(self):
        self.step += 1
        return self.step, self.stream.update()

    def state_dict(self):
        return self.step, self.stream.state_dict()

    def load_state_dict(self, state):
        self.step = state[0] + 1
        self.stream.load_state_dict(state[1])


def four_updates_of(kind):
    def trainer(run, loop):
        holder, readings = kind(), []
        with run:
            for _ in loop(range(4)):
                tick()
                readings.append(holder.update())
        return readings

    return trainer


def test_the_attributes_of_an_object_around_such_a_one_are_the_truth():
    assert_exact_through_crashes(four_updates_of(CountsFromTheNextStep))


def test_an_object_that_the_code_above_the_inner_loop_uses_is_loaded_for_the_replay():
    def trainer(run, loop):
        holder, readings = Stream(), []

        def draw():
            return holder.update()

        with run:
            for _ in loop(range(3), "epoch"):
                for item in loop([draw()] * 2, "train"):
                    tick()
                    readings.append((item, holder.update()))
        return readings

    assert_exact_at_every_step(trainer)
