"""Builds at a resume the optimizers that the loops had built, since a script may save one before its next step.

Building needs the variables that the optimizer trains, and those belong to other objects. So each gets a number as
the optimizer is first built. The optimizer saves the numbers, and each other object saves where it has them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from resumable import Checkpoint
from resumable.adapter import calling_objects, is_looping
from resumable_adapters.keras.structure import Structure, backend, keras_is
from resumable_adapters.patch import around


class _Trained(NamedTuple):
    numbers: list[int]  # of an optimizer's variables, in order
    without_decay: list[int]  # places in that order. They can be named only before the build


#: Both by the variable's `id`, since TensorFlow's cannot be hashed.
_numbers: dict[int, int] = {}
_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()
_trained: WeakKeyDictionary[Any, _Trained] = WeakKeyDictionary()


def _number_of(variable: Any) -> int | None:
    return _numbers[id(variable)] if id(variable) in _variables else None


def _give_number(variable: Any, number: int) -> None:
    _numbers[id(variable)], _variables[id(variable)] = number, variable


def _build(build: Callable[..., None], optimizer: Any, variables: Any) -> None:
    saved = _trained.get(optimizer, _Trained([], []))
    if saved.without_decay and not optimizer.built:
        optimizer.exclude_from_weight_decay([it for place, it in enumerate(variables) if place in saved.without_decay])
    build(optimizer, variables)
    if not is_looping() and not saved.numbers:
        return
    highest = max(chain(_numbers.values(), *(it.numbers for it in _trained.values())), default=0)
    for variable, number in zip(variables, chain(saved.numbers, count(highest + 1))):
        if _number_of(variable) is None:
            _give_number(variable, number)
    _trained[optimizer] = _Trained(
        [_numbers[id(variable)] for variable in variables],
        [place for place, variable in enumerate(variables) if not optimizer._use_weight_decay(variable)],
    )


@contextmanager
def watching() -> Iterator[None]:
    try:
        with around(sys.modules["keras"].Optimizer, "build", _build) if backend() else nullcontext():
            yield
    finally:
        for table in (_numbers, _variables, _trained):
            table.clear()


def parts(holder: Any) -> dict[str, Any]:
    """What leads to the optimizers inside a `MultiOptimizer`. They are objects of their own, since its build adds some.

    The names are private, so nothing is written to them.
    """
    if not keras_is(holder, "MultiOptimizer"):
        return {}
    inner = {f"_inner_optimizers[{place}]": it for place, it in enumerate(holder.optimizers)}
    return {"_optimizer_map": holder._optimizer_map} | inner


def _forms(structure: Structure, path: str) -> tuple[Any, Any]:
    """An optimizer may have been given Keras's variable, or the back end's inside it."""
    return structure.wrappers[path], structure.variables[path]


def state(structure: Structure) -> dict[str, Any]:
    """What an object must save for this, or nothing."""
    optimizers = ((path, it) for path, it in structure.holders.items() if keras_is(it, "Optimizer"))
    numbers = {path: [_number_of(it) for it in _forms(structure, path)] for path in structure.variables if _numbers}
    found = {
        "trains": {path: list(_trained[it]) for path, it in optimizers if it in _trained},
        "numbers": {path: pair for path, pair in numbers.items() if any(pair)},
    }
    return {key: value for key, value in found.items() if value}


def load(structure: Structure, saved: dict[str, Any]) -> None:
    if any(isinstance(caller, Checkpoint) for caller in calling_objects()):
        return  # the script is loading a save itself, perhaps into another model
    for path, trained in saved.get("trains", {}).items():
        if keras_is(structure.holders.get(path), "Optimizer"):
            _trained[structure.holders[path]] = _Trained(*trained)
    for path, pair in saved.get("numbers", {}).items():
        for variable, number in zip(_forms(structure, path), pair) if path in structure.variables else ():
            if number is not None:
                _give_number(variable, number)


def buildable(structure: Structure) -> Iterator[tuple[Any, list[Any]]]:
    """The optimizers that can be built now, outer ones first, with their variables. The rest wait for a step."""
    for optimizer in structure.holders.values():
        if keras_is(optimizer, "Optimizer") and optimizer in _trained and not optimizer.built:
            by_number = {_numbers[key]: variable for key, variable in _variables.items()}
            if all(number in by_number for number in _trained[optimizer].numbers):  # else a model is unbuilt too
                yield optimizer, [by_number[number] for number in _trained[optimizer].numbers]
