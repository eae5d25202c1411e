"""Small PyTorch trainers, one for each way a resume goes wrong. Run as `torch_cases.py NAME [OPTION...]`."""

import copy
import hashlib
import os
import random
import sys
from collections import Counter, deque, namedtuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, TensorDataset

import resumable
from resumable import loop

OPTIONS = sys.argv[2:]
DEVICE = "cuda" if "cuda" in OPTIONS else "cpu"


def run(**options):
    return resumable.Run("run", bar="none", background="blocking" not in OPTIONS, **options)


def report(*values):
    def plain(value):
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            return plain(value.state_dict())
        if isinstance(value, torch.Tensor):
            return str(value.dtype), value.detach().to_dense().tolist()
        if isinstance(value, dict):
            return [(key, plain(item)) for key, item in value.items()]
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    after = torch.rand(1).item(), random.random(), np.random.rand()
    print("result:", hashlib.sha256(repr([plain(values), after]).encode()).hexdigest()[:16])


def points(count=6):
    return TensorDataset(torch.randn(count, 4), torch.randn(count, 1))


def parts(optimizer=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).to(DEVICE)
    return model, optimizer(model.parameters(), lr=0.01), DataLoader(points(), batch_size=3, shuffle=True)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = (model(batch[0].to(DEVICE)) - batch[1].to(DEVICE)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


# Data


class Augmented(Dataset):
    def __init__(self, count):
        self.count, self.own = count, np.random.default_rng(5)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(1).item(), np.random.rand(), random.random(), self.own.random()])


class LazySampler(Sampler):
    def __iter__(self):
        for _ in range(14):
            yield int(torch.randint(10, ()))


class Stream(IterableDataset):
    """Rows through a shuffle buffer."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        info = torch.utils.data.get_worker_info()
        shuffler, buffer = random.Random(self.epoch), []
        for row in range(info.id, 7, info.num_workers) if info else range(7):
            buffer.append(row)
            if len(buffer) == 3:
                yield buffer.pop(shuffler.randrange(3)) + torch.rand(1).item()
        yield from map(float, buffer)


class StatefulStream(IterableDataset):
    def __init__(self):
        self.row, self.buffer, self.shuffler, self.epoch = 0, [], random.Random(0), 0

    def __iter__(self):
        while self.row < 7 or self.buffer:
            while self.row < 7 and len(self.buffer) < 3:
                self.buffer.append(self.row)
                self.row += 1
            yield self.buffer.pop(self.shuffler.randrange(len(self.buffer)))
        self.row, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"row": self.row, "buffer": list(self.buffer), "random": self.shuffler.getstate(), "epoch": self.epoch}

    def load_state_dict(self, state):
        self.row, self.buffer, self.epoch = state["row"], state["buffer"], state["epoch"]
        self.shuffler.setstate(state["random"])


def make_loader():
    options = {"batch_size": 2}
    if "workers" in OPTIONS:
        context = "spawn" if "spawn" in OPTIONS else "fork"
        options |= {"num_workers": 2, "persistent_workers": "persistent" in OPTIONS, "multiprocessing_context": context}
    if "generator" in OPTIONS:
        options["generator"] = torch.Generator().manual_seed(3)
    if "stream" in OPTIONS:
        return DataLoader(StatefulStream() if "stateful" in OPTIONS else Stream(), **options)
    if "huggingface" in OPTIONS:
        from datasets import Dataset as Table

        rows = Table.from_dict({"row": list(range(5))}).to_iterable_dataset(num_shards=2)
        rows = rows.shuffle(seed=1, buffer_size=3) if "buffer" in OPTIONS else rows
        return DataLoader(rows, **options) if "loader" in OPTIONS else rows
    if "torchdata" in OPTIONS:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Augmented(6), shuffle=True, **options)
    if "set_epoch" in OPTIONS:
        return DataLoader(Augmented(6), sampler=DistributedSampler(range(6), 1, 0), **options)
    if "lazy" in OPTIONS:
        return DataLoader(Augmented(10), sampler=LazySampler(), **options)
    return DataLoader(Augmented(14 if "long" in OPTIONS else 6), shuffle=True, **options)


def data_order():
    loader, seen = make_loader(), []
    validation = make_loader() if "validation" in OPTIONS else []
    with run():
        for epoch in loop(range(2 if {"lazy", "long"} & set(OPTIONS) else 3), "epoch"):
            if "set_epoch" in OPTIONS:
                loader.sampler.set_epoch(epoch)
            if "buffer" in OPTIONS:
                getattr(loader, "dataset", loader).set_epoch(epoch)
            numbered = loop(enumerate(loader), "train") if "inside" in OPTIONS else enumerate(loop(loader, "train"))
            for i, batch in numbered:
                seen.append((i, batch, torch.rand(1).item(), random.random()))
                if "break" in OPTIONS and i == 1:
                    break
            seen += list(validation)
    report(seen)


def two_loaders():
    """A GAN's second loader, and a batch fetched ahead."""
    first, second, seen = make_loader(), resumable.cycle(make_loader()), []
    ahead = next(second)
    with run():
        for _ in loop(range(2), "epoch"):
            seen.append(next(second))
            for batch in loop(first, "train"):
                seen.append((batch, ahead, torch.rand(1)))
                ahead = next(second)
    report(seen)


