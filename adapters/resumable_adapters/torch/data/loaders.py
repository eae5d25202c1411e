"""`DataLoader`: a position within a pass, and what persistent workers carry between passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from resumable.adapter import Handler, Moved, Role, Skip, Source, StatefulSource, source_for
from resumable_adapters.torch.data import shares, workers

_PARTS = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn")


def _batch_size(loader: DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "batch_size", loader.batch_size)


def _shape(loader: DataLoader[Any]) -> dict[str, Any]:
    dataset: Any = loader.dataset
    return {
        "batch size": _batch_size(loader),
        "dataset length": Source(dataset).length(),
        "workers": loader.num_workers,
    }


def _is_persistent(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and loader.num_workers > 0


def _concerns(loader: DataLoader[Any]) -> list[str]:
    reasons = []
    kept = workers.kept_iterator(loader) if _is_persistent(loader) else None
    is_unseen = _is_persistent(loader) and hasattr(loader, "state_dict")
    if is_unseen or (kept is not None and not isinstance(kept, workers.Workers)):
        reasons.append(
            "its persistent workers were started outside the run's sight, so their generators cannot be "
            "saved. Iterate it only inside the run (look at dataset[0] instead), or drop persistent_workers."
        )
    elif _is_persistent(loader) and isinstance(loader.dataset, IterableDataset):
        reasons.append(
            "persistent workers keep their copies of an IterableDataset from pass to pass, and those cannot "
            "be saved. Drop persistent_workers."
        )
    if loader.num_workers > 0 and not getattr(loader, "in_order", True):
        reasons.append("with in_order=False its batches come in no fixed order. Drop that option.")
    return reasons


class LoaderHandler(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        if not _is_persistent(self.target):
            return {"is_primed": workers.is_primed(self.target)} if hasattr(self.target, "state_dict") else {}
        kept = workers.kept_iterator(self.target)
        position = kept.position() if isinstance(kept, workers.Workers) else workers.planned(self.target)
        return {"shape": _shape(self.target), "workers": position}

    def load(self, state: dict[str, Any]) -> None:
        if "is_primed" in state:
            if workers.is_primed(self.target) and not state["is_primed"]:
                self.target.load_state_dict({})  # which drops that iterator
            return
        saved, kept = state["workers"], workers.kept_iterator(self.target)
        if not _is_persistent(self.target):
            return
        if state["shape"] != _shape(self.target):  # which is told with the settings
            if kept is None and saved is not None:
                workers.plan(self.target, workers.position_of_others(saved, saved["done"]))
            return
        if isinstance(kept, workers.Workers) and saved is not None:
            now = kept.position()
            if (now["passes"], now["done"]) == (saved["passes"], saved["done"]):
                return  # a loop has already brought it here
        if kept is None or isinstance(kept, workers.Workers):
            workers.plan(self.target, saved)

    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self.target, name) for name in _PARTS}

    def blank(self) -> tuple[str, Any] | None:
        if type(self.target) is not DataLoader or _is_persistent(self.target):
            return None
        return "torch", ["loader", {name: value for name, value in vars(self.target).items() if name not in _PARTS}]

    def settings(self) -> dict[str, Any]:
        shape = _shape(self.target) | shares.share(self.target)
        return {name.replace(" ", "_"): value for name, value in shape.items() if name != "order"}

    def concerns(self) -> list[str]:
        return _concerns(self.target)


def source(iterable: Any) -> Source | None:
    if not issubclass(type(iterable), DataLoader):
        return None
    is_stream = isinstance(iterable.dataset, IterableDataset)
    if hasattr(iterable, "state_dict"):
        # torchdata's loader uses its stream's `state_dict`, which for some streams is incomplete.
        dataset: Any = iterable.dataset
        if is_stream and hasattr(dataset, "state_dict") and not isinstance(source_for(dataset), StatefulSource):
            return _Replayed(iterable)
        if not is_stream and not iterable.num_workers and _has_plain_batches(iterable):
            return _Counted(iterable)
        # torchdata's loader does not save its workers' generators, which augmentation draws from.
        return (
            _Asked(iterable, StatefulSource(iterable, iterable))
            if is_stream or not iterable.num_workers
            else _Replayed(iterable)
        )
    if not workers.is_stock(iterable):
        return _Replayed(iterable)
    if not is_stream:
        return _Indexed(iterable)
    stream = source_for(iterable.dataset)
    return (
        _Asked(iterable, stream)
        if isinstance(stream, StatefulSource) and not iterable.num_workers
        else _Replayed(iterable)
    )


def _has_plain_batches(loader: DataLoader[Any]) -> bool:
    """Whether the batch sampler has no state. torchdata skips through one too late, and so with other random draws."""
    return isinstance(loader.batch_sampler, BatchSampler) and not any(
        hasattr(base, "state_dict") or base.__module__.startswith("torchdata")
        for base in type(loader.batch_sampler).__mro__
    )


class _Replayed(Source):
    iterable: DataLoader[Any]

    _batch_size: Any = None  # when it was opened

    def drift(self) -> str | None:
        return None if _batch_size(self.iterable) == self._batch_size else "the batch size"

    def open(self) -> Iterator[Any]:
        self._batch_size = _batch_size(self.iterable)
        return workers.open_for_a_loop(self.iterable)

    def shape(self) -> dict[str, Any]:
        return _shape(self.iterable) | super().shape()


@contextmanager
def _drawing_as_then(loader: DataLoader[Any], position: dict[str, Any]) -> Iterator[None]:
    """`iter` draws a seed for workers, just before the sampler draws. It did not in a later pass of persistent ones."""
    generator = loader.generator or torch.default_generator
    state = generator.get_state()
    yield
    if position["passes"] > 1:
        generator.set_state(state)


class _Indexed(_Replayed):
    """Skips indices, so that no skipped sample is loaded."""

    _iterator: Any = None
    #: Without workers, what is still needed of the position that this pass had with some.
    _moved_to: Any = None

    def open(self) -> Iterator[Any]:
        self._iterator = super().open()
        return self._iterator  # type: ignore[no-any-return]

    def position(self) -> Any:
        return self._iterator.position() if isinstance(self._iterator, workers.Workers) else self._moved_to

    def shape(self) -> dict[str, Any]:
        found = shares.share(self.iterable)
        return super().shape() | {"ranks": found["ranks"], "order": found["order"], "own batch": found["batch size"]}

    def moved(self, shape: dict[str, Any], index: int, position: Any, ranks: tuple[int, int]) -> Moved | None:
        found = shares.moved(shape, self.shape(), index, ranks)
        if found is None or workers.have_changed_their_data(position):
            return None
        return found._replace(position=workers.position_of_others(position, found.done))

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        if position is not None and not self.iterable.num_workers:
            self._moved_to = position
            with _drawing_as_then(self.iterable, position):
                self.open()
            skip(workers.indices(self._iterator), index)
            return self._iterator  # type: ignore[no-any-return]
        if position is not None:
            workers.plan(self.iterable, position, skip)
            return self.open()
        if self.iterable.num_workers:
            return super().reopen(index, position, skip)
        skip(workers.indices(self.open()), index)
        return self._iterator  # type: ignore[no-any-return]

    def replayed(self) -> list[Any]:
        """PyTorch's own samplers read their data at the first batch, and draw later only from their `generator`."""
        sampler: Any = self.iterable.sampler if self.iterable.batch_sampler is None else self.iterable.batch_sampler
        sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
        if not type(sampler).__module__.startswith("torch.utils.data."):
            return [sampler]
        return list(filter(None, [getattr(sampler, "generator", None)]))


