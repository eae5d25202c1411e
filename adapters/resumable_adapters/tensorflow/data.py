"""`tf.data`: the passes that a dataset has had, which decide the order of those to come.

Where only shuffles carry state, catching up is opening each as often as before, and no data is read. Any
other pipeline is replayed, pass by pass.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute import input_lib

from resumable.adapter import Handler, Role, Skip, Source, refuse_inexact, skip_items
from resumable_adapters.patch import around
from resumable_adapters.tensorflow import pipelines

_DISTRIBUTED = (input_lib.DistributedDataset, input_lib.DistributedDatasetsFromFunction)


class _History:
    """The passes made over one dataset, or over one pipeline step that several datasets share."""

    def __init__(self, dataset: Any) -> None:
        is_distributed = isinstance(dataset, _DISTRIBUTED)
        source = getattr(dataset, "_original_dataset", None) if is_distributed else dataset
        pipeline = pipelines.Pipeline() if source is None else pipelines.read(source)
        self.is_counted = pipeline.is_counted and not is_distributed
        self.written, self.concerns = pipeline.written, pipeline.concerns
        self.has_python_in_reach = pipeline.has_python_in_reach
        self.steps: list[Any] = [] if is_distributed else [weakref.ref(step) for step in pipeline.stateful]
        self.passes: list[list[Any]] = []  # for a replayed pipeline, `[items, ran out]` of each pass
        self.opened = 0  # for a shuffle, how often counted pipelines have opened it
        self.replayers = 0  # for a step, how many replayed pipelines have run it
        self.iterator: Callable[[], Any] = lambda: None  # that of its latest pass
        self.due: dict[str, Any] = {}  # what a restore has asked for


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
_watchers = [0]


def _history(dataset: Any) -> _History:
    if (dataset := pipelines.unwrapped(dataset)) not in _histories:
        _histories[dataset] = _History(dataset)
    return _histories[dataset]


def _is_dataset(value: Any) -> bool:
    return issubclass(type(value), (tf.data.Dataset, *_DISTRIBUTED))


def is_written_by_a_pipeline(variable: Any) -> bool:
    """Whether a pipeline assigns to the variable. Replay restores it; prefetching has put its saved value ahead."""
    handles = [handle for history in _histories.values() for handle in history.written]
    return bool(handles) and any(handle is getattr(variable, "_handle", None) for handle in handles)


def _capture(dataset: Any) -> dict[str, Any]:
    history = _history(dataset)
    if not history.is_counted:
        return {"passes": [list(done) for done in history.due.get("passes", history.passes)]}
    shuffles = [_history(step()) for step in history.steps]
    return {"opened": [shuffle.due.get("opened", shuffle.opened) for shuffle in shuffles]} if shuffles else {}


def _restore(dataset: Any, state: dict[str, Any]) -> None:
    """Notes the state to reach at the dataset's next opening. It cannot go back, and a later restore may want less."""
    history = _history(dataset)
    history.due.pop("passes", None)
    if len(state.get("passes", history.passes)) != len(history.passes):  # else a loop has brought it here
        history.due["passes"] = state["passes"]
    for step, opened in zip(history.steps, state.get("opened", ())):
        _history(step()).due["opened"] = opened


def _catch_up(dataset: Any, history: _History) -> None:
    is_ahead = False
    for step in history.steps if history.is_counted else ():
        shuffle = _history(step())
        due = shuffle.due.pop("opened", shuffle.opened)
        is_ahead |= due < shuffle.opened
        for _ in range(due - shuffle.opened):
            iter(step())
    due_passes = history.due.pop("passes", history.passes)
    is_ahead |= len(due_passes) < len(history.passes)
    for items, ran_out in due_passes[len(history.passes) :]:
        iterator = iter(dataset)
        skip_items(iterator, items)
        if ran_out:
            next(iterator, None)
    if is_ahead:
        refuse_inexact(
            "a tf.data pipeline has had more passes than at the save, and cannot go back",
            "Build it anew with the run.",
            page="data-order",
        )


def _open(dataset: Any, make: Callable[[], Any]) -> Any:
    if not tf.executing_eagerly():
        return make()
    history = _history(dataset)
    _catch_up(dataset, history)
    opening = _capture(dataset) if history.is_counted else {"pass": len(history.passes)}
    iterator = make()
    vars(iterator).update(_resumable_dataset=dataset, _resumable_opening=opening)
    for step in history.steps:
        shared = _history(step())
        shared.opened += history.is_counted
        shared.replayers += not history.is_counted and not history.passes
    if not history.is_counted:
        history.passes.append([0, False])
        history.iterator = weakref.ref(iterator)
        vars(iterator)["_resumable_pass"] = history.passes[-1]
    return iterator


