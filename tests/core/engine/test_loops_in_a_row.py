"""Several top-level loops in one run. A resume skips those that had ended."""

import hashlib
import random
from pathlib import Path

import numpy as np
import pytest

import resumable
from harness import assert_exact
from replaying import (
    Steps,
    assert_exact_at_every_step,
    assert_exact_through_crashes,
    assert_warned_and_refused,
    attempt,
    tick,
)


def two_phases(run, loop):
    weights, seen = np.zeros(3), []
    with run:
        for _ in loop(range(3), "train"):
            tick()
            weights += np.random.rand(3)
        Path("first.txt").write_text(str(weights))
        anchor, rng = weights.copy(), random.Random(random.random())
        with open("second.txt", "w") as log:
            for epoch in loop(range(2), "epoch"):
                for _ in loop(range(2), "train"):
                    tick()
                    weights += rng.random() * anchor
                    seen.append(epoch)
                    print(weights, file=log)
    return weights.tolist(), seen


def three_models(run, loop):
    def train(size):
        weights = np.random.rand(size)
        for step in loop(range(9), "train"):
            tick()
            weights *= np.random.rand(size)
            with open("all.txt", "a") as log:
                print(size, step, file=log)
            if step == size:
                break
        return weights.tolist()

    with run:
        results = [train(1)]
        for size in (2, 3):
            results.append(train(size))
    return results


def test_two_phases():
    assert_exact_at_every_step(two_phases)
    assert_exact_through_crashes(two_phases)


def test_one_function_that_trains_three_models():
    assert_exact_at_every_step(three_models)
    Path("all.txt").unlink()
    assert_exact_through_crashes(three_models)


def test_a_checkpoint_has_the_variables_of_all_its_loops():
    def trainer(run, loop):
        first, second = {"kept": np.zeros(2), "moved": np.zeros(2)}, 0
        with run:
            for _ in loop(range(2), "first"):
                first["kept"] += 1
                first["moved"] += 1
            for _ in loop(range(3), "second"):
                first["moved"] += 1
                second += 1
        return first, second

    attempt(trainer, "run")
    checkpoint = resumable.load("run")
    found = checkpoint.rebuild("first", {"kept": np.zeros(2), "moved": np.zeros(2)})
    assert (found["kept"][0], found["moved"][0], checkpoint.variables["second"]) == (2, 5, 3)
    assert checkpoint.variables["first['kept']"][0] == 2


def test_what_an_earlier_loop_has_lost_is_a_loss_of_the_later_checkpoints():
    def trainer(run, loop):
        digest = hashlib.md5()
        with run:
            for _ in loop(range(2), "first"):
                digest.update(b"x")
            for _ in loop(range(4), "second"):
                tick()
        return digest.hexdigest()

    assert_warned_and_refused(trainer, "digest is a HASH")


def test_a_loop_after_one_that_a_return_has_left_waits_and_is_exact(caplog):
    def trainer(run, loop):
        def first():
            for step in loop(range(9), "first"):
                tick()
                if step == 1:
                    return random.random()

        with run:
            seen = [first()]
            for _ in loop(range(3), "second"):
                tick()
                seen.append(random.random())
        return seen

    assert_exact_at_every_step(trainer, is_coarse=True)
    assert "the loop 'second' has no save points" in caplog.text


@pytest.mark.parametrize("keep", [1, 3])
def test_with_real_kills_and_large_arrays(tmp_path, keep):
    (script := tmp_path / "train.py").write_text(f"""
import numpy as np, resumable
rng = np.random.default_rng(0)
weights = np.zeros(400_000)
with resumable.Run("run", keep={keep}):
    for _ in resumable.loop(range(5), "first"):
        weights += rng.random(weights.size)
    teacher = weights.copy()
    for _ in resumable.loop(range(6), "second"):
        weights = weights * 0.5 + teacher * rng.random()
print("result:", weights.sum())
""")
    assert_exact(tmp_path, script)


def test_a_rerun_of_the_finished_run_does_no_step():
    expected = attempt(two_phases, "run")
    assert attempt(two_phases, "run") == expected
    assert Steps.ticks == 0
