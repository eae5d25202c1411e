"""Whether the Python code in a `tf.data` pipeline plainly draws no random number and keeps no state.

It runs ahead of the loop, in a thread of TensorFlow's, so nothing that it changes could be saved at the right moment.
Whatever is in doubt counts as impure.
"""

import dis
import functools
import gc
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from tensorflow.python.ops import script_ops

from resumable.adapter import is_user_module, live_array

#: Nothing in these keeps state or draws, unless it is reached by a name in `_IMPURE_NAMES`.
_PURE_PACKAGES = frozenset("builtins math os posixpath json re pathlib io numpy scipy PIL cv2 h5py tensorflow".split())
_IMPURE_NAMES = frozenset(
    """random urandom rvs stats next send setattr append appendleft extend insert pop popleft popitem remove discard
    clear update setdefault sort reverse seek readline write assign assign_add environ""".split()
)
_STORES = frozenset({"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "IMPORT_NAME"})
_DATA = (type(None), bool, int, float, str, bytes, range, PurePath, np.dtype)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_MOST_OBJECTS = 10_000


def is_pure(token: bytes) -> bool:
    """`token` is the attribute by which an op names its Python function."""
    waiting, seen = [script_ops._py_funcs._funcs.get(token.decode(), object())], set[int]()
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        inside = _inside(value)
        if inside is None or len(seen) > _MOST_OBJECTS:
            return False
        waiting += inside
    return True


def _inside(value: Any) -> list[Any] | None:
    """What else must be pure for this to be. None if it is not."""
    cls = type(value)
    if issubclass(cls, _DATA) or live_array(value) is not None:
        return []
    if cls in _CONTAINERS:  # one item of each type stands for the others, unless it is code
        items = list(value.values() if cls is dict else value)
        return [*{type(it): it for it in items}.values(), *filter(callable, items)]
    if cls in (CellType, MethodType, functools.partial):
        return [it for it in gc.get_referents(value) if it is not cls]
    if cls is FunctionType:
        return _inside_function(value)
    if issubclass(cls, Iterator):
        return None
    return _inside_object(value)


def _inside_function(function: FunctionType) -> list[Any] | None:
    module = str(function.__globals__.get("__name__"))
    held = [*(function.__closure__ or ()), function.__defaults__]
    if not is_user_module(module):  # TensorFlow's wrappers lead to the user's function by their cells
        return held if _is_pure_module(module) else None
    steps = list(_instructions(function.__code__))
    if any(_is_impure(step, function.__code__) for step in steps):
        return None
    named = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return [*held, *(function.__globals__[name] for name in named & function.__globals__.keys())]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_impure(step: dis.Instruction, code: CodeType) -> bool:
    is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    is_named = step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and step.argval in _IMPURE_NAMES
    return is_nonlocal or is_named or step.opname in _STORES


def _inside_users_object(value: Any) -> list[Any]:
    """Its methods and its attributes. Its `__init__` has run already."""
    is_class = isinstance(value, type)
    classes = [cls for cls in (value if is_class else type(value)).__mro__ if cls is not object]
    members = (member for cls in classes for name, member in vars(cls).items() if name != "__init__")
    methods = [member for member in members if type(member) in (FunctionType, property, staticmethod, classmethod)]
    return methods if is_class else [*methods, *vars(value).values()]


def _inside_object(value: Any) -> list[Any] | None:
    if isinstance(value, ModuleType):
        return [] if _is_pure_module(value.__name__) or value.__name__ == "autograph" else None
    owner = getattr(value, "__self__", None)  # as of `np.random.rand`
    module = str(getattr(value, "__module__", None) or type(value).__module__)
    if is_user_module(module):
        return _inside_users_object(value)
    if not _is_pure_module(module):
        return None
    if type(value) in (property, staticmethod, classmethod):
        return gc.get_referents(value)
    # These two hold the function of `py_function`, and that of `from_generator`.
    held = [getattr(value, name, None) for name in ("_func", "_generator")] if module.startswith("tensorflow") else []
    return [*held, None if isinstance(owner, ModuleType) else owner]


def _is_pure_module(name: str) -> bool:
    return name.partition(".")[0] in _PURE_PACKAGES and "random" not in name and "stats" not in name
