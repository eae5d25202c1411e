"""JAX on several processes, each of which holds and writes only its own shards."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jax_job
import resumable
from harness import ISOLATED, LAUNCH, can_isolate, results

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`")]
WRAPPED = (*LAUNCH, jax_job.TRAINER)


def job(folder, *words, size=2, **variables):
    folder.mkdir(exist_ok=True)
    command = [*ISOLATED, sys.executable, jax_job.__file__, str(size), *words]
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PAUSE": "0.05"} | variables
    return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def steps(output):
    return [line for line in output.partition("process 0 ended")[0].splitlines() if line.startswith("step ")]


def weights(folder):
    return dict(np.load(folder / "weights-0.npz"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    output = job(folder, jax_job.TRAINER)
    assert len(results(output)) == 2, output
    return folder, output


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    output = job(folder, *WRAPPED, SIGNAL="SIGTERM", AT="1.1")
    assert output.count("ended with 143") == 2 and "lost: nothing" in output and "Warning" not in output, output
    return folder, output


def test_a_signal_to_one_process_then_a_kill(tmp_path, plain, stopped):
    shutil.copytree(stopped[0], tmp_path, dirs_exist_ok=True)
    killed = job(tmp_path, *WRAPPED, SIGNAL="SIGKILL", AT="2.6")
    assert steps(stopped[1]) + steps(killed)[:3] == steps(plain[1])[: len(steps(stopped[1])) + 3], killed
    rerun = job(tmp_path, *WRAPPED)
    assert results(rerun) == results(plain[1]) and "Warning" not in killed + rerun, rerun
    assert "step 2.0" not in rerun and "step 2.7" in rerun, rerun
    saved = resumable.load(tmp_path / "run").rebuild("params", like=weights(plain[0]))
    assert all(np.array_equal(saved[name], it) for name, it in weights(plain[0]).items())
    subprocess.run([sys.executable, "-m", "resumable", "export", "run", "params", "out.safetensors"], check=True)
    assert all(np.array_equal(load_file("out.safetensors")[name], it) for name, it in weights(plain[0]).items())


def test_each_process_writes_its_own_blocks(stopped):
    manifest = json.loads(sorted(stopped[0].glob("run/ckpt-*/manifest.json"))[-1].read_text())
    shards = [[it for it in rank["arrays"] if it[5].get("shard", [None])[0] == [8, 16]] for rank in manifest["ranks"]]
    assert [it[0][5]["shard"][1:] for it in shards] == [[[0, 0], [4, 0]], [[2, 0], [6, 0]]]
    assert not {it[0] for it in shards[0]} & {it[0] for it in shards[1]}


@pytest.mark.parametrize(("size", "mesh"), [(2, "2x2"), (1, "4x1"), (4, "2x2")])
def test_it_goes_on_with_another_mesh(tmp_path, plain, stopped, size, mesh):
    shutil.copytree(stopped[0], tmp_path, dirs_exist_ok=True)
    if size == 2:
        assert "ResumeError: the mesh was" in job(tmp_path, *WRAPPED, MESH=mesh)
    rerun = job(tmp_path, *WRAPPED, size=size, MESH=mesh, RESUMABLE_ALLOW_INEXACT="1")
    assert len(results(rerun)) == size and "after the restore" not in rerun, rerun
    assert steps(stopped[1]) + steps(rerun) == steps(plain[1])
    for name, expected in weights(plain[0]).items():
        np.testing.assert_allclose(weights(tmp_path)[name], expected, atol=1e-5)


SNAPSHOT = """
import os, jax, numpy as np, resumable
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

jax.distributed.initialize(os.environ["COORDINATOR"], 2, int(os.environ["PROCESS"]))

def spread(devices):
    where = NamedSharding(Mesh(np.array(devices), ("x",)), P("x"))
    places = where.addressable_devices_indices_map((8,))
    shards = [jax.device_put(np.arange(8.0)[index], it) for it, index in places.items()]
    return jax.make_array_from_single_device_arrays((8,), where, shards, dtype="float32")

with resumable.Run("run", bar="none", background=False) as run:
    for step in resumable.loop(range(3), save_every=1):
        if step == 2 and "STOP" in os.environ:
            break
        # One of them lies on a single process, as a stage of a pipeline does.
        stages = [spread(jax.devices()), spread(jax.devices()[2:])] if step == 0 else stages
        many = [spread(jax.devices()) for _ in range(1100)] if step == 0 else many
        run.snapshot("best")
        print("step", step, [[shard.data.tolist() for shard in it.addressable_shards] for it in (*stages, many[-1])])
"""


def test_snapshots_and_arrays_that_a_process_has_no_part_of(tmp_path):
    Path("train.py").write_text(SNAPSHOT)
    first, rerun = job(tmp_path, "train.py", STOP="1"), job(tmp_path, "train.py")
    before, after = re.findall("step 0 (.*)", first), re.findall("step 2 (.*)", rerun)
    assert before == after != [] and "step 0" not in rerun and "Warning" not in first + rerun, first + rerun
    stages = resumable.load("run/snapshots/best").rebuild("stages", like=[np.zeros(8)] * 2)
    assert [it.tolist() for it in stages] == [list(range(8))] * 2


def test_processes_that_cannot_be_told_apart_or_save_apart_are_refused(tmp_path):
    untold = job(tmp_path, *WRAPPED, RANK_IS_UNTOLD="1")
    assert "Put RANK=0 in" in untold and "Put RANK=1 in" in untold and not Path("run").exists(), untold
    apart = job(tmp_path, "-m", "resumable", "run", jax_job.TRAINER, "--process", "{rank}")
    assert apart.count("which is another directory") == 2 and not steps(apart), apart
