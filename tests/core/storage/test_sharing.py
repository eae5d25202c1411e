"""An unchanged array is stored once, and sharing it loses nothing."""

import errno
import fcntl
import os
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import resumable
from harness import Crash, orphans
from resumable import LogFile, ResumeError, Run, Store, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.format import tensor_files
from resumable._storage.writing import holdings
from resumable._tools.cli import main
from resumable.adapter import Handler

SIZE = 40_000  # elements of 8 bytes


class Model:
    def __init__(self, seed=0):
        self.weights = dict(zip("abc", np.random.default_rng(seed).normal(size=(3, SIZE)))) | {"head": np.zeros(9)}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        for key, value in state.items():
            self.weights[key][:] = value


def train(trained=("head",), crash_at=None, directory="run", seed=0, between=lambda step: None, **options):
    """Saves after each of six steps. Returns the model, and the steps that it took."""
    forget_earlier_runs()
    model, steps = Model(seed), []
    run = Run(directory, {"model": model}, discover=False, bar="none", **options)
    with pytest.raises(Crash) if crash_at else nullcontext(), run:
        for step in loop(range(6), save_every=1):
            run._job.engine.saver.writer.wait()
            between(step)
            if step == crash_at:
                raise Crash
            steps.append(step)
            for key in trained(step) if callable(trained) else trained:
                model.weights[key][step] += 1 + step
    return model.weights, steps


def assert_same(found, expected):
    assert {key: it.tobytes() for key, it in found.items()} == {key: it.tobytes() for key, it in expected.items()}


@pytest.fixture
def written(monkeypatch):
    """The sizes of the files that are written."""
    sizes, write = [], tensor_files.write_arrays

    def write_arrays(*given):
        seal = write(*given)
        sizes.append(seal.size)
        return seal

    monkeypatch.setattr(tensor_files, "write_arrays", write_arrays)
    return sizes


def refuse(*arguments):
    raise OSError(errno.EPERM, "no links here")


@pytest.fixture(params=["links", "no links"])
def has_links(request, monkeypatch):
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return request.param == "links"


def largest_file(folder="run"):
    return max(Path(folder).rglob("*.safetensors"), key=lambda path: path.stat().st_size)


def flip(path):
    """Two bytes, which is more than a file's parity can mend."""
    with path.open("rb+") as file:
        file.seek(SIZE)
        found = file.read(2)
        file.seek(SIZE)
        file.write(bytes(byte ^ 1 for byte in found))


@pytest.mark.parametrize("background", [True, False])
def test_frozen_weights_are_written_once_across_a_resume_and_outlast_retention(written, has_links, background):
    train(crash_at=3, keep=1, background=background)
    weights, steps = train(keep=1, background=background)
    assert steps == [3, 4, 5] and 3 * 8 * SIZE < sum(written) < 3.6 * 8 * SIZE
    assert_same(resumable.load("run").state["model"], weights)
    assert_same(weights, train(directory="straight")[0])
    assert not orphans(Path("run"))


def test_snapshots_share_with_checkpoints_and_outlast_them(written, has_links):
    def snapshot(step):
        return step in (1, 2) and resumable.current().snapshot("best")

    train(lambda step: ["head"] if step < 3 else "abc", between=snapshot, keep=1)
    assert sum(written) < (3 + 3 * 3 + 0.8) * 8 * SIZE
    assert_same(resumable.load("run/snapshots/best").state["model"], train(crash_at=2, directory="other")[0])
    assert not orphans(Path("run"))


def test_one_changed_element_is_noticed():
    weights, _ = train(lambda step: ["b"] * (step == 4))
    assert weights["b"][4] != Model().weights["b"][4]
    assert_same(resumable.load("run").state["model"], weights)


