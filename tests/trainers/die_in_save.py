"""Runs plain.py, and is killed at the Nth file operation of the store."""

import os
import runpy
import sys
from pathlib import Path


def on_event(event, arguments, left=[int(sys.argv[1])]):  # noqa: B006 - in a global, the count would be saved
    is_file_operation = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.link")
    if is_file_operation and "ckpt-" in str(arguments[0]):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), 9)


sys.addaudithook(on_event)
runpy.run_path(str(Path(__file__).with_name("plain.py")), run_name="__main__")
