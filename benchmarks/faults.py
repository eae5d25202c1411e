"""The fault campaign: real kills, flipped bytes, and signals to a whole job. Exits with 1 if anything is lost."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from common import table

import resumable

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import TRAINERS, Child, results, wait_until

PLAIN = TRAINERS / "plain.py"


def kills(folder, count):
    """Each run saves at every step, and is killed again and again until it ends."""
    env = {"SAVE_EVERY": "1", "EPOCHS": "12"}
    expected = Child([PLAIN], folder / "plain", env=env, unwrapped=True).wait()
    tally, runs = Counter(), 0
    while tally["kills"] < count:
        runs += 1
        cwd = folder / f"run-{runs}"
        while True:
            child = Child([PLAIN], cwd, env=env | {"OPTIONS": json.dumps({"background": runs % 2 == 0})})
            if tally["kills"] < count:
                wait_until(lambda: any(word in child.output for word in ("step ", "result", "Error")))
                time.sleep(random.uniform(0, 0.06))
                os.kill(child.pid, signal.SIGKILL)
            if child.wait().code != -signal.SIGKILL:
                break
            tally["kills"] += 1
            tally["in mid-save"] += any(cwd.glob("run/ckpt-*/incomplete"))
            tally["unresumable"] += "damaged" in child.output
        tally["unresumable"] += child.code != 0
        is_same_log = (cwd / "steps.csv").read_text() == (folder / "plain/steps.csv").read_text()
        tally["wrong"] += results(child.output) != results(expected.output) or not is_same_log
    return tally


def flips(folder, count):
    Child([TRAINERS / "torch_cases.py", "accumulation"], folder, "torch").wait()
    (checkpoint,) = folder.glob("run/ckpt-*")
    resumable.load(checkpoint)
    tally = Counter(missed=0)
    for _ in range(count):
        file = random.choice(sorted(checkpoint.iterdir()))
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[random.randrange(len(whole))] ^= random.randrange(1, 256)
        file.write_bytes(flipped)
        try:
            resumable.load(checkpoint)
            tally["missed"] += 1
        except resumable.ResumeError:
            tally["caught"] += 1
        file.write_bytes(whole)
    return tally


def signals(folder, count):
    argvs = [[TRAINERS / "preempted.py", *options] for options in ([], ["persistent"], ["saving"])]
    expected = [results(Child(argv, folder / "plain", "torch", unwrapped=True).wait().output) for argv in argvs]
    tally, runs = Counter(), 0
    while tally["signals"] < count:
        runs, steps = runs + 1, 0
        while True:
            child = Child(argvs[runs % 3], folder / f"run-{runs}", "torch", {"PAUSE": "0.03"})
            wait_until(lambda: any(word in child.output for word in ("step ", "validating", "result", "Error")))
            if tally["signals"] >= count or steps + child.output.count("step ") > 13:  # too near its end
                break
            time.sleep(random.uniform(0, 0.06))
            workers = psutil.Process(child.pid).children()
            number = random.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
            os.killpg(child.pid, number)
            tally["signals"] += 1
            tally["saved"] += child.wait(clean_up=False).code == 128 + number and "saved and stopped" in child.output
            left = psutil.wait_procs(workers, timeout=0.2)[1]
            tally["processes left"] += sum(it.is_running() and it.status() != "zombie" for it in left)
            steps += child.output.count("step ")
        tally["steps redone"] += steps + child.wait().output.count("step ") - 18
        tally["wrong"] += results(child.output) != expected[runs % 3]
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for campaign, default in (("kills", 1000), ("flips", 1000), ("signals", 100)):
        parser.add_argument(f"--{campaign}", type=int, default=default)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        found = {
            run.__name__: run(Path(scratch, run.__name__), vars(args)[run.__name__]) for run in (kills, flips, signals)
        }
    table(
        ["campaign", "outcome"],
        [(name, ", ".join(f"{n} {what}" for what, n in tally.items())) for name, tally in found.items()],
    )
    total = sum(found.values(), Counter())
    bad = ("unresumable", "wrong", "missed", "processes left", "steps redone")
    sys.exit(any(total[what] for what in bad) or total["saved"] != total["signals"])
