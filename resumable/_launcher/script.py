"""Runs a script or a module as `python` would, inside a run that begins with its first chosen loop."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import NamedTuple

from resumable._cpython.user_code import adopt
from resumable._discovery.frames import entering_from
from resumable._errors import BadOption, notify, speaking_for_the_command
from resumable._launcher.entering import Entrance
from resumable._launcher.first_sight import FirstSight
from resumable._launcher.hook import Hook
from resumable._launcher.importing import Program
from resumable._launcher.libraries import following_libraries
from resumable._launcher.seeds import Seed
from resumable._launcher.sources import specs_of
from resumable._loops.open_loops import before_the_first_loop


class Target(NamedTuple):
    file: str
    #: Given for `-m`.
    module: str | None

    @classmethod
    def find(cls, name: str, is_module: bool) -> Target:
        """Also gives `sys.path` the first entry that `python` would."""
        if not is_module:
            file = os.path.join(name, "__main__.py") if os.path.isdir(name) else name
            if not os.path.isfile(file):
                raise BadOption(f"there is no script {name!r}. For a module, write -m {name}")
            _lead_the_path_with(os.path.dirname(os.path.realpath(file)))
            return cls(os.path.abspath(file), None)
        _lead_the_path_with(os.getcwd())
        adopt(name)
        for module in (f"{name}.__main__", name):
            if files := [spec.origin for spec in specs_of(module) if spec.name == module and spec.origin]:
                return cls(files[0], module)
        raise BadOption(f"there is no module {name!r} on the path")

    def as_main(self) -> ModuleType:
        spec = find_spec(self.module) if self.module else None  # which imports the packages above it
        main = module_from_spec(spec) if spec else ModuleType("__main__")
        loader = SourceFileLoader("__main__", self.file)
        vars(main).update(__name__="__main__", __file__=self.file, __loader__=loader, __builtins__=builtins)
        vars(main).setdefault("__cached__", None)
        return main


def _lead_the_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def run_script(
    target: Target,
    loops: Sequence[tuple[str, int]],
    run: Callable[[], AbstractContextManager[object]],
    seed: Seed,
    sight: FirstSight,
    has_bars: bool,
) -> int:
    """Returns the exit code, unless the script exits by itself."""
    program = Program(target.file, (target.module or "").rpartition(".")[0], loops)
    if program.has_its_own_run:
        notify("the program has a Run of its own, so it runs as it is, and with that one's options")
    with nullcontext() if program.has_its_own_run else speaking_for_the_command():
        try:
            _run(target, program, run, seed, sight, has_bars)
        except Exception as error:
            error = error.with_traceback(_users_part(error.__traceback__))
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
    return 0


def _run(
    target: Target,
    program: Program,
    run: Callable[[], AbstractContextManager[object]],
    seed: Seed,
    sight: FirstSight,
    has_bars: bool,
) -> None:
    here: FrameType = sys._getframe()

    def enter() -> None:
        with entering_from(here):
            stack.enter_context(run())
        seed.keep()

    entrance = Entrance(enter, sight)
    hook = Hook(entrance.at_the_first_loop, has_bars)
    with ExitStack() as stack:
        if not program.has_its_own_run:
            libraries = following_libraries(hook.begin, has_bars)
            for context in (hook.installed(), seed.sowing(), program.importing(), libraries):
                stack.enter_context(context)
        main = sys.modules["__main__"] = target.as_main()
        if program.wraps_its_own_loops and not program.has_its_own_run:
            stack.enter_context(before_the_first_loop(hook.begin))
        with nullcontext() if program.has_its_own_run else entrance.following_set_up(seed.is_new):
            exec(program.code_of(target.file) or _compiled(target.file), vars(main))
    if not hook.has_begun and not program.has_its_own_run:
        notify("nothing was saved: no loop that trains was found. Name it with --loop FILE:LINE", page="no-save-points")


def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def _users_part(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace
