"""One rank's part of a checkpoint on its way out: its record as text, and the arrays that it refers to."""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(eq=False)
class Entry:
    """One array, and the file that it belongs in."""

    file: str
    key: str
    array: Array
    #: The path of the object or the variable that holds the array, if any; and the array's own path.
    owner: str = ""
    name: str = ""
    identity: Hashable = None  # of the live array
    #: It was proved to be stored already, so it was not copied, and training has gone on.
    is_live: bool = False

    @cached_property
    def hash(self) -> str:
        return self.array.content_hash()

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
        self._array_of: dict[Hashable, int] = {}
        self._keys: set[tuple[str, str]] = set()
        for node in record.now.nodes:
            if isinstance(node, ObjectRecord):
                self._claim(node.path, node.state)
        wholes = (node for node in record.now.nodes if isinstance(node, WholeRecord))
        self._paths = {_memory(node.whole): node.path for node in wholes if isinstance(node.whole, Array)}
        self.is_exact = not record.lost
        self.text = json.dumps(record, default=self._refer, separators=(",", ":"))

    def _claim(self, name: str, state: Any) -> None:
        """Assigns the arrays of an object's `state_dict` to its file. Large tied arrays go in only once."""
        file, own = escape(name), set()

        def place(array: Any) -> None:
            if isinstance(array, Array) and array.key.startswith("state_dict."):
                known = self._entry_of.get(_memory(array))
                if known is None or (known in own and array.nbytes < WORTH_SHARING):
                    key = array.key.removeprefix("state_dict.")
                    self._add(file, key, array, name, f"{name}.{key}")
                    own.add(self._entry_of[_memory(array)])

        json.dumps(state, default=place)

    def _add(self, file: str, key: str, array: Array, owner: str, name: str) -> None:
        key = key.encode(errors="replace").decode()
        if (file, key) in self._keys or key == "__metadata__":
            key = f"{key}#{len(self.entries)}"
        self._keys.add((file, key))
        self._entry_of.setdefault(_memory(array), len(self.entries))
        self.entries.append(Entry(file, key, array, owner, name, array.identity))

    def _refer(self, value: Array | Struct) -> Any:
        if isinstance(value, Struct):
            return as_written(value)
        memory = _memory(value)
        if memory not in self._entry_of:
            path = self._paths.get(memory, "")
            self._add(REST, str(len(self.entries)), value, path, path)
        place = self._array_of.setdefault((memory, repr(value.meta)), len(self.arrays))
        if place == len(self.arrays):
            self.arrays.append((self._entry_of[memory], [value.kind, value.dtype, list(value.shape), value.meta]))
        return {"$": place}


def _memory(array: Array) -> Hashable:
    return array if array.identity is None else array.identity
