"""A `tf.data` iterator that the program holds and calls `next` on. A resume reads its items again.

TensorFlow can serialize one, but then the later passes of a drained shuffle come out in another order.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import IteratorSpec, OwnedIterator
from tensorflow.python.framework.func_graph import FuncGraph

from resumable.adapter import Handler, Role, Unstorable, instances_of, skip_items
from resumable_adapters.patch import around
from resumable_adapters.tensorflow import data

_IS_UNCOUNTED, _DUE = "_resumable_is_uncounted", "_resumable_due"


def _note_uncounted(iterator: Any) -> None:
    vars(iterator)[_IS_UNCOUNTED] = True


def _next(advance: Callable[..., Any], iterator: Any) -> Any:
    if not tf.executing_eagerly():
        _note_uncounted(iterator)
    _open_if_due(iterator)
    return advance(iterator)


def _open_if_due(iterator: Any) -> None:
    """Not before its first use: a later restore may want a later pass, and a pipeline cannot go back."""
    if (due := vars(iterator).pop(_DUE, None)) is not None:
        with tf.init_scope():
            data.open_again(iterator, data.dataset_of(iterator), due["opening"])
            skip_items(iterator, due["taken"])


def _hand_to_a_graph(take_apart: Callable[..., Any], spec: Any, iterator: Any) -> Any:
    _open_if_due(iterator)
    _note_uncounted(iterator)
    return take_apart(spec, iterator)


@contextmanager
def watching() -> Iterator[None]:
    with data.watching(), ExitStack() as patches:
        patches.enter_context(around(OwnedIterator, "_next_internal", _next))
        patches.enter_context(around(OwnedIterator, "get_next_as_optional", _next))
        patches.enter_context(around(IteratorSpec, "_to_components", _hand_to_a_graph))
        yield


@contextmanager
def watching_set_up() -> Iterator[None]:
    with watching():
        yield
    data.forget_set_up()


def _is_uncounted(iterator: Any) -> bool:
    if data.opening_of(iterator) is None and _IS_UNCOUNTED not in vars(iterator):
        # Set-up code may have traced a function with it, before anything was watched.
        captured = (it for graph in instances_of([FuncGraph]) for it in graph.external_captures)
        vars(iterator)[_IS_UNCOUNTED] = any(it is iterator._iterator_resource for it in captured)
    return bool(vars(iterator).get(_IS_UNCOUNTED))


class _IteratorHandler(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        if _DUE in vars(self.target):
            return dict(vars(self.target)[_DUE])
        if _is_uncounted(self.target):
            raise Unstorable("a compiled function takes its items", "Call next() outside it, and pass it the batch")
        return {"taken": data.items_taken(self.target), "opening": data.opening_of(self.target)}

    def load(self, state: dict[str, Any]) -> None:
        if "_iterator_resource" not in vars(self.target):  # it has been made from `blank`
            vars(self.target)[_DUE] = state
            return
        skip_items(self.target, max(state["taken"] - data.items_taken(self.target), 0))

    def attributes(self) -> dict[str, Any]:
        return {"dataset": data.dataset_of(self.target)}

    def set_attribute(self, name: str, value: Any) -> None:
        if name == "dataset" and _DUE in vars(self.target):
            vars(self.target).update(_resumable_dataset=value, _element_spec=value.element_spec)

    def concerns(self) -> list[str]:
        reason = "TensorFlow reads the PyDataset ahead, in a thread of its own. Let each epoch go through all of it."
        return [reason] if data.is_running_python(self.target) else []

    def blank(self) -> tuple[str, Any] | None:
        return ("tensorflow", ["iterator"]) if self.state()["opening"] is not None else None


def blank() -> Any:
    return OwnedIterator.__new__(OwnedIterator)


def handler(value: Any) -> Handler | None:
    return _IteratorHandler(value) if type(value) is OwnedIterator else None
