"""The core runs on any `State`: here, on one that knows a single number."""

from contextlib import suppress

import pytest

from harness import Crash
from resumable import Run, Store, loop
from resumable._consent import Ledger
from resumable._engine.engine import Engine
from resumable._engine.shared.context import Context
from resumable._engine.shared.parts import Taken
from resumable._engine.shared.ranks import Solo
from resumable._engine.shared.setbacks import Setbacks
from resumable._engine.shared.state import State
from resumable._options import backend
from resumable._records import SavedState, WholeRecord


class Number(State):
    value = 1

    def take(self, chain):
        return Taken(SavedState([WholeRecord("value", "value", "int", old=True, whole=self.value)]))

    def restore(self, saved, chain):
        self.value = saved.nodes[0].whole


def train(number, wrap, crash_at=None):
    steps = []
    for epoch in wrap(range(3)):
        for item in wrap([number.value % 5] * 3):  # so the replay needs the value at the epoch's start
            if len(steps) == crash_at:
                raise Crash
            number.value = 3 * number.value + item + epoch
            steps.append(item)
    return number.value, len(steps)


def launch(crash_at=None):
    context = Context(Run("run", background=False)._options, Store("run"), Ledger(False), [], Setbacks("run"))
    context.state = Number()
    with Engine(context, backend("none"), Solo).supervising(), suppress(Crash):
        return train(context.state, lambda items: loop(items, save_every=1), crash_at)


@pytest.mark.parametrize("crash_at", range(1, 9))
def test_a_toy_state_resumes_exactly(crash_at):
    assert launch(crash_at) is None
    assert launch() == (train(Number(), iter)[0], 9 - crash_at)
