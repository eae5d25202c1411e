"""Lightning's `Trainer`, with one call of `fit` in each wrapped epoch."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import resumable
from replaying import assert_exact_through_crashes, assert_warned_and_refused, tick

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Task(lightning.LightningModule):
    def __init__(self, keeps_optimizer):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
        self.kept = self.make_optimizer() if keeps_optimizer else None

    def make_optimizer(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def configure_optimizers(self):
        return self.kept or self.make_optimizer()

    def training_step(self, batch, _):
        return self.net(batch[0]).square().mean() * (1 + self.global_step + self.current_epoch)

    def validation_step(self, batch, _):
        self.log("loss", self.net(batch[0]).square().mean())


def loader():
    return DataLoader(TensorDataset(torch.rand(8, 3)), 4, shuffle=True)


def one_trainer(keeps_optimizer, options, run, loop):
    task, train, valid, losses = Task(keeps_optimizer), loader(), loader(), []
    trainer = lightning.Trainer(max_epochs=0, accelerator="cpu", **options())
    with run:
        for epoch in loop(range(3)):
            tick()
            losses.append(float(trainer.callback_metrics.get("loss", 0)))
            trainer.fit_loop.max_epochs = epoch + 1
            trainer.fit(task, train, valid)
    stopping = trainer.early_stopping_callback
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return (
        [it.tolist() for it in task.parameters()],
        losses,
        trainer.global_step,
        rate,
        stopping and stopping.wait_count,
    )


def usual():
    return {"logger": CSVLogger("logs"), "callbacks": [EarlyStopping("loss", 10.0), ModelCheckpoint(monitor="loss")]}


@pytest.mark.parametrize(("keeps_optimizer", "options"), [(False, BARE.copy), (True, usual)])
def test_one_trainer_resumes_exactly(keeps_optimizer, options):
    assert_exact_through_crashes(partial(one_trainer, keeps_optimizer, options))


def new_trainers(run, loop, goes_on):
    task, train = Task(False), loader()
    with run:
        for epoch in loop(range(4)):
            tick()
            trainer = lightning.Trainer(max_epochs=epoch + 1, accelerator="cpu", **BARE)
            trainer.fit(task, train, ckpt_path="last.ckpt" if goes_on and epoch else None)
            trainer.save_checkpoint("last.ckpt")
    return [it.tolist() for it in task.parameters()]


def test_a_new_trainer_in_each_epoch_is_refused_and_the_printed_ignore_is_exact():
    trainer = partial(new_trainers, goes_on=False)
    assert_warned_and_refused(trainer, r"Trainer that was made inside the loops.*ignore=\['task._trainer'\]")
    assert_exact_through_crashes(trainer, ignore=["task._trainer"])


@pytest.mark.filterwarnings("ignore:.*made inside the loops:resumable.InexactWarning")
def test_going_on_from_lightnings_own_checkpoint_is_refused():
    # `one_trainer` with a kept optimizer is the remedy.
    assert_warned_and_refused(partial(new_trainers, goes_on=True), "ckpt_path=.*Make one Trainer before the loops")


def test_a_save_inside_fit_is_warned_of():
    """`one_trainer` is the remedy."""

    class Stepping(Task):
        def on_train_epoch_start(self):
            for _ in resumable.loop(range(2)):
                pass

    task, trainer = Stepping(False), lightning.Trainer(max_epochs=1, accelerator="cpu", **BARE)
    with pytest.warns(resumable.InexactWarning) as said, resumable.Run("run", bar="none"):
        for _ in resumable.loop(range(1), "fits"):
            trainer.fit(task, loader())
    assert any("Wrap only the loop around its calls" in str(it.message) for it in said)
