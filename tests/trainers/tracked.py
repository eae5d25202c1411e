"""Logs to the tracker that its first argument names, in the manner that the others give."""

import os
import random
import signal
import sys
import time
from contextlib import ExitStack, nullcontext
from importlib import import_module

import resumable

WORDS = sys.argv[2:]
EPOCHS = int(os.environ.get("EPOCHS", 3))
#: Such as `SIGKILL train 7`: after that item of that loop, counted over all epochs.
STOP = os.environ.get("STOP", "").split()


class Mlflow:
    def open(self, nested=False):
        import mlflow

        if "in-the-background" in WORDS:
            mlflow.config.enable_async_logging()
        mlflow.set_experiment(os.environ["EXPERIMENT"])
        if "implicit" in WORDS:
            return nullcontext()
        opened = mlflow.start_run(os.environ.get("GIVEN_ID"), nested=nested)
        mlflow.log_params({"epochs": EPOCHS, "began": time.time()})
        return opened

    def log(self, values, step):
        mlflow = sys.modules["mlflow"]
        if len(values) > 1:
            mlflow.log_metrics(values, step)
        else:
            mlflow.log_metric(*next(iter(values.items())), step)


class Wandb:
    def open(self, nested=False):
        import wandb

        opened = wandb.init(id=os.environ.get("GIVEN_ID"), mode="offline", reinit="finish_previous")
        opened.config.update({"epochs": EPOCHS})
        return opened

    def log(self, values, step):
        sys.modules["wandb"].log(values, step)


class SyncedWandb:
    def open(self, nested=False):
        import tensorboardX
        import wandb

        opened = wandb.init(mode="offline", sync_tensorboard=True)
        self.writer = tensorboardX.SummaryWriter("events")
        stack = ExitStack()
        stack.enter_context(opened)
        stack.callback(self.writer.close)
        return stack

    def log(self, values, step):
        self.writer.add_scalar(*next(iter(values.items())), step)


def finish(name, count):
    print(name, count, flush=True)
    if STOP[1:] == [name, str(count)]:
        time.sleep(float(os.environ.get("PAUSE", 0)))
        os.killpg(0, signal.SIGKILL) if STOP[0] == "SIGKILL" else signal.raise_signal(signal.Signals[STOP[0]])


def train(tracker):
    steps = checks = 0

    def log(**values):
        tracker.log(values, steps if "numbered" in WORDS else None)

    log(size=7)
    for epoch in resumable.loop(range(EPOCHS), "epoch"):
        with tracker.open(nested=True) if "nested" in WORDS else nullcontext():
            log(rate=0.5**epoch)
            for _ in resumable.loop(range(4), "train", save_every=3):
                steps += 1
                log(loss=random.random(), noise=random.random())
                finish("train", steps)
            for _ in resumable.loop(range(2), "validate"):
                checks += 1
                finish("validate", checks)
            log(accuracy=random.random())
    if "nested" not in WORDS or sys.argv[1] == "mlflow":
        log(final=random.random())


random.seed(0)
if "late" not in WORDS:
    import_module(sys.argv[1])
tracker = {"mlflow": Mlflow, "wandb": SyncedWandb if "synced" in WORDS else Wandb}[sys.argv[1]]()
with (
    tracker.open() if "before" in WORDS else nullcontext(),
    resumable.Run("run", bar="none", background=False),
    nullcontext() if "before" in WORDS else tracker.open(),
):
    random.seed(0)
    train(tracker)
print("result:", random.random())
