"""No value in scope ends a job: it comes back exactly, or it is told of and a resume is refused."""

import decimal
import enum
import io
from fractions import Fraction

import numpy as np
import pytest

from replaying import assert_exact_through_crashes, assert_goes_on_exactly, assert_warned_and_refused, crash, tick
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._state.checks import verdicts

HUGE = 10**5000


def fail(*arguments):
    raise KeyError("it was looked at")


class Registry(type):
    __getattr__ = fail


class Registered(metaclass=Registry):
    pass


class Generous(type):
    def __getattr__(cls, name):
        return 1


class Anything(metaclass=Generous):
    pass


class Unhashable(type):
    __eq__ = fail


class Expression(metaclass=Unhashable):
    pass


def touchy(base):
    methods = "__getattr__ __repr__ __str__ __eq__ __hash__ __len__ __bool__ __iter__ __getitem__ __call__".split()
    properties = ["__class__", "shape", "name"]
    namespace = dict.fromkeys(methods, fail) | dict.fromkeys(properties, property(fail))
    return type(f"Touchy_{base.__name__}", (base,), namespace)


Touchy_object, Touchy_dict, Touchy_list, Touchy_tuple = map(touchy, (object, dict, list, tuple))


class Lazy:
    """Like a proxy that loads its target when asked anything."""

    loads = 0

    def __getattr__(self, name):
        Lazy.loads += 1
        raise AttributeError(name)

    __class__ = __dict__ = property(lambda self: self.target)


class Mute(enum.Enum):
    KEY = 1
    __repr__ = fail


class Failing:
    def state_dict(self):
        raise KeyError(Touchy_object())

    def load_state_dict(self, state):
        pass


def detached():
    wrapper = io.TextIOWrapper(io.BytesIO())
    wrapper.detach()
    return wrapper


def nested(wrap, depth):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def with_each_role(make):
    """The value is set up, replaced, collected, a loop's item, and shown on the bar."""

    def trainer(run, loop):
        kept, replaced, collected, total = make(), make(), [], 0
        with run:
            for _ in loop(range(2), "epoch"):
                for item in (bar := loop([make(), make()], "train")):
                    tick()
                    total += len([kept, replaced, item, *collected])
                    replaced = make()
                    collected.append(make())
                    if type(bar) is not list:
                        bar.show(value=item)
        return total

    return trainer


SAVED = {
    "a metaclass whose __getattr__ raises": lambda: Registered(),
    "a metaclass that has every attribute": lambda: Anything(),
    "an object whose methods raise": lambda: Touchy_object(),
    "a dict whose methods raise": lambda: Touchy_dict(a=[1]),
    "a list whose methods raise": lambda: Touchy_list([1, [2]]),
    "a tuple whose methods raise": lambda: Touchy_tuple([1, [2]]),
    "a huge fraction": lambda: Fraction(HUGE + 1, 3),
    "a huge integer, also as a key": lambda: {HUGE + 1: [HUGE + 2, range(HUGE)]},
    "a key without a repr": lambda: {Mute.KEY: [1]},
    "a signalling NaN": lambda: decimal.Decimal("sNaN"),
    "deep lists": lambda: nested(lambda inner: [inner], 80),
}
LOST = {
    "a class that cannot be hashed": lambda: Expression(),
    "a detached file": detached,
    "a state_dict that raises": lambda: Failing(),
    "a key that is nested too deep": lambda: {nested(lambda inner: (inner,), 1200): 1},
}


@pytest.mark.parametrize("kind", SAVED)
def test_an_odd_value_comes_back(kind):
    trainer = with_each_role(SAVED[kind])
    crash(trainer, "run", 3)
    assert_goes_on_exactly(trainer, "run", 3)


@pytest.mark.parametrize("kind", LOST)
def test_a_value_that_cannot_be_looked_at_is_a_loss(kind):
    assert_warned_and_refused(with_each_role(LOST[kind]), "A resume will not bring it back")


def test_a_lazy_proxy_is_not_loaded():
    Lazy.loads = 0
    crash(with_each_role(lambda: [Lazy()]), "run", 3)
    assert Lazy.loads == 0


def test_what_state_names_is_only_a_loss_if_it_turns_unsavable_later():
    def train(crash_at=None):
        state = {"held": [0]}
        with Run("run", state=state, discover=False, bar="none", background=False):
            for step in loop(range(5), save_every=1):
                state["held"][0] = step if step < 2 else Expression()

    with pytest.warns(InexactWarning, match="held"):
        train()
    with pytest.raises(ResumeError, match="held"):
        train()


def test_a_fault_of_ours_fails_the_save_and_not_the_job(monkeypatch):
    done = []
    with pytest.warns(RuntimeWarning, match="a save failed: KeyError"), Run("run", bar="none"):
        monkeypatch.setattr(verdicts.Account, "concerns", fail)
        for step in loop(range(5), save_every=2):
            done.append(step)
            if step == 4:
                monkeypatch.undo()
    assert done == [0, 1, 2, 3, 4]


class Log:
    def __init__(self):
        self.rows = np.zeros((0, 2))

    def add(self, step):
        self.rows.resize((len(self.rows) + 1, 2))
        self.rows[-1] = step


def test_arrays_can_be_resized_in_place():
    def trainer(run, loop):
        grown, log, by_name = np.ones(9000), Log(), {"a": np.zeros(1)}
        with run:
            for epoch in loop(range(2), "epoch"):
                grown.resize(len(grown) + 1)
                for step in loop(range(3), "train"):
                    tick()
                    grown.resize(len(grown) + 1)
                    grown[-1] = epoch + step
                    log.add(step)
                    by_name["a"].resize(len(by_name["a"]) + 1, refcheck=False)
            grown.resize(len(grown) + 1)
        return grown.tolist(), log.rows.tolist(), by_name["a"].tolist()

    assert_exact_through_crashes(trainer)
