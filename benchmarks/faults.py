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
import torch
from common import table

import resumable

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import TRAINERS, Child, orphans, results, wait_until

PLAIN = TRAINERS / "plain.py"


def kills(folder, count):
    """Each run saves at every step, and is killed again and again until it ends. Half of them cannot make links."""
    env = {"SAVE_EVERY": "1", "EPOCHS": "12", "FROZEN": "1"}
    expected = Child([PLAIN], folder / "plain", env=env, unwrapped=True).wait()
    tally, runs = Counter(), 0
    while tally["kills"] < count:
        runs += 1
        cwd = folder / f"run-{runs}"
        options = {"OPTIONS": json.dumps({"background": runs % 2 == 0})} | ({"NO_LINKS": "1"} if runs % 4 > 1 else {})
        while True:
            child = Child([PLAIN], cwd, env=env | options)
            if tally["kills"] < count:
                wait_until(lambda: any(word in child.output for word in ("step ", "result", "Error")))
                time.sleep(random.uniform(0, 0.06))
                os.kill(child.pid, signal.SIGKILL)
            if child.wait().code != -signal.SIGKILL:
                break
            tally["kills"] += 1
            tally["in mid-save"] += bool(orphans(cwd / "run"))
            tally["unresumable"] += "damaged" in child.output
        tally["unresumable"] += child.code != 0
        tally["orphans"] += len(orphans(cwd / "run"))
        is_same_log = (cwd / "steps.csv").read_text() == (folder / "plain/steps.csv").read_text()
        tally["wrong"] += results(child.output) != results(expected.output) or not is_same_log
    return tally


def flips(folder, count):
    """In the newest checkpoint of a fine-tune, which shares its frozen weights with the others."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256).requires_grad_(False), torch.nn.Linear(256, 2))
    optimizer = torch.optim.Adam(model[1].parameters())
    with resumable.Run(folder, bar="none"):
        for _ in resumable.loop(range(6), save_every=1):
            model(torch.randn(256)).sum().backward()
            optimizer.step()
    checkpoint = max(folder.glob("ckpt-*"))
    resumable.load(checkpoint)
    tally = Counter(missed=0)
    for _ in range(count):
        file = random.choice(sorted(checkpoint.iterdir()))
        tally["in a shared file"] += file.stat().st_nlink > 1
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
    bad = ("unresumable", "wrong", "orphans", "missed", "processes left", "steps redone")
    sys.exit(any(total[what] for what in bad) or total["saved"] != total["signals"])
