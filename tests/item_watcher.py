"""Lists the items that a trainer's loops hand out, and stops it at one, without the library's knowledge.

The drill's probe awaits each save and turns the fast path off. This watches from a trace function instead, and
uses only the public API, so the trainer takes the path that a user's does.
"""

import json
import os
import signal
import sys
import time
from dis import opname
from pathlib import Path

import resumable
from resumable._files.hearing.hearing import unheard

#: Holds a plan: the file to `log` to, and perhaps the items to `save_after` and `kill_at`, or to `terminate_at`.
VARIABLE = "ITEM_WATCHER"


def _is_asked_by_a_for_statement(frame):
    caller = frame.f_back
    if caller is None or caller.f_globals.get("__name__", "").startswith("resumable"):
        return False
    operations = (opname[code] for code in caller.f_code.co_code[caller.f_lasti :: 2])
    return next(name for name in operations if name != "EXTENDED_ARG") == "FOR_ITER"


def _checkpoints():
    # Not `rglob`, which raises if the writing thread removes a folder meanwhile.
    folders = (Path(folder, name) for folder, names, _ in os.walk(".") for name in names if name.startswith("ckpt-"))
    return {path for path in folders if not {"snapshots", "log-origins"} & set(path.parts)}


class ItemWatcher:
    """An item is named by the number of its run and then the open loops, as in `(0, "epoch 2", "train 0")`."""

    def __init__(self, plan):
        self._plan, self._runs, self._older_checkpoints = plan, [], set()

    def on_call(self, frame, event, argument):
        if not str(frame.f_globals.get("__name__")).startswith("resumable.") or not _is_asked_by_a_for_statement(frame):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame, event, item):
        if event == "return" and item is not None and _is_asked_by_a_for_statement(frame):
            self._on_item()
        return self._on_event

    def _on_item(self):
        try:
            run = resumable.current()
        except RuntimeError:  # a loop outside any run is only a bar
            return
        if run not in self._runs:
            self._runs.append(run)
        item = [self._runs.index(run), *(f"{loop.name} {loop.index}" for loop in run.progress)]
        with unheard(), open(self._plan["log"], "ab") as file:  # or a resume would cut it back
            file.write(f"{json.dumps(item)}\n".encode())
        if item == self._plan.get("save_after"):
            self._older_checkpoints = _checkpoints()
            run.save()
        if item == self._plan.get("terminate_at"):
            os.kill(os.getpid(), signal.SIGTERM)
        if item == self._plan.get("kill_at"):
            self._wait_for_the_save()
            os.kill(os.getpid(), signal.SIGKILL)

    def _wait_for_the_save(self):
        deadline = time.monotonic() + 60
        while not any((path / "manifest.json").exists() for path in _checkpoints() - self._older_checkpoints):
            assert time.monotonic() < deadline, "the save that was asked for was never committed"
            time.sleep(0.002)


def start_if_planned():
    if VARIABLE in os.environ:
        sys.settrace(ItemWatcher(json.loads(os.environ[VARIABLE])).on_call)
