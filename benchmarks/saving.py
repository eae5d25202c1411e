"""What a save and a restore cost in PyTorch, beside the peers and the floor. Uses a GPU if there is one.

Each way has a process of its own. Training waits until a save is durable, so all the CPU time is the save's.
"""

import argparse
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir, suppress

import numpy as np
import torch
import xxhash
from common import Measured, Peak, clocks, in_new_process, private_memory, table, timed, wait_for_checkpoint

import resumable

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SAVES, WARM_UP = 9, 2  # the first saves allocate, and learn what changes


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def layers(count, is_frozen, width=2048):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)), torch.nn.Linear(width, 40))
    model[:-1].requires_grad_(not is_frozen)
    return model.to(DEVICE), lambda: model(torch.randn(8, width, device=DEVICE)).square().sum()


def lora():
    """The shape of distilgpt2, whose embeddings are tied."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), LoraConfig(r=8, fan_in_fan_out=True)).to(DEVICE)
    tokens = torch.randint(50_000, (1, 16), device=DEVICE)
    return model, lambda: model(tokens, labels=tokens).loss


WORKLOADS = {
    "dense": lambda: layers(8, False),
    "dense, twice as wide": lambda: layers(8, False, 4096),
    "frozen": lambda: layers(24, True),
    "frozen, ten times the size": lambda: layers(240, True),
    "LoRA": lora,
}


def build(workload):
    model, loss = WORKLOADS[workload]()
    optimizer = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], fused=True)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, optimizer, step


# Each peer gives a function that starts a save, and returns one that waits until it is durable.


def torch_save(model, optimizer):
    def save(number):
        with open(f"{number}.pt", "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        return lambda: None

    return save


def async_save(model, optimizer):
    import torch.distributed.checkpoint as dcp

    def save(number):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return dcp.async_save(state, checkpoint_id=str(number), no_dist=True).result

    return save


def moonclip(model, optimizer):
    from moonclip import CheckpointManager

    manager = CheckpointManager("./moonclip")

    def save(number):
        manager.save(step=number, model=model, optimizer=optimizer)
        return manager.flush

    return save


def floor(model, optimizer):
    """Copies what trains, hashes it and writes it past the page cache. What it blocks for is the bare copy."""
    live = [it.detach() for p, state in optimizer.state.items() for it in (p, state["exp_avg"], state["exp_avg_sq"])]
    sizes = [it.numel() for it in live]
    memory = mmap.mmap(-1, 4 * sum(sizes) + -4 * sum(sizes) % mmap.PAGESIZE)
    copies = torch.frombuffer(memory, dtype=torch.float32, count=sum(sizes)).split(sizes)

    def write(number):
        xxhash.xxh3_64(memory)
        descriptor = os.open(str(number), os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.write(descriptor, memory)
        os.fsync(descriptor)
        os.close(descriptor)

    def save(number):
        for copy, tensor in zip(copies, live):
            copy.copy_(tensor.view(-1))
        return lambda: write(number)

    return save


PEERS = {"torch.save and fsync": torch_save, "async_save": async_save, "moonclip": moonclip, "the floor": floor}


def saves_of_a_peer(way, model, optimizer, step):
    rows, save = [], PEERS[way](model, optimizer)
    for number in range(SAVES):
        step()
        now()
        before = clocks()
        wait = save(number)
        blocked = now() - before[0]
        wait()
        rows.append([blocked, *(clocks() - before), private_memory()])
    return rows


def our_saves(model, optimizer, step):
    """Like the peers, it deletes nothing."""
    rows, before = [], None
    with suppress(Measured), resumable.Run("run", every=None, keep=SAVES, bar="none") as run:
        for number in resumable.loop(range(SAVES + 1)):
            if number:
                blocked = now() - before[0]
                wait_for_checkpoint("run", number)
                rows.append([blocked, *(clocks() - before), private_memory()])
            if number == SAVES:
                raise Measured
            step()
            now()
            run.save()
            before = clocks()
    return rows


def measure_saves(workload, way):
    model, optimizer, step = build(workload)
    step()
    unsaved = private_memory()
    with Peak(interval=0.05) as peak:
        rows = our_saves(model, optimizer, step) if way == "resumable" else saves_of_a_peer(way, model, optimizer, step)
    found = dict(zip(("blocked", "durable", "cpu", "bytes", "held"), np.median(rows[WARM_UP:], axis=0)))
    dearest = max(cpu for _, _, cpu, *_ in rows[WARM_UP:])
    return found | {"held": found["held"] - unsaved, "peak": peak.bytes - unsaved, "dearest": dearest}


def measure_restore():
    model, optimizer, step = build("dense")

    def resume(model, optimizer):
        with resumable.Run("run", bar="none"):
            for _ in resumable.loop(range(1)):
                step()

    def load(model, optimizer):
        state = torch.load("0.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    resume(model, optimizer)
    torch_save(model, optimizer)(0)
    times = {resume: [], load: []}
    for restore in [resume, load] * 5:
        optimizer.state.clear()
        times[restore].append(timed(lambda: (restore(model, optimizer), now()), 1))
    return [statistics.median(found) for found in times.values()]


def row(workload, way, rounds):
    errors = [found["error"] for found in rounds if "error" in found]
    if errors and way == "resumable":
        sys.exit(f"a save of the {workload} state failed: {errors[0]}")
    if errors:
        return workload, way, errors[0]
    found = {key: statistics.median(it[key] for it in rounds) for key in rounds[0]}
    times = (f"{found[key] * 1e3:,.0f}" for key in ("blocked", "cpu", "dearest", "durable"))
    return (
        workload,
        way,
        *times,
        f"{found['bytes'] / 1e6:.1f}",
        *(f"{max(found[it], 0) / 1e6:,.0f}" for it in ("held", "peak")),
    )


def rows(workloads, count, is_alone):
    """In rounds, since a disk's speed drifts."""
    for workload in workloads:
        is_compared = workload in ("dense", "frozen") and not is_alone
        ways = ["resumable", *(PEERS if is_compared else ["the floor"] * workload.startswith("dense"))]
        rounds = [
            [in_new_process(__file__, "--one", workload, way) for way in ways]
            for _ in range(count if is_compared else 1)
        ]
        yield from (row(workload, way, found) for way, found in zip(ways, zip(*rounds)))


if __name__ == "__main__" and sys.argv[1:2] == ["--one"]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(json.dumps(measure_saves(*sys.argv[2:]) if sys.argv[2:] else measure_restore()))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"any of: {list(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without the peers")
    args = parser.parse_args()
    print(f"On {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
    times = "blocked, ms", "CPU, ms", "CPU of the dearest save, ms", "durable, ms"
    table(
        ["state", "way", *times, "written, MB", "held, MB", "peak, MB"], rows(args.workloads, args.rounds, args.alone)
    )
    ours, theirs = (f"{seconds * 1e3:.0f}" for seconds in in_new_process(__file__, "--one"))
    table(["restore of the dense state", "ms"], [["resumable", ours], ["torch.load, load_state_dict", theirs]])
