"""The same three lines under DDP: torchrun --standalone --nproc-per-node 2 --max-restarts 3 torchrun_ddp.py"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from toy import digest, network, points

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--samples", type=int, default=1024)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
data = points(args.samples)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(network())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(int(os.environ["RANK"]))

with resumable.Run("runs/ddp", every="1min"):  # added
    for epoch in resumable.loop(range(args.epochs), "epoch"):  # wrapped
        sampler.set_epoch(epoch)
        total = 0.0
        for x, y in resumable.loop(loader, "train"):  # wrapped
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.item()

print(f"result: rank {dist.get_rank()}, loss {total / len(loader)!r}, weights {digest(model)}\n", end="", flush=True)
dist.barrier()
del model  # PyTorch can deadlock at exit if a DDP model outlives its gloo group
dist.destroy_process_group()