def shuffled_in_place():
    model, optimizer, _ = parts()
    x, order = torch.randn(20_000, 4), np.arange(20_000)
    with run():
        for _ in loop(range(3), "epoch"):
            np.random.shuffle(order)
            x = x[torch.randperm(len(x))]
            for batch in loop(x[order].split(10_000), "train"):
                step(model, optimizer, (batch, batch[:, :1]))
    report(model)


# State


def end_of_epoch():
    model, optimizer, loader = parts()
    scheduler, validations = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []

    def validate():
        total, count = 0.0, 0
        for x, y in loop(loader, "val"):
            total, count = total + (model(x.to(DEVICE)).cpu() - y).sum().item(), count + 1
        return total / count

    with run():
        validations.append(validate())
        for _ in loop(range(2), "epoch"):
            validations.append(validate())
            for batch in loop(loader, "train"):
                step(model, optimizer, batch)
            validations.append(validate())
            scheduler.step()
        validations.append(validate())
    report(model, validations, scheduler.last_epoch)


def accumulation():
    model, optimizer, _ = parts()
    loader, count = DataLoader(points(5), shuffle=True), 0
    with run():
        for _ in loop(range(2), "epoch"):
            for x, y in loop(loader, "train"):
                (model(x.to(DEVICE)).cpu() - y).square().mean().backward()
                count += 1
                if count % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
    report(model, optimizer)


def schedulers():
    model, optimizer, loader = parts(torch.optim.SGD)
    per_batch = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    after = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    group, rates = optimizer.param_groups[0], []
    with run():
        for epoch in loop(range(3), "epoch"):
            if epoch:
                before.step()
            source = loader if before.last_epoch % 2 == 0 and group["lr"] > 0.003 else list(loader)[:1]
            for batch in loop(source, "train"):
                loss = step(model, optimizer, batch)
                per_batch.step()
                rates.append(group["lr"])
            after.step(loss)
    report(model, rates)


def scaler():
    model, optimizer, loader = parts()
    scale, scales = torch.amp.GradScaler(DEVICE, init_scale=4.0, growth_interval=2), []
    with run():
        for _ in loop(range(3), "epoch"):
            for x, _y in loop(loader, "train"):
                optimizer.zero_grad()
                scale.scale(model(x.to(DEVICE)).sum() * (float("inf") if len(scales) == 2 else 1)).backward()
                scale.step(optimizer)
                scale.update()
                scales.append(scale.get_scale())
    report(model, optimizer, scales, scale.state_dict())


def early_stopping():
    model, optimizer, loader = parts()
    best, patience, best_model, best_state, live_state = float("inf"), 0, copy.deepcopy(model), None, None
    with run():
        for epoch in loop(range(9), "epoch"):
            for batch in loop(loader, "train"):
                step(model, optimizer, batch)
            if (loss := [3, 1, 2, 2, 0][epoch]) < best:
                best, patience, best_model = loss, 0, copy.deepcopy(model)
                best_state, live_state = copy.deepcopy(model.state_dict()), model.state_dict()
            elif (patience := patience + 1) == 2:
                break
    assert (best, epoch) == (1, 3)
    report(model, best_model, best_state, live_state)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.out.weight = self.embed.weight
        self.sparse = nn.Embedding(5, 4, sparse=True)
        self.module = nn.LazyLinear(4)
        self.half_size = nn.Linear(4, 4, dtype=torch.bfloat16)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.rnn, self.hidden, self.calls = nn.LSTM(4, 4), None, 0
        whole = torch.zeros(6)
        self.register_buffer("left", whole[:4])
        self.register_buffer("right", whole[2:])
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex128))

    def forward(self, tokens):
        self.calls += 1
        self.left += 1
        self.phase *= 1j
        self.cache = torch.cat([self.cache, torch.rand(1)])
        x = self.module(self.embed(tokens) + self.sparse(tokens)) * self.right.sum().cos() + self.cache.sum()
        x, hidden = self.rnn(self.half_size(x.bfloat16()).float() / self.calls, self.hidden)
        self.hidden = tuple(h.detach() for h in hidden)
        return self.out(x).square().mean() + self.conv(torch.rand(1, 2, 3, 3)).sum()


