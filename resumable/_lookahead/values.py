"""What the interpreter knows of a value, and what an attribute or an item of it is.

The rule that keeps it safe: whatever is `UNKNOWN` was made from things that have been marked as read.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from resumable._looking import class_member, defines
from resumable._plugins import ask
from resumable._protocols import Use
from resumable._state.bulk import is_bulky
from resumable._state.reading import count_leaves
from resumable._state.thresholds import LARGE_ITEMS
from resumable._user_code import is_user_module

#: A container with more items is not looked into, but read.
_FEW = 16
_MISSING: Any = object()
#: Methods of lists, sets and deques whose outcome does not depend on what these hold.
ADDING = frozenset({"append", "appendleft", "extend", "add", "clear"})


class Token(enum.Enum):
    UNKNOWN = "anything"
    LOOP = "what `loop` returns, or a wrapper around that"
    NULL = "the empty slot beside a function that is about to be called"
    REPLAYING = "`run.replaying`, which is true whenever it matters what the code reads"


class Thing:
    """One of the program's objects. Compared by identity, since its `==` is the program's code."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Known(Thing):
    """Exactly this object, as opposed to some part of it."""


class Inside(Thing):
    """Some part of an object that has a handler, such as one of a model's parameters."""


class Step(Thing):
    """An attribute that leads to parts of an object with a handler, such as `parameters`. Calling it reads nothing."""


@dataclass(frozen=True)
class Bound:
    function: Known
    owner: Known


@dataclass(frozen=True)
class Parent:
    """What `super()` gives."""

    cls: Known
    owner: Known


@dataclass(frozen=True)
class Packed:
    """A function's `*args` or `**kwargs`, or a tuple that the code has built."""

    items: tuple[Value, ...]
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comprehension:
    """A comprehension's function, which Python 3.11 makes and then calls at once."""

    code: CodeType
    cells: Packed


Option = Token | Thing | Bound | Parent | Packed | Comprehension
#: What is known of a value: the set of all that it may be.
Value = frozenset[Option]

UNKNOWN: Value = frozenset({Token.UNKNOWN})
LOOP: Value = frozenset({Token.LOOP})
NULL: Value = frozenset({Token.NULL})
#: The name of a keyword argument that stands for any number of further arguments, all unknown.
MORE = "*"


def known(value: Any) -> Value:
    return frozenset({Known(value)})


def objects_in(value: Value) -> list[Any]:
    """The program's objects that count as read when `value` is read."""
    found = []
    for option in value:
        if isinstance(option, Thing):
            found.append(option.value)
        elif isinstance(option, Bound):
            found += [option.function.value, option.owner.value]
        elif isinstance(option, Parent):
            found.append(option.owner.value)
        elif isinstance(option, Packed):
            found += [it for item in option.items for it in objects_in(item)]
    return found


def is_users(function: Any) -> bool:
    return type(function) is FunctionType and is_user_module(function.__globals__.get("__name__"))


def innermost_wrapped(function: Any) -> Any:
    """Through a library's decorators, as far as the first function of the user's."""
    return inspect.unwrap(function, stop=lambda it: is_users(it) or type(it) is not FunctionType)


def attribute(option: Option, name: str, call: Callable[[Bound], Value]) -> Value | None:
    """What an attribute may be, or None if getting it reads the whole object. `call` works out a property."""
    if isinstance(option, Inside | Step):
        return _through_handler(option.value, name)
    if not isinstance(option, Known | Parent):
        return None
    owner = option.value if isinstance(option, Known) else option.owner.value
    classes = type(owner).__mro__
    if isinstance(option, Parent):
        later = classes[classes.index(option.cls.value) + 1 :]
        found = next((vars(it)[name] for it in later if name in vars(it)), _MISSING)
    elif issubclass(type(owner), ModuleType):
        return known(vars(owner)[name]) if name in vars(owner) else None
    elif any(type(vars(it).get("__getattribute__")) is FunctionType for it in classes):
        return None
    else:
        found = inspect.getattr_static(owner, name, _MISSING)
    is_from_class = any(vars(it).get(name, None) is found for it in classes)
    if is_from_class and type(found) is FunctionType and is_users(innermost_wrapped(found)):
        return frozenset({Bound(Known(found), Known(owner))})
    if type(found) is property and is_from_class and is_users(found.fget):
        return call(Bound(Known(found.fget), Known(owner)))
    return _through_handler(owner, name) or _plain_attribute(owner, name, found, is_from_class)


def _plain_attribute(owner: Any, name: str, found: Any, is_from_class: bool) -> Value | None:
    if not is_from_class and (handler := ask("handler", owner)) is not None:
        found = handler.attributes().get(name, _MISSING)  # any other attribute is a part of the object's state
    if found is _MISSING:
        return None
    if type(found) is staticmethod:
        return known(found.__func__)
    if type(found) is classmethod:
        return frozenset({Bound(Known(found.__func__), Known(owner if issubclass(type(owner), type) else type(owner)))})
    if type(found) is MemberDescriptorType and is_from_class:
        return known(getattr(owner, name, None))
    if name in ADDING and type(owner).__module__ in ("builtins", "collections"):
        return UNKNOWN
    if type(found) is MethodType:
        return frozenset({Bound(Known(found.__func__), Known(found.__self__))})
    return None if is_from_class and defines(type(found), "__get__") else known(found)


def _through_handler(owner: Any, name: str | None) -> Value | None:
    handler = ask("handler", owner)
    use = handler.use(name) if handler else Use.READS
    return None if use is Use.READS else frozenset({Step(owner)}) if use is Use.LEADS_ON else UNKNOWN


def item(option: Option, key: Value | None) -> Value | None:
    """`option[key]`; or without a key, any item of a pass over it. None if that means reading the whole."""
    (only, *others) = key or UNKNOWN
    name = only.value if isinstance(only, Known) and not others and type(only.value) in (str, int) else None
    if isinstance(option, Packed) and not option.names and option.items:
        return frozenset().union(*option.items)
    if not isinstance(option, Thing):
        return None
    owner = option.value
    if isinstance(option, Known) and type(owner) in (list, tuple, dict):
        if count_leaves(owner) > LARGE_ITEMS or is_bulky(owner):  # a scan leaves it unread, with all that is in it
            return None
        if type(owner) is dict and name is not None and name in owner:
            return known(owner[name])
        members = owner.values() if type(owner) is dict and key is not None else owner
        return frozenset(map(Known, members)) if 0 < len(owner) <= _FEW else None
    if isinstance(option, Known) and any(is_users(class_member(type(owner), it)) for it in ("__getitem__", "__iter__")):
        return None
    found = _through_handler(owner, name if isinstance(name, str) else None)
    return frozenset({Inside(owner)}) if found and found != UNKNOWN else found
