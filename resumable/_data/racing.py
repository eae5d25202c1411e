"""Sources whose items depend on a race, so that reading one again may not give the same."""

from __future__ import annotations

import dis
import random
import threading
from collections.abc import Iterator
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from resumable._cpython.bytecode import nested_code
from resumable._cpython.user_code import is_user_module
from resumable._data.inputs import Inputs
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.builtin import randomness

#: By module and name, what hands out results as they happen to finish.
_UNORDERED = {
    ("concurrent.futures._base", "as_completed"): "loop over the futures themselves",
    ("asyncio.tasks", "as_completed"): "loop over the tasks themselves",
    ("asyncio.tasks", "_AsCompletedIterator"): "loop over the tasks themselves",
    ("multiprocessing.pool", "IMapUnorderedIterator"): "use imap",
}


def race_in(inputs: Inputs) -> str | None:
    """What is wrong with such a source, and the remedy."""
    for origin in map(_origin, inputs.iterators):
        if origin in _UNORDERED:
            return (
                f"its items come in the order in which they happen to finish. To keep their order, {_UNORDERED[origin]}"
            )
    for thread in threading.enumerate() if inputs.links_to_threads else ():
        if thread is not threading.current_thread() and _feeds_and_draws(thread, inputs):
            return (
                f"the thread {thread.name!r} feeds it, and draws from a random generator that a save catches at any "
                "point of that thread's work. Make a generator of its own inside the thread, and seed it"
            )
    return None


def _origin(iterator: Any) -> tuple[str, str]:
    if type(iterator) is GeneratorType and iterator.gi_frame is not None:
        return str(iterator.gi_frame.f_globals.get("__name__")), iterator.gi_code.co_name
    return type(iterator).__module__, type(iterator).__name__


def _feeds_and_draws(thread: threading.Thread, source: Inputs) -> bool:
    """A thread's own attributes hold its function and the arguments, for as long as it runs."""
    work = Inputs([type(thread), type(thread).run, *list(vars(thread).values())])
    if source.links_to_threads.isdisjoint({id(thread), *work.links_to_threads}):
        return False
    users = (it for it in work.functions if is_user_module(it.__globals__.get("__name__")))
    return bool(work.generators) or any(_draws_globally(called) for it in users for called in _named(it))


def _named(function: FunctionType) -> Iterator[Any]:
    """The globals that a function names, each followed through modules, as in `np.random.rand`."""
    for code in nested_code(function.__code__):
        found: Any = None
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(found) is ModuleType:
                found = vars(found).get(step.argval)
            elif step.opname != "EXTENDED_ARG":
                yield found
                found = function.__globals__.get(step.argval) if step.opname == "LOAD_GLOBAL" else None


def _draws_globally(called: Any) -> bool:
    if type(called) in (type(random.random), type(random.choice), type(np.random.normal)):
        owner = getattr(called, "__self__", None)
        if any(owner is generator for generator in randomness.GLOBAL.values()):
            return True
    return called is not None and bool(ask(Adapter.draws_globally, called))
