"""`resumable run` under torchrun, on a script with two phases that has never heard of the library."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import ENVIRONMENT, ISOLATED, can_isolate, results

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`")]

SCRIPT = """
import os, signal, torch, torch.distributed as dist

def forever(loader):
    while True:
        yield from loader

def train(steps, rate):
    optimizer, done = torch.optim.Adam(model.parameters(), rate), 0
    while done < steps:
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()
        done += 1
        os.write(1, b"step\\n")
        if (rate, done, dist.get_rank()) == (0.01, 5, 1) and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
batches = forever(torch.utils.data.DataLoader(torch.randn(9, 4), 2, shuffle=True))
train(6, 0.1)
train(300, 0.01)
os.write(1, f"result: {model.module.weight.tolist()}\\n".encode())
dist.destroy_process_group()
"""


def torchrun(*words, **env):
    settings = [f"{name}={value}" for name, value in (ENVIRONMENT | env).items()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    return subprocess.run([*ISOLATED, "env", *settings, *launcher, *words], capture_output=True, text=True)


def test_a_signal_in_the_second_phase_and_a_rerun():
    Path("train.py").write_text(SCRIPT)
    plain = torchrun("train.py")
    stopped, rerun = (torchrun("-m", "resumable", "run", "train.py", **env) for env in ({"STOP": "1"}, {}))
    assert "saved and stopped" in stopped.stderr and "resuming at done" in rerun.stderr, stopped.stderr + rerun.stderr
    assert results(rerun.stdout) == results(plain.stdout) != []
    assert (stopped.stdout + rerun.stdout).count("step") == plain.stdout.count("step")
