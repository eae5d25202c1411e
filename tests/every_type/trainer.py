"""Uses samples of the types that it is given, each at its own pace, and prints what they give.

Its arguments are a module of cases, and a list in JSON. See `Trial`.
"""

import importlib
import json
import os
import random
import re
import signal
import sys
import types

import numpy as np

import resumable

CASES = importlib.import_module(sys.argv[1]).CASES
NAMES, ARE_MADE_BY_THE_LOOP, SAMPLES, LAST_STEP = json.loads(sys.argv[2])
SET_UP = -1
#: None of these is done twice, so what a killed launch has made is always in its checkpoint.
MAKING_STEPS = [0, 2, 1, 5]
#: How often a step may use a value. So at a save, some are untouched, and some are far past their end.
PACES = [(1, 2, 5), (0, 1, 2), (0, 0, 1)]


def advance(held, name, sample, step):
    make, use = CASES[name]
    key = re.sub(r"\W", "_", f"{name} {sample}")
    rng = random.Random(f"{key} {step}")
    if step == (MAKING_STEPS[sample % len(MAKING_STEPS)] if ARE_MADE_BY_THE_LOOP else SET_UP):
        setattr(held, key, make(rng, key))
    if not hasattr(held, key):
        return []
    return [repr(use(getattr(held, key), rng)) for _ in range(rng.choice(PACES[sample % len(PACES)]))]


def advance_all(held, step):
    for name in NAMES:
        for sample in range(SAMPLES):
            print("reading", json.dumps([name, step, sample, advance(held, name, sample, step)]))
    sys.stdout.flush()


def main():
    random.seed(0)
    np.random.seed(0)
    held = types.SimpleNamespace()
    for name in NAMES:
        for sample in range(SAMPLES):
            advance(held, name, sample, SET_UP)
    with resumable.Run("run", bar="none", background=False, ignore="LAST_STEP"):
        for step in resumable.loop(range(9), "train", save_every=3):
            advance_all(held, step)
            if step == LAST_STEP:
                os.kill(os.getpid(), signal.SIGKILL)


main()
