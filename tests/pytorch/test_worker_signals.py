"""A loader's workers outlive a signal to the whole job, and are otherwise as they would be unwrapped."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch.utils.data import DataLoader

from harness import TRAINERS, Child, results
from resumable import Run, loop


@pytest.mark.parametrize(
    ("method", "name", "moment"),
    [("fork", "SIGUSR2", "step 0.2"), ("fork", "SIGUSR2", "validating"), ("forkserver", "SIGTERM", "validating")],
)
def test_a_signal_to_the_group_is_saved(tmp_path, method, name, moment):
    argv = [TRAINERS / "preempted.py", "short"]
    expected = results(Child(argv, tmp_path / "plain", "torch", unwrapped=True).wait().output)
    first = Child(argv, tmp_path, "torch", {"PAUSE": "0.2", "METHOD": method, "SIGNALS": name})
    first.wait_for(moment)
    helpers = psutil.Process(first.pid).children(recursive=True)
    os.killpg(first.pid, signal.Signals[name])
    assert first.wait(clean_up=False).code == 128 + signal.Signals[name], first.output
    assert not [it for it in psutil.wait_procs(helpers, timeout=3)[1] if it.status() != psutil.STATUS_ZOMBIE]
    second = Child(argv, tmp_path, "torch").wait()
    assert results(second.output) == expected and (first.output + second.output).count("step 0.") == 6


class Spawning:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            with subprocess.Popen(["sleep", "20"]) as child:
                child.terminate()
            return child.returncode
        if not (pid := os.fork()):
            time.sleep(20)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_dataset_can_terminate_what_it_starts():
    with Run("run"):
        assert [int(it) for it in loop(DataLoader(Spawning(), num_workers=1))] == [-signal.SIGTERM] * 2


def test_the_program_can_terminate_a_worker():
    with Run("run"):
        batches = iter(DataLoader(range(9), num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        worker.terminate()
        worker.join(20)
        assert not worker.is_alive()


def test_a_program_that_still_holds_workers_exits_in_silence():
    code = "import resumable as r, torch\nwith r.Run('run'): it = iter(torch.utils.data.DataLoader([1], num_workers=1))"
    done = subprocess.run([sys.executable, "-c", f"{code}; next(it)"], capture_output=True, timeout=60, text=True)
    assert done.returncode == 0 and "Error" not in done.stderr


@pytest.mark.parametrize("kind", ["lenient", "strict", "kept"])
def test_a_batch_whose_helper_process_the_signal_has_ended_is_not_trained_on(tmp_path, kind):
    argv = [TRAINERS / "decoding.py", kind]
    expected = results(Child(argv, tmp_path / "plain", "torch", unwrapped=True).wait().output)
    first = Child(argv, tmp_path, "torch", {"PAUSE": "0.4"})
    first.wait_for("step 1")
    time.sleep(0.15)
    os.killpg(first.pid, signal.SIGTERM)
    first.wait()
    second = Child(argv, tmp_path, "torch").wait()
    assert results(second.output) == expected
    if kind != "kept":
        assert first.code == 128 + signal.SIGTERM and "step 1" not in second.output, first.output


def test_workers_end_with_a_trainer_that_is_killed(tmp_path):
    trainer = Child([TRAINERS / "preempted.py"], tmp_path, "torch", {"PAUSE": "9"})
    trainer.wait_for("step 0.0")
    workers = psutil.Process(trainer.pid).children()
    os.kill(trainer.pid, signal.SIGKILL)
    assert trainer.wait(clean_up=False) and len(workers) == 2 + (sys.platform == "linux")  # and the witness
    assert not [it for it in psutil.wait_procs(workers, timeout=2)[1] if it.status() != psutil.STATUS_ZOMBIE]
