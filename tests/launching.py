"""Writes small scripts, and runs them by `python` or `resumable run` in interpreters of their own."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

STEPS = """
import os
def step_done():
    os.write(1, b"step\\n")
    if os.fstat(1).st_size == len("step\\n") * int(os.environ.get("KILL_AT", 0)):
        os.kill(os.getpid(), 9)
"""
QUICKLY = ["--every", "0", "--no-background"]


def write(name, text):
    Path("steps.py").write_text(STEPS)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def python(*words, **env):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | env
    with tempfile.TemporaryFile("w+") as output:
        done = subprocess.run([sys.executable, *words], env=env, stdout=output, stderr=subprocess.PIPE, text=True)
        output.seek(0)
        done.stdout = output.read()
    return done


def launch(*words, **env):
    return python("-m", "resumable", "run", *words, **env)
