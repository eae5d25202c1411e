"""Transformers under torchrun, and Lightning with the ranks that it starts itself."""

import os
import subprocess
import sys

import pytest

from fitting import files_in, steps_in
from harness import ENVIRONMENT, ISOLATED, LAUNCH, TRAINERS, can_isolate, results

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`")]

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def run(folder, *words, stop=""):
    folder.mkdir(exist_ok=True)
    command, env = [*ISOLATED, sys.executable, *words], os.environ | ENVIRONMENT | {"STOP": stop}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, env=env, start_new_session=True, **pipes).stdout


@pytest.mark.parametrize(("launcher", "script"), [(TORCHRUN, "with_transformers.py"), ([], "with_lightning.py")])
def test_two_ranks_go_on_after_a_kill(tmp_path, launcher, script):
    words = [TRAINERS / "fitting" / script, "ranks"]
    plain = run(tmp_path / "plain", *launcher, *words)
    killed, rerun = (run(tmp_path / "killed", *launcher, *LAUNCH, *words, stop=stop) for stop in ("SIGKILL 8", ""))
    assert "Warning: " not in "".join(line for line in (killed + rerun).splitlines() if "Inexact" in line)
    assert results(rerun) == results(plain) != [], killed + rerun
    assert files_in(tmp_path / "killed") == files_in(tmp_path / "plain")
    assert steps_in(killed)[-1] == 8 and steps_in(rerun)[0] > 3, rerun
