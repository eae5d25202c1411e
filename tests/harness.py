"""Runs trainers in real processes, kills them, and compares them with their unwrapped selves."""

import atexit
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

import item_watcher
from resumable._tools.drill import run_killed, run_once

ROOT = Path(__file__).parent.parent
EXAMPLES, TRAINERS = ROOT / "examples", ROOT / "tests" / "trainers"
#: Put before an unchanged script, it has a checkpoint on disk at every save point.
LAUNCH = ("-m", "resumable", "run", "--dir", "run", "--every", "0", "--no-background")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "GLOO_SOCKET_IFNAME": "lo"}
#: No library may report to its makers.
QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
os.environ.update(QUIET)
IMPORTS = {
    "python": [],
    "devices": ["torch", "torch._dynamo"],
    "torch": ["torch", "torch._dynamo", "sklearn.datasets"],
    "torch+": [
        "torch",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "tensorboardX",
        "datasets",
        "torchdata.stateful_dataloader",
    ],
    "no tensorflow": ["without_tensorflow", "torch.utils.tensorboard", "tensorboardX"],
    "tables": ["h5py", "pandas", "pyarrow.parquet"],
    "libraries": [
        "torch",
        "torch._dynamo",
        "torch.nn.utils.prune",
        "torch_ema",
        "torchmetrics",
        "gymnasium.envs.classic_control",
        "pandas",
        "sklearn.linear_model",
    ],
    "more libraries": [
        "torch",
        "torch._dynamo",
        "gymnasium",
        "pandas",
        "sklearn.ensemble",
        "sklearn.linear_model",
        "torch_ema",
        "torchao.optim",
        "torchmetrics",
        "transformers.models.gpt2.modeling_gpt2",
        "webdataset",
    ],
    "ranks": [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor",
    ],
    "trackers": [
        "mlflow",
        "mlflow.store.tracking.rest_store",
        "mlflow.store.tracking.file_store",
        "wandb",
        "hydra",
        "sklearn.datasets",
    ],
    "fine-tuning": [
        "torch._dynamo",
        "accelerate",
        "datasets",
        "peft",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.bert.modeling_bert",
    ],
    "transformer ranks": ["torch._dynamo", "transformers.trainer"],
    "transformers": ["torch._dynamo", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    "trl": ["torch._dynamo", "trl.trainer.sft_trainer", "transformers.models.gpt2.modeling_gpt2", "peft"],
    "lightning": ["torch._dynamo", "lightning.pytorch"],
    "stable-baselines": ["torch._dynamo", "stable_baselines3"],
    **{f"keras on {name}": [f"KERAS_BACKEND={name}", "keras"] for name in ("tensorflow", "jax", "torch")},
    "jax": ["flax.linen", "flax.training.train_state", "optax", "sklearn.datasets"],
    "tensorflow": ["tensorflow", "keras", "sklearn.datasets", "tensorboard.summary.v2"],
}
#: The stores of torch and TensorFlow listen on every interface, so they are started where there is only loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_outputs = itertools.count()


@cache
def can_isolate():
    return bool(shutil.which("unshare")) and subprocess.run([*ISOLATED, "true"]).returncode == 0


@cache
def _server(imports):
    variables = dict(word.split("=") for word in IMPORTS[imports] if "=" in word)
    modules = [word for word in IMPORTS[imports] if "=" not in word]
    command = [sys.executable, str(Path(__file__).with_name("fork_server.py")), *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Each child would compile the same small steps again.
    compiled = tempfile.mkdtemp(prefix="compiled-")
    atexit.register(shutil.rmtree, compiled)
    caching = {"JAX_COMPILATION_CACHE_DIR": compiled, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env = os.environ | ENVIRONMENT | caching | variables
    server = subprocess.Popen(ISOLATED * imports.endswith("ranks") + command, env=env, **pipes)
    atexit.register(server.communicate)
    return server


def _ask(imports, **request):
    server = _server(imports)
    print(json.dumps(request), file=server.stdin, flush=True)
    try:
        return int(server.stdout.readline())
    except BaseException:  # a time-out: its late answer must not reach the next test
        _server.cache_clear()
        raise


class Child:
    """A script running in its own process group."""

    def __init__(self, argv, cwd, imports="python", env=None, unwrapped=False, strict=True):
        Path(cwd).mkdir(parents=True, exist_ok=True)
        self._imports, self._output = imports, Path(cwd, f"output-{next(_outputs)}.txt")
        self._output.touch()
        options = {"env": dict(env or {}), "unwrapped": unwrapped, "strict": strict}
        options["spares_fsync"] = "SPARE_FSYNC" in os.environ
        self.pid = _ask(imports, argv=list(map(str, argv)), cwd=str(cwd), output=str(self._output), **options)

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    @property
    def has_ended(self):
        """Until `wait` or `kill` has collected it."""
        return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        return self.wait()

    def wait_for(self, text):
        wait_until(lambda: text in self.output, lambda: self.output)

    def wait(self, clean_up=True):
        try:
            self.code = _ask(self._imports, wait=self.pid)
        except BaseException:  # a time-out, whose report should show how far the script got
            print(self.output)
            raise
        finally:
            with suppress(ProcessLookupError):
                if clean_up:
                    os.killpg(self.pid, signal.SIGKILL)
        return self


def python_without(folder, absent):
    """An interpreter whose environment has links to all that is installed here, but for some frameworks."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(tuple(absent.split())):
            (packages / path.name).symlink_to(path)
    assert subprocess.run([folder / "bin/python", "-c", f"import {absent.split()[0]}"], capture_output=True).returncode
    return folder / "bin/python"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(size, argv, cwd, env=None, imports="ranks", **options):
    """The ranks of a job."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)} | dict(env or {})
    return [Child(argv, cwd, imports, world | {"RANK": str(rank)}, **options) for rank in range(size)]


def finish(ranks):
    codes = [rank.wait().code for rank in ranks]
    return codes, "".join(rank.output for rank in ranks)


def on_small_disk(size, *arguments):
    """All that `small_disk.py` prints, and the manifests that it has left."""
    Path("disk").mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size} none disk && "$@" || (cd disk/run && echo left: */manifest.json)'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", sys.executable]
    command += [TRAINERS / "small_disk.py", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def wait_for_job(ranks, variables):
    """Once a planned kill has hit one rank, end the others as a launcher would: they may hang in a collective."""
    if "save_at" in variables.get("RESUMABLE_DRILL", ""):
        wait_until(lambda: any(rank.has_ended for rank in ranks))
        for rank in ranks:
            os.kill(rank.pid, signal.SIGKILL)
    return max([rank.wait().code for rank in ranks], key=abs), "".join(rank.output for rank in ranks)


def wait_until(condition, explain=lambda: "", seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out: {explain()}"
        time.sleep(0.005)


def wait_for_save(run, step, patience=1.0):
    """Wait until a paused trainer has committed a checkpoint whose innermost loop has done `step` items in all.

    Its loop may have had no save point there. So also stop once no save has been in flight for `patience` seconds.
    """
    last_busy = time.monotonic()

    def is_settled():
        nonlocal last_busy
        for folder in run.glob("ckpt-*"):
            try:
                innermost = json.loads((folder / "manifest.json").read_text())["progress"][-1]
            except FileNotFoundError:
                last_busy = time.monotonic()
                continue
            if innermost["step"] >= step:
                return True
        return step == 0 or time.monotonic() > last_busy + patience

    wait_until(is_settled, lambda: f"a save to {run} never ended")


def orphans(run):
    """The files in a run's checkpoint folders that no checkpoint needs."""
    needed = set()
    for path in run.rglob("manifest.json"):
        manifest = json.loads(path.read_text())
        away = [run / it for it in manifest["elsewhere"].values()]
        markers = (it.with_name("resumable-incomplete") for it in away if not it.with_name("manifest.json").exists())
        needed |= {path, *map(path.with_name, manifest["files"]), *away, *markers}
    return sorted(set(run.rglob("ckpt-*/*")) - needed)


def results(output):
    return sorted(line[line.index("result:") :] for line in output.splitlines() if "result:" in line)


def scalars(folder):
    """What TensorBoard's own reader finds, with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    found = []
    for path in sorted(folder.rglob("*tfevents*")):
        for event in EventFileLoader(str(path)).Load():
            place = str(path.parent.relative_to(folder))
            found += [(place, value.tag, event.step, value.tensor.SerializeToString()) for value in event.summary.value]
    return sorted(found)


def outcome(output, folder):
    logs = {path.name: path.read_text() for pattern in ("*.log", "*.csv") for path in folder.glob(pattern)}
    assert results(output), output
    return results(output), logs, scalars(folder) if any(folder.rglob("*tfevents*")) else None


def launcher(argv, cwd, imports="python", **options):
    def launch(variables):
        child = Child(argv, cwd, imports, variables, **options).wait()
        return child.code, child.output

    return launch


_one_process = launcher  # `assert_exact` has an argument of that name


def watched(launch, log, **plan):
    """`launch`, with its items listed in `log`."""
    return lambda variables: launch({**variables, item_watcher.VARIABLE: json.dumps({"log": str(log)} | plan)})


def items_in(log):
    return [tuple(json.loads(line)) for line in log.read_text().splitlines()]


def assert_skipped(rerun, items, place):
    """No item before `items[place]` came again, but for the iterations that were still open."""
    run, top_level = items[place][0], items[place][1].rpartition(" ")[0]
    still_open = {item[:depth] for item in items[place - 1 : place + 1] for depth in range(len(item))}
    finished = {item for item in items[:place] if item[0] == run and item[1].rpartition(" ")[0] == top_level}
    finished -= still_open | set(items[place:])  # loops of one name have items of one name
    assert finished, "there was nothing to skip"
    assert rerun and not finished & set(rerun), f"finished steps ran again after the save before {items[place]}"


def _is_later_save_point(item, points):
    """Not the first item of a run, where there is nothing to skip."""
    run, *loops = item
    return (run, ", ".join(loops)) in points and any(not loop.endswith(" 0") for loop in loops)


def assert_exact_without_the_probe(launch, cwd, items, points, expected):
    """As a user's job goes: a save beside training and a SIGKILL, a rerun and a SIGTERM, then a rerun to the end."""
    unique = [place for place, item in enumerate(items) if items.count(item) == 1]
    places = [place for place in unique if place - 1 in unique and _is_later_save_point(items[place], points)]
    assert len(places) > 1, "the trainer has too few save points"
    # Late, so that a first launch saves what the loops have had time to change.
    late = min(len(places) * 3 // 5, len(places) - 2)
    saved, stopped = places[late], places[max(late + 1, len(places) * 4 // 5)]
    # Up to two steps later, so that training goes on beside the save and there is work to lose.
    killed = [items[place] for place in unique if place <= saved + 2 and items[place][0] == items[saved][0]][-1]
    logs = [cwd / f"items-{number}.jsonl" for number in range(3)]

    code, output = watched(launch, logs[0], save_after=items[saved - 1], kill_at=killed)({})
    assert code == -signal.SIGKILL, output
    code, output = watched(launch, logs[1], terminate_at=items[stopped - 1])({})
    assert code == 128 + signal.SIGTERM, output
    assert_skipped(items_in(logs[1]), items, saved)
    code, output = watched(launch, logs[2])({})
    assert code == 0, output
    assert_skipped(items_in(logs[2]), items, stopped)
    assert outcome(output, cwd) == expected, f"killed at {killed}, then stopped before {items[stopped]}"


def is_thorough():
    return "EVERY_KILL_POINT" in os.environ


def kill_stride(stride):
    """Where a launch is costly, a test kills at every so many save points. `make thorough` kills at all."""
    return 1 if is_thorough() else stride


def _without_the_command(argv):
    """What follows `resumable run` and its flags, if it has that."""
    if tuple(argv[:3]) != ("-m", "resumable", "run"):
        return argv
    return list(itertools.dropwhile(lambda word: not str(word).endswith(".py"), argv))


def assert_exact(folder, *argv, imports="python", stride=1, launcher=launcher, **options):
    """Kill the trainer at every save point, resume it in a new process, and compare with the unwrapped one.

    `run_killed` also proves that the rerun skipped the finished steps. Returns the save points.
    A trainer of one process is then stopped twice more, on the path that it takes outside a drill.
    """
    code, output = launcher(_without_the_command(argv), folder / "plain", imports, unwrapped=True)({})
    assert code == 0, output
    expected = outcome(output, folder / "plain")
    launch, log = launcher(argv, folder / "straight", imports, **options), folder / "items.jsonl"
    # Ranks save at a place that they agree on some time later, so no item can be chosen for them.
    is_one_process = launcher is _one_process
    straight = run_once(watched(launch, log) if is_one_process else launch, folder / "straight")
    assert straight.code == 0, straight.output
    assert outcome(straight.output, folder / "straight") == expected, "wrapping alone changed the result"
    assert len(straight.points) > 2
    # All in a row, which takes one launch for each. A first launch must make a late save too: below, or here for ranks.
    stride = kill_stride(stride)
    points = straight.points[stride // 2 :: stride]
    trials = [points] if is_one_process or len(points) == 1 else [points, [points[len(points) * 2 // 3]]]
    for number, kills in enumerate(trials):
        cwd = folder / f"kill-{number}"
        ended = run_killed(launcher(argv, cwd, imports, **options), cwd, kills, straight.points)
        assert outcome(ended.output, cwd) == expected, f"killed at {kills}"
    if is_one_process:
        launch = launcher(argv, folder / "no-probe", imports, **options)
        assert_exact_without_the_probe(launch, folder / "no-probe", items_in(log), straight.points, expected)
    return [label for _, label in straight.points]


class Crash(Exception):
    """For tests within one process: an exception never saves, so it leaves what a kill would."""
