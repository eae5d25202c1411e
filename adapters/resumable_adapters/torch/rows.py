"""Many small tensors at once, as in a replay buffer."""

from collections import deque
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from resumable.adapter import LiveArray, Rows
from resumable_adapters.torch.arrays import TorchArray
from resumable_adapters.torch.mapped import is_read_only
from resumable_adapters.torch.tensors import has_flat_addresses


class TensorRows(Rows):
    """For `torch.Tensor` itself. A subclass may have anything inside."""

    def traits(self, values: list[Any]) -> list[Iterable[Hashable]]:
        is_unusual = any(map(attrgetter("is_nested"), values)) or any(map(attrgetter("requires_grad"), values))
        is_unusual = is_unusual or (not all(map(attrgetter("is_cpu"), values)) and _has_unreadable(values))
        if is_unusual or set(map(attrgetter("layout"), values)) != {torch.strided} or any(map(vars, values)):
            return [range(len(values))]
        found: list[Iterable[Hashable]] = [map(attrgetter(name), values) for name in ("dtype", "shape", "device")]
        return [*found, map(torch.Tensor.stride, values), _read_only(values)]

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        arrays = (getattr(it, "seen", it) for it in others)  # for windows, the tensor as the program has it
        storages = (it.tensor.untyped_storage() for it in arrays if isinstance(it, TorchArray) and it.storage)
        bounds = sorted({(it.data_ptr(), it.data_ptr() + it.nbytes()) for it in storages})
        starts, ends = np.array([(0, 0), *bounds], np.int64).T
        addresses = np.fromiter(map(torch.Tensor.data_ptr, values), np.int64, len(values))
        return np.flatnonzero(
            addresses < np.maximum.accumulate(ends)[starts.searchsorted(addresses, "right") - 1]
        ).tolist()

    def addresses(self, values: list[Any]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, values)) if values and has_flat_addresses(values[0]) else []

    def strides(self, values: list[Any]) -> Iterable[Hashable]:
        return map(torch.Tensor.stride, values)

    def join(self, values: list[Any]) -> NDArray[np.uint8]:
        with torch.no_grad():
            return TorchArray(torch.stack(values)).bytes()


def _has_unreadable(values: list[Any]) -> bool:
    try:
        deque(map(torch.Tensor.data_ptr, values), 0)
    except RuntimeError:  # each is then looked at by itself
        return True
    return False


def _read_only(values: list[Any]) -> Iterable[Hashable]:
    """Flags the read-only tensors. If the first is writable, all are taken to be, which only costs hashing them."""
    return map(is_read_only, values) if is_read_only(values[0]) else [False] * len(values)
