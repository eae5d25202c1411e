"""Trains onto a small disk that is mounted at `disk`, with checkpoints of 1.1 MB. Run as `MODE [SECONDS]`."""

import hashlib
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import resumable


class Hog:
    """Another user of the disk."""

    @staticmethod
    def fill():
        with suppress(OSError), open("disk/hog", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    @staticmethod
    def leave():
        Path("disk/hog").unlink(missing_ok=True)

    @staticmethod
    def come_and_go(seconds, is_done):
        while not is_done.wait(2 * seconds):
            Hog.fill()
            is_done.wait(seconds)
            Hog.leave()


def train(directory, steps, save_every=None, after_step=lambda step: None, **options):
    generator, weights = np.random.default_rng(0), np.zeros(140_000)
    with resumable.Run(directory, bar="none", ignore=["after_step", "disk/hog"], **options):
        for step in resumable.loop(range(steps), save_every=save_every):
            weights += generator.normal(size=weights.size)
            after_step(step)
    print("result:", hashlib.sha256(weights).hexdigest(), flush=True)


def flapping(seconds):
    """It is full for a third of the time, three times over, but not at the end: the last save must succeed."""
    is_done, steps = threading.Event(), round(9 * seconds / 0.05)
    hog = threading.Thread(target=Hog.come_and_go, args=[seconds, is_done], daemon=True)

    def after_step(step):
        time.sleep(0.05)
        if step == 0:
            hog.start()
        if step == steps - 1:
            is_done.set()
            hog.join()

    train("disk/run", steps, after_step=after_step, every=seconds / 3)
    return steps


def replace_scratch(step):
    """The journal keeps the removed file, for the way back to the save at step 3."""
    if step == 2:
        Path("disk/scratch").write_bytes(bytes(600_000))
    if step == 3:
        Path("disk/scratch").unlink()
        Path("disk/result").write_bytes(bytes(900_000))


def show_status(step):
    time.sleep(0.3)
    if step == 1:
        Hog.fill()
    if step == 5:
        subprocess.run([sys.executable, "-m", "resumable", "status", "disk/run"], check=True)
        Hog.leave()


steps = 7
match sys.argv[1:]:
    case ["flapping", seconds]:
        steps = flapping(float(seconds))
    case ["status"]:
        train("disk/run", steps, 1, show_status, keep=1)
    case ["scratch"]:
        train("disk/run", steps, 3, replace_scratch, keep=1, background=False)
    case [keep]:
        train("disk/run", steps, 1, keep=int(keep), background=False)
train("straight", steps)
print("kept:", *resumable.Store("disk/run").names(), resumable.load("disk/run").progress[0].index == steps)
