"""Gives the things that a scan finds names that hold in another process, and tells which have changed."""

from __future__ import annotations

import json
import marshal
import math
import os
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from resumable._errors import Unstorable
from resumable._state.arrays import SAMPLES
from resumable._state.discovery import Kind, Node, Scan, is_atom
from resumable._state.slots import Key
from resumable._state.tree import Encoder


@dataclass(frozen=True, slots=True)
class Named:
    """Stands for a known thing in a mark."""

    name: str


@dataclass(eq=False, slots=True)
class Known:
    """A node as it was when a loop began. Level 0 is the top-level loop."""

    name: str
    level: int
    value: Callable[[], Any]
    wrapper: Callable[[], Any]
    marks: dict[Key, Any] | None = None
    digest: str | None = None
    sample: Hashable = None


def hold(value: Any) -> Callable[[], Any]:
    """A weak reference if the type allows: tracking must not keep a tensor alive."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def digest(node: Node) -> str | None:
    """A hash of an array's or a bulk container's content. None if it cannot change or be stored."""
    if node.array is not None:
        return node.array.digest() if node.array.mutable and node.kind is Kind.ARRAY else None
    if node.kind is not Kind.BULK:
        return None
    content = node.value if type(node.value) in (list, dict, tuple) else _as_list(node.value)
    if node.large and type(content) is list and type(content[0]) is str:
        with suppress(TypeError):  # not all are text, which is the usual case and much the fastest
            return xxhash.xxh3_64_hexdigest("\0".join(content).encode("utf-8", "surrogatepass"))
    try:
        return xxhash.xxh3_64_hexdigest(marshal.dumps(content, 2))  # version 2 ignores which items are shared
    except ValueError:  # more than Python's own types
        try:
            return tree_digest(Encoder().content(content))
        except Unstorable:
            return None


def tree_digest(tree: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(tree, default=lambda array: array.digest()).encode())


def _as_list(container: Any) -> list[Any]:
    if isinstance(container, set) and all(type(item) is str for item in container):
        return sorted(container)  # their order differs between processes
    return list(container.items() if isinstance(container, dict) else container)


def _sample(node: Node) -> Hashable:
    if node.array is not None:
        return node.array.sample()
    items = node.value
    spread = items[:: len(items) // SAMPLES + 1] if isinstance(items, list) else islice(items, SAMPLES)
    return len(items), *map(id, spread)


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    return bool(old == new) and (type(old) is not float or math.copysign(1, old) == math.copysign(1, new))


class Tracker:
    """Each open loop adds a level of names: what was in reach when it began and had none yet.

    A replay reaches the same points with the same things at the same paths, so a name finds the
    counterpart to restore in place. A thing without a name was made since, and is rebuilt.
    """

    def __init__(self, hashes_large: bool = True) -> None:
        self._hashes_large = hashes_large
        self._names: dict[str, Known] = {}
        self._ids: dict[int, Known] = {}
        self._settings: set[tuple[Any, Any]] = set()
        self._texts: set[str] = set(os.environ.values())
        self._samples: dict[int, Hashable] = {}
        #: Other paths of level-0 objects, for a rerun that reaches one by another way first.
        self.aliases: dict[str, list[str]] = {}
        #: Level-0 places that have ever differed, `None` being the whole content. Once in, always in:
        #: replayed code may change again what has since changed back.
        self.changed: dict[str, set[Key | None]] = {}
        #: Paths of large values that the code above an inner loop rewrites in place.
        self.rewritten: set[str] = set()
        #: Whether the last `enter` found such a value only now, when what it held before is lost.
        self.has_missed_a_rewrite = False

    def known(self, node: Node) -> Known | None:
        if node.kind is Kind.SCOPE:
            return self._names.get(node.value.name)
        known = self._ids.get(id(node.value))
        return known if known is not None and known.value() is node.value else None

    def is_old(self, value: Any) -> bool:
        """Whether `value` is from before the loops."""
        known = self._ids.get(id(value))
        return known is not None and known.level == 0 and (known.value() is value or known.wrapper() is value)

    def named(self, name: str) -> Known | None:
        return self._names.get(name)

    def first_level(self) -> list[Known]:
        return [known for known in self._names.values() if known.level == 0]

    def enter(self, scan: Scan, level: int) -> None:
        """Name what a loop at `level` begins with."""
        self.leave(level)
        self._notice_rewrites(scan)
        self.compare(scan, large=False)
        fresh = [(node, self._name(node, level)) for node in scan.nodes if self.known(node) is None]
        for node, known in fresh:
            if node.kind is not Kind.BULK:
                known.marks = self._marks(node, scan)
            if level == 0:
                self._remember(node, known)

    def leave(self, level: int) -> None:
        self._names = {name: known for name, known in self._names.items() if known.level < level}
        self._ids = {identity: known for identity, known in self._ids.items() if known.level < level}

    def _name(self, node: Node, level: int) -> Known:
        name = node.value.name if node.kind is Kind.SCOPE else node.path + (f"<{level}>" if level else "")
        while name in self._names:
            name += "'"
        value = None if node.kind is Kind.SCOPE else node.value  # a scope would keep its frame alive
        known = self._names[name] = Known(name, level, hold(value), hold(node.wrapper))
        if value is not None:
            self._ids[id(value)] = known
        return known

    def _remember(self, node: Node, known: Known) -> None:
        if node.wrapper is not None:
            self._ids[id(node.wrapper)] = known
        if self._hashes_large or not node.large:
            known.digest = digest(node)
        if node.large and _is_mutable(node):
            known.sample = _sample(node)
        if node.handler is not None:
            self.aliases[known.name] = node.aliases
        for (_, name), value in node.slots.items():
            if type(value) is str:
                self._texts.add(value)
            elif type(value) in (int, float, bool):
                self._settings.add((name, value))

    def _marks(self, node: Node, scan: Scan) -> dict[Key, Any]:
        return {key: self.mark(value, scan) for key, value in node.slots.items()}

    def mark(self, value: Any, scan: Scan) -> Any:
        """What to compare to tell whether a place holds the same as before."""
        if is_atom(value):
            return value
        node = scan.node(value)
        if node is None:
            return tuple(self.mark(item, scan) for item in value) if isinstance(value, tuple) else object()
        known = self.known(node)
        return Named(known.name) if known else object()

    def compare(self, scan: Scan, large: bool) -> None:
        """Add to `changed` what now differs from level 0."""
        for node in scan.nodes:
            known = self.known(node)
            if known is None or known.level:
                continue
            changed = self.changed.setdefault(known.name, set())
            if (known.marks is None) != (node.kind is Kind.BULK):
                changed.add(None)
            if known.marks is not None:
                marks = self._marks(node, scan)
                changed.update(key for key in marks if not same(known.marks.get(key, self), marks[key]))
                if node.kind is not Kind.SCOPE:
                    changed.update(known.marks.keys() - marks.keys())
            is_checked = known.digest is not None and None not in changed and (large or not node.large)
            if is_checked and digest(node) != known.digest:
                changed.add(None)

    def is_handed_down(self, known: Known, key: Key, value: Any) -> bool:
        """Whether a place made inside the loops only repeats a setting, so that the rerun's value should win."""
        if type(value) not in (str, int, float, bool) or not same((known.marks or {}).get(key, self), value):
            return False
        return value in self._texts if type(value) is str else (key[1], value) in self._settings

    def watch_large(self, scan: Scan) -> None:
        """At an iteration's start: sample the large values, which cost too much to hash or copy here."""
        large = (node for node in scan.nodes if node.large and node.kind is not Kind.PART)
        self._samples = {id(node.value): _sample(node) for node in large if _is_mutable(node)}

    def _notice_rewrites(self, scan: Scan) -> None:
        self.has_missed_a_rewrite = False
        for node in scan.nodes:
            if not node.large or node.path in self.rewritten or node.kind is Kind.PART or not _is_mutable(node):
                continue
            known, before = self.known(node), self._samples.get(id(node.value))
            changed = self.changed.setdefault(known.name, set()) if known and known.level == 0 else None
            has_grown_large = before is None and changed is not None
            if has_grown_large or (before is not None and before != _sample(node)):
                is_as_set_up = known is not None and changed is not None and not changed and before == known.sample
                self.has_missed_a_rewrite |= not (has_grown_large or is_as_set_up)
                self.rewritten.add(node.path)
                if changed is not None:
                    changed.add(None)


def _is_mutable(node: Node) -> bool:
    return node.array.mutable if node.array is not None else not isinstance(node.value, tuple)
