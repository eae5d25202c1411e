import errno
import fcntl
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import resumable
from harness import TRAINERS, Child, Crash, orphans, results
from resumable import ResumeError, Run, SaveError, Stopped, Store, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.format import tensor_files

PLAIN = TRAINERS / "plain.py"


@pytest.fixture
def unbroken(tmp_path):
    child = Child([PLAIN], tmp_path / "unbroken", unwrapped=True).wait()
    return results(child.output), (tmp_path / "unbroken/steps.csv").read_text()


def finish(folder, env=None):
    child = Child([PLAIN], folder, env=env).wait()
    assert child.code == 0, child.output
    return child, (results(child.output), (folder / "steps.csv").read_text())


def steps(child):
    return [line for line in child.output.splitlines() if line.startswith("step ")]


@pytest.mark.parametrize("links", [{}, {"NO_LINKS": "1"}], ids=["links", "no links"])
def test_a_kill_at_each_file_operation_of_a_save_and_a_prune(tmp_path, links):
    env = {"OPTIONS": json.dumps({"keep": 1}), "SAVE_EVERY": "7", "FROZEN": "1"} | links
    plain = Child([PLAIN], tmp_path / "unbroken", env=env, unwrapped=True).wait()
    unbroken = results(plain.output), (tmp_path / "unbroken/steps.csv").read_text()
    for operation in count(1):
        folder = tmp_path / str(operation)
        killed = Child([TRAINERS / "die_in_save.py", operation], folder, env=env).wait()
        if killed.code == 0:
            break
        had_checkpoint = any(folder.glob("run/ckpt-*/manifest.json"))
        child, outcome = finish(folder, env)
        assert outcome == unbroken, operation
        assert (len(steps(child)) < 12) == had_checkpoint and "damaged" not in child.output
        assert not orphans(folder / "run") and resumable.load(folder / "run"), operation
    assert operation > 40


def train(crash_at=None, **options):
    weights, done = np.zeros(100), []
    with Run("run", ignore=["crash_at", "options"], **options):
        for item in loop(range(6), save_every=1):
            if item == crash_at:
                raise Crash
            weights += item
            done.append(crash_at)
    return weights[0], done


def crashed(**options):
    with pytest.raises(Crash):
        train(4, **options)


def flip(path, place=-5):
    """Two bytes, since one would be mended."""
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    data[place + 1] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped data": lambda folder: flip(folder / "@rest.safetensors"),
    "flipped header": lambda folder: flip(folder / "@rest.safetensors", 12),
    "flipped manifest": lambda folder: flip(folder / "manifest.json", 300),
    "cut data": lambda folder: os.truncate(folder / "@rest.safetensors", 100),
    "cut manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "missing data": lambda folder: (folder / "@rest.safetensors").unlink(),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_newest_falls_back_and_sets_it_aside(tmp_path, damage):
    crashed()
    DAMAGE[damage](tmp_path / "run/ckpt-00000004")
    with pytest.warns(UserWarning, match="ckpt-00000004: .*resuming from ckpt-00000003"):
        assert train() == (15, [4, 4, 4, None, None, None])
    assert any((tmp_path / "run/set-aside/ckpt-00000004-damaged").iterdir())


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_all_is_an_error_every_time(tmp_path, damage):
    crashed()
    for folder in tmp_path.glob("run/ckpt-*"):
        DAMAGE[damage](folder)
    for _ in range(2):
        with pytest.raises(ResumeError, match="no checkpoint is whole"):
            train()
    assert len(list(tmp_path.glob("run/ckpt-*"))) == 3


@pytest.fixture
def disk_full(monkeypatch):
    """Real writes to /dev/full, for as many attempts as the list holds."""
    failures, write = [], tensor_files.write_arrays

    def write_arrays(*given):
        if failures and failures.pop():
            with open("/dev/full", "wb", buffering=0) as full:
                full.write(b"x")
        return write(*given)

    monkeypatch.setattr(tensor_files, "write_arrays", write_arrays)
    return failures


