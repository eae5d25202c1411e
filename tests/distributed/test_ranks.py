"""Real processes over gloo on loopback."""

import os
import re
import signal
from functools import partial

import pytest
import torch

import resumable
from harness import (
    EXAMPLES,
    TRAINERS,
    assert_exact,
    can_isolate,
    finish,
    results,
    start,
    wait_for_job,
)
from resumable._tools.cli import main

CASES = TRAINERS / "rank_cases.py"
pytestmark = [
    pytest.mark.timeout(150),
    pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`, to keep torch's store on loopback"),
]

needs_fsdp = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 cannot run on this CPU")
sharded = partial(pytest.param, marks=needs_fsdp)


def world(size, argv, cwd, imports, **options):
    def launch(variables):
        return wait_for_job(start(size, argv, cwd, variables, **options), variables)

    return launch


@pytest.mark.parametrize(
    ("kind", "size", "stride"),
    [("ddp accumulating", 2, 2), ("ddp", 3, 1), sharded("fsdp accumulating", 2, 2), ("zero", 2, 4)],
)
def test_ranks_resume_exactly(tmp_path, kind, size, stride):
    assert_exact(tmp_path, CASES, *kind.split(), launcher=partial(world, size), stride=stride)


def test_the_example(tmp_path):
    assert_exact(
        tmp_path, EXAMPLES / "torchrun_ddp.py", "--epochs", 2, "--samples", 16, launcher=partial(world, 2), stride=5
    )


def test_all_ranks_have_the_runs_id_and_only_rank_0s_tracker_is_followed(tmp_path):
    pytest.importorskip("wandb")
    ids = []
    for _ in range(2):
        codes, output = finish(start(2, [CASES, "ddp", "tracked"], tmp_path))
        assert codes == [0, 0], output
        ids += re.findall(r"ids: (\w+) (\w+)", output)
    runs, trackers = zip(*ids)
    assert len(set(runs)) == 1 and trackers[0] == trackers[2] and len(set(trackers)) == 3


def test_shared_state_is_written_once_and_only_rank_0_draws(tmp_path):
    ranks = start(2, [CASES, "ddp"], tmp_path)
    assert finish(ranks)[0] == [0, 0]
    files = {path.name for path in tmp_path.glob("run/ckpt-*/*")}
    assert (
        "optimizer.safetensors" in files and "optimizer@1.safetensors" not in files and "@rest@1.safetensors" in files
    )
    assert "epoch: " in ranks[0].output and "epoch: " not in ranks[1].output


@needs_fsdp
def test_a_rank_reads_only_its_own_shards_and_all_fall_back_if_one_finds_damage(tmp_path):
    argv, env = [CASES, "fsdp", "list_reads"], {"SAVE_EVERY": "3"}
    expected = results(finish(start(2, argv, tmp_path, env))[1])
    damaged = tmp_path / "run/ckpt-00000002/optimizer@1.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-2] + b"??")
    ranks = start(2, argv, tmp_path, env)
    codes, output = finish(ranks)
    assert codes == [0, 0] and results(output) == expected, output
    assert all("resuming from ckpt-00000001" in rank.output and rank.output.count(" step ") == 1 for rank in ranks)
    read = [set(re.findall(r"^read .*/ckpt-00000001/(model.*)$", rank.output, re.MULTILINE)) for rank in ranks]
    assert read == [{"model.safetensors"}, {"model@1.safetensors"}]


def values(output):
    return {line for line in results(output) if not line.startswith("result: rank")}


@pytest.mark.parametrize(("kind", "size"), [sharded("fsdp", 3), sharded("fsdp", 1), ("zero", 3)])
def test_resharding_keeps_every_value(tmp_path, kind, size):
    _, saved = finish(start(2, [CASES, kind], tmp_path))
    codes, refused = finish(start(size, [CASES, kind], tmp_path))
    assert all(codes) and f"world size is 2, and now it is {size}" in refused
    codes, output = finish(start(size, [CASES, kind], tmp_path, {"INEXACT": "1"}, strict=False))
    assert not any(codes) and " step " not in output, output
    assert values(output) == values(saved)
    assert main(["export", str(tmp_path / "run"), "model", "model.pt"]) == 0
    assert str(torch.load("model.pt")["middle.weight"].flatten().tolist()) in saved


def saved_places(folder):
    store = resumable.Store(folder / "run")
    found = [[[loop.index for loop in rank.loops] for rank in store.read(name).ranks] for name in store.names()]
    assert all(places[0] == places[1] for places in found)
    return [places[0] for places in found]


LONG = {"BATCHES": "20", "PAUSE": "0.02"}


def test_timed_saves_with_skewed_clocks_fall_on_one_step(tmp_path):
    codes, output = finish(start(2, [CASES, "ddp", "skewed"], tmp_path, LONG | {"EVERY": "0.3s"}))
    assert codes == [0, 0], output
    assert len(saved_places(tmp_path)) > 2


@pytest.mark.parametrize("options", [[], ["validation"], ["uneven"]], ids=["plain", "rank-0-validates", "uneven"])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, options):
    argv, env = [CASES, "ddp", *options], LONG | {"EPOCHS": "3", "EVERY": "0.2s", "SAVE_EVERY": "7"}
    expected = results(finish(start(2, argv, tmp_path / "plain", env | {"PAUSE": "0"}, unwrapped=True))[1])
    ranks = start(2, argv, tmp_path, env)
    ranks[1].wait_for("step 0.19")
    os.kill(ranks[1].pid, signal.SIGTERM)
    codes, first = finish(ranks)
    assert codes == [143, 143], first
    assert saved_places(tmp_path)
    codes, second = finish(start(2, argv, tmp_path, env | {"PAUSE": "0"}))
    assert results(second) == expected, second
    assert (first + second).count("rank 0 step") == 60


@pytest.mark.parametrize("option", ["all_validate", "first_validates"])
def test_a_signal_in_validation_saves_there_if_all_ranks_are_in_it_and_else_after_it(tmp_path, option):
    argv = [CASES, "ddp", option]
    expected = results(finish(start(2, argv, tmp_path / "plain", unwrapped=True))[1])
    ranks = start(2, argv, tmp_path, {"PAUSE": "0.05"})
    ranks[0].wait_for("test 0.2")
    os.kill(ranks[0].pid, signal.SIGTERM)
    codes, first = finish(ranks)
    assert codes == [143, 143], first
    assert ("rank 0 test 0.39" in first) == (option == "first_validates"), first
    codes, second = finish(start(2, argv, tmp_path))
    assert results(second) == expected, second
    assert (first + second).count("rank 0 test") == 80


def test_a_write_that_fails_on_one_rank_fails_on_all(tmp_path):
    ranks = start(2, [CASES, "ddp", "full_disk"], tmp_path, {"BATCHES": "6", "SAVE_EVERY": "2"})
    assert all(finish(ranks)[0])
    assert all("No space left" in rank.output for rank in ranks)
    assert resumable.Store(tmp_path / "run").names() == []


@pytest.mark.parametrize(("manner", "copied"), [("", [2, 2, 2, 8, 8, 2, 8, 2]), ("cramped", []), ("late", [8, 2] * 5)])
def test_replicated_state_is_copied_by_rank_0_alone(tmp_path, manner, copied):
    codes, output = finish(start(2, [TRAINERS / "replicated.py", manner], tmp_path))
    assert codes == [0, 0], output
    assert results(output) == [f"result: rank 0 copied {[8, 2] * 5}", f"result: rank 1 copied {copied}"]
    for steps in range(1, 5):
        trees = dict(resumable.load(f"run/ckpt-{steps:08}").variable_trees(rank=1))
        common, own = (trees[name].bytes().view("float32") for name in ("common", "own"))
        assert (own == 11 * steps).all() and (common[1:] == steps).all() and common[0] == steps + (steps > 2)
