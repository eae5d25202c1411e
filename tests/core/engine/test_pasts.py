"""The state at an iteration's start: it is whole, costs little, and is stored once."""

import shutil
import textwrap
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import resumable
from harness import Crash
from replaying import Steps, tick
from resumable import Run, loop
from resumable._engine.saving import forecast
from resumable._engine.shared.save_points import Obstacle
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.writing import shelf

SCRIPT = """
import contextlib, functools, resumable
from resumable import loop, tqdm, trange
from resumable import loop as bar

def own_decorator(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def batches(box, rate=1):
    for _ in loop(range(2), "train", save_every=1):
        box.step(rate)

class Base:
    def fit(self):
        batches(self)

class Box(Base):
    def __init__(self):
        self.weights, self.seen = np.zeros(20_000), []

    def step(self, rate=1):
        tick()
        self.weights += rate

    def fit(self):
        super().fit()

    @property
    def norm(self):
        return float(self.weights.sum())

box = Box()
decorated, partial = own_decorator(batches), functools.partial(batches, rate=2)
held = loop(range(2), "train", save_every=1)

def main(box):
    with resumable.Run("run", keep=9, background=False, bar="none", ignore="Steps") as run:
        for epoch in loop(range(3), "epoch"):
{body}
"""

WAYS_TO_A_LOOP = [
    "batches(box)",
    "decorated(box, rate=3)",
    "partial(box)",
    "box.fit()",
    "(lambda: batches(box))()",
    "for _ in held:\n    box.step()",
    "for _ in bar(range(2), save_every=1):\n    box.step()",
    "for _ in resumable.loop(range(2), save_every=1):\n    box.step()",
    "for _ in tqdm(range(2), save_every=1):\n    box.step()",
    "for _ in enumerate(trange(2, save_every=1)):\n    box.step()",
]
WAYS_TO_READ = [
    "box.norm",
    "eval('box.norm')",
    "getattr(box, 'no' + str('rm'))",
    "vars(box)['weights'].sum()",
    "locals()['box'].norm",
]


def run_script(body, at_module_level=False, crash_at=None):
    """Returns what the script has seen, and how many steps it did."""
    forget_earlier_runs()
    Steps.ticks, Steps.crash_at = 0, crash_at
    source = SCRIPT.replace("{body}", textwrap.indent(body, " " * 12))
    source = source.replace("def main(box):", "if True:") if at_module_level else f"{source}\nmain(box)"
    exec(source, names := {"__name__": "script", "np": np, "tick": tick})
    return names["box"].seen, Steps.ticks


@pytest.mark.parametrize("at_module_level", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_A_LOOP)
def test_a_loop_after_another_has_save_points_from_its_first_time(way, at_module_level, caplog):
    with pytest.raises(Crash):
        run_script(f"batches(box)\n{way}", at_module_level, crash_at=3)
    assert run_script(f"batches(box)\n{way}", at_module_level)[1] == 9
    assert "no save points" not in caplog.text


@pytest.mark.parametrize("read", WAYS_TO_READ)
def test_replayed_code_sees_what_it_first_saw_however_it_reads(read):
    body = f"for item in loop([float({read})] * 2, save_every=1):\n    box.step()\n    box.seen.append(item)"
    with pytest.raises(Crash):
        run_script(body, crash_at=3)
    assert run_script(body) == ([0, 0, 40_000, 40_000, 80_000, 80_000], 3)


@pytest.mark.parametrize(
    "guarded",
    [
        "if not run.replaying:\n    batches(box)",
        "if not getattr(run, 'replaying', False):\n    box.fit()",
        "if run.replaying:\n    pass\nelse:\n    batches(box)",
        "again = run.replaying\nif epoch >= 0 and not again:\n    batches(box)",
    ],
)
def test_a_loop_that_a_replay_does_not_reach_has_no_save_points(guarded, caplog):
    body = f"{guarded}\nfor _ in loop(range(2), 'after', save_every=1):\n    box.step()"
    with pytest.raises(Crash):
        run_script(body, crash_at=7)
    assert run_script(body)[1] == 5
    assert Obstacle.GUARDED.value in caplog.text


@pytest.fixture
def kept(monkeypatch):
    """The pasts that are taken. Every large array counts as worth storing."""
    found, keep = [], shelf.Shelf.keep
    monkeypatch.setattr(shelf, "WORTH_STORING", 1)
    monkeypatch.setattr(shelf.Shelf, "keep", lambda self, saved: (found.append(self), keep(self, saved))[1])
    return found


