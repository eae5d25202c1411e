"""Large containers are read by column, in C. That may change what they cost, and nothing else."""

import datetime
import enum
import random
import sys
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resumable
from harness import Crash
from replaying import assert_exact_at_every_step, assert_exact_through_crashes, attempt, tick
from resumable import InexactWarning, Run, loop
from resumable._state.base import batches
from resumable._state.builtin.ndarrays import ArrayRows, NumpyArray
from resumable._state.codec.tree import freeze, thaw

Transition = namedtuple("Transition", "state action reward note")


class Split(enum.Enum):
    TRAIN, TEST = 0, 1


class Sample:
    def __init__(self, number):
        self.path, self.seen, self.split = f"{number}.jpg", number / 7, Split(number % 2)


class Slotted:
    __slots__ = ("path", "seen")

    def __init__(self, number):
        self.path, self.seen = str(number), number


class Recorder:
    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def row(number):
    return {"seen": number / 3, "name": f"n{number}", "best": None if number % 3 else number, "day": datetime.date.min}


def transition(number):
    state = np.full((2, 1 + number % 2), number, "f4", order="F")
    return Transition(state, np.int64(number % 4), number / 7, b"x" * (number % 3))


def bump(item, by):
    if isinstance(item, dict):
        item["seen"] += by
    elif isinstance(item, Transition):
        item.state[0] += by
    else:
        item.seen += by


def seen(item):
    if isinstance(item, Transition):
        return repr(item), item.state.flags.f_contiguous
    return repr(item) if isinstance(item, dict) else (item.path, item.seen, getattr(item, "split", None))


@pytest.mark.parametrize("make", [Sample, Slotted, row, transition, lambda number: OrderedDict(row(number))])
@pytest.mark.parametrize("count", [100, 1200])
def test_records_that_are_changed_shuffled_added_and_aliased_come_back(make, count):
    def trainer(run, loop):
        data, picked, totals = [make(number) for number in range(count)], [], []
        with run:
            for epoch in loop(range(2)):
                random.shuffle(data)
                first = seen(data[0])
                for step in loop(range(3)):
                    tick()
                    data.append(make(5000 + 3 * epoch + step))
                    picked += [data[step], data[-1]]
                    for item in picked:
                        bump(item, random.random())
                totals.append(first)
        return totals, list(map(seen, data)), list(map(seen, picked))

    assert_exact_at_every_step(trainer)


def test_short_lists_of_records_and_a_growing_history_are_read_by_the_code_above_the_batches():
    def trainer(run, loop):
        groups = defaultdict(list, {key: [row(key), row(key + 1)] for key in range(70)})
        history, spent = {epoch: row(epoch) for epoch in range(-62, 0)}, []
        with run:
            for epoch in loop(range(4)):
                rate = history[epoch - 1]["seen"] + groups[3][0]["seen"]
                Path("rates.txt").write_text(f"{spent} {rate}")
                for _ in loop(range(2)):
                    tick()
                    history[epoch - 1]["seen"] += 1
                    groups[3][0]["seen"] += rate
                history[epoch] = row(epoch)
                spent.append(rate)
        return spent, history, dict(groups)

    assert_exact_at_every_step(trainer)


SELECTIONS = {
    "a slice": lambda data: data[-3:],
    "a sample": lambda data: tuple(random.sample(data[-20:], 3)),
    "pairs": lambda data: (pair[1] for pair in zip(data[:3], data[-3:])),
    "all of it": lambda data: (it for it in data if it["name"].endswith("99")),
}


def selecting(select, count):
    def trainer(run, loop):
        data = []
        with run:
            for _ in loop(range(2)):
                data += map(row, range(count))
                for place, item in enumerate(loop(select(data))):
                    tick()
                    item["seen"] += 1
                    if place == 2:
                        break
        return [it["seen"] for it in data]

    return trainer


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("count", [100, 1200])
def test_a_loop_over_a_selection_changes_the_records_themselves(selection, count):
    assert_exact_at_every_step(selecting(SELECTIONS[selection], count))


def test_code_above_the_batches_sees_a_list_as_short_as_it_was():
    def trainer(run, loop):
        data = []
        with run:
            for epoch in loop(range(2)):
                Path(f"{epoch}.txt").write_text(str(len(data)))
                for _ in loop(range(2)):
                    tick()
                    data += range(1100)

    assert_exact_at_every_step(trainer)


