"""The public surface. A line of `public_surface.txt` is changed or removed only with an upgrade step in the changelog.

A new name, or a new optional parameter at the end of a signature, needs only its line.
"""

import enum
import inspect
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import resumable
import resumable.adapter
import resumable.auto
import resumable.testing
from resumable._tools.cli import _parser

#: Of these classes, only the members that the reference lists are public.
DOCUMENTED = {
    "Store": "__init__ names snapshots read delete",
    "Checkpoint": "progress state variables restore rebuild name created",
}


def parameters(function):
    """Without annotations, which may be widened, and without defaults that differ from process to process."""
    signature = inspect.signature(function)
    bare = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
    bare = [it.replace(default=...) if callable(it.default) and it.default is not it.empty else it for it in bare]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def lines_of(name, value):
    if not isinstance(value, type):
        is_ours = inspect.isfunction(value) and value.__module__.startswith("resumable")
        yield name + (parameters(value) if is_ours else f" = {value!r}" if isinstance(value, enum.Enum | bool) else "")
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("resumable")]
    bases = [base.__name__ for base in value.__mro__[1:] if base in ours or issubclass(base, BaseException)]
    yield f"class {name}: {' '.join(base for base in bases if base[0] != '_')}".rstrip(": ")
    members = {it for base in ours for it in (*vars(base), *vars(base).get("__annotations__", ()))}
    members = DOCUMENTED[name].split() if name in DOCUMENTED else members
    special = {"__init__", "__enter__", "__iter__", "__len__", "__fspath__"}
    for member in sorted(it for it in members if it[0] != "_" or it in special):
        found = getattr(value, member, None)
        yield from [f"{name}.{member}"] if isinstance(found, type) else lines_of(f"{name}.{member}", found)


def surface():
    for module in (resumable, resumable.adapter, resumable.auto, resumable.testing):
        for name in dir(module) if module is resumable else module.__all__:
            value, prefix = getattr(module, name), module.__name__.partition(".")[2]
            is_repeated = prefix and getattr(resumable, name, None) is value
            yield from [f"{prefix}.{name}"] if is_repeated else lines_of(f"{prefix}.{name}".lstrip("."), value)
    parser = _parser()
    for name, command in {"": parser, **parser._subparsers._group_actions[0].choices}.items():
        places = [it.dest + "?" * (it.nargs == "?") for it in command._actions if name and not it.option_strings]
        yield " ".join(["$ resumable", name, *places]).strip()
        yield from (f"$ resumable {name} {flag}".replace("  ", " ") for flag in command._option_string_actions)
    points = distribution("resumable-training").entry_points
    yield from (f"[{it.group}] {it.name}" for it in points if it.group != "resumable.adapters")


def test_the_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert sorted(surface()) == sorted(pinned)


def test_a_star_import_leaves_a_scripts_own_tqdm_alone():
    names = {"tqdm": "the script's"}
    exec("from resumable import *", names)
    assert names["tqdm"] == "the script's" and set(dir(resumable)) - set(names) == {"trange"}


def test_importing_and_running_load_no_framework_and_no_bar_library():
    code = (
        "import sys, resumable as r\nwith r.Run('run'):\n for _ in r.loop([1]): pass\n"
        "print(sorted({'torch', 'tensorflow', 'keras', 'tqdm', 'rich', 'progress', 'fsspec'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_framework_whose_import_is_blocked_is_not_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with resumable.Run("run"):
        for step in resumable.loop(range(3)):
            total = step + 1
    assert resumable.load("run").variables["total"] == total == 3
