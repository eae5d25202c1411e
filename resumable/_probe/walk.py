"""Hashes each path into a value, for the drill. It shares no code with discovery, which it checks."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from resumable._plugins import live_array
from resumable._probe.parts import Parts, generator_state, is_from_library, is_ours, parts_of, unwrapped

MAX_SECONDS = 30.0
MAX_DEPTH = 32
MAX_ITEMS = 20_000  # of one container
MAX_PATHS = 200_000  # of one variable
MAX_ARRAY_BYTES = 1 << 30
#: The items of a longer sequence share the path `[*]`, so that a list of records is compared column by column.
_MAX_NUMBERED = 16
_MAX_MEASURED = 1 << 16
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)

Kind = Literal["array", "float", "plain", "keys", "generator"]


class Leaf(NamedTuple):
    digest: int
    kind: Kind
    #: The least and the greatest of its numbers, to tell timings by.
    low: float = math.nan
    high: float = math.nan
    #: A flag, a count or a name within a library's machinery, which may differ without harm.
    is_bookkeeping: bool = False


class _Place(NamedTuple):
    path: str
    value: Any
    depth: int = 0
    position: str = ""  # among the items that share the path
    holders: tuple[int, ...] = ()  # the library's objects around it


@dataclass
class _Variable:
    name: str
    leaves: dict[str, Leaf] = field(default_factory=dict)
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    machinery: set[int] = field(default_factory=set)  # library objects with a handle somewhere inside
    seen: dict[int, Any] = field(default_factory=dict)  # holds on to each, so that no id is used again

    def add(self, place: _Place, leaf: Leaf) -> None:
        digest = _hash(f"{place.position} {leaf.digest}")
        if (other := self.leaves.get(place.path)) is not None:  # a sum, since a set's items come in any order
            digest = (digest + other.digest) % 2**64
            kind = other.kind if leaf.kind == "plain" else leaf.kind
            leaf = Leaf(0, kind, float(np.fmin(leaf.low, other.low)), float(np.fmax(leaf.high, other.high)))
        self.leaves[place.path], self.holders[place.path] = leaf._replace(digest=digest), place.holders


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


class Walk:
    """One look at the program. `gaps` says what it could not see, and why."""

    def __init__(self) -> None:
        self.gaps: dict[str, str] = {}
        self._deadline = time.monotonic() + MAX_SECONDS
        self._arrays: dict[int, tuple[Any, Leaf]] = {}

    def leaves(self, name: str, value: Any) -> dict[str, Leaf]:
        """Returns the leaves of `value` by path. The walk is breadth first, so a limit cuts off only the deepest."""
        found, queue = _Variable(name), deque([_Place("", value)])
        while queue:
            place = queue.popleft()
            if time.monotonic() > self._deadline or len(found.leaves) > MAX_PATHS or place.depth > MAX_DEPTH:
                self.gaps[name] = "too large"
                # A path that many items share is only partly summed.
                return {path: leaf for path, leaf in self._marked(found).items() if "*" not in path}
            try:
                queue.extend(self._visit(found, place))
            except Exception as error:  # the user's program must go on
                self.gaps[name + place.path] = f"{type(error).__name__}: {error}"[:80]
        return self._marked(found)

    def _marked(self, found: _Variable) -> dict[str, Leaf]:
        return {
            path: leaf._replace(is_bookkeeping=True)
            if leaf.kind in ("plain", "keys") and found.machinery.intersection(found.holders[path])
            else leaf
            for path, leaf in found.leaves.items()
        }

    def _visit(self, found: _Variable, place: _Place) -> Iterable[_Place]:
        place = place._replace(value=unwrapped(place.value))
        value, cls = place.value, type(place.value)
        if (leaf := self._leaf(found.name + place.path, value)) is not None:
            found.add(place, leaf)
            return ()
        if is_ours(cls):  # a run or a loop, which is not the program's state
            return ()
        if not issubclass(cls, tuple | frozenset):  # whether two equal tuples are one object is chance
            if id(value) in found.seen:
                return ()
            found.seen[id(value)] = value
        if issubclass(cls, dict):
            return self._entries(found, place)
        for base in (list, tuple, deque, set, frozenset, np.ndarray):
            if issubclass(cls, base):
                return self._items(found, place, list(value.flat if base is np.ndarray else base.__iter__(value)))
        parts = parts_of(value)
        found.add(place, Leaf(_hash(cls.__qualname__), "plain"))
        if parts is None:
            found.machinery.update(place.holders)
        holders = (*place.holders, id(value)) if is_from_library(cls) else place.holders
        return _below(place._replace(holders=holders), parts or [])

    def _entries(self, found: _Variable, place: _Place) -> Iterable[_Place]:
        size = dict.__len__(place.value)
        if size > MAX_ITEMS:
            self.gaps[found.name + place.path] = "too large"
        parts = [(f"[{_label(key)}]", item) for key, item in islice(dict.items(place.value), MAX_ITEMS)]
        found.add(place, Leaf(_hash(f"{size} {sorted(step for step, _ in parts)}"), "keys"))
        return _below(place, parts)

    def _items(self, found: _Variable, place: _Place, items: list[Any]) -> Iterable[_Place]:
        found.add(place, Leaf(len(items), "plain"))
        is_ordered = not issubclass(type(place.value), set | frozenset)
        if is_ordered and len(items) <= _MAX_NUMBERED:
            return _below(place, [(f"[{index}]", item) for index, item in enumerate(items)])
        shared = place._replace(path=f"{place.path}[*]", depth=place.depth + 1)
        types = set(map(type, items))
        if is_ordered and types <= {float, int}:
            kind: Kind = "float" if float in types else "plain"
            found.add(shared, Leaf(_hash(repr(items)), kind, *_extremes(items[:_MAX_MEASURED])))
            return ()
        if len(items) > MAX_ITEMS:
            self.gaps[found.name + place.path] = "too large"
            items = items[:: len(items) // MAX_ITEMS + 1] if is_ordered else []
        positions = (f"{place.position} {index if is_ordered else ''}" for index in range(len(items)))
        return [shared._replace(value=item, position=position) for item, position in zip(items, positions)]

    def _leaf(self, path: str, value: Any) -> Leaf | None:
        cls = type(value)
        if issubclass(cls, np.generic) and value.dtype.kind in "biufSU":
            return self._leaf(path, value.item() if value.dtype != np.longdouble else float(value))
        if issubclass(cls, _SCALARS):
            base = next(base for base in _SCALARS if issubclass(cls, base))
            digest = _hash(hex(value) if base is int else base.__repr__(value))  # type: ignore[call-arg]
            extremes = _extremes([value]) if cls in (int, float) else ()
            return Leaf(digest, "float" if base is float else "plain", *extremes)
        if cls in (dict, list, tuple):
            return None
        if (generator := generator_state(value)) is not None:
            if isinstance(generator.state, Exception):
                raise generator.state
            inner = Walk().leaves(path, generator.state)
            return Leaf(_hash(repr(sorted((key, leaf.digest) for key, leaf in inner.items()))), "generator")
        if id(value) not in self._arrays and (leaf := self._array(path, value)) is not None:
            self._arrays[id(value)] = value, leaf
        return self._arrays[id(value)][1] if id(value) in self._arrays else None

    def _array(self, path: str, value: Any) -> Leaf | None:
        if issubclass(type(value), np.ndarray | np.generic):
            data = np.asarray(value)
            if data.dtype.hasobject:
                return None
            form = f"{data.dtype} {data.shape}"
        elif (array := live_array(value)) is not None:
            form, data = f"{array.dtype} {array.shape}", array.bytes()
            data = data.view(array.dtype) if array.dtype in ("float32", "float64") else data
        else:
            return None
        if data.nbytes > MAX_ARRAY_BYTES:  # it may be a file that is mapped into memory
            self.gaps[path] = "too large"
            data = data.flat[:: data.size // _MAX_MEASURED + 1]
        data = np.ascontiguousarray(data).reshape(-1)
        hasher = xxhash.xxh3_64(form.encode())
        hasher.update(data.view(np.uint8).data)
        is_measured = data.dtype.kind == "f" and data.size <= _MAX_MEASURED
        return Leaf(hasher.intdigest(), "array", *(_extremes(data) if is_measured else ()))


def _below(place: _Place, parts: Parts) -> list[_Place]:
    return [_Place(place.path + step, item, place.depth + 1, place.position, place.holders) for step, item in parts]


def _label(key: Any) -> str:
    """A key as a step in a path. An object's `repr` may hold its address, so objects go by their class."""
    cls = type(key)
    if issubclass(cls, tuple):
        return f"({', '.join(map(_label, key))})"
    if issubclass(cls, np.generic):
        key = key.item()
    text = repr(key) if type(key) in _SCALARS else f"<{cls.__name__}>"
    return text if len(text) <= 60 else f"{text[:40]}...{_hash(text):x}"


def _extremes(numbers: Any) -> tuple[float, float]:
    if isinstance(numbers, np.ndarray):
        finite = numbers[np.isfinite(numbers)]
        return (float(finite.min()), float(finite.max())) if finite.size else (math.nan, math.nan)
    kept = [number for number in numbers if abs(number) < 1e300]
    return float(min(kept, default=math.nan)), float(max(kept, default=math.nan))
