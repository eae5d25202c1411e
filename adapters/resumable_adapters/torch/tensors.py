"""What kind of tensor a value is, and its bytes."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from resumable_adapters.torch.mapped import is_read_only

_CHUNK = 32 << 20  # bytes
#: Nearly every tensor is of one of these classes, which spares it the questions that a subclass raises.
USUAL = (torch.Tensor, torch.nn.Parameter)


def has_flat_addresses(tensor: torch.Tensor) -> bool:
    """On MPS, `data_ptr` is the address of a buffer's handle. Two that lie near each other share no memory."""
    return tensor.is_cpu or tensor.is_cuda or tensor.is_xpu


def is_split(tensor: Any) -> bool:
    if type(tensor) in USUAL:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, outside autograd."""
    return tensor.detach().to_local() if is_split(tensor) else tensor.detach()  # type: ignore[attr-defined]


def offset(tensor: Any) -> list[int]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return list(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_dense(value: Any) -> bool:
    cls = type(value)
    if not issubclass(cls, torch.Tensor):
        return False
    if cls not in USUAL and (torch.nn.parameter.is_lazy(value) or is_wrapper(value)):
        return False
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        return False
    return value.is_cpu or not (value.is_meta or is_overwritten(value))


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


def is_wrapper(value: Any) -> bool:
    """A subclass that has no memory of its own, only inner tensors: quantized weights and optimizer state."""
    cls = type(value)
    return issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_flatten__") and not is_split(value)


def is_sparse(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.layout in (torch.sparse_coo, torch.sparse_csr)


def describe(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"a {type(tensor).__name__}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {name[:40]!r}")
    return dtype


class _Memory:
    """Shows NumPy the bytes of a flat tensor. After `.numpy()` the program could never resize that again."""

    def __init__(self, flat: torch.Tensor) -> None:
        address, size = flat.data_ptr(), flat.nbytes
        if size and not address:
            raise RuntimeError(f"a {type(flat).__name__} of {size} bytes has no memory")
        self._tensor = flat
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address or 1, False)}


def bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.cpu().resolve_conj().resolve_neg()
    # `as_strided` raises for one whose memory has been taken away, as FSDP does.
    return np.asarray(_Memory(tensor.contiguous().as_strided((tensor.numel(),), (1,))))


def chunks_of(tensor: torch.Tensor) -> Iterator[NDArray[np.uint8]]:
    """Yields the bytes in pieces, so that a tensor on a device or with strides needs only a small copy at a time."""
    if tensor.nbytes <= _CHUNK or (tensor.is_cpu and tensor.is_contiguous()):
        yield bytes_of(tensor)
        return
    rows = _CHUNK * len(tensor) // tensor.nbytes
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from chunks_of(part)
