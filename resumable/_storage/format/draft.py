"""One rank's part of a checkpoint on its way out: its record as text, and the arrays that it refers to."""

from __future__ import annotations

import json
from collections.abc import Hashable
from functools import lru_cache
from itertools import count, repeat
from operator import itemgetter
from typing import Any

from msgspec import Struct, to_builtins

from resumable._arrays import Array
from resumable._errors import Abandoned
from resumable._records import ObjectRecord, RankRecord, WholeRecord, as_written
from resumable._storage.format.format import escape

#: Holds every array that is in no object's `state_dict`. No escaped object name has an `@`.
REST = "@rest"
#: Fewer bytes than this are written again rather than shared, so that an object's file stays whole.
WORTH_SHARING = 1 << 16
_OWN = "state_dict."


class Entry(Struct, eq=False, gc=False):
    """One array, and the file that it belongs in."""

    #: The file, and the key there.
    place: tuple[str, str]
    array: Array
    #: The path of the object or the variable that holds the array, if any; and the array's own path from there.
    owner: str = ""
    path_inside: str | None = None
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
    def name(self) -> str:
        return self.owner if self.path_inside is None else f"{self.owner}.{self.path_inside}"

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


class Reference(Struct, gc=False):
    """What the record refers to: the entry that has the bytes, and how to make a tensor of them."""

    entry: int
    kind: str
    dtype: str
    shape: tuple[int, ...]
    meta: dict[str, Any]

    def description(self) -> list[Any]:
        return [self.kind, self.dtype, list(self.shape), self.meta]


class Draft:
    def __init__(self, record: RankRecord) -> None:
        self.entries: list[Entry] = []
        self.arrays: list[Reference] = []
        self._entry_of: dict[Hashable, int] = {}
        #: By entry, the ways in which it is referred to. Tied arrays may differ in their `meta`.
        self._ways: dict[int, tuple[int, ...]] = {}
        self._keys: set[tuple[str, str]] = set()
        self._numbers: dict[Array, int] = {}  # of the references that were made all at once
        for node in record.now.nodes:
            if isinstance(node, ObjectRecord):
                self._claim(node.path, node.state)
        wholes = (node for node in record.now.nodes if isinstance(node, WholeRecord))
        self._paths = {_memory(node.whole): node.path for node in wholes if isinstance(node.whole, Array)}
        self.is_exact = not record.lost
        self.text = json.dumps(record, default=self._refer, separators=(",", ":"), check_circular=False)
        del self._entry_of, self._ways, self._keys, self._numbers  # or the garbage collector would walk them

    def _claim(self, name: str, state: Any) -> None:
        """Assigns the arrays of an object's `state_dict` to its file. Large tied arrays go in only once."""
        file, first = escape(name), len(self.entries)
        found: list[Any] = []
        to_builtins(state, enc_hook=found.append)  # the quickest walk of a tree
        own = [array for array in found if isinstance(array, Array) and array.key.startswith(_OWN)]
        if self._add_all(file, own, name):
            return
        for array in own:
            number = len(self.entries)
            known = self._entry_of.setdefault(_memory(array), number)
            if known == number or (known >= first and array.nbytes < WORTH_SHARING):
                key = array.key.removeprefix(_OWN)
                self._add(file, key, array, name, key)

    def _add_all(self, file: str, arrays: list[Array], owner: str) -> bool:
        """Gives each array an entry and a reference. False, with nothing done, if any is tied or needs another key."""
        entries, references = len(self.entries), len(self.arrays)
        identities = [array.identity for array in arrays]
        entry_of = dict(zip(identities, count(entries)))
        if len(entry_of) < len(arrays) or None in entry_of or not entry_of.keys().isdisjoint(self._entry_of):
            return False
        places = _places(file, tuple(array.key for array in arrays))
        if places is None or not self._keys.isdisjoint(places):
            return False
        self.entries += map(Entry, places, arrays, repeat(owner), map(itemgetter(1), places), identities)
        for entry, array in enumerate(arrays, entries):
            self.arrays.append(Reference(entry, array.kind, array.dtype, array.shape, array.meta))
        self._entry_of |= entry_of
        self._keys.update(places)
        self._ways.update(zip(entry_of.values(), zip(count(references))))
        self._numbers.update(zip(arrays, count(references)))
        return True

    def _add(self, file: str, key: str, array: Array, owner: str, path_inside: str | None = None) -> None:
        place = file, key if key.isascii() else key.encode(errors="replace").decode()
        if place in self._keys or key == "__metadata__":
            place = file, f"{place[1]}#{len(self.entries)}"
        self._keys.add(place)
        self.entries.append(Entry(place, array, owner, path_inside, array.identity))

    def _refer(self, value: Array | Struct) -> Any:
        if not isinstance(value, Array):
            return as_written(value)
        if value in self._numbers:
            return {"$": self._numbers[value]}
        memory = _memory(value)
        entry = self._entry_of.get(memory)
        if entry is None:
            entry = self._entry_of[memory] = len(self.entries)
            self._add(REST, str(entry), value, self._paths.get(memory, ""))
        ways = self._ways.get(entry, ())
        for place in ways:
            if self.arrays[place].meta == value.meta:
                return {"$": place}
        place = len(self.arrays)
        self._ways[entry] = (*ways, place)
        self.arrays.append(Reference(entry, value.kind, value.dtype, value.shape, value.meta))
        return {"$": place}


@lru_cache(maxsize=16)
def _places(file: str, paths: tuple[str, ...]) -> list[tuple[str, str]] | None:
    """They are the same from save to save. None unless each array can have its own path as its key."""
    keys = [path.removeprefix(_OWN) for path in paths]
    are_usable = len(set(keys)) == len(keys) and all(map(str.isascii, keys)) and "__metadata__" not in keys
    return [(file, key) for key in keys] if are_usable else None


def _memory(array: Array) -> Hashable:
    return array if array.identity is None else array.identity
