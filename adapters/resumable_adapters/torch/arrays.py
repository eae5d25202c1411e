"""A tensor as the core sees it, and writing to one in place. A save makes thousands of these."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from resumable.adapter import Array, LiveArray, Span
from resumable_adapters.torch import devices, distributed, marks, tensors
from resumable_adapters.torch.forms import address_space, form_of, kind_of_gradient
from resumable_adapters.torch.host_copies import HostCopy, host_copy
from resumable_adapters.torch.making import make
from resumable_adapters.torch.mapped import is_read_only
from resumable_adapters.torch.tensors import is_constant, is_dense, is_split, local

_SAMPLES = 64
_MAX_GRAPH = 2000
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TORCHS_OWN = ("__", "_dynamo", "_is_", "_fsdp", "_ddp", "_local_", "_unpadded", "_original_")
#: bitsandbytes would prefetch a copy that had these as if it were paged too, and exit when that failed.
_OF_THE_MEMORY = ("is_paged", "page_deviceid")


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


class TorchArray(LiveArray):
    kind = "torch"
    _space = "cpu"
    _turn: devices.Turn | None = None
    _is_as_stored = True

    def __init__(self, value: torch.Tensor) -> None:
        is_usual = type(value) in tensors.USUAL
        self.value = value
        self.tensor = tensor = value.detach() if is_usual else local(value)
        device = None
        if not tensor.is_cpu:
            device, self._turn = devices.saved_name(tensor.device), devices.Turn(tensor.device)
            self._space = address_space(tensor)
        grad = kind_of_gradient(value)
        form = form_of(tensor.dtype, tensor.shape, tensor.stride(), tensor.is_contiguous(), device, grad)
        self.dtype, self.shape, self.meta, layout, self._reach = form
        self._is_as_stored = not tensor.is_conj() and not tensor.is_neg()
        if self._reach:
            signs = None if self._is_as_stored else (tensor.is_conj(), tensor.is_neg())
            self.identity = self._space, tensor.data_ptr(), layout, signs
        if not is_usual:
            self._note_subclass()

    def _note_subclass(self) -> None:
        if is_split(self.value):
            self.meta = self.meta | {"shard": [list(self.value.shape), tensors.offset(self.value)]}
        else:
            self.subclass = type(self.value)

    @cached_property
    def storage(self) -> Hashable:  # type: ignore[override]
        return (self.tensor.device, self.tensor.untyped_storage().data_ptr()) if self._reach else None

    @cached_property
    def mutable(self) -> bool:  # type: ignore[override]
        return not self._reach or not is_read_only(self.tensor)

    @property
    def may_be_mapped(self) -> bool:  # type: ignore[override]
        return bool(self._reach) and _may_be_mapped(self.tensor)

    def _wait(self) -> None:
        if self._turn is not None:
            self._turn.wait()

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def is_on_host(self) -> bool:
        return self.tensor.is_cpu

    def bytes(self) -> NDArray[np.uint8]:
        self._wait()
        return tensors.bytes_of(self.tensor)

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        self._wait()
        return tensors.chunks_of(self.tensor)

    def non_finite(self) -> frozenset[str]:
        if self.tensor.is_cpu or self.tensor.itemsize < 2 or not self.tensor.is_floating_point():
            return super().non_finite()
        self._wait()
        # `aminmax` allocates no large temporary.
        is_finite = not self.tensor.numel() or all(it.isfinite() for it in self.tensor.aminmax())
        return frozenset() if is_finite else super().non_finite()

    def copy(self, spare: Array | None = None) -> Array:
        self._wait()
        # Pinning is slow, and PyTorch never gives such memory back. So it waits until a copy is made again.
        is_pinned = spare is not None and not self.tensor.is_cpu
        if not isinstance(spare, HostCopy) or spare.form != (self.dtype, self.shape, self.meta, is_pinned):
            spare = host_copy(self, self.tensor, is_pinned)
        spare.take(self.tensor)
        return spare

    def sample(self) -> Hashable:
        flat = self.tensor
        while flat.dim() > 1 and flat.numel():  # take the middle column, since rows are what gets shuffled
            flat = flat[..., flat.shape[-1] // 2]
        return tensors.bytes_of(flat.reshape(-1)[:: flat.numel() // _SAMPLES + 1]).tobytes()

    def mark(self) -> Hashable | None:
        return None if self.tensor.is_cpu else marks.mark(self.tensor)

    def view(self) -> Any:
        return self.value.detach()

    def fits(self, saved: Array) -> bool:
        return saved.dtype == self.dtype and saved.shape in (self.shape, tuple(self.value.shape))

    def fill(self, saved: Array) -> bool:
        is_expanded = any(size > 1 and not step for size, step in zip(self.shape, self.tensor.stride()))
        if is_expanded or not self.fits(saved) or is_constant(self.tensor):
            return False
        assign(self.value, make(saved, borrow=True))
        return True

    def attributes(self) -> dict[str, Any]:
        value = self.value
        if not value.is_leaf or not (value.requires_grad or isinstance(value, torch.nn.Parameter)):
            return {}
        return {"requires_grad": value.requires_grad, "grad": value.grad}

    def structure(self) -> dict[str, Any]:
        value = self.value
        found = dict(vars(value))
        if found:
            is_left_out = _TORCHS_OWN + _OF_THE_MEMORY
            found = {} if is_split(value) else {key: it for key, it in found.items() if not key.startswith(is_left_out)}
        for name in _HOOKS if value.is_leaf else ():
            hooks = getattr(value, name)
            if hooks is not None and not (hooks and all(map(distributed.is_our_hook, hooks.values()))):
                found[name] = hooks
        return found

    def drop_attribute(self, name: str) -> None:
        if name == "requires_grad" and self.value.is_leaf:
            self.value.requires_grad_(False)

    def span(self) -> Span | None:
        if not self._reach or not self._is_as_stored or "shard" in self.meta:
            return None
        start = self.tensor.data_ptr()
        return Span(self._space, start, start + self._reach)

    def memory(self, span: Span | None = None) -> Any:
        tensor = self.tensor
        _, start, end = span or self.span() or Span("cpu", 0, 0)
        first = tensor.storage_offset() + (start - tensor.data_ptr()) // tensor.itemsize
        # Of the tensor itself, so that a gradient that reaches a view of a parameter flows on to it.
        with torch.enable_grad():
            return (tensor if span else self.value).as_strided(((end - start) // tensor.itemsize,), (1,), first)

    def strides(self) -> list[int]:
        return [stride * self.tensor.itemsize for stride in self.tensor.stride()]

    def concerns(self) -> list[str]:
        if not _awaits_backward(self.value):
            return []
        return [
            "it carries an autograd graph from one step to the next, and a graph cannot be saved. Detach it, "
            "or wrap only the loop around each whole backward pass."
        ]


def _awaits_backward(tensor: torch.Tensor) -> bool:
    """Whether the tensor has a graph of which no part has been through a backward pass."""
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen, holds_tensors = set(nodes), False
    for node in nodes:
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                try:
                    holds_tensors |= getattr(node, name.removeprefix("_raw")) is not None
                except RuntimeError:  # freed by `backward`
                    return False
        fresh = [parent for parent, _ in node.next_functions if parent and parent not in seen]
        seen.update(fresh)
        nodes += fresh if len(nodes) < _MAX_GRAPH else []
    return holds_tensors


def is_held_back(value: Any, saved: torch.Tensor) -> bool:
    """Whether the tensor lies in a file that the resume must not or need not write."""
    return is_dense(value) and _may_be_mapped(local(value)) and TorchArray(local(value)).is_held_back(TorchArray(saved))


def assign(target: torch.Tensor, saved: torch.Tensor) -> None:
    """Copy into `target`. If that is split over ranks, `saved` is this rank's part or the whole."""
    mine = local(target)
    if saved.shape != mine.shape:
        saved = saved[tuple(slice(start, start + size) for start, size in zip(tensors.offset(target), mine.shape))]
    if is_dense(mine):
        if _may_be_mapped(mine) and _must_stay(mine, saved):
            return
        if 0 in mine.stride():  # along an expanded axis all elements are one, which PyTorch refuses to write twice
            once = tuple(slice(None) if step else slice(1) for step in mine.stride())
            mine, saved = mine[once], saved[once]
    if mine.is_inference() == torch.is_inference_mode_enabled():
        mine.data.copy_(saved)
        return
    with torch.inference_mode(mine.is_inference()):
        mine.data.copy_(saved)


def _must_stay(mapped: torch.Tensor, saved: torch.Tensor) -> bool:
    return is_read_only(mapped, however_small=True) or TorchArray(mapped).is_held_back(TorchArray(saved))
