"""Its loops make the model, so set-up code has nothing on the device. Run as `folds.py DEVICE`."""

import os
import sys

import torch
from torch import nn

from resumable import Run, loop

if sys.argv[1].startswith("sim"):
    import simulated  # noqa: F401

torch.manual_seed(0)
scores = []
ignored = [f"simulated:{name}" for name in ("_generators", "elsewhere", "to_host")]
with Run("run", bar="none", background=False, ignore=ignored):
    for fold in loop(range(2), "fold"):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(sys.argv[1])
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for step in loop(range(3), "train", save_every=1):
            print(f"step {fold}.{step}", flush=True)
            if os.environ.get("DIE_AT") == f"{fold}.{step}":
                os.kill(os.getpid(), 9)
            model(torch.randn(2, 4, device=sys.argv[1])).square().mean().backward()
            optimizer.step()
        scores.append(model[2].bias.item())
print("result:", scores)
