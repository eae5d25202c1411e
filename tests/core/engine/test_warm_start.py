"""`start_from` with `only`."""

import re
import shutil

import numpy as np
import pytest

import resumable
from harness import Crash
from resumable import Run, loop
from resumable._program.earlier_runs import forget_earlier_runs


class Part:
    def __init__(self):
        self.values = np.zeros(2)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values[...] = state["values"]


def train(directory, crash_at=None, trains_the_body=False, **options):
    """The end, and the steps that this call did."""
    forget_earlier_runs()
    model, optimizer, tree, done = Part(), Part(), {"body": np.zeros(20_000), "head": np.zeros(1)}, []
    with Run(directory, bar=False, background=False, ignore=["done", "crash_at"], **options) as run:
        for epoch in loop(range(2), "epoch"):
            for step in loop(range(int(tree["body"][0] > 0) + 2), "train", save_every=1):
                if (epoch, step) == crash_at:
                    raise Crash
                done.append((epoch, step))
                model.values += 1
                optimizer.values += 1
                tree["head"] += 1
                if trains_the_body and epoch and step:
                    tree["body"] += 7
        run.snapshot("last")
    return [model.values[0], optimizer.values[0], tree["body"][0], tree["head"][0]], len(done)


@pytest.fixture
def source():
    assert train("source", trains_the_body=True) == ([4, 4, 7, 4], 4)


@pytest.mark.parametrize("path", ["source", "source/snapshots/last"])
def test_only_the_named_objects_are_taken_and_the_run_starts_at_step_0(source, path):
    assert train("run", start_from=path, only="model") == ([8, 4, 0, 4], 4)


def test_a_resume_needs_neither_the_other_run_nor_the_options(source):
    with pytest.raises(Crash):
        train("run", (0, 2), start_from="source", only=["model", "tree"])
    shutil.rmtree("source")
    assert train("fork", start_from="run") == train("run") == ([10, 6, 7, 10], 4)
    shutil.move("run/resumable-start-from", "moved")
    with pytest.raises(resumable.ResumeError, match="began with model, tree") as refusal:
        train("run")
    shutil.move("moved", re.search(r"Put that folder back, as (.*)\. \(", str(refusal.value))[1])
    assert train("run") == ([10, 6, 7, 10], 0)


def test_a_snapshot_is_started_from_by_naming_what_to_take(source):
    with pytest.raises(resumable.ResumeError, match="is a snapshot") as refusal:
        train("run", start_from="source/snapshots/last")
    only = re.search(r"as in only='(\w+)'", str(refusal.value))[1]
    assert train("run", start_from="source/snapshots/last", only=only) == ([8, 4, 0, 4], 4)


def test_what_only_names_is_made_before_the_first_loop(source):
    def fine_tune(is_early):
        if is_early:
            model = Part()
        with Run("run", start_from="source", only="model"):
            for _ in loop(range(1)):
                model = model if is_early else Part()
        return model.values[0]

    with pytest.raises(resumable.ResumeError, match="Make it before that loop"):
        fine_tune(is_early=False)
    assert fine_tune(is_early=True) == 4


def test_before_the_first_checkpoint_the_options_of_the_latest_launch_count(source):
    with pytest.raises(Crash):
        train("run", (0, 0), start_from="source", only="model")
    assert train("run") == ([4, 4, 0, 4], 4)


def test_a_name_that_either_side_lacks_is_an_error(source):
    with pytest.raises(resumable.ResumeError, match="program has no such object"):
        train("run", start_from="source", only="modle")
    with pytest.raises(resumable.ResumeError, match="checkpoint has no single object"):
        train("run", start_from="source", only="trains_the_body")
    with pytest.raises(ValueError, match="start_from"):
        Run("run", only="model")
