"""A job that comes to a finished directory with other settings. No rule may go by a name."""

import argparse
import dataclasses
import time
from types import SimpleNamespace

import pytest

import resumable
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs


@dataclasses.dataclass
class Fields:
    zork: float


class Plain:
    def __init__(self, zork):
        self.zork = zork


class Proxy:
    def __init__(self, zork):
        self._values = {"zork": zork}

    def __getitem__(self, name):
        return self._values[name]

    __getattr__ = __getitem__

    def keys(self):
        return self._values.keys()


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Trainer:
    def __init__(self, zork, unread="a"):
        self.zork, self.started, self.began = zork, time.time(), time.perf_counter()
        self.name, self.folder = f"run-{time.time_ns()}", time.strftime("logs/%Y-%m-%d/") + str(self.began)
        vars(self)["never_" + "read"] = unread

    def rate(self):
        return self.zork + 0 * (self.started + self.began + len(self.name + self.folder))

    def train(self):
        forget_earlier_runs()
        total = 0
        with Run("run"):
            for _ in loop(range(2)):
                total += self.rate()
        return total


@pytest.mark.parametrize("kind", [argparse.Namespace, SimpleNamespace, Fields, Plain, Proxy, Attributes])
def test_another_config_is_refused_whatever_it_is_called(kind):
    class Owner(Trainer):
        def rate(self):
            return self.blip.zork

    def job(zork):
        owner = Owner(0)
        owner.blip = kind(zork=zork)
        return owner.train()

    assert job(0.5) == job(0.5) == 1
    with pytest.raises(ResumeError, match=r"finished run with other settings \(self.blip.*zork.* was 0.5 and is 0.25"):
        job(0.25)


def test_any_other_value_that_the_loops_read_needs_consent(monkeypatch):
    assert Trainer(0.5).train() == 1
    message = "finished run, whose result this job would get, but self.zork was 0.5 and is 2"
    with pytest.raises(ResumeError, match=message):
        Trainer(2).train()
    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", "1")
    with pytest.warns(InexactWarning, match=message):
        assert Trainer(2).train() == 1


def test_clock_readings_and_values_that_nothing_reads_are_no_alarm():
    assert Trainer(0.5).train() == Trainer(0.5, "b").train() == 1


def stop_early(max_lr, zork, save_every=2):
    forget_earlier_runs()
    total = 0
    with Run("run"):
        for epoch in loop(range(9), "epoch"):
            for step in loop(range(4), "train", save_every=save_every):
                total += max_lr
                if 4 * epoch + step >= zork:
                    return total


@pytest.mark.parametrize("save_every", [2, 99], ids=["from a checkpoint", "with none"])
def test_after_a_break_other_settings_are_refused_unless_the_run_goes_past_its_end(tmp_path, save_every):
    assert stop_early(1, 5, save_every) == 6
    files = {path: path.read_bytes() for path in tmp_path.rglob("ckpt-*/*")}
    with pytest.raises(ResumeError, match="max_lr was 1 and is 2"):
        stop_early(2, 5, save_every)
    with pytest.raises(ResumeError, match="zork was 5 and is 4"):
        stop_early(1, 4, save_every)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("ckpt-*/*")}
    assert stop_early(1, 6, save_every) == 7
    assert resumable.load("run/snapshots/final").progress[0].index == 1
    assert stop_early(1, 6, save_every) == 7
