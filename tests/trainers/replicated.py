"""Two ranks with one array in common and one of their own. Each says how many MiB its saves have copied."""

import sys
import time

import torch
import torch.distributed as dist

import resumable
from resumable._ranks import several
from resumable._storage.writing import copies
from resumable_adapters.torch import host_copies

dist.init_process_group("gloo")
rank, copied = dist.get_rank(), []
take = host_copies.HostCopy.take
host_copies.HostCopy.take = lambda copy, live: (copied.append(live.nbytes >> 20), take(copy, live))
copies.WORTH_WAITING_FOR, several._LATEST_ARRIVAL = 1 << 20, 1.0 if "late" in sys.argv else 60.0
if "cramped" in sys.argv and rank:
    copies._ALWAYS_AFFORDED, copies.own_share_of_memory = 0, lambda: 0

common, own = torch.zeros(8 << 18), torch.zeros(2 << 18)
with resumable.Run("run", bar="none", keep=9, ignore="copied"):
    for step in resumable.loop(range(4), save_every=1):
        if "late" in sys.argv and rank and step:
            dist.barrier()
        common += 1
        own += 10 + rank
        common[0] += rank * (step == 2)  # from here on the ranks differ in that too
        time.sleep(0.3)
        if "late" in sys.argv and not rank and step < 3:
            dist.barrier()  # which the other rank comes to only after its save point
dist.barrier()
print(f"result: rank {rank} copied {[it for it in copied if it]}")
