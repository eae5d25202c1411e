"""Gives save points to the loops inside a library's `fit`, for the length of that call."""

from __future__ import annotations

import builtins
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from resumable._cpython.user_code import Followed, followed_code, training_calls
from resumable._errors import notify
from resumable._loops.open_loops import active_loops, is_wrapped_by_hand, running
from resumable._protocols import Library
from resumable._services import this_launch
from resumable._system.entry_points import load_plugin, registered
from resumable._system.imports import watching_imports

_following = threading.Lock()


def known_libraries() -> list[Library]:
    return [_library_in(module) for module in registered("libraries")]


def _library_in(module: str) -> Library:
    library: Library = load_plugin("libraries", module)(module)
    return library


@contextmanager
def following_libraries(begin: Callable[[], None] = lambda: None, has_bars: bool = False) -> Iterator[None]:
    """`begin` is called before a library trains, and may enter the run. Inside another such block it does nothing."""
    with ExitStack() as stack:
        if _following.acquire(blocking=False):
            stack.callback(_following.release)
            follow = partial(_follow, stack, begin, has_bars)
            stack.enter_context(watching_imports(registered("libraries"), follow))
        yield


def _follow(stack: ExitStack, begin: Callable[[], None], has_bars: bool, module: str) -> None:
    library = _library_in(module)
    name, classes = library.entry, map(vars(sys.modules[module]).get, library.classes)
    cls = next((cls for cls in classes if cls is not None and name in vars(cls)), None)
    if cls is None:  # it may never be called. If it is, the notice of a long call names it
        return
    entry = vars(cls)[name]

    @wraps(entry)
    def train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            begin()
        if active_loops() not in running or is_wrapped_by_hand() or followed_code:
            return entry(trainer, *args, **kwargs)
        with _wrapping_loops(library, has_bars) as is_known:
            call = partial(library.train, entry, this_launch()) if is_known else entry
            return call(trainer, *args, **kwargs)

    setattr(cls, name, train)
    stack.callback(setattr, cls, name, entry)
    training_calls.append(name)
    stack.callback(training_calls.remove, name)


@contextmanager
def _wrapping_loops(library: Library, has_bars: bool) -> Iterator[bool]:
    """Yields whether the loops were recognised."""
    from resumable._launcher.hook import Hook
    from resumable._launcher.library_code import wrapped_functions
    from resumable._launcher.rewriting import HOOK

    found = next(filter(None, map(wrapped_functions, library.shapes())), {})
    if not found:
        _tell_unknown(library)
    followed = Followed(library.name, library.unsaved, library.before_a_look, library.sizes, library.share_anew)
    with ExitStack() as stack:
        if HOOK not in vars(builtins):
            stack.enter_context(Hook(lambda: None, has_bars).installed())
        stack.callback(followed_code.clear)
        for function, code in found.items():
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__, followed_code[code] = code, followed
        yield bool(found)


def _tell_unknown(library: Library) -> None:
    package = library.module.partition(".")[0]
    version = vars(sys.modules[package]).get("__version__", "")
    notify(
        f"the loops of {library.name} in {package} {version} are not those of any release that resumable knows, so "
        "nothing is saved inside it. Upgrade resumable, or use a release that it was tested with.",
        page="library-version",
    )
