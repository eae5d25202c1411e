"""What a save moves and holds: bytes from a simulated device to the host, and the host memory of several DDP ranks."""

import json
import os
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from common import Measured, Peak, in_new_process, private_memory, table, wait_for_checkpoint

import resumable

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/gpu"))


def crossing():
    """BERT base of which only the pooler changes."""
    import simulated
    from transformers import BertConfig, BertModel

    model, totals = BertModel(BertConfig()).to("sim"), []
    ignored = ["totals", *(f"simulated:{name}" for name in ("_generators", "elsewhere", "to_host"))]
    with suppress(Measured), resumable.Run("run", bar="none", every=None, ignore=ignored):
        for number in resumable.loop(range(6), save_every=1):
            if number:
                wait_for_checkpoint("run", number)
            totals.append(sum(simulated.to_host))
            if number == 5:
                raise Measured
            model.pooler.dense.weight.data.add_(1)
    torch.save({key: value.cpu() for key, value in model.state_dict().items()}, "plain.pt")
    saves = [after - before for before, after in pairwise(totals)]
    return {
        "What changes in a step": model.pooler.dense.weight.nbytes,
        "The first save": saves[0],
        "The dearest of the next four": max(saves[1:]),
        "torch.save": sum(simulated.to_host) - totals[-1],
    }


def our_first_save(model, optimizer, step):
    with suppress(Measured), resumable.Run("run", bar="none", every=None):
        for number in resumable.loop(range(2), save_every=1):
            if number:
                wait_for_checkpoint("run", 1)
                dist.barrier()
                raise Measured
            step()


def async_save(model, optimizer, step):
    import torch.distributed.checkpoint as dcp

    step()
    dcp.async_save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id="dcp").result()


WAYS = {"resumable": our_first_save, "async_save": async_save}


def rank_main(rank, size, way):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=size)
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        model(torch.randn(8, 2048)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    for _ in range(3):
        step()
    before = private_memory()
    with Peak() as peak:
        WAYS[way](model, optimizer, step)
    Path(f"extra-{rank}").write_text(str(peak.bytes - before))
    dist.destroy_process_group()


def extra_memory(size, way):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        torch.multiprocessing.spawn(rank_main, (size, way), size)
        return f"{sum(int(path.read_text()) for path in Path().glob('extra-*')) / 1e6:,.0f}"


if __name__ == "__main__" and sys.argv[1:] == ["--crossing"]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(json.dumps(crossing()))
elif __name__ == "__main__":
    crossed = in_new_process(__file__, "--crossing")
    if "error" in crossed:
        sys.exit(crossed["error"])
    table(["from device to host", "MB"], ((name, f"{count / 1e6:.1f}") for name, count in crossed.items()))
    header = ["DDP ranks, with 404 MB of state", *(f"{way}: the sum of the ranks' extra peaks, MB" for way in WAYS)]
    table(header, ([size, *(extra_memory(size, way) for way in WAYS)] for size in (1, 2, 4)))
