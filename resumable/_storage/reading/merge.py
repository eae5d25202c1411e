"""Joins the ranks' shards into whole objects."""

import json
import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from resumable._arrays import Array
from resumable._errors import Damaged
from resumable._records import Record


def merge_ranks(parts: list[dict[str, Record]]) -> dict[str, Record]:
    """Rank 0's records, with every rank's shards in them."""
    if len(parts) == 1:
        return parts[0]

    def merged(name: str, field: str) -> Any:
        trees = [getattr(part[name], field) for part in parts if name in part]
        return None if trees[0] is None else _merge([tree for tree in trees if tree is not None])

    return {
        name: replace(it, state=merged(name, "state"), whole=merged(name, "whole")) for name, it in parts[0].items()
    }


def _merge(trees: list[Any]) -> Any:
    first = trees[0]
    if isinstance(first, Array) and "shard" in first.meta:
        return _Whole(trees)
    if isinstance(first, list) and all(isinstance(tree, list) and len(tree) == len(first) for tree in trees):
        return [_merge(list(items)) for items in zip(*trees)]
    tag = next(iter(first)) if isinstance(first, dict) else None
    if tag in ("dict", "OrderedDict") and all(isinstance(tree, dict) and tag in tree for tree in trees):
        # A rank may hold only some of the keys, as with an optimizer split by parameter.
        entries: dict[str, tuple[Any, list[Any]]] = {}
        for keys, values in (tree[tag] for tree in trees):
            for key, value in zip(keys, values):
                entries.setdefault(json.dumps(key, default=Array.digest), (key, []))[1].append(value)
        return {tag: [[key for key, _ in entries.values()], [_merge(found) for _, found in entries.values()]]}
    return first


class _Whole(Array):
    """A whole tensor, which is assembled from its shards only when it is read."""

    def __init__(self, shards: list[Array]) -> None:
        first = shards[0]
        meta = {key: value for key, value in first.meta.items() if key not in ("shard", "order")}
        super().__init__(first.kind, first.dtype, tuple(first.meta["shard"][0]), meta)
        self._shards = {tuple(shard.meta["shard"][1]): shard for shard in shards if shard.nbytes}
        if sum(math.prod(shard.shape) for shard in self._shards.values()) != math.prod(self.shape):
            raise Damaged(f"the shards of a tensor do not add up to {self}")

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self._shards.values())

    def bytes(self) -> Any:
        whole = Array(self.kind, self.dtype, self.shape, self.meta, np.empty(self.nbytes, np.uint8))
        for offset, shard in self._shards.items():
            place = tuple(slice(start, start + size) for start, size in zip(offset, shard.shape))
            whole.elements()[place] = shard.elements()
        return whole.bytes()
