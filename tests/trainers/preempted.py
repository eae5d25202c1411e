"""A PyTorch trainer with two workers, to be signalled."""

import os
import random
import sys
import time

import numpy as np
import torch
from torch_cases import Augmented, report

import resumable

if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    torch.multiprocessing.set_start_method(os.environ.get("METHOD", "fork"), force=True)
    torch.multiprocessing.set_forkserver_preload(["torch_cases"])
    loader = torch.utils.data.DataLoader(
        Augmented(12), 2, shuffle=True, num_workers=2, persistent_workers="persistent" in sys.argv
    )
    unwrapped = torch.utils.data.DataLoader(Augmented(4), 2, num_workers=2)
    model = torch.nn.Linear(5, 1)
    optimizer = torch.optim.Adam(model.parameters())
    signals = os.environ.get("SIGNALS", "TERM INT USR1").split()
    with resumable.Run("run", bar="none", every=0 if "saving" in sys.argv else None, signals=signals):
        for epoch in resumable.loop(range(2 if "short" in sys.argv else 3), "epoch"):
            for step, batch in enumerate(resumable.loop(loader, "train")):
                print(f"step {epoch}.{step}", flush=True)
                model(batch.float()).sum().backward()
                optimizer.step()
                time.sleep(float(os.environ.get("PAUSE", 0)))
            print(f"validating {epoch}", flush=True)
            for batch in unwrapped:
                model(batch.float()).sum().backward()
                time.sleep(float(os.environ.get("PAUSE", 0)))
    report(model)
