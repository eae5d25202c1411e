"""Views of all the tensors of a `state_dict` at once. Each question is put to all of them in one call, in C."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from resumable.adapter import Array, LiveArray, windowed
from resumable_adapters.torch import devices, host_copies, tensors
from resumable_adapters.torch.arrays import TorchArray
from resumable_adapters.torch.forms import Form, address_space, form_of, kind_of_gradient

#: A save copies a smaller tensor before training goes on. A larger one may be read later, after a swap of its `data`.
_MAY_BE_READ_LATER = 1 << 16


class _OneOfMany(TorchArray):
    def __init__(self, value: Tensor, form: Form, space: str, turn: devices.Turn | None) -> None:
        self.dtype, self.shape, self.meta, layout, self._reach = form
        needs_a_view = self._reach >= _MAY_BE_READ_LATER or "grad" in self.meta or "order" in self.meta
        self.value, self.tensor = value, value.detach() if needs_a_view else value
        self._space, self._turn = space, turn
        self.identity = (space, value.data_ptr(), layout, None) if self._reach else None

    @classmethod
    def copy_all(cls, arrays: Sequence[Any], spares: Sequence[Any]) -> Iterable[Array]:
        is_on_host = all(it._turn is None for it in arrays)
        if is_on_host and host_copies.fill_again(spares, arrays, [it.tensor for it in arrays]):
            return spares
        return super().copy_all(arrays, spares)


def arrays_of(values: list[Any]) -> list[LiveArray] | None:
    """None unless all are ordinary tensors."""
    try:
        return _arrays_of(values) if _are_usual(values) else None
    except RuntimeError:  # as for one that has escaped from `torch.func`. Each is then looked at, and blamed, by itself
        return None


def _arrays_of(values: list[Tensor]) -> list[LiveArray] | None:
    is_on_host = all(_each("is_cpu", values))
    if not is_on_host and not all(map(tensors.is_dense, values)):
        return None
    names, spaces, turns = (repeat(None), repeat("cpu"), repeat(None)) if is_on_host else _whereabouts(values)
    contiguous = list(map(Tensor.is_contiguous, values))
    layouts = _each("dtype", values), _each("shape", values), map(Tensor.stride, values), contiguous
    forms = map(form_of, *layouts, names, _kinds_of_gradient(values))
    arrays: list[LiveArray] = list(map(_OneOfMany, values, forms, spaces, turns))
    return arrays if all(contiguous) else list(map(windowed, arrays))


def _each(name: str, values: list[Any]) -> Iterable[Any]:
    return map(attrgetter(name), values)


def _are_usual(values: list[Any]) -> bool:
    if not set(map(type, values)).issubset(tensors.USUAL) or set(_each("layout", values)) != {torch.strided}:
        return False
    is_special = any(_each("is_nested", values)) or any(_each("is_quantized", values))
    return not (is_special or any(map(Tensor.is_conj, values)) or any(map(Tensor.is_neg, values)))


def _kinds_of_gradient(values: list[Tensor]) -> Iterable[str | None]:
    has_none = set(map(type, values)) == {Tensor} and not any(_each("requires_grad", values))
    return repeat(None) if has_none else map(kind_of_gradient, values)


def _whereabouts(values: list[Tensor]) -> tuple[Iterable[Any], Iterable[str], Iterable[Any]]:
    """For each tensor: its device's name in a checkpoint, its address space, and the stream to wait for."""
    places = list(_each("device", values))
    names = {device: devices.saved_name(device) for device in set(places) if device.type != "cpu"}
    turns = {device: devices.Turn(device) for device in names}
    return map(names.get, places), map(address_space, values), map(turns.get, places)
