"""Reads a saved variable that has no `state_dict`, such as a tree of arrays, without the program that made it."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from resumable._arrays import Array, LiveArray
from resumable._errors import ResumeError
from resumable._plugins import live_array
from resumable._records import Record, TableRecord, WholeRecord
from resumable._state.base import slots
from resumable._state.base.thresholds import MAX_DEPTH
from resumable._state.base.windows import as_seen, dense
from resumable._state.codec.tree import Decoder, is_atom, shallow_copy
from resumable._state.snapshot.unpacking import Unpacker


class _FromSetUp(NamedTuple):
    """What set-up code made. The checkpoint holds only the places in it that have changed."""

    path: str


class _Reader(Decoder):
    def decode(self, tree: Any, depth: int = 0) -> Any:
        """Arrays stay as they are stored, since NumPy lacks some dtypes."""
        return tree if isinstance(tree, Array) else super().decode(tree, depth)


class Variables:
    """The saved variables of one rank. An object is read as a dictionary of its attributes."""

    def __init__(self, records: dict[str, Record]) -> None:
        self._records = records
        self._values: dict[str, Any] = {}
        #: By path, the attributes that `find` has found inside objects that the loops made.
        self._inner: dict[str, Any] = {}
        self._reader = _Reader(resolve=self._resolve, on_host=True)
        self._unpacker = Unpacker(Decoder(resolve=self._resolve, on_host=True), {}, self._reader.decode)
        for record in records.values():
            if isinstance(record, TableRecord):
                self._unpacker.make_members(record.table)
        old = [record for record in records.values() if record.old]
        #: By path, the trees of the places that the loops have changed.
        self._changed = {
            slots.join(it.path, (how, Decoder().decode(key))): tree for it in old for (how, key), tree in it.slots
        }
        self._changed |= {it.path: {"ref": it.name} for it in old if isinstance(it, WholeRecord | TableRecord)}

    def _resolve(self, name: str) -> Any:
        if name not in self._values:
            record, self._values[name] = self._records.get(name), _FromSetUp(name)
            if isinstance(record, TableRecord):
                self._values[name] = self._unpacker.plain(record.table)
            elif isinstance(record, WholeRecord):
                self._values[name] = self._reader.decode(record.whole)
            elif record is not None and not record.old:
                places: dict[Any, Any] = {}
                self._values[name] = places
                places |= {self._reader.decode(key): self._reader.decode(tree) for (_, key), tree in record.slots}
        return self._values[name]

    def _at(self, path: str) -> Any:
        if path in self._inner:
            return self._inner[path]
        return self._reader.decode(self._changed[path]) if path in self._changed else _FromSetUp(path)

    def _below(self, path: str) -> list[str]:
        return [it for it in self._changed if it.startswith((f"{path}.", f"{path}["))]

    def find(self, name: str) -> str | None:
        """The path of a variable or an attribute. `params` also finds `self.params`, if nothing else ends that way."""
        starts = {path[:end] for path in self._changed for end in range(len(path) + 1) if path[end : end + 1] in ".["}
        matches = [name] if name in starts else [it for it in starts if it.endswith((f".{name}", f":{name}"))]
        owner, _, attribute = name.rpartition(".")
        if not matches and owner and (path := self.find(owner)):
            holder = self._at(path)
            if isinstance(holder, dict) and attribute in holder:
                matches = [f"{path}.{attribute}"]
                self._inner[matches[0]] = holder[attribute]
        return matches[0] if len(matches) == 1 else None

    def arrays(self, path: str) -> dict[str, Array]:
        """The arrays in a variable that the loops have changed, by their keys joined with dots."""
        found: dict[str, Array] = {}
        for place in [path] if path in self._changed or path in self._inner else self._below(path):
            steps = place.removeprefix(path).replace("[", ".").translate(str.maketrans("", "", "]'"))
            found |= dict(_leaves(self._at(place), steps, set()))
        return {key.lstrip(".") or path: array for key, array in found.items()}

    def rebuild(self, path: str, like: Any) -> Any:
        return self._graft(like, self._at(path), path, {}, 0)

    def _graft(self, like: Any, saved: Any, path: str, copies: dict[int, Any], depth: int) -> Any:
        if (array := _as_array(saved)) is not None:
            return _placed(array, live_array(like), path)
        if is_atom(like) or live_array(like) is not None:
            if isinstance(saved, _FromSetUp) or isinstance(like, enum.Enum):
                return like
            if not is_atom(saved) or not is_atom(like):
                raise _misfit(path, "something else", f"a {type(like).__name__}")
            return saved
        if slots.plain_base(type(like)) is None or is_atom(saved) or depth > MAX_DEPTH:  # such as a function
            return like
        if id(like) not in copies:
            self._graft_inside(like, saved, path, copies, depth)
        return copies[id(like)]

    def _graft_inside(self, like: Any, saved: Any, path: str, copies: dict[int, Any], depth: int) -> None:
        copies[id(like)] = like if isinstance(like, tuple) else shallow_copy(like)  # first, as it may hold itself
        before = slots.read_any(like)
        inside = self._inside(saved, before, path)
        after = {key: self._graft(before[key], inside[key], slots.join(path, key), copies, depth + 1) for key in inside}
        if all(after[key] is before[key] for key in after):
            copies[id(like)] = like
        elif isinstance(like, tuple):
            copies[id(like)] = tuple.__new__(type(like), after.values())
        else:
            for key, item in after.items():
                slots.write(copies[id(like)], key, item)

    def _inside(self, saved: Any, live: dict[slots.Key, Any], path: str) -> dict[slots.Key, Any]:
        """What is saved for each of the `live` places."""
        if isinstance(saved, _FromSetUp):
            return {key: self._at(slots.join(saved.path, key)) for key in live}
        places = saved if isinstance(saved, dict) else dict(enumerate(saved)) if isinstance(saved, list | tuple) else {}
        items = [name for how, name in live if how == "item"]
        if (items and not places.keys() >= set(items)) or (items and len(places) > len(live)):
            raise _misfit(path, f"the keys {list(places)!r:.200}", f"{items!r:.200}")
        return {key: places[key[1]] for key in live if key[1] in places}


def _as_array(value: Any) -> Array | None:
    return value if isinstance(value, Array) else None if is_atom(value) else live_array(value)


def _leaves(value: Any, key: str, above: set[int]) -> Iterator[tuple[str, Array]]:
    if (array := _as_array(value)) is not None:
        yield key, array
    elif isinstance(value, dict | list | tuple) and id(value) not in above:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}", above | {id(value)})


def _placed(saved: Array, live: LiveArray | None, path: str) -> Any:
    """Builds the saved array on the devices of `live`, or else in host memory."""
    if live is not None and as_seen(live).whole_shape != dense(saved).whole_shape:
        raise _misfit(path, str(saved), str(live))
    where = {"device": live.meta["device"]} if live and live.kind == saved.kind and "device" in live.meta else {}
    return Decoder(on_host=not where).array(
        Array(saved.kind, saved.dtype, saved.shape, saved.meta | where, saved.bytes())
    )


def _misfit(path: str, saved: str, live: str) -> ResumeError:
    return ResumeError(
        f"cannot rebuild {path}: the checkpoint has {saved}, and `like` has {live}. Build it as the trainer does.",
        page="program-changed",
    )
