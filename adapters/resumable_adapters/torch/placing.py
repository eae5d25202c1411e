"""Fits saved tensors to those that a model or an optimizer has."""

from typing import Any

import torch

from resumable.adapter import Mismatch
from resumable_adapters.torch.arrays import assign
from resumable_adapters.torch.tensors import describe, is_dense, is_split, local


def reshape(target: Any, saved: Any) -> None:
    """Give a module's tensor the shape, dtype and layout that the loops had given it. It stays the same object."""
    is_plain = is_dense(saved) and is_dense(target) and not is_split(target)
    is_reordered = is_plain and target.is_contiguous() and not saved.is_contiguous()
    if is_reordered or (is_plain and (target.shape, target.dtype) != (saved.shape, saved.dtype)):
        target.grad, target.data = None, torch.empty_like(saved, device=target.device)


def beside(value: Any, replaced: Any) -> Any:
    """A module's new tensor belongs on the device of the one that it replaces."""
    if is_dense(value) and is_dense(replaced) and value.device != replaced.device:
        if not isinstance(value, torch.nn.Parameter):
            return value.to(replaced.device)
        value.data = value.data.to(replaced.device)  # its optimizer has this very object
    return value


def placed_like(saved: torch.Tensor, parameter: torch.Tensor, existing: Any = None) -> torch.Tensor:
    """`saved` as a tensor of its own, on the device of `parameter` and split like it."""
    if saved.layout is not torch.strided:
        return saved.to(parameter.device, copy=True)
    if not _has_its_shape(saved, parameter):
        return saved.to(parameter.device, copy=True)
    if not (is_dense(existing) and (existing.shape, existing.dtype) == (parameter.shape, saved.dtype)):
        existing = torch.empty_like(
            parameter if is_split(parameter) else saved, dtype=saved.dtype, device=parameter.device, requires_grad=False
        )
    assign(existing, saved)
    return existing  # type: ignore[no-any-return]


def check_fit(key: str, saved: Any, live: Any) -> None:
    if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
        return
    if not isinstance(saved, torch.Tensor) or saved.dtype != live.dtype or not _has_its_shape(saved, live):
        raise Mismatch(key, describe(saved), describe(live))


def _has_its_shape(saved: torch.Tensor, live: torch.Tensor) -> bool:
    """That of the whole, or of this rank's part."""
    return saved.shape == live.shape or saved.shape == local(live).shape
