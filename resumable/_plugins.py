"""Asks the adapters."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

from resumable._arrays import LiveArray
from resumable._cpython.user_code import is_namesake
from resumable._errors import ResumeError
from resumable._protocols import Adapter
from resumable._system.entry_points import load_plugin, registered
from resumable._system.imports import watching_imports

P = ParamSpec("P")
T = TypeVar("T")
#: These are given by name, because their modules import this one.
_BUILT_IN = ("resumable._state.builtin.python:PythonAdapter", "resumable._state.builtin.standard:StandardAdapter")


def adapters() -> tuple[Adapter, ...]:
    """The adapters of the frameworks that the program has imported, then those for NumPy and Python."""
    return _adapters(*filter(sys.modules.get, registered("adapters")))


@cache
def _adapters(*names: str) -> tuple[Adapter, ...]:
    plugins = (load_plugin("adapters", name) for name in sorted(names) if not is_namesake(name))
    classes = dict.fromkeys([*plugins, *map(pkgutil.resolve_name, _BUILT_IN)])
    return tuple(map(_instance, classes))


@cache
def _instance(cls: type[Adapter]) -> Adapter:
    return cls()


def adapter_named(name: str) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.name == name), None)


@cache
def _methods(loaded: tuple[Adapter, ...], name: str) -> list[Any]:
    """Returns the adapters' overrides of one method. Skipping the defaults saves time: a scan asks of every value."""
    return [getattr(it, name) for it in loaded if getattr(type(it), name) is not getattr(Adapter, name)]


def ask(question: Callable[Concatenate[Adapter, P], T | None], *arguments: P.args, **named: P.kwargs) -> T | None:
    """The first answer that an adapter has, as in `ask(Adapter.handler, value)`."""
    for method in _methods(adapters(), question.__name__):
        answer: T | None = method(*arguments, **named)
        if answer is not None:
            return answer
    return None


def array_of(value: Any) -> LiveArray:
    """For a value that is known to be a tensor."""
    array = live_array(value)
    if array is None:
        raise TypeError(f"a {type(value).__name__} is no array")
    return array


def is_left_alone(path: str) -> bool:
    """Asks only the adapters that are loaded. A file may be opened in the middle of an import, and by any thread."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in _homes())
    loaded = tuple(map(_instance, filter(None, classes)))
    return any(method(path) for method in _methods(loaded, "is_left_alone"))


@cache
def _homes() -> list[tuple[str, str]]:
    return list(dict.fromkeys((point.module, point.attr) for point in registered("adapters").values()))


@contextmanager
def restoring() -> Iterator[None]:
    with ExitStack() as stack:
        for adapter in adapters():
            stack.enter_context(adapter.restoring())
        yield


@contextmanager
def hearing_writers() -> Iterator[None]:
    """Has libraries tell of the files that they write from C, also one that is first imported inside the loops."""

    def hear(module: str) -> None:
        if not is_namesake(module, "writers"):
            stack.enter_context(load_plugin("writers", module)(module))

    with ExitStack() as stack, watching_imports(registered("writers"), hear):
        yield


#: By the identity of a class, what last had an array for one. It only decides who is asked first.
_last_asked: dict[int, Callable[[Any], LiveArray | None]] = {}


def live_array(value: Any) -> LiveArray | None:
    """A view of any framework's tensor. None for anything else."""
    last = _last_asked.get(id(type(value)))
    if last is not None and (array := last(value)) is not None:
        return array
    methods: list[Callable[[Any], LiveArray | None]] = _methods(adapters(), "array")
    for method in methods:
        if (array := method(value)) is not None:
            _last_asked[id(type(value))] = method
            return array
    return None


def blame_version(error: AttributeError | ImportError) -> None:
    """If a bundled adapter has found something missing from its library, raises a `ResumeError` with the version.

    Any other error of an adapter's is left as it is, with a note that says whose it is.
    """
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    homes = {name: point.module for name, point in registered("adapters").items() if sys.modules.get(name)}
    library = next((name for name, home in homes.items() if f"{modules[-1]}.".startswith(f"{home}.")), None)
    if library is None or not modules[-1].startswith("resumable_adapters."):
        return
    version = getattr(sys.modules[library], "__version__", "")
    if _package_that_lacks(error) != library.partition(".")[0]:
        error.add_note(f"This is a fault in resumable's adapter for {library} {version}. Please report it.")
        return
    raise ResumeError(
        f"{library} {version} lacks something that resumable relies on ({error}). Upgrade resumable, or use a "
        f"version of {library} that it was tested with.",
        page="library-version",
    ) from error


def _package_that_lacks(error: AttributeError | ImportError) -> str:
    if isinstance(error, ImportError):
        return str(error.name).partition(".")[0]
    owner = error.obj  # None unless an attribute was looked up and not found
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0]
    return str((owner if isinstance(owner, type) else type(owner)).__module__).partition(".")[0]
