"""MLflow with a real server on loopback, and W&B offline. A kill is of the whole process group."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drilling import forked_drill
from harness import EXAMPLES, LAUNCH, TRAINERS, Child, free_port, results, wait_until
from resumable._tools.cli import main

pytestmark = pytest.mark.slow

TRACKED = TRAINERS / "tracked.py"
#: Before the first checkpoint; after one; while a row is open; and once more before the next checkpoint.
STOPS = ["SIGKILL train 2", "SIGKILL train 5", "SIGTERM validate 3", "SIGKILL train 11", "SIGKILL train 10", ""]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("mlflow"), f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True)

    def is_up():
        with suppress(OSError), urllib.request.urlopen(f"{address}/health"):
            return True
        assert process.poll() is None

    try:
        wait_until(is_up, seconds=200)
        yield address
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Mlflow:
    def __init__(self, address):
        self.env = {"MLFLOW_TRACKING_URI": address, "EXPERIMENT": uuid.uuid4().hex}

    def ask(self, path, **body):
        """Through the REST API, so that nothing of the client stands between the test and the server."""
        url = f"{self.env['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/{path}"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None)
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request) as answer:
            return json.load(answer)

    def experiments(self):
        found = self.ask("experiments/search", max_results=1000)["experiments"]
        return [it["experiment_id"] for it in found if it["name"] == self.env["EXPERIMENT"]]

    def runs(self):
        return self.ask("runs/search", experiment_ids=self.experiments(), order_by=["start_time"]).get("runs", [])

    def logged(self):
        """For each run and key: the steps and the values."""
        return [
            {it["key"]: self._history(run["info"]["run_id"], it["key"]) for it in run["data"].get("metrics", ())}
            for run in self.runs()
        ]

    def _history(self, run, key):
        found = self.ask(f"metrics/get-history?run_id={run}&metric_key={key}&max_results=1000")["metrics"]
        return sorted((it["step"], it["value"]) for it in found)


def launch(folder, *argv, env=(), **options):
    return Child([TRACKED, *argv], folder, "trackers", dict(env), **options).wait()


def launch_with_stops(folder, *argv, env=(), stops=STOPS):
    for stop in stops:
        child = launch(folder, *argv, env=dict(env) | {"STOP": stop})
        assert child.code == {"SIGKILL": -9, "SIGTERM": 143, "": 0}[stop.partition(" ")[0]], child.output
    assert "train 1\n" not in child.output
    return child


@pytest.mark.parametrize("manner", ["numbered", "implicit", "in-the-background", "nested"])
def test_mlflow_goes_on_as_the_same_run_with_each_step_once(tmp_path, server, manner):
    plain, stopped = Mlflow(server), Mlflow(server)
    expected = launch(tmp_path / "plain", "mlflow", *manner.split(), env=plain.env, unwrapped=True)
    last = launch_with_stops(tmp_path, "mlflow", *manner.split(), env=stopped.env, stops=[*STOPS, ""])
    assert results(last.output) == results(expected.output)
    assert stopped.logged() == plain.logged() and len(plain.logged()) == (4 if manner == "nested" else 1)
    assert {it["info"]["status"] for it in stopped.runs()} == {it["info"]["status"] for it in plain.runs()}


def test_mlflow_takes_a_longer_run_and_begins_anew_after_a_rollback(tmp_path, server):
    tracker = Mlflow(server)
    launch(tmp_path, "mlflow", env=tracker.env)
    longer = launch(tmp_path, "mlflow", env=tracker.env | {"EPOCHS": "4"})
    assert longer.code == 0 and "'epochs' keeps the value" in longer.output, longer.output
    (logged,) = tracker.logged()
    assert (len(logged["loss"]), len(logged["final"]), len(logged["size"])) == (16, 2, 1)
    assert main(["rollback", "run"]) == 0
    assert launch(tmp_path, "mlflow", env=tracker.env | {"EPOCHS": "5"}).code == 0
    assert tracker.logged()[0] == logged and len(tracker.logged()[1]["loss"]) == 5


def test_an_mlflow_id_that_the_user_gave_wins_also_before_the_run(tmp_path, server):
    tracker = Mlflow(server)
    launch(tmp_path / "earlier", "mlflow", "implicit", "numbered", env=tracker.env, unwrapped=True)
    (earlier,), env = tracker.logged(), tracker.env | {"MLFLOW_RUN_ID": tracker.runs()[0]["info"]["run_id"]}
    launch_with_stops(tmp_path, "mlflow", "implicit", "numbered", env=env)
    assert tracker.logged() == [{key: sorted(values * 2) for key, values in earlier.items()}]


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_drill_leaves_nothing_in_a_tracker(tmp_path, server, name):
    tracker = Mlflow(server)
    env = tracker.env | {"GIVEN_ID": "0123456789abcdef" * 2}
    report = forked_drill(tmp_path, TRACKED, name, "before", imports="trackers", env=env, steps=6)
    assert report.verdict == "exact", str(report)
    assert tracker.experiments() == [] and not list(tmp_path.rglob("*.wandb"))


def test_a_tracker_that_was_opened_before_the_run_is_warned_of(tmp_path, server):
    for name, call in ("mlflow", "mlflow.start_run()"), ("wandb", "wandb.init()"):
        child = launch(tmp_path / name, name, "before", env=Mlflow(server).env, strict=False)
        assert child.code == 0 and child.output.count(f"Move {call}") == 1, child.output


def test_the_hydra_sweep_goes_on_where_it_was_killed(tmp_path, server):
    def sweep(folder, tracker, **options):
        argv = [
            EXAMPLES / "hydra_sweep.py",
            "--multirun",
            "rate=0.1,0.3,1.0",
            f"experiment={tracker.env['EXPERIMENT']}",
        ]
        return Child([*argv, "epochs=3", "every=0.01"], folder, "trackers", tracker.env, **options)

    plain, killed = Mlflow(server), Mlflow(server)
    expected, first = sweep(tmp_path / "plain", plain, unwrapped=True).wait(), sweep(tmp_path, killed)
    wait_until(lambda: any(tmp_path.glob("sweeps/*rate=0.3*/run/ckpt-*2/manifest.json")), lambda: first.output)
    first.kill()
    second = sweep(tmp_path, killed).wait()
    assert second.output.count("the run is finished") == 1 and second.output.count("resuming at") == 1, second.output
    assert results(second.output) == results(expected.output) != []
    assert killed.logged() == plain.logged() and len(plain.logged()) == 3


def offline_rows(folder):
    """By run, in the order of their first launches: the rows of all their files, without the timings."""
    from wandb.proto.wandb_internal_pb2 import Record

    from resumable_adapters.wandb.offline import records_in

    runs = {}
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        for row in (it.history for it in map(Record.FromString, records_in(path)) if it.HasField("history")):
            values = {it.key or it.nested_key[0]: it.value_json for it in row.item}
            runs.setdefault(path.stem, []).append((row.step.num, {k: v for k, v in values.items() if k[0] != "_"}))
    return runs


@pytest.mark.parametrize(
    ("manner", "env"),
    [
        ("numbered", {}),
        ("", {"GIVEN_ID": "mine", "PAUSE": "0.3", "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "0.05"}),
        ("nested numbered", {}),
    ],
    ids=["numbered", "flushed in time, with the user's id", "one for each epoch"],
)
def test_wandb_goes_on_as_the_same_run_with_each_row_once(tmp_path, manner, env):
    launch(tmp_path / "plain", "wandb", *manner.split(), env=env, unwrapped=True)
    launch_with_stops(tmp_path, "wandb", *manner.split(), env=env, stops=[*STOPS[:4], "", ""])
    plain, stopped = offline_rows(tmp_path / "plain"), offline_rows(tmp_path)
    assert list(stopped.values()) == list(plain.values()) and sum(map(len, plain.values())) >= 12
    assert ("run-mine" in stopped) == ("GIVEN_ID" in env)


def test_wandb_that_reads_tensorboard_is_warned_of_and_reads_each_event_once(tmp_path):
    for stop in ("SIGTERM train 5", ""):
        child = launch(tmp_path, "wandb", "synced", "numbered", env={"STOP": stop}, strict=False)
        assert child.output.count("InexactWarning: W&B numbers the rows itself") == 1, child.output
    (rows,) = offline_rows(tmp_path).values()
    assert [int(row["global_step"]) for _, row in rows if "loss" in row] == list(range(1, 13))


UNCHANGED = """
import os, signal, sys, wandb
signal.signal(signal.SIGTERM, lambda *arguments: print("the script's own handler"))
wandb.Settings.timespec = "20240101_" + os.environ["SECOND"]
wandb.init(mode="offline")
total = 0
for step in range(6):
    total += step
    wandb.log({"total": total})
    if step == int(os.environ["STOP"]):
        signal.raise_signal(signal.SIGTERM)
