"""State that is easy to miss comes back, and what is only read raises no alarm."""

import asyncio
import functools
import itertools
import multiprocessing
import os
import queue
import re
import signal
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import resumable
from harness import Child, Crash, results
from replaying import assert_exact_at_every_step, assert_exact_through_crashes, attempt, printed_ignore, tick
from resumable import InexactWarning, ResumeError, Run
from resumable._engine.shared.observers import NoLoopYet
from resumable._state.codec import sets


def one_loop(make, use, steps=6):
    def trainer(run, loop):
        held, seen = make(), []
        with run:
            for step in loop(range(steps)):
                tick()
                seen.append(repr(use(held, step)))
        return seen

    return trainer


class Row(msgspec.Struct):
    step: int


class Tagged(np.ndarray):
    pass


class Scaled(functools.partial):
    pass


class Parent:
    pass


def tagged(dtype):
    array = np.zeros(3, dtype).view(Tagged)
    array.count = 0
    return array


def use_tagged(array, step):
    array[step % 3], array.count = array[step % 3] + step, array.count + 1
    return array.tolist(), array.count


def use_views(rows, step):
    """Each step adds an array and two views of it, and writes through the views of the step before."""
    rows[-1][:] += 1
    rows[-2][:] *= 2
    made = np.arange(6.0) + step
    rows += [made, made[2:5], made[::-2]]
    return [row.tolist() for row in rows[-9:]]


def use_a_view_of_an_old_row(rows, step):
    rows[-1][:] += 1
    rows.append(rows[step][1:])
    return [row.tolist() for row in rows[:6]]


def use_semaphore(held, step):
    held.made = held.made or threading.BoundedSemaphore(2)
    with held.made, held.old:
        return step


def many_rows():
    return [np.zeros(3) for _ in range(1100)]


CASES = {
    "a cycle past its first lap": (lambda: itertools.cycle("ab"), lambda laps, _: next(laps)),
    "records of a class written in C": (list, lambda rows, step: (rows.append(Row(step)), rows)),
    "a subclass of ndarray": (lambda: tagged(float), use_tagged),
    "a subclass of ndarray with objects": (lambda: tagged(object), use_tagged),
    "an array of 33 dimensions": (lambda: np.zeros((1,) * 33), lambda array, _: np.add(array, 1, array).sum()),
    "views in a large container": (many_rows, use_views),
    "a view of an old row of a large container": (many_rows, use_a_view_of_an_old_row),
    "a subclass of partial": (lambda: [Scaled(max, 2)], lambda held, it: (held.append(Scaled(max, it)), held[-2](3))),
    "a dead weak proxy": (lambda: [weakref.proxy(Parent())], lambda held, _: held.append(weakref.proxy(Parent()))),
    "semaphores": (lambda: SimpleNamespace(old=multiprocessing.Semaphore(), made=None), use_semaphore),
}


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 has at most 32 dimensions")
@pytest.mark.parametrize("name", CASES)
def test_comes_back(name):
    assert_exact_through_crashes(one_loop(*CASES[name]))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 has at most 32 dimensions")
def test_an_array_with_too_many_dimensions_is_told_of_at_once():
    def trainer(shape):
        return one_loop(lambda: np.zeros(shape), lambda array, _: np.add(array, 1, array).sum())

    with pytest.warns(InexactWarning, match="over 63 dimensions.*Drop those of size 1"), pytest.raises(Crash):
        attempt(trainer((1,) * 63 + (2,)), "run", crash_at=1)
    assert_exact_through_crashes(trainer((2,)))


def test_a_view_over_several_old_rows_is_told_of_and_a_copy_mends_it():
    def trainer(keep):
        def use(rows, step):
            rows.append(keep(rows[0].base[step : step + 2]))
            return rows[-1].tolist()

        return one_loop(lambda: list(np.zeros((1100, 3))), use)

    with pytest.warns(InexactWarning, match="overlaps several.*Put a copy in"), pytest.raises(Crash):
        attempt(trainer(np.asarray), "run", crash_at=1)
    assert_exact_through_crashes(trainer(np.copy))


@pytest.mark.parametrize("pool", [multiprocessing.Pool, ThreadPool, ProcessPoolExecutor])
def test_an_idle_pool_is_no_alarm(pool):
    with pool(1) as workers:
        assert_exact_through_crashes(one_loop(lambda: workers, lambda held, step: list(held.map(abs, [-step])), 3))


@pytest.mark.parametrize("size", [900, 2000])
def test_a_store_above_a_loop_that_pops(size):
    def trainer(run, loop):
        pool, seen = list(range(size)), []
        with run:
            for epoch in loop(range(2), "epoch"):
                pool[size - 1] = epoch
                for _ in loop(range(3), "train"):
                    tick()
                    seen.append(pool.pop())
                pool.extend(range(3))
        return seen

    assert_exact_at_every_step(trainer)


