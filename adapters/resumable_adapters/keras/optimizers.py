"""Builds at a resume the optimizers that the loops had built, since a script may save one before its next step.

Building needs the variables that the optimizer trains, and those belong to other objects. So each gets a number as
the optimizer is first built. The optimizer saves the numbers, and each other object saves where it has them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from resumable.adapter import is_looping
from resumable_adapters.keras.structure import Structure, backend, keras_is
from resumable_adapters.patch import around

#: Both by the variable's `id`, since TensorFlow's cannot be hashed.
_numbers: dict[int, int] = {}
_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()
#: For each optimizer, the numbers of the variables that it trains, in order.
_trained: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def _number_of(variable: Any) -> int | None:
    return _numbers[id(variable)] if id(variable) in _variables else None


def _give_number(variable: Any, number: int) -> None:
    _numbers[id(variable)], _variables[id(variable)] = number, variable


def _note_variables(build: Callable[..., None], optimizer: Any, *args: Any, **options: Any) -> None:
    build(optimizer, *args, **options)
    if not is_looping() and optimizer not in _trained:
        return
    unused = count(max(chain(_numbers.values(), *_trained.values()), default=0) + 1)
    numbers = chain(_trained.get(optimizer, ()), unused)  # a resumed run keeps the numbers that were saved
    for variable, number in zip(optimizer._trainable_variables, numbers):
        if _number_of(variable) is None:
            _give_number(variable, number)
    _trained[optimizer] = [_numbers[id(variable)] for variable in optimizer._trainable_variables]


@contextmanager
def watching() -> Iterator[None]:
    try:
        with around(sys.modules["keras"].Optimizer, "build", _note_variables) if backend() else nullcontext():
            yield
    finally:
        for table in (_numbers, _variables, _trained):
            table.clear()


def _forms(structure: Structure, path: str) -> tuple[Any, Any]:
    """An optimizer may have been given Keras's variable, or the back end's inside it."""
    return structure.wrappers[path], structure.variables[path]


def state(structure: Structure) -> dict[str, Any]:
    """What an object must save for this, or nothing."""
    optimizers = ((path, it) for path, it in structure.holders.items() if keras_is(it, "Optimizer"))
    numbers = {path: [_number_of(it) for it in _forms(structure, path)] for path in structure.variables if _numbers}
    found = {
        "trains": {path: _trained[it] for path, it in optimizers if it in _trained},
        "numbers": {path: pair for path, pair in numbers.items() if any(pair)},
    }
    return {key: value for key, value in found.items() if value}


def load(structure: Structure, saved: dict[str, Any]) -> None:
    for path, numbers in saved.get("trains", {}).items():
        if keras_is(structure.holders.get(path), "Optimizer"):
            _trained[structure.holders[path]] = numbers
    for path, pair in saved.get("numbers", {}).items():
        for variable, number in zip(_forms(structure, path), pair) if path in structure.variables else ():
            if number is not None:
                _give_number(variable, number)


def buildable(structure: Structure) -> Iterator[tuple[Any, list[Any]]]:
    """The optimizers that can be built now, outer ones first, with their variables. The rest wait for a step."""
    for optimizer in structure.holders.values():
        if keras_is(optimizer, "Optimizer") and optimizer in _trained and not optimizer.built:
            by_number: dict[int, list[Any]] = {number: [] for number in _trained[optimizer]}
            for key, variable in _variables.items():
                by_number.get(_numbers[key], []).append(variable)
            # A model may be unbuilt too. Or two may have the same numbers, since one was loaded from the other's save.
            if all(len(found) == 1 for found in by_number.values()):
                yield optimizer, [by_number[number][0] for number in _trained[optimizer]]
