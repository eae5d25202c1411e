"""Which attributes of a layer, an optimizer or a metric are the program's state, and which are Keras's bookkeeping."""

import inspect
import sys
from collections.abc import Hashable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, cast

from resumable.adapter import is_user_module, refuse_inexact
from resumable_adapters.keras import outlines
from resumable_adapters.keras.structure import attributes_of, keras_is

#: Where a checkpoint may name classes and functions.
NAMEABLE = tuple(
    f"keras.src.{it}."
    for it in """activations callbacks.history constraints dtype_policies initializers losses ops regularizers
    optimizers.schedules""".split()
)
#: Public names that Keras sets as it builds, compiles and runs, or that are saved in another way.
_BOOKKEEPING = frozenset(
    """built build call_signature_parameters name input_spec supports_jit compiled train_function test_function
    predict_function compiled_metrics reset_state result stop_evaluating stop_predicting ddp_model""".split()
)
#: Private names behind a public setter, and the tracker, to which every list and dictionary of a layer refers.
_SETTINGS = frozenset({"_learning_rate", "_run_eagerly", "_jit_compile", "_dtype_policy", "_tracker"})
#: Private names that the frameworks and this library put on an object from outside its classes.
_PUT_ON = ("_resumable_", "_self_", "_keras_", "_tf_", "_object__", "_pytree__", "_inner_optimizers[", "__")
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "torch", "flax", "builtins")


def _codes(cls: type) -> Iterator[CodeType]:
    members = list(vars(cls).values())
    members += [it for member in members if isinstance(member, property) for it in (member.fget, member.fset)]
    functions = (inspect.unwrap(it) for it in members if inspect.isfunction(it))
    waiting = [it.__code__ for it in functions if inspect.isfunction(it)]
    for code in waiting:
        yield code
        waiting += [it for it in code.co_consts if isinstance(it, CodeType)]


@lru_cache(maxsize=1024)
def _mentioned(cls: type) -> frozenset[str]:
    """The names that a class's own methods use, as attributes or as texts for `setattr`."""
    names = (name for code in _codes(cls) for name in (*code.co_names, *code.co_consts))
    return frozenset(name for name in names if type(name) is str)


def _is_frameworks(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _FRAMEWORKS and not is_user_module(cls.__module__)


@lru_cache(maxsize=1024)
def _frameworks_names(cls: type) -> frozenset[str]:
    return frozenset().union(*(_mentioned(base) for base in cls.__mro__ if _is_frameworks(base)))


def is_state(holder: Any, name: str) -> bool:
    """A private name is the program's unless the framework's classes use it. So no list of those has to be kept."""
    cls = type(holder)
    if name in _SETTINGS:
        return True
    if name in _BOOKKEEPING or name.startswith(_PUT_ON):
        return False
    if keras_is(holder, "CompileLoss", "CompileMetrics", "MetricsList"):  # the first step makes what they hold
        return False
    if name.startswith("_"):
        return name not in _frameworks_names(cast(Hashable, cls))
    return True


def _is_tracked(value: Any) -> bool:
    return keras_is(value, "TrackedList", "TrackedDict", "TrackedOrderedDict", "TrackedSet")


def _is_derived(holder: Any, value: Any) -> bool:
    """Whether one of Keras's own objects holds a helper that it has worked out for itself, and will again."""
    if not _is_frameworks(type(holder)):
        return False
    if keras_is(value, "Tracker", "Optimizer", "DTypePolicy") or _is_tracked(value):
        return False
    if inspect.ismodule(value):
        return True
    module = value.__module__ if inspect.isfunction(value) else type(value).__module__
    return str(module).startswith("keras.") and not f"{module}.".startswith(NAMEABLE)


def _is_a_wrapped_method(value: Any) -> bool:
    """Keras 3.13 gives each new layer a wrapper of `quantize`. By its code, since a program may use that name too."""
    if not inspect.isfunction(value) or value.__globals__.get("__name__") != "keras.src.layers.layer":
        return False
    return value.__code__.co_qualname.startswith("Layer.__new__.")


def read(holder: Any, is_holder: outlines.IsHolder) -> dict[str, Any]:
    found = {}
    for name, value in attributes_of(holder).items():
        if not is_state(holder, name) or _is_derived(holder, value) or _is_a_wrapped_method(value):
            continue
        if name == "_dtype_policy":
            found[name] = getattr(value, "name", None)
        elif not outlines.holds_any(value, is_holder):
            may_be_a_proxy = name == "loss" and isinstance(value, dict)  # TensorFlow puts one in C around it
            found[name] = getattr(value, "__wrapped__", value) if may_be_a_proxy else value
        elif not _is_frameworks(type(holder)) or name == "optimizer":  # Keras makes the others again as it builds
            found[name] = outlines.read(value, is_holder)
    return found


def write(holder: Any, name: str, value: Any, is_holder: outlines.IsHolder) -> None:
    """Raises `Misfit` for a change that setting the attribute would not bring about."""
    live = attributes_of(holder).get(name)
    if name == "_dtype_policy":
        if value != getattr(live, "name", None):
            vars(holder)[name] = sys.modules["keras"].dtype_policies.get(value)
        return
    if name == "loss" and keras_is(holder, "Model"):  # only `compile` puts one to use
        if _kind_of_loss(value) != _kind_of_loss(live):
            raise outlines.Misfit
        return
    filled = outlines.fill(live, value, is_holder)
    if filled is not live or name not in attributes_of(holder):
        vars(holder)[name] = filled


def catch_up(layer: Any, name: str, value: Any, is_holder: outlines.IsHolder) -> None:
    """Sets an attribute of a layer that the program has only now made or built."""
    is_scalar = value is None or type(value) in (bool, int, float, str)
    if not is_state(layer, name) or (_is_frameworks(type(layer)) and not is_scalar):
        return  # Keras has just made the others again
    if _is_tracked(value):
        vars(value).setdefault("tracker", layer._tracker)
    try:
        write(layer, name, value, is_holder)
    except outlines.Misfit:
        refuse_replaced(f"{type(layer).__name__}.{name}")


def refuse_replaced(path: str) -> None:
    refuse_inexact(
        f"the loops had replaced {path}, and a resume cannot make that again",
        "Make every layer, and compile every model, before the loops, and choose among them by a variable.",
        page="made-in-loops",
    )


def _kind_of_loss(loss: Any) -> Any:
    if isinstance(loss, dict):
        return {key: _kind_of_loss(it) for key, it in loss.items()}
    if isinstance(loss, list | tuple):
        return list(map(_kind_of_loss, loss))
    if keras_is(loss, "Loss"):
        return type(loss).__name__, {name: it for name, it in vars(loss).items() if type(it) in (bool, int, float)}
    return loss if isinstance(loss, str) else getattr(loss, "__qualname__", type(loss).__name__)
