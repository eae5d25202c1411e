"""Gives the chosen loops to a decorated function and to those that it calls, for the length of the call."""

from __future__ import annotations

import builtins
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from resumable._cpython.bytecode import nested_code
from resumable._cpython.frames import module_of, outward
from resumable._cpython.heap import instances_of
from resumable._cpython.user_code import is_user_module
from resumable._launcher.choosing import WRAPPERS, Chooser
from resumable._launcher.hook import Hook
from resumable._launcher.outline import LoopNode, Outline
from resumable._launcher.rewriting import HOOK, compile_wrapped
from resumable._launcher.sources import Sources


@contextmanager
def wrapping_loops(function: Callable[..., Any], has_bars: bool) -> Iterator[None]:
    """It does nothing in a program that wraps a loop of its own."""
    inner = inspect.unwrap(function)
    swaps = _swaps(inner) if type(inner) is FunctionType and HOOK not in vars(builtins) else {}
    with ExitStack() as stack:
        if swaps:
            stack.enter_context(Hook(lambda: None, has_bars).installed())
        for live in instances_of([FunctionType]) if swaps else ():
            if (wrapped := swaps.get((live.__code__.co_filename, live.__code__))) is not None:
                stack.callback(setattr, live, "__code__", live.__code__)
                live.__code__ = wrapped
        yield


def _swaps(function: FunctionType) -> dict[tuple[str, CodeType], CodeType]:
    """By file and code as it is loaded, the code with wrapped loops."""
    sources, file = Sources(), function.__code__.co_filename
    _add_module(sources, function.__globals__)
    if file not in sources.outlines:
        return {}
    own = [found for found in sources.outlines[file].definitions if found.name == function.__code__.co_name]
    chooser = Chooser(list(sources.outlines.values()), own)
    if chooser.uses_any(WRAPPERS) or not (chosen := set(chooser.chosen())) or _may_be_given_a_loop(sources):
        return {}
    return {
        (path, loaded): wrapped
        for path, outline in sources.outlines.items()
        for loaded, wrapped in _pairs(path, outline, chosen)
    }


def _add_module(sources: Sources, names: dict[str, Any]) -> None:
    sources.add(str(names.get("__file__")), names.get("__package__") or "", is_main=names.get("__name__") == "__main__")


def _may_be_given_a_loop(sources: Sources) -> bool:
    """As in `train(resumable.loop(batches))`. The checkpoints of such a program must go on fitting."""
    callers = [frame for frame in outward(sys._getframe()) if is_user_module(module_of(frame))]
    for frame in callers:
        _add_module(sources, frame.f_globals)
    outlines = list(sources.outlines.values())
    names = {frame.f_code.co_name for frame in callers}
    running = [outline.top for outline in outlines]
    running += [found for outline in outlines for found in outline.definitions if found.name in names]
    return Chooser(outlines, running).uses_any(WRAPPERS)


def _pairs(path: str, outline: Outline, chosen: set[LoopNode]) -> Iterator[tuple[CodeType, CodeType]]:
    """A file that has been edited since it was loaded gives other code, which then matches no live function."""
    loops = [loop for definition in outline.definitions for loop in definition.loops if loop in chosen]
    if not loops:
        return
    with warnings.catch_warnings(action="ignore"):  # the user has had the compiler's once already
        plain, wrapped = (compile_wrapped(outline.tree, path, those, swaps_bars=False) for those in ((), loops))
    by_place = {(code.co_qualname, code.co_firstlineno): code for code in nested_code(wrapped)}
    for code in nested_code(plain):
        twin = by_place.get((code.co_qualname, code.co_firstlineno))
        if twin is not None and twin != code and not code.co_name.startswith("<"):
            yield code, twin
