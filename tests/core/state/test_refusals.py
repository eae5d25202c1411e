"""Exact, coarser, or refused: a resume never goes on to another result unless the user consents."""

import hashlib
import logging
import random
import re
import shlex
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import resumable
import resumable.adapter
from harness import Crash
from replaying import Steps, assert_exact_at_every_step, attempt, printed_ignore, tick
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._engine.saving import waiting
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._state.base import in_flight, slots
from resumable._state.builtin import standard
from resumable._state.snapshot import restore
from resumable._tools.cli import main


def all_files():
    """The lock's note names the process that last held it."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.stem != "writer"}


@contextmanager
def refused(message):
    forget_earlier_runs()
    before = all_files()
    with pytest.raises(ResumeError, match=message) as refusal:
        yield refusal
    assert all_files() == before, "a refusal must change nothing"


def hashing(crash=None, directory="run", **options):
    """From step 3 on, it holds a hasher. Returns a total that does not depend on that."""
    hasher, total, done = None, 0, []
    ignore = ["crash", "done", *options.pop("ignore", ())]
    with Run(directory, {"log": resumable.LogFile("log.csv")}, background=False, ignore=ignore, **options):
        for step in loop(range(8), save_every=2):
            with open("log.csv", "a") as file:
                print(step, file=file)
            if step == crash:
                raise Crash
            if step == 3:
                hasher = hashlib.md5(b"x")
            total += step
            done.append(step)
    return total, done, hasher and hasher.hexdigest()


def kill_while_lossy(directory="run"):
    with pytest.warns(InexactWarning, match="hasher.*a resume will be refused unless") as said, pytest.raises(Crash):
        hashing(7, directory)
    forget_earlier_runs()
    return said[0].message


def test_the_printed_rollback_leads_to_the_exact_result():
    directory = "my runs/é"
    kill_while_lossy(directory)
    with refused("ckpt-00000003 lacks something.*hasher") as refusal:
        hashing(directory=directory)
    assert main(shlex.split(re.search("`resumable (.*?)`", str(refusal.value))[1])) == 0
    with pytest.warns(InexactWarning, match="hasher"):
        assert hashing(directory=directory) == (28, [2, 3, 4, 5, 6, 7], hashlib.md5(b"x").hexdigest())
    assert Path("log.csv").read_text().split() == list("01234567")


@pytest.mark.parametrize("how", ["option", "variable"])
def test_the_printed_consent_goes_on(how, monkeypatch):
    kill_while_lossy()
    with refused("lacks something") as refusal:
        hashing()
    option, variable, value = re.search(r"pass (\w+)=True or set (\w+)=(\w+)\.", str(refusal.value)).groups()
    if how == "variable":
        monkeypatch.setenv(variable, value)
    with pytest.warns(InexactWarning, match="hasher"):
        assert hashing(**{option: how == "option"})[:2] == (28, [6, 7])


def test_the_printed_ignore_waives_the_loss_also_after_the_kill():
    ignore = printed_ignore(kill_while_lossy())
    assert hashing(ignore=ignore)[:2] == (28, [6, 7])


@pytest.mark.parametrize(
    ("text", "is_yes"), [("True", True), (" yes ", True), ("0", False), ("off", False), ("", False)]
)
def test_consent_is_read_as_people_type_it(text, is_yes, monkeypatch):
    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", text)
    with Run("run"):
        assert resumable.adapter.allows_inexact() == is_yes


def test_a_consent_that_is_neither_yes_nor_no_is_an_error(monkeypatch):
    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", "perhaps")
    with pytest.raises(ValueError, match="set it to 1 or 0"), Run("run"):
        pass


def test_status_says_that_a_resume_will_be_refused(capsys):
    kill_while_lossy()
    assert main(["status", "run"]) == 0
    said = capsys.readouterr().out
    assert re.search(r"ckpt-00000003 will be refused.*\n  hasher is .*\n.*`resumable rollback \S+ ckpt-00000001`", said)


def test_what_an_adapter_says_is_lost_for_good_is_recorded():
    def train(crash):
        with Run("run", background=False, ignore="crash"):
            for step in loop(range(4), save_every=1):
                if step == 1:
                    resumable.adapter.warn_of_loss("a counter is hidden.", page="will-differ")
                if step == crash:
                    raise Crash

    with pytest.warns(InexactWarning, match="hidden. As it is, a resume will be refused"), pytest.raises(Crash):
        train(3)
    with refused(r"a counter is hidden.*rollback \S+ ckpt-00000001"):
        train(None)


def test_a_warning_that_touches_no_result_needs_no_consent():
    def train(crash):
        total = 0
        with Run("run", background=False, ignore="crash"):
            for step in loop(range(4), save_every=1):
                resumable.adapter.warn("an image is lost", page="trackers")
                if step == crash:
                    raise Crash
                total += step
        return total

    with pytest.warns(InexactWarning, match="an image"):
        with pytest.raises(Crash):
            train(3)
        assert train(None) == 6


@pytest.mark.parametrize("where", ["in an array", "in the next item"])
def test_other_data_is_refused_with_the_logs_as_they_were_and_seeding_mends_it(where):
    def train(seed, crash=None):
        rng = np.random.default_rng(seed)
        offsets = rng.random(3) if where == "in an array" else np.zeros(3)
        items, total = rng.random(6).tolist() if where == "in the next item" else [1.0] * 6, 0.0
        with Run("run", {"log": resumable.LogFile("log.csv")}, background=False, ignore=["seed", "crash"]):
            for step, item in enumerate(loop(items, save_every=2)):
                with open("log.csv", "a") as file:
                    print(step, file=file)
                if step == crash:
                    raise Crash
                total += item + offsets.sum()
        return total, sum(item + offsets.sum() for item in items)

    with pytest.raises(Crash):
        train(0, crash=3)
    with refused("data.* differs.*Seed whatever"):
        train(1)
    total, expected = train(0)
    assert total == expected and Path("log.csv").read_text().split() == list("012345")


# The check after a restore. Each fault is put into the restore on purpose.


def holding_much(crash=None):
    held = SimpleNamespace(count=0, array=np.zeros(3), rows=[], alias=None, rng=random.Random(0), items=iter([1] * 9))
    table = [{"seen": np.zeros(2)} for _ in range(1100)]
    with Run("run", background=False, ignore="crash"):
        for step in loop(range(4), save_every=1):
            if step == crash:
                raise Crash
            held.count += next(held.items)
            held.array += held.rng.random()
            held.rows = [*held.rows, [step]]
            held.alias = held.rows[0]
            table[step]["seen"] += 1


def unless_named(name, instead):
    stock = restore.write_place
    return lambda holder, handler, key, item: stock(holder, handler, key, instead(item) if key[1] == name else item)


@pytest.mark.parametrize(
    ("path", "owner", "name", "fault"),
    [
        ("held.count", restore, "write_place", unless_named("count", lambda item: item + 1)),
        ("held.count", restore, "write_place", unless_named("count", float)),
        ("held.rows", restore, "write_place", unless_named("alias", list)),
        ("held.rng", restore, "load_object", lambda *_: None),
        ("held.items", standard.StandardAdapter, "refill", lambda *_: True),
        ("table", slots, "replace_pairs", lambda mapping, _: mapping.update(seen=np.zeros(2))),
        ("held.array", resumable._state.builtin.ndarrays.NumpyArray, "fill", lambda *_: True),
    ],
)
def test_a_restore_that_goes_wrong_is_refused(monkeypatch, path, owner, name, fault):
    with pytest.raises(Crash):
        holding_much(crash=2)
    with monkeypatch.context() as patch, refused(rf"after the restore, .*{path}\b.* is not as ckpt-00000002 has it"):
        patch.setattr(owner, name, fault)
        holding_much()
    holding_much()


class Row:
    def __init__(self, step):
        self.step = step


def test_the_first_rehearsal_finds_a_value_that_a_resume_could_not_make(monkeypatch):
    def keeping(make):
        def trainer(run, loop):
            rows = []
            with run:
                for step in loop(range(4)):
                    tick()
                    rows.append(make(step=step))
            return rows

        return trainer

    monkeypatch.setattr(slots, "bare_instance", lambda cls: cls.no_such_maker)
    rows = []
    message = r"rows\[0\] is a Row, and making it again fails.*such as a dictionary"
    with pytest.warns(InexactWarning, match=message), pytest.raises(Crash), Run("never saved"):
        for step in loop(range(4)):
            if rows:
                raise Crash
            rows.append(Row(step))
    assert_exact_at_every_step(keeping(dict))


# Waiting for a save point at which nothing is lost


@pytest.mark.usefixtures("without_sources")
def test_what_an_epoch_makes_and_drops_leads_to_saves_between_epochs(caplog):
    def trainer(run, loop):
        seen = []
        with run:
            for epoch in loop(range(3), "epoch"):
                noise = (random.random() + epoch for _ in range(9))
                for _ in loop(range(3), "train"):
                    tick()
                    seen.append(next(noise))
        return seen

    with caplog.at_level(logging.INFO):
        assert_exact_at_every_step(trainer, is_coarse=True)
    assert re.search("no save points in train .*allow_inexact=True saves there.*noise is a live iterator", caplog.text)


def test_what_the_top_of_each_epoch_makes_leads_to_saves_inside_epochs():
    def trainer(run, loop):
        held, seen = SimpleNamespace(laps=None), []
        with run:
            for epoch in loop(range(3), "epoch"):
                held.laps = resumable.cycle([epoch, 7])
                for _ in loop(range(3), "train"):
                    tick()
                    seen.append(next(held.laps))
                held.laps = None if epoch == 2 else held.laps  # the run's last save cannot wait
        return seen

    assert_exact_at_every_step(trainer)


@pytest.mark.usefixtures("without_sources")
def test_consent_saves_there_all_the_same():
    with (
        pytest.warns(InexactWarning, match="noise"),
        pytest.raises(Crash),
        Run("run", allow_inexact=True, background=False),
    ):
        for _ in loop(range(2), "epoch"):
            noise = (step for step in range(9))
            for step in loop(range(3), "train", save_every=2):
                if next(noise) == 2:
                    raise Crash
    assert [it.index for it in resumable.load("run").progress] == [0, 2]


@pytest.mark.usefixtures("without_sources")
def test_if_the_end_of_the_epoch_loses_it_too_that_is_a_warning_and_saves_go_on():
    held = SimpleNamespace(noise=None)
    with pytest.warns(InexactWarning, match="held.noise"), pytest.raises(Crash), Run("run", background=False):
        for epoch in loop(range(3), "epoch"):
            held.noise = (step for step in range(9))
            for _ in loop(range(3), "train", save_every=1):
                if (epoch, next(held.noise)) == (1, 2):
                    raise Crash
    assert [it.index for it in resumable.load("run").progress] == [1, 2]


def test_a_running_future_is_waited_for():
    def trainer(run, loop):
        def work(number):
            threading.Event().wait(0.03)
            return number * number

        total = 0
        with ThreadPoolExecutor(1) as pool, run:
            future = pool.submit(work, 0)
            for epoch in loop(range(2), "epoch"):
                total += future.result(timeout=5)
                for number in loop(range(3), "train"):
                    tick()
                    total += future.result(timeout=5)
                    future = pool.submit(work, number + epoch)
        return total

    assert_exact_at_every_step(trainer)


def test_a_thread_that_the_loops_have_started_is_waited_for():
    def trainer(run, loop):
        uploads, done = [], []
        with run:
            for step in loop(range(3)):
                tick()
                uploads.append(threading.Thread(target=lambda it: (time.sleep(0.02), done.append(it)), args=[step]))
                uploads[-1].start()
                for upload in uploads[:-1]:
                    upload.join()
            uploads[-1].join()
        return sorted(done)

    assert_exact_at_every_step(trainer)


@pytest.mark.parametrize("make", [threading.Lock, threading.BoundedSemaphore, lambda: threading.Semaphore(2)])
def test_a_save_waits_until_a_lock_is_released(make, caplog):
    def trainer(run, loop):
        lock, taken = make(), []
        with run:
            for step in loop(range(7)):
                tick()
                taken.append(lock.release() if step % 2 else lock.acquire(blocking=False))
        return taken, lock.acquire(blocking=False), lock.acquire(blocking=False)

    with caplog.at_level(logging.INFO), pytest.warns(InexactWarning, match="lock is a .* that is"):
        assert_exact_at_every_step(trainer, is_coarse=True)  # only its very end has the lock held
    assert "a save waits for a later save point: lock is" in caplog.text


def test_work_that_never_ends_is_given_up_on_and_the_remedies_work(monkeypatch):
    monkeypatch.setattr(in_flight, "PATIENCE", 0.01)
    monkeypatch.setattr(waiting, "MOST_TRIES", 2)

    def trainer(finishes):
        def train(run, loop):
            upload, total = None, 0
            with run:
                for step in loop(range(6)):
                    tick()
                    upload, total = upload or Future(), total + step
                    if finishes and not upload.done():
                        upload.set_result(1)
            return total

        return train

    with pytest.warns(InexactWarning, match="still running.*Let it finish") as said, pytest.raises(Crash):
        attempt(trainer(False), "run", crash_at=5)
    with refused("lacks something.*upload"):
        attempt(trainer(False), "run")
    assert attempt(trainer(False), "run", ignore=printed_ignore(said[0].message)) == (15, {})
    assert Steps.ticks == 1
    assert_exact_at_every_step(trainer(True))
