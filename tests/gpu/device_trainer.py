"""A trainer that holds a device's tensors in many ways. Run as `device_trainer.py DEVICE [OPTION...]`."""

import copy
import os
import sys
from collections import deque

import torch
from torch import nn

import resumable

if sys.argv[1].startswith("sim"):
    import simulated

device, options = torch.device(sys.argv[1]), sys.argv[2:]
if "cramped" in options:
    from resumable._storage.writing import copies

    copies._ALWAYS_AFFORDED, copies.own_share_of_memory = 0, lambda: 0
torch.get_device_module(device).set_device(device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.trace = torch.zeros(4, device=device)

    def forward(self, x):
        if not hasattr(self, "cache"):
            self.register_buffer("cache", torch.rand(4, device=x.device), persistent=False)
        self.trace = 0.9 * self.trace + x.mean(0)
        return self.layers(x + self.trace * self.cache)

    def get_extra_state(self):
        return {"trace": self.trace}

    def set_extra_state(self, state):
        self.trace = state["trace"]


def places(values):
    return ["here" if it.device == device else str(it.device) for it in values]


torch.manual_seed(0)
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
scaler = torch.amp.GradScaler(device.type, growth_interval=2)
loader = torch.utils.data.DataLoader(torch.randn(9, 4), 3, shuffle=True)
average = [it.detach().clone() for it in model.parameters()]
recent, losses, best, kept = deque(maxlen=1200), [], None, {}
with resumable.Run(
    "run",
    bar="none",
    background="blocking" not in options,
    ignore=["simulated:_generators", "simulated:elsewhere", "simulated:_overwritten", "simulated:to_host"],
):
    for epoch in resumable.loop(range(2), "epoch"):
        total = torch.zeros((), device=device)
        for step, x in enumerate(resumable.loop(loader, "train", save_every=1 if "saving" in options else None)):
            print(f"step {epoch}.{step}", flush=True)
            if os.environ.get("DIE_AT") == f"{epoch}.{step}":
                os.kill(os.getpid(), 9)
            loss = model(x.to(device) + torch.randn(4, device=device)).square().mean()
            scaler.scale(loss).backward()
            if step != 1:  # so that some saves have gradients
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            for mean, parameter in zip(average, model.parameters()):
                mean.lerp_(parameter.detach(), 0.1)
            total += loss.detach()
            losses.append(loss.detach().cpu())
            recent.extend(it.clone() for it in torch.rand(400 if "long" in options else 2, 2, device=device))
            if "stale" in options:
                output = torch.ones(3, device=device)
                simulated.overwrite(output)
                kept[epoch, step] = output
            if "nan" in options and (epoch, step) == (1, 0):
                model.layers[0].weight.data[0] = torch.nan
        best = copy.deepcopy(model)

moments = [it for state in optimizer.state.values() for it in state.values()]
held = [
    *model.parameters(),
    *model.buffers(),
    model.trace,
    *best.parameters(),
    *moments,
    *average,
    total,
    *recent,
    *losses,
]
print("result:", [it.cpu().tolist() for it in held], scaler.get_scale(), torch.rand(1, device=device).item())
print("result: places", places(held))
if device.type == "sim":
    print("elsewhere:", simulated.elsewhere)
