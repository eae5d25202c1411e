import copy
import dataclasses
import datetime
import enum
import math
import random
import socket
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import resumable
from harness import Crash
from resumable import ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs

Point = namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


def round_trip(value, directory="run"):
    def train(made):
        kept = None
        with Run(directory, bar="none"):
            for _ in loop(range(1)):
                kept = made()
        return kept

    train(value)
    return train(lambda: pytest.fail("the step ran again"))


def exactly(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [exactly(item) for item in value], getattr(value, "maxlen", None)
    return type(value), value if type(value) in (int, set, frozenset) else repr(value)


def awkward_values():
    return [
        (1, (2.0, True)),
        {1: "a", (2, 3): None, "$": {"ref": 1}, "__metadata__": np.ones(2)},
        {1, 2},
        frozenset("a"),
        Counter(a=2),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1], maxlen=3),
        [np.float32(1.5), np.int8(3), np.bool_(True), np.str_("x"), np.datetime64("2020-01-01")],
        [math.inf, -math.inf, math.nan, -0.0, 10**5000, -(2**63), 1j, b"\0", "\ud800é"],
        [np.arange(6).reshape(2, 3).T, np.arange(9)[::2], np.zeros((0, 2)), np.array(["ab"]), np.ones(1, ">i4")],
        np.zeros(2, [("a", "i1"), ("b", "f4", (2,))]),
        [
            Path("a b"),
            Decimal("1.10"),
            Fraction(1, 3),
            range(1, 5),
            datetime.datetime(2020, 1, 1),
            datetime.timedelta(1),
        ],
        [Point(1, [2]), Phase.WARM, Meter(2.5)],
        [[i / 3 for i in range(2000)], [str(i) for i in range(2000)], [Point(np.full(2, i), "é") for i in range(999)]],
    ]


def test_values_come_back_with_their_types():
    assert exactly(round_trip(awkward_values)) == exactly(awkward_values())


_scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5)
_arrays = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
_trees = st.recursive(
    _scalars | _arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.integers() | st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(_trees | _trees.map(lambda tree: [tree] * 1100))
def test_any_tree_round_trips(tmp_path_factory, tree):
    def fresh():
        return copy.deepcopy(holder.args[0])

    holder = Exception(tree)  # out of discovery's sight
    assert exactly(round_trip(fresh, tmp_path_factory.mktemp("run"))) == exactly(tree)


def interrupted(train, *arguments):
    with pytest.raises(Crash):
        train(*arguments, crash=True)
    forget_earlier_runs()


def test_only_the_changed_key_of_a_config_is_stored(tmp_path):
    def one_epoch(config, key, epochs, crash):
        for item in loop(range(3), save_every=1):
            config["seen"] += len(key) * epochs
            if crash and item == 2:
                raise Crash

    def train(epochs, crash=False):
        config = {"api_key": "hunter2-secret", "epochs": epochs, "seen": 0}
        with Run("run"):
            for _ in loop(range(config["epochs"])):
                one_epoch(config, config["api_key"], config["epochs"], crash)
        return config

    interrupted(train, 1)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert resumable.load("run").variables["config['seen']"] == 28
    assert train(2) == {"api_key": "hunter2-secret", "epochs": 2, "seen": 28 + 4 * 28}


def test_containers_are_restored_in_place_and_aliases_stay_aliases():
    def train(crash=False):
        history, table, first, second = [], {"gone": 1, "kept": 2}, np.zeros(2), np.ones(2)
        outside = Exception(history, first)
        shared = other = None
        with Run("run"):
            for item in loop(range(4), save_every=1):
                history.append(item)
                table.pop("gone", None)
                first, second = second, first
                first += item
                if item == 0:
                    shared = other = []
                shared.append(item)
                if crash and item == 3:
                    raise Crash
        return outside.args[0], outside.args[1].tolist(), table, other, second.tolist()

    interrupted(train)
    assert train() == ([0, 1, 2, 3], [4, 4], {"kept": 2}, [0, 1, 2, 3], [3, 3])


def test_a_dead_local_is_left_out_and_unchanged_data_too(tmp_path):
    def train():
        data, total = np.ones(1 << 18), 0.0
        with Run("run"):
            for _ in loop(range(3), save_every=1):
                batch = data * 2
                total += batch.sum()
        return total

    assert train() == resumable.load("run").variables["total"]
    assert sum(path.stat().st_size for path in tmp_path.glob("run/ckpt-*/*")) < 200_000


def test_a_single_changed_element_of_large_data_is_noticed():
    def train(crash=False):
        data, names = np.zeros(1 << 18), [str(i) for i in range(5000)]
        with Run("run"):
            for item in loop(range(3), save_every=1):
                if crash and item == 2:
                    raise Crash
                data[12345 + item], names[777 + item] = 1, "x"
        return data.sum(), names.count("x")

    interrupted(train)
    assert train() == (3, 3)


COUNTS = {"global": 0}


def bump_global():
    COUNTS["global"] += 1
    Tally.count += 1


class Tally:
    count = 0


def test_globals_and_class_attributes_of_called_functions_are_found():
    def train(crash=False):
        COUNTS["global"] = Tally.count = 0
        with Run("run"):
            for item in loop(range(4), save_every=1):
                if crash and item == 3:
                    raise Crash
                bump_global()

    interrupted(train)
    train()
    assert (COUNTS["global"], Tally.count) == (4, 4)


def test_what_cannot_be_stored_is_an_error_if_given():
    connection = socket.socket()
    with (
        connection,
        pytest.raises(TypeError, match=r"tools\['net'\].*socket"),
        Run("run", {"tools": {"net": connection}}),
    ):
        for _ in loop(range(1)):
            pass


def test_nesting_past_the_limit_is_refused_by_name():
    deep = ()
    for _ in range(200):
        deep = (deep,)
    with pytest.raises(TypeError, match="nested more than 64 deep"), Run("run", {"deep": deep}):
        for _ in loop(range(1)):
            pass


def test_discover_false_saves_only_state():
    def train(crash=False):
        given, hidden = [], []
        with Run("run", {"given": given}, discover=False):
            for item in loop(range(3), save_every=1):
                if crash and item == 2:
                    raise Crash
                given.append(item)
                hidden.append(item)
        return given, hidden

    interrupted(train)
    assert train() == ([0, 1, 2], [2])


def test_a_renamed_variable_is_refused_and_nothing_is_restored(tmp_path):
    def before(crash):
        history, best = [], 0
        with Run("run"):
            for item in loop(range(3), save_every=1):
                history.append(item)
                best += 1
                if item == 2:
                    raise Crash

    def after(**options):
        nonlocal history
        with Run("run", **options):
            for item in loop(range(3)):
                history.append(item)

    history = []
    interrupted(before)
    files = {path: path.read_bytes() for path in tmp_path.rglob("ckpt-*/*")}
    with pytest.raises(ResumeError, match=r"cannot restore best: .* ignore=\['best'\]"):
        after()
    assert history == [] and files == {path: path.read_bytes() for path in tmp_path.rglob("ckpt-*/*")}
    after(ignore="best")
    assert history == [0, 1, 2]


@pytest.mark.parametrize("ending", ["exhausted", "break", "stop_at"])
def test_a_k_fold_that_reuses_one_directory_is_an_error(ending):
    @resumable.checkpointed("run")
    def train(fold):
        total = 0
        for item in loop(range(5), save_every=1, stop_at=4 if ending == "stop_at" else None):
            total += fold
            if ending == "break" and item == 3:
                break
        return total

    assert train(1) == train(1)
    with pytest.raises(ResumeError, match=r"finished run with other settings \(fold was 1 and is 2\)"):
        train(2)


def test_a_for_around_the_run_is_a_setting():
    with pytest.raises(ResumeError, match="seed was 0 and is 1"):
        for seed in range(2):
            random.seed(seed)
            with Run("run"):
                for _ in loop(range(2)):
                    pass


def test_a_rerun_on_the_same_objects_rolls_the_half_step_back():
    state = {"total": 0, "best": None, "log": []}

    def cell(crash):
        with Run("run", ignore="crash"):
            for item in loop(range(4), save_every=1):
                state["total"] += item
                if item == 2:
                    state["best"] = state["total"] if state["best"] is None else "twice"
                    state["log"].append(item)
                    if crash:
                        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cell(True)
    cell(False)
    assert state == {"total": 6, "best": 3, "log": [2]}


@pytest.mark.parametrize("growth", ["in the body", "above the loop", "in the body, then above the loop"])
def test_an_inner_range_over_a_growing_buffer_keeps_its_length(growth):
    def train(directory, crash_at=None):
        buffer, steps = [0] * 1200 * ("body" in growth), 0
        with Run(directory, bar="none", ignore="crash_at"):
            for epoch in loop(range(3), save_every=1):
                if "above" in growth and (epoch or "body" not in growth):
                    buffer.extend([1] * 1200)
                for _ in loop(range(len(buffer) // 600), save_every=1):
                    if steps == crash_at:
                        raise Crash
                    steps += 1
                    buffer.extend([2] * 200 * ("body" in growth))
        return steps, buffer

    expected = train("straight")
    for crash_at in range(1, expected[0]):
        with pytest.raises(Crash):
            train(str(crash_at), crash_at)
        forget_earlier_runs()
        assert train(str(crash_at)) == expected, crash_at


def test_a_large_defaultdict_with_a_lambda_comes_back():
    def train(crash=False):
        table = defaultdict(lambda: [0.0])
        with Run("run"):
            for item in loop(range(3), save_every=1):
                if crash and item == 2:
                    raise Crash
                for key in range(1500):
                    table[key][0] += 1
        return sum(values[0] for values in table.values())

    interrupted(train)
    assert train() == 4500


def test_a_job_that_ended_before_its_first_checkpoint_keeps_its_result():
    @resumable.checkpointed("run")
    def train(fold):
        for _ in loop(range(5)):
            score = fold
            break
        return score

    assert train(1) == train(1)
    with pytest.raises(ResumeError, match="fold was 1 and is 2"):
        train(2)
    assert resumable.load("run").variables["score"] == 1
