"""The fault campaign: real kills, flipped bytes, signals to a whole job, a full disk. Exits with 1 on any loss."""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import chdir, nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from common import table

import resumable
from resumable._program.earlier_runs import forget_earlier_runs

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import TRAINERS, Child, Crash, finish, on_small_disk, orphans, results, start, wait_until

PLAIN = TRAINERS / "plain.py"
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]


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


def fine_tune(directory=None, keep=3, crash_at=None):
    """Its first layer trains for two steps and is then frozen, so only the file that checkpoints share has it."""
    forget_earlier_runs()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 2))
    optimizer, steps = torch.optim.Adam(model.parameters()), []
    run = resumable.Run(directory, bar="none", keep=keep, ignore=["steps", "crash_at"]) if directory else nullcontext()
    with suppress(Crash), run:
        for step in resumable.loop(range(8), save_every=1) if directory else range(8):
            if step == crash_at:
                raise Crash
            model[0].requires_grad_(step < 2)
            model(torch.randn(256)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps.append(step)
    return [weight.detach().numpy().tobytes() for weight in model.parameters()], steps


def flips(folder, count):
    """One byte of the newest checkpoint is changed, and the run is resumed. Every other run keeps only that one."""
    expected, _ = fine_tune()
    tally, run = Counter(wrong=0, unresumable=0, unnoticed=0), folder / "run"
    for keep in (1, 3):
        fine_tune(folder / f"keep-{keep}", keep, crash_at=7)
    for trial in range(count):
        shutil.rmtree(run, ignore_errors=True)
        keep = 1 if trial % 2 else 3
        subprocess.run(["cp", "-a", folder / f"keep-{keep}", run], check=True)  # which keeps the links
        dice = random.Random(trial)  # a resume sets the global generator back
        file = dice.choice(sorted(max(run.glob("ckpt-*")).iterdir()))
        data = bytearray(file.read_bytes())
        is_manifest = file.name == "manifest.json"
        is_in_header = not is_manifest and dice.random() < 0.2
        end = 8 + int.from_bytes(data[:8], "little") if is_in_header else len(data)
        data[dice.randrange(end)] ^= dice.randrange(1, 256)
        file.write_bytes(data)
        tally["in a file that checkpoints share"] += file.stat().st_nlink > 1
        tally["in a manifest"] += is_manifest
        tally["aimed at a header"] += is_in_header
        try:
            store = resumable.Store(run)
            store.read(file.parent.name)  # as `verify` does. A resume reads only the arrays that it needs
            tally["unnoticed"] += store.what_was_mended(file.parent.name) is None
            with warnings.catch_warnings(action="ignore"):
                weights, steps = fine_tune(run, keep)
        except resumable.ResumeError:
            tally["unresumable"] += 1
            continue
        tally["resumed exactly" if weights == expected else "wrong"] += 1
        tally["steps redone"] += len(steps) - 1
    return tally


def signals(folder, count, method):
    """Every other one is sent in validation. Spawned workers are then just being started."""
    argvs = [[TRAINERS / "preempted.py", *options] for options in ([], ["persistent"], ["saving"])]
    expected = [results(Child(argv, folder / "plain", "torch", unwrapped=True).wait().output) for argv in argvs]
    env = {"PAUSE": "0.03", "METHOD": method, "SIGNALS": " ".join(it.name for it in SIGNALS)}
    tally, runs = Counter(), 0
    while tally["signals"] < count:
        runs, steps = runs + 1, 0
        while tally["signals"] < count and steps <= 12:
            child = Child(argvs[runs % 3], folder / f"run-{runs}", "torch", env)
            moment = "validating" if tally["signals"] % 2 else "step "
            wait_until(lambda: moment in child.output or child.has_ended)
            time.sleep(random.uniform(0, 0.06))
            helpers = psutil.Process(child.pid).children(recursive=True)
            os.killpg(child.pid, number := random.choice(SIGNALS))
            tally["signals"] += 1
            tally["in validation"] += moment == "validating"
            is_saved = child.wait(clean_up=False).code == 128 + number and "saved and stopped" in child.output
            tally["saved" if is_saved else "not saved"] += 1
            if not is_saved:
                print(child.output, file=sys.stderr)
            tally["processes left"] += count_living(helpers)
            steps += child.output.count("step ")
        last = Child(argvs[runs % 3], folder / f"run-{runs}", "torch").wait()
        tally["steps redone"] += steps + last.output.count("step ") - 18
        tally["wrong"] += results(last.output) != expected[runs % 3]
    return tally


def count_living(processes):
    """A fork server that is still importing takes a while to notice that its parent has gone."""

    def is_living(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 10
    while any(map(is_living, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return sum(map(is_living, processes))


def rank_kills(folder, count):
    """One of two ranks is killed, and nothing ends the other. They save at every step, so many kills fall in a save."""
    argv, env = [TRAINERS / "rank_cases.py", "ddp"], {"BATCHES": "20", "SAVE_EVERY": "1", "PAUSE": "0.01"}
    expected = results(finish(start(2, argv, folder / "plain", env, unwrapped=True))[1])
    tally, runs, lifetimes, past_error = Counter(), 0, [], []
    while tally["kills"] < count:
        runs += 1
        options, cwd = ["blocking"] * (runs % 2), folder / f"run-{runs}"
        for _ in range(min(4, count - tally["kills"])):
            victim, survivor = random.sample(start(2, argv + options, cwd, env), 2)
            wait_until(lambda: " step " in victim.output or victim.has_ended)
            time.sleep(random.uniform(0, 0.2))
            victim.kill()
            killed = time.time()
            wait_until(lambda: survivor.has_ended)
            lifetimes.append(time.time() - killed)
            past_error += [time.time() - float(it) for it in re.findall(r"error at ([\d.]+)", survivor.wait().output)]
            tally["kills"] += 1
            tally["in mid-save"] += bool(orphans(cwd / "run"))
        had_saved = any(cwd.glob("run/ckpt-*/manifest.json"))
        codes, output = finish(start(2, argv + options, cwd, env))
        tally["wrong"] += codes != [0, 0] or results(output) != expected
        tally["unresumable"] += had_saved and "step 0.0" in output
        tally["runs killed only before their first save"] += not had_saved
    tally["met by the framework's error"] = len(past_error)
    tally["hung"] = sum(seconds > 10 for seconds in past_error)
    tally["s at most from that error to the exit"] = round(max(past_error, default=0), 1)
    tally["s at most from a kill to the exit"] = round(max(lifetimes), 1)
    return tally


def full_disk(folder, seconds):
    """A real disk is full for a third of the time, for so many seconds at once."""
    folder.mkdir()
    with chdir(folder):
        output = on_small_disk("6m", "flapping", seconds)
    is_exact = len(results(output)) == 2 and len(set(results(output))) == 1 and output.rstrip().endswith("True")
    return Counter({"outages outlived": output.count("again:"), "wrong": 1 - is_exact})


CAMPAIGNS = {
    "kills": (kills, 1000),
    "flips": (flips, 400),
    **{f"signals-{it}": (partial(signals, method=it), 100) for it in ("fork", "spawn", "forkserver")},
    "rank-kills": (rank_kills, 100),
    "full-disk": (full_disk, 5),
}
FAULTS = ("unresumable", "wrong", "orphans", "unnoticed", "not saved", "processes left", "steps redone", "hung")


def rows(names, count, total):
    for name in names:
        campaign, default = CAMPAIGNS[name]
        random.seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            tally = campaign(Path(scratch, name), count or default)
        total.update(tally)
        yield name, ", ".join(f"{number} {what}" for what, number in tally.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaigns", nargs="*", default=CAMPAIGNS, help=f"any of: {', '.join(CAMPAIGNS)}")
    parser.add_argument("--count", type=int)
    args, total = parser.parse_args(), Counter()
    table(["campaign", "outcome"], rows(args.campaigns, args.count, total))
    sys.exit(any(total[what] for what in FAULTS))
