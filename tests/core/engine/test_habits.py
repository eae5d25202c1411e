"""Things as people really type them."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import resumable
from harness import Crash
from resumable import Run, loop
from resumable._options import seconds
from resumable._tools.cli import main


def count_to(directory, end=4, crash_at=None, **options):
    """The steps that this call did."""
    done, loss = [], np.zeros((), "float32")
    with Run(directory, bar=False, background=False, ignore=["done", "crash_at"], **options) as run:
        for step in loop(range(end), desc="Epoch: ", save_every=1):
            if step == crash_at:
                raise Crash
            done.append(step)
            loss += 0.5
            resumable.show(loss=loss)
            run.snapshot("best")
    return done


@pytest.mark.parametrize(
    ("option", "hint"), [("save_evry", "save_every"), ("every", "save_every"), ("dsec", "desc"), ("xyz", None)]
)
def test_a_misspelt_option_is_named_with_the_nearest(option, hint):
    remedy = rf"Did you mean {hint}=\?" if hint else "Remove it"
    with pytest.raises(ValueError, match=f"no option {option}=. {remedy}"):
        loop(range(2), disable=True, **{option: 5})


def test_the_options_of_ones_own_backend_are_not_misspelt():
    with Run("run", bar=lambda **options: None):
        loop([], colours=2, xyz=1)
        with pytest.raises(ValueError, match="save_evry"):
            loop([], save_evry=5)


@pytest.mark.parametrize(("text", "hours"), [("1-00:00:00", 24), ("2-12", 60), ("0-01:30", 1.5), ("12:30:00", 12.5)])
def test_slurms_time_limits_are_durations(text, hours):
    assert seconds("max_time", text) == hours * 3600


def test_a_count_of_steps_is_no_duration_and_the_error_says_what_is():
    with pytest.raises(ValueError, match=r"loop\(data, save_every=500\)"):
        Run("run", every="500 steps")


def test_variables_in_a_path_are_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "mes données"))
    count_to("$SCRATCH/a")
    resumable.checkpointed("${SCRATCH}/{name}")(lambda name: None)("b")
    assert sorted(path.name for path in Path("mes données").iterdir()) == ["a", "b"]
    assert resumable.load("$SCRATCH/a").variables["loss"] == 2
    assert Path(resumable.LogFile("$SCRATCH/log")) == tmp_path / "mes données/log"


def test_a_variable_that_is_not_set_is_warned_of(monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.warns(UserWarning, match=r"\$SCRATCH is not set"):
        count_to("$SCRATCH/a", end=2)
    assert count_to("$SCRATCH/a") == [2, 3]


def test_an_unnamed_loop_goes_by_its_description(caplog):
    with pytest.raises(Crash):
        count_to("run", crash_at=2)
    count_to("run")
    assert "resuming at Epoch 2/4" in caplog.text and "save points in: Epoch;" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_scripts_own_handler_for_ctrl_c_runs_and_the_run_goes_on_later(number, capsys):
    def train(is_signalled):
        done = []
        with Run("run", bar=False, ignore=["done", "is_signalled"]):
            try:
                for step in loop(range(4)):
                    done.append(step)
                    if is_signalled and step == 1:
                        signal.raise_signal(number)
            except KeyboardInterrupt as error:
                assert isinstance(error, resumable.Stopped) and error.code == 130
        return done

    if number == signal.SIGINT:
        assert train(True) == [0, 1]
    else:
        with pytest.raises(resumable.Stopped):
            train(True)
    assert main(["status", "run"]) == 0 and ": stopped" in capsys.readouterr().out
    assert train(False) == [2, 3] and not resumable.Store("run").snapshots()


def test_resume_false_sets_a_whole_run_aside_and_starts_afresh():
    count_to("run", end=3)
    first = Path("run/resumable-id.txt").read_text()
    Path("run/notes of mine").touch()
    main(["rollback", "run"])
    with pytest.raises(Crash):
        count_to("run", crash_at=1, resume=False)
    assert count_to("run", resume=False) == [0, 1, 2, 3]
    assert sorted(path.name for path in Path("run/set-aside").iterdir()) == ["run-1", "run-2"]
    assert Path("run/set-aside/run-1/resumable-id.txt").read_text() == first != Path("run/resumable-id.txt").read_text()
    assert resumable.load("run/set-aside/run-1/snapshots/best").variables["loss"] == 1.5
    assert count_to("run/set-aside/run-2") == [1, 2, 3] and Path("run/notes of mine").exists()
    assert count_to("new", resume=False) == [0, 1, 2, 3] and not Path("new/set-aside").exists()


def test_status_over_a_folder_is_a_table(capsys):
    count_to("sweep/rate=1/run")
    with pytest.raises(Crash):
        count_to("sweep/é 2", crash_at=2)
    Path("sweep/plots").mkdir(), Path("sweep/plots/a.png").touch()
    assert main(["status", "sweep"]) == 0
    header, first, second = capsys.readouterr().out.splitlines()
    assert first.split()[:4] == ["rate=1/run", "finished", "Epoch", "4/4"] and first.endswith("loss=2")
    assert second.startswith("é 2") and second.index("stopped") == header.index("state") and "2/4" in second
    assert main(["status", "sweep", "--json"]) == 0
    assert [run["state"] for run in json.loads(capsys.readouterr().out)["runs"]] == ["finished", "stopped"]
    assert main(["status", "sweep/plots"]) == 2


def test_show_gives_a_scalars_value_and_the_size_of_each_part(capsys):
    count_to("run")
    assert main(["show", "run"]) == 0
    text = capsys.readouterr().out
    assert "loss = 2.0 (float32)  (4 B)" in text and re.search(r"generators: [\d.]+ kB\nin all: [\d.]+ kB", text)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("resumable 1.")
