"""Each test provokes a message about PyTorch, does what it says, and gets what it promises."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import resumable
from harness import Crash
from replaying import (
    assert_exact_through_crashes,
    assert_goes_on_exactly,
    assert_warned_and_refused,
    crash,
    printed_ignore,
    tick,
)
from resumable import InexactWarning, Run
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._tools.cli import main


def parts():
    model = nn.Linear(1, 1)
    return model, torch.optim.Adam(model.parameters(), 0.1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def learn(model, optimizer):
    tick()
    descend(optimizer, model(torch.rand(1)).square())


def weights_of(model):
    return [it.tolist() for it in model.parameters()]


def carrying(keep, run, loop):
    model, hidden = nn.Linear(1, 1), torch.zeros(1)
    with run:
        for _ in loop(range(5)):
            tick()
            hidden = keep(model(hidden).tanh())
    return hidden.item()


def whole_backward_passes(run, loop):
    model, optimizer = parts()
    with run:
        for _ in loop(range(3)):
            tick()
            hidden = torch.rand(1)
            for _ in range(3):
                hidden = model(hidden).tanh()
            descend(optimizer, hidden)
    return weights_of(model)


@pytest.mark.parametrize("mended", [partial(carrying, torch.detach), whole_backward_passes])
def test_a_carried_graph_is_detached_or_stays_within_a_step(mended, monkeypatch):
    monkeypatch.setattr("resumable._engine.saving.waiting.MOST_TRIES", 1)
    said = "hidden: it carries an autograd graph.*Detach it, or wrap only the loop around each whole backward pass"
    assert_warned_and_refused(partial(carrying, lambda it: it), said, 4)
    assert_exact_through_crashes(mended)


def averaging(begin, is_in_place, run, loop):
    (model, optimizer), average = parts(), nn.Linear(1, 1)
    average.weight.data = begin(model.weight.data)
    with run:
        for _ in loop(range(5)):
            learn(model, optimizer)
            if is_in_place:
                average.weight.data.lerp_(model.weight.data, 0.1)
            else:
                average.weight.data = average.weight.data.lerp(model.weight.data, 0.1)
    return weights_of(model), is_in_place and weights_of(average)


def test_an_average_that_begins_as_an_alias_gets_its_own_memory_or_is_ignored_as_printed():
    aliased = partial(averaging, lambda it: it, False)
    refusal = assert_warned_and_refused(aliased, "Give it memory of its own, and write to it in place")
    assert_exact_through_crashes(partial(averaging, torch.clone, True))
    assert_goes_on_exactly(aliased, "refused", 3, printed_ignore(refusal))


def test_a_model_is_wrapped_before_the_loops():
    def trainer(is_late, run, loop):
        model, optimizer = parts()
        model = model if is_late else nn.DataParallel(model)
        with run:
            for step in loop(range(5)):
                model = nn.DataParallel(model) if is_late and step == 0 else model
                learn(model, optimizer)
        return weights_of(model)

    assert_warned_and_refused(partial(trainer, True), "wrapped in a DataParallel.*Wrap it before the loops")
    assert_exact_through_crashes(partial(trainer, False))


class Projector:
    def __init__(self, weight):
        self.weight, self.total = weight, 0.0

    def scale(self, weight):
        self.total += weight.sum().item()
        return self.total


class Projecting(torch.optim.Optimizer):
    def __init__(self, weights, is_passed):
        super().__init__(weights, {"is_passed": is_passed})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                projector = self.state[weight].setdefault("it", Projector(None if group["is_passed"] else weight))
                weight -= 0.1 * weight.grad * projector.scale(weight if group["is_passed"] else projector.weight)


def test_an_object_in_an_optimizers_state_is_passed_its_parameter():
    def trainer(is_passed, run, loop):
        model = nn.Linear(1, 1)
        optimizer = Projecting(model.parameters(), is_passed)
        with run:
            for _ in loop(range(5)):
                learn(model, optimizer)
        return weights_of(model)

    assert_warned_and_refused(partial(trainer, False), "holds a parameter.*Pass it the parameter at each step")
    assert_exact_through_crashes(partial(trainer, True))


# Loaders


class Noise:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index + torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(3))


def loading(dataset=Noise, look=lambda loader: None, **options):
    def trainer(run, loop):
        loader, seen = DataLoader(dataset(), num_workers=1, **options), []
        look(loader)
        try:
            with run:
                for _ in loop(range(2), "epoch"):
                    for batch in loop(loader, "train"):
                        tick()
                        seen.append(batch.item())
        finally:
            if loader._iterator is not None:  # left to the garbage collector, PyTorch waits 5 s for its worker
                loader._iterator._shutdown_workers()
        return seen

    return trainer


def at_a_batch(loader):
    return next(iter(loader))


@pytest.mark.parametrize(
    ("said", "warned", "mended"),
    [
        (
            r"Iterate it only inside the run \(look at dataset\[0\] instead\)",
            loading(look=at_a_batch, persistent_workers=True),
            loading(look=lambda loader: loader.dataset[0], persistent_workers=True),
        ),
        ("or drop persistent_workers", loading(look=at_a_batch, persistent_workers=True), loading(look=at_a_batch)),
        ("IterableDataset.*Drop persistent_workers", loading(Stream, persistent_workers=True), loading(Stream)),
        ("in_order=False.*Drop that option", loading(in_order=False), loading()),
    ],
    ids=["look at a sample", "drop persistent workers", "the same for a stream", "keep the order"],
)
def test_a_loaders_options(said, warned, mended):
    assert_warned_and_refused(warned, said, 4)
    crash(mended, "run", 4)
    assert_goes_on_exactly(mended, "run", 4)


def test_data_out_of_reach_is_named_in_state():
    def train(directory, is_named, crash_at=None):
        forget_earlier_runs()
        torch.manual_seed(0)
        hidden, seen = [DataLoader(range(4), shuffle=True, generator=torch.Generator().manual_seed(0))], []
        state = {"seen": seen} | ({"data": hidden[0]} if is_named else {})
        with Run(directory, state, discover=False, background=False):
            for epoch in resumable.loop(range(3)):
                for batch in resumable.loop(hidden[0], save_every=1):
                    if len(seen) == crash_at:
                        raise Crash
                    seen.append((epoch, batch.item()))
        return seen

    with pytest.warns(InexactWarning, match="out of discovery's reach. Name it in state="):
        expected = train("warned", is_named=False)
    with pytest.raises(Crash):
        train("run", is_named=True, crash_at=6)
    assert train("run", is_named=True) == expected


# Runs


def in_phases(run, loop, is_around):
    model, optimizer = parts()
    with run:
        for phase in loop(["first", "second"], "phase") if is_around else ["first", "second"]:
            for _ in loop(range(2), phase):
                learn(model, optimizer)
    return weights_of(model)


def with_a_run_for_each_phase(run, loop):
    model, optimizer = parts()
    for phase in "first", "second":
        with Run(f"phases/{phase}", background=False, ignore="Steps") if isinstance(run, Run) else nullcontext():
            for _ in loop(range(2), phase):
                learn(model, optimizer)
    return weights_of(model)


@pytest.mark.parametrize(
    "trainer", [partial(in_phases, is_around=False), partial(in_phases, is_around=True), with_a_run_for_each_phase]
)
def test_two_phases_in_a_row_or_in_a_loop_or_with_a_run_each(trainer):
    assert_exact_through_crashes(trainer)


def test_a_cell_that_is_run_again_makes_its_model_and_optimizer_anew():
    def cell(directory, model, optimizer, crash_at=None):
        with Run(directory, ignore="crash_at"):
            for step in resumable.loop(range(3)):
                descend(optimizer, model(torch.ones(1)))
                if step == crash_at:
                    raise Crash
        return weights_of(model)

    def anew():
        torch.manual_seed(0)
        return parts()

    with pytest.raises(Crash):
        cell("run", *(kept := anew()), crash_at=1)
    with pytest.warns(InexactWarning, match="Make the model and its optimizer anew first"), pytest.raises(Crash):
        cell("run", *kept, crash_at=1)
    assert cell("run", *anew()) == cell("straight", *anew())


def test_an_object_without_tensors_is_exported_to_a_pt_file(capsys):
    _, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with Run("run"):
        for _ in resumable.loop(range(2)):
            optimizer.step()
            scheduler.step()
    assert main(["export", "run", "scheduler", "scheduler.safetensors"]) == 2
    assert "export it to a .pt file instead" in capsys.readouterr().err
    assert main(["export", "run", "scheduler", "scheduler.pt"]) == 0
    assert torch.load("scheduler.pt") == scheduler.state_dict()
