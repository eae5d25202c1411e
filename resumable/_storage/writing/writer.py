"""Writes one checkpoint at a time, off the training thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from resumable._errors import Abandoned, SaveError, notify
from resumable._storage.directory import retention
from resumable._storage.directory.store import Store
from resumable._storage.format.draft import Entry
from resumable._storage.writing.copies import Copies, is_on_a_device
from resumable._storage.writing.finite import Inspector
from resumable._storage.writing.holdings import Holdings
from resumable._storage.writing.save import Part, Save
from resumable._system.retry import PAUSES, is_out_of_room

#: For so many seconds the training thread may finish its save point without having to share the interpreter.
_HEAD_START = 0.005


class Writer:
    def __init__(
        self,
        store: Store,
        keep: int,
        on_done: Callable[[Save], None],
        wake_up: Callable[[], None],
        find_room: Callable[[int], bool],
    ) -> None:
        """`on_done` is called in the writing thread, when a save has been committed or dropped, or has failed.

        After that, `wake_up` has the training thread come and `check`. `find_room` is asked to free so many bytes
        when the disk is full and no checkpoint can be spared.
        """
        self._find_room = find_room
        self._store, self._keep, self._on_done, self._wake_up = store, keep, on_done, wake_up
        self._is_tidy = True  # no failed step has left files behind
        self.holdings = Holdings(store)
        self._copies = Copies(self.holdings)
        self._save: Save | None = None
        self._thread: threading.Thread | None = None
        self.inspector = Inspector()
        #: How long the last checkpoint took to write.
        self.last_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        return self._save is not None and not self._save.ended.is_set()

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
            later = {entry for guard in save.guards for entry in save.draft.entries if guard.covers(entry.array)}
            deferred = [entry for entry in save.draft.entries if entry in later]
            try:
                now = [entry for entry in save.draft.entries if entry not in later]
                save.undecided = self._copies.take(now, later, save.may_ask)
                save.is_copied = True
            except MemoryError as error:
                notify(f"there is no memory for a copy, so training waits for this save: {error}")
                background, deferred = False, []
        elif on_devices := list(filter(is_on_a_device, save.draft.entries)):
            with suppress(MemoryError):  # then each crosses the bus in pieces, to be hashed and again to be written
                self._copies.take(on_devices, [])
        for guard in save.guards:
            guard.hold()
        self._thread = threading.Thread(target=self._run, args=(save, deferred), name="resumable-writer")
        self._thread.daemon = save.gather is not None  # it may hang on a store whose host has gone
        self._thread.start()
        if not background:
            self._wait_for(save, save.written)
        elif save.undecided:
            # If a rank is silent the save is cancelled, and the writing thread tells of that.
            with nullcontext() if save.is_required else suppress(Abandoned):
                self._wait_for(save, save.decided)

    def _wait_for(self, save: Save, event: threading.Event) -> None:
        try:
            save.wait_for(event)
        except BaseException:
            save.is_cancelled = True  # it may hold live arrays, which the program is about to have back
            save.complete.set()
            raise

    def cancel(self) -> None:
        if self._save is not None:
            self._save.is_cancelled = True

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._save is not None and self._save.ended.is_set():
            self.wait()

    def has_ended(self) -> bool:
        """Waits for the save in flight, and returns whether it ended. If the wait is abandoned, the save goes on."""
        with suppress(Abandoned):
            if self._save is not None:
                self._save.wait_for(self._save.ended)
        return not self.is_busy

    def wait(self) -> None:
        if self._thread is None or self._save is None:
            return
        self._save.complete.set()
        if self._save.is_cancelled and self._save.gather and not self._save.ended.wait(1):
            # The writing thread is waiting for another rank, and cannot be interrupted.
            raise Abandoned("the save was cancelled")
        self._wait_for(self._save, self._save.ended)
        self._thread.join()
        error, self._thread, self._save = self._save.error, None, None
        if error is not None:
            raise error

    def _run(self, save: Save, deferred: list[Entry]) -> None:
        if save.is_copied and not save.undecided:
            save.complete.wait(_HEAD_START)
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
            save.undecided = []
            self._copies.release()
            self.holdings.close()
            save.decided.set()
            save.written.set()
        try:
            self._on_done(save)
        finally:
            save.ended.set()
            self._wake_up()

    def _write(self, save: Save) -> None:
        store, is_first, began = self._store, save.rank == 0, time.perf_counter()
        part = Part(store, self.holdings, save, self.inspector.inspect(save.draft.entries, save.alarms))
        try:
            name, shared = self._step(save, part.begin)[0]
            parts = self._step(save, lambda: self._write_part(save, part, name, shared))
            self._step(save, lambda: store.commit(name, save.progress, parts) if is_first else None)
        except SaveError as error:
            # Clear what the failed save left, unless another rank may still be writing there.
            if is_first and not (save.gather and isinstance(error, Abandoned)):
                with suppress(OSError):  # the first error says more, and the next save tries again
                    store.clear_leftovers()
                    self._is_tidy = True
            raise
        part.note(name, parts)
        self.last_seconds = time.perf_counter() - began
        if is_first:
            self._tidy(save)

    def _write_part(self, save: Save, part: Part, name: str, shared: dict[str, list[str]]) -> dict[str, Any]:
        if save.has_undecided:
            with suppress(MemoryError):  # then training waits until they are written from where they lie
                self._copies.take_what_is_own(save.undecided, shared)
                save.decided.set()
        return part.write(name, shared)

    def _tidy(self, save: Save) -> None:
        try:
            if not self._is_tidy:
                self._store.clear_leftovers()
            self._is_tidy = True
            retention.prune(self._store, save.series, 1 if save.series else self._keep)
        except OSError as error:  # the save is durable all the same
            self._is_tidy = False
            notify(f"could not delete older checkpoints in {self._store}, and will try again: {error}")

    def _step(self, save: Save, step: Callable[[], Any]) -> list[Any]:
        """Runs one step on all ranks, with retries. All make the same attempts, since all hear of the same error."""
        failures = 0
        ways_to_make_room: list[Callable[[Save], bool]] = [self._delete_early, self._ask_for_room]
        while True:
            try:
                return _together(save, step)
            except Abandoned:
                self._is_tidy = False
                raise
            except OSError as error:
                self._is_tidy = False
                if is_out_of_room(error) and self._make_room(save, ways_to_make_room):
                    continue
                # Training waits for a save that is under way before it begins the next, so this must end soon.
                if failures == (len(PAUSES) if save.is_required else 1):
                    failure = SaveError(f"could not write to {self._store}: {error}. The last good checkpoint stands.")
                    raise failure from error
                time.sleep(PAUSES[failures])
                failures += 1

    def _make_room(self, save: Save, ways: list[Callable[[Save], bool]]) -> bool:
        """Uses up the `ways` in turn, until one has freed something on any rank."""
        while ways:
            if any(_together(save, partial(self._try, ways.pop(0), save))):
                return True
        return False

    def _delete_early(self, save: Save) -> bool:
        return save.rank == 0 and retention.make_room(self._store, self._keep)

    def _ask_for_room(self, save: Save) -> bool:
        fresh = (entry for entry in save.draft.entries if entry not in self.holdings)
        return self._find_room(len(save.draft.text) + sum(entry.array.nbytes for entry in fresh))

    def _try(self, way: Callable[[Save], bool], save: Save) -> bool:
        try:
            return way(save)
        except OSError as error:
            notify(f"could not make room in {self._store}: {error}")
            return False


def _together(save: Save, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of one step. If it fails on one rank, it fails on all."""
    if save.gather is None:
        return [step()]
    failure = None
    try:
        mine = {"result": step()}
    except Exception as error:
        is_passing = isinstance(error, OSError) and not isinstance(error, Abandoned)
        failure, mine = error, {"error": str(error), "is_passing": is_passing, "errno": getattr(error, "errno", None)}
    outcomes = save.gather(mine | {"is_required": save.is_required})
    if None in outcomes:
        raise Abandoned(f"rank {outcomes.index(None)} has left the run") from failure
    save.is_required = any(outcome["is_required"] for outcome in outcomes)
    failed = sorted((it["is_passing"], rank) for rank, it in enumerate(outcomes) if "error" in it)
    if not failed:
        return [outcome["result"] for outcome in outcomes]
    if failure is not None and not isinstance(failure, OSError):
        raise failure
    is_passing, rank = failed[0]
    shared = (OSError if is_passing else Abandoned)(f"on rank {rank}, {outcomes[rank]['error']}")
    shared.errno = outcomes[rank]["errno"]
    raise shared from failure
