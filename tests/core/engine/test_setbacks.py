"""Bad disks and bad weights do not end a run, and do not cost it its last good checkpoint."""

import errno
import fcntl
import json
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import resumable
from harness import TRAINERS, Child, Crash, can_isolate, on_small_disk, orphans, results, wait_until
from resumable import InexactWarning, ResumeError, Run, SaveError, Stopped, Store, loop
from resumable._engine.shared import setbacks
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._state.builtin.ndarrays import NumpyArray
from resumable._storage.format import format, tensor_files
from resumable._tools.cli import main

needs_a_disk = pytest.mark.skipif(not can_isolate(), reason="needs `unshare`, to mount a small disk")


def train(between=lambda step: None, crash_at=None, steps=6, save_every=1, directory="run", **options):
    """Each save has ended before `between` is called. Returns the weights, and the steps that were taken."""
    forget_earlier_runs()
    weights, mask, taken = np.zeros(9000), np.triu(np.full((3, 3), -np.inf), 1), []
    run = Run(directory, {"mask": mask}, ignore=["between", "taken", "crash_at", "left"], bar="none", **options)
    with pytest.raises(Crash) if crash_at else nullcontext(), run:
        for step in loop(range(steps), save_every=save_every):
            wait_until(lambda: not run._job.engine.saver.writer.is_busy)
            if step == crash_at:
                raise Crash
            weights += step + (between(step) or 0)
            taken.append(step)
    return weights[0], taken


class Disk:
    is_full, attempts = False, 0


@pytest.fixture
def disk(monkeypatch):
    write, disk = tensor_files.write_arrays, Disk()

    def write_arrays(*given):
        disk.attempts += disk.is_full
        return Path("/dev/full").write_bytes(b"x") if disk.is_full else write(*given)

    monkeypatch.setattr(tensor_files, "write_arrays", write_arrays)
    monkeypatch.setattr("resumable._storage.writing.writer.PAUSES", (0.01, 0.01))
    return disk


def test_saves_that_fail_for_a_while_are_one_warning_at_the_users_line(disk, caplog):
    with pytest.warns(RuntimeWarning, match="a save failed: .*No space left") as told:
        assert train(lambda step: setattr(disk, "is_full", step in (1, 2, 3))) == (15, list(range(6)))
    assert [it.filename for it in told] == [__file__] and caplog.text.count("saves work again") == 1
    assert resumable.load("run").progress[0].index == 6 and not orphans(Path("run"))


def test_a_failed_save_is_tried_again_ever_less_often_and_then_is_an_error(disk, monkeypatch):
    monkeypatch.setattr(setbacks, "FIRST_PAUSE", 0.1)
    monkeypatch.setattr(setbacks, "PATIENCE", 1.0)
    disk.is_full, began = True, time.monotonic()
    with pytest.warns(RuntimeWarning), pytest.raises(SaveError, match="No space left"):
        train(lambda step: time.sleep(0.005), steps=10**5, save_every=None, every="0.01s")
    assert time.monotonic() - began > 1 and 6 <= disk.attempts <= 13


ASKED_FOR = {
    "run.save()": {"between": lambda step: resumable.current().save()},
    "a snapshot": {"between": lambda step: resumable.current().snapshot("best")},
    "a stop": {"between": lambda step: signal.raise_signal(signal.SIGTERM)},
    "the end": {"steps": 2, "crash_at": None},
    "background=False": {"save_every": 1, "background": False},
}


@pytest.mark.parametrize("save", ASKED_FOR)
def test_a_save_that_was_asked_for_is_an_error_at_once(disk, save):
    disk.is_full = True
    with pytest.raises(SaveError, match=r"could not write to .*run: .*No space left"):
        train(**{"save_every": None, "crash_at": 3} | ASKED_FOR[save])


