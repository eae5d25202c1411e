"""Ranks that die, launchers that restart them, and a scheduler."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import resumable
from harness import ENVIRONMENT, EXAMPLES, ISOLATED, TRAINERS, Child, can_isolate, finish, results, start, wait_until
from resumable_adapters.torch.distributed import TorchTeam

CASES = TRAINERS / "rank_cases.py"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(150),
    pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`, to keep torch's store on loopback"),
]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("options", [[], ["blocking"]], ids=["background", "blocking"])
def test_a_rank_that_dies_in_mid_save_does_not_hang_the_other(tmp_path, victim, options):
    argv, env = [CASES, "ddp", *options], {"BATCHES": "4", "SAVE_EVERY": "1"}
    expected = results(finish(start(2, argv, tmp_path / "plain", env, unwrapped=True))[1])
    ranks = start(2, argv, tmp_path, env | {"DIE_IN_SAVE": f"{victim}:ckpt-00000004"})
    assert ranks[victim].wait().code == -signal.SIGKILL
    died = time.monotonic()
    assert ranks[1 - victim].wait().code == 1 and time.monotonic() - died < 20
    output = finish(start(2, argv, tmp_path, env))[1]
    assert results(output) == expected and "step 0.2" not in output


def test_a_second_signal_ends_a_wait_for_a_rank_that_is_stuck(tmp_path):
    ranks = start(2, [CASES, "ddp", "stuck_in_save"], tmp_path, {"BATCHES": "99", "PAUSE": "0.02"})
    ranks[0].wait_for("step 0.1")
    os.kill(ranks[0].pid, signal.SIGTERM)
    ranks[1].wait_for("stuck")
    time.sleep(1.1)
    os.kill(ranks[0].pid, signal.SIGTERM)
    assert ranks[0].wait().code == 128 + signal.SIGTERM and "again from the start" in ranks[0].output
    ranks[1].kill()


def test_a_rank_that_is_only_slow_is_waited_for(tmp_path):
    codes, output = finish(start(2, [CASES, "ddp", "slow_disk"], tmp_path))
    assert codes == [0, 0] and resumable.load(tmp_path / "run").progress[0].index == 2, output


def test_a_timed_save_that_fails_on_one_rank_is_a_warning_on_all_and_is_made_again(tmp_path):
    env = {"BATCHES": "8", "SAVE_EVERY": "2"}
    expected = results(finish(start(2, [CASES, "ddp"], tmp_path / "plain", env, unwrapped=True))[1])
    ranks = start(2, [CASES, "ddp", "briefly_full_disk"], tmp_path, env)
    codes, output = finish(ranks)
    assert codes == [0, 0] and results(output) == expected, output
    assert all(re.search("a save failed.*on rank 1.*No space.*work again", it.output, re.DOTALL) for it in ranks)


def test_a_record_of_many_megabytes_is_saved(tmp_path):
    codes, output = finish(start(2, [CASES, "ddp", "long_text"], tmp_path))
    assert codes == [0, 0], output
    assert len(resumable.load(tmp_path / "run").variables["text"]) == 10**7


def test_fsdp1_is_refused_before_the_first_step(tmp_path):
    codes, output = finish(start(2, [CASES, "fsdp1"], tmp_path))
    assert codes == [1, 1] and output.count("Use torch.distributed.fsdp.fully_shard") == 2 and " step " not in output


@pytest.mark.parametrize("late", [0, 1, 2])
def test_ranks_agree_on_a_fresh_token_in_a_store_that_has_outlived_a_restart(late):
    store, tokens = dist.HashStore(), []

    def agree(rank, found):
        time.sleep(0.1 * (rank == late))
        team = TorchTeam(rank, 3)
        team._store = store
        found.append(team._agree_on_token())

    for found in ([], []):
        threads = [threading.Thread(target=agree, args=[rank, found]) for rank in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        tokens += set(found)
    assert len(tokens) == len(set(tokens)) == 2


def test_two_agents_whose_restart_counts_differ_resume_exactly(tmp_path):
    env = {"BATCHES": "5", "SAVE_EVERY": "1"}
    expected = results(finish(start(2, [CASES, "ddp"], tmp_path / "plain", env, unwrapped=True))[1])
    # A store for each attempt: gloo would read the dead ranks' addresses from a shared one.
    env = os.environ | ENVIRONMENT | env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    script = Path(__file__).with_name("two_agents.sh")
    command = ["unshare", "-rnm", script, sys.executable, CASES, "ddp", "blocking", "restarted"]
    job = subprocess.run(command, env=env, capture_output=True, text=True)
    assert job.returncode == 0 and results(job.stdout) == expected, job.stderr[-3000:]
    assert sorted(re.findall(r"restarts: (\d)", job.stdout)) == ["0", "0", "0", "1"]
    assert job.stdout.count("rank 0 step 0.0") == 1 and job.stdout.count("rank 1 step 1.3") == 2


@pytest.fixture
def slurm(tmp_path):
    """Its commands note their arguments. `srun` and `scancel` also do what SLURM's source has them do."""
    bodies = {
        "scontrol": 'if [ "$1" = show ]; then echo "PreemptTime=${PREEMPTED:-None} "; else echo "$@" >> calls; fi',
        "srun": '"$@" & echo $! > step; trap "kill -KILL $!" TERM; wait $!',
        "scancel": '[ "$*" = "--signal=TERM 42" ] && kill -TERM $(cat step)',
    }
    for name, body in bodies.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()

    def sbatch(*command, **env):
        env = os.environ | ENVIRONMENT | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"} | env
        with open("out", "w") as out:
            return subprocess.Popen([*ISOLATED, EXAMPLES / "slurm_requeue.sh", *command], env=env, stdout=out)

    return sbatch


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
JOBS = {
    "python": [sys.executable, TRAINERS / "plain.py"],
    "srun": ["srun", sys.executable, TRAINERS / "plain.py"],
    "torchrun": [*TORCHRUN, CASES, "ddp"],
}


