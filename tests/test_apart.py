"""JAX cannot share a process that forks, and Keras chooses its back end once. So their tests get their own."""

import os
import subprocess

import pytest

from harness import ENVIRONMENT, EXAMPLES, ROOT, assert_exact, python_without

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
