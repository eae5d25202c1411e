"""Tensors: to bytes and back, on any device and in any layout."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from resumable.adapter import Array, Handler, LiveArray, Mismatch, Role, Span, empty_bytes
from resumable_adapters.torch import devices, distributed, marks
from resumable_adapters.torch.mapped import is_read_only

_SAMPLES = 64
_LARGE, _CHUNK = 1 << 20, 32 << 20  # bytes
_MAX_GRAPH = 2000
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TORCHS_OWN = ("__", "_dynamo", "_is_", "_fsdp", "_ddp", "_local_", "_unpadded", "_original_")
#: bitsandbytes would prefetch a copy that had these as if it were paged too, and exit when that failed.
_OF_THE_MEMORY = ("is_paged", "page_deviceid")
_CONSTANTS = (torch.qscheme, torch.layout, torch.memory_format)


def has_flat_addresses(tensor: torch.Tensor) -> bool:
    """On MPS, `data_ptr` is the address of a buffer's handle. Two that lie near each other share no memory."""
    return tensor.is_cpu or tensor.is_cuda or tensor.is_xpu


def _address_space(tensor: torch.Tensor) -> str:
    if tensor.is_cpu:
        return "cpu"
    return (
        str(tensor.device) if has_flat_addresses(tensor) else f"{tensor.device} {tensor.untyped_storage().data_ptr()}"
    )