def test_a_single_epoch_takes_no_past(kept):
    weights = np.zeros(20_000)
    with Run("run", ignore="kept"):
        for _ in loop(range(1)):
            for _ in (bar := loop(range(3), save_every=1)):
                for _ in range(2):
                    weights += 1
                bar.set_postfix(sum=weights.sum())
            print(weights.sum())
    assert not kept


def train(directory="run", crash_at=None, after_step=lambda step: None, save_every=1, epochs=3, **options):
    """Each epoch's data depends on the weights at its start."""
    forget_earlier_runs()
    model, steps = {"frozen": np.arange(30_000.0), "trained": np.ones(20_000)}, []
    ignore = ["steps", "after_step"]
    with suppress(Crash), Run(directory, bar="none", ignore=ignore, **{"background": False} | options):
        for epoch in loop(range(epochs), "epoch"):
            model["frozen"][0] = -1
            for step, item in enumerate(loop([model["trained"].sum() % 7] * 4, "train", save_every=save_every)):
                if 4 * epoch + step == crash_at:
                    raise Crash
                model["trained"] += item + 1
                steps.append(4 * epoch + step)
                after_step(steps[-1])
    return model["trained"][0], steps


def bytes_on_disk():
    return sum({it.stat().st_ino: it.stat().st_size for it in Path("run").glob("ckpt-*/*.safetensors")}.values())


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_stored_past_is_exact_through_many_crashes(kept, tmp_path, background, is_bucket):
    if is_bucket:
        pytest.importorskip("fsspec")
    directory = f"memory://{tmp_path.name}/run" if is_bucket else "run"
    for step in range(1, 12):
        assert train(directory, step, background=background, keep=1)[1] == [step - 1]
    assert train(directory, background=background, keep=1) == (train("unbroken")[0], [11])


def test_a_past_is_saved_at_once_and_then_takes_no_memory_and_one_states_room(kept):
    copied, sizes = [], []

    def look(step):
        copied.append(kept[-1].copied_bytes if kept else 0)
        sizes.append(bytes_on_disk())

    train(after_step=look, save_every=2, keep=2)
    assert kept and not any(copied)
    # Two checkpoints, one past, and the first checkpoint's array, which shares a file with the frozen one.
    assert max(sizes) < 240_000 + 4.2 * 160_000


def test_a_past_whose_files_are_gone_costs_its_iteration_the_save_points(kept, caplog):
    def remove_all(step):
        for folder in Path("run").glob("ckpt-*") if step == 5 else ():
            shutil.rmtree(folder)

    with pytest.warns(RuntimeWarning, match="the stored start of this iteration is damaged or gone"):
        train(crash_at=10, after_step=remove_all)
    assert Obstacle.LOST_PAST.value in caplog.text
    assert train() == (train("unbroken")[0], [10, 11])


def test_a_damaged_byte_in_a_stored_past_is_mended(kept):
    def damage(step):
        for path in Path(max(Path("run").glob("ckpt-*"))).glob("*.safetensors") if step == 5 else ():
            with open(path, "r+b") as file:
                file.seek(-9, 2)
                file.write(b"\x55")

    train(crash_at=7, after_step=damage, keep=1)
    assert train() == (train("unbroken")[0], [7, 8, 9, 10, 11])


def test_iterations_that_are_short_beside_their_past_are_not_recorded(kept, monkeypatch, caplog):
    monkeypatch.setattr(forecast, "FREE_SECONDS", 1e-9)
    train(save_every=None, epochs=20)
    assert len(kept) == 1 and Obstacle.SHORT.value in caplog.text


def test_an_iteration_that_outlasts_the_time_between_saves_is_recorded(kept, monkeypatch):
    monkeypatch.setattr(forecast, "FREE_SECONDS", 1e-9)
    train(save_every=None, epochs=6, every=1e-6)
    assert len(kept) == 5


def test_copies_do_not_pile_up_while_no_checkpoint_takes_them(kept, monkeypatch, caplog):
    monkeypatch.setattr(shelf.Shelf, "let_go", lambda self: None)
    weights = np.zeros(20_000)
    with resumable.Run("run", bar="none", ignore="kept"):
        for _ in loop(range(1)):
            for task in range(9):
                for _ in loop(range(1), f"task{task}"):
                    weights += 1
    assert len(kept) == 4 and Obstacle.NO_ROOM.value in caplog.text
