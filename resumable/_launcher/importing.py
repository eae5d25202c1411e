"""Gives the user's modules their chosen loops as they are imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

from resumable._errors import BadOption
from resumable._launcher.choosing import RUNS, WRAPPERS, Chooser
from resumable._launcher.outline import LoopNode
from resumable._launcher.rewriting import compile_wrapped
from resumable._launcher.sources import Sources, is_users
from resumable._launcher.stamp_sites import stamp_sites


class Program:
    """The user's files, and the loops in them that get save points."""

    def __init__(self, file: str, package: str, asked_for: Sequence[tuple[str, int]]) -> None:
        """`asked_for` has the file and the line of each loop, if the user chooses them."""
        self._sources = Sources()
        self._sources.add(file, package, is_main=True)
        chooser = self._chooser()
        self.has_its_own_run, self.wraps_its_own_loops = chooser.uses_any(RUNS), chooser.uses_any(WRAPPERS)
        self._is_settled = bool(asked_for) or self.has_its_own_run or self.wraps_its_own_loops
        self._chosen = {self._loop_at(*place) for place in asked_for} if self._is_settled else set(chooser.chosen())

    def _loop_at(self, file: str, line: int) -> LoopNode:
        path = os.path.abspath(os.path.expanduser(file))
        self._sources.add(path, "")
        loops = self._loops_in(path)
        if found := [loop for loop in loops if loop.lineno == line]:
            return found[0]
        lines = ", ".join(str(number) for number in sorted(loop.lineno for loop in loops)) or "none"
        raise BadOption(f"--loop {file}:{line}: no loop outside a generator begins there. The lines with one: {lines}")

    def _loops_in(self, path: str) -> list[LoopNode]:
        outline = self._sources.outlines.get(path)
        return [loop for owner in outline.owners for loop in owner.loops] if outline else []

    def _chooser(self) -> Chooser:
        outlines = list(self._sources.outlines.values())
        return Chooser(outlines, (outline.top for outline in outlines))

    def code_of(self, path: str) -> CodeType | None:
        """None if it has neither a chosen loop nor a stamp."""
        if (outline := self._sources.outlines.get(path)) is None:
            return None
        chosen = [loop for loop in self._loops_in(path) if loop in self._chosen]
        stamps = {} if self.has_its_own_run else stamp_sites(outline.tree)
        if not chosen and not stamps:
            return None
        return compile_wrapped(outline.tree, path, chosen, swaps_bars=bool(chosen), stamps=stamps)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or not is_users(spec):
            return None
        if spec.origin not in self._sources.outlines:  # as after `sys.path.append`, or by `importlib`
            self._sources.add(spec.origin, spec.parent or "")
            if self._loops_in(spec.origin) and not self._is_settled:
                self._chosen = set(self._chooser().chosen())
        if (code := self.code_of(spec.origin)) is None:
            return None
        spec.loader = _Loader(name, spec.origin, code)
        return spec

    @contextmanager
    def importing(self) -> Iterator[None]:
        finders: Any = sys.meta_path
        finders.insert(finders.index(PathFinder), self)
        try:
            yield
        finally:
            finders.remove(self)


class _Loader(SourceFileLoader):
    """It reads and writes no cached bytecode, which `python` would then find."""

    def __init__(self, name: str, path: str, code: CodeType) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return self._code
