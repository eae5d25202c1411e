"""JAX cannot share a process that forks, and Keras chooses its back end once. So their tests get their own."""

import os
import subprocess
import sys

import pytest

from harness import ENVIRONMENT, EXAMPLES, ISOLATED, ROOT, assert_exact, can_isolate, python_without

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("module", "absent", "variables"),
    [
        ("test_jax.py", "torch tensorflow keras", {"JAX_NUM_CPU_DEVICES": "4"}),
        ("test_keras.py", "tensorflow torch", {"KERAS_BACKEND": "jax"}),
        ("test_keras.py", "tensorflow jax", {"KERAS_BACKEND": "torch"}),
    ],
    ids=["jax", "keras-on-jax", "keras-on-torch"],
)
def test_without_the_other_frameworks(tmp_path, module, absent, variables):
    python = python_without(tmp_path / "env", absent)
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"]
    env = os.environ | ENVIRONMENT | variables | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # for speed
    done = subprocess.run([*command, ROOT / "tests/apart" / module], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]


def test_the_flax_trainer_is_exact_at_every_save_point(tmp_path):
    arguments = ["--epochs", 2, "--batch-size", 800]
    points = assert_exact(tmp_path, EXAMPLES / "flax_digits.py", *arguments, imports="jax")
    assert {"epoch 0, train 1", "epoch 1, train 0", "epoch 1, train 1"} <= set(points)


def test_jax_on_several_hosts_is_refused_before_anything_is_written(tmp_path):
    if not can_isolate():
        pytest.skip("needs `unshare` and `ip`, to keep JAX's server on loopback")
    host = (
        "import sys, jax, resumable; jax.distributed.initialize('127.0.0.1:4321', 2, int(sys.argv[1]));"
        "resumable.Run('run').__enter__()"
    )
    both = ["sh", "-c", '"$0" -c "$1" 0 2> 0.txt & "$0" -c "$1" 1 2> 1.txt; wait', sys.executable, host]
    subprocess.run([*ISOLATED, *both], check=True, timeout=120)
    for output in ((tmp_path / f"{rank}.txt").read_text() for rank in range(2)):
        assert "ResumeError: this is one of 2 JAX processes" in output, output
    assert not (tmp_path / "run").exists()
