"""Lightning's Trainer, with shuffling, dropout, workers, accumulation, validation, a logger and its own checkpoints."""

import os

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from steps import WORDS, report, step_done, torch_digest, under_a_run

RANKS = 2 if "ranks" in WORDS else 1


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.rand(count * RANKS, 3)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(3) / 9, self.rows[index].sum(0, keepdim=True)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.error, self.steps = torchmetrics.MeanAbsoluteError(), 0

    def training_step(self, batch, index):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.error(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.steps += 1
        step_done(self.steps)
        return loss

    def validation_step(self, batch, index):
        self.log("val", (self.net(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val"}}


lightning.seed_everything(0, workers=True)
task = Task()
workers = {"num_workers": int("workers" in WORDS), "persistent_workers": "persistent" in WORDS}
train, test = torch.utils.data.DataLoader(Rows(6), 2, shuffle=True, **workers), torch.utils.data.DataLoader(Rows(4), 2)
saver = ModelCheckpoint(monitor="val", save_last=True, dirpath="out" if "own-resume" in WORDS else None)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    strategy="ddp" if RANKS > 1 else "auto",
    max_epochs=3,
    accumulate_grad_batches=2,
    log_every_n_steps=1,
    logger=TensorBoardLogger("out") if "tensorboard" in WORDS else CSVLogger("out", flush_logs_every_n_steps=2),
    callbacks=[saver, EarlyStopping("val", patience=4), LearningRateMonitor()],
)
last = "out/last.ckpt" if "own-resume" in WORDS and os.path.exists("out/last.ckpt") else None
under_a_run(lambda: trainer.fit(task, train, test, ckpt_path=last))
metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
report(torch_digest(task), trainer.global_step, os.path.relpath(saver.best_model_path), metrics)
