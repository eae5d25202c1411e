"""Joins the ranks' shards into whole objects."""

import json
import math
from typing import Any

import numpy as np

from resumable._arrays import Array
from resumable._errors import Damaged
from resumable._records import Record, content_of, with_content


def merge_ranks(parts: list[dict[str, Record]]) -> dict[str, Record]:
    """Rank 0's records, with every rank's shards in them."""
    if len(parts) == 1:
        return parts[0]

    def merged(name: str) -> Record:
        first = parts[0][name]
        trees = [content_of(part[name]) for part in parts if type(part.get(name)) is type(first)]
        return with_content(first, lambda _: _merge(trees))

    return {name: merged(name) for name in parts[0]}


def _merge(trees: list[Any]) -> Any:
    first = trees[0]
    if isinstance(first, Array) and "shard" in first.meta:
        return _Whole(trees)
    if isinstance(first, list) and all(isinstance(tree, list) and len(tree) == len(first) for tree in trees):
        return [_merge(list(items)) for items in zip(*trees)]
    tag = next(iter(first)) if isinstance(first, dict) else None
    if tag in ("dict", "OrderedDict") and all(isinstance(tree, dict) and tag in tree for tree in trees):
        return {tag: _merge_pairs([tree[tag] for tree in trees])}
    return first


def _merge_pairs(mappings: list[Any]) -> list[list[Any]]:
    """A rank may hold only some of the keys, as with an optimizer split by parameter."""
    entries: dict[str, tuple[Any, list[Any]]] = {}
    for keys, values in mappings:
        for key, value in zip(keys, values):
            entries.setdefault(json.dumps(key, default=Array.digest), (key, []))[1].append(value)
    return [[key for key, _ in entries.values()], [_merge(found) for _, found in entries.values()]]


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
