"""Works out from a journal what was at each path at a mark, and whether all that has come since is this job's."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from resumable._files.hearing.unseen import is_as_it_was
from resumable._files.journal.entries import (
    NOTHING,
    After,
    Append,
    Change,
    Doubt,
    Found,
    Growing,
    Landed,
    Made,
    Mapped,
    Retimed,
    SetUp,
    Shared,
    Unseen,
    look,
)
from resumable._files.journal.journal import Line
from resumable._files.journal.logs import Logs
from resumable._files.journal.origins import (
    HASHED_BYTES,
    begins_with,
    hash_of_ranges,
    is_made_anew,
    is_repeated,
    read_range,
)
from resumable._files.undoing.appends import InDoubt, own_ranges
from resumable._files.undoing.cuts import without_cuts

#: A file that was written more than this long after the job's last sign of life is not the job's. In nanoseconds.
GRACE = 300_000_000
_GROWN = "has grown, and it cannot be told whether this job or another wrote that"


@dataclass
class Step:
    """What to put at a path."""

    path: str
    present: Found
    target: Found
    #: For a file: where its bytes are, and the ranges to leave out. The source may be the file itself.
    source: str = ""
    cuts: list[tuple[int, int]] = field(default_factory=list)
    #: The time of the first entry that it undoes.
    since: int | None = None
    #: Of the ranges, as they were planned.
    hash: str | None = None


def by_path(lines: Iterable[Line]) -> dict[str, list[Line]]:
    """Each path's history. A process's own entries keep their order, even if its clock was set back."""
    clocks: dict[str, int] = {}
    timed = []
    for line in lines:
        clocks[line.launch] = max(clocks.get(line.launch, 0), line.time)
        timed.append((clocks[line.launch], line))
    histories = defaultdict(list)
    for _, line in sorted(timed, key=lambda pair: pair[0]):
        histories[line.entry.path].append(line)
    return dict(histories)


def learn(logs: Logs, lines: list[Line]) -> None:
    """Takes in what the entries say of the files themselves."""
    for line in lines:
        if isinstance(line.entry, SetUp):
            logs.origins.setdefault(line.entry.path, line.entry.origin)
        elif isinstance(line.entry, Shared):
            logs.shared.add(line.entry.path)
        elif isinstance(line.entry, Change) and not line.entry.is_proved:
            logs.note_rewritten(line.entry.path)


def first_changes(lines: list[Line]) -> dict[str, Change]:
    changes = ((path, (it.entry for it in own if isinstance(it.entry, Change))) for path, own in by_path(lines).items())
    return {path: first for path, found in changes if (first := next(found, None)) is not None}


def first_gap(lines: list[Line]) -> int:
    """The place of the first entry that found what the job had not left there. Past the end if there is none."""
    start = next((place for place, line in enumerate(lines) if isinstance(line.entry, Change)), len(lines))
    gap = _Trail(lines[start:]).first_gap if start < len(lines) else None
    return len(lines) if gap is None else start + gap


def what_is_at(path: str) -> Found:
    """Nothing, if a link has taken the place of one of its folders."""
    folder = os.path.dirname(path)
    return look(path) if os.path.realpath(folder) == folder else NOTHING


def plan(path: str, lines: list[Line], logs: Logs, wiped: Step | None = None, launch: str = "") -> Step | None:
    """None if there is nothing to do. Raises `InDoubt`.

    `wiped` would bring back what set-up code has removed. `launch` is the present one.
    """
    present, lines = what_is_at(path), without_cuts(lines)
    first = next((place for place, line in enumerate(lines) if isinstance(line.entry, Change)), len(lines))
    step = replace(wiped, present=present) if wiped else Step(path, present, present, path)
    step.since, is_proved = min((line.time for line in lines), default=None), False
    if first < len(lines) and wiped is None:
        change = lines[first].entry
        assert isinstance(change, Change)
        step.target, is_proved = change.found, change.is_proved
        step.source = _image(lines[first], present)
    _refuse_unseen(lines[:first], step.target)
    _leave_out_appends(step, lines[:first], logs, is_proved)
    if _is_done(step):
        return None
    if step.target.kind == "file" and not step.source:
        raise InDoubt("was written over or removed, and what it held could not be kept")
    changes = lines[first:]
    if changes and not _is_replays(path, changes, logs, launch) and not _is_ours(path, present, changes, logs):
        raise InDoubt("has been changed by something else since the loops wrote it")
    return step


def _image(line: Line, present: Found) -> str:
    change = line.entry
    assert isinstance(change, Change)
    image = os.path.join(line.folder, change.image)
    if change.image.isdecimal() and look(image).matches(change.found):
        return image
    return change.path if present.matches(change.found) else ""


def _was_alive(line: Line, found: Found) -> bool:
    return (found.time or 0) <= line.death + GRACE


def _refuse_unseen(lines: list[Line], found: Found) -> None:
    last_append = max((place for place, line in enumerate(lines) if isinstance(line.entry, Append)), default=-1)
    for place, line in enumerate(lines):
        entry = line.entry
        is_watched = isinstance(entry, Unseen) and place > last_append and not is_as_it_was(found, entry.found)
        if isinstance(entry, Doubt) or (is_watched and found.kind == "file" and _was_alive(line, found)):
            raise InDoubt("has been written by code in C or by another process, which cannot be undone")


def _leave_out_appends(step: Step, lines: list[Line], logs: Logs, is_proved: bool) -> None:
    if step.target.kind != "file" or not step.source or not lines:
        return
    is_shared = step.path in logs.shared
    if step.target.size and not (step.source == step.path and _is_emptied(step.path, step.present, lines, logs)):
        step.cuts = own_ranges(step.source, step.target.size, lines, is_shared)
        step.cuts += _unseen_tail(step, lines, logs, is_proved)
        with open(step.source, "rb") as file:
            step.hash = hash_of_ranges(file, step.cuts)
    is_empty = sum(end - start for start, end in step.cuts) == step.target.size
    is_made = any(isinstance(line.entry, Made) for line in lines)
    if is_made and is_empty:
        step.target, step.cuts = NOTHING, []
    elif is_made and step.cuts and step.cuts[0][0] == 0:
        raise InDoubt("was begun by this job and added to by another, so a header would not be written again")


def _is_emptied(path: str, present: Found, lines: list[Line], logs: Logs) -> bool:
    """Whether set-up code has begun the file anew, so that none of the appends is in it."""
    first = next((line.entry.offset for line in lines if isinstance(line.entry, Append | Growing)), 0)
    return present.size <= first and _is_from_set_up(path, present, logs)


def _unseen_tail(step: Step, lines: list[Line], logs: Logs, is_proved: bool) -> list[tuple[int, int]]:
    """What the job may have appended unseen in its last moments."""
    writes = [line for line in lines if isinstance(line.entry, Append | Landed | After | Growing)]
    entry = writes[-1].entry if writes else None
    if not isinstance(entry, Growing) or step.target.size <= entry.offset:
        return []
    if entry.writes == "also":
        return _header_or_doubt(step, entry.offset, logs)
    is_ours = _was_alive(writes[-1], step.target)
    if entry.writes == "does":  # set-up code may have given it a later time
        is_ours |= is_proved or (step.path in logs.origins and logs.is_from_set_up(step.target))
    if entry.writes == "alone" or (is_ours and step.path not in logs.shared):
        return [(max([entry.offset, *(end for _, end in step.cuts[-1:])]), step.target.size)]
    if entry.writes == "does":
        raise InDoubt(_GROWN)
    return []


def _header_or_doubt(step: Step, offset: int, logs: Logs) -> list[tuple[int, int]]:
    if _is_from_set_up(step.path, step.present, logs):
        return []
    if not _has_another_header(step.path, step.present, Found("file", offset), logs):
        raise InDoubt(_GROWN)
    return [(offset, step.target.size)]


def _is_done(step: Step) -> bool:
    present, target = step.present, step.target
    if step.cuts or (present.kind, present.size, present.target) != (target.kind, target.size, target.target):
        return False
    if target.kind != "file" or step.source == step.path:
        return True
    return bool(step.source) and begins_with(step.path, step.source)


def _is_from_set_up(path: str, present: Found, logs: Logs) -> bool:
    origin = logs.origins.get(path)
    return origin is not None and logs.is_from_set_up(present) and is_made_anew(origin, path, present)


def _has_another_header(path: str, present: Found, known: Found, logs: Logs) -> bool:
    origin, added = logs.origins.get(path), present.size - known.size
    if origin is None or path in logs.shared or not logs.is_from_set_up(present) or not 0 < added <= HASHED_BYTES:
        return False
    return is_repeated(origin, read_range(path, known.size, added))


def _is_replays(path: str, lines: list[Line], logs: Logs, launch: str) -> bool:
    """What this launch's replay has written over goes back in any case, or earlier output would be lost."""
    first, last = lines[0], lines[-1]
    is_replayed = isinstance(first.entry, Change) and first.entry.is_replayed
    return is_replayed and first.launch == last.launch == launch and path not in logs.shared