wandb.finish()
"""


@pytest.mark.parametrize("begins_at", ["120000", "120001"], ids=["in the same second", "later"])
def test_an_unchanged_script_goes_on_in_the_same_wandb_run(tmp_path, begins_at):
    """W&B names a launch's folder by the second, and takes another name only if it sees that one."""
    (script := tmp_path / "train.py").write_text(UNCHANGED)
    for stop, second, code in ("2", "120000", 143), ("9", begins_at, 0):
        child = Child(["-m", "resumable", "run", script], tmp_path, "trackers", {"STOP": stop, "SECOND": second}).wait()
        assert child.code == code, child.output
    assert len(list(tmp_path.glob("wandb/offline-run-20240101_12000*"))) == 2
    (rows,) = offline_rows(tmp_path).values()
    assert [row["total"] for _, row in rows] == ["0", "1", "3", "6", "10", "15"]


UNCHANGED_WITH_A_FILE_STORE = """
import os, mlflow
mlflow.set_tracking_uri("file:mlruns")
mlflow.set_experiment("it")
tracked, total = mlflow.start_run().info.run_id, 0
mlflow.log_text("settings", "settings.txt")
for step in range(6):
    total += step
    mlflow.log_metric("total", total, step=step)
    if step == int(os.environ["STOP"]):
        os.kill(os.getpid(), 9)
print("result:", [it.value for it in mlflow.MlflowClient().get_metric_history(tracked, "total")])
"""


