"""Which device a saved tensor belongs on, and how another thread may read one.

A checkpoint names devices as the run's first launch did. A resume that is given other ones swaps the names on the way
in and on the way out, since what it restores from one save may go into the next as it is.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from resumable.adapter import refuse_inexact

_CPU = torch.device("cpu")


class _Run:
    def __init__(self) -> None:
        self.live_by_saved: dict[str, str] = {}
        self.saved_by_live: dict[str, str] = {}
        #: Whether the weights are on the same kinds of device as at the save.
        self.is_alike = False
        #: If the kinds differ: the weights' present device, which also gets every tensor saved on an accelerator.
        self.refuge: torch.device | None = None
        #: Whether the user has been told of such a move, having consented to it.
        self.is_move_told = False


_run = _Run()
_homes: Any = WeakIdKeyDictionary()  # the saved device of each borrowed tensor, which itself is on the CPU


@contextmanager
def following() -> Iterator[None]:
    _run.is_move_told = False
    try:
        yield
    finally:
        vars(_run).update(vars(_Run()))


def follow(of_weights: list[torch.device], saved: list[str] | None) -> list[str]:
    """Returns the names under which the weights' devices are saved."""
    devices = list(dict.fromkeys(of_weights))
    if saved and (live := list(map(str, devices))) and not _run.refuge:
        _run.is_alike = list(map(kind_of, saved)) == list(map(kind_of, live))
        if _run.is_alike:
            _swap_names(saved, live)
        else:
            refuse_move(f"the weights were saved on {', '.join(saved)} and are now on {', '.join(live)}")
            _run.refuge = devices[0]
    return list(map(saved_name, devices))


def refuse_move(what: str) -> None:
    """Refuses a resume on another kind of device. With consent, only the first sign of it is warned of."""
    if _run.is_move_told:
        return
    cause = f"{what}, so random numbers and sums may differ"
    refuse_inexact(cause, "For an exact resume, use the same kind of device.", page="other-device")
    _run.is_move_told = True


def _swap_names(saved: list[str], live: list[str]) -> None:
    """Maps saved device names to live ones, one to one: a newly used device's name goes to one no longer in use."""
    spare = zip([it for it in live if it not in saved], [it for it in saved if it not in live])
    _run.live_by_saved = dict(zip(saved, live)) | dict(spare)
    _run.saved_by_live = {now: before for before, now in _run.live_by_saved.items()}


def saved_name(device: torch.device) -> str:
    return _run.saved_by_live.get(str(device), str(device))


def named(name: str) -> torch.device:
    return torch.device(_run.live_by_saved.get(name, name))


def kind_of(name: str) -> str:
    """Returns a device's type, such as `cuda`. `torch.device` would refuse a back end that is not loaded."""
    return name.partition(":")[0]


def present(name: str) -> torch.device | None:
    """The accelerator that has a saved one's place, if this machine has it."""
    module = getattr(torch, kind_of(name), None)
    if kind_of(name) == "cpu" or not hasattr(module, "device_count") or not module or not module.is_available():
        return None
    return device if ((device := named(name)).index or 0) < module.device_count() else None


def usable(name: str) -> torch.device:
    """Where a saved tensor belongs."""
    return _CPU if kind_of(name) == "cpu" else _run.refuge or present(name) or _CPU


def refuge() -> torch.device | None:
    """Where the weights are, if the run has moved to another kind of device."""
    return _run.refuge


def started_kind() -> str | None:
    """The kind of accelerator that the program has begun to use. Asking starts none."""
    for kind in ("cuda", "xpu", "mtia", torch._C._get_privateuse1_backend_name()):
        module: Any = getattr(torch, kind, None)
        if hasattr(module, "get_rng_state") and hasattr(module, "is_initialized") and module.is_initialized():
            return kind
    return "mps" if torch.backends.mps.is_available() else None


def borrowed(tensor: torch.Tensor, name: str) -> torch.Tensor:
    _homes[tensor] = name
    return tensor


def home(saved: torch.Tensor, otherwise: torch.device) -> torch.device:
    """Where a borrowed tensor was, unless the run has since moved to another kind of device."""
    return usable(_homes[saved]) if _run.is_alike and saved in _homes else otherwise


def owned(saved: torch.Tensor, otherwise: torch.device | None = None) -> torch.Tensor:
    """A copy of a borrowed tensor, at its `home`."""
    fallback = otherwise or _run.refuge or (usable(_homes[saved]) if saved in _homes else saved.device)
    return saved.to(home(saved, fallback), copy=True)


def owned_if_borrowed(saved: torch.Tensor) -> torch.Tensor:
    return owned(saved) if saved in _homes else saved


class Turn:
    """Lets another thread wait for the training thread's stream. A new thread starts on device 0's default stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, threading.get_ident()
        self._module: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
        current_stream = getattr(self._module, "current_stream", None)
        self._stream = current_stream(device) if current_stream else None

    def wait(self) -> None:
        """In another thread, waits for the training thread's queued work. Call it before reading a tensor."""
        if self._stream is not None and threading.get_ident() != self._thread:
            self._module.set_device(self._device)
            self._stream.synchronize()
