"""Whether some of the user's code may train, by the names that it leads to. It may be wrong either way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from resumable._cpython.bytecode import all_names
from resumable._cpython.user_code import is_user_module

#: Code, and its globals.
Function = tuple[CodeType, dict[str, Any]]
#: What computes gradients, or applies them. `step` and `update` have too many other uses.
TRAINING = frozenset(
    """backward zero_grad GradientTape apply_gradients apply_updates minimize train_on_batch partial_fit
    value_and_grad filter_value_and_grad filter_grad stateless_apply""".split()
)


def names_reached(
    names: Iterable[str], variables: Mapping[str, Any], methods: Mapping[str, list[Function]]
) -> set[str]:
    """These names, and those in the user's functions that they may stand for: as `variables`, or as `methods`."""
    found: set[str] = set()
    followed: set[CodeType] = set()
    waiting = [(set(names), variables)]
    for fresh, namespace in waiting:
        found |= fresh
        functions = [function for name in fresh for function in methods.get(name, ())]
        for function in (inner for name in fresh for inner in _functions_in(namespace.get(name))):
            functions.append((function.__code__, function.__globals__ | enclosed(function)))
        for code, inner_namespace in functions:
            if code not in followed:
                followed.add(code)
                waiting.append(({*all_names(code), *code.co_freevars}, inner_namespace))
    return found


def _functions_in(value: Any, depth: int = 0) -> list[FunctionType]:
    """Also inside `jax.jit(step)`, `tf.function(step)` and `partial(step, model)`."""
    cls: Any = type(value)
    if depth > 8 or not callable(value) or issubclass(cls, type):
        return []
    if cls is FunctionType and is_user_module(value.__globals__.get("__name__")):
        return [value]
    if cls is partial or cls is MethodType:
        return _functions_in(value.func if cls is partial else value.__func__, depth + 1)
    with suppress(AttributeError):
        return _functions_in(cls.__getattribute__(value, "__wrapped__"), depth + 1)
    return []


def enclosed(function: FunctionType) -> dict[str, Any]:
    """As a decorator's wrapper holds the function that it wraps."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found
