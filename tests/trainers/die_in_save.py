"""Runs plain.py, and is killed at the Nth file operation of the store."""

import os
import runpy
import sys
from pathlib import Path

left = int(sys.argv[1])


def on_event(event, arguments):
    global left
    is_file_operation = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.link")
    if is_file_operation and "ckpt-" in str(arguments[0]):
        left -= 1
        if not left:
            os.kill(os.getpid(), 9)


sys.addaudithook(on_event)
runpy.run_path(str(Path(__file__).with_name("plain.py")), run_name="__main__")