# `ignore=`


def test_an_ignored_variable_is_that_variable_alone(caplog):
    def trainer(run, loop):
        def epoch_of(kept):
            data = 0
            for step in loop(range(3), "train"):
                tick()
                data += step
                kept.data.append(data)

        data, kept = [], SimpleNamespace(data=[], table={"data": 0})
        with run:
            for _ in loop(range(2), "epoch"):
                data.append(1)
                kept.table["data"] += 1
                epoch_of(kept)
        return kept

    assert_exact_at_every_step(trainer, ignore=["data"])
    assert re.search(r"ignored: data, \S*Steps; lost: nothing", caplog.text)


def test_a_name_that_is_no_variable_still_finds_an_attribute():
    def use(held, step):
        held.cache.append(step)
        return len(held.cache)

    trainer = one_loop(lambda: SimpleNamespace(cache=[]), use, 3)
    with pytest.raises(Crash):
        attempt(trainer, "run", crash_at=2, ignore=["cache"])
    assert attempt(trainer, "run", ignore=["cache"])[0] == ["1", "2", "1"]


def counting():
    yield from itertools.count()


def begun():
    next(items := counting())
    return items


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: SimpleNamespace(inner={"a key": it}),
        lambda it: [0, (1, it)],
        lambda it: [
            SimpleNamespace(items=wrap(begun())) for wrap in (enumerate, enumerate, functools.partial(map, abs))
        ],
        lambda it: {it},
        lambda it: {it: 1},
        lambda it: [*({"row": row} for row in range(1100)), it],
        lambda it: functools.partial(print, it),
        lambda it: lambda: it,
        lambda it: enumerate(it),
    ],
)
@pytest.mark.usefixtures("without_sources")
def test_the_printed_ignore_silences_its_warning_and_drops_nothing_else(hold):
    def make():
        return SimpleNamespace(other=hold(begun()), count=0)

    def use(held, step):
        held.count += 1
        return held.count

    with pytest.warns(InexactWarning) as said, pytest.raises(Crash):
        attempt(one_loop(make, use), "warned", crash_at=1)
    assert_exact_through_crashes(one_loop(make, use, 3), ignore=printed_ignore(said[0].message))


# Sources


def test_an_iterator_that_feeds_the_loop_stays_the_one_that_the_program_holds():
    def trainer(run, loop):
        endless, seen = itertools.cycle([1, 2]), []
        with run:
            for _ in loop(range(3), "epoch"):
                for item in loop(itertools.islice(endless, 3), "train"):
                    tick()
                    seen.append(item)
        return seen

    assert_exact_at_every_step(trainer)
    assert_exact_through_crashes(trainer)


class Packer:
    """Cuts documents into rows of three. Its state is only which document comes next."""

    def __init__(self):
        self.documents, self.next, self.rest = [list(range(start, start + 4)) for start in range(6)], 0, []

    def __iter__(self):
        rest = []
        while self.next < len(self.documents):
            rest += self.documents[self.next]
            self.next += 1
            while len(rest) >= 3:
                row, rest = rest[:3], rest[3:]
                yield row

    def state_dict(self):
        return self.next

    def load_state_dict(self, state):
        self.next = state


class KeepsTheRestOnItself(Packer):
    def __iter__(self):
        while self.next < len(self.documents):
            self.rest, self.next = self.rest + self.documents[self.next], self.next + 1
            row, self.rest = self.rest[:3], self.rest[3:]
            yield row


class CountsAfterTheItem(Packer):
    def __iter__(self):
        while self.next < len(self.documents):
            yield self.documents[self.next]
            self.next += 1


class HasAnInnerLoop(Packer):
    def __iter__(self):
        for document in self.documents[self.next :]:
            self.next += 1
            yield from document[: 1 + (self.next > 3)]


@pytest.mark.parametrize("kind", [Packer, KeepsTheRestOnItself, CountsAfterTheItem, HasAnInnerLoop])
def test_a_source_whose_state_is_not_all_of_its_position_is_exact(kind):
    def trainer(run, loop):
        rows, source = [], kind()
        with run:
            for row in loop(source):
                tick()
                rows.append(row)
        return rows

    assert_exact_at_every_step(trainer)


def test_the_loop_may_steer_a_source_whose_state_is_complete():
    class Steered:
        def __init__(self):
            self.load_state_dict((list(range(6)), 0))

        def __iter__(self):
            while self.pool:
                yield self.pool.pop(self.skip % len(self.pool))

        def state_dict(self):
            return list(self.pool), self.skip

        def load_state_dict(self, state):
            self.pool, self.skip = state

    def trainer(run, loop):
        seen, source = [], Steered()
        with run:
            for item in loop(source):
                tick()
                source.skip += item + 1
                seen.append(item)
        return seen

    assert_exact_at_every_step(trainer)
    assert_exact_through_crashes(trainer)


