"""As `resized.py`, with Transformers' Trainer. One rank keeps the global batch by accumulating."""

import os
import signal

import torch
import transformers

RANKS = int(os.environ["WORLD_SIZE"])
ACCUMULATED = int(os.environ.get("ACCUMULATED", 2 if RANKS == 1 else 1))
os.environ["LOCAL_RANK"] = os.environ["RANK"]
torch.manual_seed(0)
rows = torch.randn(48, 4)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, numbers):
        epoch, index = divmod(trainer.state.global_step, 6)
        os.write(1, f"\nsamples {epoch} {index} {' '.join(map(str, numbers.tolist()))}\n".encode())
        if os.environ.get("STOP") == f"{epoch} {index}" and trainer.accelerator.sync_gradients:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": (self.layers(rows[numbers]) - rows[numbers, :1]).square().mean()}


arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=8 // RANKS // ACCUMULATED,
    gradient_accumulation_steps=ACCUMULATED,
    learning_rate=0.05,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"numbers": number} for number in range(48)])
trainer.train()
weights = torch.cat([it.flatten() for it in trainer.model.parameters()])
print("\nresult:", [trainer.lr_scheduler.last_epoch, *weights.tolist()], flush=True)
