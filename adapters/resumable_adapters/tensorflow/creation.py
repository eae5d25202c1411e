"""Gives a `tf.Variable` its saved value as it is created, eagerly or under `tf.function`. See `keras/lazy.py`."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from resumable.adapter import calling_objects, refuse_inexact
from resumable_adapters.keras import lazy
from resumable_adapters.keras.structure import keras_is
from resumable_adapters.patch import around
from resumable_adapters.tensorflow import randomness
from resumable_adapters.tensorflow.structure import replicas


class _Thread(threading.local):
    is_creating = False


_thread = _Thread()


def assign(variable: Any, values: list[Any]) -> None:
    for place, replica in enumerate(replicas(variable)):
        # Not through the distributed variable, which would scale or aggregate the value.
        with tf.device(replica.device):
            tf.raw_ops.AssignVariableOp(resource=replica.handle, value=values[min(place, len(values) - 1)])


def _shape_of(initial: Any, options: dict[str, Any]) -> Any:
    caller = next(calling_objects(), None)
    if keras_is(caller, "Variable") and getattr(caller, "_shape", None) is not None:
        return caller.shape  # type: ignore[union-attr]
    if not callable(initial):
        shape = tf.convert_to_tensor(initial, options.get("dtype")).shape
        randomness.undo_last_draw(shape)
        return shape
    with randomness.preserved():
        return initial().shape


def _create(create: Callable[..., Any], cls: type, *args: Any, **options: Any) -> Any:
    if _thread.is_creating or cls is ResourceVariable:  # a strategy makes a variable for each replica
        return create(cls, *args, **options)
    _thread.is_creating = True
    try:
        initial = args[0] if args else options.get("initial_value")
        if (taken := lazy.take(lambda: _shape_of(initial, options))) is None:
            lazy.note_creation(variable := create(cls, *args, **options), None)
            return variable
        name, waiting = taken
        options.pop("initial_value", None)
        lazy.note_creation(variable := create(cls, lambda: waiting.values[0], *args[1:], **options), waiting)
        randomness.keep_last_draw(lazy.is_waiting())
        _set_replicas(name, variable, waiting.values)
        return variable
    finally:
        _thread.is_creating = False


def _set_replicas(name: str, variable: Any, values: list[Any]) -> None:
    if all(np.array_equal(value.numpy(), values[0].numpy()) for value in values[1:]):
        return
    if tf.executing_eagerly():
        assign(variable, values)
    else:
        refuse_inexact(
            f"{name} differs between replicas and is made inside tf.function",
            "Build it under strategy.scope().",
            page="made-in-loops",
        )


def watching() -> AbstractContextManager[None]:
    # Not `variable_creator_scope`: that must nest with the program's own scopes, and stays in one thread.
    return lazy.watching(around(type(tf.Variable), "__call__", _create))
