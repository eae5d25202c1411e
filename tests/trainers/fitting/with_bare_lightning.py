"""As in Lightning's first example: every default, and no import of the packages that Lightning builds on."""

import lightning
import torch
from steps import report, step_done, torch_digest


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        self.log("mean", loss, on_epoch=True)
        step_done(self.global_step + 1)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.seed_everything(0)
task, trainer = Task(), lightning.Trainer(max_epochs=3, accelerator="cpu")
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(6, 2), 2, shuffle=True))
report(torch_digest(task), {name: float(value) for name, value in trainer.callback_metrics.items()})
