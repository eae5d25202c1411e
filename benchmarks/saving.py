"""What a save and a restore cost in PyTorch, beside the peers. Uses a GPU if there is one."""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress

import torch
import torch.distributed.checkpoint as dcp
from common import Peak, in_new_process, table, timed
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import resumable

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH, LAYERS, BATCH, STEPS = (4096, 18, 4096, 40) if ON_GPU else (2048, 18, 128, 3)
SAVES = 4  # the first also allocates, and is left out


def now():
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def build():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), fused=True)


def step(model, optimizer, keeps_grads):
    """Returns the time spent waiting for the optimizer's state, where its copy is overlapped."""
    optimizer.zero_grad()
    model(torch.ones(BATCH, WIDTH, device=DEVICE)).sum().backward()
    start = now()
    len(optimizer.state)
    waited = now() - start
    optimizer.step()
    if not keeps_grads:
        optimizer.zero_grad()
    return waited


def peer(way, model, optimizer, folder):
    """A function that starts a save, and one that waits for it."""
    pending = []

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    if way == "torch.save":
        return lambda: torch.save(state(), f"{folder}/state.pt"), pending
    if way == "Accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator()
        accelerator.prepare(model, optimizer)
        return lambda: accelerator.save_state(folder), pending
    if way == "bare copy":
        live = [*model.state_dict().values(), *(t for it in optimizer.state.values() for t in it.values())]
        spares = [torch.empty_like(tensor, device="cpu", pin_memory=ON_GPU) for tensor in live]
        return lambda: [spare.copy_(tensor, non_blocking=True) for spare, tensor in zip(spares, live)], pending
    options = StagingOptions(ON_GPU, use_shared_memory=ON_GPU, use_async_staging=False, use_non_blocking_copy=ON_GPU)
    stager = {"async_stager": DefaultStager(options)} if way.endswith("stager") else {}
    return lambda: pending.append(dcp.async_save(state(), checkpoint_id=folder, no_dist=True, **stager)), pending


def measure_saves(way, folder):
    model, optimizer = build()
    keeps_grads, is_ours = "gradients" in way, way.startswith("resumable")
    with Peak() as unsaved:
        usual = timed(lambda: (step(model, optimizer, keeps_grads), now()), 5)
    save, pending = (None, []) if is_ours else peer(way, model, optimizer, folder)
    blocked, lost, before = [], [], unsaved.bytes
    device_before = torch.cuda.max_memory_allocated() if ON_GPU else 0
    marks = type(os)("marks")  # out of discovery's sight
    marks.left = None
    run = resumable.Run(
        folder + "/run", every=None, keep=1, bar="none", background="blocking" not in way, ignore="peak"
    )
    with suppress(Measured), Peak() as peak, run:
        for _ in resumable.loop(range(SAVES + 1)):
            if marks.left is not None:
                gap = now() - marks.left
                blocked.append(gap + sum(step(model, optimizer, keeps_grads) for _ in range(STEPS)))
                lost.append(now() - marks.left - STEPS * usual)
                while pending:
                    pending.pop().result()
                while is_ours and run._job.engine.saver.writer.is_busy:
                    time.sleep(0.01)
            if len(blocked) == SAVES:
                device_extra = torch.cuda.max_memory_allocated() - device_before if ON_GPU else 0
                medians = [statistics.median(values[1:]) for values in (blocked, lost)]
                print(json.dumps([*medians, max(peak.bytes - before, 0), device_extra]), flush=True)
                raise Measured
            marks.left = now()
            run.save() if is_ours else save()


class Measured(Exception):
    """Leaves a run without its last save."""


def measure_restore(folder):
    def resume(model, optimizer):
        with resumable.Run(folder + "/run", bar="none", ignore="folder"):
            for _ in resumable.loop(range(1)):
                step(model, optimizer, keeps_grads=False)

    def load(model, optimizer):
        state = torch.load(f"{folder}/state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    model, optimizer = build()
    resume(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
    times = {resume: [], load: []}
    for restore in [resume, load] * 5:
        optimizer.state.clear()
        times[restore].append(timed(lambda: (restore(model, optimizer), now()), 1))
    print(json.dumps([statistics.median(found) for found in times.values()]))


WAYS = [
    "resumable",
    "resumable, gradients pending",
    "resumable, blocking",
    "bare copy",
    "torch.save",
    "async_save",
    "async_save, reused stager",
    "Accelerate",
]

if __name__ == "__main__" and sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        measure_restore(scratch) if sys.argv[1] == "restore" else measure_saves(sys.argv[1], scratch)
elif __name__ == "__main__":
    size = 12 * LAYERS * WIDTH**2
    print(f"{size / 1e9:.1f} GB of weights and Adam state on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")

    def row(way):
        found = in_new_process(__file__, way)
        if isinstance(found, dict):
            return way, found["error"], "", "", ""
        return (
            way,
            f"{found[0] * 1e3:.0f}",
            f"{found[1] * 1e3:.0f}",
            f"{found[2] / size:.2f}x",
            f"{found[3] / size:.2f}x",
        )

    table(["way", "blocked, ms", "training time lost, ms", "extra host memory", "device memory"], map(row, WAYS))
    ours, theirs = in_new_process(__file__, "restore")
    table(
        ["restore", "ms"], [["resumable", f"{ours * 1e3:.0f}"], ["torch.load, load_state_dict", f"{theirs * 1e3:.0f}"]]
    )
