"""Checks that need the simulated accelerator in their process. Run as `device_cases.py NAME`."""

import sys
from contextlib import suppress
from itertools import pairwise

import simulated
import torch
from torch import nn

import resumable
from resumable._plugins import ask, live_array
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._protocols import Adapter

IGNORED = [f"simulated:{name}" for name in ("_generators", "elsewhere", "_overwritten", "to_host")]


class Crash(Exception):
    pass


def run(**options):
    forget_earlier_runs()
    return resumable.Run("run", bar="none", ignore=[*IGNORED, "crash", "crossed"], **{"background": False} | options)


def frozen_weights_stay_on_the_device(background):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 1024).requires_grad_(False), nn.Linear(1024, 32)).to("sim")
    crossed = []
    with run(background=background):
        for step in resumable.loop(range(6), save_every=1):
            crossed.append(sum(simulated.to_host))
            model[1].weight.data.add_(1)
            model[0].weight.data[7, 7] += step == 3  # which no version counter shows
    trained, frozen = model[1].weight.nbytes, model[0].weight.nbytes
    by_save = [after - before for before, after in pairwise(crossed)]
    assert [size // trained for size in by_save[1:]] == [1, 1, 1 + frozen // trained, 1 + frozen // trained], by_save
    assert by_save[0] < 1.1 * (frozen + trained), by_save
    assert resumable.load("run").state["model"]["0.weight"].equal(model[0].weight.cpu())


def in_the_background():
    frozen_weights_stay_on_the_device(True)


def while_training_waits():
    frozen_weights_stay_on_the_device(False)


def copies_in_pieces():
    weights = torch.zeros(1_000_003).to("sim")
    with resumable.Run("run", bar="none", ignore=IGNORED, keep=9):
        for _ in resumable.loop(range(5), save_every=1):
            weights += torch.arange(1_000_003.0).to("sim")
    for steps in range(1, 6):
        assert resumable.load(f"run/ckpt-{steps:08}").variables["weights"].equal(steps * torch.arange(1_000_003.0))
    assert simulated.to_host[-5:].count(1 << 21) == 1, simulated.to_host


def many_tensors_on_several_devices():
    places = ["sim:0", "sim:1", "cpu"] * 6
    model = nn.ModuleList(nn.Linear(2, 2).to(place) for place in places)
    values = list(model.state_dict().values())
    for together, alone in zip(ask(Adapter.arrays, values), map(live_array, values), strict=True):
        assert (together.meta, together.identity, together.span()) == (alone.meta, alone.identity, alone.span())
        assert (together._turn and together._turn._device) == (alone._turn and alone._turn._device)
    del values, together, alone
    first = model[1].bias.detach().cpu()
    with run(background=True, keep=9):
        for _ in resumable.loop(range(4), save_every=1):
            model[1].bias.data.mul_(2)
    for steps in range(1, 5):
        assert resumable.load(f"run/ckpt-{steps:08}").state["model"]["1.bias"].equal(first * 2**steps)


class OwnLoad(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def an_optimizer_with_its_own_load():
    def train(crash):
        model = nn.Linear(300, 300, bias=False).to("sim")
        optimizer = OwnLoad(model.parameters(), foreach=False)
        made.clear()
        with suppress(Crash), run():
            for step in resumable.loop(range(3), save_every=1):
                if step == 2:
                    if crash:
                        raise Crash
                    break
                model.weight.grad = torch.ones(300, 300).to("sim")
                optimizer.step()
                optimizer.zero_grad()
        return optimizer.state[model.weight]["exp_avg"].cpu()

    def counted(make):
        return lambda *given, **named: (made.append(it := make(*given, **named)), it)[1]

    made = []
    IGNORED.append("made")
    torch.empty_like, torch.empty_permuted = counted(torch.empty_like), counted(torch.empty_permuted)
    assert train(True).equal(train(False))
    assert sum(not it.is_cpu and it.dim() == 2 for it in made) == 2


def handles_for_addresses():
    """As on MPS, where the handles of two buffers lie 16 bytes apart however large those are."""
    handles, real = {}, torch.UntypedStorage.data_ptr

    def handle(storage):
        return (
            16 * handles.setdefault(real(storage), len(handles) + 1) if storage.device.type == "sim" else real(storage)
        )

    torch.UntypedStorage.data_ptr = handle
    torch.Tensor.data_ptr = lambda it: handle(it.untyped_storage()) + it.storage_offset() * it.itemsize

    def train(crash):
        kept = []
        with suppress(Crash), run():
            for step in resumable.loop(range(4), save_every=1):
                if crash and step == 3:
                    raise Crash
                kept.append(torch.full((64,), float(step)).to("sim"))
        return [it.cpu().tolist() for it in kept]

    train(True)
    assert train(False) == [[float(step)] * 64 for step in range(4)]


def overwritten_gradients():
    model = nn.Linear(2, 1).to("sim")
    with run():
        for _ in resumable.loop(range(2), save_every=1):
            model.weight.data.add_(1)
            model.weight.grad = gradient = torch.ones(1, 2).to("sim")
            simulated.overwrite(gradient)
    assert resumable.load("run").state["model"]["weight"].equal(model.weight.cpu())


def paged_state():
    def train(crash):
        kept = []
        with suppress(Crash), run():
            for step in resumable.loop(range(2), save_every=1):
                if crash and step:
                    raise Crash
                kept.append(torch.ones(2).to("sim"))
                vars(kept[-1]).update(is_paged=True, page_deviceid=0, own=7)
        return vars(kept[0])

    train(True)
    assert train(False) == {"own": 7}


globals()[sys.argv[1]]()
