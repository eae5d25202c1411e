"""What the loops replace, add, resize or hook in comes back, and so do other libraries' objects."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import resumable
from harness import TRAINERS, Crash, assert_exact
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs

pytestmark = pytest.mark.slow

CASES = TRAINERS / "structure_cases.py"


@pytest.mark.parametrize(
    "case",
    """new_optimizer_and_scheduler new_head_in_a_new_group pruning_that_is_made_permanent quantization_aware_training
    parametrization late_weight_average parameters_grown_in_place free_parameter_that_grows hooks_come_and_go
    swapped_loss kept_state_dicts_stay_aliases global_generators_held_late channels_last_from_some_step_on
    numbers_as_keys_of_optimizer_state patched_step""".split(),
)
def test_a_change_of_structure_comes_back(tmp_path, case):
    assert_exact(tmp_path, CASES, case, imports="torch", stride=5)


@pytest.mark.parametrize(
    "case",
    [
        "full_precision_state_on_half_precision_weights",
        "optimizer_inside_an_optimizer",
        "buffer_shaped_on_first_use",
        "frozen_copy_and_frozen_tensor",
        "state_dict_that_holds_layers",
        "state_dict_that_leaves_out_parameters",
    ],
)
def test_what_load_state_dict_would_change_comes_back(tmp_path, case):
    assert_exact(tmp_path, CASES, case, "set_up", imports="torch", stride=5)


@pytest.mark.parametrize(
    "case",
    """simulator estimators tables average_that_is_swapped_in eight_bit_optimizer metric_tracker
    stage_with_its_own_generator output_of_a_language_model""".split(),
)
def test_a_librarys_object_comes_back(tmp_path, case):
    assert_exact(tmp_path, CASES, case, "set_up", imports="more libraries", stride=5)


def test_a_program_that_is_set_up_otherwise_is_refused_though_its_loops_change_the_structure():
    def train(width):
        forget_earlier_runs()
        model = nn.Sequential(nn.Linear(1, width))
        with Run("run"):
            for step in loop(range(3), save_every=1):
                if step == 2:
                    raise Crash
                model.append(nn.ReLU())

    with pytest.raises(Crash):
        train(2)
    with pytest.raises(ResumeError, match=r"model.0.weight: .*\[2, 1\].*\[3, 1\]"):
        train(3)


def test_a_restored_hook_is_not_called_by_the_restore():
    def hook(*arguments):
        open("ran", "w")

    def train(steps):
        forget_earlier_runs()
        model = nn.Linear(1, 1)
        with Run("run"):
            for step in loop(range(steps)):
                if step == 0:
                    model.register_load_state_dict_post_hook(hook)
        return model

    train(1)
    model = train(2)
    assert not os.path.exists("ran")
    model.load_state_dict(model.state_dict())
    assert os.path.exists("ran")


def test_an_average_that_begins_as_an_alias_is_warned_of_and_a_clone_is_not():
    def train(directory, begin):
        model, average = nn.Linear(1, 1), nn.Linear(1, 1)
        average.weight.data = begin(model.weight.data)
        with Run(directory):
            for _ in loop(range(2)):
                average.weight.data = 0.9 * average.weight.data + 0.1 * model.weight.data

    with pytest.warns(InexactWarning, match="weight no longer shares its memory.*memory of its own"):
        train("alias", lambda tensor: tensor)
    train("clone", torch.clone)


def frames():
    days = pd.date_range("2020-01-01", periods=2, tz="Europe/Paris")
    columns = {
        "number": [1.5, np.nan],
        "text": ["é", None],
        "object": pd.Series(["a", "b"], dtype=object),
        "mixed": [[1], {"a": 2}],
        "category": pd.Categorical(["b", "a"], ordered=True),
        "nullable": pd.array([1, None]),
        "string": pd.array(["a", None], "string"),
        "day": days,
        "length": pd.to_timedelta([1, None], "s"),
        "month": pd.period_range("2020-01", periods=2, freq="M"),
        "range": pd.interval_range(0, 2),
        "sparse": pd.arrays.SparseArray([0, 1]),
    }
    levels = pd.MultiIndex.from_tuples([("a", 1), ("a", 2)], names=["x", None])
    return [
        pd.DataFrame(columns),
        pd.DataFrame(np.eye(2, dtype="float32"), levels, ["same", "same"]),
        pd.DataFrame({"a": [1, 2], "b": [True, False]}, days),
        pd.DataFrame(),
    ]


def test_tables_come_back_with_their_dtypes_and_labels():
    def train():
        with Run("run") as run:
            for _ in loop(range(1)):
                kept = [*frames(), frames()[0]["day"], pd.Timestamp("2020-01-01"), pd.NA]
        return kept, run.resumed

    train()
    (*tables, series, moment, missing), was_resumed = train()
    assert was_resumed and moment == pd.Timestamp("2020-01-01") and missing is pd.NA
    pd.testing.assert_series_equal(series, frames()[0]["day"])
    for found, expected in zip(tables, frames(), strict=True):
        pd.testing.assert_frame_equal(found, expected, check_index_type=True, check_exact=True)


def test_a_table_that_has_not_changed_is_not_saved(tmp_path):
    table, total = pd.DataFrame({"x": np.ones(100_000), "name": "a"}), 0
    with Run("run"):
        for row in loop(range(3)):
            total += table["x"].iloc[row]
    assert sum(path.stat().st_size for path in tmp_path.glob("run/ckpt-*/*")) < 100_000


def test_another_omegaconf_config_on_a_finished_run_is_refused():
    def train():
        total = 0
        with Run("run"):
            for _ in loop(range(2)):
                total += holder[0].model.rate
        return total

    holder = [OmegaConf.create({"model": {"rate": "${base}"}, "base": 1})]
    assert train() == train() == 2
    holder = [OmegaConf.create({"model": {"rate": "${base}"}, "base": 2})]
    with pytest.raises(ResumeError, match=r"holder\[0\].base was 1 and is 2"):
        train()


def test_a_snapshot_before_the_first_loop_is_whole():
    model = nn.Linear(300, 300)
    before = model.weight.tolist()
    with Run("run") as run:
        run.snapshot("initial")
        for _ in loop(range(2)):
            model.weight.data += 1
    assert resumable.load("run/snapshots/initial").state["model"]["weight"].tolist() == before


def test_a_model_compiled_inside_the_loops_is_warned_of_and_one_compiled_before_is_not():
    def train(directory, compile_at):
        model = nn.Linear(1, 1)
        model = torch.compile(model, backend="eager") if compile_at is None else model
        with Run(directory):
            for step in loop(range(2)):
                model = torch.compile(model, backend="eager") if step == compile_at else model

    with pytest.warns(InexactWarning, match="model was wrapped in a OptimizedModule.*Wrap it before the loops"):
        train("late", 1)
    train("early", None)


@pytest.mark.parametrize("name", [("torch.serialization", "load"), ("torch.utils.collect_env", "run")])
def test_a_checkpoint_may_not_name_what_reaches_the_disk_or_a_shell(name):
    import torch.utils.collect_env

    from resumable._state.codec.catalog import Catalog

    assert Catalog([torch]).find_global("torch.nn.functional", "l1_loss") is nn.functional.l1_loss
    with pytest.raises(ResumeError, match="uses no such function"):
        Catalog([torch]).find_global(*name)
