"""What is said of a tensor apart from its bytes. Like tensors share that, from save to save."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from resumable_adapters.torch import tensors


class Form(NamedTuple):
    """Many tensors share one, so nothing may change its `meta`."""

    dtype: str
    shape: tuple[int, ...]
    meta: dict[str, Any]
    #: How it lies in memory, as a text, since that remembers its hash.
    layout: str
    #: The bytes from its first element to the end of its last. 0 if it is empty.
    reach: int


@lru_cache(maxsize=4096)
def form_of(
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    is_contiguous: bool,
    device: str | None,
    grad: str | None,
) -> Form:
    meta: dict[str, Any] = {}
    if device:
        meta["device"] = device
    if not is_contiguous:
        meta["order"] = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if grad:
        meta["grad"] = grad
    elements = sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1 if shape.numel() else 0
    layout = f"{dtype} {shape} {strides}"
    return Form(tensors.dtype_name(dtype), tuple(shape), meta, layout, elements * dtype.itemsize)


def kind_of_gradient(value: torch.Tensor) -> str | None:
    cls = type(value)
    is_parameter = cls is not torch.Tensor and (cls is torch.nn.Parameter or isinstance(value, torch.nn.Parameter))
    if not value.requires_grad:
        return "frozen" if is_parameter else None
    if is_parameter:
        return "parameter"
    return "leaf" if value.is_leaf else "result"


def address_space(tensor: torch.Tensor) -> str:
    if tensors.has_flat_addresses(tensor):
        return str(tensor.device)
    return f"{tensor.device} {tensor.untyped_storage().data_ptr()}"
