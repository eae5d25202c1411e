"""Checkpoints written by released versions, in mid-run. Every later version must resume from them."""

import json
import shutil

import pytest

from harness import ROOT, Child, results

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*/*/"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_checkpoint_resumes_exactly(tmp_path, fixture):
    script = fixture / "train.py"
    expected = Child([script], tmp_path / "plain", fixture.name, unwrapped=True).wait()
    shutil.copytree(fixture / "run", tmp_path / "run")
    resumed = Child([script], tmp_path, fixture.name).wait()
    assert "resuming at epoch 2/4, train 1/3" in resumed.output and "step 2.0" not in resumed.output
    # Not bit for bit: the first half was computed on another machine, perhaps with other kernels.
    found, wanted = (json.loads(results(child.output)[0].removeprefix("result:")) for child in (resumed, expected))
    assert found["order"] == wanted["order"]
    assert found["numbers"] == pytest.approx(wanted["numbers"], rel=1e-4)


def test_there_is_a_fixture_for_each_framework():
    assert {path.name for path in FIXTURES if path.parent.name == "format-1"} == {"python", "torch", "tensorflow"}
