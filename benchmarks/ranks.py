"""Several ranks over gloo on loopback: what agreeing costs a step, and the bytes that each writes and reads."""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import table
from torch.distributed.fsdp import fully_shard

from resumable import Run, loop


def between_steps(items):
    """The mean time from the end of one 10 ms step to the start of the next."""
    gaps, left = [], None
    for _ in items:
        gaps.append(time.perf_counter() - left if left else 0)
        time.sleep(0.01)
        dist.barrier()
        left = time.perf_counter()
    return statistics.mean(gaps[5:])


def rank_main(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    if size == 2:
        plain = between_steps(range(500))
        with Run(f"{folder}/idle", bar="none"):
            wrapped = between_steps(loop(range(500)))
        Path(folder, f"cost-{rank}").write_text(str(wrapped - plain))
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))))
    optimizer = torch.optim.Adam(model.parameters())
    opened = set()
    sys.addaudithook(lambda event, given: event == "open" and given[1] == "r" and opened.add(str(given[0])))
    for attempt in range(2):  # the second time is a resume
        opened.clear()
        with Run(f"{folder}/run", bar="none", ignore=["opened", "attempt"]):
            for _ in loop(range(1)):
                model(torch.ones(1, 1024)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
    Path(folder, f"read-{rank}").write_text(str(sum(os.path.getsize(it) for it in opened if it.endswith("tensors"))))
    dist.destroy_process_group()


def rows():
    for size in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(rank_main, (size, folder), size)
            files = list(Path(folder).glob("run/ckpt-*/*.safetensors"))
            owners = ["".join(re.findall(r"@(\d{1,2})$", file.stem)) or "0" for file in files]
            written = [sum(f.stat().st_size for f, o in zip(files, owners) if o == str(rank)) for rank in range(size)]
            yield f"most bytes written by a rank of {size}, FSDP2", f"{max(written) / 1e6:.1f} MB"
            read = max(int(path.read_text()) for path in Path(folder).glob("read-*"))
            yield "most bytes in the files that one opens to resume", f"{read / 1e6:.1f} MB"
            if size == 2:
                cost = max(float(path.read_text()) for path in Path(folder).glob("cost-*"))
                yield "agreement on 2 ranks", f"{cost * 1e6:.0f} µs a step, {cost / 0.01:.2%} of 10 ms"


if __name__ == "__main__":
    table(["measure", "result"], rows())
