"""The public names and their signatures. Programs depend on these for good: add, but never change."""

import inspect
import subprocess
import sys

import resumable
import resumable.adapter
import resumable.testing
from resumable._tools.cli import _parser


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(cls):
    return " ".join(sorted(name for name in {*vars(cls), *getattr(cls, "__annotations__", ())} if name[0] != "_"))


def test_names():
    assert " ".join(resumable.__all__) == (
        "Adapter Bar Checkpoint InexactWarning LogFile Loop Progress ResumeError Run SaveError Stateful Stopped "
        "Store checkpointed current cycle load loop show"
    )
    assert " ".join(resumable.testing.__all__) == "AdapterConformance Report drill"
    assert all(hasattr(resumable, name) for name in resumable.__all__)
    assert all(hasattr(resumable.adapter, name) for name in resumable.adapter.__all__)
    assert members(resumable.Run) == "id progress replaying resumed save snapshot"
    assert members(resumable.Loop) == (
        "elapsed eta index metrics name progress set_description set_postfix show step total write"
    )
    assert members(resumable.Progress) == "desc elapsed eta index label metrics name step text to_dict total"


def test_signatures():
    assert parameters(resumable.Run).partition(", signals=")[0] == (
        "(directory, state=None, *, discover=True, ignore=(), every='10min', keep=3, bar='auto', start_from=None, "
        "allow_inexact=False, background=True, max_time=None"
    )
    assert parameters(resumable.loop) == (
        "(iterable, name=None, *, save_every=None, stop_at=None, total=None, desc=None, **bar_options)"
    )
    assert parameters(resumable.show) == "(text=None, **metrics)"
    assert parameters(resumable.checkpointed) == "(directory, **options)"
    assert parameters(resumable.Checkpoint.restore) == "(self, objects=None, /, **named)"
    assert parameters(resumable.testing.drill).startswith("(command, *, steps=None, everywhere=False, cwd=None, say=")


def test_commands():
    commands = _parser()._subparsers._group_actions[0].choices
    flags = {name: " ".join(sorted(set(it._option_string_actions) - {"-h", "--help"})) for name, it in commands.items()}
    assert flags == {
        "drill": "--everywhere --json --steps",
        "status": "--json --watch",
        "show": "--json",
        "verify": "--json",
        "diff": "--json",
        "export": "--force --json",
        "copy": "--json",
        "rollback": "--json",
    }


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
