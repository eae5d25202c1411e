"""Finds the job's own appends in a file, among whatever else is there."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

from msgspec.structs import replace

from resumable._files.journal.entries import Append, Landed
from resumable._files.journal.journal import Line
from resumable._files.journal.origins import HASHED_BYTES, digest

#: Each search reads the whole file. After so many in a row have found nothing, the file has been emptied.
_MOST_MISSES = 20


class InDoubt(Exception):
    """A change cannot be undone, or not without a risk to what is not ours. The text goes on from the file's name."""


def _as_landed(lines: list[Line]) -> Iterator[tuple[Append, bool]]:
    """Each append, and whether it is sure to have been made."""
    last: dict[str, tuple[Append, bool]] = {}
    for line in lines:
        entry = line.entry
        if isinstance(entry, Append):
            if line.launch in last:
                yield last[line.launch]
            last[line.launch] = entry, line.is_done
        elif isinstance(entry, Landed) and line.launch in last:
            planned = last[line.launch][0]
            head = planned.head[: 2 * entry.size]
            last[line.launch] = replace(planned, offset=entry.offset, size=entry.size, hash=entry.hash, head=head), True
    yield from last.values()


def _is_at(content: mmap.mmap, entry: Append, offset: int) -> bool:
    if offset < 0 or offset + entry.size > len(content):
        return False
    return digest(content[offset : offset + min(entry.size, HASHED_BYTES)]) == entry.hash


def _was_cut_short(content: mmap.mmap, entry: Append) -> bool:
    head = bytes.fromhex(entry.head)
    is_shorter = entry.offset < len(content) < entry.offset + entry.size
    return is_shorter and head.startswith(content[entry.offset : entry.offset + len(head)])


def _elsewhere(content: mmap.mmap, entry: Append, start: int) -> list[int]:
    """Up to two places from `start` on that hold the same bytes, at the beginning of a line."""
    found: list[int] = []
    head, offset = bytes.fromhex(entry.head), start - 1
    while len(found) < 2 and (offset := content.find(head, offset + 1)) >= 0:
        is_a_line = offset == start or content[offset - 1] == ord("\n")
        if is_a_line and _is_at(content, entry, offset):
            found.append(offset)
    return found


def own_ranges(path: str, size: int, lines: list[Line], is_shared: bool) -> list[tuple[int, int]]:
    """The start and the end of each in the first `size` bytes, in order. An append that is no longer there has none."""
    ends: dict[int, int] = {}
    misses, start = 0, next((line.entry.offset for line in lines if isinstance(line.entry, Append)), 0)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        for entry, is_done in _as_landed(lines):
            if _is_at(content, entry, entry.offset) and entry.offset not in ends:
                ends[entry.offset] = entry.offset + entry.size
            elif not is_done and _was_cut_short(content, entry):
                ends[entry.offset] = len(content)
            elif entry.size and misses < _MOST_MISSES and (is_shared or (is_done and len(content) > start)):
                places = _elsewhere(content, entry, next(reversed(ends.values()), 0))  # they keep their order
                misses = 0 if places else misses + 1
                # Another job's resume moves the rows that follow its own.
                if len(places) == 1 and places[0] < entry.offset and (is_shared or is_done):
                    ends[places[0]] = places[0] + entry.size
                elif places and is_done:
                    raise InDoubt("has been edited, so the rows that the loops had added cannot be told from others")
    return sorted(ends.items())