@pytest.mark.parametrize("function", ["listdir", "replace", "fsync", "unlink", "mkdir"])
def test_any_one_failure_of_the_file_system_goes_unnoticed(monkeypatch, function):
    stock, left = getattr(os, function), [0]

    def failing(*given, **options):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(errno.EIO, "a hiccup")
        return stock(*given, **options)

    monkeypatch.setattr("resumable._storage.writing.writer.PAUSES", (0, 0))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(os, function, failing)
    for call in range(1, 10**4, 5 if function == "listdir" else 2 if function == "fsync" else 1):
        left[0] = call
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train(crash_at=2, steps=3, directory=f"run-{call}", keep=1)
            assert train(steps=3, directory=f"run-{call}", keep=1) == (3, [2]), call
        if left[0] > 0:
            break
    assert call > 3


@needs_a_disk
def test_a_run_on_a_disk_that_is_full_a_third_of_the_time_finishes_exactly():
    output = on_small_disk("6m", "flapping", 0.7)
    assert len(results(output)) == 2 and len(set(results(output))) == 1, output
    assert "a save failed" in output and output.rstrip().endswith("True")


@needs_a_disk
def test_a_save_gets_the_space_of_a_removed_file_that_the_journal_holds():
    output = on_small_disk("3600k", "scratch")
    assert len(results(output)) == 2 and len(set(results(output))) == 1, output


@needs_a_disk
def test_status_tells_of_a_full_disk():
    output = on_small_disk("4m", "status")
    assert "the last save failed: could not write" in output and len(set(results(output))) == 1, output


@needs_a_disk
def test_with_room_for_only_the_kept_checkpoints_the_oldest_goes_first_but_never_the_only_one():
    output = on_small_disk("4m", 3)
    assert output.count(" ckpt-") == 3 and output.rstrip().endswith("True") and "failed" not in output, output
    output = on_small_disk("2m", 1)
    assert "SaveError" in output and "left: ckpt-00000001/manifest.json" in output, output


def test_no_room_is_made_by_deleting_the_only_whole_checkpoint(disk):
    def damage_the_newest(step):
        if step == 2:
            os.truncate("run/ckpt-00000002/@rest.safetensors", 9)
            disk.is_full = True

    with pytest.warns(RuntimeWarning):
        train(damage_the_newest, crash_at=4, keep=2)
    assert resumable.load("run").name == "ckpt-00000001"


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("background", [True, False])
def test_the_last_finite_checkpoint_stays_and_can_be_gone_back_to(capsys, bad, background):
    with pytest.warns(RuntimeWarning, match=r"ckpt-00000003 are not finite: weights\. .*ckpt-00000002, is") as told:
        train(lambda step: bad if step == 2 else 0, crash_at=6, steps=9, keep=2, background=background)
    assert len(told) == 1 and [name[-1] for name in Store("run").names()] == ["2", "5", "6"]
    with pytest.warns(RuntimeWarning, match="ckpt-00000006 are not finite") as told:
        assert train(crash_at=8, steps=9, keep=2, background=background)[1] == [6, 7]
    assert len(told) == 1 and main(["status", "run"]) == 0
    assert ["NOT FINITE" in line for line in capsys.readouterr().out.splitlines()[-3:]] == [False, True, True]
    assert main(shlex.split(re.search(r"with: resumable (.*) \(See", str(told[0].message))[1])) == 0
    assert train(steps=4) == (6, [2, 3])


def test_what_set_up_left_in_a_buffer_is_no_alarm_after_a_resume(recwarn):
    def fill(left_in_memory, crash_at=None):
        forget_earlier_runs()
        buffer = np.full(9, left_in_memory)  # as from `np.empty`
        with Run("run", background=False):
            for step in loop(range(4), save_every=1):
                if step == crash_at:
                    raise Crash
                buffer[step] = step

    with pytest.raises(Crash):
        fill(np.nan, crash_at=2)
    fill(0.0)
    assert not recwarn.list and not any(Store("run").manifest(name).non_finite for name in Store("run").names())


def test_there_may_be_no_good_checkpoint_to_go_back_to(capsys):
    with pytest.warns(RuntimeWarning, match="has no finite checkpoint"):
        train(lambda step: np.nan, keep=1)
    assert len(Store("run").names()) == 1 and main(["rollback", "run", "good"]) == 2
    assert "no checkpoint with finite weights" in capsys.readouterr().err


