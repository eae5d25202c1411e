"""A loader's worker processes. This file alone knows the private parts of `DataLoader`.

Each batch comes back with its worker's state. So a pass can be reopened at any batch by skipping
indices, without loading what it skips.
"""

import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind, _MultiProcessingDataLoaderIter

from resumable.adapter import Skip, tending_helpers, warn_of_loss
from resumable_adapters.patch import replaced
from resumable_adapters.torch.data import carried, shield
from resumable_adapters.torch.data.worker_state import WorkerState

_stock_get_iterator = DataLoader._get_iterator
_stock_create_fetcher: Any = _DatasetKind.create_fetcher

#: Where each loader's next iterator is to pick up, as `Workers.position` gave it, and how to skip if mid-pass.
_plans: weakref.WeakKeyDictionary[DataLoader[Any], tuple[dict[str, Any], Skip | None]] = weakref.WeakKeyDictionary()


class _Start:
    def __init__(self, loader: DataLoader[Any], states: dict[int, Any], outdated: carried.Values) -> None:
        self._own, self._states, self._signals = loader.worker_init_fn, states, shield.signals()
        self._outdated = outdated
        self._collate = loader.collate_fn  # under `spawn`, the same copy as the worker's own

    def __call__(self, worker: int) -> None:
        shield.raise_in_worker(self._signals)
        info = get_worker_info()
        assert info is not None
        carried.put_back(_roots(info.dataset, self._collate), self._outdated)
        if self._own is not None:
            self._own(worker)
        state = WorkerState(self._states.get(worker))
        _DatasetKind.create_fetcher = partial(_create_fetcher, state)  # type: ignore[method-assign]


def _roots(dataset: Any, collate: Any) -> dict[str, Any]:
    return {"dataset": dataset, "collate_fn": collate}


def _create_fetcher(state: WorkerState, *arguments: Any) -> Any:
    """In a worker, wraps the fetcher of the worker's own loader, but not that of a loader inside the dataset."""
    fetcher, info = _stock_create_fetcher(*arguments), get_worker_info()
    if info is None or fetcher.dataset is not info.dataset:
        return fetcher
    if isinstance(info.dataset, IterableDataset):
        fetcher.fetch = partial(_fetch_from_stream, fetcher.fetch)
    else:
        state.begin(_roots(info.dataset, fetcher.collate_fn), fetcher.fetch)
        fetcher.fetch = partial(_fetch, fetcher.fetch, state, info.id)
    return fetcher


def _fetch_from_stream(stock: Callable[[Any], Any], index: Any) -> Any:
    return shield.unspoiled(partial(stock, index), None)


def _fetch(stock: Callable[[Any], Any], state: WorkerState, worker: int, index: Any) -> tuple[Any, int, bytes]:
    batch = shield.unspoiled(partial(stock, index), state.rewind)
    return batch, worker, state.after(index)