def _is_ours(path: str, present: Found, lines: list[Line], logs: Logs) -> bool:
    """Whether the entries lead, without a gap, from the first change to what is there."""
    if present.kind in ("nothing", "folder"):  # a folder is removed only if it is empty
        return True
    if _is_from_set_up(path, present, logs):
        return True
    changes = (line.entry for line in lines if isinstance(line.entry, Change))
    if path in logs.shared and any(not (it.is_proved or it.is_replayed) for it in changes):
        return False  # another job may have written it between any two entries
    ranks = {line.rank for line in lines}
    if len(ranks) == 1:
        trail = _Trail(lines)
        ends = (it for it in trail.known or () if _has_another_header(path, present, it, logs))
        return trail.leads_to(next(ends, present), may_have_gaps=False)
    # Several ranks have written it at once, so each has found the others' bytes.
    trails = (_Trail([line for line in lines if line.rank == rank]) for rank in ranks)
    return any(trail.leads_to(present, may_have_gaps=True) for trail in trails)


class _Trail:
    """Follows one path through its entries."""

    def __init__(self, lines: list[Line]) -> None:
        #: What may be there, since a deed that was told of may have failed. None while it is being written unseen.
        self.known: list[Found] | None = None
        self._has_gap = self._may_have_grown = False
        self._last, self._began = lines[-1], lines[0].time
        self.first_gap: int | None = None
        for place, line in enumerate(lines):
            self._follow(line)
            if self._has_gap and self.first_gap is None:
                self.first_gap = place

    def _check(self, found: Found) -> None:
        if self.known is not None and not any(found.matches(it) for it in self.known):
            self._has_gap = True

    def _follow(self, line: Line) -> None:
        entry = line.entry
        if isinstance(entry, Change | After | Append):
            self._last, self._may_have_grown = line, False
        match entry:
            case Change():
                self._check(entry.found)
                self._has_gap &= not entry.is_proved
                self.known = None if entry.result is None else [entry.result, entry.found]
            case After():
                self._check(Found(entry.found.kind, entry.found.size, target=entry.found.target))
                self.known = [entry.found]
            case Append():
                self._check(Found("file", entry.offset))
                self.known = [Found("file", entry.offset + entry.size)]
                self._may_have_grown = not line.is_done
            case Landed():
                planned = self._last.entry
                self._has_gap |= not isinstance(planned, Append) or planned.offset != entry.offset
                self.known = [Found("file", entry.offset + entry.size)]
            case Made():
                self._check(NOTHING)
                self.known = [Found("file"), NOTHING]
            case Growing():
                if entry.offset:
                    self._check(Found("file", entry.offset))
                self._last, self._may_have_grown = line, True
            case Retimed() | Unseen() | Mapped():
                self._last, self.known = line, None

    def leads_to(self, present: Found, may_have_gaps: bool) -> bool:
        if self._has_gap and not may_have_gaps:
            return False
        matching = [it for it in self.known or () if it.matches(present)]
        if any(it.time is not None or it.kind != "file" for it in matching):
            return True
        is_possible = self.known is None or self._may_have_grown or bool(matching)
        return (
            is_possible and present.kind == "file" and _was_alive(self._last, present) and not self._is_older(present)
        )

    def _is_older(self, present: Found) -> bool:
        """Whether it was written before the job began to write it, as is a backup that has been moved there."""
        entry = self._last.entry
        if isinstance(entry, Retimed | Unseen) or (isinstance(entry, Change) and entry.is_proved):
            return False
        if isinstance(entry, Change) and present.matches(entry.found):  # the kill came before the deed
            return False
        return (present.time or 0) < min(self._began, self._last.death) - GRACE and not self._may_have_grown
