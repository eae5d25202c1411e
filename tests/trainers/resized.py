"""An unchanged trainer with a global batch of 8, on any number of ranks. It logs the samples of each step."""

import os
import signal
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

KIND, *WORDS = sys.argv[1:]
RANKS = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
rows = torch.randn(48, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
workers, accumulated = int("workers" in WORDS), 2 if "accumulated" in WORDS else 1

if KIND == "accelerate":
    from accelerate import Accelerator, DataLoaderConfiguration

    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "ACCELERATE_CPU_AFFINITY": "0"}
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(range(48), 8 // RANKS, shuffle=True))
else:
    dist.init_process_group("gloo")
    if KIND == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(range(48), 8 // RANKS, sampler=DistributedSampler(range(48)), num_workers=workers)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 3 * len(loader) // accumulated)

for epoch in range(3):
    (loader if KIND == "accelerate" else loader.sampler).set_epoch(epoch)
    for index, batch in enumerate(loader):
        os.write(1, f"\nsamples {epoch} {index} {' '.join(map(str, batch.tolist()))}\n".encode())
        is_due = (index + 1) % accumulated == 0
        with nullcontext() if is_due else model.no_sync():
            (model(rows[batch]) - rows[batch, :1]).square().mean().backward()
        if is_due:
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if os.environ.get("STOP") == f"{epoch} {index}":
            os.kill(os.getpid(), signal.SIGTERM)

weights = [it.full_tensor() if KIND == "fsdp" else it for it in model.parameters()]
print("\nresult:", [scheduler.last_epoch, *torch.cat([it.flatten() for it in weights]).tolist()], flush=True)
del model, optimizer, weights
if dist.is_initialized():
    dist.barrier()