class Workers(_MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], saved: dict[str, Any] | None = None, skip: Skip | None = None) -> None:
        mid_pass, self._skip_items = skip is not None, skip
        self._ahead = (loader.prefetch_factor or 0) * loader.num_workers
        self._seed = saved["seed"] if saved else None
        # By worker, its state after the batches handed out.
        self._states: dict[int, Any] = dict(saved["states"]) if saved else {}
        self._received = dict(self._states)  # the same, counting prefetched batches too
        self._in_flight: deque[Any] = deque()
        self._passes = self._skip = self._rotation = 0
        self._replacements: deque[Any] = deque()
        self._is_mapped = not isinstance(loader.dataset, IterableDataset)
        twin = copy(loader)
        outdated = saved.get("outdated", {}) if saved else {}
        self._outdated = None
        if loader.persistent_workers and self._is_mapped:
            self._outdated = carried.Outdated(_roots(loader.dataset, loader.collate_fn), outdated)
        vars(twin)["worker_init_fn"] = _Start(loader, self._states, outdated)
        is_later_pass = saved is not None and (saved["passes"] > 1 or not mid_pass)
        if saved is not None and is_later_pass:
            self._start_without_drawing(twin, saved, mid_pass)
        elif saved is not None:
            self._plan(saved)
        with shield.starting((loader.multiprocessing_context or torch.multiprocessing).get_start_method()):
            super().__init__(twin)
        for worker in self._workers:
            shield.kill_to_terminate(worker, partial(_stop_watching, weakref.ref(self)))
        if saved is not None and is_later_pass:
            self._index_sampler, self._passes = loader._index_sampler, saved["passes"] - mid_pass
            if mid_pass:
                self._plan(saved)
            self._reset(loader)

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        stock = super()._shutdown_workers
        if self._shutdown or is_finalizing():  # at exit this module's globals may be gone
            stock()
            return
        with tending_helpers():
            stock()

    def _start_without_drawing(self, twin: DataLoader[Any], saved: dict[str, Any], mid_pass: bool) -> None:
        """Persistent workers were started in an earlier pass, so starting them now must draw nothing."""
        is_batched = twin.batch_sampler is not None
        vars(twin).update(generator=torch.Generator(), sampler=[], batch_sampler=[] if is_batched else None)
        if not mid_pass:  # an abandoned pass still runs what it had been sent
            vars(twin)["batch_sampler" if is_batched else "sampler"] = saved["in_flight"]
            self._rotation = saved["done"]

    def _plan(self, saved: dict[str, Any]) -> None:
        self._skip = self._rotation = saved["done"]
        self._replacements = deque(saved["in_flight"])

    @property
    def _base_seed(self) -> Any:
        return self._seed

    @_base_seed.setter
    def _base_seed(self, drawn: Any) -> None:
        self._seed = drawn if self._seed is None else self._seed

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._passes += 1
        self._done = self._skip
        self._in_flight.clear()
        super()._reset(loader, first_iter)
        self._states = dict(self._received)

    def _next_index(self) -> Any:
        skip, rotation, self._skip, self._rotation = self._skip, self._rotation, 0, 0
        if self._skip_items is not None and (skip or self._replacements):
            # As in the first pass: some are drawn ahead, and then one for each batch that is handed out.
            deque(islice(indices(self), self._ahead), 0)
            self._skip_items(indices(self), skip)
            rest = self._sampler_iter if len(self._replacements) >= self._ahead else ()  # else it had run out
            self._sampler_iter, self._replacements = chain(self._replacements, rest), deque()
            self._skip_items = None
        for _ in range(rotation % self._num_workers):  # batch n is always worker n's turn
            next(self._worker_queue_idx_cycle)
        index = super()._next_index()  # type: ignore[no-untyped-call]
        if self._is_mapped:
            self._in_flight.append(index)
        return index

    def _get_data(self) -> Any:
        index, data = super()._get_data()  # type: ignore[no-untyped-call]
        if self._is_mapped and isinstance(data, tuple | list):
            self._received[data[1]] = data[2]
        return index, data

    def _next_data(self) -> Any:
        data = super()._next_data()  # type: ignore[no-untyped-call]
        self._done += 1
        if not self._is_mapped:
            return data
        self._in_flight.popleft()
        self._states[data[1]] = data[2]
        return data[0]

    def position(self) -> dict[str, Any]:
        states = {worker: pickle.loads(it) if isinstance(it, bytes) else it for worker, it in self._states.items()}
        # Here, and not as a batch arrives: it is no loss unless a checkpoint relies on these workers.
        for path in sorted({path for state in states.values() for path in state.get("changes", {}).get("lost", ())}):
            warn_of_loss(
                f"a loader's workers change their copies of {path}, which is too large or complex to be saved with "
                "each batch. Pass num_workers=0, or work it out from the sample's index.",
                page="data-order",
            )
        position = {
            "passes": self._passes,
            "done": self._done,
            "seed": self._seed,
            "states": dict(sorted(states.items())),
            "in_flight": list(self._in_flight),
        }
        if self._outdated is not None and (outdated := self._outdated.values()):
            position["outdated"] = outdated
        return position


def _stop_watching(held: Callable[[], Any]) -> None:
    """Takes the workers off PyTorch's watch list, since it raises an error if a listed worker is killed."""
    if (iterator := held()) is not None and iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def indices(iterator: Any) -> Iterator[Any]:
    """Its sampler's batches, and then None for ever: workers ask for more than there are."""
    return chain(iterator._sampler_iter, repeat(None))


def counted_indices(iterator: Any) -> Iterator[Any]:
    """For torchdata's iterator, whose `state_dict` tells how many batches it has given."""
    for index in iter(iterator._next_index, object()):
        iterator._num_yielded += 1
        yield index


def is_primed(loader: Any) -> bool:
    """Whether torchdata's loader has begun its next pass already, because it was asked for its state."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def has_run_dry(iterator: Any) -> bool:
    """Whether a stream has ended inside the batch that was last handed out."""
    return bool(iterator._dataset_fetcher.ended)


def stream_iterator(iterator: Any) -> Any:
    """The dataset's own iterator, inside that of a loader with no workers."""
    return iterator._dataset_fetcher.dataset_iter


def is_iterator(value: Any) -> bool:
    return issubclass(type(value), _BaseDataLoaderIter)


def is_stock(loader: DataLoader[Any]) -> bool:
    """Whether no subclass has a way of its own to iterate."""
    return type(loader).__iter__ is DataLoader.__iter__ and type(loader)._get_iterator is DataLoader._get_iterator


def kept_iterator(loader: DataLoader[Any]) -> Any:
    return loader._iterator


def planned(loader: DataLoader[Any]) -> dict[str, Any] | None:
    return _plans[loader][0] if loader in _plans else None


def plan(loader: DataLoader[Any], position: dict[str, Any] | None, skip: Skip | None = None) -> None:
    """Have the loader's next `iter` pick up from `position`, with new workers. Mid-pass, if given `skip`."""
    loader._iterator = None
    _plans.pop(loader, None)
    if position is not None:
        _plans[loader] = position, skip


def _get_iterator(loader: DataLoader[Any]) -> Any:
    if loader.num_workers == 0:
        return _stock_get_iterator(loader)
    loader.check_worker_number_rationality()
    return Workers(loader, *_plans.pop(loader, ()))


def supervised() -> AbstractContextManager[None]:
    """Give every loader our workers, wrapped in a loop or not."""
    return replaced(DataLoader, "_get_iterator", _get_iterator)
