"""Trainers for several ranks. Run as `rank_cases.py KIND [OPTION...]`, with the usual variables of torchrun."""

import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import resumable
from resumable import loop

kind, options = sys.argv[1], sys.argv[2:]
dist.init_process_group("gloo")
rank = dist.get_rank()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # Defined in another order than it is used, so that DDP regroups its buckets after the first step.
        self.last, self.first, self.middle = nn.Linear(7, 1), nn.Linear(4, 7), nn.Linear(7, 7)
        self.norm, self.dropout = nn.BatchNorm1d(7) if kind != "fsdp" else nn.Identity(), nn.Dropout(0.2)

    def forward(self, x):
        return self.last(self.dropout(self.middle(self.norm(self.first(x)).tanh())))


torch.manual_seed(0)
wrappers = {"fsdp": fully_shard, "fsdp1": lambda net: FullyShardedDataParallel(net, device_id=torch.device("cpu"))}
model = wrappers.get(kind, DistributedDataParallel)(Net())
if kind == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(rank + 1)
batches = int(os.environ.get("BATCHES", 2 + ("accumulating" in options))) + 3 * rank * ("uneven" in options)
loader = torch.utils.data.DataLoader(torch.randn(3 * batches, 4), 3, shuffle=True)
pause, every = float(os.environ.get("PAUSE", 0)), os.environ.get("EVERY")

if "skewed" in options:
    from resumable._loops import meter

    meter.clock = lambda: time.monotonic() * (1 + 3 * rank) + 1000 * rank
if rank == 1 and (faults := {"full_disk", "briefly_full_disk", "slow_disk", "stuck_in_save"} & set(options)):
    from resumable._storage.format import tensor_files

    failures = iter(range(1, 4))

    def write_arrays(arrays, path, hashes, write=tensor_files.write_arrays):
        if "full_disk" in faults or ("briefly_full_disk" in faults and next(failures, 0)):
            Path("/dev/full").write_bytes(b"x")
        if "stuck_in_save" in faults:
            print("stuck", flush=True)
        time.sleep(99 if "stuck_in_save" in faults else 3 * ("slow_disk" in faults))
        return write(arrays, path, hashes)

    tensor_files.write_arrays = write_arrays
if "slow_disk" in options:
    from resumable._ranks import pulse

    pulse.SILENCE = 5  # the save takes 9 s
if os.environ.get("DIE_IN_SAVE", "").startswith(f"{rank}:"):
    folder = os.environ["DIE_IN_SAVE"][2:]
    sys.addaudithook(lambda event, given: event == "open" and folder in str(given[0]) and os.kill(os.getpid(), 9))
if "restarted" in options:
    print(f"restarts: {os.environ['TORCHELASTIC_RESTART_COUNT']}\n", end="", flush=True)
    sys.excepthook = lambda *error: time.sleep(99)  # so that its agent restarts it for the other's sake, uncounted
if "list_reads" in options:
    sys.addaudithook(lambda event, given: event == "open" and given[1] == "r" and print(f"read {given[0]}\n", end=""))


def keeping_gradients_local(is_local):
    if kind == "fsdp":
        model.set_requires_gradient_sync(not is_local)
    return model.no_sync() if is_local and kind != "fsdp" else nullcontext()


manner = {"background": "blocking" not in options, "max_time": os.environ.get("MAX_TIME")}
if "briefly_full_disk" in options:
    manner["ignore"] = "failures"  # the writer's thread counts them, and a scan that catches it doing so warns
with resumable.Run("run", every=every, keep=99, allow_inexact="INEXACT" in os.environ, **manner):
    if "tracked" in options:
        import wandb

        with wandb.init(mode="offline", dir=f"rank-{rank}") as tracker:
            print(f"ids: {resumable.current().id} {tracker.id}", flush=True)
    for epoch in loop(range(int(os.environ.get("EPOCHS", 2))), "epoch"):
        total, text = 0.0, "x" * 10**7 * ("long_text" in options)
        if "validation" in options and rank == 0:
            for x in loop([torch.ones(2, 4)] * 3, "val"):
                model.module.first(x)
        with model.join() if "uneven" in options else nullcontext():
            for step, x in enumerate(loop(loader, "train", save_every=int(os.environ.get("SAVE_EVERY", 99)))):
                print(f"rank {rank} step {epoch}.{step}\n", end="", flush=True)
                try:
                    with keeping_gradients_local(is_local := "accumulating" in options and step % 3 != 2):
                        loss = model(x).square().mean()
                        loss.backward()
                except RuntimeError:
                    print(f"error at {time.time()}", flush=True)
                    raise
                if not is_local:
                    optimizer.step()
                    optimizer.zero_grad()
                total += loss.item() + sum(it.sum().item() for it in model.buffers())
                time.sleep(pause)
                if "restarted" in options and (rank, epoch, step) == (1, 1, 3) and not os.path.exists("killed"):
                    os.system("mkdir killed")  # or the resume would undo it
                    os.kill(os.getpid(), 9)
        if "all_validate" in options or ("first_validates" in options and rank == 0):
            for step in loop(range(40 + 3 * rank), "test"):
                print(f"rank {rank} test {epoch}.{step}\n", end="", flush=True)
                total += model.module.first(torch.randn(4)).sum().item()
                time.sleep(pause)
        if "all_validate" in options or "first_validates" in options:
            dist.barrier()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).flatten().tolist()


print(f"result: text {len(text)}")
weights = [whole(tensor) for tensor in model.parameters()]
local = getattr(optimizer, "optim", optimizer).state
moments = {i: whole(local[p]["exp_avg"]) for i, p in enumerate(model.parameters()) if p in local}
print(
    f"result: rank {rank} {total} {whole(getattr(getattr(model, 'module', model).norm, 'running_mean', torch.ones(1)))}"
)
print(f"result: weights {weights}")
for place, moment in moments.items():
    print(f"result: moment {place} {moment}")
dist.barrier()
dist.destroy_process_group()
