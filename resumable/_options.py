"""A run's options, checked when it is made."""

from __future__ import annotations

import math
import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import ModuleType
from typing import Any

from resumable._cpython.user_code import is_user_module
from resumable._errors import BadOption
from resumable._protocols import Bar
from resumable._system.entry_points import load_plugin, registered

Backend = Callable[..., Bar]
BarChoice = str | bool | Backend | type | ModuleType | None
Duration = str | float | timedelta | None
Location = str | os.PathLike[str]

#: A drill that is watching this process puts its plan, as JSON, in this environment variable.
DRILL_VARIABLE = "RESUMABLE_DRILL"
#: This environment variable names a file to which the exit code of `Stopped` is written.
EXIT_FILE_VARIABLE = "RESUMABLE_EXIT_FILE"
#: A machine that shuts down sends SIGHUP to a login session, right after SIGTERM.
_STOPPING = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")
DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in _STOPPING if hasattr(signal, name))
#: SLURM writes a time limit as days-hours:minutes:seconds, and may leave out the last one or two.
_SLURM_TIME = re.compile(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?")
_COUNT_OF_ITEMS = re.compile(r"(\d+) *(step|it|batch|epoch|update)", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    directory: str
    state: Mapping[str, Any]
    discover: bool
    ignore: tuple[str, ...]
    every: float
    keep: int
    bar: BarChoice
    start_from: str | None
    allow_inexact: bool
    background: bool
    max_time: float
    signals: tuple[signal.Signals, ...]
    # A run that release 1.0 pickled lacks these, so they have defaults.
    resume: bool = True
    only: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()
    anew: tuple[str, ...] = ()


def seconds(option: str, value: Duration) -> float:
    """Converts a duration to seconds. None means never, and becomes infinity."""
    import pytimeparse2

    if value is None:
        return math.inf
    if isinstance(value, str) and (items := _COUNT_OF_ITEMS.match(value.strip())):
        instead = "stop_at" if option == "max_time" else "save_every"
        raise BadOption(f"{option}={value!r} is no duration; to count items, write loop(data, {instead}={items[1]})")
    if isinstance(value, str):
        slurm = _SLURM_TIME.fullmatch(value.strip())
        parsed = pytimeparse2.parse("{}d {}h {}m {}s".format(*slurm.groups("0")) if slurm else value.strip())
    else:
        parsed = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(parsed, bool) or not isinstance(parsed, int | float) or not parsed >= 0:
        raise BadOption(f"{option}={value!r} is no duration; give one such as '10min' or '1h30m', a timedelta, or None")
    return float(parsed)


def count(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise BadOption(f"{option}={value!r} must be a whole number, {least} or more")
    return int(value)


def flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise BadOption(f"{option}={value!r} must be True or False")
    return value


def switched_on(variable: str) -> bool:
    """Whether an environment variable says yes."""
    text = os.environ.get(variable, "").strip().lower() or "0"
    if text not in ConfigParser.BOOLEAN_STATES:
        raise BadOption(f"{variable}={os.environ[variable]!r} is neither yes nor no; set it to 1 or 0")
    return ConfigParser.BOOLEAN_STATES[text]


def location(option: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(os.fspath(value)).strip():
        raise BadOption(f"{option}={value!r} must be a path or a URL")
    return str(os.fspath(value))


def names(option: str, values: Location | Iterable[Location]) -> tuple[str, ...]:
    given = (values,) if isinstance(values, str | os.PathLike) else tuple(values)
    found = tuple(os.path.abspath(os.path.expanduser(it)) if isinstance(it, os.PathLike) else it for it in given)
    if not all(isinstance(name, str) and name for name in found):
        raise BadOption(f"{option} takes names as text, such as 'model'; found {found!r:.80}")
    return found


def renamings(renamed: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(renamed, Mapping | None):
        raise BadOption(f"renamed must map old names to new ones, as in {{'net': 'model'}}; found {renamed!r:.80}")
    old, new = names("renamed", renamed or ()), names("renamed", (renamed or {}).values())
    if both := sorted(set(old) & set(new)):
        raise BadOption(f"renamed has {both[0]!r} both as an old name and as a new one; rename in two launches")
    return tuple(zip(old, new))


def named_state(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping | None):
        raise BadOption(f"state must map names to objects, as in {{'model': model}}; found a {type(state).__name__}")
    names("state", state or ())
    return {} if state is None else state


def signal_numbers(values: Any) -> tuple[signal.Signals, ...]:
    choices = {number.name: number for number in signal.Signals if number.name not in ("SIGKILL", "SIGSTOP")}
    found = []
    for value in [values] if isinstance(values, str | int) else values or ():
        name = "SIG" + value.strip().upper().removeprefix("SIG") if isinstance(value, str) else None
        number = choices.get(name) if name else next((n for n in choices.values() if n == value), None)
        if number is None:
            raise BadOption(f"signals: {value!r} cannot be caught here; choose from {', '.join(choices)}")
        found.append(number)
    return tuple(dict.fromkeys(found))


def backend(bar: BarChoice) -> Backend:
    """The backend for `bar`, or for `RESUMABLE_BAR` if that is set."""
    chosen, override = _backend("bar", bar), os.environ.get("RESUMABLE_BAR")
    return (_backend("RESUMABLE_BAR", override) if override else chosen)()


def _backend(option: str, value: BarChoice) -> Callable[[], Backend]:
    """Checks the choice at once, and imports its library only when called."""
    if value is None or isinstance(value, bool):
        value = "auto" if value else "none"
    library = _library_of(value)
    if library in registered("bars") and isinstance(value, type):
        return lambda: partial(load_plugin("bars", library), style=value)
    if library in registered("bars") or library == "resumable":
        return lambda: load_plugin("bars", "tqdm" if library == "resumable" else library)
    if callable(value):
        return lambda: value
    choices = ", ".join(sorted(registered("bars")))
    raise BadOption(f"{option}={value!r} is unknown; choose from {choices}, or give a bar's class or a backend")


def _library_of(bar: Any) -> str:
    """The name of the library that a bar's class, its function or its module is from. Empty for a backend."""
    if isinstance(bar, str):
        return bar.strip().lower()
    if isinstance(bar, ModuleType):
        return bar.__name__.partition(".")[0]
    origins = () if hasattr(bar, "draw") else getattr(bar, "__mro__", [bar])
    packages = (str(getattr(it, "__module__", "")).partition(".")[0] for it in origins)
    return next(
        (it for it in packages if it in ("tqdm", "progress", "rich", "resumable") and not is_user_module(it)), ""
    )
