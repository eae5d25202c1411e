"""Time limits, preemption, arrays and torchrun on a real SLURM, which this starts and stops. It needs root.

Each job must end with the result of an unbroken run under plain python, and must do every step exactly once.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import table
from slurm_cluster import MEGABYTES, ask, cluster, enter_a_network_of_its_own, is_idle, release, wait_until

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "slurm_requeue.sh"
STEPS = 400

# Each step leaves an empty folder, in .cache since a resume rolls nothing back there. Printed lines would not do:
# the last ones are lost if SLURM kills srun first.
REPORTS = """\
import os
import time


def did(step):
    start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if place := os.environ.get("SLURM_SUBMIT_DIR"):
        task, rank = os.environ.get("SLURM_ARRAY_TASK_ID", 0), os.environ.get("RANK", 0)
        os.makedirs(f"{place}/.cache/steps/{task}/{rank}/{step}-{start}")
    # Slow for as long as it is meant to be stopped.
    if start < int(os.environ.get("STOPS", 0)):
        time.sleep(0.5)
    else:
        time.sleep(float(os.environ.get("PAUSE", 0)))
"""

ONE_PROCESS = """\
import hashlib

import numpy as np
from reports import did

generator = np.random.default_rng(0)
weights, momentum = np.zeros(8), np.zeros(8)

{opening}
    for step in {steps}:
        x = generator.normal(size=(4, 8))
        momentum = 0.9 * momentum + x.T @ (x @ weights - generator.normal(size=4))
        weights -= 0.001 * momentum
        did(step)

print("result:", hashlib.sha256(weights.tobytes()).hexdigest())
"""

RANKS = """\
import hashlib

import torch
import torch.distributed as dist
from reports import did

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

{opening}
    for step in {steps}:
        optimizer.zero_grad()
        loss = (model(torch.randn(4, 8)) - torch.randn(4, 1)).square().mean()
        loss.backward()
        optimizer.step()
        did(step)