def test_a_loop_over_a_large_selection_gives_up_its_save_points(caplog):
    assert_exact_at_every_step(selecting(lambda data: data[-1100:], 1200), is_coarse=True)
    assert "it goes over a selection from a large container" in caplog.text
    assert "Loop over their indices instead" in caplog.text

    def over_the_indices(run, loop):
        data = []
        with run:
            for _ in loop(range(2)):
                data += map(row, range(1200))
                for place, index in enumerate(loop(range(len(data) - 1100, len(data)))):
                    tick()
                    data[index]["seen"] += 1
                    if place == 2:
                        break
        return [it["seen"] for it in data]

    assert_exact_through_crashes(over_the_indices)


def test_a_dictionary_that_set_up_code_fills_in_another_order_keeps_each_value_with_its_key(monkeypatch):
    def trainer(run, loop):
        names = random.SystemRandom().sample([f"n{number}" for number in range(1200)], 1200)  # as from a set
        users = {name: {"liked": {int(name[1:])}, "score": 0} for name in names}
        ordered = [users[f"n{number}"] for number in range(1200)]
        del names
        with run:
            for step in loop(range(4)):
                tick()
                ordered[step]["score"] += sum(users[f"n{step}"]["liked"])
        return users

    monkeypatch.setenv("RESUMABLE_ALLOW_INEXACT", "1")  # a program that goes through it would get another order
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the data in users")
        assert_exact_at_every_step(trainer)


def test_an_object_with_a_state_dict_keeps_its_hold_on_one_of_its_rows():
    def trainer(run, loop):
        recorder = Recorder([])
        recorder.last = row(0)
        with run:
            for _ in loop(range(4)):
                tick()
                recorder.last["seen"] += 1
                recorder.rows += map(row, range(400))
                recorder.last = recorder.rows[-1]
        return recorder.rows

    assert_exact_at_every_step(trainer)


@pytest.mark.parametrize("make", [lambda: [np.zeros(4) for _ in range(1100)], lambda: list(np.zeros((1100, 4)))])
def test_a_view_of_one_of_many_arrays_stays_a_view(make):
    def trainer(run, loop):
        rows, view = make(), None
        with run:
            for step in loop(range(5)):
                tick()
                view = rows[step][1:3] if step % 3 == 0 else view
                view += 1
        return np.array(rows).tolist()

    assert_exact_at_every_step(trainer)


def test_a_dictionary_keyed_by_the_ids_of_many_objects_is_warned_of():
    data, visits = list(map(Sample, range(1100))), {}
    with pytest.warns(InexactWarning, match="keyed by id"), Run("run"):
        for step in loop(range(2)):
            visits[id(data[step])] = 1


def test_what_is_ignored_inside_a_few_records_stays_ignored():
    def train(crash_at):
        rows = [{"seen": 0, "socket": None} for _ in range(100)]
        with Run("run", ignore=["socket", "crash_at"]):
            for step in loop(range(3), save_every=1):
                if step == crash_at:
                    raise Crash
                rows[step].update(seen=1, socket=crash_at)
        return rows[:3]

    with pytest.raises(Crash):
        train(2)
    assert train(None) == [{"seen": 1, "socket": None}] * 3


def test_a_table_by_id_that_only_set_up_writes_is_no_loss():
    def trainer(run, loop):
        weights = np.zeros(3)
        rates = {id(weights): 0.5}
        with run:
            for _ in loop(range(3)):
                tick()
                weights += rates[id(weights)]
        return weights.tolist()

    assert_exact_at_every_step(trainer)


def test_many_records_that_are_keyed_by_id_are_warned_of():
    weights = np.zeros(3)
    state = {id(weights) + 8 * number: {"step": 0} for number in range(100)}
    with pytest.warns(InexactWarning, match="keyed by id"), Run("run"):
        for _ in loop(range(2)):
            state[id(weights)]["step"] += 1


def test_new_views_in_a_long_list_stay_views_and_large_frames_are_stored_by_themselves():
    def trainer(run, loop):
        base, rows = np.zeros(9), [np.zeros(2) for _ in range(1100)] + [np.ones(1 << 16)]
        with run:
            for step in loop(range(4)):
                tick()
                rows.append(base[step : step + 2])
                base += 1
        return [it.sum() for it in rows]

    assert_exact_at_every_step(trainer)
    assert sum(path.stat().st_size for path in Path("run-1").glob("ckpt-*/*")) < 1 << 19


def test_an_array_that_is_changed_and_then_made_read_only_is_saved():
    def trainer(run, loop):
        rows = [np.zeros(2) for _ in range(1100)]
        with run:
            for step in loop(range(3)):
                tick()
                rows[step] += 1
                rows[step].flags.writeable = False
        return np.sum(rows)

    assert_exact_at_every_step(trainer)


