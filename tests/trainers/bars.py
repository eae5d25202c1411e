"""Nested loops that print and log, on a clock of one second a step. Killed at DIE_AT, held at HOLD_AT."""

import logging
import os
import time

import resumable
from resumable._loops import meter

logging.basicConfig(format="%(message)s")
clock = type(os)("clock")  # a module, where discovery does not look
clock.now = float(os.environ.get("NOW", 0))
meter.clock = lambda: clock.now

with resumable.Run("run", background=False):
    for epoch in resumable.loop(range(2), "epoch"):
        for step in resumable.loop(range(100), "train", save_every=90, desc="100% [b]{x}"):
            if os.environ.get("DIE_AT") == f"{epoch}.{step}":
                os.kill(os.getpid(), 9)
            if os.environ.get("HOLD_AT") == f"{epoch}.{step}":
                print("printed line")
                logging.warning("logged line")
                open("held", "w").close()
                while os.path.exists("held"):
                    time.sleep(0.01)
            resumable.show("a\x1b[2J\nb", loss=0.25)
            clock.now += 1
print("the end")
