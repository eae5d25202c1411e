"""What saves and restores one object. Most handlers write only `state` and `load`, and at most one other part."""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from resumable._arrays import Array


class Role(IntEnum):
    """What an object is for. Objects are restored in this order."""

    WEIGHTS = 0
    OPTIMIZER = 1
    PLAIN = 2
    DATA = 3
    GENERATOR = 4
    LOG = 5


class Guard(Protocol):
    """Keeps an object from changing some arrays, so that they can be copied while training goes on."""

    def covers(self, array: Array) -> bool: ...

    def hold(self) -> None:
        """Until `release` is called, any code that would access the arrays must wait."""

    def release(self) -> None: ...


class _Attributes:
    """For an object that holds more than its `state`: what discovery goes on into, and how it is put back."""

    target: Any
    #: `attributes` and `state` together are all of the object, so one that the loops made can be built again
    #: from a bare instance. Its attributes are then set before `load` as well as after it.
    is_complete = False

    #: The attributes whose use reads nothing of the models that it holds. A data pipeline that names no other
    #: does not depend on the weights.
    blind_attributes: frozenset[str] = frozenset()

    def attributes(self) -> dict[str, Any]:
        """Values inside the object for discovery to go on into."""
        return {}

    def set_attribute(self, name: str, value: Any) -> None:
        object.__setattr__(self.target, name, value)

    def drop_attribute(self, name: str) -> None:
        vars(self.target).pop(name, None)

    def blank(self) -> tuple[str, Any] | None:
        """An adapter's name, and the data from which its `rebuild` makes an empty one, if the loops made this one.

        That is then given its state, and after that its attributes.
        """
        return None

    def covers(self, name: str) -> bool:
        """Whether this attribute needs no warning if it cannot be saved, as `load` or the next step remakes it."""
        return False

    def may_load(self, name: str) -> bool:
        """False if `load` is sure to leave this attribute, and all that it holds, alone."""
        return True

    def runs(self, name: str) -> bool:
        """Whether `load` may call what this attribute holds. A checkpoint then sets it only afterwards."""
        return any(type(vars(cls).get(name)) is FunctionType for cls in type(self.target).__mro__)


class _Weights:
    """For a model or an optimizer."""

    def parts(self) -> dict[str, Any]:
        """The arrays, containers and inner objects that `state` covers. A variable that is one stays an alias."""
        return {}

    def trained(self) -> list[Any]:
        """Arrays that this object updates but does not save."""
        return []

    def layout(self) -> Hashable | None:
        """Equal for two objects if one can take the other's state. Its `repr` is the same in every process."""
        return None

    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of `state`."""
        return False

    def joint_keys(self) -> list[str]:
        """The keys of `state` that all ranks must agree on, if a job of another size is to take one rank's."""
        return []

    def join(self, key: str, values: list[Any]) -> bool:
        """Loads what stands for all ranks' values of such a key, where they differ. False if nothing does."""
        return False

    def guard(self) -> Guard | None:
        """Offer to have some arrays copied after the save point. Called before `state`."""
        return None


class _Verdicts:
    """What the user is told of the object, and what a resume checks."""

    #: The keys of `state` that may rightly differ after `load`, so that a resume does not compare them.
    unchecked: frozenset[str] = frozenset()
    #: Its `concerns` include those of its `parts` with a handler of the same class, so that these are not asked.
    answers_for_parts = False

    def check(self, state: dict[str, Any]) -> None:
        """Raise `Mismatch` if `state` does not fit. Changes nothing."""

    def is_pending(self) -> bool:
        """Whether some of what was loaded waits for the program to make a thing, so that `state` cannot show it yet.

        Unless so, a resume is refused if `state` and `attributes` do not give back what was saved.
        """
        return False

    def settings(self) -> dict[str, Any]:
        """Plain values that set the object up, to be compared on resume. `Adapter.merge` lets a change take effect.

        A data source may name its `workers`, its `batch_size` and the `ranks` that share it. The first may then change
        freely, and the others so long as their product stays.
        """
        return {}

    def concerns(self) -> list[str]:
        """Reasons why this object will not resume exactly, each with its remedy."""
        return []

    def refusal(self) -> str | None:
        """Why no run can hold this object, with the remedy. Asked as the loops begin."""
        return None


class Handler(_Attributes, _Weights, _Verdicts):
    """Saves and restores one object. The defaults serve a `Stateful`."""

    role = Role.PLAIN

    #: `load` copies what it keeps, so it may be given arrays that are views of the checkpoint's files.
    borrows = False
    #: It does so as long as its framework's tensors lie in nothing but dictionaries, lists and tuples.
    borrows_if_plain = False

    #: Set before `load` if the object's own load must run: `state=` names it, or no `attributes` come back.
    is_loaded_alone = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> dict[str, Any]:
        """Returns the object's whole state, or `{}`. Arrays under `"state_dict"` go in the object's own file."""
        return {"state_dict": self.target.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        """Restores the object from what `state` returned."""
        self.target.load_state_dict(state["state_dict"])

    def settle(self) -> None:
        """Called once every object, on every rank, has been loaded."""

    def flush(self) -> None:
        """Writes out what a log has buffered. Called before a save, and before the files go back to one."""
