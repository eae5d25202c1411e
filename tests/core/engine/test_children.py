"""A signal to the whole job neither hangs a step that waits for a child, nor saves the child's death as a result."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import resumable
from harness import TRAINERS, Child, results, wait_until
from resumable import Run, Stopped, loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
KINDS = ["subprocess", "system", "process", "graceful", "pool", "joined pool", "new pool", "executor"]


def living_in(group):
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def waiting_in_step_3(kind, **env):
    Path("hold").touch()
    trainer = Child([TRAINERS / "with_children.py", kind], Path.cwd(), env=env)
    trainer.wait_for("waiting")
    # CPython misses a signal that comes in the instant before it blocks on a lock, until that wait ends.
    wait_until(lambda: psutil.Process(trainer.pid).status() == psutil.STATUS_SLEEPING)
    time.sleep(0.1)
    return trainer


def assert_goes_on_from(step, kind, trainer, number):
    try:
        wait_until(lambda: trainer.has_ended, lambda: trainer.output, 30)
        wait_until(lambda: not living_in(trainer.pid), lambda: living_in(trainer.pid), 10)
    finally:
        os.killpg(trainer.pid, signal.SIGKILL)
    assert trainer.wait().code in (128 + number, -number), trainer.output
    assert resumable.load("run").progress[0].index == step, trainer.output
    Path("hold").unlink(missing_ok=True)
    rerun = Child([TRAINERS / "with_children.py", kind], Path.cwd()).wait()
    assert results(rerun.output) == ["result: [0, 1, 2, 3, 4, 5]"] and rerun.output.count("step ") == 6 - step


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in KINDS for name in ("SIGTERM", "SIGINT")]
    + [("system", "SIGUSR1"), ("pool", "SIGUSR1"), ("forkserver pool", "SIGINT"), ("forkserver pool", "SIGTERM")],
)
def test_a_signal_to_the_group_stops_at_the_last_checkpoint(kind, name):
    trainer, number = waiting_in_step_3(kind), signal.Signals[name]
    os.killpg(trainer.pid, number)
    assert_goes_on_from(2, kind, trainer, number)
    assert "has also reached a process" in trainer.output


@pytest.mark.parametrize("kind", ["subprocess", "pool"])
def test_a_signal_to_one_process_after_another_is_the_same(kind):
    trainer = waiting_in_step_3(kind)
    for process in [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert_goes_on_from(2, kind, trainer, signal.SIGTERM)


@pytest.mark.parametrize("kind", ["subprocess", "system", "pool", "executor"])
def test_a_signal_to_the_program_alone_waits_for_the_child_and_saves(kind):
    trainer = waiting_in_step_3(kind, SAVE_EVERY="99")
    os.kill(trainer.pid, signal.SIGTERM)
    Path("hold").unlink()
    assert_goes_on_from(4, kind, trainer, signal.SIGTERM)


def test_a_child_that_ignores_the_signal_is_waited_for_and_saved():
    trainer = waiting_in_step_3("deaf", SAVE_EVERY="99")
    os.killpg(trainer.pid, signal.SIGTERM)
    trainer.wait_for("waiting to save")
    Path("hold").unlink()
    assert_goes_on_from(4, "deaf", trainer, signal.SIGTERM)


def test_a_program_without_children_saves_on_a_signal_to_the_group(tmp_path):
    trainer = Child([TRAINERS / "plain.py"], tmp_path, env={"PAUSE": "0.2"})
    trainer.wait_for("step 0.1")
    os.killpg(trainer.pid, signal.SIGTERM)
    assert "saved and stopped" in trainer.wait().output


def test_the_program_can_terminate_its_children_and_still_saves_on_a_signal():
    before = psutil.Process().children()
    with pytest.raises(Stopped), Run("run", {"codes": (codes := [])}, discover=False):
        for step in loop(range(4)):
            with subprocess.Popen(["sleep", "60"]) as child:
                child.terminate()
            codes.append(child.returncode)
            if step == 1:
                signal.raise_signal(signal.SIGTERM)
    assert resumable.load("run").variables["codes"] == [-signal.SIGTERM] * 2
    assert psutil.Process().children() == before


def run_alone(body):
    code = "import os, psutil, resumable\nwith resumable.Run('run', {}, discover=False):\n"
    code += f" for _ in resumable.loop([1, 2]):\n{body}"
    return subprocess.run([sys.executable, "-c", code], timeout=60, start_new_session=True).returncode


def test_waiting_until_no_child_is_left_ends():
    assert run_alone("  try:\n   while True: os.wait()\n  except ChildProcessError: pass") == 0


def test_a_program_that_ends_all_its_children_goes_on():
    assert run_alone("  for it in psutil.Process().children(): it.terminate(), it.wait()") == 0


def test_a_pool_still_works_after_ctrl_c_as_a_notebook_needs():
    code = """if True:
        import multiprocessing, os, resumable
        pool = multiprocessing.get_context("fork").Pool(2)
        try:
            with resumable.Run("run", {}, discover=False):
                for _ in resumable.loop([1, 2]):
                    pool.apply(os.killpg, [os.getpid(), 2])
        except KeyboardInterrupt:
            print("result:", pool.map(abs, [-1, -2]))
    """
    done = subprocess.run([sys.executable, "-c", code], timeout=60, start_new_session=True, capture_output=True)
    assert results(done.stdout.decode()) == ["result: [1, 2]"], done.stderr


def test_the_death_of_a_frameworks_own_helper_does_not_cost_the_save():
    code = """if True:
        import os, signal, resumable
        from multiprocessing import resource_tracker
        resource_tracker.ensure_running()
        with resumable.Run("run", {}, discover=False):
            for step in resumable.loop(range(3)):
                os.killpg(os.getpid(), signal.SIGUSR1)
    """
    done = subprocess.run([sys.executable, "-c", code], timeout=60, start_new_session=True, capture_output=True)
    assert b"saved and stopped at loop 1/3" in done.stderr