@pytest.mark.usefixtures("without_sources")
def test_the_last_exact_checkpoint_stays():
    with pytest.warns(InexactWarning), Run("run", keep=1, background=False):
        for step in loop(range(6), save_every=1):
            if step == 2:
                numbers = (number for number in range(9))
            if step > 2:
                next(numbers)
    assert [name[-1] for name in Store("run").names()] == ["2", "7"]
    assert main(["rollback", "run", "good"]) == 0 and len(Store("run").names()) == 2  # the newest is finite


@given(st.sampled_from(["f2", "f4", "f8"]), st.lists(st.floats(width=16), max_size=9))
def test_what_is_not_finite_is_told_from_the_bits(dtype, values):
    array = np.array([*values, np.finfo(dtype).max, np.finfo(dtype).min], dtype)
    expected = {kind for kind, is_it in (("nan", np.isnan), ("inf", np.isinf)) if is_it(array).any()}
    assert NumpyArray(array).non_finite() == NumpyArray(-array).non_finite() == expected


def test_a_forked_child_that_exits_leaves_the_run_alone(tmp_path):
    Path("forks.py").write_text(
        "import os, sys, resumable\n"
        "from resumable._tools.cli import main\n"
        "with resumable.Run('run'):\n"
        "    for step in resumable.loop(range(2)):\n"
        "        if not os.fork():\n"
        "            with resumable.Run(f'own-{step}'): pass\n"
        "            sys.exit(0)\n"
        "        assert os.wait()[1] == 0 and not os.path.exists('run/snapshots')\n"
        "        main(['status', 'run'])\n"
    )
    assert subprocess.check_output([sys.executable, "forks.py"], text=True).count("run: running (process") == 2
    assert len(Store("run").names()) == 1


def test_a_job_whose_directory_is_deleted_and_used_by_another_stops(tmp_path):
    old = Child([TRAINERS / "plain.py"], tmp_path, env={"PAUSE": "0.3", "EPOCHS": "99"})
    old.wait_for("step 0.1")
    shutil.rmtree("run")
    with Run("run", discover=False):
        for _ in loop(range(1)):
            assert old.wait().code == 1 and f"has been taken over by process {os.getpid()}" in old.output
    assert resumable.load("run").progress[0].total == 1


def test_a_job_whose_directory_is_deleted_makes_it_again():
    train(lambda step: shutil.rmtree("run") if step == 2 else None, crash_at=5)
    assert train() == (15, [5])


def test_a_job_does_without_its_name_file_and_its_times(monkeypatch):
    monkeypatch.setattr(os, "utime", lambda path: os.rmdir(path))
    assert train(lambda step: os.unlink("run/resumable-writer.txt") if step == 2 else None, background=False)[0] == 15


def test_with_no_memory_for_a_copy_training_waits_for_the_save(monkeypatch, caplog):
    class Scarce(mmap.mmap):
        def __new__(cls, file, size, **how):
            return super().__new__(cls, file, 1 << 60 if size == 8 * 140_000 else size, **how)

    monkeypatch.setattr(mmap, "mmap", Scarce)
    weights = np.zeros(140_000)
    with Run("run", ignore=["monkeypatch", "caplog"]):
        for _ in loop(range(3), save_every=1):
            weights += 1
    assert "no memory for a copy" in caplog.text and Store("run").read("ckpt-00000002").variables["weights"][0] == 2


def test_checkpoints_that_a_purge_has_emptied_are_an_error():
    train(crash_at=1)
    for path in [it for it in Path("run").rglob("*") if it.is_file()]:
        path.unlink()
    for _ in range(2):
        with pytest.raises(ResumeError, match=r"their files are gone \(ckpt-00000001\)"):
            train()


def without_loops(folder):
    fields = json.loads((folder / "manifest.json").read_text())
    del fields["checksum"], fields["ranks"][0]["record"]["loops"]
    body = json.dumps(fields)[1:].encode()
    (folder / "manifest.json").write_bytes(b'{"checksum": "%s", ' % tensor_files.checksum(body).encode() + body)


