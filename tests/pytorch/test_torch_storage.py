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
    read = tensors.bytes_of
    monkeypatch.setattr(tensors, "bytes_of", lambda tensor: read(tensor) if tensor.dtype != torch.float64 else 1 / 0)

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


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, dtype=torch.bfloat16)
        self.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
        self.register_buffer("later", torch.zeros(2))
        self.register_buffer("best", torch.tensor(torch.inf))


@pytest.mark.parametrize("background", [True, False])
def test_masks_and_losses_are_no_alarm_but_weights_are(background):
    model = Masked()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(RuntimeWarning) as told, Run("run", keep=1, background=background):
        for step in loop(range(5), save_every=1):
            loss = torch.tensor(torch.nan)
            model.later.fill_(-torch.inf)
            model.weight.grad = None if step < 4 else torch.full_like(model.weight, loss)
            model.best.fill_(torch.inf if step < 1 else step)
            model.bias.grad = torch.full_like(model.bias, loss if step == 3 else 1)
            optimizer.step()
    (warning,) = told
    assert "ckpt-00000004 are not finite: model.bias. " in str(warning.message)
    assert resumable.Store("run").names() == ["ckpt-00000003", "ckpt-00000006"]


class Agent:
    def __init__(self):
        self.model = nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters())

    def state_dict(self):
        return {"net": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["net"])


@pytest.mark.parametrize("kind", ["inside a state_dict", "beside a loss module"])
def test_weights_are_watched_wherever_they_are(kind):
    holder = Agent() if kind == "inside a state_dict" else [nn.MSELoss(), torch.ones(1, requires_grad=True)]
    with pytest.warns(RuntimeWarning, match="ckpt-00000003 are not finite: holder"), Run("run"):
        for step in loop(range(4), save_every=1):
            (holder.model.bias if isinstance(holder, Agent) else holder[1]).data += torch.inf if step == 2 else 1


def test_a_gradient_that_has_overflowed_is_no_alarm(recwarn):
    model = nn.Linear(1, 1)
    with Run("run"):
        for _ in loop(range(2)):
            model.bias.grad = torch.full_like(model.bias, torch.nan)
    assert not recwarn.list and not resumable.Store("run").manifest("ckpt-00000001").non_finite


def test_an_optimizers_step_is_filled_in_place():
    """A captured CUDA graph has its address."""
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    optimizer = torch.optim.Adam(model.parameters())
    with Run("run"):
        for _ in loop(range(3)):
            optimizer.step()
    other = torch.optim.Adam(model.parameters())
    other.step()
    addresses = [it.data_ptr() for it in other.state[model.bias].values()]
    resumable.load("run").restore(optimizer=other)
    assert [it.data_ptr() for it in other.state[model.bias].values()] == addresses
    assert other.state[model.bias]["step"] == 3


def test_a_private_part_of_pytorch_that_is_missing_is_named_or_done_without(monkeypatch):
    model = nn.Linear(1, 1)
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy", raising=False)
    with Run("run"):
        for _ in loop(range(2)):
            model(torch.ones(1)).backward()
    monkeypatch.delattr(torch._C, "_get_privateuse1_backend_name")
    message = r"torch \S+ lacks something .*_get_privateuse1_backend_name"
    with pytest.raises(resumable.ResumeError, match=message), Run("other"):
        for _ in loop(range(2)):
            model(torch.ones(1)).backward()


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_other_readers_get_narrow_floats_as_what_they_are(name):
    import safetensors

    if not hasattr(torch, name):
        pytest.skip("this PyTorch lacks it")
    model = torch.nn.Module()
    model.register_buffer("narrow", torch.arange(6, dtype=torch.uint8).view(2, 3).view(getattr(torch, name)))
    with resumable.Run("run", {"model": model}):
        for _ in resumable.loop(range(1)):
            pass
    with safetensors.safe_open("run/ckpt-00000001/model.safetensors", "pt") as file:
        assert file.get_slice("narrow").get_dtype() != "U8"
        assert file.get_slice("narrow").get_shape() == [2, 6 if name.endswith("x2") else 3]
    assert resumable.load("run").state["model"]["narrow"].view(torch.uint8).flatten().tolist() == list(range(6))
