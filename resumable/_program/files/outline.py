"""Notices that set-up code has read the loops' own output, as a script does that skips what it has done.

Such a script would not write again what a resume has taken away.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from itertools import islice

from resumable._credentials.known import hide
from resumable._records import Settings
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.settings import VALUE, without_paths
from resumable._state.scan.graph import Scan

_MOST_CONTAINERS = 1000
_SIZE = "the size of "
LOOP = "the length of the loop"
_CONTAINERS = (list, tuple, set, frozenset, dict)

#: By name, as text.
Outline = dict[str, str]


def sizes(scan: Scan, loop_length: int | None) -> Outline:
    """How many items the top-level loop has, and each container that the loops may read."""
    found = {
        f"{_SIZE}{node.path}": str(_size(node)) for node in islice(filter(_is_sized, scan.nodes), _MOST_CONTAINERS)
    }
    for scope in (node for node in scan.nodes if node.kind is Kind.SCOPE):
        for key, value in scope.slots.items():
            is_options = type(value) is dict and key[1] in scope.value.arguments
            if is_options or scan.reach.is_idle(scope.value, key[1]):
                found.pop(f"{_SIZE}{slots.join(scope.path, key)}", None)
    return {hide(name): size for name, size in found.items()} | {LOOP: str(loop_length)}


def _is_sized(node: Node) -> bool:
    is_near = node.parent is not None and len(node.lineage()) <= 3 and not node.is_bystander
    return is_near and (type(node.value) in _CONTAINERS or node.kind is Kind.ARRAY)


def _size(node: Node) -> object:
    return node.array.shape[:1] if node.array is not None else len(node.value)


def values(settings: Settings) -> Outline:
    """Counts and texts."""
    plain = ((path, without_paths(value)) for path, (kind, value) in settings.items() if kind == VALUE)
    return {hide(path): str(value) for path, value in plain if type(value) is int or str(value).startswith("text #")}


def path_in(name: str) -> str:
    return name.removeprefix(_SIZE)


def telling_difference(then: Outline, now: Outline, was_read: bool, waived: Collection[str]) -> str | None:
    """The name of something that differs, and may do so because of the output.

    A plain value counts only if a file of the output was read.
    """
    differing = (name for name in now if then.get(name, now[name]) != now[name] and path_in(name) not in waived)
    return next((name for name in differing if was_read or name == LOOP or name.startswith(_SIZE)), None)


def is_read_since(path: str, since: int) -> bool:
    """True also if the disk does not tell."""
    try:
        return os.stat(path).st_atime_ns >= since or bool(os.statvfs(path).f_flag & os.ST_NOATIME)
    except FileNotFoundError:
        return False
    except AttributeError:  # only Linux says whether a disk notes reads
        return True
