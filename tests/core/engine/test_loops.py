import copy
import gc
import importlib
import inspect
import json
import pickle
import random
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resumable
from harness import TRAINERS, Crash, assert_exact
from resumable import InexactWarning, Progress, ResumeError, Run, loop
from resumable._cpython.user_code import is_user_module


def test_a_script_with_a_generator_and_a_log_is_exact_at_every_save_point(tmp_path):
    points = assert_exact(tmp_path, TRAINERS / "plain.py")
    assert points[:3] == ["epoch 0", "epoch 0, train 0", "epoch 0, train 1"]


def crash_then_resume(train):
    with pytest.raises(Crash):
        train(True)
    return train(False)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(0, 3), min_size=4, max_size=4), crashes=st.lists(st.integers(1, 12), max_size=4))
def test_any_nesting_survives_any_crashes(tmp_path_factory, sizes, crashes):
    directory, calls = tmp_path_factory.mktemp("run"), []
    count_call = calls.append

    def train(wrap, budget):
        random.seed(0)
        trace, begun = [], len(calls)

        def work(*place):
            count_call(place)
            if len(calls) - begun == budget:
                raise Crash
            trace.append((*place, random.random()))

        with (
            Run(directory, bar="none", ignore=["calls", "begun", "budget", "count_call"])
            if wrap is loop
            else ExitStack()
        ):
            for a in wrap(range(sizes[0] + 1), save_every=1):
                offset = random.random()
                for i, b in enumerate(wrap(random.sample(range(9), sizes[1]), save_every=1)):
                    for c in wrap(range(sizes[2]), save_every=1):
                        work(a, i, b, c, offset)
                    trace.append(random.random())
                for d in wrap(range(sizes[3]), save_every=1):
                    work(a, d)
        return trace

    expected = train(lambda items, **options: items, 0)
    steps = len(calls)
    calls.clear()
    for budget in crashes:
        with suppress(Crash):
            train(loop, budget)
    assert train(loop, 0) == expected
    assert len(calls) <= steps + len(crashes)


@pytest.mark.parametrize("spelling", ["outside", "inside", "stored", "start"])
def test_enumerate_counts_on(spelling):
    def train(crash):
        seen = []
        with Run("run"):
            items = list("abcde")
            if spelling == "inside":
                pairs = loop(enumerate(items), save_every=1)
                assert len(pairs) == 5
            else:
                pairs = enumerate(loop(items, save_every=1), 10 * (spelling == "start"))
            for i, item in pairs:
                if crash and item == "d":
                    raise Crash
                seen.append((i % 10, item, crash))
        return seen

    assert crash_then_resume(train) == [
        (0, "a", True),
        (1, "b", True),
        (2, "c", True),
        (3, "d", False),
        (4, "e", False),
    ]


