"""The bars that a script had before it was wrapped: tqdm's surface, and bars that are updated by hand."""

import inspect
import io
import pickle
import sys
import time

import progress.bar
import progress.spinner
import pytest
import rich.progress
import tqdm as real
import tqdm.auto

import resumable
from harness import Crash
from replaying import assert_exact_at_every_step, attempt, tick
from resumable import Run, loop

HAND_BARS = {
    "tqdm": lambda total: real.tqdm(total=total, file=io.StringIO()),
    "tqdm over a range": lambda total: real.tqdm(range(total), file=io.StringIO()),
    "ours": lambda total: resumable.tqdm(total=total),
    "ours over a range": lambda total: resumable.trange(total),
    "progress": lambda total: progress.bar.Bar(max=total, file=io.StringIO()),
}


def advance(bar):
    (bar.next if isinstance(bar, progress.Infinite) else bar.update)(2)


def count(bar):
    return bar.index if isinstance(bar, progress.Infinite) else bar.n


@pytest.mark.parametrize("make", HAND_BARS.values(), ids=HAND_BARS)
def test_a_bar_that_is_updated_by_hand_has_its_count_in_every_step_and_in_replayed_code(make):
    def trainer(run, loop):
        overall, seen = make(16), []
        with run:
            for epoch in loop(range(2), "epoch"):
                with open(f"{epoch}.txt", "w") as file:
                    print(count(overall), file=file)
                for phase in ("train", "valid"):
                    inner = make(4)
                    for _ in loop(range(2), phase):
                        tick()
                        advance(overall), advance(inner)
                        seen.append((count(overall), count(inner)))
        return seen

    assert attempt(trainer, None)[0][-1] == (16, 4)
    assert_exact_at_every_step(trainer)


@pytest.mark.parametrize("make", HAND_BARS.values(), ids=HAND_BARS)
def test_its_elapsed_time_comes_back_without_the_time_that_the_job_was_down(make, monkeypatch):
    def train(crash):
        bar = make(8)
        with Run("run", bar=None, background=False, ignore="late"):
            for step in loop(range(2), save_every=1):
                if step and crash:
                    raise Crash
                advance(bar)
                late[0] += 100 * crash
        return (
            bar.elapsed
            if isinstance(bar, progress.Infinite)
            else time.time() - bar.start_t
            if hasattr(bar, "start_t")
            else bar.elapsed
        )

    late, wall, steady = [0], time.time, time.monotonic
    monkeypatch.setattr("time.time", lambda: wall() + late[0])
    for name in ("time.monotonic", "progress.monotonic", "resumable._loops.meter.clock"):
        monkeypatch.setattr(name, lambda: steady() + late[0])
    with pytest.raises(Crash):
        train(True)
    late[0] += 5000
    assert 100 <= train(False) < 160


def test_a_bar_may_be_added_or_removed_and_one_that_iterates_is_left_alone():
    def train(crash_at, has_bar):
        bar = real.tqdm(total=4, file=io.StringIO()) if has_bar else None
        with Run("run", bar=None, background=False):
            counting = real.tqdm(range(4), file=io.StringIO(), mininterval=0)
            for step in loop(counting, save_every=1):
                assert counting.n == step
                if step == crash_at:
                    raise Crash
                if bar:
                    bar.update()
        return bar

    for crash_at, has_bar in [(1, True), (2, False)]:
        with pytest.raises(Crash):
            train(crash_at, has_bar)
    assert train(None, True).n == 2


class Recording:
    interval, frames = 0, []

    def __init__(self, depth, **options):
        self.depth = depth

    def draw(self, progress):
        shown = progress.text or progress.metrics or None
        self.frames.append((self.depth, progress.label, progress.index, progress.total, shown))

    close = draw


def frames_of(body):
    Recording.frames = []
    with Run("run", bar=Recording, discover=False):
        body()
    return list(dict.fromkeys(map(repr, Recording.frames)))


