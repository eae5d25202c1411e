"""`next(batches)` on a loader's own iterator, with real kills."""

import pytest

from harness import assert_exact

TRAINER = """
import random, sys, torch, resumable
from torch.utils.data import DataLoader, Dataset, IterableDataset

options = sys.argv[1:]

class Noisy(Dataset):
    shift = 0
    def __len__(self): return 10
    def __getitem__(self, index): return torch.rand(1) + index + self.shift + random.random()

class Stream(IterableDataset):
    def __iter__(self):
        for index in range(5):
            yield torch.rand(1) + index

def forever(loader):
    while True:
        yield from loader

torch.manual_seed(0), random.seed(0)
data = Stream() if "stream" in options else Noisy()
workers = {"num_workers": 2, "prefetch_factor": 1} if "workers" in options else {}
loader = DataLoader(data, 2, shuffle="stream" not in options, persistent_workers="persistent" in options, **workers)
loader = resumable.tqdm(loader, disable=True) if "bar" in options else loader
batches, seen = forever(loader) if "generator" in options else iter(loader), []
with resumable.Run("run", bar="none"):
    for step in resumable.loop(range(9), "train"):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(DataLoader(data, 2, shuffle=True, **workers) if "anew" in options else loader)
            batch = next(batches)
        data.shift = step if {"generator", "bar"} & set(options) else 0
        seen.append(batch.sum().item() + torch.rand(1).item())
print("result:", seen)
"""


@pytest.mark.parametrize(
    "options",
    [
        "",
        "stream",
        "workers",
        "workers generator",
        "workers generator persistent",
        "workers generator stream",
        "anew",
        "anew workers",
        "bar",
        "bar workers",
    ],
)
def test_goes_on_at_its_batch(tmp_path, options):
    (script := tmp_path / "train.py").write_text(TRAINER)
    assert_exact(tmp_path, script, *options.split(), imports="torch")
