"""A tensor that is larger than its storage costs what the storage does."""

from pathlib import Path

import pytest
import torch

import resumable
from replaying import assert_goes_on_exactly, crash, tick

#: Each is 160 GB or more if it is made dense.
VIEWS = {
    "unfold": lambda data: data.unfold(0, 200_000, 1),
    "expand": lambda data: data.expand(200_000, -1),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_costs_what_its_storage_does(kind):
    view_of = VIEWS[kind]

    def trainer(run, loop):
        series, seen = torch.arange(400_000.0), []
        old, new, alone = view_of(series), view_of(series), view_of(torch.ones(400_000))
        with run:
            for epoch in loop(range(2), "epoch"):
                seen.append(old[0].sum().item())
                for step in loop(range(2), "train"):
                    tick()
                    series += 1
                    seen += [old[step].sum().item(), new[step].sum().item(), alone[step].sum().item(), alone.stride()]
                    new, alone = view_of(series[1:]), view_of(series * epoch)
        return seen

    crash(trainer, "run", 3)
    assert_goes_on_exactly(trainer, "run", 3)
    assert sum(path.stat().st_size for path in Path("run").rglob("*.safetensors")) < 50e6


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(200, 1)
        self.register_buffer("positions", torch.arange(200.0).expand(1000, -1))


def test_windows_as_a_loops_source_and_as_a_buffer():
    def trainer(run, loop):
        model, windows = Model(), torch.randn(4000).unfold(0, 200, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(windows), 1000, shuffle=True)
        with run:
            for (batch,) in loop(loader):
                tick()
                optimizer.zero_grad()
                model(batch + model.positions[0] / 200).square().mean().backward()
                optimizer.step()
        return model.weight.tolist(), model.positions.stride()

    crash(trainer, "run", 2)
    assert_goes_on_exactly(trainer, "run", 2)
    assert torch.equal(resumable.load("run").state["model"]["positions"], Model().positions)


class Touchy:
    @property
    def __class__(self):
        raise KeyError("it was looked at")


def test_the_adapter_asks_no_value_for_its_class():
    def trainer(run, loop):
        model, held = Model(), [Touchy()]
        with run:
            for _ in loop(range(3)):
                tick()
                held.append(Touchy())
        return len(held), model.in_features

    crash(trainer, "run", 2)
    assert_goes_on_exactly(trainer, "run", 2)