def awkward_module():
    model = Awkward()
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.5)
    with run():
        for epoch in loop(range(3), "epoch"):
            for i in loop(range(2), "train"):
                model(torch.randint(5, (3,))).backward()
                if (epoch + i) % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            model.conv.requires_grad_(epoch != 0)
            model.train(epoch != 0)
    assert model.out.weight is model.embed.weight and model.conv.weight.stride()[1] == 1
    report(model, optimizer, model.cache, model.training)


def closures():
    model, optimizer, loader = parts()

    def make_counter():
        count = 0

        def bump():
            nonlocal count
            count += 1
            return count

        return bump

    bump, counts = make_counter(), []
    teacher, shadow = copy.deepcopy(model), {p: p.detach().clone() for p in model.parameters()}
    raw = torch.zeros(1, requires_grad=True)
    raw_optimizer = torch.optim.Adam([raw])
    with run():
        for _ in loop(range(3), "epoch"):
            anchor, is_first = model[0].weight.detach().clone(), True
            inner = torch.optim.SGD(teacher.parameters(), lr=0.1, momentum=0.9)
            for batch in loop(loader, "train"):
                step(model, optimizer, batch)
                step(teacher, inner, batch)
                (raw - 1).square().sum().backward()
                raw_optimizer.step()
                for p in model.parameters():
                    shadow[p] = 0.5 * shadow[p] + 0.5 * p.detach()
                counts.append((bump(), is_first, (model[0].weight - anchor).sum().item()))
                is_first = False
    report(model, teacher, counts, list(shadow.values()), raw)


Transition = namedtuple("Transition", "state action reward")


def replay_buffer():
    online, optimizer, _ = parts()
    target, buffer, actions = copy.deepcopy(online), deque(maxlen=1500), Counter()
    with run():
        for _ in loop(range(3), "episode"):
            state = np.random.rand(4).astype("float32")
            for _ in loop(range(2), "step"):
                buffer.extend(Transition(state + k, random.randrange(3), random.random()) for k in range(400))
                state = state * 0.5
                batch = random.sample(buffer, 4)
                actions.update(t.action for t in batch)
                x = torch.tensor(np.stack([t.state for t in batch]))
                step(online, optimizer, (x, target(x.to(DEVICE)).detach()))
            target.load_state_dict(online.state_dict())
    report(online, target, list(actions.items()), len(buffer), type(buffer[0]).__name__)


def phases():
    model, optimizer, loader = parts()
    loaders = {"train": loader, "val": DataLoader(points(), batch_size=3)}
    best, best_weights, history = 1e9, copy.deepcopy(model.state_dict()), {"train": [], "val": []}
    with run():
        for _ in loop(range(2), "epoch"):
            for phase in ("train", "val"):
                model.train(phase == "train")
                running = torch.zeros(())
                for x, y in loop(loaders[phase], phase):
                    with torch.set_grad_enabled(phase == "train"):
                        loss = (model(x) - y).square().mean()
                    if phase == "train":
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
                    running += loss
                history[phase].append(running.item())
                if phase == "val" and running < best:
                    best, best_weights = running.item(), copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    report(model, history)


def compiled_whole():
    @torch.compile(backend="eager")
    def train(model, optimizer, loader):
        with run():
            for _ in loop(range(2), "epoch"):
                for batch in loop(loader, "train"):
                    resumable.show(loss=step(model, optimizer, batch))

    model, optimizer, loader = parts(torch.optim.SGD)
    train(model, optimizer, loader)
    report(model)


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    globals()[sys.argv[1]]()
