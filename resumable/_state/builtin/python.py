"""The adapter for NumPy, random generators, files, and any object with a `state_dict`."""

import random
from collections.abc import Hashable
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from resumable._arrays import Array, LiveArray, Rows
from resumable._cpython.bytecode import all_names
from resumable._cpython.looking import defines, is_a
from resumable._cpython.user_code import is_user_module
from resumable._plugins import ask
from resumable._protocols import Adapter, Handler, Role, Source
from resumable._state.base import slots
from resumable._state.base.windows import windowed
from resumable._state.builtin import compressed, databases, files, randomness
from resumable._state.builtin.ndarrays import ArrayRows, NumpyArray, ScalarRows, as_descr, as_numpy, assign, dtype_of
from resumable._state.builtin.stateful_sources import UnprovenSource

_PACKAGES = ("numpy.random", "numpy.ma", "numpy.polynomial", "numpy.linalg", "numpy.fft")
#: Functions of the `numpy` module that reach the disk or run other code.
_NOT_MATHEMATICS = ("load", "save", "from", "genfrom", "memmap", "apply", "vectorize", "piecewise", "test", "info")


@lru_cache(maxsize=1024)
def _names_in(cls: type, first: str) -> frozenset[str]:
    """What a method mentions, itself or through the methods and properties that it uses."""
    names, waiting = {first}, [first]
    for name in waiting:
        for member in (vars(base).get(name) for base in cls.__mro__):
            for method in (member.fget, member.fset) if isinstance(member, property) else [member]:
                while type(method) is FunctionType:
                    waiting += all_names(method.__code__) - names
                    names.update(waiting)
                    method = vars(method).get("__wrapped__")
    return frozenset(names)


class StatefulHandler(Handler):
    """Handles an object with a `state_dict`. It comes back by its attributes, or is loaded if those fall short."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.is_complete = slots.plain_base(type(target)) is object

    def attributes(self) -> dict[str, Any]:
        return slots.attributes(self.target)

    def set_attribute(self, name: str, value: Any) -> None:
        slots.set_attribute(self.target, name, value)

    def drop_attribute(self, name: str) -> None:
        slots.drop(self.target, ("attr", name))

    def covers(self, name: str) -> bool:
        cls: Any = type(self.target)
        loads, saves = _names_in(cls, "load_state_dict"), _names_in(cls, "state_dict")
        loads_whatever_is_saved = not loads.isdisjoint(("__dict__", "setattr", "vars"))
        return name in loads or (loads_whatever_is_saved and not saves.isdisjoint((name, "__dict__", "vars")))

    def may_load(self, name: str) -> bool:
        cls: Any = type(self.target)
        return not _names_in(cls, "load_state_dict").isdisjoint((name, "__dict__", "vars", "getattr", "setattr"))

    def layout(self) -> Hashable | None:
        return None if self.is_complete else "opaque"


class PythonAdapter(Adapter):
    name = "numpy"
    helper_programs = (".resource_tracker import main",)

    def handler(self, value: Any) -> Handler | None:
        cls = type(value)  # ask the class, since a dictionary with attribute access claims to have any name
        if defines(cls, "_resumable_handler"):
            return value._resumable_handler()  # type: ignore[no-any-return]
        if defines(cls, "state_dict") and defines(cls, "load_state_dict"):
            return StatefulHandler(value)
        return (
            randomness.handler(value) or files.handler(value) or compressed.handler(value) or databases.handler(value)
        )

    def source(self, iterable: Any) -> Source | None:
        handler = ask(Adapter.handler, iterable)
        return UnprovenSource(iterable, iterable) if handler and handler.role is Role.PLAIN else None

    def bar_position(self, value: Any) -> tuple[float, float] | None:
        return value._resumable_position() if defines(type(value), "_resumable_position") else None

    def move_bar(self, value: Any, count: float, elapsed: float) -> bool | None:
        return value._resumable_move(count, elapsed) if defines(type(value), "_resumable_move") else None

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] != "numpy":
            return None
        return module.startswith(_PACKAGES) or (
            module == "numpy" and "." not in name and not name.startswith(_NOT_MATHEMATICS)
        )

    def array(self, value: Any) -> LiveArray | None:
        if issubclass(type(value), np.generic) and not value.dtype.hasobject:
            return NumpyArray(np.asarray(value), scalar=True)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return windowed(NumpyArray(value))
        return None

    def rows(self, sample: LiveArray) -> Rows | None:
        return ScalarRows() if "scalar" in sample.meta else ArrayRows()

    def make_array(self, saved: Array, borrow: bool) -> Any:
        array = as_numpy(saved)
        if saved.meta.get("scalar"):
            return array.copy()[()]
        if borrow:
            return array
        made = np.zeros(array.shape, array.dtype, order="F" if saved.meta.get("order") else "C")
        assign(made, array)
        return made

    def make_view(self, memory: Any, offset: int, strides: list[int], like: Array) -> Any:
        return np.ndarray(like.shape, dtype_of(like), np.asarray(memory), offset, strides)  # which checks the bounds

    def reduce(self, value: Any) -> Any | None:
        cls = type(value)
        if issubclass(cls, np.dtype):
            return ["dtype", value.str if value.names is None else dtype_to_descr(value)]
        if cls is np.ndarray and value.dtype == object:
            return ["objects", list(value.shape), value.reshape(-1).tolist()]
        if cls is np.ndarray and value.dtype.kind == "T":
            return ["texts", list(value.shape), value.reshape(-1).tolist()]
        if cls is np.ma.MaskedArray:
            return ["masked", np.asarray(value), np.ma.getmaskarray(value), value.fill_value]
        if cls in (np.matrix, np.recarray):
            return [cls.__name__, np.asarray(value)]
        if issubclass(cls, np.ndarray) and (value.dtype.hasobject or is_user_module(cls.__module__)):
            return None if cls is np.ndarray else ["subclass", cls, np.asarray(value), slots.attributes(value)]
        return randomness.reduce(value)

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["dtype", description]:
                return descr_to_dtype(as_descr(description))
            case ["objects" | "texts" as kind, list(shape), list(items)]:
                flat = np.fromiter(items, object, len(items))
                return (flat if kind == "objects" else flat.astype("T")).reshape(shape)
            case ["masked", np.ndarray() as values, np.ndarray() as mask, filler]:
                return np.ma.MaskedArray(values, mask, fill_value=filler)
            case ["matrix" | "recarray" as kind, np.ndarray() as values]:
                return values.view(getattr(np, kind))
            case ["subclass", type() as cls, np.ndarray() as values, dict(attributes)] if issubclass(cls, np.ndarray):
                return _with_attributes(values.view(cls), attributes)
        return randomness.rebuild(data)

    def refill(self, value: Any, data: Any) -> bool:
        made = self.rebuild(data) if is_a(value, np.ndarray) else None
        if made is None or (made.shape, made.dtype) != (value.shape, value.dtype) or not value.flags.writeable:
            return False
        if data[0] == "subclass":
            np.asarray(_with_attributes(value, data[3]))[...] = data[2]
        else:
            value[...] = made
        return True

    def random_state(self) -> Any:
        state = {"random": randomness.read(random), "numpy": randomness.read(np.random)}
        return state | ({"entropy": randomness.read(randomness.entropy[0])} if randomness.entropy else {})

    def set_random_state(self, state: Any) -> None:
        randomness.write(random, state["random"])
        randomness.write(np.random, state["numpy"])
        for dice in randomness.entropy if "entropy" in state else ():
            randomness.write(dice, state["entropy"])


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    for name, item in attributes.items():
        slots.set_attribute(value, name, item)
    return value