def test_an_unchanged_script_finds_the_mlflow_store_that_its_first_launch_made(tmp_path):
    (script := tmp_path / "train.py").write_text(UNCHANGED_WITH_A_FILE_STORE)
    for stop, code in ("3", -9), ("9", 0):
        child = Child([*LAUNCH, script], tmp_path, "trackers", {"STOP": stop, "MLFLOW_ALLOW_FILE_STORE": "true"}).wait()
        assert child.code == code, child.output
    assert "resuming at step 3/6" in child.output
    assert results(child.output) == ["result: [0.0, 1.0, 3.0, 6.0, 10.0, 15.0]"]
    assert len(list(tmp_path.glob("mlruns/*/*/artifacts/settings.txt"))) == 1


def test_a_tracker_may_be_imported_inside_the_run(tmp_path):
    for stop in ("SIGTERM train 5", ""):
        Child([TRACKED, "wandb", "late"], tmp_path, env={"STOP": stop}).wait()
    (rows,) = offline_rows(tmp_path).values()
    assert [step for step, _ in rows] == list(range(20))


class Core:
    """What W&B's own process does with the calls that it gets."""

    def __init__(self, rows):
        self.rows, self.step, self.open = rows, rows[-1][0] + 1 if rows else 0, {}

    def log(self, data, step, commit):
        if step is not None and step < self.step:
            return
        if step is not None and step > self.step:
            self.close(step)
        self.open |= {key: it for key, it in data.items() if key != "_timestamp"}
        if step is None if commit is None else commit:
            self.close(self.step + 1)

    def close(self, following):
        self.rows += [(self.step, self.open)] if self.open else []
        self.step, self.open = following, {}


@settings(max_examples=300)
@given(st.lists(st.tuples(st.none() | st.integers(-1, 2), st.none() | st.booleans()), min_size=1), st.data())
def test_any_calls_give_the_same_rows_whatever_wandb_had_stored_at_the_kill(moves, data):
    from resumable_adapters.wandb.history import History

    calls, plain = [], Core([])
    for number, (move, commit) in enumerate(moves):
        calls.append(({f"key {number % 3}": number}, None if move is None else max(plain.step + move, 0), commit))
        plain.log(*calls[-1])
    plain.close(0)
    saved_at = data.draw(st.integers(0, len(calls)))
    killed_at, core = data.draw(st.integers(saved_at, len(calls))), Core([])
    history = History(core.log, 0, 0, 0, None)
    for call in calls[:saved_at]:
        history.log(*call)
    saved = json.loads(json.dumps(history.state()))
    for call in calls[saved_at:killed_at]:
        history.log(*call)
    core = Core(core.rows[: data.draw(st.integers(0, len(core.rows)))])
    history = History(core.log, 0, core.step, core.step, saved)
    for call in calls[saved_at:]:
        history.log(*call)
    history.flush()
    core.close(0)
    assert core.rows == plain.rows
