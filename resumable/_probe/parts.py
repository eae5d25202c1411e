"""Takes one object apart for the walk, without running its Python code: that might change it."""

import dis
import gc
import io
import logging
import random
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from pickle import PicklingError
from typing import Any, NamedTuple

import numpy as np

from resumable._cpython.user_code import is_user_module
from resumable._probe.liveness import dead_at

Parts = list[tuple[str, Any]]  # each with its step in a path, such as `.weight`

_OURS = ("resumable", "resumable_adapters")
#: Modules whose objects stand for something outside the process, or change while the walk looks at them.
_CONCURRENT = ("threading", "queue", "multiprocessing", "subprocess", "socket", "concurrent", "asyncio")


class GeneratorState(NamedTuple):
    """What an adapter says of one global generator."""

    state: Any


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_from_library(cls: type) -> bool:
    """Whether it or a base class is a library's."""
    return any(package_of(c) not in sys.stdlib_module_names and not is_user_module(c.__module__) for c in cls.__mro__)


def is_ours(cls: type) -> bool:
    return package_of(cls) in _OURS


def unwrapped(value: Any) -> Any:
    """While a save copies a dictionary's arrays, an adapter may put a mapping of its own in its place."""
    return dict(value) if is_ours(type(value)) and isinstance(value, Mapping) else value


def _is_a(value: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and package_of(cls) == package for cls in type(value).__mro__)


def generator_state(value: Any) -> GeneratorState | None:
    cls = type(value)
    if cls is GeneratorState:
        return GeneratorState(value.state)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return GeneratorState(random.Random.getstate(value))
    if issubclass(cls, np.random.Generator):
        return GeneratorState(value.bit_generator.state)
    if issubclass(cls, np.random.BitGenerator):
        return GeneratorState(value.state)
    if issubclass(cls, np.random.RandomState):
        return GeneratorState(value.get_state(legacy=False))
    return GeneratorState(value.get_state()) if _is_a(value, "torch", "Generator") else None


def parts_of(value: Any) -> Parts | None:
    """Returns the parts of `value`, or None for a handle: something that is not data, or cannot be looked into."""
    cls = type(value)
    if issubclass(cls, type):
        is_users = is_user_module(value.__module__)
        return [(f".{k}", v) for k, v in vars(value).items() if not k.startswith("__")] if is_users else None
    if cls is types.FunctionType:
        return _function_parts(value) if is_user_module(value.__module__) else None
    if cls is types.MethodType:
        return [(".__self__", value.__self__)]
    if cls is types.GeneratorType:
        return _generator_parts(value) if value.gi_frame else []
    if _is_handle(cls):
        return None
    if (public := _public_parts(value)) is not None:
        return public
    attributes = list(_attributes(value))
    if not is_user_module(cls.__module__) and any(_is_busy(item) for _, item in attributes):
        return None
    native = _native_state(value)
    return None if native is None and not attributes else attributes + (native or [])


def _is_handle(cls: type) -> bool:
    kinds = (types.ModuleType, types.BuiltinFunctionType, io.IOBase, logging.Logger, logging.Handler)
    return issubclass(cls, kinds) or package_of(cls) in _CONCURRENT


def _is_busy(value: Any) -> bool:
    """Whether a thread or a process works through it. A lock is a built-in type, and does not count."""
    return package_of(type(value)) in _CONCURRENT


def _function_parts(function: types.FunctionType) -> Parts:
    parts: Parts = [(".__defaults__", function.__defaults__), *((f".{k}", v) for k, v in vars(function).items())]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if cell != types.CellType():  # it is bound
            parts.append((f".{name}", cell.cell_contents))
    return parts


def _public_parts(value: Any) -> Parts | None:
    """Reads through public methods the objects whose attributes hide their content, or vary while it is the same."""
    if _is_a(value, "pandas", "DataFrame"):
        return [(".index", value.index), *((f"[{name!r}]", column.to_numpy()) for name, column in value.items())]
    if _is_a(value, "pandas", "Series"):
        return [(".index", value.index), (".values", value.to_numpy())]
    if _is_a(value, "pandas", "Index"):
        return [(".values", value.to_numpy())]
    if _is_a(value, "tensorflow", "BaseResourceVariable"):
        return [(".numpy()", value.numpy()), (".handle", object())]
    if _is_a(value, "tqdm", "tqdm") and not is_user_module(type(value).__module__):  # the rest follows the clock
        return [(".n", vars(value).get("n")), (".handle", object())]
    if _is_a(value, "progress", "Infinite") and not is_user_module(type(value).__module__):
        return [(".index", vars(value).get("index")), (".handle", object())]
    if issubclass(type(value), PurePath):
        return [(".parts", value.parts)]
    return None


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls.__dictoffset__ and isinstance(_descriptor(cls, "__dict__"), _BUILT_IN_ACCESS):
        yield from ((f".{name}", item) for name, item in list(object.__getattribute__(value, "__dict__").items()))
    for base in cls.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    yield f".{name}", slot.__get__(value)
                except AttributeError:  # the slot is empty
                    continue


_BUILT_IN_ACCESS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def _descriptor(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _native_state(value: Any) -> Parts | None:
    """What the pickle protocol says of a type that is written in C."""
    cls: Any = type(value)
    methods = [_descriptor(cls, name) for name in ("__reduce_ex__", "__reduce__", "__getstate__")]
    own = [method for method in methods if getattr(method, "__objclass__", None) is not object]
    if not own or any(type(method) is types.FunctionType for method in own):
        return [] if cls.__dictoffset__ else None
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # as `itertools` gives
            reduced = cls.__reduce_ex__(value, 4)
    except (TypeError, NotImplementedError, PicklingError):  # how a type says that it is no data
        return None
    return [] if isinstance(reduced, str) else [(".<state>", reduced[1:3])]


def _generator_parts(generator: Any) -> Parts:
    """One that a resume has rebuilt runs other code. So it is described by its function as the user wrote that."""
    frame = generator.gi_frame
    function = next(held for held in gc.get_referents(generator) if type(held) is types.FunctionType)
    code = vars(function).get("resumable origin", [function])[0].__code__
    if not generator.gi_suspended:
        return [(f".{name}", held) for name, held in frame.f_locals.items() if name.isidentifier()]
    here = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    stops = [step for step in dis.get_instructions(code) if step.opname == "YIELD_VALUE"]
    stop = next((step for step in stops if step.positions == here), stops[0])
    dead = dead_at(code, stop.offset)
    variables = dict(frame.f_locals)
    names = sorted(name for name in variables if name.isidentifier() and name not in dead)
    return [(".<place>", stop.offset), *((f".{name}", variables[name]) for name in names)]