@settings(max_examples=12)
@given(
    st.lists(st.sets(st.sampled_from(["a", "b", "c", "head"])), min_size=6, max_size=6),
    st.integers(1, 3),
    st.booleans(),
)
def test_every_kept_checkpoint_is_whole_whatever_changes(tmp_path_factory, plan, keep, has_links):
    folder, history = tmp_path_factory.mktemp("run"), [Model().weights]
    for step, keys in enumerate(plan):
        history.append(
            {key: it + (np.arange(it.size) == step) * (1 + step) * (key in keys) for key, it in history[-1].items()}
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", os.link if has_links else refuse)
        train(plan.__getitem__, 4, folder, keep=keep)
        train(plan.__getitem__, None, folder, keep=keep)
    for checkpoint in map(Store(folder).read, Store(folder).names()):
        assert_same(checkpoint.state["model"], history[checkpoint.progress[0].index])
    assert not orphans(folder)


def test_a_model_that_changes_entirely_is_one_plain_file_and_any_can_be_exported_as_one():
    weights, _ = train(["a", "b", "c", "head"])
    assert_same(load_file(f"run/{Store('run').names()[-1]}/model.safetensors"), weights)
    weights, _ = train(directory="frozen")
    assert not Path("frozen", Store("frozen").names()[-1], "model.safetensors").exists()
    assert main(["export", "frozen", "model", "model.safetensors"]) == 0
    assert_same(load_file("model.safetensors"), weights)


def test_a_folder_that_is_copied_is_whole_or_says_how_to_make_it_so(has_links):
    weights, _ = train(keep=1)
    shutil.copytree(f"run/{Store('run').names()[-1]}", "by hand")
    if not has_links:
        with pytest.raises(ResumeError, match="resumable copy"):
            resumable.load("by hand")
        assert main(["copy", "run", "by hand"]) == 0
    shutil.rmtree("run")
    assert_same(resumable.load("by hand").state["model"], weights)


def test_copy_refuses_a_folder_that_holds_something_else(capsys):
    train()
    Path("notes").mkdir()
    Path("notes/todo.txt").touch()
    assert main(["copy", "run", "notes"]) == 2
    assert "holds something else" in capsys.readouterr().err and os.listdir("notes") == ["todo.txt"]
    assert main(["copy", "run", "new"]) == 0 and resumable.load("new").progress[0].index == 6


def test_a_rollback_keeps_what_the_older_checkpoint_and_the_one_set_aside_need(has_links):
    weights, _ = train(keep=9)
    assert main(["rollback", "run", "4"]) == 0
    again, steps = train(keep=1)
    assert steps == [4, 5] and not orphans(Path("run"))
    assert_same(again, weights)
    assert_same(resumable.load("run/set-aside/ckpt-00000006-rolled-back").state["model"], weights)


def test_a_flip_in_a_shared_file_is_mended_in_every_checkpoint_at_the_next_save(has_links, caplog):
    train(between=lambda step: step == 4 and flip(largest_file()), keep=6)
    assert "has been mended" in caplog.text and main(["verify", "run"]) == 0


def test_a_large_shared_file_is_checked_now_and_then(monkeypatch, caplog):
    monkeypatch.setattr(holdings, "_CHECKED_BYTES", 0)
    monkeypatch.setattr(holdings, "_CHECKED_RATE", 0)
    monkeypatch.setattr(holdings, "MOST_UNCHECKED", 3)
    mended = []
    train(between=lambda step: (step == 1 and flip(largest_file()), mended.append("mended" in caplog.text)))
    assert mended == [False] * 4 + [True] * 2 and main(["verify", "run"]) == 0


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 99)], ids=["deleted", "cut"])
def test_a_shared_file_that_is_lost_is_written_anew(has_links, harm):
    def lose(step):
        for path in [it for it in Path("run").rglob("*.safetensors") if it.stat().st_size > SIZE and step == 3]:
            harm(path)

    weights, _ = train(between=lose)
    assert_same(resumable.load("run").state["model"], weights)


def test_a_resume_takes_damaged_frozen_weights_from_the_set_up_and_mends_the_file(has_links):
    train(crash_at=4)
    flip(largest_file())
    with pytest.warns(UserWarning, match="using the program's own arrays"):
        weights, steps = train()
    assert steps == [4, 5] and main(["verify", "run"]) == 0
    assert_same(weights, train(directory="straight")[0])


def test_other_weights_never_stand_in_for_damaged_ones():
    train(crash_at=4)
    flip(largest_file())
    with pytest.raises(ResumeError, match="no checkpoint is whole"):
        train(seed=1)


def test_the_old_part_of_a_log_is_not_written_again(written):
    lines = [np.random.default_rng(step).bytes(600_000).hex() for step in range(6)]

    def write_log(crash_at=None):
        with Run("run", {"log": LogFile("steps.log")}, discover=False, keep=1):
            for step in loop(range(6), save_every=1):
                with open("steps.log", "a") as log:
                    log.write(lines[step])
                if step == crash_at:
                    raise Crash

    with pytest.raises(Crash):
        write_log(4)
    os.unlink("steps.log")
    write_log()
    assert Path("steps.log").read_text() == "".join(lines) and sum(written) < 1.4 * len("".join(lines))


@pytest.mark.parametrize("is_refused", [False, True])
def test_large_files_of_any_sizes_are_valid_safetensors_with_or_without_direct_writes(monkeypatch, is_refused):
    control = fcntl.fcntl

    def refusing(file, command, flags=0):
        if is_refused and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct writes here")
        return control(file, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    model, generator = Model(), np.random.default_rng(0)
    sizes = {"u1": (9 << 20) + 1, "f8": 1 << 18, "f2": 700_001, "i4": 0, "?": 3}
    model.weights = {dtype: generator.integers(2, size=size).astype(dtype) for dtype, size in sizes.items()}
    for background in (True, False):
        with Run(f"run-{background}", {"model": model}, discover=False, background=background):
            for _ in loop(range(1)):
                pass
        assert_same(load_file(f"run-{background}/ckpt-00000001/model.safetensors"), model.weights)


class Locked:
    """As an adapter would offer a guard."""

    def __init__(self):
        self.weights, self.lock, self.copied_by = np.zeros(SIZE), threading.Lock(), []

    def _resumable_handler(self):
        return LockedHandler(self)


class LockedHandler(Handler):
    def state(self):
        return {"state_dict": {"weights": self.target.weights}}

    def guard(self):
        return self

    def covers(self, array):
        return array.shape == (SIZE,)

    def hold(self):
        self.target.lock.acquire()

    def release(self):
        self.target.copied_by.append(threading.current_thread().name)
        self.target.lock.release()


def test_what_a_guard_covers_is_copied_beside_training():
    locked = Locked()
    with pytest.raises(Crash), Run("run", {"locked": locked}, discover=False):
        for step in loop(range(9), save_every=2):
            with locked.lock:
                locked.weights += 1
            if step == 3:
                raise Crash
    assert locked.copied_by == ["resumable-writer"] and set(resumable.load("run").state["locked"]["weights"]) == {2}