def test_a_write_that_must_succeed_is_retried_and_then_an_error(tmp_path, disk_full):
    disk_full.extend([True, True])
    crashed(background=False, keep=1)
    assert not disk_full and resumable.load("run").progress[0].index == 4
    before = {path: path.read_bytes() for path in tmp_path.glob("run/ckpt-*/*")}
    disk_full.extend([True] * 99)
    with pytest.raises(SaveError, match=r"could not write to .*run: .*No space left"):
        train(background=False, keep=1)
    assert {path: path.read_bytes() for path in tmp_path.glob("run/ckpt-*/*")} == before


def test_a_held_back_writer_writes_the_state_of_the_save_point(monkeypatch):
    gate, write = threading.Event(), tensor_files.write_arrays
    monkeypatch.setattr(tensor_files, "write_arrays", lambda *given: gate.wait() and write(*given))
    weights, history = np.zeros(1 << 16), []
    with pytest.raises(Crash), Run("run") as run:
        for item in loop(range(9)):
            weights += 1
            history.append(item)
            if item == 1:
                run.save()
            if item == 4:
                gate.set()
                raise Crash
    saved = resumable.load("run").variables
    assert set(saved["weights"]) == {2} and saved["history"] == [0, 1]


def test_a_second_writer_is_refused_and_a_restart_after_a_kill_is_not(tmp_path, unbroken):
    first = Child([PLAIN], tmp_path, env={"PAUSE": "30"})
    first.wait_for("step 0.0")
    with pytest.raises(ResumeError, match=f"being written by process {first.pid} on"), Run(tmp_path / "run"):
        pass
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    assert finish(tmp_path)[1] == unbroken


def test_saves_succeed_on_a_poor_file_system(monkeypatch):
    fsync, replace, refusals = os.fsync, os.replace, [PermissionError(errno.EACCES, "in use")]

    def refuse(number):
        def refusing(*arguments):
            raise OSError(number, os.strerror(number))

        return refusing

    def replace_but_once(source, target):
        if refusals and "ckpt-" in str(target):
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(
        os, "fsync", lambda fd: (refuse(errno.EINVAL) if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync)(fd)
    )
    monkeypatch.setattr(os, "replace", replace_but_once)
    monkeypatch.setattr(os, "symlink", refuse(errno.EPERM))
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    crashed()
    assert train() == (15, [4, 4, 4, 4, None, None]) and not refusals


def test_no_sigusr1():
    code = "import signal; del signal.SIGUSR1\nimport resumable as r\nwith r.Run('run'):\n for _ in r.loop([1]): pass"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Store("run").names() == ["ckpt-00000001"]


def test_files_follow_the_umask_and_strangers_are_never_deleted(tmp_path):
    before = os.umask(0o027)
    try:
        crashed()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("run/ckpt-*/*")} == {0o640}
    (tmp_path / "run/ckpt-00000002/mine.safetensors").write_text("mine")
    (tmp_path / "run/20260101").mkdir()
    train()
    assert [path.read_text() for path in tmp_path.rglob("mine.*")] == ["mine"] and (tmp_path / "run/20260101").exists()


