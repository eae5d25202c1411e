"""The user changes a setting between the kill and the resume."""

import logging

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, Dataset

from harness import Crash
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs


def warm_then_cosine(optimizer, steps):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=2), schedulers.CosineAnnealingLR(optimizer, steps - 2)]
    return schedulers.SequentialLR(optimizer, parts, [2])


def of_transformers(optimizer, steps):
    from transformers.optimization import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 2, steps)


SCHEDULES = {
    "cosine": lambda optimizer, steps: schedulers.CosineAnnealingLR(optimizer, steps, 0.01),
    "one cycle": lambda optimizer, steps: schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], steps),
    "milestones": lambda optimizer, steps: schedulers.MultiStepLR(optimizer, [steps // 3]),
    "lambda": lambda optimizer, steps: schedulers.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "chained": lambda optimizer, steps: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(optimizer, 0.9), schedulers.StepLR(optimizer, steps // 4)]
    ),
    "sequential": warm_then_cosine,
    "transformers": of_transformers,
}


class Course:
    """What is no setting of the trainer's."""

    crash_at, rates = None, []


def train(lr=0.1, steps=12, momentum=0.5, schedule=None, frozen=False, decays=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    scheduler = schedule and SCHEDULES[schedule](optimizer, steps)
    options = {"directory": "run", "bar": "none", "background": False} | options
    with Run(**options | {"ignore": ["Course", "options", *options.get("ignore", ())]}):
        for step in loop(range(steps), "step", save_every=1):
            if step == Course.crash_at:
                raise Crash
            Course.rates.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
            optimizer.zero_grad(set_to_none=False)
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            if decays and step == 2:
                optimizer.param_groups[0]["lr"] *= 0.5
    return model


def launch(trainer=train, crash_at=None, **settings):
    """The rate and the momentum of each step that it has done."""
    forget_earlier_runs()
    Course.crash_at, Course.rates = crash_at, []
    try:
        Course.result = trainer(**settings)
    except Crash:
        assert crash_at is not None
    return Course.rates


@pytest.mark.parametrize("edit", [{"lr": 0.04}, {"steps": 20}, {"lr": 0.2, "steps": 9, "momentum": 0.7}], ids=str)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_run_goes_on_with_the_rate_that_the_new_settings_give(schedule, edit):
    launch(schedule=schedule, crash_at=5)
    rates = [*launch(schedule=schedule, crash_at=7, **edit), *launch(schedule=schedule, **edit)]
    assert rates == launch(schedule=schedule, directory="straight", **edit)[5:]


def test_a_scheduler_of_another_class_takes_over_at_the_same_step():
    launch(schedule="milestones", crash_at=5)
    with pytest.raises(ResumeError, match=r"pass anew=\['scheduler'\]"):
        launch(schedule="cosine")
    rates = [rate for at in (7, None) for rate in launch(schedule="cosine", anew="scheduler", crash_at=at)]
    assert rates == launch(schedule="cosine", directory="straight")[5:]


def test_an_optimizer_that_starts_anew_follows_the_saved_schedule():
    launch(schedule="cosine", crash_at=5)
    rates = [rate for at in (7, None) for rate in launch(schedule="cosine", lr=0.2, anew="optimizer", crash_at=at)]
    assert rates == launch(schedule="cosine", lr=0.2, directory="straight")[5:]


def test_a_finished_run_trains_for_longer_on_the_longer_schedule():
    launch(schedule="cosine")
    assert launch(schedule="cosine", steps=20) == launch(schedule="cosine", steps=20, directory="straight")[12:]


def test_a_sweep_that_reuses_a_finished_runs_directory_is_refused():
    launch()
    with pytest.raises(ResumeError, match="finished run with other settings"):
        launch(lr=0.2)


def test_one_line_says_what_has_changed(caplog):
    launch(crash_at=5)
    caplog.clear()
    with caplog.at_level(logging.INFO):
        assert launch(lr=0.2, momentum=0.9, crash_at=6) == [(0.2, 0.9)]
        launch(lr=0.2, momentum=0.9)
    (line,) = [message for message in caplog.messages if " was " in message]
    assert "optimizer.lr was 0.1 and is 0.2" in line and "optimizer.momentum was 0.5 and is 0.9" in line


def test_a_rate_keeps_the_decay_that_the_loops_have_given_it():
    launch(decays=True, crash_at=5)
    assert launch(decays=True, lr=0.4)[0] == (0.2, 0.5)


def test_an_ignored_rate_is_not_restored():
    launch(decays=True, crash_at=5)
    assert launch(decays=True, lr=0.3, ignore=["optimizer.lr"])[0] == (0.3, 0.5)


def test_a_schedule_that_is_over_by_now_is_refused():
    launch(schedule="one cycle", crash_at=10)
    with pytest.raises(ResumeError, match="steps was 12 and is 4"):
        launch(schedule="one cycle", steps=4)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_layer_is_frozen_or_freed_from_the_save_on(frozen):
    import resumable

    launch(frozen=not frozen, crash_at=5)
    saved = resumable.load("run").state["model"]
    launch(frozen=frozen, crash_at=7), launch(frozen=frozen)
    assert torch.equal(Course.result[0].weight, saved["0.weight"]) == frozen
    assert not torch.equal(Course.result[1].weight, saved["1.weight"])


def with_its_own_checkpoint():
    import os

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.8)
    if os.path.exists("own.pt"):
        optimizer.load_state_dict(torch.load("own.pt"))
    with Run("run", ignore=["Course", "./own.pt"], background=False):
        for step in loop(range(4), save_every=1):
            if step == Course.crash_at:
                raise Crash
            Course.rates.append(optimizer.param_groups[0]["lr"])
            optimizer.param_groups[0]["lr"] /= 2
            if step == 0:
                torch.save(optimizer.state_dict(), "own.pt")


def test_a_rate_that_set_up_code_has_loaded_is_no_edit():
    launch(with_its_own_checkpoint, crash_at=2)
    with pytest.warns(InexactWarning, match="the saved value holds"):
        assert launch(with_its_own_checkpoint) == [0.2, 0.1]


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def read(size=4, workers=0, persistent=False, data=range(24), by_next=False, **options):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loader = DataLoader(data, size, True, num_workers=workers, persistent_workers=persistent)
    scheduler = schedulers.OneCycleLR(optimizer, 0.001, epochs=3, steps_per_epoch=len(loader))
    seen = []
    with Run("run", ignore=["Course", "options"], background=False, bar="none", **options):
        for _ in loop(range(3), "epoch"):
            batches = iter(loader) if by_next else None
            for batch in loop(range(len(loader)) if by_next else loader, "train", save_every=1):
                if len(seen) == Course.crash_at:
                    raise Crash
                batch = next(batches) if by_next else batch
                seen += batch.tolist()
                model(torch.ones(1)).sum().backward(), optimizer.step(), scheduler.step()
    return seen, scheduler.last_epoch


@pytest.mark.parametrize("by_next", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 1), (1, 2)])
def test_other_workers_go_on_at_the_same_batch(before, after, by_next):
    launch(read, workers=before, by_next=by_next, crash_at=32)
    launch(read, workers=after, by_next=by_next, crash_at=40)
    launch(read, workers=after, by_next=by_next)
    resumed = Course.result
    launch(read, resume=False)
    assert resumed == Course.result


