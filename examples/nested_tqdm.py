"""Nested tqdm bars, a loader of indices built inside train(), local sums, and a separate tester."""

import argparse

import torch
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from toy import digest, network, points

import resumable


class Tester:
    def __init__(self, model, data):
        self.model, self.data = model, data
        self.accuracies = []

    @torch.no_grad()
    def test(self):
        self.model.eval()
        hits = sum((self.model(x).argmax(1) == y).sum().item() for x, y in DataLoader(self.data, batch_size=8))
        self.accuracies.append(hits / len(self.data))
        self.model.train()


class Trainer:
    def __init__(self, args):
        self.args = args
        self.x, self.y = points(8 * args.batches).tensors
        self.model = network()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.tester = Tester(self.model, points(16))
        self.writer = SummaryWriter("events")

    @resumable.checkpointed("runs/nested", bar="tqdm")
    def train(self):
        loader = DataLoader(range(len(self.x)), batch_size=8, shuffle=True)
        global_count = 0
        for epoch in resumable.loop(range(self.args.epochs), desc="epochs"):
            loss_sum, batch_count = 0.0, 0
            for indices in resumable.loop(loader, desc="batches", miniters=2, mininterval=0.5):
                for half in indices.chunk(2):
                    if self.y[half].sum() == 0:
                        continue
                    loss = torch.nn.functional.cross_entropy(self.model(self.x[half]), self.y[half])
                    self.optimizer.zero_grad()
                    loss.backward()
                    self.optimizer.step()
                    loss_sum += loss.item()
                    global_count += 1
                    self.writer.add_scalar("loss/step", loss.item(), global_count)
                batch_count += 1
                if self.args.debug and batch_count == 3:
                    break
            self.writer.add_scalar("loss/epoch", loss_sum / batch_count, global_count)
            if epoch % 2 == 1:
                self.tester.test()
        self.writer.close()
        return global_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--debug", action="store_true", help="leave each epoch after three batches")
    torch.manual_seed(0)
    trainer = Trainer(parser.parse_args())
    steps = trainer.train()
    print(f"result: {steps} steps, accuracies {trainer.tester.accuracies}, weights {digest(trainer.model)}")
