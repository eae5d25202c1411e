"""Reads what the journals of all ranks say of the time since a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from resumable._engine.files.desk import Desk
from resumable._errors import MALFORMED
from resumable._files.entries import Append, Change, Made
from resumable._files.journal import BROKEN, Head, Journal, Line, listing, read_head
from resumable._files.whence import Site, Whence


@dataclass
class History:
    #: By rank, this run's journals.
    journals: dict[int, Journal] = field(default_factory=dict)
    #: The folders that hold another run's.
    strangers: list[str] = field(default_factory=list)
    #: With the paths as they are here.
    lines: list[Line] = field(default_factory=list)
    #: The changed paths that a journal from elsewhere names, and that nothing shows to be this job's.
    unplaced: set[str] = field(default_factory=set)
    #: The folders that stay, though code that runs again has made them.
    standing: set[str] = field(default_factory=set)
    #: Why entries are missing, if that is known.
    gap: str | None = None
    #: The ranks whose journals were written in this very folder.
    natives: set[int] = field(default_factory=set)


def read_history(desk: Desk, mark_of: Callable[[int, Head], int], is_in_use: Callable[[str], bool]) -> History:
    history = History()
    for rank in sorted(int(name) for name in listing(desk.journals) if name.isdecimal()):
        folder = os.path.join(desk.journals, str(rank))
        try:
            _read(history, desk, rank, folder, mark_of, is_in_use)
        except MALFORMED as error:
            history.gap = f"{folder} is damaged ({error})"
    return history


def _read(
    history: History,
    desk: Desk,
    rank: int,
    folder: str,
    mark_of: Callable[[int, Head], int],
    is_in_use: Callable[[str], bool],
) -> None:
    is_broken = BROKEN in listing(folder)
    head = None if os.path.islink(folder) else read_head(folder, is_broken)
    if head is None or head.run != desk.site.run:
        history.strangers += [folder] if head is not None or os.path.islink(folder) else []
        return
    journal = history.journals[rank] = Journal(folder, head)
    if head.inode == os.stat(folder).st_ino and head.location == desk.site.location:
        history.natives.add(rank)
    mark = mark_of(rank, head)
    if is_broken or head.since > mark:
        history.gap = f"{folder} does not reach back that far"
        return
    whence = Whence(Site(head.run, head.location, head.home), desk.site, rank in history.natives, is_in_use)
    places: dict[str, str | None] = {}
    stranded: set[str] = set()  # where a file has gone that cannot go back, so that it must stay there
    for line in journal.read(mark):
        entry = line.entry
        if entry.path not in places:
            places[entry.path] = whence.here(entry.path)
        here = places[entry.path]
        if entry.path in stranded or (here is not None and desk.bounds.is_spared(here)):
            if isinstance(entry, Change) and entry.moved_to:
                stranded.add(entry.moved_to)
        elif here is not None:
            history.lines.append(line._replace(entry=replace(entry, path=here), rank=rank))
        elif isinstance(entry, Change | Append | Made) and not desk.bounds.is_ignored(entry.path):
            history.unplaced.add(entry.path)
    results = _results([line for line in history.lines if line.rank == rank], head.results) if head.results else set()
    history.standing |= {path for path in results if os.path.isdir(path)}
    left = {*results, *(places.get(path) for path in stranded)}
    history.lines = [line for line in history.lines if line.entry.path not in left]


def _results(lines: list[Line], loops_ended: int) -> set[str]:
    """What a finished run wrote after its loops. A rerun may not write it again, so it only gets back what was removed.

    The rows that were added to a log do go, since they would be there twice.
    """
    deeds = [line for line in lines if isinstance(line.entry, Change | Append | Made)]
    by_the_loops = {line.entry.path for line in deeds if line.time < loops_ended}
    whole = (line.entry for line in deeds if not isinstance(line.entry, Append | Made))
    return {entry.path for entry in whole if entry.path not in by_the_loops and os.path.lexists(entry.path)}
