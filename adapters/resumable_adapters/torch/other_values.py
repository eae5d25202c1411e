"""PyTorch's values that are no dense tensors: sparse and wrapped ones, dtypes, devices and sizes."""

from typing import Any

import torch

from resumable.adapter import Handler, Role
from resumable_adapters.torch import devices
from resumable_adapters.torch.tensors import dtype_name, dtype_named, is_sparse, is_wrapper

_CONSTANTS = (torch.qscheme, torch.layout, torch.memory_format)


def reduce(value: Any) -> list[Any] | None:
    if type(value) is torch.dtype:
        return ["dtype", dtype_name(value)]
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
            return dtype_named(name)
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
