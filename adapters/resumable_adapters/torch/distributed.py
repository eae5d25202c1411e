"""`torch.distributed`: the ranks' store, and the order in which DDP sums gradients."""

import os
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from resumable import ResumeError

#: Whether DDP's next forward pass broadcasts the buffers, which it does not after `no_sync` or `no_grad`; and whether
#: its next backward pass sums the gradients.
SYNCS = ("require_forward_param_sync", "require_backward_grad_sync")
_PATIENCE = 1800  # seconds
_orders: weakref.WeakKeyDictionary[DistributedDataParallel, list[int]] = weakref.WeakKeyDictionary()
_hooks: list[ExitStack] = []


class TorchTeam:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def connect(self) -> None:
        if not dist.is_initialized():
            raise ResumeError(
                "under torchrun, call torch.distributed.init_process_group before the first loop", page="ranks"
            )
        c10d: Any = dist.distributed_c10d
        store = c10d._get_default_store()
        # A connection of our own never waits behind the program's. PyTorch has offered one since 2.8.
        self._store = c10d.PrefixStore("resumable", store.clone() if hasattr(store, "clone") else store)
        self._store = c10d.PrefixStore(self._agree_on_token(), self._store)

    def _agree_on_token(self) -> str:
        """torchrun's store outlives a restart, and its agents count restarts each by itself. So any key that is there
        may be stale, and a rank believes only an answer that repeats its own random number."""
        mine = uuid.uuid4().hex
        if self.rank:
            self.put(f"hello/{self.rank}", mine)
            for _ in _polls("rank 0"):
                greeting, _, token = (self.get(f"welcome/{self.rank}") or "").partition(" ")
                if greeting == mine:
                    self.put(f"{token}/joined/{self.rank}", "1")
                    return token
        absent = list(range(1, self.size))
        for _ in _polls("every rank"):
            for rank in absent:
                self.put(f"welcome/{rank}", f"{self.get(f'hello/{rank}')} {mine}")
            if not (absent := [rank for rank in absent if self.get(f"{mine}/joined/{rank}") is None]):
                break
        return mine

    def put(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


def _polls(awaited: str) -> Iterator[str]:
    deadline, pause = time.monotonic() + _PATIENCE, 0.001
    while time.monotonic() < deadline:
        yield awaited
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    raise ResumeError(
        f"{awaited} should have come to the run's first loop, and has not in {_PATIENCE // 60} minutes", page="ranks"
    )


def find_team() -> TorchTeam | None:
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif dist.is_available() and dist.is_torchelastic_launched():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return None
    return TorchTeam(rank, size) if size > 1 else None


def _reduced(model: Any) -> list[torch.Tensor]:
    return list(model._build_params_for_reducer()[0])


def watch(model: DistributedDataParallel) -> None:
    """Note the order in which gradients become ready in the first step. DDP regroups its buckets by it."""
    if model in _orders or model._has_rebuilt_buckets or model.find_unused_parameters or not _hooks:
        return
    order = _orders[model] = []
    parameters, held = _reduced(model), weakref.ref(model)

    def note(place: int, parameter: torch.Tensor) -> None:
        if getattr(held(), "require_backward_grad_sync", False):
            order.append(place)
            handles[place].remove()

    handles = [
        parameter.register_post_accumulate_grad_hook(partial(note, place)) for place, parameter in enumerate(parameters)
    ]
    _hooks[-1].callback(lambda: [handle.remove() for handle in handles])


def is_our_hook(hook: Any) -> bool:
    return type(hook) is partial and getattr(hook.func, "__module__", None) == __name__


@contextmanager
def watching() -> Iterator[None]:
    with ExitStack() as hooks:
        _hooks.append(hooks)
        hooks.callback(_hooks.pop)
        yield


def bucket_order(model: DistributedDataParallel) -> list[int] | None:
    return list(_orders.get(model, ())) or None


def order_buckets(model: DistributedDataParallel, order: list[int] | None) -> bool:
    """Regroup the buckets as they were. With three ranks or more, a sum depends on its place in a bucket.

    DDP can only be shown an order, so this runs a backward pass that reaches the parameters in it. Returns
    whether it did, since that overwrites the gradients.
    """
    is_complete = order is not None and sorted(order) == list(range(len(_reduced(model))))
    if not order or not is_complete or model._has_rebuilt_buckets or model.static_graph:
        return False
    parameters, reducer = _reduced(model), model.reducer
    with torch.enable_grad():
        reducer.prepare_for_forward()
        terms = [parameters[place].sum() for place in reversed(order)]  # autograd takes the latest first
        reducer.prepare_for_backward([])
        torch.autograd.backward(terms)
    model._has_rebuilt_buckets, _orders[model] = reducer._rebuild_buckets(), list(order)
    return True


def concerns(model: DistributedDataParallel) -> list[str]:
    if model.static_graph and dist.get_world_size(model.process_group) > 2:
        return ["with static_graph=True on three ranks or more, the first resumed steps sum in another order. Drop it."]
    return []
