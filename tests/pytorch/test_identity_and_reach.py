"""Weights are matched by who owns them, and are found wherever they are kept."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from harness import Crash, assert_exact
from replaying import assert_exact_at_every_step, assert_exact_through_crashes, attempt, tick
from resumable import ResumeError, Run, loop
from resumable_adapters.torch import generators


def shuffled(weights):
    """As a set has them in each new process."""
    return random.SystemRandom().sample(weights, len(weights))


def training(make_optimizer):
    def trainer(run, loop):
        model = nn.Sequential(nn.Sequential(nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(6)))))
        first, second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
        optimizer = make_optimizer([*model.parameters(), first, second])
        with run:
            for _ in loop(range(6)):
                tick()
                optimizer.zero_grad()
                (model(torch.randn(2, 3) * first) + second - 1).square().mean().backward()
                optimizer.step()
        return [it.tolist() for it in (*model.parameters(), first, second)]

    return trainer


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.Adam(shuffled(weights), 0.1),
        lambda weights: torch.optim.Adam([{"params": [it]} for it in shuffled(weights)], 0.1),
    ],
    ids=["in one group", "in a group each"],
)
def test_an_optimizer_whose_weights_come_in_another_order(make):
    assert_exact_through_crashes(training(make))


def test_an_optimizer_that_trains_other_weights_is_refused_until_the_change_is_undone():
    as_it_was = training(lambda weights: torch.optim.Adam(weights[:3]))
    with pytest.raises(Crash):
        attempt(as_it_was, "run", crash_at=3)
    with pytest.raises(ResumeError, match=r"it trained model\.0\.0\.0\.weight, and now has other.*Undo the change"):
        attempt(training(lambda weights: torch.optim.Adam(weights[1:4])), "run")
    assert attempt(as_it_was, "run") == attempt(as_it_was, None)


@pytest.mark.parametrize("holds_a_generator", [False, True])
def test_a_load_that_clears_the_gradients_of_a_model_that_it_does_not_hold(holds_a_generator):
    def trainer(run, loop):
        class Stream:
            def __init__(self):
                self.load_state_dict(0)

            def take(self):
                self.taken += 1
                return next(self.items)

            def state_dict(self):
                return self.taken

            def load_state_dict(self, taken):
                model.zero_grad()
                self.taken = taken
                self.items = (it for it in range(taken, 9)) if holds_a_generator else iter(range(taken, 9))

        model = nn.Linear(1, 1)
        stream = Stream()
        with run:
            for _ in loop(range(4)):
                tick()
                model(torch.ones(1) * stream.take()).backward()
        return model.weight.grad.item()

    assert_exact_at_every_step(trainer)


def test_tensors_that_share_memory_in_a_large_container():
    def trainer(run, loop):
        rows = [torch.zeros(3) for _ in range(1100)]
        with run:
            for step in loop(range(4)):
                tick()
                rows[-1].add_(1)
                made = torch.arange(6.0).reshape(2, 3) + step
                rows += [made, made.detach(), made[:, 1]]
        return [row.tolist() for row in rows[1098:]]

    assert_exact_through_crashes(trainer)


PYRO = """
import pyro, pyro.distributions, torch
import resumable

def model():
    mean = pyro.param("mean", torch.tensor(0.0))
    scale = pyro.param("scale", torch.tensor(1.0), constraint=pyro.distributions.constraints.positive)
    pyro.sample("x", pyro.distributions.Normal(mean, scale), obs=torch.tensor(3.0))

pyro.set_rng_seed(0)
inference = pyro.infer.SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
with resumable.Run("run", bar="none"):
    for _ in resumable.loop(range(6)):
        inference.step()
print("result:", pyro.param("mean").item(), pyro.param("scale").item())
"""


def test_parameters_in_a_librarys_global(tmp_path):
    (tmp_path / "train.py").write_text(PYRO)
    assert_exact(tmp_path, tmp_path / "train.py", imports="torch", stride=3)


def test_a_fault_of_an_adapter_is_not_blamed_on_the_librarys_version(monkeypatch):
    monkeypatch.setattr(generators, "devices", None)
    with pytest.raises(AttributeError, match="started_kind") as raised, Run("run"):
        for _ in loop(range(2)):
            pass
    assert "a fault in resumable's adapter for torch" in raised.value.__notes__[-1]


def with_validation(around_training, around_validation):
    def trainer(run, loop):
        model, losses = nn.Linear(2, 1), []
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        with run:
            for _ in loop(range(2), "epoch"):
                with around_training():
                    for _ in loop(range(3), "train"):
                        tick()
                        with torch.autocast("cpu"):
                            loss = model(torch.randn(2)).square()
                        loss.backward()
                        optimizer.step()
                with around_validation():
                    for _ in loop(range(2), "valid"):
                        tick()
                        losses.append(model(torch.ones(2)).item())
        return losses

    return trainer


def test_a_kill_under_inference_mode_leaves_the_optimizer_able_to_step():
    assert_exact_at_every_step(with_validation(nullcontext, torch.inference_mode))


def test_autocast_around_a_loop_that_trains_leads_to_saves_outside_it(caplog):
    assert_exact_at_every_step(with_validation(lambda: torch.autocast("cpu"), nullcontext), is_coarse=True)
    assert "Put it inside the loop, around the forward pass" in caplog.text
