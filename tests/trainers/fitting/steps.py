"""What the trainers here share: telling of a step, and being stopped in it."""

import hashlib
import os
import signal
import sys
from contextlib import nullcontext

WORDS = sys.argv[1:]


def step_done(number):
    """`STOP` is such as `SIGKILL 7`."""
    os.write(1, f"<step {number}>\n".encode())
    name, _, at = os.environ.get("STOP", "").partition(" ")
    if at == str(number):
        os.killpg(0, signal.Signals[name])


def report(*values):
    """In one write, since the ranks share their output."""
    os.write(1, f"\nresult: {values}\n".encode())


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def torch_digest(model):
    return digest(it.numpy() for it in model.state_dict().values())


def under_a_run(train):
    """As the words ask: with the decorator, in a `with`, or as it is."""
    library = __import__("resumable") if {"decorated", "with"} & set(WORDS) else None
    options = {"every": 0, "background": False}
    if "decorated" in WORDS:
        return library.checkpointed("run", **options)(train)()
    with library.Run("run", **options) if "with" in WORDS else nullcontext():
        return train()
