"""An agent with a clock of its own, driven by a script that draws validation batches from an endless iterator."""

import argparse
import os

import torch
from tensorboardX import SummaryWriter
from torch.utils.data import DataLoader
from toy import digest, network, points

import resumable


class Clock:
    def __init__(self):
        self.epoch, self.minibatch, self.step = 1, 0, 0

    def tick(self):
        self.minibatch += 1
        self.step += 1

    def tock(self):
        self.epoch += 1
        self.minibatch = 0

    def make_checkpoint(self):
        return dict(vars(self))


class BaseAgent:
    def __init__(self, parallel):
        self.net = self.build_net()
        if parallel:
            self.net = torch.nn.DataParallel(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=1, gamma=0.7)
        self.clock = Clock()
        # tensorboardX names a file by the second, so a quick restart would overwrite the last one.
        self.train_writer = SummaryWriter("events/train", filename_suffix=f".{os.getpid()}")
        self.val_writer = SummaryWriter("events/val", filename_suffix=f".{os.getpid()}")

    def train_batch(self, batch):
        self.net.train()
        loss = self.loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.train_writer.add_scalar("loss", loss.item(), self.clock.step)
        return loss

    @torch.no_grad()
    def validate_batch(self, batch):
        self.net.eval()
        self.val_writer.add_scalar("loss", self.loss(batch).item(), self.clock.step)


class Agent(BaseAgent):
    def build_net(self):
        return network()

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])


def main(args):
    torch.manual_seed(0)
    agent = Agent(args.parallel)
    clock = agent.clock
    train_loader = DataLoader(points(4 * args.batches), batch_size=4, shuffle=True)
    val_batches = resumable.cycle(DataLoader(points(8), batch_size=4, shuffle=True))
    with resumable.Run("runs/clock") as run:
        for epoch in resumable.loop(range(clock.epoch, args.epochs + 1), "epoch"):
            agent.train_writer.add_scalar("rate", agent.optimizer.param_groups[0]["lr"], clock.epoch)
            bar = resumable.loop(train_loader, "train")
            for b, batch in enumerate(bar):
                loss = agent.train_batch(batch)
                if clock.step % 2 == 0:
                    agent.validate_batch(next(val_batches))
                bar.set_description(f"EPOCH[{epoch}][{b}]")
                bar.set_postfix({"loss": loss})
                clock.tick()
            agent.scheduler.step()
            clock.tock()
            run.snapshot(f"epoch{epoch}")
            run.snapshot("latest")
    agent.train_writer.close()
    agent.val_writer.close()
    print(f"result: clock {clock.make_checkpoint()}, weights {digest(agent.net)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--parallel", action="store_true", help="wrap the network in DataParallel")
    main(parser.parse_args())
