"""What PyTorch's objects, and its loaders, are to code that is replayed."""

import io
import itertools
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import tqdm.auto
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset, WeightedRandomSampler

import resumable
import resumable.auto
from harness import TRAINERS, Crash, assert_exact
from replaying import assert_exact_at_every_step, attempt, epochs_of, tick
from resumable import InexactWarning, Run, loop


def parts():
    """One layer is large, and one is small."""
    model = nn.Sequential(nn.Linear(4, 5000), nn.Dropout(0.5), nn.Linear(5000, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01), TensorDataset(torch.randn(6, 4), torch.randn(6, 1))


def step(model, optimizer, batch):
    tick()
    optimizer.zero_grad()
    (model(batch[0]) - batch[1]).square().mean().backward()
    optimizer.step()


def fit(batches=lambda model, rows: DataLoader(rows, 2, True), above=lambda *_: None, each_step=lambda *_: None):
    def trainer(run, loop):
        model, optimizer, rows = parts()
        with run:
            for epoch in loop(range(2)):
                above(epoch, model, optimizer)
                data = batches(model, rows)
                for batch in loop(data, "train"):
                    step(model, optimizer, batch)
                    each_step(data)
        return [it.sum().item() for it in model.parameters()]

    return trainer


def by_loss(model, rows):
    losses = (model(rows.tensors[0]) - rows.tensors[1]).detach().abs()[:, 0]
    return DataLoader(rows, 2, sampler=WeightedRandomSampler(losses, 6))


def export(epoch, model, optimizer):
    moments = [it["exp_avg"].sum().item() for it in optimizer.state.values()]
    Path(f"{epoch}.txt").write_text(repr([moments, [it.sum().item() for it in model.state_dict().values()]]))


class Lazy(Sampler):
    def __init__(self):
        self.weights = torch.ones(12)

    def __iter__(self):
        left = torch.ones(12)
        for _ in range(12):
            left[index := int(torch.multinomial(left * self.weights, 1))] = 0
            yield index % 6


def test_the_weights_above_the_batches_are_those_of_the_epochs_start():
    assert_exact_at_every_step(fit(by_loss, export))


def test_chained_loaders_shuffle_as_they_did():
    assert_exact_at_every_step(fit(lambda _, rows: itertools.chain(*[DataLoader(rows, 3, True)] * 2)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_draws_as_it_goes(workers):
    assert_exact_at_every_step(fit(lambda _, rows: DataLoader(rows, 2, sampler=Lazy(), num_workers=workers)), stride=4)


def test_a_body_that_changes_the_weights_of_a_stock_sampler():
    assert_exact_at_every_step(fit(by_loss, each_step=lambda data: data.sampler.weights.copy_(torch.rand(6))))


def test_a_body_that_changes_the_weights_of_a_lazy_sampler(caplog):
    def reweigh(data):
        data.sampler.weights.copy_(torch.rand(12))

    trainer = fit(lambda _, rows: DataLoader(rows, 3, sampler=Lazy()), each_step=reweigh)
    assert_exact_at_every_step(trainer, is_coarse=True)
    assert "the loop's body changes Lazy.weights" in caplog.text


def shrink(data):
    data.batch_sampler.batch_size = 1


def test_a_body_that_changes_the_batch_size(caplog):
    assert_exact_at_every_step(fit(each_step=shrink), is_coarse=True)
    assert "the loop's body changes the batch size" in caplog.text

    def at_the_top_level(run, loop):
        data = DataLoader(range(8), 2)
        with run:
            for _ in loop(data):
                shrink(data)

    with pytest.warns(InexactWarning, match="changes the batch size"):
        attempt(at_the_top_level, "run")


def test_a_schedule_free_optimizer_and_a_validation():
    schedulefree = pytest.importorskip("schedulefree")

    def trainer(run, loop):
        model, _, rows = parts()
        optimizer, losses = schedulefree.AdamWScheduleFree(model.parameters(), 0.01), []
        with run:
            for _ in loop(range(2)):
                optimizer.train()
                for batch in loop(DataLoader(rows, 3, True)):
                    step(model, optimizer, batch)
                optimizer.eval()
                for x, _ in loop(DataLoader(rows, 3), "val"):
                    tick()
                    losses.append(model(x).sum().item())
        return losses

    assert_exact_at_every_step(trainer)


@pytest.mark.parametrize("way", ["forward", "alias", "view", "optimizer"])
def test_data_that_depends_on_the_weights_at_the_epochs_start(way):
    def trainer(run, loop):
        model, optimizer, rows = parts()
        alias, view = model[0].weight.detach(), model[2].weight.detach().numpy()
        readings = {
            "forward": lambda: model.eval()(torch.ones(4)).sum(),
            "alias": lambda: alias.sum(),
            "view": lambda: view.sum(),
            "optimizer": lambda: sum(it.sum() for state in optimizer.state.values() for it in state.values()),
        }
        with run:
            for _ in loop(range(2)):
                for scale in loop([float(readings[way]())] * 2):
                    step(model, optimizer, (rows.tensors[0] * scale, rows.tensors[1]))
        return model[0].weight.tolist()

    assert_exact_at_every_step(trainer)


def test_a_cell_that_is_run_again_on_half_trained_weights_is_warned_of():
    def cell(model, optimizer, rows, crash):
        with suppress(Crash), Run("run"):
            for _ in loop(range(2)):
                model(rows.tensors[0]).sum().backward()
                optimizer.step()
                if crash:
                    raise Crash

    cell(*parts(), crash=True)
    cell(*(kept := parts()), crash=True)
    with pytest.warns(InexactWarning, match="starts at step 0, but on the weights as that run had trained them"):
        cell(*kept, crash=False)


def test_torch_compile_on_the_function_that_holds_the_run(tmp_path):
    assert_exact(tmp_path, TRAINERS / "torch_cases.py", "compiled_whole", imports="torch", stride=9)


def test_a_model_keeps_its_name_in_a_save_that_falls_in_a_function_with_an_alias():
    def validate(net):
        for _ in loop(range(2), "val", save_every=1):
            net.eval()

    nets = {"ema": nn.Linear(1, 1)}
    with Run("run", keep=9, background=False):
        for _ in loop(range(1)):
            validate(nets["ema"])
    store = resumable.Store("run")
    paths = [[it.path for it in store.read(name).ranks[0].now.nodes if hasattr(it, "state")] for name in store.names()]
    assert paths == [["nets['ema']"]] * 3


def test_the_stand_in_for_tqdm_auto_shuffles_as_that_does():
    def trainer(run, loop):
        is_wrapped = isinstance(run, resumable.Run)
        bar = partial(resumable.auto.tqdm, save_every=1) if is_wrapped else partial(tqdm.auto.tqdm, disable=True)
        loader, seen = torch.utils.data.DataLoader(range(3), shuffle=True), []
        with run:
            for _ in loop(range(2), "epoch"):
                for row in bar(loader):
                    tick()
                    seen.append(int(row))
        return seen, torch.rand(1).item()

    assert_exact_at_every_step(trainer)


def test_an_event_folder_with_a_time_stamp_is_told_of_once_before_any_save(caplog):
    from tensorboardX import SummaryWriter

    with SummaryWriter() as writer, Run("run", bar=False):
        for step in loop(range(3)):
            writer.add_scalar("step", step, step)
            assert ("is named after this launch" in caplog.text) == bool(step)
    assert caplog.text.count("is named after this launch") == 1


def test_data_out_of_reach_is_warned_of_once_though_the_label_changes_in_each_epoch():
    hidden = itertools.repeat(DataLoader(range(4), shuffle=True, generator=torch.Generator()))
    with pytest.warns(InexactWarning, match="from pass to pass") as caught, Run("run", bar=False, ignore="hidden"):
        for epoch in loop(range(4)):
            for _ in resumable.tqdm(next(hidden), desc=f"epoch {epoch}"):
                pass
    assert [str(it.message).partition(":")[0] for it in caught] == ["the loop 'epoch 1'"]


@pytest.mark.parametrize("is_rebuilder", [False, True])
def test_a_trainers_own_load_does_not_overwrite_its_model_or_gradients(is_rebuilder):
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
            self.optimizer, self.items = torch.optim.Adam(self.model.parameters()), None

        def state_dict(self):
            return {name: it.half() for name, it in self.model.state_dict().items()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state)
            self.model.train()
            self.optimizer.zero_grad()
            self.items = None

        def step(self, number):
            self.items = (it for it in "ab") if is_rebuilder else None
            self.model(torch.ones(2)).sum().backward()
            if number % 2:
                self.optimizer.step()
                self.model.eval()

    def train(run, loop):
        trainer = Trainer()
        with run:
            for number in loop(range(4)):
                tick()
                trainer.step(number)
        return [it.tolist() for it in trainer.model.parameters()]

    assert_exact_at_every_step(train)


@pytest.mark.parametrize("base", [object, torch.optim.Optimizer])
def test_a_wrapper_goes_on_sharing_its_optimizers_state(base):
    class Damping(base):
        def __init__(self):
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.inner = torch.optim.Adam([self.weight], 0.1)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def update(self):
            self.weight.grad = self.weight.detach().clone()
            self.inner.step()
            self.state[self.weight]["exp_avg"].mul_(0.5)
            return self.weight.item()

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

    assert_exact_at_every_step(epochs_of(Damping, epochs=2))


def test_an_optimizer_that_a_rebuilders_load_makes_anew_stays_with_its_scheduler():
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Linear(1, 1)
            self.load_state_dict({"taken": 0})

        def update(self):
            self.taken += 1
            self.model(next(self.items)).sum().backward()
            self.optimizer.step()
            self.scheduler.step()
            return self.model.weight.item()

        def state_dict(self):
            return {"taken": self.taken, "scheduler": self.scheduler.state_dict()}

        def load_state_dict(self, state):
            self.taken, self.items = state["taken"], (torch.ones(1) * it for it in range(state["taken"], 9))
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
            self.scheduler.load_state_dict(state.get("scheduler", {}))

    assert_exact_at_every_step(epochs_of(Trainer, epochs=2))


def test_an_optimizer_that_the_program_saves_gives_the_same_bytes():
    def trainer(run, loop):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        with run:
            for step in loop(range(4)):
                tick()
                model(torch.ones(2)).sum().backward()
                model.weight.grad = model.weight.grad if step else None  # so that its state comes second
                optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    assert_exact_at_every_step(trainer)
