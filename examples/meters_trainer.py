"""One _epoch() for training and validation, meters made at run time, accumulation, and a text log."""

import argparse

import torch
from torch.utils.data import DataLoader
from toy import digest, network, points

import resumable


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def update(self, value, n):
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / self.count


class Trainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.model = network()
        self.optimizer = torch.optim.RMSprop(self.model.parameters(), lr=0.01)
        self.train_loader = DataLoader(points(4 * cfg.batches), batch_size=4, shuffle=True)
        self.val_loader = DataLoader(points(8), batch_size=4)
        self.log = "train.log"

    @resumable.checkpointed("{self.cfg.model_dir}/run", bar="progress")
    def train(self):
        for epoch in resumable.loop(range(self.cfg.start, self.cfg.end + 1), "epoch"):
            trained = self._epoch(self.train_loader, "train")
            validated = self._epoch(self.val_loader, "val")
            with open(self.log, "a") as log:
                print(epoch, trained, validated, file=log)
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.8

    def test(self):
        return self._epoch(self.val_loader, "test")

    def _epoch(self, loader, mode):
        self.model.train(mode == "train")
        self.loss = AverageMeter()
        for name in self.cfg.metrics:
            setattr(self, name, AverageMeter())
        for i, (x, y) in enumerate(resumable.loop(loader, mode)):
            with torch.set_grad_enabled(mode == "train"):
                output = self.model(x)
                loss = torch.nn.functional.cross_entropy(output, y)
            if mode == "train":
                loss.backward()
                if i % self.cfg.accumulate == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
            self.loss.update(loss.item(), len(x))
            for name in self.cfg.metrics:
                getattr(self, name).update((output.argmax(1) == y).float().mean().item(), len(x))
            resumable.show(f"loss {self.loss.avg:.3f} | accuracy {100 * self.accuracy.avg:.0f}%")
        return {"loss": self.loss.avg} | {name: getattr(self, name).avg for name in self.cfg.metrics}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=1)
    parser.add_argument("--end", type=int, default=4)
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--metrics", nargs="+", default=["accuracy"])
    parser.add_argument("--model-dir", default="runs/meters")
    torch.manual_seed(0)
    trainer = Trainer(parser.parse_args())
    trainer.train()
    print(f"result: test {trainer.test()}, weights {digest(trainer.model)}")
