"""What an inner loop's source holds that no variable does, as the items of `population[:6]`.

A replay makes the selection again, and the restore that follows must fill those very items.
"""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

import numpy as np

from resumable._cpython.looking import is_a
from resumable._state.base.batches import identities, take
from resumable._state.base.thresholds import BULK_LEAST_ITEMS
from resumable._state.codec.tree import is_atom, is_atom_type
from resumable._state.scan.graph import Scan

_DEPTH = 8
_SEQUENCES = (list, tuple, deque)
_LEADS_TO_THE_PROGRAM = (type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType)


def selections(iterable: Any) -> list[Any]:
    """The sequences of objects under a source that is not yet open. A scan that holds them names their items."""
    found, frontier = [], [iterable]
    for _ in range(_DEPTH):
        found += [it for it in frontier if type(it) in _SEQUENCES and len(it) and not is_atom(it[0])]
        iterators = (it for it in frontier if _is_built_in_iterator(it) or _is_tuple_of_them(it))
        frontier = gc.get_referents(*iterators)
    return found


def _is_built_in_iterator(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "itertools") and is_a(value, Iterator)


def _is_tuple_of_them(value: Any) -> bool:
    return type(value) is tuple and bool(value) and _is_built_in_iterator(value[0])


def holds_unnamed_members(iterable: Any, scan: Scan) -> bool:
    """Whether a source reaches table members that the loops made by a path that the scan did not take.

    A resume makes those members anew, so the source would hold other objects than the program does.
    """
    frontier = [iterable] if scan.members.has_new else []
    known = np.fromiter(scan.members.nodes, np.int64)
    for _ in range(_DEPTH):
        ids, firsts = np.unique(identities(frontier), return_index=True)
        numbers = scan.members.now.find(ids)
        is_unseen = ~np.isin(ids, known)
        if (numbers[is_unseen] < 0).any():
            return True
        frontier = _referents(take(frontier, firsts[is_unseen & (numbers == 0)]))
    return False


def _referents(values: list[Any]) -> list[Any]:
    iterators = {cls for cls in set(map(type, values)) if issubclass(cls, Iterator)}
    is_iterator = list(map(iterators.__contains__, map(type, values)))
    # An iterator also holds the last item that it gave, alone or in a tuple.
    sources = (it for it in gc.get_referents(*compress(values, is_iterator)) if _may_be_a_source(it))
    found = list(chain(sources, gc.get_referents(*compress(values, np.logical_not(is_iterator).tolist()))))
    followed = {cls for cls in set(map(type, found)) if _is_followed(cls)}
    return list(compress(found, map(followed.__contains__, map(type, found))))


def _may_be_a_source(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) >= BULK_LEAST_ITEMS or _is_tuple_of_them(value)
    return type(value) in (list, deque) or is_a(value, Iterator)


def _is_followed(cls: type) -> bool:
    is_ours = str(cls.__module__).partition(".")[0] == "resumable"
    return not (is_ours or is_atom_type(cls) or issubclass(cls, _LEADS_TO_THE_PROGRAM))
