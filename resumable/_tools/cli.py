"""The `resumable` command."""

import argparse
import dataclasses
import difflib
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from resumable._errors import MALFORMED, BadOption, Damaged, ResumeError, listed
from resumable._migration.bookkeeping import take_over_bookkeeping
from resumable._storage.directory.history import HISTORY, read_history
from resumable._storage.directory.identity import NOTES
from resumable._storage.directory.load import copy_whole, load, locate
from resumable._storage.directory.retention import last_good
from resumable._storage.directory.status import STATUS
from resumable._storage.directory.store import Store
from resumable._tools import compare, overview, plot, run_command
from resumable._tools.drill import drill
from resumable._tools.export import endings, export

_PATH = "a run (its newest checkpoint), a checkpoint or a snapshot; a path or a URL"
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _report(arguments: argparse.Namespace, data: Any, lines: Sequence[str]) -> None:
    text = json.dumps(data) if arguments.json else _CONTROL.sub(" ", "\n".join(lines))
    print(text.encode(errors="replace").decode(), flush=True)


def _drill(arguments: argparse.Namespace) -> int:
    def say(line: str) -> None:
        print(f"drill: {line}", file=sys.stderr, flush=True)

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise ResumeError("give the command to drill, as in: resumable drill -- python train.py", page="bad-option")
    say("the command will run several times, and side effects such as uploads will happen each time.")
    say("checkpoints go to scratch directories, and the files that it changes are put back after each trial.")
    report = drill(command, steps=arguments.steps, everywhere=arguments.everywhere, say=say)
    _report(arguments, dataclasses.asdict(report), [str(report)])
    return ["exact", "differs", "unknown"].index(report.verdict)


def _status(arguments: argparse.Namespace) -> int:
    store = Store(arguments.run)
    while True:
        status = overview.folder_status(store) or overview.run_status(store)
        runs = status.get("runs", [status])
        if arguments.watch and not arguments.json and sys.stdout.isatty():
            print("\x1b[H\x1b[J", end="")
        _report(arguments, status, overview.table_lines(status) if "runs" in status else overview.status_lines(status))
        if not arguments.watch or all(run["state"] != "running" for run in runs):
            return 0
        time.sleep(1)


def _plot(arguments: argparse.Namespace) -> int:
    stores = {str(run): run for path in arguments.runs for run in overview.runs_in(Store(path))}
    names = plot.short_names(list(stores))
    found = plot.panels(dict(zip(names, map(read_history, stores.values()))), arguments.metric or [])
    drawn, rest = found[: plot.MOST_PANELS], [panel.metric for panel in found[plot.MOST_PANELS :]]
    lines = [f"not drawn: {listed(rest)}. Name one with --metric"] if rest else []
    if arguments.output:
        target = _new_file(arguments.output, arguments.force)
        target.write_bytes(plot.as_picture(drawn, target))
        lines.append(f"wrote {target}")
    elif not arguments.json:
        print("\n".join(plot.as_text(drawn, has_colour=sys.stdout.isatty())), end="")
    _report(arguments, [panel._asdict() | {"curves": [it._asdict() for it in panel.curves]} for panel in found], lines)
    return 0


def _new_file(path: str, may_replace: bool) -> Path:
    target = Path(path).expanduser().absolute()
    if target.exists() and not may_replace:
        raise ResumeError(f"{target} exists; pass --force to replace it", page="not-found")
    return target


def _show(arguments: argparse.Namespace) -> int:
    contents = overview.checkpoint_contents(load(arguments.path))
    _report(arguments, contents, overview.contents_lines(contents))
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    store, series = locate(arguments.path)
    names = [""] if series is None else store.names(series) if series else store.names() + store.snapshots()
    damage: dict[str, str | None] = {}
    for name in names:
        try:
            store.read(name)
            mended = store.what_was_mended(name)
            damage[name or str(store)] = mended and f"{f'{store}/{name}'.rstrip('/')}: {mended}"
        except Damaged as error:
            damage[name or str(store)] = str(error)
    _report(arguments, damage, [f"damaged: {why}" if why else f"whole: {name}" for name, why in damage.items()])
    return int(any(damage.values()))


def _diff(arguments: argparse.Namespace) -> int:
    first, second = (compare.contents(load(path)) for path in (arguments.first, arguments.second))
    found = {str(leaf): how for leaf, how in compare.differences(first, second).items()}
    _report(arguments, found, [f"{name}: {how}" for name, how in found.items()] or ["identical"])
    return int(bool(found))


def _export(arguments: argparse.Namespace) -> int:
    target = _new_file(arguments.file, arguments.force)
    export(load(arguments.path), arguments.object, target)
    _report(arguments, {"file": str(target)}, [f"wrote {target}"])
    return 0


def _copy(arguments: argparse.Namespace) -> int:
    target = copy_whole(arguments.path, arguments.folder)
    _report(arguments, {"folder": target}, [f"{target} is whole by itself"])
    return 0


