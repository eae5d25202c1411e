import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import TRAINERS, Child, wait_until
from resumable import Run, Store, loop
from resumable._tools.cli import main


class Model:
    def __init__(self):
        self.weights = np.zeros(2)

    def state_dict(self):
        return {"layer": {"weight": self.weights}}

    def load_state_dict(self, state):
        self.weights = state["layer"]["weight"]


@pytest.fixture
def run(tmp_path):
    model, best = Model(), 0
    with Run("run") as active:
        for item in loop(range(3), "epoch", save_every=1):
            model.weights, best = model.weights + 1, best + item
            active.snapshot("best / é")
    return tmp_path / "run"


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in arguments else out + err

    return call


def test_status_show_verify_and_diff(run, cli):
    status = cli("status", run, "--json")[1]
    assert (status["state"], status["progress"][0]["index"], len(status["snapshots"])) == ("finished", 3, 1)
    assert "ago" in cli("status", run)[1]
    assert cli("show", run, "--json")[1]["variables"]["best"] == 3
    assert "model  1 tensors" in cli("show", run)[1]
    assert cli("verify", run)[0] == 0
    assert cli("diff", run, run) == (0, "identical\n")
    code, found = cli("diff", run, run / "ckpt-00000002", "--json")
    assert (code, found["best"], found["model.layer.weight"]) == (1, "3 and 1", "float64[2], other values")
    os.truncate(run / "ckpt-00000002/model.safetensors", 9)
    code, output = cli("verify", run)
    assert code == 1 and "ckpt-00000002: model.safetensors has 9 bytes" in output


def test_export(run, cli):
    assert cli("export", run, "model", "out put.safetensors")[0] == 0
    assert load_file("out put.safetensors")["layer.weight"].tolist() == [3, 3]
    assert "pass --force" in cli("export", run, "model", "out put.safetensors")[1]
    assert cli("export", run / "ckpt-00000002", "model", "out put.safetensors", "--force")[0] == 0
    assert load_file("out put.safetensors")["layer.weight"].tolist() == [2, 2]
    assert "it has: model" in cli("export", run, "nope", "other.safetensors")[1]


def test_rollback_sets_later_checkpoints_aside(run, cli):
    assert cli("rollback", run, "2")[0] == 0
    assert Store(run).names() == ["ckpt-00000002"]
    assert sorted(os.listdir(run / "set-aside")) == ["ckpt-00000003-rolled-back", "ckpt-00000004-rolled-back"]
    assert cli("status", run, "--json")[1]["state"] == "stopped"


def test_a_live_job_is_watched_and_cannot_be_rolled_back(tmp_path, cli):
    job = Child([TRAINERS / "plain.py"], tmp_path, env={"PAUSE": "0.3", "SAVE_EVERY": "1", "EPOCHS": "99"})
    job.wait_for("step 0.3")
    command = [sys.executable, "-m", "resumable", "status", "run", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        assert json.loads(watcher.stdout.readline())["state"] == "running"
        wait_until(lambda: any(loop["metrics"] for loop in cli("status", "run", "--json")[1]["progress"]))
        code, output = cli("rollback", "run")
        assert code == 2 and f"process {job.pid}" in output
        os.kill(job.pid, signal.SIGKILL)
        job.wait()
        assert json.loads(watcher.stdout.readlines()[-1])["state"] == "stopped"
    assert watcher.returncode == 0
    assert cli("rollback", "run")[0] == 0


@pytest.mark.parametrize("command", ["status", "show", "verify", "rollback"])
@pytest.mark.parametrize("problem", ["missing", "no run", "a file"])
def test_a_wrong_path_gives_one_line(tmp_path, cli, command, problem):
    (tmp_path / "no run").mkdir()
    (tmp_path / "no run/notes.txt").touch()
    (tmp_path / "a file").touch()
    code, output = cli(command, problem)
    assert code == 2 and output.count("\n") == 1 and problem in output
    assert not (tmp_path / "missing").exists()


def test_a_damaged_or_newer_checkpoint_gives_one_line(run, cli):
    manifest = run / "ckpt-00000004/manifest.json"
    newer = json.dumps(json.loads(manifest.read_text()) | {"format": 9}, indent=1)
    for text, expected in (("{", "malformed"), (newer, "has format 9")):
        manifest.write_text(text)
        code, output = cli("show", manifest.parent)
        assert code == 2 and output.count("\n") == 1 and expected in output
