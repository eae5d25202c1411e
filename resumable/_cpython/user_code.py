"""Tells the user's code from libraries'."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from resumable._cpython.frames import module_of, outward
from resumable._system.entry_points import registered

_OURS = ("resumable", "resumable_adapters")
_IMPORTED_AS = ("resumable", "loop", "tqdm", "trange")
#: Installed packages that hold a run or a loop, and so count as the user's.
user_packages: set[str] = set()


class Followed(NamedTuple):
    """A library's function whose loops are wrapped. Its variables count as the user's, but nothing else of it does."""

    library: str
    unsaved: frozenset[str]
    before_a_look: Callable[[dict[str, Any]], None]
    sizes: Callable[[dict[str, Any]], dict[str, int]]
    share_anew: Callable[[dict[str, Any], int], dict[str, Any] | None]


#: By their wrapped code, while the library trains.
followed_code: dict[CodeType, Followed] = {}
#: The names of the methods, such as `fit`, with which the imported libraries train.
training_calls: list[str] = []


@cache
def _is_installed(file: str) -> bool:
    # By the folder's name: on a cluster, packages often come from several environments through PYTHONPATH.
    is_packaged = "site-packages" in file or "dist-packages" in file
    is_made_up = not os.path.isabs(file) and not os.path.exists(file)  # as by a library's virtual module
    return is_packaged or is_made_up or file.startswith(os.path.dirname(os.__file__) + os.sep)


@cache
def _wheel_packages(folder: str) -> frozenset[str]:
    from importlib.metadata import distributions

    records = (found.read_text("RECORD") or "" for found in distributions(path=[folder]))
    return frozenset(re.split(r"[/.,]", line)[0] for record in records for line in record.splitlines())


def _is_from_a_wheel(package: str) -> bool:
    """Whether a wheel installed the package. `pip install --target` may put one in a folder of any name."""
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = next(iter(names.get("__path__") or ()), None) or names.get("__file__")
    return isinstance(place, str) and package in _wheel_packages(os.path.dirname(place))


def is_namesake(name: str, group: str = "adapters") -> bool:
    """Whether a module only has the name of a library that we have a plug-in for, as a user's `datasets.py` does.

    Such a library is either installed, or is run from its source tree and has a version.
    """
    names = getattr(sys.modules.get(name.partition(".")[0]), "__dict__", None)
    if names is None or "__version__" in names or not registered(group)[name].module.startswith(_OURS):
        return False
    return not isinstance(file := names.get("__file__"), str) or not _is_installed(file)


def has_adapter(package: str) -> bool:
    return package in registered("adapters") and not is_namesake(package)


def is_user_module(name: str | None) -> bool:
    package = str(name).partition(".")[0]
    if package == "__main__" or package in user_packages:
        return True
    if package in _OURS or has_adapter(package):  # a framework may be run from its source tree
        return False
    module = sys.modules.get(str(name))
    if module is None:  # run by `exec` or `runpy`
        return package not in sys.modules
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not _is_installed(file) and not _is_from_a_wheel(package)


def library_call(innermost: FrameType | None) -> str:
    """The library's function that the user's code has called, on a thread with this frame. Empty if there is none."""
    called = ""
    for frame in outward(innermost):
        if is_user_module(module := module_of(frame)):
            return called
        if module.partition(".")[0] not in (*_OURS, *sys.stdlib_module_names) and "<" not in frame.f_code.co_qualname:
            called = f"{module}.{frame.f_code.co_qualname}"
    return ""


def is_users_file(module: str, file: str) -> bool:
    """For a module that has not been imported yet."""
    package = module.partition(".")[0]
    if package in user_packages:
        return True
    if package in _OURS or _is_installed(file):
        return False
    folder = os.path.dirname(file)
    for _ in range(module.count(".") + file.endswith("__init__.py")):
        folder = os.path.dirname(folder)
    return package not in _wheel_packages(folder)


def adopt(module: str) -> None:
    """Count the package of `module` as the user's, even though it is installed."""
    package = module.partition(".")[0]
    is_known_to_be = package in sys.modules and is_user_module(module)
    if package not in (*_OURS, *sys.stdlib_module_names) and not has_adapter(package) and not is_known_to_be:
        user_packages.add(package)


def adopt_importers() -> None:
    """Adopts each installed package that has imported this library, since it may hold a loop that begins later."""
    for name, module in sys.modules.copy().items():
        names = vars(module) if type(module) is ModuleType else {}
        if any(_is_ours(names[it]) for it in _IMPORTED_AS if it in names):
            adopt(name)


def _is_ours(value: object) -> bool:
    if type(value) is ModuleType:
        return value.__name__ == "resumable"
    return issubclass(type(value), type | FunctionType) and str(value.__module__).startswith("resumable.")
