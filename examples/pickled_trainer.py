"""A trainer that owns its bars, pickles itself whole, and trains to an iteration limit.

Run it with --limit 500, then with --limit 800: it goes on at batch 109 of 391 in its second epoch.
"""

import argparse
import pickle
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from toy import digest, network, points

import resumable


class Trainer:
    def __init__(self, batches, limit):
        self.loader = DataLoader(points(4 * batches), batch_size=4, shuffle=True)
        self.model = network()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.limit = limit
        self.iteration = 0
        self.epoch_bar = self.batch_bar = None

    def fit(self):
        self.run = resumable.Run("runs/pickled")
        with self.run:
            self.epoch_bar = resumable.loop(range(100), "epoch")
            for epoch in self.epoch_bar:
                self.batch_bar = resumable.loop(self.loader, "batch", stop_at=self.limit)
                for x, y in self.batch_bar:
                    self.step(x, y)

    def step(self, x, y):
        loss = torch.nn.functional.cross_entropy(self.model(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.iteration += 1
        self.batch_bar.set_postfix(loss=loss)
        with open("losses.csv", "a") as log:
            print(self.iteration, loss.item(), sep=",", file=log)
        if self.iteration % 5 == 0:
            Path("trainer.pickle").write_bytes(pickle.dumps(self))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=391)
    parser.add_argument("--limit", type=int, default=500)
    args = parser.parse_args()
    torch.manual_seed(0)
    trainer = Trainer(args.batches, args.limit)
    trainer.fit()
    print(f"result: iteration {trainer.iteration}, weights {digest(trainer.model)}")
