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
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _DatasetKind,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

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
    #: A position that has been restored, while no worker runs.
    _suspended: dict[str, Any] | None = None
    _outdated: carried.Outdated | None = None
    _shutdown = True  # as it is for one that a resume has made, and has not started

    def __init__(
        self,
        loader: DataLoader[Any],
        saved: dict[str, Any] | None = None,
        skip: Skip | None = None,
        is_taken_up: bool = False,
    ) -> None:
        """If it `is_taken_up`, the workers are sent the batches that were in flight, and no others."""
        mid_pass, self._skip_items = skip is not None, skip
        self._are_others = saved is not None and saved.get("are_others", False)
        twin = copy(loader)
        if saved is not None and is_taken_up:  # an iterator that the program holds keeps the workers that it had
            vars(twin).update(zip(("num_workers", "prefetch_factor"), saved.get("workers", ())))
        self._ahead = (twin.prefetch_factor or 0) * twin.num_workers
        self._seed = saved["seed"] if saved else None
        # By worker, its state after the batches handed out.
        self._states: dict[int, Any] = dict(saved["states"]) if saved else {}
        self._received = dict(self._states)  # the same, counting prefetched batches too
        self._in_flight: deque[Any] = deque()
        self._passes = self._skip = self._rotation = 0
        self._replacements: deque[Any] = deque()
        self._is_mapped = not isinstance(loader.dataset, IterableDataset)
        self.keep_loader(loader)
        outdated = saved.get("outdated", {}) if saved else {}
        self._outdated = carried.Outdated(_roots(loader.dataset, loader.collate_fn), outdated)
        vars(twin)["worker_init_fn"] = _Start(loader, self._states, outdated)
        is_later_pass = saved is not None and (saved["passes"] > 1 or not mid_pass)
        if is_taken_up and not self._is_mapped:
            vars(twin)["generator"] = torch.Generator()
        elif saved is not None and is_later_pass:
            self._start_without_drawing(twin, saved, mid_pass)
        elif saved is not None:
            self._plan(saved)
        with shield.starting((loader.multiprocessing_context or torch.multiprocessing).get_start_method()):
            super().__init__(twin)
        for worker in self._workers:
            shield.kill_to_terminate(worker, partial(_stop_watching, weakref.ref(self)))
        if saved is not None and is_later_pass and not is_taken_up:
            self._index_sampler, self._passes = loader._index_sampler, saved["passes"] - mid_pass
            if mid_pass:
                self._plan(saved)
            self._reset(loader)

    def loader(self) -> DataLoader[Any] | None:
        return self._held_loader() if "_held_loader" in vars(self) else None

    def keep_loader(self, loader: DataLoader[Any]) -> None:
        """A loader holds its persistent workers, and a cycle would keep those alive."""
        self._held_loader = weakref.ref(loader) if loader.persistent_workers else lambda: loader

    @property
    def indices_to_come(self) -> Any:
        return vars(self).get("_sampler_iter")

    @indices_to_come.setter
    def indices_to_come(self, indices: Any) -> None:
        self._sampler_iter = indices

    def suspend_at(self, position: dict[str, Any]) -> None:
        self._shutdown_workers()
        self._suspended, self._outdated = position, None

    def settle(self) -> None:
        """From here on, what the trainer changes in the dataset is news that the saved run's workers did not get."""
        loader = self.loader()
        if self._suspended is not None and loader is not None:
            roots = _roots(loader.dataset, loader.collate_fn)
            self._outdated = carried.Outdated(roots, self._suspended.get("outdated", {}))
            if loader.persistent_workers:
                plan(loader, None)
                loader._iterator = self

    def __next__(self) -> Any:
        if self._suspended is not None:
            self._start_again()
        return super().__next__()

    def __len__(self) -> int:
        return len(self.loader() or ()) if self._suspended is not None else super().__len__()

    def _start_again(self) -> None:
        loader, saved, to_come = self.loader(), self.position(), self.indices_to_come
        assert loader is not None
        self._suspended = None
        Workers.__init__(self, loader, saved, is_taken_up=True)
        self._index_sampler, self._passes = loader._index_sampler, saved["passes"]
        if self._is_mapped:
            self._sampler_iter, self._done, self._num_yielded = to_come, saved["done"], saved["done"]
        for _ in range(saved["done"] - self._done):  # a stream's workers can only read it again
            next(self)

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
        if self._suspended is not None:  # persistent workers, whose pass is abandoned before its next batch
            self._start_again()
        self._passes += 1
        self._done = self._skip
        self._in_flight.clear()
        super()._reset(loader, first_iter)
        self._states = dict(self._received)

    def _next_index(self) -> Any:
        skip, rotation, self._skip, self._rotation = self._skip, self._rotation, 0, 0
        if self._skip_items is not None and self._are_others and skip:
            self._skip_items(indices(self), skip)
            self._skip_items = None
        elif self._skip_items is not None and (skip or self._replacements):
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
        position = self._position() if self._suspended is None else dict(self._suspended)
        if self._outdated is not None and (outdated := self._outdated.values()):
            position["outdated"] = outdated
        return position

    def _position(self) -> dict[str, Any]:
        states = {worker: pickle.loads(it) if isinstance(it, bytes) else it for worker, it in self._states.items()}
        # Here, and not as a batch arrives: it is no loss unless a checkpoint relies on these workers.
        for path in sorted({path for state in states.values() for path in state.get("changes", {}).get("lost", ())}):
            warn_of_loss(
                f"a loader's workers change their copies of {path}, which is too large or complex to be saved with "
                "each batch. Pass num_workers=0, or work it out from the sample's index.",
                page="data-order",
            )
        return {
            "passes": self._passes,
            "done": self._done,
            "seed": self._seed,
            "states": dict(sorted(states.items())),
            "in_flight": list(self._in_flight),
            "workers": [self._num_workers, self._prefetch_factor],
        }


