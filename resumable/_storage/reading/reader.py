"""Makes a checkpoint of a manifest and its files."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from resumable._arrays import MAX_DIMENSIONS, Array, Bytes
from resumable._errors import MALFORMED, Damaged
from resumable._records import RankRecord, map_arrays
from resumable._storage.format.format import MANIFEST, Manifest, Rank, Slot
from resumable._storage.format.tensor_files import TensorFile
from resumable._storage.reading.checkpoint import Checkpoint

#: Opens a checkpoint's file by its name, for the sake of some of its arrays, or all.
Opener = Callable[[str, Collection[str] | None], TensorFile]


class Needs(NamedTuple):
    """What a resume reads, where that is less than everything."""

    rank: int
    size: int
    #: Takes the error and the hashes of the damaged arrays, and returns their bytes from elsewhere, or raises.
    replace: Callable[[Damaged, Collection[str]], Mapping[str, Bytes]]


def read_checkpoint(name: str, manifest: Manifest, open_file: Opener, needs: Needs | None) -> Checkpoint:
    """Give the records their arrays, as verified views of the files. With `needs`, other ranks' stay blank."""
    is_own = needs is not None and needs.size == len(manifest.ranks)
    own = [manifest.ranks[needs.rank]] if needs and is_own else manifest.ranks
    others = [rank for rank in manifest.ranks if rank is not own[0]] if is_own else []
    _read_ranks(own, manifest, open_file, needs)
    read_the_rest = cache(partial(_read_ranks, others, manifest, open_file, needs)) if others else lambda: None
    records = [rank.record for rank in manifest.ranks]
    return Checkpoint(manifest.progress, records, name, manifest.created, read_the_rest)


def _read_ranks(ranks: list[Rank], manifest: Manifest, open_file: Opener, needs: Needs | None) -> None:
    try:
        found = _read_arrays(manifest, {entry[:2] for rank in ranks for entry in rank.arrays}, open_file, needs)
        for rank in ranks:
            arrays = [_array(found[entry[:2]], *entry[1:]) for entry in rank.arrays]
            for array, (file, key, *_) in zip(arrays, rank.arrays):
                array.stored_hash = (manifest.files[file].arrays or {}).get(key)
            _bind(rank.record, arrays)
            rank.record.next_item = rank.next_item
            if rank.record.loops and len(rank.record.loops) != len(manifest.progress):
                raise ValueError("its loops are not those of its progress")
    except MALFORMED as error:
        raise Damaged(f"{MANIFEST} is malformed: {error!r}") from error


def _read_arrays(
    manifest: Manifest, places: set[tuple[str, str]], open_file: Opener, needs: Needs | None
) -> dict[tuple[str, str], Bytes]:
    keys: dict[str, list[str]] = {file: [] for file in (() if needs else manifest.files)}
    for file, key in sorted(places):
        keys.setdefault(file, []).append(key)
    found: dict[tuple[str, str], Bytes] = {}
    damage = None
    for file, wanted in keys.items():
        try:
            opened = open_file(file, wanted if needs else None)
            found |= {(file, key): opened.array(key) for key in wanted if opened.is_intact(key)}
            opened.verify(wanted if needs else None)
        except Damaged as error:
            if needs is None or manifest.files[file].arrays is None:
                raise
            damage = damage or error
    if needs is not None and damage is not None:
        lost = {(file, key): (manifest.files[file].arrays or {})[key] for file, key in places - found.keys()}
        others = needs.replace(damage, set(lost.values()))
        found |= {place: others[content] for place, content in lost.items()}
    return found


def _array(data: Bytes, key: str, kind: str, dtype: str, shape: Any, meta: Any) -> Array:
    if len(shape) > MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 2**48 for size in shape):
        raise ValueError(f"{key} has no valid shape")
    count = math.prod(shape)
    if data.nbytes % count if count else data.nbytes or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError(f"{key} does not have the bytes of its shape")
    return Array(str(kind), str(dtype), tuple(shape), dict(meta), np.asarray(data))


def _bind(record: RankRecord, arrays: list[Array]) -> None:
    map_arrays(record, lambda slot: arrays[slot.place] if isinstance(slot, Slot) else slot)
