"""Sharded checkpoints that released versions wrote. Like all fixtures, they are never written again."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import resumable
from harness import ISOLATED, ROOT, can_isolate, finish, results, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`")]

FORMAT_3 = ROOT / "tests/fixtures/ranks/format-3"


def steps(output):
    return re.findall(r"^step (\d)$", output, re.MULTILINE)


def test_the_shards_of_fsdp2_resume(tmp_path):
    script = FORMAT_3 / "fsdp2/train.py"
    _, expected = finish(start(2, [script], tmp_path / "plain", unwrapped=True))
    shutil.copytree(FORMAT_3 / "fsdp2/run", "run")
    codes, output = finish(start(2, [script], tmp_path))
    assert codes == [0, 0] and steps(output) == ["3", "4"] * 2, output
    assert results(output) == results(expected) != []  # its numbers are exact in any arithmetic


def test_the_blocks_of_jax_processes_load_whole_and_resume():
    def weight(steps):
        return np.arange(8).reshape(4, 2) if not steps else weight(steps - 1) * 2 + steps - 1

    shutil.copytree(FORMAT_3 / "jax/run", "run")
    saved = resumable.load("run").rebuild("params", like={"weight": np.zeros((4, 2))})
    assert saved["weight"].tolist() == weight(3).tolist()
    command = [*ISOLATED, sys.executable, ROOT / "tests/jax_job.py", "2", FORMAT_3 / "jax/train.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert steps(output) == ["3", "4"] * 2, output
    blocks = [[weight(count)[rank::2, None].astype(float).tolist() for count in range(1, 6)] for rank in (0, 1)]
    assert results(output) == [f"result:{own}" for own in blocks]
