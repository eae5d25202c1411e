"""A run's options, checked when it is made."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from resumable._entry_points import load_plugin, registered
from resumable._protocols import Bar

Backend = Callable[..., Bar]
Duration = str | float | timedelta | None
Location = str | os.PathLike[str]

#: Holds the plan of a drill that is watching this process.
DRILL_VARIABLE = "RESUMABLE_DRILL"
#: Names a file that gets the code of `Stopped`.
EXIT_FILE_VARIABLE = "RESUMABLE_EXIT_FILE"
DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))


@dataclass(frozen=True)
class Options:
    directory: str
    state: Mapping[str, Any]
    discover: bool
    ignore: tuple[str, ...]
    every: float
    keep: int
    bar: str | Backend
    start_from: str | None
    allow_inexact: bool
    background: bool
    max_time: float
    signals: tuple[signal.Signals, ...]


def seconds(option: str, value: Duration) -> float:
    """A duration in seconds; never, for None."""
    import pytimeparse2

    if value is None:
        return math.inf
    if isinstance(value, str):
        parsed = pytimeparse2.parse(value.strip())
    else:
        parsed = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(parsed, bool) or not isinstance(parsed, int | float) or not parsed >= 0:
        raise ValueError(
            f"{option}={value!r} is no duration; give one such as '10min' or '1h30m', a timedelta, or None"
        )
    return float(parsed)


def count(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{option}={value!r} must be a whole number, {least} or more")
    return int(value)


def flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{option}={value!r} must be True or False")
    return value


def location(option: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(os.fspath(value)).strip():
        raise ValueError(f"{option}={value!r} must be a path or a URL")
    return str(os.fspath(value))


def names(option: str, values: str | Iterable[str]) -> tuple[str, ...]:
    found = (values,) if isinstance(values, str) else tuple(values)
    if not all(isinstance(name, str) and name for name in found):
        raise ValueError(f"{option} takes names as text, such as 'model'; found {found!r:.80}")
    return found


def named_state(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping | None):
        raise ValueError(f"state must map names to objects, as in {{'model': model}}; found a {type(state).__name__}")
    names("state", state or ())
    return {} if state is None else state


def signal_numbers(values: Any) -> tuple[signal.Signals, ...]:
    choices = {number.name: number for number in signal.Signals if number.name not in ("SIGKILL", "SIGSTOP")}
    found = []
    for value in [values] if isinstance(values, str | int) else values or ():
        name = "SIG" + value.strip().upper().removeprefix("SIG") if isinstance(value, str) else None
        number = choices.get(name) if name else next((n for n in choices.values() if n == value), None)
        if number is None:
            raise ValueError(f"signals: {value!r} cannot be caught here; choose from {', '.join(choices)}")
        found.append(number)
    return tuple(dict.fromkeys(found))


def backend(bar: str | Backend) -> Backend:
    """The backend for `bar`, or for `RESUMABLE_BAR` if that is set."""
    choices = sorted(registered("bars"))
    chosen = bar
    for option, value in (("bar", bar), ("RESUMABLE_BAR", os.environ.get("RESUMABLE_BAR") or bar)):
        chosen = value.strip().lower() if isinstance(value, str) else value
        if not callable(chosen) and chosen not in choices:
            raise ValueError(f"{option}={value!r} is unknown; choose from {', '.join(choices)}, or give a backend")
    return load_plugin("bars", chosen) if isinstance(chosen, str) else chosen
