"""PyTorch scripts under `resumable run`, with real kills."""

import pytest

from harness import LAUNCH, Child, assert_exact, results, scalars
from originals import UNCHANGED

SET_UP = """
import itertools, torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
rows = torch.rand(12, 2)
def learn(forward, batch):
    optimizer.zero_grad()
    forward(batch).square().mean().backward()
    optimizer.step()
"""
RESULT = "print('result:', [it.tolist() for it in model.parameters()])\n"
SCRIPTS = {
    "a compiled model": """
compiled = torch.compile(model, backend="aot_eager")
for epoch in range(2):
    for batch in DataLoader(rows, 4, shuffle=True):
        learn(compiled, batch)
""",
    "an endless generator over Accelerate's loader, and a constant of pybind11": """
import accelerate
model.kernels = [torch.nn.attention.SDPBackend.MATH]
def forever(loader):
    while True:
        yield from loader
batches = forever(accelerate.Accelerator(cpu=True).prepare(DataLoader(rows, 6, shuffle=True)))
for step in range(7):
    learn(model, next(batches))
""",
    "workers that set-up starts, on an endless sampler": """
class Endless(torch.utils.data.Sampler):
    def __iter__(self):
        order = torch.Generator().manual_seed(1)
        while True:
            yield from torch.randperm(12, generator=order).tolist()
batches, step = iter(DataLoader(rows, 4, sampler=Endless(), num_workers=1)), 0
while step < 6:
    learn(model, next(batches))
    step += 1
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_resumes_exactly(tmp_path, name):
    (script := tmp_path / "train.py").write_text(SET_UP + SCRIPTS[name] + RESULT)
    assert_exact(tmp_path, *UNCHANGED, script, imports="torch", stride=1 if "endless" in name else 2)


def test_a_loop_in_a_compiled_function_is_left_to_the_compiler(tmp_path):
    epoch = """
@torch.compile(backend="eager")
def epoch():
    for batch in rows.split(4):
        learn(model, batch)
for _ in range(3):
    epoch()
"""
    (script := tmp_path / "train.py").write_text(SET_UP + epoch + RESULT)
    plain, launched = (Child([*words, script], tmp_path, "torch").wait() for words in ((), UNCHANGED))
    assert results(launched.output) == results(plain.output) != []
    assert launched.output.count("chose the loop") == 1


WITH_DEFAULT_FOLDERS = """
import os, signal, time, hydra, tensorboardX
from torch.utils.tensorboard import SummaryWriter

@hydra.main(version_base=None)
def main(config):
    writers, total = [SummaryWriter(), tensorboardX.SummaryWriter(comment="x")], 0
    for step in range(4):
        total += step
        for writer in writers:
            writer.add_scalar("total", total, step)
        if step == 2 and "KILL" in os.environ:
            time.sleep(1)  # so that the next launch has another time
            os.kill(os.getpid(), signal.SIGKILL)
    for writer in writers:
        writer.close()

main()
"""


def test_the_default_folders_of_hydra_and_tensorboard_stay_the_same(tmp_path):
    (script := tmp_path / "train.py").write_text(WITH_DEFAULT_FOLDERS)
    killed, rerun = (Child([*LAUNCH, script], tmp_path, "no tensorflow", env).wait() for env in ({"KILL": "1"}, {}))
    assert (killed.code, rerun.code) == (-9, 0) and "resuming at" in rerun.output, rerun.output
    assert "time-stamp" not in killed.output + rerun.output
    assert len(list(tmp_path.glob("outputs/*/*"))) == 1 and len(list(tmp_path.glob("runs/*"))) == 2
    assert [step for _, _, step, _ in scalars(tmp_path / "runs")] == [0, 1, 2, 3] * 2