def is_split(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, outside autograd."""
    return tensor.detach().to_local() if is_split(tensor) else tensor.detach()  # type: ignore[attr-defined]


def _offset(tensor: Any) -> list[int]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return list(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_dense(value: Any) -> bool:
    if not issubclass(type(value), torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_special = value.is_meta or value.is_quantized or value.is_nested or is_wrapper(value)
    return value.layout is torch.strided and not is_special and not is_overwritten(value)


def is_overwritten(value: Any) -> bool:
    """An output of a CUDA graph that has run again since. Any use of it raises, so no result can depend on it."""
    if type(value) is not torch.Tensor or value.is_cpu or value.layout is not torch.strided:
        return False
    try:
        value.untyped_storage().data_ptr()
        value.data_ptr()
    except RuntimeError as error:
        return "CUDAGraphs" in str(error)
    return False


def is_constant(value: Any) -> bool:
    """Whether the tensor lies in a read-only map, so that it cannot have changed and a write to it would crash."""
    return is_dense(value) and is_read_only(local(value), however_small=True)


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def is_held_back(value: Any, saved: torch.Tensor) -> bool:
    """Whether the tensor lies in a file that the resume must not or need not write."""
    return is_dense(value) and _may_be_mapped(local(value)) and TorchArray(local(value)).is_held_back(TorchArray(saved))


def is_wrapper(value: Any) -> bool:
    """A subclass that has no memory of its own, only inner tensors: quantized weights and optimizer state."""
    cls = type(value)
    return issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_flatten__") and not is_split(value)


def is_sparse(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.layout in (torch.sparse_coo, torch.sparse_csr)


def describe(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"a {type(tensor).__name__}"
    return f"{_dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {name[:40]!r}")
    return dtype


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    host = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # Not `.numpy()`, after which the program could never resize the tensor again.
    return cast(NDArray[np.uint8], np.from_dlpack(host.as_strided((host.numel(),), (1,)).view(torch.uint8)))


def _chunks(tensor: torch.Tensor) -> Iterator[NDArray[np.uint8]]:
    """Yields the bytes in pieces, so that a tensor on a device or with strides needs only a small copy at a time."""
    if tensor.nbytes <= _CHUNK or (tensor.is_cpu and tensor.is_contiguous()):
        yield _bytes(tensor)
        return
    rows = _CHUNK * len(tensor) // tensor.nbytes
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _chunks(part)


class TorchArray(LiveArray):
    def __init__(self, value: torch.Tensor) -> None:
        self.value, self.tensor = value, local(value)
        tensor = self.tensor
        meta: dict[str, Any] = {}
        if not tensor.is_cpu:
            meta["device"] = devices.saved_name(tensor.device)
        self._turn = devices.Turn(tensor.device)
        if not tensor.is_contiguous():
            meta["order"] = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        if is_split(value):
            meta["shard"] = [list(value.shape), _offset(value)]
        super().__init__("torch", _dtype_name(tensor.dtype), tuple(tensor.shape), meta)
        if tensor.numel():
            self.storage = (tensor.device, tensor.untyped_storage().data_ptr())
            view = (self.shape, tensor.stride(), self.dtype, tensor.is_conj(), tensor.is_neg())
            self.identity = (_address_space(tensor), tensor.data_ptr(), *view)
            self.mutable = not is_read_only(tensor)
            self.may_be_mapped = _may_be_mapped(tensor)
        if value.requires_grad:
            meta["grad"] = (
                "parameter" if isinstance(value, torch.nn.Parameter) else "leaf" if value.is_leaf else "result"
            )
        elif isinstance(value, torch.nn.Parameter):
            meta["grad"] = "frozen"
        if type(value) not in (torch.Tensor, torch.nn.Parameter) and not is_split(value):
            self.subclass = type(value)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def is_on_host(self) -> bool:
        return self.tensor.is_cpu

    def bytes(self) -> NDArray[np.uint8]:
        self._turn.wait()
        return _bytes(self.tensor)

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        self._turn.wait()
        return _chunks(self.tensor)

    def non_finite(self) -> frozenset[str]:
        if self.tensor.is_cpu or self.tensor.itemsize < 2 or not self.tensor.is_floating_point():
            return super().non_finite()
        self._turn.wait()
        # `aminmax` allocates no large temporary.
        is_finite = not self.tensor.numel() or all(it.isfinite() for it in self.tensor.aminmax())
        return frozenset() if is_finite else super().non_finite()

    def copy(self, spare: Array | None = None) -> Array:
        self._turn.wait()
        # Pinning is slow, and PyTorch never gives such memory back. So it waits until a copy is made again.
        is_pinned = self.tensor.is_cuda and spare is not None
        is_fit = isinstance(spare, _HostCopy) and self.fits(spare) and spare.meta == self.meta
        if not (is_fit and isinstance(spare, _HostCopy) and spare.is_pinned == is_pinned):
            try:
                spare = _HostCopy(self, is_pinned)
            except RuntimeError as error:  # as PyTorch's allocators say it
                raise MemoryError(str(error)) from error
        spare.tensor.copy_(self.tensor)
        return spare

    def sample(self) -> Hashable:
        flat = self.tensor
        while flat.dim() > 1 and flat.numel():  # take the middle column, since rows are what gets shuffled
            flat = flat[..., flat.shape[-1] // 2]
        return _bytes(flat.reshape(-1)[:: flat.numel() // _SAMPLES + 1]).tobytes()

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
        found = {
            name: it
            for name, it in vars(value).items()
            if not name.startswith(_TORCHS_OWN + _OF_THE_MEMORY) and not is_split(value)
        }
        for name in _HOOKS if value.is_leaf else ():
            hooks = getattr(value, name)
            if hooks is not None and not (hooks and all(map(distributed.is_our_hook, hooks.values()))):
                found[name] = hooks
        return found

    def drop_attribute(self, name: str) -> None:
        if name == "requires_grad" and self.value.is_leaf:
            self.value.requires_grad_(False)

    def span(self) -> Span | None:
        tensor = self.tensor
        if not tensor.numel() or is_split(self.value) or tensor.is_conj() or tensor.is_neg():
            return None
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, tensor.stride())) + 1
        return Span(_address_space(tensor), tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize)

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


class _HostCopy(Array):
    def __init__(self, source: TorchArray, is_pinned: bool) -> None:
        super().__init__(source.kind, source.dtype, source.shape, source.meta)
        self.is_pinned, live = is_pinned, source.tensor
        with torch.inference_mode(False):
            if is_pinned or not live.is_contiguous() or live.nbytes < _LARGE:
                # With the tensor's own strides, a copy from the device needs no room there.
                self.tensor = torch.empty_like(live, device="cpu", pin_memory=is_pinned)
            else:
                self.tensor = torch.from_numpy(empty_bytes(live.nbytes)).view(live.dtype).view(live.shape)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def bytes(self) -> NDArray[np.uint8]:
        return _bytes(self.tensor)

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        return _chunks(self.tensor)


def make(saved: Array, borrow: bool) -> torch.Tensor:
    dtype = _dtype(saved.dtype)
    data = saved.bytes()
    if data.ctypes.data % dtype.itemsize:  # a dtype that safetensors lacks is stored as bytes, unaligned
        data = data.copy()
    tensor = torch.from_numpy(data).view(dtype).reshape(saved.shape) if data.size else torch.empty(0, dtype=dtype)
    tensor = tensor.reshape(saved.shape)
    order = list(saved.meta.get("order", range(len(saved.shape))))
    if borrow and "order" in saved.meta:  # the order of the axes decides that of sums
        tensor = torch.empty_permuted(saved.shape, order, dtype=dtype).copy_(tensor)
    if borrow:
        return devices.borrowed(tensor, saved.meta.get("device", "cpu"))
    made = torch.empty_permuted(saved.shape, order, dtype=dtype, device=devices.usable(saved.meta.get("device", "cpu")))
    made.copy_(tensor)
    return _with_gradient(made, saved)


def make_view(memory: Any, offset: int, strides: list[int], like: Array) -> torch.Tensor:
    dtype = _dtype(like.dtype)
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


def assign(target: torch.Tensor, saved: torch.Tensor) -> None:
    """Copy into `target`. If that is split over ranks, `saved` is this rank's part or the whole."""
    mine = local(target)
    if saved.shape != mine.shape:
        saved = saved[tuple(slice(start, start + size) for start, size in zip(_offset(target), mine.shape))]
    if is_constant(mine) or is_held_back(mine, saved):
        return
    with torch.inference_mode(mine.is_inference()):
        # Along an expanded axis all elements are one, and PyTorch refuses to write it several times.
        once = tuple(slice(None) if step else slice(1) for step in mine.stride()) if is_dense(mine) else ()
        if slice(1) in once:
            mine, saved = mine[once], saved[once]
        mine.data.copy_(saved)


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
    if saved.shape not in (parameter.shape, local(parameter).shape):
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
    shapes = (live.shape, local(live).shape)
    if not isinstance(saved, torch.Tensor) or saved.dtype != live.dtype or saved.shape not in shapes:
        raise Mismatch(key, describe(saved), describe(live))


def reduce(value: Any) -> list[Any] | None:
    if type(value) is torch.dtype:
        return ["dtype", _dtype_name(value)]
    if type(value) is torch.device:
        return ["device", devices.saved_name(value)]
    if type(value) is torch.Size:
        return ["size", list(value)]
    if type(value) in _CONSTANTS:
        return ["constant", str(value).removeprefix("torch.")]
    if type(value).__module__ == "torch.return_types":
        return ["returned", type(value).__name__, list(value)]
    if is_wrapper(value):
        names, context = value.__tensor_flatten__()
        inner = {name: getattr(value, name) for name in names}
        return ["wrapper", type(value), inner, context, list(value.shape), list(value.stride())]
    if not is_sparse(value):
        return None
    if value.layout is torch.sparse_csr:
        return ["csr", value.crow_indices(), value.col_indices(), value.values().detach(), list(value.shape)]
    # As it is, not coalesced: that would change the order in which gradients are summed.
    return ["coo", value._indices(), value._values().detach(), list(value.shape), value.is_coalesced()]


def rebuild(data: list[Any]) -> Any:
    match data:
        case ["dtype", name]:
            return _dtype(name)
        case ["device", name]:
            return devices.named(name)
        case ["size", list(sizes)]:
            return torch.Size(sizes)
        case ["constant", name] if type(vars(torch).get(name)) in _CONSTANTS:
            return vars(torch)[name]
        case ["returned", name, list(fields)] if issubclass(vars(torch.return_types)[name], tuple):
            return vars(torch.return_types)[name](fields)
        case ["wrapper", type() as cls, dict(inner), context, shape, strides] if issubclass(cls, torch.Tensor):
            owned = {name: tensor.clone() for name, tensor in inner.items()}  # they may be views of the files
            return cls.__tensor_unflatten__(owned, context, torch.Size(shape), tuple(strides))  # type: ignore[attr-defined]
        case ["csr", rows, columns, values, shape]:
            return torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=True)
        case ["coo", indices, values, shape, is_coalesced]:
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
    raise ValueError("unknown torch value")


class SparseHandler(Handler):
    """A sparse tensor has no cheap hash, so it is saved whether or not it has changed."""

    role = Role.WEIGHTS

    def state(self) -> dict[str, Any]:
        return {"state_dict": {"tensor": self.target}}

    def load(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            self.target.copy_(state["state_dict"]["tensor"])