def test_the_drop_in_is_drawn_by_the_runs_backend_with_tqdms_options():
    overall = resumable.tqdm(desc="all", total=2.5, initial=0.5)

    def body():
        bar = resumable.tqdm("ab", "rows", 5, False, initial=3, postfix={"a": 1}, position=1, dynamic_ncols=True)
        for _ in bar:
            bar.set_postfix_str(f"n {bar.n}")
            bar.update()
            overall.update()
        overall.close()

    assert frames_of(body) == [
        "(0, 'all', 0.5, 2.5, None)",
        "(1, 'rows', 3, 5, {'a': 1})",
        "(0, 'all', 1.5, 2.5, None)",
        "(1, 'rows', 4, 5, 'n 3')",
        "(0, 'all', 2.5, 2.5, None)",
        "(1, 'rows', 5, 5, 'n 4')",
    ]


@pytest.mark.parametrize("library", [real, resumable, resumable.tqdm])
def test_everyday_use_gives_what_tqdm_gives(library):
    with library.tqdm(total=10, unit="B", unit_scale=True, file=io.StringIO()) as bar:
        bar.update(3), bar.set_description_str("a"), bar.set_postfix(b=1), bar.refresh(), bar.clear()
        assert (bar.n, bar.total, len(bar), bar.desc, bar.format_dict["n"], bar.disable) == (3, 10, 10, "a", 3, False)
        bar.n, bar.total = 7, 20
        assert (bar.n, bar.total) == (7, 20)
        bar.reset(total=5)
        assert (bar.n, bar.total) == (0, 5)
    rows = library.trange(1, 7, 2, total=9, disable=None, file=io.StringIO())
    assert (list(rows), len(rows), rows.disable) == ([1, 3, 5], 3, True)
    library.tqdm.write("text", file=(out := io.StringIO()))
    assert out.getvalue() == "text\n"


def test_the_drop_in_takes_tqdms_arguments_in_their_order():
    from resumable._loops.bar_options import _KNOWN
    from resumable._loops.drop_in import _IN_ORDER

    theirs = [name for name in inspect.signature(real.tqdm.__init__).parameters if name not in ("self", "kwargs")]
    assert theirs[: len(_IN_ORDER) + 3] == ["iterable", "desc", "total", *_IN_ORDER] and set(theirs[1:]) <= _KNOWN


def test_a_hand_bar_pickles_and_lets_go_of_the_terminal_when_it_is_dropped(monkeypatch):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr("os.get_terminal_size", lambda descriptor: (80, 24))
    with Terminal(open("terminal", "wb")) as terminal:
        monkeypatch.setattr("sys.stderr", terminal)
        bar = resumable.tqdm(total=4)
        bar.update(3)
        assert sys.stderr is not terminal and pickle.loads(pickle.dumps(bar)).n == 3
        del bar
        assert sys.stderr is terminal


def test_a_run_whose_only_bar_is_updated_by_hand_is_told_at_once(caplog):
    with Run("run", bar=False):
        resumable.tqdm(total=3, desc="steps").update()
        assert "'steps' is updated by hand, which saves nothing" in caplog.text


class Shouting(real.tqdm):
    @staticmethod
    def format_meter(n, *arguments, **options):
        return f"AT {n}"


@pytest.mark.parametrize(
    ("bar", "drawn"),
    [
        (real.tqdm, "100%|"),
        (tqdm.auto.tqdm, "100%|"),
        (real, "100%|"),
        (resumable.tqdm, "100%|"),
        (Shouting, "AT 3"),
        (progress.bar.Bar, "|####"),
        (progress.bar.FillingSquaresBar, "▣▣▣"),
        (progress.spinner.Spinner, "rows/"),
        (rich.progress.Progress, "━━━"),
        (True, "rows: 3/3"),
        (False, None),
        (None, None),
    ],
)
def test_a_bars_class_chooses_the_backend(bar, drawn, capsys):
    with Run("run", bar=bar):
        for _ in loop(range(3), "rows"):
            pass
    text = capsys.readouterr().err
    assert drawn in text if drawn else not text