weights = hashlib.sha256(model.module.weight.detach().numpy().tobytes()).hexdigest()
print(f"result: rank {{dist.get_rank()}}, {{loss.item()!r}}, {{weights}}\\n", end="", flush=True)
dist.barrier()
del model
dist.destroy_process_group()
"""


@dataclass
class Scenario:
    name: str
    #: For sbatch.
    arguments: list[str]
    #: How often it should go back into the queue. An array has a number for each task.
    requeues: tuple[int, ...] = (1,)
    ranks: int = 1
    #: Given if it is to be preempted.
    partition: str | None = None
    job: str = ""


def scenarios(folder, tells_its_limit):
    python = shlex.quote(sys.executable)
    torchrun = f"{python} -m torch.distributed.run --standalone --nproc-per-node 2"

    loop = ONE_PROCESS.splitlines().index("    for step in {steps}:") + 1
    one = f"-m resumable run --requeue --loop {folder}/one.py:{loop} $LIMIT {folder}/one.py"
    two = f"-m resumable run --requeue $LIMIT {folder}/ranks.py"

    def wrapped(command, minutes=10):
        return [f"--time={minutes}", "--requeue", "--open-mode=append", "--wrap", command]

    def timed(command):
        return wrapped(command if tells_its_limit else f"LIMIT='--max-time 10s'; {command}", minutes=2)

    def by_the_example(command, minutes=10):
        return [f"--time={minutes}", str(EXAMPLE), *shlex.split(command)]

    yield Scenario("time limit, srun, twice", timed(f"STOPS=2 srun {python} {one}"), requeues=(2,))
    yield Scenario("time limit, no srun", timed(f"{python} {one}"))
    if not tells_its_limit:
        yield Scenario("time limit, asked of scontrol", wrapped(f"srun {python} {one}", minutes=1))

    # The last task is the one that has the id of the whole array. The others are still running when its time is up.
    tasks = 'if [ $SLURM_ARRAY_TASK_ID = 2 ]; then LIMIT="--max-time 5s"; else export STOPS=0 PAUSE=0.1; fi'
    command = f"{tasks}; mkdir -p $SLURM_ARRAY_TASK_ID; cd $SLURM_ARRAY_TASK_ID; srun {python} {one}"
    yield Scenario("array", ["--array=0-2", *wrapped(command)], requeues=(0, 0, 1))

    yield Scenario("time limit, srun torchrun", timed(f"srun {torchrun} {two}"), ranks=2)

    for partition, name in (("low", "preempted"), ("grace", "preempted with GraceTime")):
        yield Scenario(f"{name}, srun", wrapped(f"srun {python} {one}"), partition=partition)
        # Without srun or exec, the job's shell dies of SIGTERM, and SLURM kills the trainer before it has saved.
        yield Scenario(f"{name}, exec", wrapped(f"exec {python} {one}"), partition=partition)
        for launcher, command in (("python", python), ("srun", f"srun {python}")):
            arguments = by_the_example(f"{command} {folder}/own_one.py")
            yield Scenario(f"example, {name}, {launcher}", arguments, partition=partition)
    yield Scenario("preempted, srun torchrun", wrapped(f"srun {torchrun} {two}"), ranks=2, partition="low")

    # The example asks for its signal two minutes before the limit, and SLURM sends it up to a minute early.
    yield Scenario("example, time limit, python", by_the_example(f"{python} {folder}/own_one.py", minutes=3))
    yield Scenario("example, time limit, srun", by_the_example(f"srun {python} {folder}/own_one.py", minutes=3))
    yield Scenario("example, time limit, torchrun", by_the_example(f"{torchrun} {folder}/own_ranks.py", 4), ranks=2)


def write_trainers(folder):
    (folder / "reports.py").write_text(REPORTS)
    for name, text in (("one", ONE_PROCESS), ("ranks", RANKS)):
        plain = text.format(opening='if __name__ == "__main__":', steps=f"range({STEPS})")
        own = text.format(opening='with resumable.Run("run", bar=False):', steps=f"resumable.loop(range({STEPS}))")
        (folder / f"{name}.py").write_text(plain)
        (folder / f"own_{name}.py").write_text(f"import resumable\n{own}")


def results_in(output):
    return sorted(re.findall(r"result: .*", output))


def unbroken_result(folder, ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    words = ["one.py"] if ranks == 1 else [*torchrun, "ranks.py"]
    results = results_in(ask(sys.executable, *words, cwd=folder))
    assert len(results) == ranks, results
    return results


def place_of(scenario, folder):
    return folder / re.sub(r"\W+", "-", scenario.name)


def output_of(scenario, folder, task=0):
    file = place_of(scenario, folder) / f"output-{task}"
    return file.read_text(errors="replace") if file.exists() else ""


def steps_of(scenario, folder, task=0, rank=0):
    """Each step that the rank did, and in which start of the job."""
    marks = place_of(scenario, folder).glob(f".cache/steps/{task}/{rank}/*")
    return sorted(tuple(map(int, mark.name.split("-"))) for mark in marks)


def submit(scenario, folder):
    place = place_of(scenario, folder)
    place.mkdir()
    options = ["--export=ALL,STOPS=1", "--output=output-%a" if len(scenario.requeues) > 1 else "--output=output-0"]
    if scenario.partition:
        options += [f"--partition={scenario.partition}", "--mem=500"]
    scenario.job = ask("sbatch", "--parsable", *options, *scenario.arguments, cwd=place)


def preempt(victims, folder):
    """Once they all train, by one job that needs the memory of every one of them."""
    wait_until(lambda: all(len(steps_of(victim, folder)) >= 5 for victim in victims), 120)
    ask("sbatch", "--partition=urgent", f"--mem={MEGABYTES - 250}", "--time=1", "--wrap=true", cwd=folder)


def judge(scenario, task, folder, expected):
    """A row of the table."""
    is_array = len(scenario.requeues) > 1
    record = ask("scontrol", "show", "job", f"{scenario.job}_{task}" if is_array else scenario.job)
    state = re.search(r"JobState=(\w+)", record)[1]
    requeues = int(re.search(r"Restarts=(\d+)", record)[1])

    starts = [start for _, start in steps_of(scenario, folder, task)]
    counts = [starts.count(start) for start in range(requeues + 1)]
    steps_by_rank = [[step for step, _ in steps_of(scenario, folder, task, rank)] for rank in range(scenario.ranks)]
    is_same = results_in(output_of(scenario, folder, task)) == expected

    if requeues != scenario.requeues[task]:
        verdict = f"FAILED: requeued {requeues} times, not {scenario.requeues[task]}"
    elif state != "COMPLETED":
        verdict = "FAILED: did not complete"
    elif not is_same:
        verdict = "FAILED: another result"
    elif any(steps != list(range(STEPS)) for steps in steps_by_rank):
        verdict = "FAILED: steps were redone or left out"
    elif 0 in counts:
        verdict = "FAILED: not stopped in mid-training"
    else:
        verdict = "ok"

    name = f"{scenario.name}, task {task}" if is_array else scenario.name
    return name, state, requeues, " + ".join(map(str, counts)), "yes" if is_same else "no", verdict


def campaign(folder, pattern):
    print(ask("slurmd", "-V"), flush=True)
    tells_its_limit = release() >= (23, 2)
    if not tells_its_limit:
        print("This release does not set SLURM_JOB_END_TIME, so --max-time stands in for the limit.", flush=True)

    chosen = [scenario for scenario in scenarios(folder, tells_its_limit) if re.search(pattern, scenario.name)]
    if not chosen:
        sys.exit(f"No scenario matches {pattern!r}.")
    write_trainers(folder)

    with cluster(folder / "cluster"):
        expected = {ranks: unbroken_result(folder, ranks) for ranks in {scenario.ranks for scenario in chosen}}
        for scenario in chosen:
            submit(scenario, folder)
        if victims := [scenario for scenario in chosen if scenario.partition]:
            preempt(victims, folder)
        wait_until(is_idle, 360)

        return [
            judge(scenario, task, folder, expected[scenario.ranks])
            for scenario in chosen
            for task in range(len(scenario.requeues))
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the scenarios whose names match this")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if all is well")
    args = parser.parse_args()

    enter_a_network_of_its_own()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are stopped then too
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true")

    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)  # munged refuses a socket that not everyone can reach
    rows = campaign(folder, args.pattern)
    table(["Scenario", "State", "Requeues", "Steps in each start", "Same result", "Verdict"], rows)

    has_failed = any(row[-1] != "ok" for row in rows)
    if has_failed or args.keep:
        print(f"\nThe logs of the jobs and of SLURM are in {folder}")
    else:
        shutil.rmtree(folder)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