HARM = {
    "does not say where the loops stood": without_loops,
    "safetensors has 300000000000 bytes": lambda folder: os.truncate(folder / "@rest.safetensors", 300 * 10**9),
    "json has 300000000000 bytes": lambda folder: os.truncate(folder / "manifest.json", 300 * 10**9),
}


@pytest.mark.parametrize("harm", HARM)
def test_odd_damage_is_named_and_the_run_falls_back(harm):
    train(crash_at=4)
    HARM[harm](Path("run/ckpt-00000004"))
    with pytest.warns(UserWarning, match=f"{harm}.*resuming from ckpt-00000003"):
        assert train() == (15, [3, 4, 5])


@pytest.mark.parametrize("text", [bytes(300), b"", b"[]", b'{"state": "running", "progress": [7]}'])
def test_status_does_without_its_file(capsys, text):
    train(crash_at=4)
    Path("run/resumable-status.json").write_bytes(text)
    assert main(["status", "run"]) == 0 and "stopped\n  loop 4/6" in capsys.readouterr().out


@needs_a_disk
def test_a_read_only_copy_of_a_killed_run_can_be_looked_at_and_forked(tmp_path):
    assert Child([TRAINERS / "plain.py"], tmp_path, env={"SAVE_EVERY": "1", "DIE_AT": "1.2"}).wait().code == -9
    script = 'mount --bind run run && mount -o remount,ro,bind run && "$0" -m resumable status run && "$0" "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, TRAINERS / "plain.py"]
    env = os.environ | {"RUN": "fork", "OPTIONS": '{"start_from": "run"}'}
    output = subprocess.check_output(command, env=env, text=True)
    assert "run: stopped" in output and "step 0.0" not in output and results(output)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_the_newest_job_takes_over(monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    train(crash_at=2)
    Path("run/resumable-writer.txt").write_text("process 1 on another-host, which was killed")
    assert Store("run").volume.writer() is not None
    os.utime("run/resumable-writer.txt", (0, 0))
    assert Store("run").volume.writer() is None
    newer = Store("run").volume.writing()
    with pytest.raises(ResumeError, match="has been taken over"):
        train(lambda step: newer.__enter__() if step == 4 else None)
    newer.__exit__(None, None, None)
    assert train() == (15, [4, 5])


def test_nothing_stays_mapped_once_a_resume_has_arrived():
    def train(crash_at):
        weights, generator, mapped = np.zeros(9000), np.random.default_rng(0), []
        with Run("run", ignore=["crash_at", "mapped"], background=False):
            for epoch in loop(range(2)):
                for step, draw in enumerate(loop((generator.normal() for _ in range(4)), save_every=1)):
                    weights += draw
                    mapped.append(os.getcwd() in Path("/proc/self/maps").read_text())
                    if (epoch, step) == crash_at:
                        raise Crash
        return mapped

    with pytest.raises(Crash):
        train((1, 2))
    forget_earlier_runs()
    assert train(None) == [False, False]


def test_on_windows_no_file_has_the_name_of_a_device(monkeypatch):
    monkeypatch.setattr(format, "IS_WINDOWS", True)
    assert list(map(format.escape, ["aux", "con.x", "lpt1", "auxiliary"])) == [
        "%61ux",
        "%63on.x",
        "%6cpt1",
        "auxiliary",
    ]
    train(lambda step: resumable.current().snapshot("con"))
    assert os.listdir("run/snapshots") == ["%63on"] and resumable.load("run/snapshots/con").progress[0].index == 5


def test_a_signal_during_the_last_save_is_answered_after_it(monkeypatch):
    write = tensor_files.write_arrays

    def write_arrays(*given):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        return write(*given)

    monkeypatch.setattr(tensor_files, "write_arrays", write_arrays)
    with pytest.raises(Stopped):
        train(save_every=None)
    assert resumable.load("run").progress[0].index == 6
