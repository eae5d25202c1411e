"""A file that came by a move may be the only copy. So it leaves its new place only if it goes back to the old."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from resumable._files.journal.entries import Change
from resumable._files.journal.journal import Line
from resumable._files.undoing.plan import first_gap


def stranded(histories: Mapping[str, list[Line]], staying: Iterable[str]) -> set[str]:
    """The `staying` paths, and the new ones that hold a file which no step would put back anywhere.

    A path that had a file of its own gets that back all the same, since the steps that are done again count on it:

        os.replace("latest.txt", f"archive/{step}.txt")
        os.replace("from-a-child.tmp", "latest.txt")
    """
    staying = set(staying)
    found = set(staying)
    moves = {path: _targets(lines) for path, lines in histories.items()}
    for path, lines in histories.items():
        if moves[path]:  # what came from elsewhere after the path's first change has no image
            found.update(_targets(lines[first_gap(lines) :]))
    waiting = list(found)
    while waiting:
        onward = set(moves.get(waiting.pop(), ())) - found
        found |= onward
        waiting += onward
    return {path for path in found if path in staying or not _had_a_file(histories.get(path, []))}


def _had_a_file(lines: list[Line]) -> bool:
    changes = (line.entry for line in lines if isinstance(line.entry, Change))
    first = next(changes, None)
    return first is not None and first.found.kind == "file"


def _targets(lines: list[Line]) -> Collection[str]:
    return [line.entry.moved_to for line in lines if isinstance(line.entry, Change) and line.entry.moved_to]