def prefetched(make):
    waiting = queue.Queue(1)

    def work():
        for item in make():
            waiting.put(item)
        waiting.put(None)

    threading.Thread(target=work, daemon=True).start()
    yield from iter(waiting.get, None)


def from_the_global_generator():
    return (np.random.rand() for _ in range(6))


def from_its_own_generator():
    rng = np.random.default_rng(0)
    return (rng.random() for _ in range(6))


def over_tasks(order):
    async def work(number):
        return number

    events = asyncio.new_event_loop()
    asyncio.set_event_loop(events)
    try:
        for task in order([events.create_task(work(number)) for number in range(6)]):
            yield events.run_until_complete(task)
    finally:
        with suppress(RuntimeError):  # the collector may end this after its event loop, or inside another
            events.run_until_complete(asyncio.sleep(0))
        events.close()


def over_futures(order):
    with ThreadPoolExecutor(2) as pool:
        for future in order([pool.submit(abs, number) for number in range(6)]):
            yield future.result()


def over_a_pool(method):
    with ThreadPool(2) as pool:
        yield from getattr(pool, method)(abs, range(6))


@pytest.mark.parametrize(
    ("source", "racing", "mended", "remedy"),
    [
        (prefetched, from_the_global_generator, from_its_own_generator, "generator of its own inside the thread"),
        (over_futures, as_completed, iter, "loop over the futures themselves"),
        (over_tasks, asyncio.as_completed, iter, "loop over the tasks themselves"),
        (over_a_pool, "imap_unordered", "imap", "use imap"),
    ],
)
def test_a_source_that_depends_on_a_race_is_told_of_and_refused_and_the_remedy_works(source, racing, mended, remedy):
    def trainer(how):
        def train(run, loop):
            seen = []
            with run:
                for item in loop(source(how)):
                    tick()
                    seen.append(item)
            return seen

        return train

    with pytest.warns(InexactWarning, match=f"{remedy}.*will be refused"), pytest.raises(Crash):
        attempt(trainer(racing), "racing", crash_at=3)
    with pytest.raises(ResumeError, match=f"lacks something.*{remedy}"):
        attempt(trainer(racing), "racing")
    assert_exact_at_every_step(trainer(mended))


# Clocks


def test_a_setting_that_looks_like_the_uptime_is_still_a_setting():
    def job(rate):
        total = 0.0
        with Run("run"):
            for _ in resumable.loop(range(2)):
                total += rate
        return total

    job((time.monotonic() - (time.time() - resumable._system.process.started_at())) * 0.75)
    with pytest.raises(ResumeError, match="finished run with other settings"):
        job(0.5)


def test_downtime_does_not_count_on_the_scripts_stopwatches():
    def train(crash):
        timers, held, number = {}, SimpleNamespace(), 0.0
        with Run("run", background=False, ignore="crash"):
            for step in resumable.loop(range(3), save_every=1):
                if step == 0:
                    start = time.time()
                    held.began, number = time.perf_counter(), float(os.environ["A_NUMBER"])
                    timers["step"] = time.monotonic_ns()
                    deadline = time.monotonic() + 100
                if step == crash:
                    raise Crash
        taken = time.time() - start, time.perf_counter() - held.began, (time.monotonic_ns() - timers["step"]) / 1e9
        return [*taken, time.monotonic() + 100 - deadline], number

    with pytest.MonkeyPatch.context() as patch:
        began = time.perf_counter()
        patch.setenv("A_NUMBER", repr(number := time.perf_counter()))
        with pytest.raises(Crash):
            train(2)
        time.sleep(0.3)
        readings, restored = train(None)
    running = time.perf_counter() - began - 0.3
    assert all(0 < reading <= running for reading in readings), (readings, running)
    assert restored == number


# What only whole processes show

