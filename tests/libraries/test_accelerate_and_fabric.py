import csv
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import resumable
from harness import ENVIRONMENT, ISOLATED, TRAINERS, Crash, can_isolate, results, scalars
from replaying import assert_exact_through_crashes, attempt
from resumable._program.earlier_runs import forget_earlier_runs
from trainers.stack_cases import LOADS, SAMPLES, trainer

pytestmark = pytest.mark.slow

ACCELERATE = """validated seedable+bf16+collated scaled workers persistent drawing dispatched+validated
dispatched+workers stream stream+sharded stateful-stream stateful stateful+workers stateful+stateful-stream
cycle""".split()
FABRIC = "distributed bf16+workers scaled stream compiled".split()


@pytest.mark.parametrize("case", [f"accelerate+{it}" for it in ACCELERATE] + [f"fabric+{it}" for it in FABRIC])
def test_exact_at_every_step(case):
    assert_exact_through_crashes(trainer(case))


@pytest.mark.parametrize("case", "seedable workers dispatched stateful stateful-stream fabric".split())
def test_skipped_samples_are_not_loaded(case):
    train = trainer("fabric" if case == "fabric" else f"accelerate+{case}")
    with pytest.raises(Crash):
        attempt(train, "run", crash_at=10)  # in the last epoch, after four batches of two
    os.remove(LOADS)
    attempt(train, "run", ignore=[f"./{LOADS}"])
    assert os.path.getsize(LOADS) == SAMPLES - 8


def test_what_was_prepared_is_saved_under_its_plain_names():
    for case in ("accelerate+bf16", "fabric+compiled"):
        attempt(trainer(case), case)
        assert {"model.safetensors", "optimizer.safetensors"} <= set(os.listdir(max(Path(case).glob("ckpt-*"))))
        assert "0.weight" in load_file(max(Path(case).glob("ckpt-*")) / "model.safetensors")


@pytest.mark.skipif(not can_isolate(), reason="needs unshare")
@pytest.mark.parametrize(
    ("launcher", "cases"),
    [
        (
            "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1",
            "accelerate accelerate+validated accelerate+seedable+workers accelerate+dispatched+validated "
            "accelerate+dispatched+split accelerate+stream+sharded accelerate+stateful",
        ),
        ("-m lightning.fabric.cli --accelerator cpu --devices 2", "fabric fabric+bf16+workers"),
    ],
    ids=["accelerate", "fabric"],
)
def test_two_ranks_through_its_own_launcher(launcher, cases):
    command = [*ISOLATED, sys.executable, *launcher.split(), TRAINERS / "stack_cases.py", *cases.split()]
    options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    killed = subprocess.run(command, **options)
    assert killed.returncode and Path("once").exists(), killed.stdout
    resumed = subprocess.run(command, **options)
    assert resumed.returncode == 0 and "InexactWarning" not in resumed.stdout, resumed.stdout[-5000:]
    assert resumed.stdout.count("result:") == 2 * len(cases.split()), results(resumed.stdout)


def log_with_fabric(folder, crash_at=None, **options):
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger, TensorBoardLogger

    forget_earlier_runs()
    board = TensorBoardLogger(folder, "board")
    fabric = Fabric(accelerator="cpu", loggers=[CSVLogger(folder, "table", flush_logs_every_n_steps=3), board])
    board.log_hyperparams({"rate": 0.1})
    with suppress(Crash), resumable.Run(f"{folder}/run", bar="none", background=False, **options):
        for step in resumable.loop(range(12), save_every=5):
            fabric.log_dict({"loss": 1 / (step + 1)} | ({"late": step} if step > 6 else {}), step)
            if step == crash_at:
                raise Crash
    for logger in fabric.loggers:
        logger.finalize("success")


def logged(folder):
    tables = {str(it.relative_to(folder)): list(csv.reader(it.open())) for it in Path(folder).glob("*/*/metrics.csv")}
    events = [it for it in scalars(Path(folder, "board")) if "_hparams_" not in it[1]]
    return tables, events, sorted(it.name for it in Path(folder).glob("*/version_*"))


@pytest.mark.parametrize("crashes", [[5], [9], [6, 8, 11]])
def test_fabrics_loggers_go_on_in_their_version_with_each_step_once(crashes):
    log_with_fabric("straight")
    for crash_at in [*crashes, None]:
        log_with_fabric("crashed", crash_at)
    assert logged("crashed") == logged("straight")
    assert len(logged("crashed")[0]["table/version_0/metrics.csv"]) == 13


def test_fabrics_logs_of_a_launch_without_a_checkpoint_are_undone():
    log_with_fabric("straight")
    for crash_at in (3, None):
        log_with_fabric("crashed", crash_at)
    (tables, events, _), (expected_tables, expected_events, _) = logged("crashed"), logged("straight")
    assert list(tables.values()) == list(expected_tables.values())
    assert [it[1:] for it in events] == [it[1:] for it in expected_events]


def test_a_fork_leaves_its_parents_logs_alone():
    log_with_fabric("logs", crash_at=9)
    before = Path("logs/table/version_0/metrics.csv").read_text()
    os.rename("logs/run", "parent")
    log_with_fabric("logs", start_from="parent")
    assert Path("logs/table/version_0/metrics.csv").read_text() == before
    assert len(logged("logs")[0]["table/version_1/metrics.csv"]) == 8


def test_accelerates_tensorboard_tracker_has_each_step_once():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    for crash_at in (7, None):
        forget_earlier_runs()
        AcceleratorState._reset_state()
        accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir="logs")
        accelerator.init_trackers("project")
        with suppress(Crash), resumable.Run("run", bar="none", background=False):
            for step in resumable.loop(range(10), save_every=5):
                accelerator.log({"loss": torch.rand(()).item()}, step)
                if step == crash_at:
                    raise Crash
        accelerator.end_training()
    assert [step for _, _, step, _ in scalars(Path("logs"))] == list(range(10))
