"""Tells the user's code from libraries', and finds classes without importing anything."""

import argparse
import enum
import os
import sys
import types
from collections import UserDict
from collections.abc import Iterable, Iterator
from functools import cache

from resumable._plugins import registered

_OURS = ("resumable", "resumable_adapters")
#: Installed packages that hold a run or a loop, and so count as the user's.
user_packages: set[str] = set()


@cache
def _is_installed(file: str) -> bool:
    # By the folder's name: on a cluster, packages often come from several environments through PYTHONPATH.
    is_packaged = "site-packages" in file or "dist-packages" in file
    is_made_up = not os.path.isabs(file) and not os.path.exists(file)  # as by a library's virtual module
    return is_packaged or is_made_up or file.startswith(os.path.dirname(os.__file__) + os.sep)


def is_user_module(name: str | None) -> bool:
    package = str(name).partition(".")[0]
    if package == "__main__" or package in user_packages:
        return True
    if package in _OURS or package in registered("adapters"):  # a framework may be run from its source tree
        return False
    module = sys.modules.get(str(name))
    if module is None:  # run by `exec` or `runpy`
        return package not in sys.modules
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not _is_installed(file)


def adopt(module: str) -> None:
    """Count the package of `module` as the user's, even though it is installed."""
    package = module.partition(".")[0]
    if package not in (*_OURS, *registered("adapters"), *sys.stdlib_module_names) and not is_user_module(module):
        user_packages.add(package)


def is_rebuildable(cls: type) -> bool:
    """Whether a checkpoint may name `cls` to have an instance made, without any of its code running."""
    if hasattr(cls, "__del__"):
        return False
    is_record = issubclass(cls, enum.Enum | UserDict | dict | list) or (
        issubclass(cls, tuple) and hasattr(cls, "_fields")
    )
    return is_record or cls in (types.SimpleNamespace, argparse.Namespace) or is_user_module(cls.__module__)


def find_class(module: str, qualname: str, seen: Iterable[type] = ()) -> type | None:
    """A class that is already loaded: one of `seen` if possible, else the one defined last."""

    def matches(cls: type) -> bool:
        return (getattr(cls, "__module__", None), cls.__qualname__) == (module, qualname)

    for cls in seen:
        if matches(cls) and not hasattr(cls, "__del__"):
            return cls
    found = [cls for cls in _subclasses(object, set()) if matches(cls) and is_rebuildable(cls)]
    return found[-1] if found else None


def _subclasses(base: type, visited: set[int]) -> Iterator[type]:
    cls: type
    for cls in type.__subclasses__(base):
        if id(cls) not in visited:
            visited.add(id(cls))
            yield cls
            yield from _subclasses(cls, visited)
