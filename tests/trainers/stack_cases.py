"""Trainers under Accelerate and Fabric. As a script, it is a rank that crashes and resumes the named ones."""

import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, default_collate

sys.path.append(str(Path(__file__).parent.parent))
import resumable
from replaying import Crash, Steps, attempt, tick

RANKS = int(os.environ.get("WORLD_SIZE", 1))
#: With either number of ranks, the last batch is short.
SAMPLES = 11 if RANKS == 1 else 21
LOADS = "loads.bin"


class Noisy(Dataset):
    """Draws from the generator that dropout uses too, and leaves a byte in a file for each sample that it loads."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with open(LOADS, "ab") as file:
            file.write(bytes([index]))
        return torch.arange(4.0) * index / SAMPLES + torch.randn(4) / 10, torch.tensor(index % 2)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(1)).tolist())


class StatefulStream(IterableDataset):
    start = done = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < SAMPLES:
            self.done += 1
            yield Noisy()[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Drawing(Sampler):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return (int(torch.randint(SAMPLES, ())) for _ in range(SAMPLES))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "drawing": lambda: DataLoader(Noisy(), 2, sampler=Drawing(), num_workers=1),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful-stream": lambda: DataLoader(StatefulStream(), 2),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 1, 0)),
}
CONFIGURATIONS = {
    "seedable": {"use_seedable_sampler": True},
    "dispatched": {"dispatch_batches": True},
    "sharded": {"dispatch_batches": False},
    "split": {"split_batches": True},
    "stateful": {"use_stateful_dataloader": True},
}


def parts(words):
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2)
    model = torch.nn.Sequential(layers[0], torch.nn.Unflatten(1, (1, 8)), layers[1], torch.nn.Flatten(), *layers[2:])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, LOADERS[next((it for it in words if it in LOADERS), "shuffled")]()


def result(model, *more):
    return [tensor.tolist() for tensor in model.state_dict().values()], more


@contextmanager
def ending_workers(loader):
    """Left to the garbage collector, each persistent one would take five seconds."""
    try:
        yield
    finally:
        loader._iterator = None


def under_accelerate(words, run, loop):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState

    GradientState._reset_state()  # as in a new process
    AcceleratorState._reset_state()
    options = {key: it for word in words for key, it in CONFIGURATIONS.get(word, {}).items()}
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=4,
        mixed_precision="bf16" if "bf16" in words else "no",
        dataloader_config=DataLoaderConfiguration(**options),
    )
    if "scaled" in words:  # as fp16 does on a GPU. It starts too high, so that steps are skipped
        accelerator.scaler = torch.amp.GradScaler(
            "cpu", init_scale=2.0**127, backoff_factor=2.0**-60, growth_interval=1
        )
    model, optimizer, loader = parts(words)
    if "collated" in words:
        loader.collate_fn = lambda rows: [it.to(accelerator.device) for it in default_collate(rows)]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    validation, seen = accelerator.prepare(DataLoader(Noisy(), 4)), []
    batches = resumable.cycle(loader) if "cycle" in words else None
    with ending_workers(loader.base_dataloader), run:
        for epoch in loop(range(2), "epoch"):
            model.train()
            accelerator.print(end="")
            for batch in loop(range(5) if batches else loader, "train"):
                x, y = next(batches) if batches else batch
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.cross_entropy(model(x), y) * 100)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                seen.append((x.sum().item(), accelerator.sync_gradients, optimizer.step_was_skipped))
                tick()
            model.eval()
            for x, y in loop(validation, "validate") if "validated" in words else ():
                with torch.no_grad():
                    seen.append(accelerator.gather_for_metrics(model(x)).tolist())
                tick()
    return result(model, seen, scheduler.get_last_lr())


def under_fabric(words, run, loop):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    precision = {"plugins": MixedPrecision("16-mixed", "cpu", scaler)} if "scaled" in words else {}
    fabric = Fabric(accelerator="cpu", devices=RANKS, precision="bf16-mixed" if "bf16" in words else None, **precision)
    if "LT_CLI_USED" not in os.environ:
        fabric.launch()
    model, optimizer, loader = parts(words)
    model, optimizer = fabric.setup(torch.compile(model, backend="eager") if "compiled" in words else model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader, steps = fabric.setup_dataloaders(loader), 0
    with run:
        for epoch in loop(range(2), "epoch"):
            for x, y in loop(loader, "train"):
                steps += 1
                with fabric.no_backward_sync(model, enabled=steps % 4 != 0):
                    fabric.backward(torch.nn.functional.cross_entropy(model(x), y))
                if steps % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                tick()
    return result(model, scheduler.get_last_lr(), scaler.get_scale())


def trainer(case):
    library, *words = case.split("+")
    return partial({"accelerate": under_accelerate, "fabric": under_fabric}[library], words)


def killed_for_real(case):
    """The launcher is to start the ranks again. Then they compare with a run that never stopped."""
    expected, total = attempt(trainer(case), None), Steps.ticks
    try:
        found = attempt(trainer(case), "killed", None if os.path.exists("once") else 8)
    except Crash:
        torch.distributed.barrier()
        Path("once").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    assert found == expected and Steps.ticks == total - 8
    print(f"result: {case} went on after the kill", flush=True)


def crashed_twice(case):
    """Ranks heed an inner loop's `save_every` once it is seen to train, which takes four batches here."""
    expected, total = attempt(trainer(case), None), Steps.ticks
    for _ in range(2):
        with pytest.raises(Crash):
            attempt(trainer(case), case, 5)
    assert attempt(trainer(case), case) == expected and Steps.ticks == total - 10, Steps.ticks
    print(f"result: {case} is exact", flush=True)


if __name__ == "__main__":
    killed_for_real(sys.argv[1])
    for case in sys.argv[2:]:
        crashed_twice(case)
