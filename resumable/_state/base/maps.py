"""Finds the file that a writable array lies in. `_program/files/maps.py` decides what a resume may do to it."""

from __future__ import annotations

import sys
from bisect import bisect_right
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from resumable._arrays import LiveArray, map_guards
from resumable._plugins import live_array
from resumable._system.process import Mapping, mappings

#: Shared memory has a name too, but a new one in each launch.
_SHARED_MEMORY = ("/dev/shm/torch_", "/dev/shm/psm_")


class Place(NamedTuple):
    path: str
    start: int
    end: int


@cache
def _mappings() -> list[Mapping]:
    return [it for it in mappings() if not it.path.startswith(_SHARED_MEMORY)]


def look_anew() -> None:
    """The system is asked once for each scan, and only if an array may be mapped."""
    _mappings.cache_clear()


def place_of(array: LiveArray | None) -> Place | None:
    """None for plain memory, which a private map and a deleted file are too."""
    if array is None or not array.may_be_mapped or (span := array.span()) is None:
        return None
    found = _mappings() if sys.platform == "linux" else _as_numpy_tells(array)
    number = bisect_right(found, span.start, key=attrgetter("start")) - 1
    if number < 0 or span.start >= found[number].end:
        return None
    start = found[number].offset + span.start - found[number].start
    return Place(found[number].path, start, start + span.end - span.start)


def _as_numpy_tells(array: LiveArray) -> list[Mapping]:
    root = getattr(array, "root", None)
    if root is None or not getattr(root, "filename", None):
        return []
    return [Mapping(root.ctypes.data, root.ctypes.data + root.nbytes, str(root.filename), root.offset)]


def is_left_as_it_is(value: Any) -> bool:
    """Whether the user has chosen that the resume does not write to this array's file."""
    place = place_of(live_array(value)) if map_guards else None
    return place is not None and place.path in map_guards[-1].left
