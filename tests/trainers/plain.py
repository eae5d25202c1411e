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


random.seed(0)
generator, weights, history = np.random.default_rng(0), np.zeros(3), []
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
                writer.writerow([epoch, step, total])
                resumable.show(loss=total)
                time.sleep(pause)
                if os.environ.get("DIE_AT") == f"{epoch}.{step}":
                    file.write("half a ro")
                    file.flush()
                    os.kill(os.getpid(), 9)
            history.append(total)
print("result:", weights.tolist(), history)
