"""A resume writes to a memory map only if all that it overwrites is this job's."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import results
from mapping import Trainer, data_in, printed_ignore, write_later

OPEN = "data = np.memmap('data.bin', float, 'r+')"
ONCE = f"if not os.path.exists('data.bin'):\n    np.arange(24.0).tofile('data.bin')\n{OPEN}"
ANEW = "data = np.memmap('data.bin', float, 'w+', shape=24)"
READING = {"top": "total = 0", "body": "total += data[step]", "result": "total"}
CONSENT = {"RESUMABLE_ALLOW_INEXACT": "1", "strict": False}
MADE_BY_SET_UP = {
    "anew": ANEW,
    "once": ONCE,
    "npy": "data = np.lib.format.open_memmap('data.npy', 'w+', float, (24,))",
    "loaded": "os.path.exists('data.npy') or np.save('data.npy', np.ones(24))\ndata = np.load('data.npy', 'r+')[4:]",
    "buffer": "import mmap\nos.path.exists('data.bin') or np.ones(24).tofile('data.bin')\n"
    "with open('data.bin', 'r+b') as file:\n    data = np.frombuffer(mmap.mmap(file.fileno(), 0))",
}


@pytest.fixture
def given(tmp_path):
    """A file from before the run."""
    for folder in (tmp_path, tmp_path / "plain"):
        folder.mkdir(exist_ok=True)
        np.arange(24.0).tofile(folder / "data.bin")
        os.utime(folder / "data.bin", (1e9, 1e9))
    return tmp_path / "data.bin"


@pytest.mark.parametrize("set_up", MADE_BY_SET_UP.values(), ids=MADE_BY_SET_UP)
def test_a_buffer_that_set_up_makes_is_exact_through_kills(set_up):
    trainer = Trainer(set_up)
    for step in (0, 3, 6, 7):  # before the first checkpoint, in the first epoch, and twice in a later one
        trainer.kill_at(step)
    trainer.assert_ends_exactly(first_step=6)
    assert results(trainer.run().output) == results(trainer.run("plain-too", unwrapped=True).output)


def test_a_map_that_is_first_written_after_the_checkpoint_goes_back():
    trainer = Trainer(ONCE, body="data[0] += step == 7")
    trainer.kill_at(7)
    trainer.kill_at(9)  # its checkpoint holds the very bytes that this launch had found
    trainer.assert_ends_exactly(first_step=8)


def test_what_is_overwritten_is_set_aside():
    trainer = Trainer(ONCE)
    trainer.kill_at(7)
    left = Path("data.bin").read_bytes()
    assert "back to the save: data.bin" in trainer.run().output
    assert [path.read_bytes() for path in Path("run").rglob("files-*/data.bin~")] == [left]


def test_a_refused_resume_leaves_the_file_as_it_was():
    trainer = Trainer(f"{ONCE}\nother = np.full(3, int(os.environ.get('OTHER', 0)))", body="data[step] += 1 + other[0]")
    trainer.kill_at(7)
    left = data_in(".")
    trainer.refusal("data in other differs", OTHER="1")
    assert data_in(".") == left
    trainer.assert_ends_exactly(first_step=6)


def test_a_map_that_each_epoch_makes_is_exact():
    top = "data = np.lib.format.open_memmap(f'epoch-{epoch}.npy', 'w+', float, (12,))"
    trainer = Trainer("", top=top, body="data[step] += 1\nif step == 11:\n    data = None", result="0")
    trainer.kill_at(7)
    trainer.assert_ends_exactly(first_step=6)


def test_a_private_map_is_plain_memory(given):
    trainer, before = Trainer("data = np.memmap('data.bin', float, 'c')"), given.read_bytes()
    trainer.kill_at(7)
    trainer.assert_ends_exactly(first_step=6)
    assert given.read_bytes() == before


def test_a_map_that_is_only_read_is_never_written(given):
    trainer = Trainer(OPEN, **READING)
    trainer.kill_at(7)
    trainer.assert_ends_exactly(first_step=6)
    assert given.stat().st_mtime == 1e9


@pytest.mark.parametrize(("size", "top"), [(192, ""), (300 << 20, ""), (192, OPEN)], ids=["small", "large", "reopened"])
def test_changed_data_in_a_map_that_is_only_read_is_refused_and_stays(given, size, top):
    os.truncate(given, size)
    os.utime(given, (1e9, 1e9))
    trainer = Trainer("" if top else OPEN, **READING | {"top": f"total = 0; {top}"})
    trainer.kill_at(7)
    write_later(given)
    trainer.refusal("data.bin " if top else "data differs")
    assert trainer.run(**CONSENT).code == 0
    with given.open("rb") as file:
        assert file.read(8) == b"theirs!!"


def test_an_older_file_that_is_moved_over_a_map_of_set_ups_stays(tmp_path):
    np.full(24, 7.0).tofile("other.bin")
    os.utime("other.bin", (1e9, 1e9))
    trainer = Trainer(ONCE, **READING)
    trainer.kill_at(7)
    os.replace("other.bin", "data.bin")
    trainer.refusal("data differs")
    assert set(np.fromfile("data.bin")) == {7.0}


def test_data_that_is_replaced_just_after_a_run_has_ended_stays():
    trainer = Trainer(ONCE, **READING)
    assert trainer.run().code == 0
    np.ones(24).tofile("data.bin")
    trainer.refusal("data differs")
    assert np.fromfile("data.bin").tolist() == [1] * 24


def test_a_file_from_just_before_the_launch_is_not_the_runs():
    script = Trainer(OPEN).write(".")
    np.ones(24).tofile("data.bin")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "this run has not made" in done.stderr


def test_a_large_map_that_is_written_is_told_of_and_refused():
    trainer = Trainer("data = np.memmap('data.bin', float, 'w+', shape=40 << 20)")
    assert "too large to be saved" in trainer.kill_at(7, strict=False).partition("step 2")[0]
    trainer.options = printed_ignore(trainer.refusal("too large to be saved"))
    assert trainer.run().code == 0


def test_a_given_map_that_is_written_is_told_of_and_refused(given):
    trainer = Trainer(OPEN)
    assert "this run has not made" in trainer.kill_at(7, strict=False).partition("step 2")[0]
    left = given.read_bytes()
    trainer.options = printed_ignore(trainer.refusal("data.bin is a memory map that the loops write to"))
    assert given.read_bytes() == left
    assert trainer.run().code == 0
    assert given.read_bytes()[:48] == left[:48] and np.fromfile(given)[6] > np.frombuffer(left)[6]


def test_a_given_map_is_exact_once_state_names_it(given):
    trainer = Trainer(OPEN)
    shutil.copytree("plain", "told")
    told = trainer.kill_at(1, "told", strict=False)
    trainer.options = re.search(r"state=\{.*?\}", told)[0]
    trainer.kill_at(0)
    trainer.kill_at(7)
    trainer.assert_ends_exactly(first_step=6)


def test_a_given_map_that_was_written_before_the_first_checkpoint_is_refused(given):
    trainer = Trainer(OPEN)
    trainer.kill_at(0)
    trainer.refusal("data.bin is a memory map that the loops write to")


HALF = {"top": "", "body": "data[step + 12 * (os.environ['RUN'] == 'b')] = -1", "result": "0"}


def test_the_half_that_another_job_fills_after_the_kill_is_untouched():
    trainer = Trainer(ONCE, **HALF)
    trainer.kill_at(7, RUN="a")
    theirs = write_later("data.bin", 8 * 20)
    for _ in range(2):  # the refused launch's own signs of life prove nothing
        trainer.refusal("something else has written to it", RUN="a")
    trainer.kill_at(6, RUN="a", **CONSENT)
    assert Path("data.bin").read_bytes() == theirs
    trainer.refusal("data.bin is a memory map", RUN="a")
    assert Path("data.bin").read_bytes() == theirs


@pytest.mark.parametrize("stays", [False, True], ids=["and has ended", "and goes on"])
def test_the_half_that_another_job_fills_meanwhile_is_untouched(stays):
    def waiting(run, step, name):
        is_there = f"(os.environ['RUN'], step) == ('{run}', {step})"
        return f"while {is_there} and not os.path.exists('{name}'):\n    time.sleep(0.01)"

    pause = "time.sleep(1 * ((os.environ['RUN'], step) == ('a', 6)))"
    body = "\n".join([HALF["body"], waiting("a", 6, "go-a"), waiting("b", 11, "go-b"), pause])
    trainer = Trainer(ONCE, **HALF | {"body": body})
    first = trainer.start(RUN="a", KILL_AT="7", strict=False)
    first.wait_for("step 6")
    second = trainer.start(RUN="b", strict=False)
    second.wait_for("step 11")
    for name, job in [("go-a", first), ("go-b", second)][:: 1 if stays else -1]:
        Path(name).touch()
        job.wait()
    trainer.refusal("cannot be shown that nothing else has written", RUN="a")
    assert trainer.run(RUN="a", **CONSENT).code == 0
    assert np.fromfile("data.bin").tolist() == [-1] * 24


def test_the_jobs_own_workers_are_no_other_writers():
    forking = "if not (worker := os.fork()):\n    time.sleep(60 * (step == 0))\n    os._exit(0)\ndata[step] += 1"
    trainer = Trainer(ONCE, "ignore='worker'", body=forking)
    killed = trainer.start(KILL_AT="7").wait(clean_up=False)
    try:
        trainer.assert_ends_exactly(first_step=6)
    finally:
        os.killpg(killed.pid, 9)
