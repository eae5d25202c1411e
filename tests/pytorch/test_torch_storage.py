"""What is written of a model, and what is left alone."""

import random
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import resumable
from replaying import assert_exact_at_every_step, tick
from resumable import Run, loop
from resumable._tools.cli import main
from resumable_adapters.torch import tensors


def stored_bytes(run):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(run).glob("ckpt-*/*.safetensors")}.values())


def test_tied_and_frozen_weights_are_stored_once_and_dead_logits_not_at_all():
    def trainer(run, loop):
        model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 4000, bias=False))
        model[2].weight = model[0].weight.requires_grad_(False)
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        with run:
            for _ in loop(range(4)):
                tick()
                logits = model(torch.randint(4000, (200,)))
                logits.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model[2].weight is model[0].weight, [it.tolist() for it in model.parameters()]

    assert_exact_at_every_step(trainer)
    assert 4000 * 64 * 4 < stored_bytes("run-2") < 1.2 * 4000 * 64 * 4
    assert main(["export", "run-2", "model", "model.pt"]) == 0
    assert torch.load("model.pt").keys() == {"0.weight", "1.weight", "2.weight"}


def test_a_tensor_that_was_hashed_can_still_be_resized():
    model, scratch = nn.Linear(200, 200), torch.zeros(1 << 15)
    with Run("run"):
        for step in loop(range(4), save_every=1):
            scratch.resize_(1 << (16 + step)).fill_(model.bias[0].item())
    assert model.weight.untyped_storage().resizable() and len(resumable.load("run").variables["scratch"]) == 1 << 19


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_over_a_read_only_memory_map_is_never_read(monkeypatch):
    np.save("data.npy", np.arange(1 << 20, dtype="f8").reshape(2048, 512))
    read = tensors._bytes
    monkeypatch.setattr(tensors, "_bytes", lambda tensor: read(tensor) if tensor.dtype != torch.float64 else 1 / 0)

    def trainer(run, loop):
        data, total = torch.from_numpy(np.load("data.npy", mmap_mode="r")), 0.0
        rows = list(data)
        with run:
            for step in loop(range(3)):
                tick()
                random.shuffle(rows)
                total += (data[step] + rows[0]).sum().item()
        return total

    assert_exact_at_every_step(trainer)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_buffer_over_a_read_only_memory_map_is_not_written_to():
    np.save("table.npy", np.arange(9.0))

    def trainer(run, loop):
        model, total = nn.Sequential(nn.Module()), 0.0
        model[0].register_buffer("table", torch.from_numpy(np.load("table.npy", mmap_mode="r")))
        with run:
            for step in loop(range(3)):
                tick()
                total += model[0].table[step].item()
        return total

    assert_exact_at_every_step(trainer)


class Image(torch.Tensor):
    pass


def test_many_tensors_of_a_subclass_keep_it():
    def trainer(run, loop):
        buffer = []
        with run:
            for _ in loop(range(3)):
                tick()
                buffer += [torch.zeros(2).as_subclass(Image) for _ in range(510)]
        return set(map(type, buffer))

    assert_exact_at_every_step(trainer)


def test_a_replay_buffer_of_all_sorts_of_tensors_comes_back():
    def made(number):
        plain = torch.full((2, 3), number / 7)
        sorts = [plain, plain.t(), plain.to(torch.bfloat16), plain.sum(), plain.to(torch.complex64).conj(), plain[:0]]
        return sorts[number % len(sorts)]

    def trainer(run, loop):
        base = torch.zeros(9)
        buffer = deque(((made(number), number) for number in range(600)), 600)
        with run:
            for step in loop(range(4)):
                tick()
                buffer.extend([(made(step), 0), (base[step:], 1), (torch.ones(2, requires_grad=step > 1), 2)])
                buffer[7][0].add_(1)
                base += 1
        return [(it.tolist(), it.dtype, it.is_contiguous(), it.requires_grad) for it, _ in buffer]

    assert_exact_at_every_step(trainer)
