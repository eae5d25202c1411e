"""What a save and a resume cost on the shapes of real models, which have hundreds or thousands of tensors.

Each model has Adam's moments. Each figure is taken in the same process as its references.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import torch
from common import Measured, in_new_process, table, timed, wait_for_checkpoint

import resumable

SAVES, WARM_UP = 9, 2  # the first saves allocate, and learn what changes


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig())


def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(count)))


MODELS = {"BERT base": bert, "500 small layers": lambda: layers(500), "5,000 small layers": lambda: layers(5000)}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, optimizer, step


def train(model, optimizer, step, times, is_resumed):
    """Notes when the run is entered and when each step begins and ends. Each step is saved."""
    times.append(time.perf_counter())
    with suppress(Measured), resumable.Run("run", every=None, bar="none", ignore=["times", "is_resumed"]) as run:
        for number in resumable.loop(range(SAVES + 1)):
            times.append(time.perf_counter())
            if number and not is_resumed:
                wait_for_checkpoint("run", number)
            if number == SAVES:
                raise Measured
            step()
            run.save()
            times.append(time.perf_counter())


def saving(name):
    model, optimizer, step = build(name)
    live = [it for weight, state in optimizer.state.items() for it in (weight.detach(), *state.values())]
    spares = [it.clone() for it in live]
    found = {"tensors": len(live), "bytes": sum(it.nbytes for it in live)}
    found["copy"] = timed(lambda: torch._foreach_copy_(spares, live), 5)
    found["torch.save"] = timed(lambda: torch.save([model.state_dict(), optimizer.state_dict()], "plain.pt"), 5)
    live.clear()
    spares.clear()
    os.sync()
    train(model, optimizer, step, times := [], is_resumed=False)
    pauses = [begin - end for end, begin in zip(times[2::2], times[3::2])]
    return found | {"blocked": statistics.median(pauses[WARM_UP:])}


def resuming(name):
    model, optimizer, step = build(name)

    def load():
        weights, moments = torch.load("plain.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    forget_cached_files()
    plain = timed(load, 1)
    train(model, optimizer, step, times := [], is_resumed=True)
    assert len(times) == 2, "the resume did not begin at the last step"
    return {"torch.load": plain, "resume": times[1] - times[0]}


def forget_cached_files():
    """As on the machine to which a killed job comes back."""
    os.sync()
    for path in filter(Path.is_file, Path().rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(name):
    script = os.path.abspath(__file__)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        found = in_new_process(script, "--saving", name) | in_new_process(script, "--resuming", name)
    if "error" in found:
        sys.exit(f"{name}: {found['error']}")
    return found


def row(name, count):
    rounds = [one_round(name) for _ in range(count)]
    found = {key: statistics.median(it[key] for it in rounds) for key in rounds[0]}
    times = (f"{found[key] * 1e3:,.0f}" for key in ("blocked", "copy", "torch.save", "resume", "torch.load"))
    return name, f"{found['tensors']:,.0f}", f"{found['bytes'] / 1e6:,.0f}", *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of: {list(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    header = "model", "tensors", "MB", "a save blocks, ms", "bare copy", "torch.save", "a resume, ms", "torch.load"
    table(header, (row(name, args.rounds) for name in args.models))


if __name__ == "__main__":
    part = {"--saving": saving, "--resuming": resuming}.get(sys.argv[1]) if sys.argv[1:] else None
    print(json.dumps(part(sys.argv[2]))) if part else main()
