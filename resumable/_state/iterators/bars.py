"""The iterator of a wrapped loop that no `for` statement drives, as in `batches = iter(tqdm(loader))`.

No replay leads into such a pass. So it is saved as the iterator inside it, and comes back as that with a count.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from resumable._cpython.frames import read_locals
from resumable._cpython.looking import defines
from resumable._progress import HandPass
from resumable._protocols import END
from resumable._state.iterators.reentry import NoWayIn

TAG = "pass"


@dataclass
class _TakenUp:
    place: HandPass

    def _resumable_by_hand(self, has_begun: bool) -> HandPass:
        return self.place

    def items(self) -> Iterator[Any]:
        bar = self.place.loop
        if bar is None:  # by its public name, since the loops lie above this package
            bar = pkgutil.resolve_name("resumable:tqdm")(desc=self.place.label, total=self.place.total)
        bar._resumable_take_over(self.place.taken)
        try:
            while (item := next(self.place.iterator, END)) is not END:
                self.place = self.place._replace(taken=self.place.taken + 1)
                yield item
                bar.update()
        finally:
            bar.close()


def _owner(generator: Any) -> Any:
    if generator.gi_frame is None or not str(generator.gi_frame.f_globals.get("__name__")).startswith("resumable."):
        return None
    owner = read_locals(generator.gi_frame).get("self")
    return owner if defines(type(owner), "_resumable_by_hand") else None


def _place_of(generator: Any) -> HandPass | None:
    owner = _owner(generator)
    return owner and owner._resumable_by_hand(generator.gi_suspended)  # type: ignore[no-any-return]


def is_one(value: Any) -> bool:
    return type(value) is GeneratorType and not value.gi_running and _place_of(value) is not None


def as_data(generator: Any) -> list[Any]:
    place = _place_of(generator)
    assert place is not None
    if place.has_a_limit:
        raise NoWayIn("has a stop_at, and no `for` statement")
    return [TAG, *place[:-1]]


def held_by(data: list[Any], path: str) -> dict[str, Any]:
    return {f"{path}.<0>": HandPass(*data[1:]).iterator}


def forget_unreached_loop(data: Any, is_reached: Callable[[Any], object]) -> None:
    """A loop that the program cannot read need not come back, and often could not. The pass then gets a new bar."""
    if type(data) is list and data[:1] == [TAG] and not is_reached(data[-1]):
        data[-1] = None


def _checked(data: list[Any]) -> HandPass:
    match data:
        case [_, iterator, int(), int() | None, str(), loop] if defines(type(iterator), "__next__"):
            if loop is None or defines(type(loop), "_resumable_take_over"):
                return HandPass(*data[1:])
    raise ValueError("malformed pass")


def rebuild(data: list[Any]) -> Any:
    return _TakenUp(_checked(data)).items()


def refill(generator: Any, data: list[Any]) -> bool:
    """One that has not begun must stay what it is, since a `for` statement may yet drive it."""
    saved, owner = _checked(data), _owner(generator)
    if generator.gi_suspended or saved.taken or isinstance(owner, _TakenUp):
        return False
    if saved.iterator is not as_data(generator)[1]:
        owner.iterator = saved.iterator
    return True
