"""What a capture says of a thing that it cannot record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resumable._errors import Unstorable
from resumable._state.base import slots
from resumable._state.base.nodes import Node
from resumable._state.base.slots import Key
from resumable._state.changes.tracker import hold


@dataclass
class Loss:
    """Why a thing will not come back, and what the user can do about it."""

    value: Callable[[], Any]
    reason: str
    remedy: str = ""
    #: Set if what is lost has no node, as a tuple has none. `value` is then its holder, and this is its place there.
    place: Key | None = None
    page: str = "cannot-save"
    is_in_flight: bool = False

    @classmethod
    def of(cls, value: Any, error: Unstorable, place: Key | None = None) -> Loss:
        return cls(hold(value), error.reason, error.remedy, place, error.page or cls.page)


def made_in_the_loops(node: Node) -> Unstorable:
    reason = f"{node.described} that was made inside the loops"
    return Unstorable(reason, "Make it before them, and change it in place", page="made-in-loops")


def forgotten(owner: Node, key: Key) -> Loss:
    reason = (
        f"the loops change {slots.join(owner.path, key)}, and the load_state_dict of {owner.path} leaves it out. That "
        "object gets only its load, since it holds something that nothing else can bring back"
    )
    return Loss(hold(owner.value), reason, "Put it in the state_dict, and load it", key)
