"""What cannot be saved is rebuilt by its holder's `load_state_dict`, and no stale one may take its place."""

import hashlib
from types import SimpleNamespace

import pytest

from replaying import assert_exact_at_every_step, assert_exact_through_crashes, tick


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


@pytest.mark.parametrize("is_reset", [False, True], ids=["kept", "reset in each epoch"])
@pytest.mark.parametrize(
    "kind",
    [Digest, InANewObject, InTheSameObject, InNewContainers, InALongList, InASubclassOfDict, RenewedAtEachStep, Stream],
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

    assert_exact_at_every_step(trainer)
    assert_exact_through_crashes(trainer)
