"""Bars of tqdm, of `progress` and of rich that a script has kept, and updates by hand."""

import time
from functools import lru_cache
from types import GeneratorType
from typing import Any

from resumable.adapter import Adapter, instances_of

_MOST_TASKS = 1_000_000


@lru_cache(maxsize=256)
def _is_a(cls: type, module: str, name: str) -> bool:
    """Checks the class by name, since the imported `progress` may be a module of the user's."""
    return any((base.__module__, base.__name__) == (module, name) for base in cls.__mro__)


def _is_open_tqdm(bar: Any) -> bool:
    return _is_a(type(bar), "tqdm.std", "tqdm") and hasattr(bar, "start_t")  # type: ignore[arg-type]


def _is_progress(bar: Any) -> bool:
    return _is_a(type(bar), "progress", "Infinite")  # type: ignore[arg-type]


def _is_rich(bar: Any) -> bool:
    return _is_a(type(bar), "rich.progress", "Progress")  # type: ignore[arg-type]


def _counted_by_its_iterator(bar: Any) -> int | None:
    """While a `for` goes over the bar, tqdm keeps its own count, and adds to `n` only what it has not yet shown."""
    generators = instances_of([GeneratorType]) if bar.iterable is not None else ()
    frames = (it.gi_frame for it in generators if it.__qualname__ == "tqdm.__iter__")
    own = [frame.f_locals for frame in frames if frame is not None and frame.f_locals.get("self") is bar]
    return max((variables.get("last_print_n", bar.n) for variables in own), default=None)


def _plain(count: Any) -> Any:
    return count if type(count) in (int, float) else count.item() if hasattr(count, "item") else float(count)


class KeptBarsAdapter(Adapter):
    name = "bars"

    def bar_position(self, value: Any) -> tuple[float, float] | None:
        if _is_rich(value):  # its count is that of its tasks, whose numbers the script keeps
            return int(value._task_index), 0.0
        if _is_open_tqdm(value):
            return _plain(value.n), time.time() - value.start_t
        return (_plain(value.index), time.monotonic() - value.start_ts) if _is_progress(value) else None

    def move_bar(self, value: Any, count: float, elapsed: float) -> bool | None:
        if _is_rich(value):
            while value._task_index < min(count, _MOST_TASKS):
                value.add_task("", visible=False)
        elif _is_progress(value):
            value.index, value.start_ts, value._ts = count, time.monotonic() - elapsed, time.monotonic()
            value.update()
        elif _is_open_tqdm(value):
            shown = _counted_by_its_iterator(value)
            value.n = value.last_print_n = count if shown is None else shown
            value.start_t, value.last_print_t = time.time() - elapsed, time.time()
            value.refresh()
        else:
            return None
        return True
