"""The classes and functions that a checkpoint may name. They are looked up among what is loaded, never imported."""

from __future__ import annotations

import enum
import sys
import types
from collections import UserDict
from collections.abc import Container, Iterable, Iterator
from typing import Any

from resumable._cpython.looking import defines, is_a
from resumable._cpython.user_code import has_adapter, is_user_module
from resumable._errors import ResumeError, Unstorable
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base.slots import namespace_of, plain_base

#: What a checkpoint may name in the standard library: a whole module (None), or the listed names in it.
_STANDARD: dict[str, Container[str] | None] = dict.fromkeys(
    "math cmath statistics random _random collections heapq _heapq queue uuid fractions".split()
) | {
    "builtins": "abs all any bool bytes complex dict divmod float frozenset int len list max min object pow range "
    "reversed round set sorted str sum tuple".split(),
    "_operator": "add sub mul truediv floordiv mod pow neg lt le gt ge eq ne and_ or_ not_".split(),
    "argparse": ["Namespace"],
    "csv": ["DictWriter"],
    "concurrent.futures._base": ["Future"],
    "contextlib": ["nullcontext"],
    "inspect": ["Signature", "Parameter", "_empty"],
    "threading": ["Event"],
    "time": ["time", "monotonic", "perf_counter"],
    "types": ["SimpleNamespace"],
}


def lookup(module: str, qualname: str) -> Any:
    """What a loaded module holds under a dotted name, or None. It runs no `__getattr__`."""
    found: Any = sys.modules.get(module)
    for name in qualname.split(".") if qualname else ():
        if not issubclass(type(found), type | types.ModuleType):
            return None
        found = vars(found).get(name)
        found = found.__func__ if type(found) is staticmethod else found
    return found


def address(value: Any) -> tuple[str, str] | None:
    """The module and the name under which `lookup` finds a function, a class or a module."""
    if issubclass(type(value), types.ModuleType):
        own_name: Any = namespace_of(value).get("__name__")
        return (own_name, "") if sys.modules.get(own_name) is value else None
    module = _plain_attribute(value, "__module__") or type(value).__module__
    for name in (_plain_attribute(value, "__qualname__"), _plain_attribute(value, "__name__")):
        if isinstance(module, str) and isinstance(name, str) and lookup(module, name) is value:
            return module, name
    return None


def _plain_attribute(value: Any, name: str) -> Any:
    """An attribute, or None. It runs no `__getattr__`, which may raise, load something or make the attribute up."""
    cls: Any = type(value)
    try:
        return cls.__getattribute__(value, name)
    except AttributeError:
        return None


def package_of(value: Any) -> str:
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return str(namespace_of(value).get("__name__")).partition(".")[0]
    is_code = issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType)
    return str(getattr(value if is_code else cls, "__module__", None)).partition(".")[0]


def _all_classes() -> dict[int, type]:
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        fresh = [cls for cls in children if id(cls) not in found]
        found.update(zip(map(id, fresh), fresh))
        waiting += fresh
    return found


def _is_record(cls: type) -> bool:
    return issubclass(cls, enum.Enum | UserDict | dict | list) or (issubclass(cls, tuple) and defines(cls, "_fields"))


