"""A log that an earlier undoing has cut is a log still, to which other jobs may have appended since."""

from __future__ import annotations

import os

from resumable._files.journal.entries import After, Change, Cut, look
from resumable._files.journal.journal import Line
from resumable._files.journal.origins import begins_with
from resumable._files.undoing.appends import InDoubt


def without_cuts(lines: list[Line]) -> list[Line]:
    """A path's history, less the cuts and the appends that they have taken out. Raises `InDoubt`."""
    start = next((place for place, line in enumerate(lines) if isinstance(line.entry, Cut | Change)), len(lines))
    if start == len(lines) or not isinstance(planned := lines[start].entry, Cut):
        return [line for line in lines if not isinstance(line.entry, Cut)]
    end = _end_of_cut(lines, start)
    earlier, own, later = lines[:start], lines[start:end], lines[end:]
    if _was_made(own) and planned.since is not None:
        earlier = [line for line in earlier if line.time < planned.since]
    return without_cuts([*earlier, *later])


def _end_of_cut(lines: list[Line], start: int) -> int:
    """Its entries come in this order, as far as the launch got."""
    end = start + 1
    for kind in (Change, Cut, After, Cut):
        entry = lines[end].entry if end < len(lines) and lines[end].launch == lines[start].launch else None
        is_another = isinstance(entry, Cut) and entry.stage == "planned"
        end += isinstance(entry, kind) and not is_another
    return end


def _was_made(lines: list[Line]) -> bool:
    stage = [line.entry.stage for line in lines if isinstance(line.entry, Cut)][-1]
    if stage in ("planned", "done"):
        return stage == "done"
    change = lines[1].entry
    assert isinstance(change, Change)
    image = os.path.join(lines[1].folder, os.path.basename(change.image))
    if look(change.path).kind == look(image).kind == "file" and begins_with(change.path, image):
        return False
    if stage == "end" or look(change.path).size < change.found.size:  # to shorten a file is a single step
        return True
    raise InDoubt(f"was being cut as the last launch was killed. What it held before is in {image}")
