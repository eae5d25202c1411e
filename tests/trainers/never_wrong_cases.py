"""PyTorch trainers with state outside their variables. Run as `never_wrong_cases.py NAME [OPTION...]`."""

import hashlib
import os
import random
import sys
from collections import Counter, OrderedDict

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import resumable

OPTIONS = sys.argv[2:]


def run():
    return resumable.Run("run", bar="none", background=False)


def steps(items, name="train"):
    return resumable.loop(items, name, save_every=1 if "saving" in OPTIONS else None)


def mark(place):
    print(f"step {place}", flush=True)
    if os.environ.get("DIE_AT") == place:
        os.kill(os.getpid(), 9)


def report(*values):
    def plain(value):
        if isinstance(value, nn.Module):
            return plain(list(value.parameters()))
        if isinstance(value, torch.Tensor):
            return value.dtype, value.tolist()
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    print("result:", hashlib.sha256(repr(plain(values)).encode()).hexdigest()[:16])


# Objects with a load of their own


class Halved(nn.Linear):
    """Its `state_dict` is rounded, and its load has an effect."""

    def __init__(self):
        super().__init__(8, 8)
        self.loads = 0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}weight"] = self.weight.detach().half()
        destination[f"{prefix}bias"] = self.bias.detach()

    def _load_from_state_dict(self, *arguments):
        os.write(1, b"result: loaded\n")
        super()._load_from_state_dict(*arguments)


def own_loads():
    import bitsandbytes
    import pytorch_optimizer
    import schedulefree
    import torchao.optim

    makers = [
        lambda it: pytorch_optimizer.Lookahead(torch.optim.Adam(it), k=2, pullback_momentum="pullback"),
        lambda it: pytorch_optimizer.OrthoGrad(torch.optim.Adam(it)),
        lambda it: pytorch_optimizer.ScheduleFreeWrapper(torch.optim.SGD(it, 0.01)),
        lambda it: pytorch_optimizer.TRAC(torch.optim.Adam(it)),
        lambda it: pytorch_optimizer.SAM(it, torch.optim.Adam),
        lambda it: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(it, 0.01)),
        schedulefree.AdamWScheduleFree,
        torchao.optim.AdamW8bit,
    ]
    frozen = bitsandbytes.nn.Linear8bitLt(8, 8, bias=False, has_fp16_weights=False).to("cpu")
    models = [nn.Sequential(Halved(), nn.Linear(8, 512)) for _ in makers]
    optimizers = [make(model.parameters()) for make, model in zip(makers, models)]
    for optimizer in optimizers:
        getattr(optimizer, "train", lambda: None)()

    def backward(model, x):
        loss = model(x).square().mean()
        loss.backward()
        return loss

    with run(), torch.compiler.set_stance("force_eager"):
        for epoch in resumable.loop(range(2), "epoch"):
            for step in steps(range(3)):
                mark(f"{epoch}.{step}")
                x = frozen(torch.randn(4, 8))
                for model, optimizer in zip(models, optimizers):
                    model.zero_grad()
                    backward(model, x)
                    needs_closure = isinstance(optimizer, pytorch_optimizer.SAM)
                    optimizer.step(*[lambda model=model, x=x: backward(model, x)] * needs_closure)
    report(models)


# torch.compile


def telling_backend(module, inputs):
    """As with Inductor, results depend on which sizes vary and on their hints. Here they always do, and it is quick."""
    from torch._functorch import partitioners
    from torch._inductor.sizevars import SizeVarAllocator

    sizes = [it for it in inputs if isinstance(it, torch.SymInt)]
    hints = [partitioners.optimization_hint(it) for it in sizes]
    hints += [SizeVarAllocator(it.node.shape_env).optimization_hint(it.node.expr) for it in sizes]
    if "threshold" in OPTIONS:  # the comparison becomes a guard
        hints += [100 for it in sizes if it > 3]
    scale = 1 + sum(hints) / 1000
    return lambda *arguments: [it * scale for it in module(*arguments)]


def compiled():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    fast = torch.compile(model, backend=telling_backend, dynamic=False if "static" in OPTIONS else None)
    loader = DataLoader(torch.randn(14, 4), 4, shuffle=True, drop_last="even" in OPTIONS)
    held_out, scores = torch.randn(7, 4), []
    if "limit" in OPTIONS:
        torch._dynamo.config.recompile_limit = 1
    for size in [4] * ("warm" in OPTIONS) + [4, 3] * ("varied" in OPTIONS):
        fast(torch.ones(size, 4))
    with run():
        for epoch in resumable.loop(range(2), "epoch"):
            for step, x in enumerate(steps(loader)):
                mark(f"{epoch}.{step}")
                optimizer.zero_grad()
                fast(x).square().mean().backward()
                optimizer.step()
            if "varied" in OPTIONS:
                fast(torch.ones(2, 2, 4))
            if "validation" in OPTIONS:
                with torch.no_grad():
                    scores.append(fast.eval()(held_out))
                fast.train()
    report(model, scores)


