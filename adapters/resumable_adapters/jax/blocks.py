"""The equal blocks into which a sharding cuts an array, and those of them that this process holds."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

#: Where a block begins in the whole array.
Offset = tuple[int, ...]


class Blocks(NamedTuple):
    shape: tuple[int, ...]
    #: By each of this process's devices. Several may have the same block.
    offsets: dict[Any, Offset]
    #: Whether any process lacks a block. All processes have the same answer.
    is_split: bool

    @property
    def distinct(self) -> list[Offset]:
        return sorted(set(self.offsets.values()))

    def place(self, offset: Offset) -> tuple[Any, ...]:
        """The index of a block in the whole. It gives an array, also for a scalar."""
        return *(slice(start, start + size) for start, size in zip(offset, self.shape)), ...


@lru_cache(maxsize=4096)
def blocks_of(sharding: Any, shape: tuple[int, ...]) -> Blocks:
    offsets = {
        it: tuple(axis.start or 0 for axis in index) for it, index in sharding.devices_indices_map(shape).items()
    }
    held = defaultdict(set)
    for device, offset in offsets.items():
        held[device.process_index].add(offset)
    count = len(set(offsets.values()))
    is_split = any(len(held[process]) < count for process in range(jax.process_count()))
    own = {device: offset for device, offset in offsets.items() if device in sharding.addressable_devices}
    return Blocks(sharding.shard_shape(shape), own, is_split)


def on_host(numbers: Any) -> dict[Offset, NDArray[Any]]:
    """This process's blocks in host memory, in order, each of them once."""
    blocks = blocks_of(numbers.sharding, numbers.shape)
    shards = {blocks.offsets[shard.device]: shard.data for shard in numbers.addressable_shards}
    # JAX keeps a host copy for as long as the array that was asked for it. So a new one over the same memory is asked.
    twins = {
        offset: jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
        for offset, shard in sorted(shards.items())
    }
    for twin in twins.values():
        twin.copy_to_host_async()
    return {offset: np.asarray(twin) for offset, twin in twins.items()}
