"""A script of twenty steps that saves after every fifth, and is killed for real in the fourteenth."""

import os
import signal
import textwrap
from pathlib import Path

from harness import Child

_SCRIPT = """
import contextlib, json, logging, os, shutil, subprocess, sys, threading, time
from pathlib import Path
import numpy as np
import resumable
os.makedirs("out", exist_ok=True)
{set_up}
options = dict(bar="none", background=False) | dict({options}) | eval(os.environ.get("OPTIONS", "{{}}"))
with resumable.Run(os.environ.get("RUN", "run"), **options):
    for epoch in resumable.loop(range(2), "epoch"):
{top}
        for i in resumable.loop(range(10 * epoch, 10 * epoch + 10), "train", save_every=5):
{body}
            os.write(1, b"<step>")
            if os.environ.get("DIE") == str(i):
                os.kill(os.getpid(), 9)
{end}
{after}
"""


def write(body, set_up="", top="pass", end="", after="", options="", folder="job"):
    parts = {"body": (body, 12), "top": (top, 8), "end": (end, 8), "set_up": (set_up, 0), "after": (after, 0)}
    parts = {name: textwrap.indent(textwrap.dedent(text), " " * depth) for name, (text, depth) in parts.items()}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train.py").write_text(_SCRIPT.format(options=options, **parts))


def go(folder="job", unwrapped=False, strict=True, imports="python", **env):
    child = Child(["train.py"], Path(folder).absolute(), imports, env=env, unwrapped=unwrapped, strict=strict).wait()
    child.steps = child.output.count("<step>")
    return child


def kill(folder="job", at=13, **more):
    child = go(folder, DIE=str(at), **more)
    assert child.code == -signal.SIGKILL, child.output
    return child


def tree(folder):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    return {path.relative_to(folder).as_posix(): content(path) for path in Path(folder).rglob("*")}


def unwrapped_tree(folder="job"):
    Path("plain").mkdir()
    Path("plain/train.py").write_text(Path(folder, "train.py").read_text())
    assert (child := go("plain", unwrapped=True)).code == 0, child.output
    return tree("plain/out")


def assert_goes_on_exactly(folder="job", steps=10, **env):
    child = go(folder, **env)
    assert (child.code, child.steps) == (0, steps), child.output
    assert tree(f"{folder}/out") == unwrapped_tree(folder)
    return child


def assert_refused(said, folder="job", **env):
    """And the script's files are as the refused launch found them."""
    before, child = tree(f"{folder}/out"), go(folder, **env)
    assert (child.code, child.steps) == (1, 0), child.output
    assert "ResumeError" in child.output and said in child.output, child.output
    assert tree(f"{folder}/out") == before
    return child.output.splitlines()[-1]
