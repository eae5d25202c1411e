"""Tensors from stored bytes."""

import math
from typing import Any

import numpy as np
import torch

from resumable.adapter import Array
from resumable_adapters.torch import devices
from resumable_adapters.torch.tensors import dtype_named

_AS_IN_NUMPY = frozenset({"float16", "float32", "float64", "int64"})


def make(saved: Array, borrow: bool) -> torch.Tensor:
    tensor, device = _over_bytes(saved), saved.meta.get("device", "cpu")
    order = saved.meta.get("order")
    if borrow and order is None:
        return devices.borrowed(tensor, device)
    # The order of the axes decides that of sums.
    axes, place = list(order or range(tensor.dim())), "cpu" if borrow else devices.usable(device)
    made = torch.empty_permuted(saved.shape, axes, dtype=tensor.dtype, device=place).copy_(tensor)
    return devices.borrowed(made, device) if borrow else _with_gradient(made, saved)


def _over_bytes(saved: Array) -> torch.Tensor:
    dtype, data = dtype_named(saved.dtype), saved.bytes()
    if not data.size:
        return torch.empty(0, dtype=dtype).reshape(saved.shape)
    if saved.dtype in _AS_IN_NUMPY and data.nbytes == math.prod(saved.shape) * dtype.itemsize:
        elements = np.ndarray(saved.shape, saved.dtype, data)  # a third of the time that PyTorch's views take
        if elements.flags.aligned:
            return torch.from_numpy(elements)
    tensor = torch.from_numpy(data)
    if tensor.data_ptr() % dtype.itemsize:  # a dtype that safetensors lacks is stored as bytes, unaligned
        tensor = tensor.clone()
    return tensor.view(dtype).view(saved.shape)


def make_view(memory: Any, offset: int, strides: list[int], like: Array) -> torch.Tensor:
    dtype = dtype_named(like.dtype)
    flat = memory if isinstance(memory, torch.Tensor) else torch.from_numpy(memory)
    flows = like.meta.get("grad") == "result" and flat.requires_grad and flat.dtype == dtype
    with torch.enable_grad():
        flat = flat if flows else flat.detach().view(torch.uint8).view(dtype)
        steps = [stride // dtype.itemsize for stride in strides]
        view = flat.as_strided(like.shape, steps, flat.storage_offset() + offset // dtype.itemsize)
    return view if like.meta.get("grad") == "result" else _with_gradient(view, like)


def _with_gradient(made: torch.Tensor, saved: Array) -> torch.Tensor:
    match saved.meta.get("grad"):
        case "result" if saved.meta.get("detached"):  # as `torch.load` would give it
            return made.requires_grad_()
        case "parameter" | "frozen" as kind:
            return torch.nn.Parameter(made, requires_grad=kind == "parameter")
        case "leaf":
            return made.requires_grad_()
        case "result":  # not a leaf, so that `total += loss` stays legal
            with torch.enable_grad():
                return made.requires_grad_().clone()
    return made
