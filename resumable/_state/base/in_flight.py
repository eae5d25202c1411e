"""Work that goes on beside the loops: futures, threads, pools, held locks. It is waited for, and never saved as data.

This file alone knows the private attributes that tell whether such a thing is at rest.
"""

import concurrent.futures
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

#: Seconds that a save waits for futures and threads. One that takes longer is not waited for again.
PATIENCE = 5.0
_LOCK = type(threading.Lock())
#: By module, the class and the attribute that holds its unfinished jobs.
_POOLS = {
    "multiprocessing.pool": ("Pool", "_cache"),
    "concurrent.futures.process": ("ProcessPoolExecutor", "_pending_work_items"),
}

_slow: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_a(value: Any, module: str, name: str) -> bool:
    cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return cls is not None and issubclass(type(value), cls)


def _jobs(value: Any) -> Any | None:
    for module, (name, attribute) in _POOLS.items():
        if _is_a(value, module, name):
            return vars(value)[attribute]
    return None


def is_future(value: Any) -> bool:
    return issubclass(type(value), Future)


def is_awaited(value: Any) -> bool:
    """Whether another thread fills it with results, as it does a future."""
    return is_future(value) or any(_is_a(value, "multiprocessing.pool", it) for it in ("ApplyResult", "IMapIterator"))


def is_machinery(value: Any) -> bool:
    """A pool, or a lock between processes. While it is at rest, no result depends on it."""
    return _jobs(value) is not None or _is_a(value, "multiprocessing.synchronize", "SemLock")


def activity(value: Any) -> str | None:
    """What the thing is busy with, in words. None if it is at rest, or is no such thing."""
    cls = type(value)
    if issubclass(cls, Future):
        return None if value.done() else "that is still running"
    if issubclass(cls, threading.Thread):
        return "that is still running" if value.is_alive() else None
    if cls is _LOCK:
        return "that is held" if value.locked() else None
    if issubclass(cls, threading.Semaphore):
        return _permits(value._value)
    if _is_a(value, "multiprocessing.synchronize", "SemLock"):
        return "that is held" if value._semlock._is_zero() else _permits(1)
    return "with work in flight" if _jobs(value) else None


def _permits(count: int) -> str:
    return f"that is in use, with {count} free"


def is_semaphore(value: Any) -> bool:
    return type(value) in (threading.Semaphore, threading.BoundedSemaphore)


def permits(semaphore: Any) -> tuple[int, int | None]:
    """How many are free, and the bound if it has one."""
    return semaphore._value, getattr(semaphore, "_initial_value", None)


def make_semaphore(free: int, bound: int | None) -> threading.Semaphore:
    made = threading.Semaphore() if bound is None else threading.BoundedSemaphore(bound)
    vars(made)["_value"] = free
    return made


def is_finished_thread(value: Any) -> bool:
    return type(value) is threading.Thread and value.ident is not None and not value.is_alive()


def make_finished_thread() -> threading.Thread:
    thread = threading.Thread()
    thread.start()
    thread.join()
    return thread


def wait_for(values: Iterable[Any]) -> bool:
    """Lets the futures and threads among `values` finish. Returns whether there were any to wait for."""
    working = (it for it in values if issubclass(type(it), Future | threading.Thread) and activity(it))
    running = [it for it in working if it not in _slow and it is not threading.current_thread()]
    deadline = time.monotonic() + PATIENCE
    for work in running:
        left = max(deadline - time.monotonic(), 0)
        if is_future(work):
            concurrent.futures.wait([work], left)
        else:
            work.join(left)
    _slow.update(filter(activity, running))
    return bool(running)