def test_a_checkpoint_copied_by_hand_loads(tmp_path):
    crashed()
    shutil.copytree(tmp_path / "run/ckpt-00000003", tmp_path / "elsewhere")
    assert resumable.load("elsewhere").variables["done"] == [4, 4, 4]


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("die_at", ["0.1", "1.3"])
def test_a_log_killed_mid_row_has_each_step_once(tmp_path, unbroken, mode, die_at):
    env = {"MODE": mode, "SAVE_EVERY": "5", "OPTIONS": '{"background": false}'}
    assert Child([PLAIN], tmp_path, env=env | {"DIE_AT": die_at}).wait().code == -9
    assert finish(tmp_path, env)[1] == unbroken
    if mode == "a":
        assert "half a ro" in (tmp_path / "run/set-aside/files-1/steps.csv~").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_the_rerun_goes_on_at_the_first_unfinished_item(tmp_path, unbroken, number):
    first = Child([PLAIN], tmp_path, env={"PAUSE": "0.1"})
    first.wait_for("step 1.1")
    os.kill(first.pid, number)
    assert first.wait().code == 128 + number
    assert f"{number.name}: saved and stopped at epoch 1/3" in first.output and "Run the same command" in first.output
    second, outcome = finish(tmp_path)
    assert outcome == unbroken and len(steps(first) + steps(second)) == 12


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    child = Child([PLAIN], tmp_path, env={"PAUSE": "100"})
    child.wait_for("step 0.0")
    os.kill(child.pid, signal.SIGINT)
    time.sleep(0.3)
    os.kill(child.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in child.wait().output


def test_the_users_handler_still_runs_and_is_put_back():
    calls = []

    def own(number, frame):
        calls.append(number)

    before, on_interrupt = signal.signal(signal.SIGUSR1, own), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(Stopped) as stop, Run("run"):
            for _ in loop(range(5)):
                signal.raise_signal(signal.SIGUSR1)
        assert signal.getsignal(signal.SIGUSR1) is own and signal.getsignal(signal.SIGINT) is on_interrupt
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (calls, stop.value.code) == ([signal.SIGUSR1], 128 + signal.SIGUSR1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("resumable")]


def test_max_time_saves_and_stops():
    with pytest.raises(Stopped) as stop, Run("run", max_time="0.3s"):
        for item in loop(range(10**6)):
            time.sleep(0.01)
    assert stop.value.code == 124 and resumable.load("run").progress[0].index == item + 1


def test_a_signal_in_unwrapped_code_says_what_it_waits_for_and_a_second_one_stops(caplog):
    with pytest.raises(Stopped) as stop, Run("run", background=False):
        for epoch in loop(range(3), "epoch", save_every=1):
            if epoch == 1:
                signal.raise_signal(signal.SIGTERM)
                assert "SIGTERM: waiting to save before the next item of epoch" in caplog.text
                signal.raise_signal(signal.SIGTERM)  # as from a launcher, which passes it on
                time.sleep(0.3)
                signal.raise_signal(signal.SIGUSR1)  # another signal is no impatience
                signal.raise_signal(signal.SIGTERM)
                pytest.fail("the second signal was ignored")
    assert stop.value.code == 128 + signal.SIGTERM
    assert "stopped. A rerun does everything again from epoch 1/3" in caplog.text


def test_a_signal_after_a_break_writes_the_final_snapshot_and_says_what_a_rerun_redoes(caplog):
    with pytest.raises(Stopped), Run("run"):
        total = 0
        for item in loop(range(9), "step", save_every=2):
            total += item
            if item == 3:
                break
        signal.raise_signal(signal.SIGTERM)
        print(total)
    assert resumable.load("run/snapshots/final").variables["total"] == 6
    assert "in the snapshot 'final'. A rerun does everything again from step 2/9" in caplog.text


@pytest.mark.parametrize("habit", ["a flag that its own handler sets", "a bare except"])
def test_a_programs_own_way_with_signals_does_not_get_into_the_checkpoint(habit):
    def train(is_signalled):
        flags, seen = [], []
        before = signal.signal(signal.SIGTERM, lambda *_: flags.append("stop"))
        try:
            with Run("run"):
                for epoch in loop(range(2)):
                    with suppress(*[BaseException] * (habit == "a bare except")):
                        for step in loop(range(3)):
                            if is_signalled and (epoch, step) == (0, 0):
                                signal.raise_signal(signal.SIGTERM)
                            seen.append((epoch, step))
                    if flags:
                        break
        finally:
            signal.signal(signal.SIGTERM, before)
        return seen

    with pytest.raises(Stopped):
        train(True)
    forget_earlier_runs()
    assert train(False) == [(epoch, step) for epoch in range(2) for step in range(3)]