def have_changed_their_data(position: dict[str, Any] | None) -> bool:
    states = position["states"].values() if position else ()
    return any(state.get("changes", {}).get("values") for state in states)


def position_of_others(position: dict[str, Any] | None, done: int) -> dict[str, Any]:
    """For new workers that take a pass over. Their seed is not the first ones', whose draws they would repeat."""
    fresh: dict[str, Any] = {"passes": 1, "seed": None, "outdated": {}} | (position or {})
    seed = None if fresh["seed"] is None else (fresh["seed"] + 1_000_003 * done) % 2**63
    return fresh | {"done": done, "seed": seed, "states": {}, "in_flight": [], "are_others": True}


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


def is_unreadable_iterator(value: Any) -> bool:
    return issubclass(type(value), _BaseDataLoaderIter) and type(value) is not _SingleProcessDataLoaderIter


def is_stock_with_workers(value: Any) -> bool:
    return type(value) is _MultiProcessingDataLoaderIter and not value._persistent_workers


def has_plain_sampler(iterator: Any) -> bool:
    """PyTorch's own samplers have drawn all that decides their order by the time the workers start."""
    sampler = iterator._index_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    return type(sampler).__module__.startswith("torch.utils.data.") and getattr(iterator, "_in_order", True)


def count_of(iterator: Any) -> int:
    return int(iterator._num_yielded)


def blank() -> Workers:
    return Workers.__new__(Workers)


def blank_loader(options: dict[str, Any]) -> DataLoader[Any]:
    """One that is yet to be given its dataset and its samplers."""
    loader: DataLoader[Any] = DataLoader(())  # type: ignore[arg-type]
    vars(loader).update(options)
    return loader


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


def open_for_a_loop(loader: DataLoader[Any]) -> Iterator[Any]:
    with supervised():  # a `cycle` may start before the run does
        return iter(loader)
