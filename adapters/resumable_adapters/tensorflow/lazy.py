"""Variables that do not exist yet at a resume: an unbuilt model's, an optimizer's slots.

Each gets its saved value as it is created, so before any step can use it, eagerly or under `tf.function`.
A new variable belongs to the innermost known object on the call stack, and is the earliest of those that
this object still lacks.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from resumable import ResumeError
from resumable.adapter import calling_objects, is_looping, warn
from resumable_adapters.patch import around
from resumable_adapters.tensorflow import randomness
from resumable_adapters.tensorflow.structure import Structure, is_optimizer, keras_is, replicas


@dataclass
class Waiting:
    values: list[Any]  # one for each replica, or one for all
    order: int
    is_trainable: bool


class _Registry(threading.local):
    is_creating = False


_thread = _Registry()
_restored: dict[int, tuple[Any, dict[str, Waiting]]] = {}
_held_back: list[tuple[Any, str, Any]] = []
_patches = ExitStack()
_counts = {"created": 0, "watchers": 0}


def creation_order(variable: Any) -> int | None:
    """Its place among the variables made inside the loops. None for one that set-up code made."""
    order: int | None = vars(variable).get("_resumable_order")
    return order


def waiting_in(target: Any) -> dict[str, Waiting]:
    return _restored.get(id(target), (None, {}))[1]


def expect(target: Any, waiting: dict[str, Waiting], replace: bool) -> None:
    if waiting and not _is_waiting() and "keras" in sys.modules:
        _patches.enter_context(around(sys.modules["keras"].Layer, "_maybe_build", _build_without_drawing))
    _held_back[:] = [held for held in _held_back if not replace or id(held[0]) not in Structure(target).paths]
    _restored[id(target)] = target, waiting if replace else waiting_in(target) | waiting
    _counts["created"] = max([_counts["created"], *(it.order for it in waiting.values())])
    randomness.keep_last_draw(_is_waiting())


def _is_waiting() -> bool:
    return any(waiting for _, waiting in _restored.values())


def assign(variable: Any, values: list[Any]) -> None:
    for place, replica in enumerate(replicas(variable)):
        # Not through the distributed variable, which would scale or aggregate the value.
        with tf.device(replica.device):
            tf.raw_ops.AssignVariableOp(resource=replica.handle, value=values[min(place, len(values) - 1)])


def _build_without_drawing(build: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Initializers take their seeds from `random`. The first run did that before the save."""
    if layer.built or not _is_waiting():
        return build(layer, *args, **kwargs)
    state, before = random.getstate(), sum(len(waiting) for _, waiting in _restored.values())
    result = build(layer, *args, **kwargs)
    if sum(len(waiting) for _, waiting in _restored.values()) < before:
        random.setstate(state)
    return result


def _take(callers: list[Any], shape_of: Callable[[], Any]) -> tuple[str, Waiting] | None:
    structures = [(Structure(target), waiting) for target, waiting in _restored.values()]
    owner = next((it for it in callers if any(id(it) in structure.paths for structure, _ in structures)), None)
    taken = None
    for structure, waiting in structures:
        if (prefix := structure.paths.get(id(owner))) is not None:
            below = [path for path in waiting if not prefix or path == prefix or path.startswith(f"{prefix}.")]
            if path := min(below, key=lambda path: waiting[path].order, default=None):
                if taken is None:  # before it is taken, since Keras may swallow the error and try again
                    _check_shape(f"{type(owner).__name__} {path}", waiting[path], shape_of())
                taken = f"{type(owner).__name__} {path}", waiting.pop(path)
    return taken


def _shape_of(initial: Any, callers: list[Any], options: dict[str, Any]) -> Any:
    if callers and keras_is(callers[0], "Variable") and getattr(callers[0], "_shape", None) is not None:
        return callers[0].shape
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
        callers = list(calling_objects()) if _is_waiting() else []
        initial = args[0] if args else options.get("initial_value")
        taken = _take(callers, lambda: _shape_of(initial, callers, options)) if callers else None
        if taken is None:
            variable = create(cls, *args, **options)
            if is_looping():
                vars(variable)["_resumable_order"] = _counts["created"] = _counts["created"] + 1
            return variable
        name, waiting = taken
        options.pop("initial_value", None)
        variable = create(cls, lambda: waiting.values[0], *args[1:], **options)
        _finish(name, variable, waiting)
        return variable
    finally:
        _thread.is_creating = False


def _check_shape(name: str, waiting: Waiting, shape: Any) -> None:
    if not waiting.values[0].shape.is_compatible_with(shape):
        raise ResumeError(
            f"cannot restore {name}: the checkpoint has shape {list(waiting.values[0].shape)}, the program has "
            f"{list(shape)}. Undo the change to the program, or use a new directory."
        )


def _finish(name: str, variable: Any, waiting: Waiting) -> None:
    vars(variable)["_resumable_order"] = waiting.order
    _held_back[:] = [held for held in _held_back if not any(held[0] is caller for caller in calling_objects())]
    randomness.keep_last_draw(_is_waiting())
    if all(np.array_equal(value.numpy(), waiting.values[0].numpy()) for value in waiting.values[1:]):
        return
    if tf.executing_eagerly():
        assign(variable, waiting.values)
    else:
        warn(f"{name} differs between replicas and is made inside tf.function. Build it under strategy.scope().")


@contextmanager
def watching() -> Iterator[None]:
    # Not `variable_creator_scope`: that must nest with the program's own scopes, and stays in one thread.
    _counts["watchers"] += 1
    try:
        with around(type(tf.Variable), "__call__", _create), _patches:
            yield
        for target, waiting in _restored.values():
            _create_the_rest(target, waiting)
        for holder, name, value in _held_back:
            vars(holder)[name] = value
    finally:
        _counts["watchers"] -= 1
        _restored.clear()
        _held_back.clear()


def _create_the_rest(target: Any, waiting: dict[str, Waiting]) -> None:
    """A run that had nothing left to train has built nothing, but the code after it may use the model."""
    holders, missing = Structure(target).holders, []
    for path, saved in waiting.items():
        parent, _, name = path.rpartition(".")
        if isinstance(holders.get(parent), tf.Module) and name.isidentifier() and not name.startswith("__"):
            setattr(holders[parent], name, tf.Variable(saved.values[0], trainable=saved.is_trainable))
        elif not any(is_optimizer(holder) and path.startswith(prefix) for prefix, holder in holders.items()):
            missing.append(path)
    if missing and not is_optimizer(target):
        warn(f"{type(target).__name__}.{missing[0]} was never created, so is not restored. Create it before the loops.")


def hold_back(holder: Any, name: str, value: Any) -> None:
    """An attribute that building sets, such as `is_built`. It is set here only if building never happens."""
    if not keras_is(holder, "Layer"):
        _held_back.append((holder, name, value))


def build(target: Any, configs: dict[str, Any]) -> None:
    """Have Keras build what it can now, from the input shapes of the first run."""
    with ExitStack() as stack, randomness.preserved():
        if not _counts["watchers"]:  # `Checkpoint.restore`, outside a run
            stack.enter_context(watching())
        stack.callback(random.setstate, random.getstate())
        for path, layer in Structure(target).holders.items():
            if path in configs and keras_is(layer, "Model") and not layer.built and waiting_in(target):
                layer.build_from_config(configs[path])
