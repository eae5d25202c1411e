"""Positions in the iterables that have a `state_dict`."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from resumable._protocols import Skip, Source
from resumable._state.builtin.in_hand import has_something_in_hand
from resumable._state.codec.tree import freeze, tree_digest


class StatefulSource(Source):
    """Gets the position from `owner.state_dict()`. If that is unchanged since the pass began, the pass is replayed."""

    def __init__(self, iterable: Iterable[Any], owner: Any) -> None:
        super().__init__(iterable)
        self.owner, self._first = owner, ""
        self.opened: Any = None
        #: Finds the owner's own iterator in `opened`, which may be that of a loader around it.
        self.owners_iterator: Callable[[Any], Any] = lambda opened: opened

    def open(self) -> Iterator[Any]:
        self.opened = super().open()
        self._first = tree_digest(freeze(self.owner.state_dict()))
        return self.opened  # type: ignore[no-any-return]

    def position(self) -> Any:
        state = self.owner.state_dict()
        has_moved = tree_digest(freeze(state)) != self._first
        self.owned = (self.owner,) if has_moved else ()
        return state if has_moved else None

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        if position is None or index == 0:
            return super().reopen(index, position, skip)
        self.owner.load_state_dict(position)
        self.opened = iter(self.iterable)
        return self.opened  # type: ignore[no-any-return]

    def replayed(self) -> list[Any]:
        return [self.iterable] if self.position() is None else []


#: By class, once two items have been fetched: whether its state is all of its position.
_keeps_position: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class UnprovenSource(StatefulSource, Iterator[Any]):
    """A source with an unknown `state_dict`. It is replayed unless its first two items show that to be complete."""

    def open(self) -> Iterator[Any]:
        self._has_moved = False
        self.opened = iter(self.iterable)
        self._first = self._digest()
        return self.opened if type(self.owner) in _keeps_position else self

    def _digest(self) -> str:
        try:
            return tree_digest(freeze(self.owner.state_dict()))
        except NotImplementedError:  # how a base class says that there is none
            _keeps_position[type(self.owner)] = False
            return ""

    def __next__(self) -> Any:
        if type(self.owner) in _keeps_position:
            return next(self.opened)
        # Around the fetch alone, since the loop's body may move the state too.
        before, item = self._digest(), next(self.opened)
        if before == self._digest() or has_something_in_hand(self.owners_iterator(self.opened), self.owner):
            _keeps_position[type(self.owner)] = False
        elif self._has_moved:
            _keeps_position[type(self.owner)] = True
        self._has_moved = True
        return item

    def may_know_its_position(self) -> bool:
        return _keeps_position.get(type(self.owner), True)

    def position(self) -> Any:
        self.owned = ()
        return super().position() if _keeps_position.get(type(self.owner)) else None

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        if position is not None and index:  # the saved run has proved it
            _keeps_position.setdefault(type(self.owner), True)
        return super().reopen(index, position, skip)

    def replayed(self) -> list[Any]:
        return [] if _keeps_position.get(type(self.owner)) else [self.iterable]