HEAD = """
import os, sys
import numpy as np
import resumable

def step_done(step):
    print("step", step, flush=True)
    if str(step) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), 9)
"""
LIBRARY = """
import numpy as np

class Store:
    def __init__(self):
        self.values = {}

_store, _calls, _is_set_up, _readers = Store(), 0, 0, {}

def parameter(name):
    global _calls, _is_set_up
    if not _is_set_up:
        _readers["plain"], _is_set_up = float, 1
    _calls += 1
    return _store.values.setdefault(name, np.zeros(2)), _readers["plain"](_calls)

_seeds = [7]

def draw(handle):
    _seeds[handle] = last = (_seeds[handle] * 48271 + 1) % 2**31
    return last

_rates, _scale = Store(), 1.0
_rates.values["layers"] = [{"rate": 1.0}]

def decay(step):
    global _scale
    if step == 2:
        _rates.values["layers"][0]["rate"] /= 2
        _scale /= 4
    return _rates.values["layers"][0]["rate"] * _scale

_work = {"to do": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], "done": []}

def take():
    _work["done"].append(_work["to do"].pop(0))
    return _work["done"][-1]
"""
TRAINER = """
class Trainer:
    def __init__(self):
        self.total = 0

    def fit(self, steps, done):
        for _, step in enumerate(steps):
            self.total += step
            done(step)
"""
SCRIPTS = {
    "the environment": """
        os.environ["GONE"], seen = "1", []
        with resumable.Run("run", background=False):
            for step in resumable.loop(range(6), save_every=2):
                if step == 1:
                    os.environ["PHASE"], os.environ["API_TOKEN"] = "2", "hunter" + str(step + 1)
                    del os.environ["GONE"]
                seen.append((os.environ.get("PHASE"), os.environ.get("GONE")))
                step_done(step)
        print("result:", seen)
        """,
    "the working directory": """
        seen = []
        os.makedirs("inner/deeper", exist_ok=True)
        with resumable.Run("run", background=False):
            for step in resumable.loop(range(6), save_every=2):
                if step in (1, 4):
                    os.chdir("inner" if step == 1 else "deeper")
                seen.append(os.path.basename(os.getcwd()) if step else "")
                step_done(step)
        print("result:", seen)
        """,
    "a library's globals": """
        import library
        with resumable.Run("run", background=False):
            for step in resumable.loop(range(6), save_every=2):
                library.parameter("mean")[0][:] += step + library.draw(0)
                step_done(step)
        print("result:", library.parameter("mean"))
        """,
    "a library's globals that change only after a save": """
        import library
        seen = []
        with resumable.Run("run", background=False):
            for step in resumable.loop(range(6), save_every=2):
                seen.append((library.decay(step), library.take()))
                step_done(step)
        print("result:", seen)
        """,
    "what only a caller still holds": """
        def train(waiting):
            with resumable.Run("run", background=False):
                for step in resumable.loop(range(6), save_every=2):
                    waiting.pop()["score"] = step
                    step_done(step)

        def main():
            jobs = [{"score": None} for _ in range(6)]
            train(list(jobs))
            print("result:", jobs)

        main()
        """,
    "a loop in an installed package": """
        import trainer
        held = trainer.Trainer()
        with resumable.Run("run", background=False):
            held.fit(resumable.loop(range(6), save_every=2), step_done)
        print("result:", held.total)
        """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_comes_back_in_a_new_process(tmp_path, name):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "library.py").write_text(LIBRARY)
    (packages / "trainer.py").write_text(TRAINER)
    script = tmp_path / "train.py"
    script.write_text(f"{HEAD}\nsys.path.append({str(packages)!r})\n{textwrap.dedent(SCRIPTS[name])}")
    expected = results(Child([script], tmp_path / "plain", unwrapped=True).wait().output)
    for step in "3", "5":
        killed = Child([script], tmp_path / "killed", env={"KILL_AT": step}).wait()
        assert killed.code == -signal.SIGKILL, killed.output
    output = Child([script], tmp_path / "killed").wait().output
    assert expected and results(output) == expected, output
    assert re.findall(r"^step (\d)", output, re.MULTILINE) == ["4", "5"]
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("manifest.json"))


def test_no_patch_of_the_environment_outlives_the_run():
    before = os.putenv, os.unsetenv
    with Run("run"):
        assert (os.putenv, os.unsetenv) != before
    assert (os.putenv, os.unsetenv) == before


def test_a_run_with_no_wrapped_loop_says_so_early_and_when_it_is_stopped(monkeypatch, caplog):
    monkeypatch.setattr(NoLoopYet, "SECONDS", 0.0)
    with pytest.raises(resumable.Stopped), Run("run"):
        while "nothing is being saved" not in caplog.text:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)
    assert "nothing was saved. A rerun starts from the beginning" in caplog.text
    assert "to go on" not in caplog.text


@pytest.mark.parametrize("fields", [slice(1, None), slice(None, None, -1)])
def test_an_interpreter_whose_sets_are_laid_out_otherwise_is_refused(monkeypatch, fields):
    other = type(
        "Header",
        (sets.ctypes.Structure,),
        {"_fields_": [*sets._Header._fields_[fields], ("fill", sets.ctypes.c_ssize_t)]},
    )
    monkeypatch.setattr(sets, "_Header", other)
    with pytest.raises(ResumeError, match=rf"{sys.version_info.minor}.* does not lay out a set"), Run("run"):
        pass
