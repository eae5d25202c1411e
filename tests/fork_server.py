"""Imports the modules named in its arguments once, then runs each requested script in a forked child."""

import gc
import importlib
import json
import multiprocessing.util
import os
import runpy
import signal
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import item_watcher
import resumable
from resumable._plugins import adapters
from resumable._system.entry_points import registered


def run(request):
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_module = request["argv"][0] == "-m"
    sys.argv = request["argv"][is_module:]
    sys.path[0] = os.getcwd() if is_module else str(Path(sys.argv[0]).parent)
    if "PYTHONPATH" in request["env"]:
        sys.path[1:1] = request["env"]["PYTHONPATH"].split(os.pathsep)
    if request["spares_fsync"]:
        os.fsync = os.fstat
    if request["strict"]:
        warnings.simplefilter("error", resumable.InexactWarning)
    if request["unwrapped"]:
        del sys.modules["resumable"]
        sys.path.insert(0, str(Path(__file__).with_name("unwrapped")))
    item_watcher.start_if_planned()
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve():
    for module in [
        *sys.argv[1:],
        "resumable._run",
        "resumable._discovery.frames",
        "resumable._probe.agent",
        "resumable._tools.cli",
        "resumable_adapters.bars.log",
        "resumable_adapters.bars.tqdm",
        "filelock",
        "pytimeparse2",
        "numpy.random",
        "tqdm",
        "wcwidth",
    ]:
        with redirect_stdout(sys.stderr):  # the answers go there
            importlib.import_module(module)
    adapters()
    registered("bars")
    gc.collect()
    gc.freeze()  # or each child would copy the whole heap as it collects
    for line in sys.stdin:
        request = json.loads(line)
        if "wait" in request:
            print(os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1]), flush=True)
        elif child := os.fork():
            print(child, flush=True)
        else:
            code = run(request)
            multiprocessing.util._exit_function()  # as at a real exit, which ends a loader's workers
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code if isinstance(code, int) else 1)


if __name__ == "__main__":
    serve()
