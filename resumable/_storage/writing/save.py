"""One checkpoint in flight, and one rank's part in writing it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from resumable._errors import Abandoned
from resumable._progress import Progress
from resumable._protocols import Guard
from resumable._state.changes.weights import Alarms
from resumable._storage.directory.store import Store
from resumable._storage.format.draft import Draft, Entry
from resumable._storage.format.tensor_files import Seal
from resumable._storage.writing.holdings import Holdings, Stored
from resumable._storage.writing.placement import Placement

#: Gives every rank's value, in order, once all have given theirs.
Gather = Callable[[Any], list[Any]]


@dataclass
class Save:
    """One checkpoint in flight. Its files are written while the loop fetches the item that it names."""

    draft: Draft
    progress: list[Progress]
    series: str = ""
    rank: int = 0
    gather: Gather | None = None  # None for a process that saves alone
    is_agreed: Callable[[], bool] = lambda: True
    #: Whether this rank may hold training up until rank 0 has said what it writes. Asking may take a moment.
    may_ask: Callable[[], bool] = lambda: False
    #: Waits for one of this save's events, and raises if the event will not come.
    wait_for: Callable[[threading.Event], object] = threading.Event.wait
    alarms: Alarms = field(default_factory=dict)
    #: If this is true on any rank, a failure of the save is an error. Otherwise training goes on.
    is_required: bool = True
    guards: Sequence[Guard] = ()
    next_item: str | None = None
    is_urgent: bool = False  # the job is about to be killed
    is_copied: bool = False  # its arrays can no longer change
    #: Set once it is durable. It stays empty if the ranks did not all reach its save point.
    name: str = ""
    non_finite: list[str] = field(default_factory=list)
    error: BaseException | None = None
    is_cancelled: bool = False
    #: The entries that are copied only if rank 0 turns out to lack them. Training waits until that is `decided`.
    undecided: list[Entry] = field(default_factory=list)
    decided: threading.Event = field(default_factory=threading.Event)
    written: threading.Event = field(default_factory=threading.Event)
    complete: threading.Event = field(default_factory=threading.Event)  # the `Writer.saving` block has ended
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def has_undecided(self) -> bool:
        return bool(self.undecided) and not self.decided.is_set()


class Part:
    """One rank's files. An array that rank 0 has too is left to that rank. Each step may be tried again."""

    def __init__(self, store: Store, holdings: Holdings, save: Save, non_finite: dict[str, str]) -> None:
        self._store, self._holdings, self._save, self._non_finite = store, holdings, save, non_finite
        self._seals: dict[str, Seal] = {}
        self._elsewhere: dict[str, str] | None = None
        self._placement: Placement | None = None

    def begin(self) -> list[Any] | None:
        """On rank 0, begins the checkpoint and returns its name and, by hash, each array's file and key. Else None."""
        save = self._save
        if save.rank:
            self._holdings.unchanged(save.draft.entries)  # called only to hash the entries while rank 0 begins
            return None
        self._placement = self._placement or self._place(save.draft.entries)
        places = self._placement.places.items() if save.gather else ()
        return [self._store.begin(save.series), {entry.hash: it for entry, it in places if _may_be_shared(entry)}]

    def _place(self, own: list[Entry]) -> Placement:
        holdings, save = self._holdings, self._save
        reusable = holdings.reusable(save.draft.entries)
        reused = holdings.confirm({entry: reusable[entry] for entry in own if entry in reusable}, save.is_urgent)
        return Placement(own, reused, holdings.unchanged(own), save.rank)

    def _write_file(self, name: str, file: str, entries: dict[str, Entry]) -> None:
        if file in self._seals or self._save.is_cancelled:  # an earlier attempt may have written it
            return
        is_copied = self._save.is_copied and not self._save.has_undecided
        hashes = {key: entry.hash for key, entry in entries.items()} if is_copied else None
        arrays = {key: entry.as_saved() for key, entry in entries.items()}
        self._seals[file] = self._store.write(name, file, arrays, hashes)

    def write(self, name: str, shared: dict[str, list[str]]) -> dict[str, Any]:
        save, entries = self._save, self._save.draft.entries
        places = {it: shared[it.hash] for it in entries if save.rank and _may_be_shared(it) and it.hash in shared}
        self._placement = placement = self._placement or self._place([it for it in entries if it not in places])
        places |= placement.places
        if self._elsewhere is None:
            self._elsewhere = self._store.borrow(name, {file: it.path for file, it in placement.borrowed.items()})
            self._seals |= {file: stored.seal for file, stored in placement.borrowed.items()}
        for file, fresh in placement.fresh.items():
            self._write_file(name, file, fresh)
        if save.is_cancelled:
            raise Abandoned("the save was cancelled")
        save.decided.set()
        save.written.set()
        save.complete.wait()
        return {
            "files": msgspec.to_builtins(self._seals),
            "elsewhere": self._elsewhere,
            "non_finite": self._non_finite,
            "is_exact": save.draft.is_exact,
            "arrays": [places[entries[it.entry]] + it.description() for it in save.draft.arrays],
            "record": save.draft.text,
            "next_item": save.next_item,
        }

    def note(self, name: str, parts: list[dict[str, Any]]) -> None:
        """Records the committed checkpoint, so that later saves may share its files."""
        files = {
            file: Stored(part["elsewhere"].get(file, f"{name}/{file}"), Seal(*seal))
            for part in parts
            for file, seal in part["files"].items()
        }
        self._save.name, self._save.non_finite = name, list({it: 0 for part in parts for it in part["non_finite"]})
        self._holdings.note(self._save.series, files, (it[:2] for it in parts[self._save.rank]["arrays"]))


def _may_be_shared(entry: Entry) -> bool:
    return "shard" not in entry.array.meta
