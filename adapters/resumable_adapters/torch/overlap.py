"""Lets an optimizer's state be copied during the next forward and backward pass.

That is safe if nothing can reach the state but through `optimizer.state`. Reference counts prove it; and
until the copy is done, a gate stands in that attribute and makes whoever comes, `step` included, wait.
"""

import sys
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from resumable.adapter import Array
from resumable_adapters.torch import tensors


def _references(holder: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


def _views(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


_ONE_REFERENCE = _references({0: []}, 0)
_ONE_VIEW = _views(torch.empty(1))


def _is_private(holder: dict[Any, Any], key: Any) -> bool:
    if _references(holder, key) != _ONE_REFERENCE or type(holder[key]) is not torch.Tensor:
        return False
    # A compiled step marks the tensors whose addresses it has kept.
    return tensors.is_dense(holder[key]) and not vars(holder[key]) and _views(holder[key]) == _ONE_VIEW


def guard_for(optimizer: torch.optim.Optimizer) -> "Gate | None":
    is_plain = type(optimizer).__module__.startswith("torch.optim.")
    is_captured = any(group.get("capturable") or group.get("differentiable") for group in optimizer.param_groups)
    if not is_plain or is_captured or _references(vars(optimizer), "state") != _ONE_REFERENCE:
        return None
    state = optimizer.state
    storages = {
        tensors.TorchArray(state[parameter][key]).storage
        for parameter in state
        if _references(state, parameter) == _ONE_REFERENCE and type(state[parameter]) is dict
        for key in state[parameter]
        if _is_private(state[parameter], key)
    }
    return Gate(optimizer, storages - {None}) if storages else None


class Gate(MutableMapping[Any, Any]):
    def __init__(self, optimizer: torch.optim.Optimizer, storages: set[Any]) -> None:
        self._optimizer, self._state, self._storages = optimizer, optimizer.state, storages
        self._copied = threading.Event()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def covers(self, array: Array) -> bool:
        if not isinstance(array, tensors.TorchArray) or array.storage not in self._storages:
            return False
        device = array.tensor.device
        if device.type == "cuda":
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
                self._streams[device].wait_stream(torch.cuda.current_stream(device))
            array.stream = self._streams[device]
        return device.type in ("cpu", "cuda")

    def hold(self) -> None:
        self._optimizer.state = self  # type: ignore[assignment]

    def release(self) -> None:
        if self._optimizer.state is self:
            self._optimizer.state = self._state
        self._copied.set()
        del self._state  # or the next save would count it as someone's reference

    def _open(self) -> Any:
        self._copied.wait()
        return self._optimizer.state

    def __getitem__(self, key: Any) -> Any:
        return self._open()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._open()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._open()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._open()

    def __len__(self) -> int:
        return len(self._open())

    def __contains__(self, key: object) -> bool:
        return key in self._open()

    def get(self, key: Any, default: Any = None) -> Any:
        return self._open().get(key, default)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._open().__reduce_ex__(protocol)
