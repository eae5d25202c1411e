"""Files that libraries write from C go back to the save, as those do that Python writes."""

import pkgutil
import signal
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from file_trials import go, kill, write
from harness import ROOT, TRAINERS, Child, results
from replaying import assert_goes_on_exactly, assert_warned_and_refused, crash, tick
from resumable import Run, loop
from resumable._files.journal.journal import SMALL_BYTES
from resumable_adapters.writers import hearing
from resumable_adapters.writers.table import WRITERS
from trainers import c_writers

#: Only the frameworks are imported before the run. The trainer imports the rest inside its loop.
GROUPS = {
    "torch": ("torch",),
    "tensorflow": ("tf-", "keras"),
    "python": ("numpy", "h5py", "arrow", "pandas", "polars", "xgboost", "lightgbm"),
}


@pytest.mark.parametrize("imports", GROUPS)
def test_what_the_killed_steps_wrote_is_undone(tmp_path, imports):
    names = [name for name in c_writers.WRITERS if name.startswith(GROUPS[imports])]

    def launch(folder, killed_at, **options):
        return Child([TRAINERS / "c_writers.py", killed_at, *names], tmp_path / folder, imports, **options).wait()

    plain = launch("plain", -1, unwrapped=True)
    assert len(results(plain.output)) == len(names), plain.output
    killed = launch("killed", 3)
    assert killed.code == -signal.SIGKILL, killed.output
    resumed = launch("killed", -1)
    assert results(resumed.output) == results(plain.output), resumed.output
    assert "doing step 2" in resumed.output and "doing step 1" not in resumed.output


def test_each_writer_is_in_a_group():
    assert all(name.startswith(sum(GROUPS.values(), ())) for name in c_writers.WRITERS)


def test_each_module_of_the_table_has_its_entry_point():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["resumable.writers"]
    assert list(points) == list(WRITERS)


def test_the_table_imports_no_library():
    code = f"import sys, resumable_adapters.writers; assert not set(sys.modules) & {set(WRITERS)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_stays_wrapped_after_a_run():
    import h5py

    stock = h5py.File.__init__
    with Run("run", bar="none"):
        for _ in loop(range(1)):
            assert pkgutil.resolve_name("h5py.File.__init__") is not stock
    assert h5py.File.__init__ is stock


def test_a_writer_that_a_library_no_longer_has_is_told_of(monkeypatch, caplog):
    import pyarrow.csv

    monkeypatch.delattr(pyarrow.csv, "write_csv")
    with hearing("pyarrow.csv"):
        assert "will not undo what pyarrow.csv.write_csv writes" in caplog.text


def large(step):
    return np.full(SMALL_BYTES // 8 + 1, step)


def bound_before_the_run(library):
    if library == "torch":
        from torch import load, save, tensor

        return lambda values, path: save(tensor(values), path), lambda path: int(load(path)[0])
    from safetensors.numpy import load_file, save_file

    return lambda values, path: save_file({"x": values}, path), lambda path: int(load_file(path)["x"][0])


@pytest.mark.parametrize("library", ["torch", "safetensors"])
def test_a_large_file_comes_back_through_a_name_that_was_bound_before_the_run(library):
    save, load = bound_before_the_run(library)

    def trainer(run, loop):
        seen = []
        with run:
            for step in loop(range(4)):
                seen.append(load("model") if step else None)
                save(large(step), "model")
                tick()
        return seen

    crash(trainer, "run", 2)
    assert_goes_on_exactly(trainer, "run", 2)


def test_a_large_file_stays_if_its_writer_fails_before_it_opens_it():
    import h5py

    large(1).tofile("taken.h5")
    with Run("run", bar="none"):
        for _ in loop(range(1)):
            with pytest.raises(FileExistsError):
                h5py.File("taken.h5", "x")
            assert Path("taken.h5").read_bytes() == large(1).tobytes()


def test_save_pretrained_is_undone():
    import torch
    from transformers import BertConfig, BertModel

    def trainer(run, loop):
        sizes = {"vocab_size": 4, "hidden_size": 2, "intermediate_size": 2}
        model, seen = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)), []
        with run:
            for step in loop(range(3)):
                seen.append(Path("model/model.safetensors").read_bytes() if step else None)
                with torch.no_grad():
                    model.pooler.dense.bias += 1
                model.save_pretrained("model")
                tick()
        return seen

    crash(trainer, "run", 1)
    assert_goes_on_exactly(trainer, "run", 1)


def test_an_arrow_dataset_is_refused_until_its_files_are_named_after_the_step():
    import pyarrow.parquet

    def trainer(is_named, run, loop):
        with run:
            for step in loop(range(5)):
                name = {"basename_template": f"{step}-{{i}}.parquet"} if is_named else {}
                pyarrow.parquet.write_to_dataset(pyarrow.table({"step": [step]}), f"rows-{is_named}", **name)
                tick()
        return pyarrow.parquet.read_table(f"rows-{is_named}").to_pydict()

    assert_warned_and_refused(partial(trainer, False), 'as with basename_template=f"{step}-{{i}}.parquet"')
    crash(partial(trainer, True), "run", 3)
    assert_goes_on_exactly(partial(trainer, True), "run", 3)


MANAGER = """
import tensorflow as tf
weight = tf.Variable(0.0)
checkpoint = tf.train.Checkpoint(weight=weight)
manager = tf.train.CheckpointManager(checkpoint, "out", max_to_keep=2)
checkpoint.restore(manager.latest_checkpoint)
"""


def test_a_checkpoint_manager_finds_the_files_that_it_had_at_the_save():
    step = """
    with open("seen.txt", "a") as file:
        print(sorted(os.listdir("out")), manager.checkpoints, manager.latest_checkpoint, file=file)
        for it in manager.checkpoints:
            print(tf.train.load_variable(it, "weight/.ATTRIBUTES/VARIABLE_VALUE"), file=file)
    weight.assign_add(1)
    manager.save()
    """
    for folder in ("job", "plain"):
        write(step, MANAGER, folder=folder)
    go("plain", unwrapped=True, imports="tensorflow")
    kill(imports="tensorflow")
    resumed = go(imports="tensorflow")
    assert (resumed.code, resumed.steps) == (0, 10), resumed.output
    assert Path("job/seen.txt").read_text() == Path("plain/seen.txt").read_text()
