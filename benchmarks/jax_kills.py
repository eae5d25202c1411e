"""Two JAX processes, one of which is killed at a random moment, again and again. Saves run beside training.

Each job is killed several times and then runs to its end. Its result must be that of the script without the library.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import jax_job
from harness import ISOLATED, results

KILLS_IN_A_JOB, EPOCHS, STEPS_IN_AN_EPOCH = 10, 16, 8
WRAPPED = ["-m", "resumable", "run", "--dir", "run", "--every", "0", str(jax_job.TRAINER)]


def launch(folder, words, **variables):
    command = [*ISOLATED, sys.executable, jax_job.__file__, "2", *words]
    env = os.environ | {"EPOCHS": str(EPOCHS), "PAUSE": "0.05"} | variables
    return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def first_step(output):
    epoch, step = re.search(r"^step (\d+)\.(\d+)", output, re.MULTILINE).groups()
    return int(epoch) * STEPS_IN_AN_EPOCH + int(step)


def killed_job(folder, dice):
    """The output of each launch."""
    plans = [f"{dice.randrange(2)}:{dice.randint(2, 11)}:{dice.uniform(0, 0.06)}" for _ in range(KILLS_IN_A_JOB)]
    outputs = [launch(folder, WRAPPED, KILL=plan) for plan in plans]
    assert not any(map(results, outputs)), "a job ended before its kill"
    return [*outputs, launch(folder, WRAPPED)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5)
    jobs, dice = parser.parse_args().jobs, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        expected = results(launch(folder, [str(jax_job.TRAINER)]))
    assert len(expected) == 2
    exact = 0
    for number in range(jobs):
        with tempfile.TemporaryDirectory() as folder:
            outputs = killed_job(folder, dice)
        is_exact = results(outputs[-1]) == expected and not any("ResumeError" in it for it in outputs)
        exact += is_exact
        print(f"job {number}: {'exact' if is_exact else outputs}; began at steps {list(map(first_step, outputs))}")
    print(f"{exact} of {jobs} jobs exact, after {jobs * KILLS_IN_A_JOB} kills")
    return exact != jobs


if __name__ == "__main__":
    sys.exit(main())
