"""Writes one checkpoint at a time, off the training thread."""

from __future__ import annotations

import enum
import importlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from resumable._arrays import Array
from resumable._errors import SaveError
from resumable._progress import Progress
from resumable._protocols import Guard
from resumable._storage.format import Draft, Entry
from resumable._storage.store import Store

#: Gives every rank's value, in order, once all have given theirs.
Gather = Callable[[Any], list[Any]]


class Stage(enum.Enum):
    DRAFTED = "its arrays are still the program's"
    WRITING = "training may go on"
    COMMITTED = "it is durable, and has its name"
    DROPPED = "the ranks did not all reach its save point"
    FAILED = "its error is raised in the training thread"


@dataclass
class Save:
    """One checkpoint in flight. Its files are written while the loop fetches the item that it names."""

    draft: Draft
    progress: list[Progress]
    series: str = ""
    keep: int = 1
    rank: int = 0
    gather: Gather | None = None  # None for a process that saves alone
    is_agreed: Callable[[], bool] = lambda: True
    guards: Sequence[Guard] = ()
    next_item: str | None = None
    stage: Stage = Stage.DRAFTED
    name: str = ""
    error: BaseException | None = None
    is_cancelled: bool = False
    written: threading.Event = field(default_factory=threading.Event)
    complete: threading.Event = field(default_factory=threading.Event)  # its block has ended


class Writer:
    def __init__(self, store: Store, on_done: Callable[[Save], None]) -> None:
        """`on_done` is called in the writing thread, when a save has been committed or dropped, or has failed."""
        self._store, self._on_done = store, on_done
        self._spares: dict[tuple[str, str], Array] = {}
        self._save: Save | None = None
        self._thread: threading.Thread | None = None
        for module in ("safetensors", "tenacity"):  # here, so that no worker is forked in mid-import
            importlib.import_module(module)

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @contextmanager
    def saving(self, save: Save, background: bool, is_awaited: bool) -> Iterator[None]:
        """Within the block, training may change the state again. The save is committed once the block has ended.

        The last save must have been waited for before this one's state was read.
        """
        self._start(save, background)
        try:
            yield
        finally:
            save.complete.set()
            if is_awaited:
                self.wait()

    def _start(self, save: Save, background: bool) -> None:
        self._save, deferred = save, []
        if background:
            wanted = {(entry.file, entry.key) for entry in save.draft.entries}
            self._spares = {place: spare for place, spare in self._spares.items() if place in wanted}
            deferred = [e for e in save.draft.entries if any(guard.covers(e.array) for guard in save.guards)]
            later = set(map(id, deferred))
            self._copy([entry for entry in save.draft.entries if id(entry) not in later])
        for guard in save.guards:
            guard.hold()
        save.stage = Stage.WRITING
        self._thread = threading.Thread(target=self._run, args=(save, deferred), name="resumable-writer")
        self._thread.start()
        if not background:
            save.written.wait()

    def cancel(self) -> None:
        if self._save is not None:
            self._save.is_cancelled = True

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._save is not None and self._save.error is not None:
            self.wait()

    def wait(self) -> None:
        if self._thread is None or self._save is None:
            return
        self._save.complete.set()
        self._thread.join()
        error, self._thread, self._save = self._save.error, None, None
        if error is not None:
            raise error

    def _copy(self, entries: list[Entry]) -> None:
        copies: dict[Hashable, Array] = {}
        for entry in entries:
            place, live = (entry.file, entry.key), entry.array
            if live.identity is not None and (live.identity, repr(live.meta)) in copies:
                entry.array = copies[live.identity, repr(live.meta)]
                self._spares.pop(place, None)
            elif (copy := live.copy(self._spares.pop(place, None))) is not live:
                entry.array = self._spares[place] = copies[live.identity, repr(live.meta)] = copy

    def _run(self, save: Save, deferred: list[Entry]) -> None:
        try:
            try:
                self._copy(deferred)
            finally:
                for guard in save.guards:
                    guard.release()
            if save.is_agreed():
                self._write(save)
            else:
                save.stage = Stage.DROPPED
        except BaseException as error:  # raised in the training thread, at its next save point
            save.error, save.stage = error, Stage.FAILED
        finally:
            save.draft.entries.clear()
            save.written.set()
        self._on_done(save)

    def _write(self, save: Save) -> None:
        name, shared = _together(save, lambda: self._begin(save) if save.rank == 0 else None)[0]
        try:
            parts = _together(save, lambda: self._write_part(save, name, shared))
            _together(save, lambda: self._store.commit(name, save.progress, parts) if save.rank == 0 else None)
        except SaveError:
            if save.rank == 0:
                self._store.clear_leftovers()  # on a full disk, this is room
            raise
        save.name, save.stage = name, Stage.COMMITTED
        if save.rank == 0:
            self._store.prune(save.series, save.keep)

    def _begin(self, save: Save) -> list[Any]:
        """The checkpoint's name, and by hash where rank 0 puts each array, for others to refer to."""
        entries = filter(_may_be_shared, save.draft.entries) if save.gather else ()
        shared = {entry.array.digest(): [_file(entry, 0), entry.key] for entry in entries}
        return [self._store.begin(save.series), shared]

    def _write_part(self, save: Save, name: str, shared: dict[str, list[str]]) -> dict[str, Any]:
        files: dict[str, dict[str, Array]] = defaultdict(dict)
        places = []
        for entry in save.draft.entries:
            place = shared.get(entry.array.digest()) if save.rank and _may_be_shared(entry) else None
            if place is None:
                place = [_file(entry, save.rank), entry.key]
                files[place[0]][entry.key] = entry.array
            places.append(place)
        table = [places[entry] + description for entry, description in save.draft.arrays]
        seals = {}
        for file, arrays in files.items():
            if save.is_cancelled:
                raise SaveError("the save was cancelled")
            seals[file] = self._store.write(name, file, arrays)
        save.written.set()
        save.complete.wait()
        return {"files": seals, "arrays": table, "record": save.draft.text, "next_item": save.next_item}


def _file(entry: Entry, rank: int) -> str:
    return f"{entry.file}@{rank}.safetensors" if rank else f"{entry.file}.safetensors"


def _may_be_shared(entry: Entry) -> bool:
    return "shard" not in entry.array.meta


def _together(save: Save, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of one step. If it fails on one rank, it fails on all."""
    if save.gather is None:
        return [step()]
    try:
        result = step()
    except Exception as error:
        save.gather({"error": f"rank {save.rank}: {error}"})
        raise
    outcomes = save.gather({"result": result})
    for rank, outcome in enumerate(outcomes):
        if outcome is None or "error" in outcome:
            raise SaveError(f"the save failed on {outcome['error'] if outcome else f'rank {rank}, which has left'}")
    return [outcome["result"] for outcome in outcomes]
