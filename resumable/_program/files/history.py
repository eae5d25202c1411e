"""Reads what the journals of all ranks say of the time since a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from resumable._errors import MALFORMED
from resumable._files.journal.entries import Append, Change, Made
from resumable._files.journal.journal import BROKEN, Head, Journal, Line, listing, read_head
from resumable._files.journal.logs import Logs
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.moves import stranded
from resumable._files.undoing.plan import by_path, plan
from resumable._files.undoing.whence import Site, Whence
from resumable._program.files.desk import Desk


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
    #: The files that stay where the loops have moved them, each with the image that the move has left, if any.
    stranded: dict[str, str] = field(default_factory=dict)
    #: What a finished run wrote after its loops, and is still as it left it.
    own_results: set[str] = field(default_factory=set)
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
    own = _place_all(history, desk, list(journal.read(mark)), whence, rank)
    _take_lines(history, own, _results(own, head.results) if head.results else set())


def _place_all(history: History, desk: Desk, lines: list[Line], whence: Whence, rank: int) -> list[Line]:
    """The lines of the paths that can go back, named as they are here. The other paths are noted in `history`."""
    places = {path: whence.here(path) for path in {line.entry.path for line in lines}}
    spared = {path for path, here in places.items() if desk.bounds.is_spared(here or path)}
    unplaced = {path for path, here in places.items() if here is None}
    left = stranded(by_path(lines), spared | unplaced)
    images = _images_of_moves(lines)
    for path in left - spared:
        if (here := places.get(path)) is not None:
            history.stranded[here] = images.get(path, "")
    written = {line.entry.path for line in lines if isinstance(line.entry, Change | Append | Made)}
    history.unplaced |= (unplaced - spared) & written
    return [_placed(line, places, rank) for line in _not_left(lines, left, unplaced)]


def _images_of_moves(lines: list[Line]) -> dict[str, str]:
    """By the target of a move, the image that it has left of its source."""
    changes = ((line.entry, line.folder) for line in lines if isinstance(line.entry, Change))
    return {move.moved_to: os.path.join(folder, move.image) for move, folder in changes if move.image.isdecimal()}


def _not_left(lines: list[Line], left: Collection[str], unplaced: set[str]) -> Iterator[Line]:
    replayed: set[str] = set()  # a replay that was killed has not put back what it wrote over, even if that is ignored
    for line in lines:
        path = line.entry.path
        if isinstance(line.entry, Change) and line.entry.is_replayed and path not in unplaced:
            replayed.add(path)
        if path not in left or path in replayed:
            yield line


def _take_lines(history: History, own: list[Line], results: set[str]) -> None:
    """`results` were written after the loops of a finished run, so they stay."""
    for path, deeds_there in by_path(line for line in own if line.entry.path in results).items():
        with suppress(InDoubt):  # then it is not
            plan(path, deeds_there, Logs())
            history.own_results.add(path)
    history.standing |= {path for path in results if os.path.isdir(path)}
    history.lines += [line for line in own if line.entry.path not in results]


def _placed(line: Line, places: dict[str, str | None], rank: int) -> Line:
    entry = replace(line.entry, path=places[line.entry.path])
    if isinstance(entry, Change) and entry.moved_to:
        entry = replace(entry, moved_to=places.get(entry.moved_to) or "")
    return line._replace(entry=entry, rank=rank)


def _results(lines: list[Line], loops_ended: int) -> set[str]:
    """What a finished run wrote after its loops. A rerun may not write it again, so it only gets back what was removed.

    The rows that were added to a log do go, since they would be there twice.
    """
    deeds = [line for line in lines if isinstance(line.entry, Change | Append | Made)]
    by_the_loops = {line.entry.path for line in deeds if line.time < loops_ended}
    whole = (line.entry for line in deeds if not isinstance(line.entry, Append | Made))
    return {entry.path for entry in whole if entry.path not in by_the_loops and os.path.lexists(entry.path)}