class Catalog:
    """Allows the user's code, what adapters list, a little of the standard library, and the packages of `used`.

    `instances` are the classes of which the program already holds an instance. They are allowed too.
    """

    def __init__(self, used: Iterable[Any] = (), instances: Iterable[type] = ()) -> None:
        self._classes = {id(cls): cls for cls in instances}
        used = [*used, *self._classes.values()]
        self._packages = set(map(package_of, used)) - sys.stdlib_module_names
        self._found: dict[tuple[str, str], type] = {}
        self._modules: set[str] | None = None
        self._defined = {id(it): it for it in used if issubclass(type(it), type)}
        #: The identities of what a replay makes again, such as a class defined above an inner loop.
        self.replayed: Container[int] = ()

    def freeze(self) -> None:
        """From now on, refuse to name what is loaded later: a resume would look for it too early."""
        self._modules = set(sys.modules)

    def allows(self, module: str, name: str) -> bool:
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names:
            names = _STANDARD.get(module, ())
            return names is None or name in names
        if is_user_module(module) or (not name and has_adapter(package)):  # as a closure holds `import jax`
            return True
        answer = ask(Adapter.allows, module, name)
        return package in self._packages if answer is None else bool(answer)

    def _allows_class(self, cls: type) -> bool:
        return id(cls) in self._classes or _is_record(cls) or self.allows(str(cls.__module__), cls.__qualname__)

    def can_look_up(self, cls: type) -> bool:
        return address(cls) == (cls.__module__, cls.__qualname__) and self._allows_class(cls) and not self._is_late(cls)

    def can_make(self, cls: Any) -> bool:
        """Whether a bare instance can be had, and dropped, without any of the class's code running."""
        is_plain = isinstance(cls, type) and plain_base(cls) is not None and not defines(cls, "__del__")
        return is_plain and self._allows_class(cls)

    def require_module(self, module: str, name: str, what: str) -> None:
        if self._modules is not None and module not in self._modules and module in sys.modules:
            raise Unstorable(
                f"{what}, from {module}, which was first imported inside the loops",
                _import(module),
                page="made-in-loops",
            )
        if not self.allows(module, name):
            is_listed = (
                module.partition(".")[0] in sys.stdlib_module_names or ask(Adapter.allows, module, name) is not None
            )
            raise Unstorable(
                f"{what}, which a checkpoint may not name", "" if is_listed else _import(module), page="made-in-loops"
            )

    def _is_late(self, cls: type) -> bool:
        if self._modules is None or id(cls) in self._defined or id(cls) in self.replayed:
            return False
        # An imported module has defined all of its classes, but the script is still running and may define more.
        return cls.__module__ not in self._modules or cls.__module__ == "__main__" or address(cls) is None

    def class_address(self, cls: type, what: str) -> list[str]:
        """Raises `Unstorable` if a resume would not find the class."""
        if not is_a(cls.__module__, str):
            raise Unstorable(f"{what}, a class that does not say which module it is from")
        is_late = self._is_late(cls)
        if is_late or not self._allows_class(cls):
            self.require_module(str(cls.__module__), cls.__qualname__, what)
        if is_late:
            raise Unstorable(
                f"{what}, a class that was defined inside the loops",
                "Define the class before the loops",
                page="made-in-loops",
            )
        return [cls.__module__, cls.__qualname__]

    def find_class(self, module: str, qualname: str) -> type:
        if (module, qualname) not in self._found:
            found = next(filter(self._allows_class, self._candidates(module, qualname)), None)
            if found is None:
                is_unused = (
                    lookup(module, qualname) is not None and module.partition(".")[0] not in sys.stdlib_module_names
                )
                remedy = f". {_import(module)}, if you trust the checkpoint" if is_unused else ""
                raise ResumeError(
                    f"the checkpoint holds a {module}.{qualname}, but the program defines no such class{remedy}",
                    page="program-changed",
                )
            if id(found) not in self._classes and "<locals>" in qualname:
                return found  # a replay may define it again
            self._found[module, qualname] = found
        return self._found[module, qualname]

    def _candidates(self, module: str, qualname: str) -> Iterator[type]:
        """The class that is in use if there is one, else the one defined last."""

        def matching(classes: Iterable[Any]) -> Iterator[type]:
            found = (cls for cls in classes if issubclass(type(cls), type) and cls.__qualname__ == qualname)
            return (cls for cls in found if getattr(cls, "__module__", None) == module)

        yield from matching([*self._classes.values(), lookup(module, qualname)])
        yield from matching(reversed(_all_classes().values()))

    def find_global(self, module: str, name: str) -> Any:
        found = lookup(module, name) if self.allows(module, name) else None
        # It must be defined under this very name, since an allowed module also holds whatever it has imported.
        if found is None or address(found) != (module, name):
            raise ResumeError(
                f"the checkpoint names {module}.{name}, but the program uses no such function", page="program-changed"
            )
        return found


def _import(module: str) -> str:
    return f"Put `import {module}` at the top of the script"