@pytest.mark.parametrize(
    ("job", "end"),
    [("python", "USR1"), ("python", "TERM"), ("srun", "USR1"), ("torchrun", "USR1"), ("torchrun", "max_time")],
)
def test_the_slurm_script_saves_and_requeues(slurm, job, end):
    env = {"PAUSE": "0.2", "BATCHES": "99"} | ({"MAX_TIME": "2s"} if end == "max_time" else {})
    batch = slurm(*JOBS[job], **env)
    wait_until(lambda: "step 0.1" in Path("out").read_text())
    if end != "max_time":
        batch.send_signal(signal.Signals[f"SIG{end}"])
    assert batch.wait() != 0 and Path("calls").read_text() == ("" if end == "TERM" else "requeue 42\n")
    done = len(re.findall(r"^(?:rank 0 )?step ", Path("out").read_text(), re.MULTILINE))
    assert resumable.load("run").progress[-1].step == done and not list(Path().glob(".resumable-exit*"))


@pytest.mark.parametrize("code", [0, 1])
def test_the_slurm_script_requeues_no_job_that_has_ended_by_itself(slurm, code):
    assert slurm("sh", "-c", f"exit {code}").wait() == code and Path("calls").read_text() == ""


def test_the_slurm_script_requeues_only_its_own_task_and_stops_the_trainer_once(slurm):
    batch = slurm(*JOBS["python"], PAUSE="1", SLURM_ARRAY_JOB_ID="42", SLURM_ARRAY_TASK_ID="7")
    wait_until(lambda: "step 0.1" in Path("out").read_text())
    batch.send_signal(signal.SIGUSR1), time.sleep(0.4), batch.send_signal(signal.SIGTERM)
    assert batch.wait() != 0 and Path("calls").read_text() == "requeue 42_7\n"
    assert resumable.load("run").progress[-1].step == 2


@pytest.mark.parametrize(
    ("end", "calls"),
    [("the time limit", "requeue 41_7\n"), ("SIGTERM", ""), ("preemption", "requeue 41_7\n"), ("the last step", "")],
)
def test_the_flag_requeues_a_job_whose_time_is_up(slurm, tmp_path, end, calls):
    stop = "os.kill(os.getpid(), 15)" if end in ("SIGTERM", "preemption") else "time.sleep(0.01)"
    steps = 3 if end == "the last step" else 9000
    Path("train.py").write_text(f"import os, time\ntotal = 0\nfor step in range({steps}):\n    total += 1; {stop}")
    now, left = int(time.time()), 123 if end == "the time limit" else 9000
    env = {"SLURM_JOB_ID": "41", "SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "7"}
    env |= {"SLURM_JOB_START_TIME": str(now - 900), "SLURM_JOB_END_TIME": str(now + left)}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PREEMPTED": "17" * (end == "preemption")}
    child = Child(["-m", "resumable", "run", "--requeue", "--dir", "run", "train.py"], tmp_path, env=env).wait()
    assert Path("calls").read_text() == calls, child.output
    assert 0 < resumable.load("run").variables["total"] <= min(steps, 400)
