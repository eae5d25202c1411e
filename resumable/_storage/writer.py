"""Writes one checkpoint at a time, off the training thread."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from resumable._errors import SaveError
from resumable._storage.copies import Copies
from resumable._storage.draft import Entry
from resumable._storage.holdings import Holdings
from resumable._storage.save import Part, Save
from resumable._storage.store import LOG_ORIGINS, Store


class Writer:
    def __init__(self, store: Store, on_done: Callable[[Save], None]) -> None:
        """`on_done` is called in the writing thread, when a save has been committed or dropped, or has failed."""
        self._store, self._on_done = store, on_done
        self.holdings = Holdings(store)
        self._copies = Copies(self.holdings)
        self._save: Save | None = None
        self._thread: threading.Thread | None = None
        importlib.import_module("tenacity")  # here, so that no worker is forked in mid-import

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
            deferred = [e for e in save.draft.entries if any(guard.covers(e.array) for guard in save.guards)]
            later = set(deferred)
            self._copies.take([entry for entry in save.draft.entries if entry not in later], later)
            save.is_copied = True
        for guard in save.guards:
            guard.hold()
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

    def _run(self, save: Save, deferred: list[Entry]) -> None:
        try:
            try:
                self._copies.copy(deferred)
            finally:
                for guard in save.guards:
                    guard.release()
            if save.is_agreed():
                self._copies.keep_changed()
                self._write(save)
        except BaseException as error:  # raised in the training thread, at its next save point
            save.error = error
        finally:
            save.draft.entries.clear()
            self._copies.release()
            save.written.set()
        self._on_done(save)

    def _write(self, save: Save) -> None:
        part = Part(self._store, Holdings(self._store) if save.series.startswith(LOG_ORIGINS) else self.holdings, save)
        try:
            name, shared = _together(save, part.begin)[0]
            parts = _together(save, lambda: part.write(name, shared))
            _together(save, lambda: self._store.commit(name, save.progress, parts) if save.rank == 0 else None)
        except SaveError:
            if save.rank == 0:
                self._store.clear_leftovers()  # on a full disk, this is room
            raise
        save.name = name
        part.note(name, parts)
        if save.rank == 0:
            self._store.prune(save.series, save.keep)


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
