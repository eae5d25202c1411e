"""The history of what a run has shown, and `resumable plot`."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import resumable
from harness import Crash
from resumable._engine.shared import chronicle
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._protocols import Adapter
from resumable._storage.directory.history import read_history
from resumable._tools.cli import main


def train(directory="run", steps=10, rate=1.0, crash_at=None):
    forget_earlier_runs()
    with suppress(Crash), resumable.Run(directory, bar="none", background=False, ignore="crash_at") as run:
        for epoch in resumable.loop(range(3), "epoch"):
            resumable.show(epoch=epoch)
            bar = resumable.tqdm(range(steps), save_every=steps // 3)
            for step in bar:
                if (epoch, step) == crash_at:
                    raise Crash
                bar.set_postfix(loss=f"{rate / (epoch * steps + step + 1):.4f}", note="fine")
            resumable.show(score=np.float32(epoch / 4))
            if epoch == 1:
                run.snapshot("best")


def series(directory="run"):
    return {it.name: (it.steps, it.values) for it in read_history(resumable.Store(directory)).series}


@pytest.mark.parametrize("steps", [10, 400])
def test_each_step_is_there_once_as_in_the_unbroken_run(steps):
    train("straight", steps)
    for crash_at in ((0, 8), (1, 5), (2, 1), None):
        train(steps=steps, crash_at=crash_at)
    assert series() == series("straight")
    kept, values = series()["loss"]
    assert min(3 * steps, chronicle.MOST_POINTS // 2) <= len(kept) <= chronicle.MOST_POINTS
    assert kept[0] == 1 and kept[-1] > 2.9 * steps and values == [round(1 / step, 4) for step in kept]
    assert series()["score"] == ([1, 2, 3], [0, 0.25, 0.5])


def test_status_keeps_the_changes_and_the_last_metrics_of_the_run_and_of_a_snapshot(capsys):
    train(crash_at=(1, 5)), train(rate=2.0, crash_at=(2, 5)), train(rate=2.0)
    capsys.readouterr()
    assert main(["status", "run"]) == 0
    said = capsys.readouterr().out
    assert "last shown: epoch=2, loss=0.0667, note=fine, score=0.5" in said
    assert "changed at epoch 1/3, loop 5/10: rate was 1.0 and is 2.0" in said
    assert "loss=0.1000, note=fine, score=0.25" in said.partition("snapshots/best")[2]


def test_a_rollback_takes_the_history_back_and_a_fresh_start_drops_it():
    train()
    assert main(["rollback", "run"]) == main(["rollback", "run"]) == 0
    assert series()["loss"][0][-1] == resumable.load("run").progress[-1].step < 30
    with resumable.Run("run", resume=False):
        for _ in resumable.loop(range(2)):
            pass
    assert series() == {}


class Busy:
    """A tensor whose device is still at work."""

    shape, is_done, reads = (), False, 0

    def item(self):
        Busy.reads += 1
        return 0.5


def test_no_device_is_waited_for_but_by_a_save(monkeypatch):
    stock = chronicle.ask
    monkeypatch.setattr(chronicle, "ask", lambda it, value: it is Adapter.is_pending or stock(it, value))
    history = chronicle.Chronicle(None)
    history.on_start([], 0)
    for index in range(600):
        history.note(type("Pass", (), {"key": "train", "step": index}), {"loss": Busy()})
        history.text(may_wait=False)
    assert Busy.reads == 0
    (kept,) = json.loads(history.text(may_wait=True))["series"]
    assert kept["values"] == [0.5] * len(kept["steps"]) and Busy.reads <= chronicle.MOST_POINTS + 1


def test_plots_mark_kills_and_changes(capsys):
    pytest.importorskip("plotext")
    train("runs/a $x$", crash_at=(0, 8)), train("runs/a $x$", crash_at=(1, 5)), train("runs/a $x$", rate=2.0)
    train("runs/b")
    capsys.readouterr()
    assert main(["plot", "runs", "--metric", "loss"]) == 0
    drawn = capsys.readouterr().out
    assert "loss, by step of epoch/loop" in drawn and "score" not in drawn and "\x1b" not in drawn
    assert "a $x$ resumed at 6" in drawn and "a $x$, step 15: rate was 1.0 and is 2.0" in drawn
    assert main(["plot", "runs/a $x$", "runs/b", "-o", "plot.svg"]) == 0
    assert "a $x$, change 1: rate was 1.0 and is 2.0" in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "--metric", "los"], "there are: epoch, loss, score"),
        (["run", "-o", "plot.txt"], "must end in one of"),
        (["run", "-o", "mine.png"], "pass --force"),
        (["nowhere"], "missing or empty"),
    ],
)
def test_bad_input_is_named(capsys, words, said):
    train()
    Path("mine.png").write_text("mine")
    assert main(["plot", *words]) == 2 and said in capsys.readouterr().err
    assert Path("mine.png").read_text() == "mine"
