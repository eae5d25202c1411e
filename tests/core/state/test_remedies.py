"""Each test provokes a message, does what it says, and gets what it promises. Other files do so for other messages."""

import hashlib
import importlib
import os
import random
import re
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import resumable
from replaying import (
    assert_exact_at_every_step,
    assert_exact_through_crashes,
    assert_goes_on_exactly,
    assert_warned_and_refused,
    attempt,
    crash,
    printed_ignore,
    refusal_of,
    tick,
)
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._data import tape
from resumable._state.builtin import files


def beside_a_total(make, use):
    """A trainer whose result does not depend on `held`, which `make` sets up and `use` changes at each step."""

    def trainer(run, loop):
        held, total = make(), 0.0
        with run:
            for step in loop(range(5)):
                tick()
                use(held, step)
                total += random.random()
        return total

    return trainer


def collecting(make, use):
    """A trainer whose result is what `use` returns at each step."""

    def trainer(run, loop):
        held, seen = make(), []
        with run:
            for step in loop(range(5)):
                tick()
                seen.append(use(held, step))
        return seen

    return trainer


class Counter:
    def __init__(self, width=1):
        self.counts = np.zeros(width)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts[...] = state["counts"]


# The `ignore=` in a warning of a loss


class Unreadable:
    def state_dict(self):
        raise NotImplementedError

    def load_state_dict(self, state):
        raise NotImplementedError


class Forgetful:
    def __init__(self):
        self.calls = 0
        self.load_state_dict(b"")

    def state_dict(self):
        return self.fed

    def load_state_dict(self, fed):
        self.fed, self.hasher = fed, hashlib.md5(fed)


def holding(make=lambda: None):
    return lambda: SimpleNamespace(it=make())


def making(make):
    return lambda held, step: setattr(held, "it", held.it or make())


def rows_of_one_array():
    return list(np.zeros((1100, 3)))


