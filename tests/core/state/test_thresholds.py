"""The scan's thresholds are part of the format. So a fixture must notice if any of them moves by one."""

import json
import os
import runpy
import shutil

import pytest

import moved_threshold
from harness import ROOT, Child, Crash
from moved_threshold import THRESHOLDS, move

FIXTURE, JAX_FIXTURE = (ROOT / f"tests/fixtures/format-2/{name}-thresholds" for name in ("python", "jax"))
OF_JAX = "FORM_MOST_KEYS"
NAMES = [name for name in THRESHOLDS if name != OF_JAX]


def names_and_hashes(run, threshold):
    """What a run's checkpoint has of the loops' items, and of the values that were made for one threshold."""
    (path,) = run.glob("ckpt-*/manifest.json")
    (rank,) = json.loads(path.read_text())["ranks"]
    settings = {name: it for name, it in rank["record"]["settings"].items() if name.startswith(f"{threshold}.")}
    return settings | {"the epoch's item": rank["record"]["loops"][0]["item"], "the next item": rank["next_item"]}


def crash(process, number, kill=os.kill):
    if process == os.getpid():
        raise Crash
    kill(process, number)


def written_now(monkeypatch, folder, threshold, shift):
    """As `names_and_hashes`, of the checkpoint that the present code writes for the fixture's script."""
    folder.mkdir()
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.chdir(folder)
        patch.setenv("KILL", "1")
        patch.setenv("ONLY", threshold)
        patch.setattr(os, "kill", crash)
        move(threshold, shift, patch.setattr)
        runpy.run_path(str(FIXTURE / "train.py"), run_name="__main__")
    return names_and_hashes(folder / "run", threshold)


@pytest.mark.parametrize("name", NAMES)
def test_only_the_released_value_gives_the_fixtures_names_and_hashes(tmp_path, monkeypatch, name):
    released = names_and_hashes(FIXTURE / "run", name)
    # This comes first, so that no module is loaded while a value is moved, and keeps that value.
    assert written_now(monkeypatch, tmp_path / "same", name, 0) == released
    assert written_now(monkeypatch, tmp_path / "lower", name, -1) != released
    assert written_now(monkeypatch, tmp_path / "higher", name, 1) != released


@pytest.mark.parametrize(("shift", "refused"), [(-1, "below"), (0, None), (1, "above")])
def test_only_the_released_value_resumes_the_fixtures_transient_arrays(tmp_path, shift, refused):
    shutil.copytree(JAX_FIXTURE / "run", tmp_path / "run")
    argv = [moved_threshold.__file__, OF_JAX, shift, JAX_FIXTURE / "train.py"]
    child = Child(argv, tmp_path, "jax").wait()
    if refused:
        assert f"ResumeError: cannot restore {refused}: the saved run set it up as" in child.output, child.output
    else:
        assert child.code == 0 and "resuming at epoch 2/4, train 1/3" in child.output, child.output
