"""An ordinary PyTorch trainer with three lines changed. Kill it, and run it again."""

import argparse
import hashlib
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--pause", type=float, default=0.0, help="seconds a step, to leave time for a kill")
args = parser.parse_args()

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
loader = DataLoader(digits, batch_size=args.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

with resumable.Run("runs/digits", every="1s"):  # added
    for epoch in resumable.loop(range(args.epochs), "epoch"):  # wrapped
        total = 0.0
        for x, y in resumable.loop(loader, "train"):  # wrapped
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.item()
            time.sleep(args.pause)
        scheduler.step()

weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
print(f"result: loss {total / len(loader)!r}, weights {weights[:16]}")
