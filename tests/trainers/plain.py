"""A NumPy trainer with a log, for the tests that need no framework. Its options come from the environment."""

import csv
import json
import os
import random
import time

import numpy as np

import resumable

options = json.loads(os.environ.get("OPTIONS", "{}"))
pause, epochs = float(os.environ.get("PAUSE", 0)), int(os.environ.get("EPOCHS", 3))
save_every = int(os.environ.get("SAVE_EVERY", 0)) or None


def rows():
    order = list(range(4))
    random.shuffle(order)
    yield from order


class Base:
    """Frozen weights, which every checkpoint shares, and a few that train."""

    def __init__(self):
        self.frozen, self.head = np.random.default_rng(1).normal(size=20_000), np.zeros(3)

    def state_dict(self):
        return {"frozen": self.frozen, "head": self.head}

    def load_state_dict(self, state):
        self.frozen[:], self.head[:] = state["frozen"], state["head"]


if "NO_LINKS" in os.environ:
    os.link = lambda source, target: os.rmdir(source)  # an OSError, as from a file system that has none

random.seed(0)
generator, weights, history = np.random.default_rng(0), np.zeros(3), []
base = Base() if "FROZEN" in os.environ else None
with open("steps.csv", os.environ.get("MODE", "w"), newline="") as file:
    writer = csv.writer(file)
    if not file.tell():
        writer.writerow(["epoch", "step", "loss"])
    with resumable.Run(os.environ.get("RUN", "run"), {"log": resumable.LogFile("steps.csv")}, **options):
        for epoch in resumable.loop(range(epochs), "epoch"):
            total = 0.0
            writer.writerow([epoch, "start", ""])
            for step, row in enumerate(resumable.loop(rows(), "train", total=4, save_every=save_every)):
                print(f"step {epoch}.{step}", flush=True)
                weights += row * generator.normal(size=3) + random.random()
                total += weights.sum()
                if base:
                    base.head += weights
                    total += base.head.sum() + base.frozen.sum()
                writer.writerow([epoch, step, total])
                resumable.show(loss=total)
                time.sleep(pause)
                if os.environ.get("DIE_AT") == f"{epoch}.{step}":
                    file.write("half a ro")
                    file.flush()
                    os.kill(os.getpid(), 9)
            history.append(total)
print("result:", weights.tolist(), history)
