"""A trainer over a writable memory map, which is killed for real."""

import ast
import os
import re
import signal
import textwrap
import time
from pathlib import Path

from harness import Child, results

_SCRIPT = """\
import os, sys, time, numpy as np, resumable
from resumable import loop
{set_up}
with resumable.Run(os.environ.get("RUN", "run"), bar="none", background=False, {options}):
    for epoch in loop(range(3), "epoch"):
        {top}
        for item in loop(range(4), "train", save_every=2):
            step = 4 * epoch + item
            print("step", step, flush=True)
{body}
            if str(step) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), 9)
print("result:", {result})
"""
#: What the code above the inner loop reads is in the result.
FILLING = {"top": "seen = float(data[:12].sum())", "body": "data[step] += seen + 1", "result": "data[:12].tolist()"}


class Trainer:
    def __init__(self, set_up, options="", imports="python", **parts):
        self.set_up, self.options, self.imports, self.parts = set_up, options, imports, FILLING | parts

    def write(self, folder):
        parts = self.parts | {"body": textwrap.indent(self.parts["body"], " " * 12)}
        script = Path(folder, "train.py").absolute()
        script.parent.mkdir(exist_ok=True)
        text = _SCRIPT.format(set_up=self.set_up, options=self.options, **parts)
        if not script.exists() or script.read_text() != text:
            script.write_text(text)
        return script

    def start(self, folder=".", strict=True, unwrapped=False, **env):
        script = self.write(folder)
        return Child([script], script.parent, self.imports, env, unwrapped, strict)

    def run(self, *arguments, **named):
        return self.start(*arguments, **named).wait()

    def kill_at(self, step, *arguments, **named):
        child = self.run(*arguments, KILL_AT=str(step), **named)
        assert child.code == -signal.SIGKILL, child.output
        time.sleep(0.05)  # no real process starts within a tick of the disk's clock, as a fork does
        return child.output

    def refusal(self, said, **named):
        child = self.run(strict=False, **named)
        assert child.code == 1 and re.search(f"ResumeError: .*{said}", child.output), child.output
        return child.output

    def assert_ends_exactly(self, first_step):
        resumed, plain = self.run(), self.run("plain", unwrapped=True)
        assert results(plain.output) and results(resumed.output) == results(plain.output), resumed.output
        assert re.findall(r"^step (\d+)", resumed.output, re.MULTILINE)[0] == str(first_step)
        assert data_in(".") == data_in("plain")


def data_in(folder):
    return {name: Path(folder, name).read_bytes() for name in os.listdir(folder) if name.endswith((".bin", ".npy"))}


def printed_ignore(output):
    return f"ignore={ast.literal_eval(re.findall(r'ignore=(.*?])', output)[-1])}"


def write_later(path, offset=0):
    """As another job does, well after the kill. Returns what the file then holds."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"theirs!!")
    os.utime(path, (time.time() + 2,) * 2)
    return Path(path).read_bytes()