LOSSES = {
    "is a live iterator": (holding(lambda: (it for it in range(9))), lambda held, _: next(held.it)),
    "whose state is in C": (holding(hashlib.md5), lambda held, _: held.it.update(b"x")),
    "reading its state raised": (holding(Unreadable), lambda held, _: held.it),
    "leaves it out": (Forgetful, lambda held, step: setattr(held, "calls", step + 1)),
    "a class that was defined inside the loops": (holding(), making(lambda: type("Late", (), {})())),
    "whose code a resume cannot find": (holding(), making(lambda: eval("lambda: 0"))),
    "that was made inside the loops": (holding(), making(lambda: open("late.log", "w"))),
    "that was closed inside the loops": (holding(lambda: open("early.log", "w")), lambda held, _: held.it.close()),
    "cannot tell its position": (holding(lambda: open(__file__)), lambda held, _: next(held.it)),
    "over 63 dimensions": (holding(lambda: np.zeros((1,) * 64)), lambda held, _: np.add(held.it, 1, held.it)),
    "overlaps several": (holding(rows_of_one_array), lambda held, _: held.it.append(held.it[0].base[:2])),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("said", LOSSES)
@pytest.mark.usefixtures("without_sources")
def test_the_printed_ignore_waives_a_loss_after_the_kill_and_before_it(said):
    if "dimensions" in said and np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("NumPy 1 has at most 32 dimensions")
    trainer = beside_a_total(*LOSSES[said])
    ignore = printed_ignore(assert_warned_and_refused(trainer, said))
    assert_goes_on_exactly(trainer, "refused", 3, ignore)
    crash(trainer, "ignoring", 3, ignore)
    assert_goes_on_exactly(trainer, "ignoring", 3, ignore)


def test_the_printed_ignore_waives_a_module_that_the_loops_import(monkeypatch, tmp_path):
    (tmp_path / "late_tally.py").write_text("count = 0\ndef add():\n    global count\n    count += 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def trainer(run, loop):
        total = 0
        try:
            with run:
                for step in loop(range(5)):
                    import late_tally

                    tick()
                    late_tally.add()
                    total += step
        finally:
            sys.modules.pop("late_tally", None)
        return total

    refusal = assert_warned_and_refused(trainer, "late_tally:count changes, but late_tally was first imported inside")
    assert_goes_on_exactly(trainer, "refused", 3, printed_ignore(refusal))


def test_a_value_that_a_thread_shares_is_ignored_as_printed_or_changed_in_the_loop():
    def trainer(has_a_thread, run, loop):
        def report():
            counts["reports"] = 0
            done.wait()
            counts["reports"] += 1

        counts, done, total = {}, threading.Event(), 0
        if has_a_thread:
            threading.Thread(target=report, name="reporter").start()
        try:
            with run:
                for step in loop(range(5)):
                    tick()
                    counts["steps"] = counts.get("steps", 0) + 1
                    total += step
        finally:
            done.set()
        return total, has_a_thread or counts

    said = "counts is shared with the thread 'reporter'.*Change it in the loop instead"
    refusal = assert_warned_and_refused(partial(trainer, True), said)
    assert_goes_on_exactly(partial(trainer, True), "refused", 3, printed_ignore(refusal))
    assert_exact_through_crashes(partial(trainer, False))


def test_the_printed_ignore_accepts_a_name_with_a_time_stamp():
    def trainer(run, loop):
        folder, total = f"out-{time.time_ns()}", 0
        os.mkdir(folder)
        with run:
            for step in loop(range(5)):
                tick()
                Path(folder, str(step)).touch()
                total += step
        return total

    with pytest.warns(InexactWarning, match="a name with a time stamp") as said:
        crash(trainer, "run", 3)
    assert_goes_on_exactly(trainer, "run", 3, printed_ignore(said[0].message))


def test_the_printed_ignore_leaves_out_what_state_names_and_cannot_read():
    def train(**options):
        with Run("run", {"source": Unreadable(), "counter": Counter()}, discover=False, **options):
            for _ in loop(range(2)):
                pass

    with pytest.raises(NotImplementedError) as failure:
        train()
    train(ignore=printed_ignore(failure.value.__notes__[0]))
    assert list(resumable.load("run").state) == ["counter"]


# The other remedies for a loss


def test_a_dictionary_that_is_keyed_by_the_object_itself_is_exact():
    def count(key, held, step):
        held.counts[key(held.layer)] = held.counts.get(key(held.layer), 0) + 1
        return list(held.counts.values())

    def make():
        return SimpleNamespace(layer=Counter(), counts={})

    assert_warned_and_refused(collecting(make, partial(count, id)), "Key it by the object")
    assert_exact_through_crashes(collecting(make, partial(count, lambda layer: layer)))


def logging_in_a_folder(name_of):
    def trainer(run, loop):
        first = Path.cwd()
        os.makedirs("inner", exist_ok=True)
        try:
            with open(name_of("steps.txt"), "w") as log:
                os.chdir("inner")
                with run:
                    for step in loop(range(5)):
                        tick()
                        print(step, file=log)
        finally:
            os.chdir(first)

    return trainer


def test_a_log_that_is_opened_by_its_whole_path_is_found():
    assert_warned_and_refused(logging_in_a_folder(str), "not found under that name.*Open it by its whole path")
    assert_exact_through_crashes(logging_in_a_folder(os.path.abspath))


def test_a_log_over_the_limit_becomes_a_file_for_each_epoch(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 25)

    def write_rows(loop, log, epoch):
        for step in loop(range(2), "train"):
            tick()
            print(f"{epoch} {step} loss", file=log)

    def with_one_file(run, loop):
        with open("all.txt", "w") as log, run:
            for epoch in loop(range(3), "epoch"):
                write_rows(loop, log, epoch)

    def with_a_file_for_each_epoch(run, loop):
        with run:
            for epoch in loop(range(3), "epoch"):
                with open(f"{epoch}.txt", "w") as log:
                    write_rows(loop, log, epoch)

    assert_warned_and_refused(with_one_file, "over the limit.*Give each epoch a file of its own", 5)
    os.unlink("all.txt")
    assert_exact_at_every_step(with_a_file_for_each_epoch)


# Sources and loops


class Drawing:
    def __init__(self):
        self.left = list(range(6))

    def __iter__(self):
        while self.left:
            yield self.left.pop(random.randrange(len(self.left)))


class DrawingWithState(Drawing):
    def state_dict(self):
        return list(self.left)

    def load_state_dict(self, left):
        self.left = list(left)


def over_a_source(kind, run, loop):
    source, seen = kind(), []
    with run:
        for item in loop(source):
            tick()
            seen.append((item, random.random()))
    return seen


def fetching_in_the_body(run, loop):
    left, seen = list(range(6)), []
    with run:
        for _ in loop(range(6)):
            tick()
            seen.append((left.pop(random.randrange(len(left))), random.random()))
    return seen


@pytest.mark.parametrize("mended", [fetching_in_the_body, partial(over_a_source, DrawingWithState)])
@pytest.mark.usefixtures("without_sources")
def test_a_source_that_draws_too_much_is_fetched_in_the_body_or_gets_a_state_dict(monkeypatch, mended):
    monkeypatch.setattr(tape, "MAX_DRAWS_BYTES", 8000)
    said = "its random draws .* Loop over a range and fetch in the body, or give the source a state_dict"
    assert_warned_and_refused(partial(over_a_source, Drawing), said, 5)
    assert_exact_through_crashes(mended)


def test_zip_inside_the_loop_has_save_points(caplog):
    def trainer(is_outermost, run, loop):
        first, second, seen = range(4), "abcd", []
        with run:
            for pair in loop(zip(first, second)) if is_outermost else zip(loop(first), second):
                tick()
                seen.append(pair)
        return seen

    crash(partial(trainer, False), "run", 3)
    assert "`for a, b in resumable.loop(zip(first, second)):`" in caplog.text and not resumable.Store("run").names()
    assert_exact_at_every_step(partial(trainer, True))


def test_a_bar_that_is_updated_by_hand_goes_on_once_its_for_is_wrapped(caplog):
    def trainer(is_wrapped, run, loop):
        with run, resumable.tqdm(total=4, disable=False) as bar:
            for _ in loop(range(4)) if is_wrapped else range(4):
                tick()
                bar.update()
            return bar.n

    attempt(partial(trainer, False), "run")
    assert "wrap that `for` in resumable.loop()" in caplog.text
    caplog.clear()
    assert_exact_through_crashes(partial(trainer, True))
    assert "updated by hand" not in caplog.text


# A program that has changed since the save


def count_in(held, step):
    for part in vars(held).values():
        if isinstance(part, Counter):
            part.counts += 1
        elif isinstance(part, np.ndarray):
            part += 1
        elif isinstance(part, list):
            part.append(step)


def with_parts(**makers):
    return beside_a_total(lambda: SimpleNamespace(**{name: make() for name, make in makers.items()}), count_in)


CHANGES = {
    "a wider object": (with_parts(part=Counter), with_parts(part=lambda: Counter(2))),
    "a wider array": (with_parts(part=lambda: np.zeros(1)), with_parts(part=lambda: np.zeros(2))),
    "another type": (with_parts(part=list), with_parts(part=dict)),
    "an object less": (with_parts(part=Counter), with_parts()),
    "an object more": (with_parts(), with_parts(part=Counter)),
    "a list less": (with_parts(part=list), with_parts()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_way_on_from_a_changed_program(change):
    before, after = CHANGES[change]
    crash(before, "run", 3)
    refusal = refusal_of(after, "run", "Undo the change to the program, leave it out with .*, or use a new directory")
    shutil.copytree("run", "undone")
    assert_goes_on_exactly(before, "undone", 3)
    assert_goes_on_exactly(after, "new", 0)
    assert_goes_on_exactly(after, "run", 3, printed_ignore(refusal))


def over(items=4, inner="train"):
    def trainer(run, loop):
        seen = []
        with run:
            for _ in loop(range(2), "epoch"):
                for item in loop((it for it in range(items)), inner):
                    tick()
                    seen.append(item)
        return seen

    return trainer


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        (over(items=2), "the data ended after 2 items.*Undo the change to the data, or use a new directory"),
        (over(inner="other"), "on the way back.*undo the change, or use a new directory"),
    ],
)
@pytest.mark.usefixtures("without_sources")
def test_a_changed_loop_is_undone_or_gets_a_new_directory(changed, said):
    crash(over(), "run", 3)
    refusal_of(changed, "run", said)
    assert_goes_on_exactly(over(), "run", 3)
    assert_goes_on_exactly(changed, "new", 0)


def test_a_function_that_was_renamed_gets_its_name_back():
    def trainer(name):
        script = ModuleType("script")
        exec(f"def {name}(held, step):\n held.it = held.it or (lambda it: it + 1)\n return held.it(step)", vars(script))
        return collecting(holding(), getattr(script, name))

    crash(trainer("first"), "run", 3)
    refusal_of(trainer("second"), "run", "the program has no such function. Undo the change")
    assert_goes_on_exactly(trainer("first"), "run", 3)


def test_a_folder_that_the_loops_had_gone_into_is_put_back(tmp_path):
    def trainer(run, loop):
        seen = []
        try:
            with run:
                for step in loop(range(5)):
                    tick()
                    if step == 0:
                        os.chdir("inner")
                    seen.append(Path.cwd().name)
        finally:
            os.chdir(tmp_path)
        return seen

    os.mkdir("inner")
    crash(trainer, "run", 3)
    os.rmdir("inner")
    refusal_of(trainer, "run", "had gone into the folder inner, so put it back")
    os.mkdir("inner")
    assert_goes_on_exactly(trainer, "run", 3)


class Job:
    def __init__(self, rate):
        self.rate = rate

    def train(self, run):
        total = 0
        with run:
            for _ in loop(range(2)):
                total += self.rate
        return total


def job(rate, run):
    total = 0
    with run:
        for _ in loop(range(2)):
            total += rate
    return total


@pytest.mark.parametrize(
    ("train", "said"),
    [(job, "with other settings"), (lambda rate, run: Job(rate).train(run), "whose result this job would get")],
)
def test_a_job_of_a_sweep_gets_its_own_directory_or_ignores_the_setting(train, said):
    assert train(1, Run("run")) == 2
    with pytest.raises(ResumeError, match=f"{said}.*its own directory, or list a setting .* in ignore=") as refusal:
        train(3, Run("run"))
    assert train(3, Run("own")) == 6
    assert train(3, Run("run", ignore=re.findall(r"([\w.]+) was 1", str(refusal.value)))) == 2


# The run's directory

COUNTING = with_parts(part=Counter)


def empty_each_file():
    for path in Path("run").glob("ckpt-*/*"):
        os.truncate(path, 0)


def delete_each_file():
    for path in Path("run").glob("ckpt-*/*"):
        path.unlink()


@pytest.mark.parametrize(
    ("harm", "said"), [(empty_each_file, "no checkpoint is whole"), (delete_each_file, "their files are gone")]
)
def test_a_lost_run_is_put_back_or_moved_away(harm, said):
    crash(COUNTING, "run", 3)
    shutil.copytree("run", "copy")
    harm()
    refusal_of(COUNTING, "run", f"{said}.*Put back a copy, or move the directory away to start afresh")
    os.rename("run", "away")
    assert_goes_on_exactly(COUNTING, "run", 0)
    shutil.rmtree("run")
    os.rename("away", "run")
    shutil.copytree("copy", "run", dirs_exist_ok=True)
    assert_goes_on_exactly(COUNTING, "run", 3)


def test_a_checkpoint_of_links_is_copied_with_them_followed():
    crash(COUNTING, "run", 3)
    shutil.copytree(Path("run").absolute(), "linked", copy_function=os.symlink)
    with pytest.raises(ResumeError, match="copy the checkpoint with its links followed"):
        resumable.load("linked/ckpt-00000003")
    shutil.copytree("linked/ckpt-00000003", "followed", symlinks=False)
    assert resumable.load("followed").progress[0].index == 3


def test_a_run_without_a_loop_gets_its_weights_from_load():
    attempt(COUNTING, "run")
    with pytest.raises(ResumeError, match=r"without training, call resumable.load\(\)"), Run("run"):
        pass
    resumable.load("run").restore(part=(counter := Counter()))
    assert counter.counts == 5


def test_what_restore_cannot_fill_comes_from_rebuild_or_variables():
    attempt(collecting(lambda: {"sums": np.zeros(2)}, lambda held, _: held.update(sums=held["sums"] + 1)), "run")
    checkpoint, like = resumable.load("run"), {"sums": np.zeros(2)}
    with pytest.raises(TypeError, match=re.escape("use .rebuild('held', like) or .variables")):
        checkpoint.restore(held=like)
    assert checkpoint.rebuild("held", like)["sums"].tolist() == [5, 5]
    assert checkpoint.variables["held['sums']"].tolist() == [5, 5]


def test_a_class_from_a_module_that_the_script_does_not_import(monkeypatch, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/unused_boxes.py").write_text("class Box:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    boxes = importlib.import_module("unused_boxes")

    def trainer(head):
        script = ModuleType("script")
        exec(f"{head}\ndef use(held, step):\n held.it = held.it or unused_boxes.Box()\n return step", vars(script))
        return collecting(holding(), script.use)

    crash(trainer("import unused_boxes"), "run", 3)
    refusal = refusal_of(trainer(""), "run", "defines no such class.*at the top of the script, if you trust")
    assert_goes_on_exactly(trainer(re.search("`(.*)`", str(refusal))[1]), "run", 3)
    del sys.modules[boxes.__name__]