def test_wrapping_calls_iter_once_and_draws_nothing():
    class Rewinding:
        opened = 0

        def __iter__(self):
            self.opened, self.left = self.opened + 1, 3
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    source, before, seen = Rewinding(), (random.getstate(), np.random.get_state()[1].tolist()), []
    with Run("run", every=0):
        for item in loop(source):
            seen.append(item)
    assert (seen, source.opened) == ([2, 1, 0], 1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_only_a_for_statement_gives_save_points():
    def inside_generator():
        for item in loop(range(3), save_every=1):  # noqa: UP028
            yield item

    with Run("run"):
        assert [item for item in loop(range(3), save_every=1)] == [0, 1, 2]  # noqa: C416
        assert {item: 0 for item in loop(range(3), save_every=1) if item} == {1: 0, 2: 0}
        assert list(inside_generator()) == list(loop(range(3), save_every=1))
        for _ in zip(loop(range(3), save_every=1), range(3)):
            pass
        for _ in zip(enumerate(loop(range(3), save_every=1)), range(3)):
            pass
    assert resumable.Store("run").names() == []


def test_a_loop_closes_when_its_for_is_left_though_its_iterator_is_held():
    with Run("run") as run:
        for _ in loop(range(1), "epoch"):
            held = enumerate(loop(range(5), "first"))
            for _ in held:
                try:
                    raise Crash
                except Crash:
                    assert [p.name for p in run.progress] == ["epoch", "first"]
                break
            for _ in loop(range(1), "second"):
                assert [p.name for p in run.progress] == ["epoch", "second"]


def test_stop_at_leaves_every_loop_and_a_larger_limit_goes_on_mid_pass():
    def train(limit):
        trace = []
        with Run("run"):
            for epoch in loop(range(9), "epoch"):
                for item in loop(range(3), "train", stop_at=limit):
                    trace.append((epoch, item, limit))
                trace.append("end")
        return trace

    first = train(4)
    assert first == [(0, 0, 4), (0, 1, 4), (0, 2, 4), "end", (1, 0, 4), "end"]
    assert train(4) == first
    assert train(7) == [*first[:-1], (1, 1, 7), (1, 2, 7), "end", (2, 0, 7), "end"]


def test_a_finished_run_restores_and_a_longer_range_goes_on(capsys, caplog):
    def train(epochs):
        done = []
        with Run("run") as run:
            for epoch in loop(range(epochs)):
                done.append((epoch, epochs))
        return done, run.resumed

    assert train(2) == ([(0, 2), (1, 2)], False)
    assert train(2) == ([(0, 2), (1, 2)], True)
    assert "the run is finished" in caplog.text
    assert train(3) == ([(0, 2), (1, 2), (2, 3)], True)
    assert "changed since the save: epochs was 2 and is 3" in caplog.text


def test_break_takes_the_final_snapshot_and_a_rerun_decides_again():
    def train(patience):
        total = 0
        with Run("run"):
            for item in loop(range(9), save_every=2):
                total += item
                if item >= patience:
                    break
        return total

    assert train(3) == train(3) == 6
    assert resumable.load("run/snapshots/final").variables["total"] == 6
    assert train(5) == 15


def test_replaying_is_true_until_the_innermost_loop(capsys):
    def train(crash):
        with Run("run") as run:
            for epoch in loop(range(2)):
                print(epoch, run.replaying, end=",")
                for item in loop(range(2), save_every=1):
                    assert not run.replaying
                    if crash and item:
                        raise Crash

    crash_then_resume(train)
    assert capsys.readouterr().out == "0 False,0 True,1 False,"


@pytest.mark.parametrize("change", ["skip", "rename", "no loop"])
def test_a_replay_that_leaves_the_path_is_an_error(change):
    def train(crash):
        with Run("run"):
            for _ in loop(range(2), "epoch") if crash or change != "no loop" else ():
                if not crash and change == "skip":
                    continue
                for item in loop(range(2), "train" if crash else "other", save_every=1):
                    if item:
                        raise Crash

    with pytest.raises(ResumeError, match=r"saved at epoch 0/2, train 1/2, but on the way back|without reaching"):
        crash_then_resume(train)


@pytest.mark.usefixtures("without_sources")
def test_a_live_generator_that_feeds_an_inner_loop_is_warned_of():
    batches = (item for item in range(99))
    next(batches)
    with pytest.warns(InexactWarning, match=r"batches is a live iterator.*cycle"), Run("run"):
        for _ in loop(range(2)):
            for _ in loop(islice(batches, 2), save_every=1):
                pass


def test_start_from_forks_only_while_the_directory_is_empty():
    def train(directory, epochs, **options):
        done = []
        with Run(directory, **options):
            for _ in loop(range(epochs)):
                done.append(directory)
        return done

    train("first", 2)
    assert train("fork", 3, start_from="first") == ["first", "first", "fork"]
    train("first", 5)
    assert train("fork", 4, start_from="first") == ["first", "first", "fork", "fork"]


def test_save_and_keep():
    with Run("run", keep=2) as run:
        for item in loop(range(9)):
            if item in (1, 3, 5):
                run.save()
    store = resumable.Store("run")
    assert [store.read(name).progress[0].index for name in store.names()] == [6, 9]


def test_the_decorator_keeps_signature_and_result(tmp_path):
    class Trainer:
        folder = "résultats 1"

        @resumable.checkpointed("{self.folder}/{name}")
        def train(self, name="a"):
            for _ in loop(range(2)):
                resumable.current().save()
            return name

    assert Trainer().train() == "a"
    assert str(inspect.signature(Trainer.train)) == "(self, name='a')"
    assert resumable.load(tmp_path / "résultats 1/a").progress[0].index == 2
    assert resumable.checkpointed(lambda n: f"by-{n}")(lambda n: resumable.current())(3).__repr__() == "Run('by-3')"
    with pytest.raises(ValueError, match=r"cannot fill in '\{nope\}'.*n"):
        resumable.checkpointed("{nope}")(lambda n: n)(1)
    with pytest.raises(RuntimeError, match="no run is in effect"):
        resumable.current()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bar": "tdqm"}, "choose from auto, log, none, progress, rich, tqdm"),
        ({"every": "soon"}, "'10min'"),
        ({"every": -1}, "no duration"),
        ({"keep": 0}, "1 or more"),
        ({"signals": ["KILL"]}, "SIGTERM"),
        ({"state": [1]}, "map names to objects"),
        ({"background": "no"}, "True or False"),
        ({"ignore": [object()]}, "names as text"),
    ],
)
def test_a_wrong_option_fails_at_construction_with_the_choices(tmp_path, options, message):
    for make in (Run, resumable.checkpointed):
        with pytest.raises(ValueError, match=message):
            make("run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("every", ["10min", "10 Minutes", " 10m ", "0:10:00", 600, timedelta(minutes=10)])
def test_durations_as_people_type_them(every):
    assert Run("run", every=every)._options.every == 600


def test_a_home_relative_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Run("~/mes runs/é"):
        for _ in loop(range(1)):
            pass
    assert (tmp_path / "mes runs/é/ckpt-00000001/manifest.json").exists()


def test_runs_loops_and_progress_pickle_and_copy_mid_loop():
    with Run("run") as run:
        bar = loop((item for item in range(5)), "train", total=5)
        for item in bar:
            bar.show(loss=np.float32(0.5))
            if item == 2:
                copies = [pickle.loads(pickle.dumps((run, bar))), copy.deepcopy((run, bar))]
                break
    for run_copy, bar_copy in copies:
        assert (bar_copy.index, bar_copy.total, bar_copy.metrics) == (2, 5, {"loss": 0.5})
        (progress,) = run_copy.progress
        assert Progress(**json.loads(json.dumps(progress.to_dict()))) == progress


def test_an_innermost_loop_reads_no_frame_and_no_generator_between_saves():
    calls = []

    def note(frame, event, argument):
        if event == "call":
            calls.append(frame.f_code.co_name)

    with Run("run", bar="none", ignore="calls"):
        for item in loop(range(5000)):
            sys.setprofile(note if 10 < item < 4999 else None)
    assert len(calls) < 5000 + 800
    assert not {"scan", "random_state", "scopes"} & set(calls)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_function_that_has_trained_frees_its_values_as_it_ends(crashes):
    def train():
        weights = np.zeros(10)
        watchers.append(weakref.ref(weights))
        with Run("run", ignore="watchers"):
            for _ in loop(range(2)):
                for step in loop(range(2), save_every=1):
                    weights += 1
                    if crashes and step:
                        raise Crash

    watchers = []
    gc.disable()
    try:
        with suppress(Crash):
            train()
        assert watchers[0]() is None
    finally:
        gc.enable()


def test_reading_frames_keeps_nothing_alive_and_spares_a_held_locals():
    def train():
        with Run("run"):
            big = np.zeros(10)
            for _ in loop(range(1), save_every=1):
                watcher = weakref.ref(big)
                del big
                return watcher()

    def with_locals():
        rate = 3
        held = locals()
        with Run("other"):
            for _ in loop(range(2), save_every=1):
                assert held["rate"] == rate

    assert train() is None
    with_locals()


def test_a_package_from_another_environment_is_not_taken_for_the_users(tmp_path, monkeypatch):
    for folder, name in (("site-packages", "stacked_library"), ("project", "own_module"), ("project", "targeted")):
        (tmp_path / folder / "targeted-1.dist-info").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "targeted-1.dist-info/RECORD").write_text("targeted.py,,")
        (tmp_path / folder / f"{name}.py").touch()
        monkeypatch.syspath_prepend(tmp_path / folder)
        importlib.import_module(name)
    assert is_user_module("own_module") and not is_user_module("stacked_library") and not is_user_module("targeted")


def test_a_run_works_off_the_main_thread():
    def train():
        with Run("run"):
            for _ in loop(range(3)):
                pass

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert resumable.load("run").progress[0].index == 3
