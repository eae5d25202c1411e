"""The iterators that share another's items: a group of `groupby`, and the branches of `tee` with their blocks."""

from __future__ import annotations

import itertools
from typing import Any

from resumable._cpython import fields
from resumable._cpython.looking import defines

TAG = "dependant"
_GROUP: Any = type(next(itertools.groupby([0]))[1])
_BRANCH: Any = type(itertools.tee(())[0])
_BLOCK: Any = vars(itertools)["_tee_dataobject"]
CLASSES = (_GROUP, _BRANCH, _BLOCK)


def as_data(value: Any) -> list[Any]:
    if type(value) is _GROUP:
        return [TAG, "group", list(fields.read_group(value) or ())]
    if type(value) is _BRANCH:
        return [TAG, "branch", list(fields.read_branch(value))]
    source, items, following = fields.read_block(value)
    return [TAG, "block", [source, following, *items]]


def held_by(data: list[Any], path: str) -> dict[str, Any]:
    return {f"{path}.<{place}>": item for place, item in enumerate(data[2])}


def rebuild(data: list[Any]) -> Any:
    match data[1:]:
        case ["group", []]:
            groups = itertools.groupby([0])
            (_, group), *_ = groups
            return group
        case ["group", [itertools.groupby() as parent, key]]:
            return _GROUP(parent, key)
        case ["branch", [block, int(index)]] if type(block) is _BLOCK and 0 <= index <= _length(block):
            branch: Any = itertools.tee((), 1)[0]
            fields.write_branch(branch, block, index)
            return branch
        case ["block", [source, following, *items]] if defines(type(source), "__next__"):
            return _BLOCK(source, items, following)
    raise ValueError("malformed iterator")


def _length(block: Any) -> int:
    return len(fields.read_block(block)[1])


def refill(value: Any, data: list[Any]) -> bool:
    if type(value) is not _BRANCH or data[1] != "branch":
        return False
    fields.write_branch(value, *fields.read_branch(rebuild(data)))
    return True
