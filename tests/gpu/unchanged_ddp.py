"""DDP with a loader that pins its batches, and no line of the library. Run as `unchanged_ddp.py cpu|cuda`."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

is_cuda, rank, size = sys.argv[1] == "cuda", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if is_cuda else torch.device("cpu")
if is_cuda:
    torch.cuda.set_device(device)
meeting = f"file://{os.path.abspath(os.environ['MEETING'])}/store"
dist.init_process_group("nccl" if is_cuda else "gloo", meeting, rank=rank, world_size=size)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 1))
model, data = nn.parallel.DistributedDataParallel(net.to(device)), torch.randn(160, 4)
optimizer, sampler = torch.optim.Adam(model.parameters()), DistributedSampler(data)
loader = DataLoader(data, 4, sampler=sampler, num_workers=1, pin_memory=is_cuda)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for step, x in enumerate(loader):
        print(f"step {epoch}.{step}", flush=True)
        model(x.to(device, non_blocking=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if (epoch, step) == (1, 3) and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
print("result:", rank, [it.tolist() for it in model.state_dict().values()])
dist.destroy_process_group()