def _rollback(arguments: argparse.Namespace) -> int:
    store = Store(arguments.run)
    overview.require_run(store)
    if writer := store.volume.writer():
        raise ResumeError(f"{store} is being written by {writer}; stop that job first", page="directory-in-use")
    with store.volume.writing():
        names, wanted = store.names(), str(arguments.checkpoint or "").rstrip("/").rpartition("/")[2]
        target = f"ckpt-{int(wanted):08d}" if wanted.isdecimal() else wanted or "".join(names[-2:-1])
        if target.lower() == "good":
            target = "".join(last_good(store, names)[:1]) or "checkpoint with finite weights"
        if target not in names:
            raise ResumeError(
                f"{store} has no {target or 'earlier checkpoint'}; it has: {', '.join(names) or 'none'}",
                page="not-found",
            )
        store.read(target)
        take_over_bookkeeping(store)
        moved = [store.set_aside(name, "rolled-back") for name in reversed(names[names.index(target) + 1 :])]
        store.volume.remove(STATUS)
        store.volume.remove(HISTORY)
        if moved:  # a tracker holds steps that may now come out otherwise
            store.volume.remove(NOTES)
    lines = [*(f"set aside as {name}" for name in moved), f"the run will resume from {target}"]
    _report(arguments, {"checkpoint": target, "set_aside": moved}, lines)
    return 0


def _help(arguments: argparse.Namespace) -> int:
    files = (it for it in resources.files("resumable").joinpath("help").iterdir() if it.name.endswith(".md"))
    pages = {file.name.removesuffix(".md"): file.read_text("utf-8") for file in files}
    name = (arguments.page or "README").strip("()").removesuffix(".md")
    if name not in pages:
        nearest = difflib.get_close_matches(name, pages, 1, 0)[0]
        raise ResumeError(f"there is no page {name!r}. Did you mean {nearest}?", page="not-found")
    _report(arguments, {"page": name, "text": pages[name]}, pages[name].splitlines())
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="resumable",
        description="Make a training script resume exactly, prove that it does, and look after its checkpoints.",
        epilog="Exit codes: 0, all is well; 1, something differs or is damaged; 2, an error, or could not tell.",
    )
    parser.add_argument("--version", action="version", version=f"resumable {metadata.version('resumable-training')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="report as JSON")
        command.set_defaults(run_command=run)
        return command

    summary = "run a script as python does, with save points in the loops that train; the same command resumes it"
    command = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run_command=run_command.run)
    run_command.add_flags(command)
    command = add("drill", _drill, "run a command straight, then with real kills, and compare the ends")
    command.add_argument("--steps", type=_positive, metavar="N", help="end each run after N save points")
    command.add_argument("--everywhere", action="store_true", help="kill at every save point, not at a few")
    command.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="the unchanged command")
    command = add("status", _status, "say whether a run is running, where it stands and what it has saved")
    command.add_argument("run", help="the run's directory or URL; or a folder of runs, for a table")
    command.add_argument("--watch", action="store_true", help="follow a live job until it ends")
    command = add("plot", _plot, "draw the metrics that runs have shown, with their resumes and changes marked")
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run's directory or URL, or a folder of runs")
    command.add_argument("--metric", action="append", metavar="NAME", help="draw only this one; may be repeated")
    command.add_argument("-o", "--output", metavar="FILE", help=f"a picture to write: {', '.join(plot.ENDINGS)}")
    command.add_argument("--force", action="store_true", help="replace the file if it exists")
    add("show", _show, "list what a checkpoint holds").add_argument("path", help=_PATH)
    add("verify", _verify, "check every checksum").add_argument("path", help="a whole run, or one checkpoint")
    command = add("diff", _diff, "list what differs between two checkpoints")
    command.add_argument("first", help=_PATH)
    command.add_argument("second", help="the same")
    command = add("export", _export, "write one object, or one tree of arrays, as a file that other tools read")
    command.add_argument("path", help=_PATH)
    command.add_argument("object", help="its name, as `show` lists it")
    command.add_argument("file", help=f"ends in one of {', '.join(endings())}")
    command.add_argument("--force", action="store_true", help="replace the file if it exists")
    command = add("copy", _copy, "copy a checkpoint out of its run, with the files that it shares with others")
    command.add_argument("path", help=_PATH)
    command.add_argument("folder", help="a new folder, or a copy of it that lacks those files; a path or a URL")
    command = add("rollback", _rollback, "go back to an earlier checkpoint; later ones are set aside, not deleted")
    command.add_argument("run", help="the run's directory or URL")
    command.add_argument(
        "checkpoint",
        nargs="?",
        help="its name or number, or `good` for the last with finite weights (default: the one before the newest)",
    )
    command = add("help", _help, "explain a warning or an error: why it came, and what to do")
    command.add_argument("page", nargs="?", help="the name that the message gives (default: list them all)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run_command(arguments))
    except (ResumeError, BadOption, OSError, ImportError) as error:
        print(f"resumable: {_CONTROL.sub(' ', str(error))}", file=sys.stderr)
    except MALFORMED as error:
        print(f"resumable: a file of the run is malformed: {error!r}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