@pytest.mark.parametrize("after", [{"workers": 1, "persistent": True}, {"workers": 1}, {}], ids=str)
def test_persistent_workers_hand_on_their_pass(after):
    launch(read, workers=2, persistent=True, crash_at=32)
    launch(read, crash_at=40, **after), launch(read, **after)
    resumed = Course.result[0]
    launch(read, workers=2, persistent=True, resume=False)
    assert resumed[:48] == Course.result[0][:48]


def test_other_workers_that_draw_give_the_same_samples_and_new_draws():
    launch(read, data=Noisy(), workers=2, crash_at=32)
    launch(read, data=Noisy(), workers=1)
    seen = Course.result[0]
    assert sorted(map(int, seen[24:48])) == list(range(24))
    assert len({round(sample % 1, 5) for sample in seen}) == 72


@pytest.mark.parametrize("size", [2, 8])
def test_another_batch_size_goes_on_from_the_same_sample_and_ends_with_its_schedule(size):
    launch(read, crash_at=32)
    with pytest.raises(ResumeError, match=f"batch_size was 4 at the save, and now it is {size}"):
        launch(read, size=size)
    with pytest.warns(InexactWarning):
        launch(read, size=size, allow_inexact=True, crash_at=40)
    launch(read, size=size)
    resumed = Course.result
    launch(read, size=size, resume=False)
    assert resumed == Course.result
