"""Joins the ranks' shards into whole tensors, and their parts of a mapping into one."""

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np

from resumable._arrays import Array, Bytes
from resumable._errors import Damaged
from resumable._records import RankRecord, Record, SavedState, content_of, map_arrays, with_content

T = TypeVar("T")
#: For each shard, the tensor that it is a part of.
Wholes = Mapping[Array, Array]


def _arrays_in(tree: Any) -> list[Array]:
    """In order, each as often as it stands there."""
    arrays: list[Array] = []

    def note(array: Array) -> Array:
        arrays.append(array)
        return array

    map_arrays(tree, note)
    return arrays


def _shards_in(tree: Any) -> list[Array]:
    return [array for array in _arrays_in(tree) if "shard" in array.meta]


def has_shards(tree: Any) -> bool:
    return bool(_shards_in(tree))


def _states(rank: RankRecord) -> Iterator[tuple[Hashable, SavedState]]:
    yield "now", rank.now
    yield from ((("end", loop.key), loop.end) for loop in rank.earlier)
    for loop in rank.loops:
        yield from [(("start", loop.key), loop.start)] if loop.start else ()
        yield from ((("after", key), state) for key, state in loop.finished)


def find_wholes(ranks: list[RankRecord]) -> Wholes:
    """The shards of one tensor have the same place in each rank's record of the same name."""
    alike = defaultdict(list)
    for moment, state in (pair for rank in ranks for pair in _states(rank)):
        for record in state.nodes:
            content = content_of(record)
            # One rank may have all of a tensor, and the others empty shards.
            for place, part in enumerate([content] if isinstance(content, Array) else _shards_in(content)):
                alike[moment, record.name, place].append(part)
    found: dict[Array, Array] = {}
    for parts in filter(has_shards, alike.values()):
        whole = _Whole(parts)
        for shard in _shards_in(parts):
            found.setdefault(shard, whole)
    return found


def with_wholes(tree: T, wholes: Wholes) -> T:
    """A copy of a tree or a record, with whole tensors in place of its shards."""
    arrays = _arrays_in(tree) if wholes else []
    if wholes.keys().isdisjoint(arrays):
        return tree
    return deepcopy(tree, {id(array): wholes.get(array, array) for array in arrays})


def merge_ranks(parts: list[dict[str, Record]]) -> dict[str, Record]:
    """Rank 0's records, with every rank's keys in them."""
    if len(parts) == 1:
        return parts[0]

    def merged(name: str) -> Record:
        first = parts[0][name]
        trees = [content_of(part[name]) for part in parts if type(part.get(name)) is type(first)]
        return with_content(first, lambda _: _merge(trees))

    return {name: merged(name) for name in parts[0]}


def _merge(trees: list[Any]) -> Any:
    first = trees[0]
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
    """A whole tensor, which is assembled from its shards only as far as it is read."""

    def __init__(self, shards: list[Array]) -> None:
        first = shards[0]
        meta = {key: value for key, value in first.meta.items() if key not in ("shard", "order")}
        super().__init__(first.kind, first.dtype, first.whole_shape, meta)
        self._shards = [shard for shard in shards if shard.nbytes]

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks().values())

    def blocks(self) -> dict[tuple[int, ...], Bytes]:
        blocks = {offset: block for shard in self._shards for offset, block in shard.blocks().items()}
        is_alike = all((shard.dtype, shard.whole_shape) == (self.dtype, self.shape) for shard in self._shards)
        if not is_alike or sum(math.prod(block.shape[:-1]) for block in blocks.values()) != math.prod(self.shape):
            raise Damaged(f"the shards of a tensor do not add up to {self}. Every rank must hold it, under one name")
        return blocks

    def bytes(self) -> Bytes:
        whole = Array(self.kind, self.dtype, self.shape, self.meta, np.empty(self.nbytes, np.uint8))
        if whole.nbytes and not self.copy_block([0] * len(self.shape), whole.elements()):
            raise Damaged(f"the shards of a tensor do not lie within {self}")
        return whole.bytes()
