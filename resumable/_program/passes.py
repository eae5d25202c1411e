"""The iterators of the open loops, as variables. One that can be saved is, so that a resume need not read it again."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from resumable._cpython.looking import defines
from resumable._cpython.user_code import followed_code
from resumable._engine.shared.levels import Level
from resumable._program.bookmark import TapedBookmark
from resumable._program.feeding import feeding
from resumable._state.base.nodes import Kind, Node, reachable
from resumable._state.base.scopes import PASSES, LoopIterators
from resumable._state.codec.catalog import Catalog
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.capture import Captured

#: What the top-level loop goes over. With that in the baseline, data that nothing else holds is not saved either.
TOP_SOURCE = "the loop's data"


class PassIterators(LoopIterators):
    """For one scan."""

    def __init__(self, levels: list[Level], top_source: dict[str, Any]) -> None:
        super().__init__(PASSES, "", top_source)
        self._levels = [level for level in levels if not level.is_closing]
        self._stored = {
            f"the iterator of {level.loop.key}": level.bookmark
            for level in self._levels
            if level.can_save and isinstance(level.bookmark, TapedBookmark) and level.bookmark.is_stored
        }

    def read(self) -> dict[str, Any]:
        return {**self.namespace, **{name: bookmark.iterator for name, bookmark in self._stored.items()}}

    def write(self, name: str, value: Any) -> None:
        if name in self._stored:
            self._stored[name].go_on_with(value)
        elif name in self.namespace:
            self.namespace[name] = value

    def has(self, name: str) -> bool:
        return True

    def is_read_again(self, iterator: Any) -> bool:
        return id(iterator) in self._read_again

    @cached_property
    def _read_again(self) -> set[int]:
        return feeding([level for level in self._levels if level.bookmark is not None])

    def unstorable(self, scan: Scan, captured: Captured, catalog: Catalog) -> list[TapedBookmark]:
        """Those that lead to something which the capture has lost, and that can still be read again instead."""
        lost = {id(loss.value()) for loss in captured.losses}

        def is_lost(node: Node) -> bool:
            is_a_librarys_iterator = node.kind is Kind.SLOTS and defines(type(node.value), "__next__")
            return id(node.value) in lost or (is_a_librarys_iterator and not catalog.allows(*_name_of(node.value)))

        def children(node: Node) -> Any:
            return scan.children([*node.slots.values(), *node.links.values()])

        # In a library's loop an item may be the iterator itself, which only the step moves on.
        users = (it for it in self._stored.values() if it.loop.driver.site.code not in followed_code)
        trying = (bookmark for bookmark in users if bookmark.tape is not None)
        return [it for it in trying if any(map(is_lost, reachable(scan.children([it.iterator]), children)))]


def _name_of(value: Any) -> tuple[str, str]:
    return str(type(value).__module__), type(value).__qualname__
