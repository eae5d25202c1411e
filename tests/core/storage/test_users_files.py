"""A run's directory may be the user's output folder. Whatever their files are called, they stay as they are."""

import fcntl
import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import resumable
from harness import Crash
from resumable import ResumeError, Run, Store, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._tools.cli import main

THEIRS = {
    "status.json": '{"mine": 1}',
    "id.txt": "experiment7",
    "notes.json": '["to do"]',
    "manifest.json": '{"format": 7}',
    "incomplete": "",
    "writer.lock": "mine",
    "writer.txt": "Ada",
    "snapshots/plot.png": "a plot",
    "snapshots/best/weights.npy": "weights",
    "snapshots/best/ckpt-00000001/model.pt": "weights",
    "set-aside/run-1": "a file",
    "set-aside/old/manifest.json": '{"format": 7}',
    "start-from/model.safetensors": "weights",
    "ckpt-7/model.pt": "weights",
    "ckpt-00000001": "a file",
    "ckpt-00000002/model.pt": "weights",
    "ckpt-00000004/model.safetensors": "weights",
    "ckpt-00000004/incomplete": "",
    "ckpt-20260101/model.safetensors": "weights",
    "ckpt-20260101/manifest.json": '{"format": 7}',
}


def train(directory="run", crash_at=None, between=lambda step: None, **options):
    forget_earlier_runs()
    weights, steps = np.zeros(9), []
    with (
        suppress(Crash),
        Run(directory, {"w": weights}, discover=False, bar="none", background=False, **options) as run,
    ):
        for step in loop(range(6), save_every=1):
            between(step)
            if step == crash_at:
                raise Crash
            weights += step
            steps.append(step)
            run.snapshot("best")
    return weights[0], steps, run.id


@pytest.mark.parametrize("is_bucket", [False, True], ids=["disk", "bucket"])
def test_the_users_files_outlast_all_that_a_run_and_the_commands_do(tmp_path, is_bucket):
    directory = f"memory://{tmp_path.name}" if is_bucket else "run"
    store = Store(directory)
    for path, text in THEIRS.items():
        store.put(path, text.encode())

    def assert_untouched():
        assert {path: store.volume.read(path).tobytes().decode() for path in THEIRS} == THEIRS

    first_id = train(directory, crash_at=3)[2]
    assert train(directory) == (15, [3, 4, 5], first_id) and first_id != THEIRS["id.txt"]
    assert_untouched()
    for command in ("status", "verify", "show", "rollback"):
        assert main([command, directory]) == 0
    assert_untouched()
    total, steps, second_id = train(directory, resume=False)
    assert (total, len(steps)) == (15, 6) and second_id != first_id
    assert_untouched()
    assert resumable.load(f"{directory}/set-aside/run-2").variables["w"][0] == 15


def test_a_script_goes_on_writing_its_own_status(capsys):
    def report(step):
        assert not step or json.loads(Path("run/status.json").read_text()) == {"step": step - 1}
        Path("run/status.json").write_text(json.dumps({"step": step}))

    train(between=report)
    assert Path("run/status.json").read_text() == '{"step": 5}'
    assert main(["status", "run"]) == 0 and "finished" in capsys.readouterr().out


def test_a_folder_with_only_the_users_files_is_no_run():
    for path, text in THEIRS.items():
        Store("out").put(path, text.encode())
    before = sorted(Path("out").rglob("*"))
    assert main(["status", "out"]) == main(["rollback", "out"]) == 2 and sorted(Path("out").rglob("*")) == before


def test_what_a_user_puts_in_a_checkpoint_stays_when_that_is_deleted():
    mine = Path("run/ckpt-00000001/mine.safetensors")
    train(crash_at=4, between=lambda step: step == 1 and mine.write_text("mine"), keep=1)
    assert train(keep=1)[:2] == (15, [4, 5])
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"


def test_a_copy_does_not_replace_a_file_of_the_same_name():
    train()
    Store("out").put("@rest.safetensors", b"mine")
    assert main(["copy", "run", "out"]) == 2 and Path("out/@rest.safetensors").read_text() == "mine"


def as_an_earlier_release_left_it():
    for path in list(Path("run").glob("resumable-*")):
        path.rename(path.with_name(path.name.removeprefix("resumable-")))


def test_a_run_of_an_earlier_release_keeps_its_id_and_its_status(capsys):
    first_id = train()[2]
    as_an_earlier_release_left_it()
    shutil.copytree("run/ckpt-00000006", "run/ckpt-00000009", ignore=lambda *_: ["manifest.json"])
    Path("run/ckpt-00000009/incomplete").touch()
    assert main(["status", "run"]) == 0 and "finished" in capsys.readouterr().out
    assert main(["rollback", "run", "5"]) == main(["status", "run"]) == 0 and "stopped" in capsys.readouterr().out
    assert train() == (15, [5], first_id) and not list(Path("run").rglob("incomplete"))
    assert train(resume=False)[2] != first_id


def test_a_job_of_an_earlier_release_is_not_written_over():
    Store("run").put("writer.txt", b"process 7 on elsewhere (0123abcd)")
    with open("run/writer.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ResumeError, match="being written by process 7"):
            train()
    assert train()[0] == 15