# Global switches


def read_switches():
    backends = torch.backends
    return [
        torch.ones(1) / 3,
        torch.tensor(1e-40, dtype=torch.float32) * 1,
        torch.ones(1).device,
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.get_deterministic_debug_mode(),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        torch.get_autocast_dtype("cpu"),
        backends.cudnn.benchmark,
        backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32,
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        backends.cuda.flash_sdp_enabled(),
        backends.mkldnn.enabled,
    ]


def switches():
    seen = []
    with run():
        for epoch in resumable.loop(range(3), "epoch"):
            seen.append(read_switches())
            for step in steps(range(3)):
                if (epoch, step) == (0, 1):
                    torch.set_default_dtype(torch.float64)
                    torch.set_flush_denormal(True)
                    torch.set_grad_enabled(False)
                    torch.set_anomaly_enabled(True)
                    torch.set_deterministic_debug_mode("warn")
                    torch.set_float32_matmul_precision("medium")
                    torch.set_num_threads(2)
                    torch.set_autocast_dtype("cpu", torch.float16)
                    torch.backends.cudnn.benchmark = True
                    torch.backends.cudnn.allow_tf32 = False
                    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
                    torch.backends.cuda.enable_flash_sdp(False)
                    torch.backends.mkldnn.enabled = False
                if (epoch, step) == (1, 1):
                    torch.set_default_dtype(torch.float32)
                    torch.set_grad_enabled(True)
                seen.append(read_switches())
            with torch.no_grad(), torch.autocast("cpu"):
                for _ in steps(range(2), "validation"):
                    seen.append(read_switches())
    report(seen)


# Datasets that change themselves in a worker


class Curriculum:
    def __init__(self):
        self.strength, self.recent, self.mean = 0.0, [], torch.zeros(2)

    def __call__(self, value):
        self.strength += 0.1
        self.recent = [*self.recent[-2:], value]
        self.mean.lerp_(torch.rand(2), 0.5)
        return value * self.strength + sum(self.recent) + self.mean.sum().item()


class Collator:
    __slots__ = ("batches",)

    def __init__(self):
        self.batches = 0

    def __call__(self, samples):
        self.batches += 1
        return [*samples, self.batches]


class Samples(Dataset):
    epoch = 0

    def __len__(self):
        return 12


class Counting(Samples):
    def __init__(self):
        self.transforms, self.visits, self.seen = [Curriculum()], np.zeros(12), Counter()
        self.generator, self.epoch = None, 0

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(random.getrandbits(32))
        self.visits[index] += 1
        self.seen[index % 3] += 1
        own = self.visits.sum() + self.seen[0] + self.generator.random() + self.epoch
        return float(self.transforms[0](index) + own)


class Caching(Samples):
    """Each flag and index here would do harm if it came back without what it describes."""

    def __init__(self):
        self.opened, self.calls, self.transform = False, 0, Curriculum()
        self.cache, self.is_cached, self.slots, self.store = OrderedDict(), np.zeros(12, bool), {}, []
        self.shard_number = self.shard = None
        self.previous = np.zeros(200_000)

    def __getitem__(self, index):
        if not self.opened:
            self.file, self.opened = open(__file__, "rb"), True
        if not self.is_cached[index]:
            self.cache[index] = torch.tensor(os.pread(self.file.fileno(), 1, index)[0])
            self.is_cached[index] = True
        if index not in self.slots:
            self.slots[index] = len(self.store)
            self.store.append(torch.tensor(index))
        if self.shard_number != index // 6:
            self.shard_number, self.shard = index // 6, np.full(200_000, index // 6)
        self.calls += 1
        mixed_in = self.previous[0]
        self.previous = np.full(200_000, random.random())
        stored = self.cache[index] + self.store[self.slots[index]] + self.shard[0]
        return self.transform(float(stored)) + self.calls + self.epoch + float(mixed_in)


class Averaging(Samples):
    def __init__(self):
        self.mean = np.zeros(200_000)

    def __getitem__(self, index):
        self.mean = 0.5 * self.mean + index
        return float(self.mean[0])


class Pooling(Samples):
    def __init__(self):
        self.pool = []

    def __getitem__(self, index):
        self.pool.append(torch.tensor(index))
        return int(random.choice(self.pool))


class FromTheIndex(Samples):
    def __getitem__(self, index):
        return 0.5 * index


def in_workers():
    dataset, seen = globals()[OPTIONS[0]](), []
    workers = 0 if "no_workers" in OPTIONS else 2
    options = {"num_workers": workers, "persistent_workers": "persistent" in OPTIONS, "collate_fn": Collator()}
    loader = DataLoader(dataset, 2, shuffle=True, **options)
    with run():
        for epoch in resumable.loop(range(2), "epoch"):
            dataset.epoch = epoch  # which persistent workers never see
            for step, batch in enumerate(steps(loader)):
                mark(f"{epoch}.{step}")
                seen.append(batch)
    report(seen)


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    globals()[sys.argv[1]]()
