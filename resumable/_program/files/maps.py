"""The files that the program's writable arrays lie in.

Such an array is saved and restored like any other, which takes a set-up that repeats itself. So a resume first makes
the file what the loops first found, if all that has been written since is provably this job's. If not, nothing is
written to it.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO

from msgspec.structs import replace

from resumable._arrays import Array, LiveArray, map_guards
from resumable._consent import Lost, refuse_inexact
from resumable._files.hearing.hearing import unheard
from resumable._files.journal.entries import Append, Change, Entry, Found, Mapped, look
from resumable._files.journal.journal import Line
from resumable._files.journal.maps import Ranges, blocks, hash_of, merged
from resumable._files.journal.writers import orphans, other_writers
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.plan import GRACE
from resumable._files.undoing.undoing import Undoing, write_all
from resumable._program.files.desk import Desk
from resumable._program.program import Program
from resumable._state.base.maps import place_of
from resumable._state.base.nodes import Node
from resumable._state.scan.graph import Scan
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.process import is_a_fork, started_at

#: The system rounds a process's start down by up to 10 ms, and no interpreter is up in these seconds.
_STARTING = 0.012
_NOT_OURS = "is a memory map that the loops write to, and it cannot be shown that nothing else has written to it"
_OTHER_DATA = "is a memory map whose data differs from the first run's: something else has written to it"


@dataclass
class _File:
    nodes: list[Node] = field(default_factory=list)
    ranges: Ranges = field(default_factory=list)

    @property
    def is_saved(self) -> bool:
        return all(node.array is not None and node.array.mutable for node in self.nodes)


def _files_in(scan: Scan) -> dict[str, _File]:
    files: defaultdict[str, _File] = defaultdict(_File)
    for node in scan.nodes:
        if (place := place_of(node.array)) is not None:
            files[place.path].nodes.append(node)
            files[place.path].ranges.append((place.start, place.end))
    return {path: _File(file.nodes, merged(file.ranges)) for path, file in files.items()}


class MappedFiles:
    def __init__(self, desk: Desk, program: Program) -> None:
        self._desk, self._program = desk, program
        self._recorder, self._maps = desk.recorder, desk.recorder.maps
        self._files: dict[str, _File] = {}
        #: What the journal says of those that it knows, once they are as the loops first found them, or in doubt.
        self._judged: dict[str, Mapped] = {}
        #: The paths of their arrays, whose data needs no other check.
        self.vouched_for: set[str] = set()
        #: The user has chosen that these stay as they are.
        self.left: set[str] = set()
        #: This launch has made these, so nothing is lost by writing to them.
        self._fresh: set[str] = set()
        self._checkpoint: Checkpoint | None = None
        self._replay_began = 0
        self._names: dict[str, str] = {}
        self._warned: set[str] = set()

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def find(self, scan: Scan) -> None:
        """A top-level loop is beginning."""
        self._files, self._judged = _files_in(scan), {}
        self._names = {path: file.nodes[0].path for path, file in self._files.items()}
        self._fresh = {path for path in self._files if self._is_from_set_up(look(path))}
        for path in filter(self._desk.bounds.is_spared, list(self._files)):
            self.vouched_for.update(node.path for node in self._files.pop(path).nodes)
            self.left.add(path)

    def _is_from_set_up(self, found: Found) -> bool:
        """Not a file that was written just before the launch, as by the line above it in a shell script."""
        is_too_early = not is_a_fork() and (found.time or 0) < (started_at() + _STARTING) * 1e9
        return self._recorder.logs.is_during_set_up(found.time) and not is_too_early

    # Going back

    def go_back(
        self, lines: list[Line], undoing: Undoing, as_launched: dict[str, Found], is_resume: bool
    ) -> dict[str, str]:
        """Returns the files that are in doubt, with the reasons."""
        histories: defaultdict[str, list[tuple[Mapped, int]]] = defaultdict(list)
        for line in lines:
            if isinstance(line.entry, Mapped) and line.rank == self._desk.rank and line.entry.path in self._files:
                histories[line.entry.path].append((line.entry, line.death))
        writers = other_writers(histories)
        groups = {entry.group for history in histories.values() for entry, _ in history}
        self._maps.orphans = orphans({process for found in writers.values() for process in found}, groups)
        doubts = {}
        for path, history in histories.items():
            entry = _summed_up(history, has_other_writers=bool(writers.get(path, set()) - self._maps.orphans))
            try:
                with unheard():
                    was_alive = _was_written_in_life(history, as_launched[path])
                    self._take_back(entry, was_alive, undoing, is_resume)
            except (InDoubt, OSError) as doubt:
                doubts[path] = str(doubt) if isinstance(doubt, InDoubt) else f"cannot be put back: {doubt}"
                self._judged[path] = replace(entry, is_shared=True)
        self.left.update(doubts)
        return doubts

    def _take_back(self, entry: Mapped, was_alive: bool, undoing: Undoing, is_resume: bool) -> None:
        """`was_alive` says that the job was, as the file was last written."""
        path = entry.path
        is_written = entry.is_written or (was_alive and look(path).time != entry.time)
        is_same = hash_of(path, entry.ranges, entry.is_sampled) == entry.hash
        if is_same and not (entry.is_sampled and is_written and path not in self._fresh):
            self._judged[path] = entry
        elif was_alive and self._is_provably_ours(entry):
            with undoing.changing(path, is_in_place=True), FileIO(path, "r+") as file:
                self._write_image(entry, file)
            undoing.refilled.append(path)
            self._judged[path] = entry
            self._fresh.add(path)
            self._program.look_again_at(self._files[path].nodes)
        elif is_resume or (is_written and path not in self._fresh):
            is_alone = entry.is_ours and not entry.is_shared
            raise InDoubt(_NOT_OURS if is_written and (was_alive or not is_alone) else _OTHER_DATA)

    def _is_provably_ours(self, entry: Mapped) -> bool:
        file = self._files[entry.path]
        is_restored_whole = file.is_saved and file.ranges == entry.ranges
        return entry.is_ours and not entry.is_shared and is_restored_whole and self._maps.has_image(entry)

    def _write_image(self, entry: Mapped, file: FileIO) -> None:
        pairs = zip(blocks(self._maps.image(entry), entry.ranges), blocks(entry.path, entry.ranges))
        for (offset, first), (_, present) in pairs:
            if first != present:
                file.seek(offset)
                write_all(file, first)

    def watch(self) -> None:
        """The loops find the files as they are now."""
        self._maps.entries = {}
        for path, file in self._files.items():
            earlier = self._judged.get(path)
            is_named = any(node.is_given for node in file.nodes)
            is_ours = is_named or path in self._fresh or (earlier is not None and earlier.is_ours)
            self._watch(path, is_ours, is_shared=earlier is not None and earlier.is_shared)
            self.vouched_for.update(node.path for node in file.nodes if earlier is not None)
        self._recorder.search_for_writers()

    def _watch(self, path: str, is_ours: bool, is_shared: bool) -> None:
        file = self._files[path]
        if not file.is_saved and path in self._fresh:
            with open(path, "rb") as opened:  # a write to a page that is not yet on the disk leaves the time as it is
                os.fsync(opened.fileno())
        entry = Mapped(path, file.ranges, hash_of(path, file.ranges, not file.is_saved), look(path).time or 0)
        entry.is_sampled, entry.is_shared, entry.group = not file.is_saved, is_shared, _process_group()
        self._recorder.mapping(entry, is_ours and file.is_saved and not is_shared)

    # The restore

    @contextmanager
    def guarding(self, checkpoint: Checkpoint) -> Iterator[None]:
        self._checkpoint, self._replay_began = checkpoint, self._desk.journal.mark
        map_guards.append(self)
        try:
            yield
        finally:
            map_guards.remove(self)
            self._checkpoint = None

    def _is_made_by_the_replay(self, path: str) -> bool:
        if path in self._recorder.made_out_of_bounds:
            return True
        with unheard():
            entries = [line.entry for line in self._desk.journal.read(self._replay_began) if line.entry.path == path]
        return any(map(_finds_it_empty, entries))

    def holds_back(self, array: LiveArray, saved: Array) -> bool:
        """Raises if the array needs other bytes, and may not get them."""
        if (place := place_of(array)) is None:
            return False
        path, desk = place.path, self._desk
        if desk.bounds.is_spared(path):
            self.left.add(path)
        if path in self.left or array.digest() == saved.digest():
            return True
        try:
            self._prepare(path, saved)
            return False
        except InDoubt as doubt:
            cause = f"{desk.shown(path)} {doubt}"
        refuse_inexact(cause, f"To leave it as it is, pass ignore={[desk.as_ignored(path)]!r}.", page="memory-map")
        self.left.add(path)
        if path in self._files:
            self._watch(path, is_ours=False, is_shared=True)
        return True

    def _prepare(self, path: str, saved: Array) -> None:
        """For a write. Raises `InDoubt`."""
        assert self._checkpoint is not None
        entry = self._maps.entries.get(path)
        is_replayed = entry is None and self._is_made_by_the_replay(path)
        if entry.is_shared if entry is not None else other_writers([path]):
            raise InDoubt(_NOT_OURS)
        if is_replayed or (path in self._fresh and path in self._judged):
            return
        if path not in self._judged and path not in self._fresh:
            record = self._checkpoint.ranks[0]
            is_only_read = any(value == saved.digest() for _, value in record.settings.values())
            if record.files is not None or is_only_read:
                raise InDoubt(_OTHER_DATA if is_only_read else _NOT_OURS)
            if path in self._files:  # an earlier release kept no journal, and promised to put it back
                self._watch(path, is_ours=True, is_shared=False)
        with Undoing(self._recorder, ()).changing(path, is_in_place=True):
            pass  # it keeps an image of what is about to be displaced
        self._recorder.restate()

    # While the loops run

    def settle(self) -> None:
        """The loops go on from here."""
        self._files = {}  # which must not keep the arrays alive
        with self._recorder.lock:
            self._maps.listen()

    def follow(self, scan: Scan) -> None:
        """Before a checkpoint. It could not fill again what the program has let go of, so that never goes back."""
        files = _files_in(scan) if self._maps.entries else {}
        for path, entry in list(self._maps.entries.items()):
            ranges = files[path].ranges if path in files else []
            if merged([*ranges, *entry.ranges]) != ranges:
                del self._maps.entries[path]

    def tell(self) -> None:
        for path, entry in list(self._maps.entries.items()):
            if path not in self._warned and (entry.is_shared or not entry.is_ours) and _has_changed(entry):
                self._warned.add(path)
                self._warn(entry)

    def _warn(self, entry: Mapped) -> None:
        name, ignored = self._names[entry.path], self._desk.as_ignored(entry.path)
        if entry.is_sampled:
            cause, remedy = "is too large to be saved", ""
        elif entry.is_shared:
            cause, remedy = "another process writes to", "Give each job a file of its own. "
        else:
            cause = "this run has not made, so other jobs may write to it too"
            remedy = f"If none does, pass state={{{name.rpartition(':')[2]!r}: {name.rpartition(':')[2]}}}. "
        message = (
            f"{name} has changed, and lies in {self._desk.shown(entry.path)}, a memory map that {cause}. A resume "
            f"will not write to it, and will be refused. {remedy}If it may stay as the kill leaves it, pass "
            f"ignore={[ignored]!r}."
        )
        if entry.is_sampled:  # the checkpoint lacks it, whatever becomes of the file and the journal
            self._program.ledger.lasting.append(Lost(message, ignored))
        self._program.ledger.warn_once(message, page="memory-map")


def _finds_it_empty(entry: Entry) -> bool:
    if isinstance(entry, Change):
        return not entry.is_proved and not entry.found.size
    return isinstance(entry, Append) and not entry.offset


def _process_group() -> int:
    return os.getpgrp() if hasattr(os, "getpgrp") else 0


def _has_changed(entry: Mapped) -> bool:
    found = look(entry.path)
    if found.kind != "file" or entry.is_sampled:
        return found.kind == "file" and found.time != entry.time
    return hash_of(entry.path, entry.ranges, is_sampled=False) != entry.hash


def _summed_up(history: list[tuple[Mapped, int]], has_other_writers: bool) -> Mapped:
    is_shared = has_other_writers or any(entry.is_shared for entry, _ in history)
    return replace(history[0][0], is_shared=is_shared, is_written=any(entry.is_written for entry, _ in history))


def _was_written_in_life(history: list[tuple[Mapped, int]], as_launched: Found) -> bool:
    """Whether the file was last written while a launch had it mapped. Each entry comes with its launch's death."""
    first = history[0][0]
    last, death = [(entry, death) for entry, death in history if entry.hash == first.hash][-1]
    last_written = min(as_launched.time or 0, look(first.path).time or 0)  # the undoing may have given it a new time
    return first.time <= last_written <= (last.last_time or death + GRACE)
