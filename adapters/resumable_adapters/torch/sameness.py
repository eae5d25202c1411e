"""Whether an object's `state_dict` is the saved one, bit for bit. In doubt it is not, so its load is called."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from resumable_adapters.torch import arrays, other_values, tensors

_DEEPEST = 32  # objects may refer to each other


def is_same(live: Any, saved: Any, rounded: bool = False, depth: int = 0) -> bool:
    """If `rounded`, a live tensor may also be the saved one in another dtype."""
    if live is saved:
        return True
    if depth > _DEEPEST:
        return False
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return _is_same_tensor(live, saved, rounded)
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        has_same_keys = live.keys() == saved.keys()
        return has_same_keys and all(is_same(live[key], saved[key], rounded, depth + 1) for key in live)
    if type(live) is not type(saved):
        return False
    if isinstance(live, list | tuple | deque):
        has_same_length = len(live) == len(saved)
        return has_same_length and all(is_same(mine, other, rounded, depth + 1) for mine, other in zip(live, saved))
    if isinstance(live, np.ndarray | np.generic | float):
        return _fingerprint(np.asarray(live)) == _fingerprint(np.asarray(saved))
    if isinstance(live, int | str | bytes | complex | set | frozenset | torch.device):
        return bool(live == saved)
    attributes = getattr(live, "__dict__", None)
    if not attributes or callable(live):
        return False
    return is_same(attributes, vars(saved), rounded, depth + 1)


def is_itself(entry: Any, member: Any) -> bool:
    """Whether an entry of a module's `state_dict` is this parameter or buffer, and not something made from it."""
    if entry is member:
        return True
    if tensors.is_dense(entry) and tensors.is_dense(member):
        return _place(entry) == _place(member)
    # Other kinds show no address.
    is_tensor = isinstance(entry, torch.Tensor) and isinstance(member, torch.Tensor)
    return is_tensor and not tensors.is_dense(entry) and not tensors.is_dense(member)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    if type(tensor) not in tensors.USUAL:
        tensor = tensors.local(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _fingerprint(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def _is_same_tensor(live: torch.Tensor, saved: torch.Tensor, rounded: bool) -> bool:
    if not (tensors.is_dense(live) and tensors.is_dense(saved)):
        parts = other_values.reduce(live)
        return parts is not None and is_same(parts, other_values.reduce(saved), rounded)
    mine = arrays.TorchArray(live)
    other = arrays.TorchArray(saved.to(live.dtype) if rounded else saved)
    if (mine.dtype, mine.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(mine.bytes(), other.bytes())
