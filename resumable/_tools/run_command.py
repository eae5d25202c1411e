"""`resumable run`: its flags, and the directory that follows from a command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from resumable._errors import BadOption, Stopped, notify
from resumable._launcher.first_sight import RUNS, FirstSight
from resumable._launcher.near_runs import tell_of_a_near_run
from resumable._launcher.script import Target, run_script
from resumable._launcher.seeds import Seed
from resumable._launcher.slurm import Requeueing
from resumable._options import location, seconds
from resumable._run import Run
from resumable._storage.directory.store import Store
from resumable._storage.format.format import escape
from resumable._system.process import launched_rank, launched_with

#: The flags that are options of `Run` under the same names.
_OPTIONS = "every keep bar max_time start_from only ignore signals allow_inexact background resume anew".split()


def _place(text: str) -> tuple[str, int]:
    file, _, line = text.rpartition(":")
    if not file or not line.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not FILE:LINE, such as train.py:42")
    return file, int(line)


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.partition("="))
    if not old or not new:
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW, such as net=model")
    return old, new


def add_flags(command: argparse.ArgumentParser) -> None:
    def flag(*names: str, **details: Any) -> None:
        command.add_argument(*names, default=argparse.SUPPRESS, **details)

    flag("--dir", metavar="PATH", help=f"a path or a URL (default: in ./{RUNS}, named after the command)")
    flag("--every", metavar="TIME", help="the time between saves (default: 10min)")
    flag("--keep", type=int, metavar="N", help="how many checkpoints to keep (default: 3)")
    flag("--bar", help="tqdm, progress, rich, log or none. Loops that had no bar then get one too")
    flag("--max-time", metavar="TIME", help="save and stop after this long")
    flag("--no-background", dest="background", action="store_false", help="go on only once a save is durable")
    flag("--fresh", dest="resume", action="store_false", help="set aside what the directory holds, and start afresh")
    flag("--start-from", metavar="PATH", help="another run's checkpoint to fork from")
    flag("--only", action="append", metavar="NAME", help="take just this object from there; may be repeated")
    flag("--ignore", action="append", metavar="NAME", help="a variable or a path to leave alone; may be repeated")
    flag("--renamed", type=_renaming, action="append", metavar="OLD=NEW", help="a name in the script; may be repeated")
    flag("--anew", action="append", metavar="NAME", help="an object that starts afresh at this resume; may be repeated")
    flag("--signal", dest="signals", action="append", metavar="NAME", help="save and stop on it; may be repeated")
    flag("--allow-inexact", action="store_true", help="go on where a resume would be refused")
    flag("--requeue", action="store_true", help="under SLURM, stop before the time limit and queue the job again")
    flag("--loop", type=_place, action="append", metavar="FILE:LINE", help="choose this loop; may be repeated")
    command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    command.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")


def default_directory(target: Target, arguments: list[str]) -> str:
    """The same for the same command in the same folder, on every rank."""
    own = [word for word in arguments if not word.startswith(("--local-rank=", "--local_rank="))]
    command = [target.module or os.path.relpath(target.file), *own]
    name = target.module.removesuffix(".__main__") if target.module else Path(target.file).stem
    return os.path.join(RUNS, f"{escape(name)}-{xxhash.xxh3_64_hexdigest(ascii(command).encode())[:8]}")


def run(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    if not (words := arguments.command[arguments.command[:1] == ["--"] :]):
        raise BadOption("give the script to run, as in: resumable run train.py --epochs 10")
    target = Target.find(words[0], arguments.is_module)
    # Now, since the script may change the working directory before its first loop.
    directory = str(Store(location("--dir", given.get("dir") or default_directory(target, words[1:]))))
    options = {name: given[name] for name in _OPTIONS if name in given}
    options["renamed"] = dict(given.get("renamed", ()))
    Run(directory, **options)  # so that a wrong option is told of before the script begins
    queue = Requeueing() if "requeue" in given else None
    seed = Seed(Store(directory), is_fresh="resume" in given)
    if seed.needs_a_new_interpreter:
        seed.start_again()

    @contextmanager
    def entered() -> Iterator[None]:
        is_named_by_us = "dir" not in given and launched_rank() == 0
        if is_named_by_us:
            notify(f"this command's run is in {directory}")
        if queue is not None and (left := queue.seconds_left()) is not None:
            options["max_time"] = min(left, seconds("max_time", options.get("max_time")))
        with Run(directory, **options):
            if is_named_by_us:
                tell_of_a_near_run(Store(directory), words[1:])
            yield

    launched_with[:] = sys.argv[1:]
    sys.orig_argv = [sys.orig_argv[0], *["-m"] * arguments.is_module, *words]
    sys.argv = [target.file if target.module else words[0], *words[1:]]
    sight = FirstSight(Store(directory), is_fresh="resume" in given, script=target.file)
    try:
        return run_script(target, given.get("loop", ()), entered, seed, sight, has_bars="bar" in given)
    except Stopped as stop:
        if queue is not None and launched_rank() == 0:
            queue.after_a_stop(stop.code)
        raise
