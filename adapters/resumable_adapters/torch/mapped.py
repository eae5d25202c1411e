"""Finds a tensor that lies in a read-only memory map. PyTorch has no flag for that, and a write to one is a crash."""

import weakref
from pathlib import Path

import torch

_MAPS = Path("/proc/self/maps")
#: A tensor of fewer bytes is quicker to hash than to look up in the memory maps.
_WORTH_ASKING = 4 << 20
_answers: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def is_read_only(tensor: torch.Tensor, however_small: bool = False) -> bool:
    """Whether the tensor lies in a read-only memory map. It is always False except on Linux."""
    storage = tensor.untyped_storage()
    if storage.resizable() or not tensor.is_cpu or (storage.nbytes() < _WORTH_ASKING and not however_small):
        return False
    if storage not in _answers:
        _answers[storage] = _MAPS.exists() and not _is_writable(storage.data_ptr())
    return _answers[storage]


def _is_writable(address: int) -> bool:
    for line in _MAPS.read_bytes().splitlines():
        bounds, permissions, _ = line.split(b" ", 2)
        start, end = (int(it, 16) for it in bounds.split(b"-"))
        if start <= address < end:
            return b"w" in permissions
    return True
