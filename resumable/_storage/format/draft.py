"""One rank's part of a checkpoint on its way out: its record as text, and the arrays that it refers to."""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from resumable._arrays import Array
from resumable._errors import Abandoned
from resumable._records import ObjectRecord, RankRecord, WholeRecord, as_written
from resumable._storage.format.format import escape

#: Holds every array that is in no object's `state_dict`. No escaped object name has an `@`.
REST = "@rest"
#: Fewer bytes than this are written again rather than shared, so that an object's file stays whole.
WORTH_SHARING = 1 << 16
_OWN = "state_dict."


@dataclass(eq=False, slots=True)
class Entry:
    """One array, and the file that it belongs in."""

    #: The file, and the key there.
    place: tuple[str, str]
    array: Array
    #: The path of the object or the variable that holds the array, if any; and the array's own path.
    owner: str = ""
    name: str = ""
    identity: Hashable = None  # of the live array
    #: It was proved to be stored already, so it was not copied, and training has gone on.
    is_live: bool = False
    known_hash: str | None = None

    @property
    def file(self) -> str:
        return self.place[0]

    @property
    def key(self) -> str:
        return self.place[1]

    @property
    def hash(self) -> str:
        if self.known_hash is None:
            self.known_hash = self.array.content_hash()
        return self.known_hash

    def as_saved(self) -> Array:
        """The array as it was at the save point. A live one is needed only if its stored copy is damaged."""
        if not self.is_live:
            return self.array
        if (copy := self.array.copy()).content_hash() != self.hash:
            raise Abandoned(f"the stored copy of {self.file}.{self.key} is damaged, and training has since changed it")
        self.array, self.is_live = copy, False
        return copy


class Draft:
    def __init__(self, record: RankRecord) -> None:
        self.entries: list[Entry] = []
        #: What the record refers to: the entry that has the bytes, and how to make a tensor of them.
        self.arrays: list[tuple[int, list[Any]]] = []
        self._entry_of: dict[Hashable, int] = {}
        #: By entry, the ways in which it is referred to. Tied arrays may differ in their `meta`.
        self._ways: dict[int, list[tuple[dict[str, Any], int]]] = {}
        self._keys: set[tuple[str, str]] = set()
        for node in record.now.nodes:
            if isinstance(node, ObjectRecord):
                self._claim(node.path, node.state)
        wholes = (node for node in record.now.nodes if isinstance(node, WholeRecord))
        self._paths = {_memory(node.whole): node.path for node in wholes if isinstance(node.whole, Array)}
        self.is_exact = not record.lost
        self.text = json.dumps(record, default=self._refer, separators=(",", ":"), check_circular=False)

    def _claim(self, name: str, state: Any) -> None:
        """Assigns the arrays of an object's `state_dict` to its file. Large tied arrays go in only once."""
        file, first = escape(name), len(self.entries)
        found: list[Any] = []
        json.dumps(state, default=found.append, check_circular=False)  # the quickest walk of a tree
        for array in found:
            if isinstance(array, Array) and array.key.startswith(_OWN):
                known = self._entry_of.get(_memory(array))
                if known is None or (known >= first and array.nbytes < WORTH_SHARING):
                    key = array.key.removeprefix(_OWN)
                    self._add(file, key, array, name, f"{name}.{key}")

    def _add(self, file: str, key: str, array: Array, owner: str, name: str) -> int:
        """Returns the number of the first entry that has these bytes."""
        number = len(self.entries)
        place = file, key if key.isascii() else key.encode(errors="replace").decode()
        if place in self._keys or key == "__metadata__":
            place = file, f"{place[1]}#{number}"
        self._keys.add(place)
        self.entries.append(Entry(place, array, owner, name, array.identity))
        return self._entry_of.setdefault(_memory(array), number)

    def _refer(self, value: Array | Struct) -> Any:
        if not isinstance(value, Array):
            return as_written(value)
        memory = _memory(value)
        entry = self._entry_of.get(memory)
        if entry is None:
            path = self._paths.get(memory, "")
            entry = self._add(REST, str(len(self.entries)), value, path, path)
        ways = self._ways.setdefault(entry, [])
        for meta, place in ways:
            if meta == value.meta:
                return {"$": place}
        ways.append((value.meta, len(self.arrays)))
        self.arrays.append((entry, [value.kind, value.dtype, list(value.shape), value.meta]))
        return {"$": len(self.arrays) - 1}


def _memory(array: Array) -> Hashable:
    return array if array.identity is None else array.identity