def test_a_read_only_memory_map_is_never_read(monkeypatch):
    np.save("data.npy", np.arange(2400.0).reshape(1200, 2))

    def trainer(run, loop):
        rows, total = list(np.load("data.npy", mmap_mode="r")), 0
        with run:
            for _ in loop(range(4)):
                tick()
                random.shuffle(rows)
                total += rows[0][1]
        return total

    def unless_mapped(read):
        return lambda self, *given: (
            read(self, *given) if not isinstance((given or [[self.value]])[0][0], np.memmap) else 1 / 0
        )

    monkeypatch.setattr(ArrayRows, "join", unless_mapped(ArrayRows.join))
    monkeypatch.setattr(NumpyArray, "bytes", unless_mapped(NumpyArray.bytes))
    assert_exact_at_every_step(trainer)


SCOPES = {
    "objects": lambda count: list(map(Sample, range(count))),
    "slots": lambda count: list(map(Slotted, range(count))),
    "short lists": lambda count: [list(map(row, range(count // 100))) for _ in range(100)],
    "replay": lambda count: deque(map(transition, range(count))),
    "cache": lambda count: {str(number): np.zeros(3) for number in range(count)},
    "history": lambda count: {epoch: row(epoch) for epoch in range(count // 25)},
}


@pytest.mark.parametrize("scope", SCOPES)
def test_python_calls_do_not_grow_with_the_data(scope):
    def calls(directory, count):
        found, data = [0], SCOPES[scope](count)

        def count_call(frame, event, argument):
            found[0] += event == "call"

        sys.setprofile(count_call)
        try:
            with Run(directory, {"data": data}, discover=False, bar="none"):
                for _ in loop(range(2)):
                    for _ in loop(range(2), save_every=3):
                        pass
        finally:
            sys.setprofile(None)
        return found[0]

    calls("imports", 2000)
    assert calls("large", 20_000) < calls("small", 2000) + 5000


def test_short_episodes_do_not_ask_for_a_large_state(monkeypatch):
    asked = []
    monkeypatch.setattr(Recorder, "state_dict", lambda self: asked.append(1) or {"rows": self.rows})
    recorder = Recorder(list(map(row, range(2000))))
    with Run("run", ignore="asked"):
        for _ in loop(range(100)):
            for step in loop(range(2)):
                recorder.rows.append(row(step))
    assert len(asked) < 10 and resumable.load("run").state["recorder"]["rows"] == recorder.rows


def test_rows_in_a_state_dict_are_columns_and_not_text():
    def trainer(run, loop):
        recorder = Recorder([row(number) if number % 9 else {"epoch": number} for number in range(20_000)])
        with run:
            for step in loop(range(2)):
                tick()
                recorder.rows.append(row(step))
        return recorder.rows

    assert_exact_at_every_step(trainer)
    assert max(path.stat().st_size for path in Path().glob("run-1/*/manifest.json")) < 30_000


def test_a_costly_input_that_changes_unseen_by_the_samples_is_still_saved(monkeypatch):
    monkeypatch.setattr("resumable._state.changes.tracker._COSTLY", 0)

    def trainer(run, loop):
        data = list(map(Sample, range(1100)))
        with run:
            for step in loop(range(4)):
                tick()
                data[501].seen += step
        return data[501].seen

    assert attempt(trainer, "straight") == attempt(trainer, None)
    assert_exact_at_every_step(trainer)


_ATOMS = st.sampled_from(
    [
        None,
        True,
        1,
        2**70,
        -0.0,
        float("inf"),
        "é\ud800",
        b"\0",
        Path("a"),
        Decimal("1.10"),
        2j,
        np.float16(3),
        np.str_(""),
    ]
)
_ROWS = st.recursive(
    _ATOMS,
    lambda it: st.lists(it, max_size=2).map(tuple) | st.dictionaries(st.sampled_from(["a", "b", 1]), it),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(_ROWS, min_size=1, max_size=3), st.randoms(use_true_random=False, note_method_calls=False))
def test_any_mix_of_rows_is_packed_and_unpacked_with_its_types(kinds, generator):
    rows = random.Random(generator.random()).choices(kinds, k=300)
    assert repr(thaw(freeze(rows))) == repr(rows)


def test_numpy_still_holds_objects_by_their_addresses():
    values = [object(), [1, 2], (), np.zeros(2)]
    assert batches.identities(values).tolist() == list(map(id, values))
