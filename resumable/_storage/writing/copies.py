"""Copies a save's arrays so that training can go on, and keeps the buffers of those that will be copied again."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from itertools import groupby

from resumable._arrays import Array, Lent, LiveArray
from resumable._storage.format.draft import WORTH_SHARING, Entry
from resumable._storage.writing.holdings import Holdings
from resumable._system.memory import own_share_of_memory

#: A save's new copies may fill so much of this process's share of the free memory.
MOST_OF_FREE_MEMORY = 0.5
#: Less than this is not worth asking for.
_ALWAYS_AFFORDED = 16 << 20
#: For less than this a rank makes its own copy, which holds training up for less time than asking rank 0 does.
WORTH_WAITING_FOR = 64 << 20
_Place = tuple[str, str]


class Copies:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        #: By file and key, the copies of what had changed at the last save.
        self._spares: dict[_Place, Array] = {}
        #: For an array on a device, its mark at the last save and the hash that its bytes then had.
        self._hashes: dict[_Place, tuple[Hashable, str]] = {}
        self._marks: dict[Entry, Hashable] = {}
        self._made: list[Entry] = []

    def take(
        self, entries: list[Entry], later: Iterable[Entry], may_ask: Callable[[], bool] = lambda: False
    ) -> list[Entry]:
        """Copies the entries that are not stored already, while training waits. `copy` will be called for `later`.

        If it `may_ask` rank 0, it leaves out what that may have too, and returns it for `take_what_is_own`.
        """
        later = list(later)
        fresh = [entry for entry in entries if entry.place not in self._spares]
        if len(entries) - len(fresh) < len(self._spares):
            for place in self._spares.keys() - {entry.place for entry in (*entries, *later)}:
                del self._spares[place]
        # An array that changed last time is copied unhashed. Others are hashed in place, which is faster than copying.
        quiet = [entry for entry in fresh if _is_large(entry) and entry.array.mutable]
        for entry in self._holdings.reusable([entry for entry in quiet if self._is_cheap_to_hash(entry)]):
            entry.is_live = True
        fresh = [entry for entry in fresh if not entry.is_live]
        undecided = _worth_asking_about(fresh)  # one that has a spare was this rank's own at the last save
        if undecided and not may_ask():
            undecided = set()
        self._require_room([*(entry for entry in fresh if entry not in undecided), *later])
        self.copy([entry for entry in entries if not entry.is_live and entry not in undecided])
        return [entry for entry in fresh if entry in undecided]

    def take_what_is_own(self, entries: list[Entry], shared: Container[str]) -> None:
        """`shared` has the hashes of what rank 0 writes. Training has waited for them, so the entries are as saved."""
        for entry in entries:
            entry.is_live = entry.hash in shared
        own = [entry for entry in entries if not entry.is_live]
        self._require_room(own)
        self.copy(own)
        self.keep_changed()

    def _is_cheap_to_hash(self, entry: Entry) -> bool:
        """On a device it is, if its mark shows that it has its last hash. Any other crosses the bus as a copy."""
        mark = entry.array.mark() if isinstance(entry.array, LiveArray) else None
        if mark is None:
            return True
        self._marks[entry] = mark
        last_mark, last_hash = self._hashes.get(entry.place, (None, ""))
        if mark == last_mark:
            entry.known_hash = last_hash
        return mark == last_mark

    def _require_room(self, entries: list[Entry]) -> None:
        needed = sum(it.array.nbytes for it in entries if it.place not in self._spares and _needs_memory(it.array))
        if needed > _ALWAYS_AFFORDED and needed > (room := MOST_OF_FREE_MEMORY * own_share_of_memory()):
            raise MemoryError(f"it would take {needed >> 20} MiB, and this process may fill {int(room) >> 20} MiB")

    def copy(self, entries: list[Entry]) -> None:
        for cls, group in groupby(entries, lambda entry: type(entry.array)):
            alike = list(group)
            spares = [self._spares.pop(entry.place, None) for entry in alike]
            copies = cls.copy_all([entry.array for entry in alike], spares)
            for place, (entry, copy) in enumerate(zip(alike, copies, strict=True)):
                spares[place] = None  # one that did not fit is freed before the next copy is made
                entry.known_hash = None  # another thread may have changed the array since
                if copy is not entry.array:
                    entry.array = copy
                    self._made.append(entry)

    def keep_changed(self) -> None:
        """Keeps the copies of changed arrays as buffers for the next save. A first save cannot tell, and keeps none."""
        # A small array is copied at every save, whether it has changed or not.
        changed = (it for it in self._made if self._holdings and not (_is_large(it) and it in self._holdings))
        self._spares |= {entry.place: entry.array for entry in changed if not isinstance(entry.array, Lent)}
        self._hashes |= {entry.place: (mark, entry.hash) for entry, mark in self._marks.items()}

    def release(self) -> None:
        self._made, self._marks = [], {}


def _worth_asking_about(entries: list[Entry]) -> set[Entry]:
    whole = (entry for entry in entries if "shard" not in entry.array.meta)
    costly = {entry for entry in whole if _is_large(entry) and _needs_memory(entry.array)}
    return costly if sum(entry.array.nbytes for entry in costly) > WORTH_WAITING_FOR else set()


def _needs_memory(array: Array) -> bool:
    return isinstance(array, LiveArray) and (array.mutable or not array.is_on_host)


def is_on_a_device(entry: Entry) -> bool:
    return isinstance(entry.array, LiveArray) and not entry.array.is_on_host


def _is_large(entry: Entry) -> bool:
    return entry.array.nbytes >= WORTH_SHARING