class _Counted(_Indexed):
    """torchdata's loader over a sampler that has no state."""

    def moved(self, shape: dict[str, Any], index: int, position: Any, ranks: tuple[int, int]) -> Moved | None:
        return None if shape["workers"] else shares.moved(shape, self.shape(), index, ranks)

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        skip(workers.counted_indices(self.open()), index)
        return self._iterator  # type: ignore[no-any-return]


class _Asked(_Replayed):
    """The loader, or its stream, can tell its own position."""

    def __init__(self, loader: DataLoader[Any], owner: StatefulSource) -> None:
        super().__init__(loader)
        self._owner = owner
        owner.iterable = loader
        owner.owners_iterator = workers.stream_iterator

    def open(self) -> Iterator[Any]:
        return self._owner.open()

    def drift(self) -> str | None:
        return None

    def replayed(self) -> list[Any]:
        return self._owner.replayed()

    def position(self) -> Any:
        # A stream that has ended may have rewound itself, and would then begin a whole new pass.
        is_over = not hasattr(self.iterable, "state_dict") and workers.has_run_dry(self._owner.opened)
        position = None if is_over else self._owner.position()
        self.owned = () if is_over else self._owner.owned
        return position

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        return self._owner.reopen(index, position, skip)


def is_indexed(found: Source) -> bool:
    return isinstance(found, _Indexed)


def is_read_again(found: Source) -> bool:
    """Whether a resume is sure to load every batch that it skips."""
    return not isinstance(found, _Indexed | _Asked)