def _create(create: Callable[..., Any], iterator: Any, dataset: Any) -> None:
    _open(dataset, lambda: create(iterator, dataset) or iterator)


def _next(advance: Callable[..., Any], iterator: Any) -> Any:
    done = vars(iterator).setdefault("_resumable_pass", [0, False])
    try:
        item = advance(iterator)
    except (StopIteration, tf.errors.OutOfRangeError):
        done[1] = True
        raise
    done[0] += 1
    return item


def items_taken(iterator: Any) -> int:
    """Since the run began."""
    return int(vars(iterator).get("_resumable_pass", [0])[0])


def dataset_of(iterator: Any) -> Any:
    return vars(iterator).get("_resumable_dataset", vars(iterator).get("_dataset"))


def opening_of(iterator: Any) -> Any:
    """The state of its dataset as it was opened. None if that was before the run."""
    return vars(iterator).get("_resumable_opening")


def is_running_python(iterator: Any) -> bool:
    dataset = dataset_of(iterator)
    return dataset is not None and items_taken(iterator) > 0 and _history(dataset).has_python_in_reach


def open_again(blank: Any, dataset: Any, opening: dict[str, Any]) -> None:
    """It leaves the dataset due to catch up with whatever else a restore has asked for."""
    asked_for = _capture(dataset)
    _restore(dataset, {"passes": asked_for["passes"][: opening["pass"]]} if "pass" in opening else opening)
    OwnedIterator.__init__(blank, dataset)
    opened = map(max, asked_for.get("opened", ()), _capture(dataset).get("opened", ()))
    _restore(dataset, asked_for if "pass" in opening else {"opened": list(opened)})


def _next_or_nothing(advance: Callable[..., Any], iterator: Any) -> Any:
    found, done = advance(iterator), vars(iterator).setdefault("_resumable_pass", [0, False])
    if tf.executing_eagerly():
        done[:] = [done[0] + 1, False] if found.has_value() else [done[0], True]
    return found


@contextmanager
def watching() -> Iterator[None]:
    """Notes every pass, whether or not a loop wraps it."""
    with ExitStack() as patches:
        if not _watchers[0]:
            patches.enter_context(around(OwnedIterator, "_create_iterator", _create))
            patches.enter_context(around(OwnedIterator, "_next_internal", _next))
            patches.enter_context(around(OwnedIterator, "get_next_as_optional", _next_or_nothing))
            patches.enter_context(around(input_lib.DistributedIterator, "__next__", _next))
            for cls in _DISTRIBUTED:
                patches.enter_context(around(cls, "__iter__", lambda make, it: _open(it, lambda: make(it))))
        _watchers[0] += 1
        try:
            yield
        finally:
            _watchers[0] -= 1


def forget_set_up() -> None:
    """A rerun's set-up code makes its passes again, such as a look at one batch. Only those still open count."""
    histories = list(_histories.values())
    for history in histories:
        history.opened = history.replayers = 0
    for history in histories:
        if history.iterator() is None:
            history.passes.clear()
        for step in history.steps if history.passes else ():
            _history(step()).replayers += 1


def _concerns(dataset: Any) -> list[str]:
    history = _history(dataset)
    shared = [_history(step()) for step in history.steps]
    if any(step.replayers + bool(step.opened) > 1 for step in shared):
        mixed = "several pipelines share its shuffle or its random ops, in an order that cannot be replayed."
        return [*history.concerns, f"{mixed} Build the pipeline once, before the loops."]
    return history.concerns


class _DatasetHandler(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return _capture(self.target)

    def load(self, state: dict[str, Any]) -> None:
        _restore(self.target, state)

    def concerns(self) -> list[str]:
        return _concerns(self.target)


class _DatasetSource(Source):
    can_reopen = False

    def open(self) -> Iterator[Any]:
        self._before = _capture(self.iterable)
        with watching():  # a `cycle` may start before the run does
            return iter(self.iterable)

    def position(self) -> Any:
        return self._before

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        _restore(self.iterable, position)
        return super().reopen(index, position, skip)

    def shape(self) -> dict[str, Any]:
        step = pipelines.unwrapped(self.iterable)
        while not hasattr(step, "_batch_size") and hasattr(step, "_input_dataset"):
            step = pipelines.unwrapped(step._input_dataset)
        return {"batch size": int(getattr(step, "_batch_size", None) or 0)} | super().shape()

    def concerns(self) -> list[str]:
        return _concerns(self.iterable)


def handler(value: Any) -> Handler | None:
    if not _is_dataset(value):
        return None
    _history(value)  # so that the variables it writes are known before any is restored
    return _DatasetHandler(value)


def source(iterable: Any) -> Source | None:
    return _DatasetSource(iterable) if _is_dataset(iterable) else None
