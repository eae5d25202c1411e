"""HDF5, LMDB and Polars. Any warning is an error here, so an exact trainer also proves that there is no false alarm."""

import datetime
import json
import os
from functools import partial

import h5py
import lmdb
import numpy as np
import polars as pl
import pytest
from outcomes import assert_warned_and_refused

from harness import Crash
from replaying import assert_exact_through_crashes, attempt, tick
from resumable import ResumeError
from resumable_adapters.polars import PolarsAdapter


@pytest.fixture(autouse=True)
def _data():
    for shard in range(2):
        with h5py.File(f"{shard}.h5", "w") as file:
            file["group/x"] = np.arange(6.0) + 10 * shard
            file.attrs["scale"] = 2
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        for index in range(6):
            transaction.put(b"%d" % index, b"%d" % index**2)
    pl.DataFrame({"X": np.arange(6.0)}).write_parquet("x.parquet")


class Rows:
    """A dataset that opens its store at once, or at its first use."""

    def __init__(self, open_store, read, is_lazy):
        self.open_store, self.read, self.is_open = open_store, read, not is_lazy
        self.store = None if is_lazy else open_store()

    def __getitem__(self, index):
        if not self.is_open:
            self.store, self.is_open = self.open_store(), True
        return self.read(self.store, index)

    def close(self):
        for part in self.store if type(self.store) is tuple else [self.store]:
            if isinstance(part, lmdb.Environment | h5py.File):
                part.close()


def reading(open_store, read, is_lazy, run, loop):
    rows, seen = Rows(open_store, read, is_lazy), []
    try:
        with run:
            for epoch in loop(range(2), "epoch"):
                for index in loop(range(3), "train"):
                    tick()
                    seen.append(rows[3 * epoch + index])
    finally:
        rows.close()
    return seen


def with_transaction(buffers=False, **options):
    environment = lmdb.open("db", **options)
    return environment, environment.begin(buffers=buffers)


def with_cursor():
    environment, transaction = with_transaction(readonly=True)
    return environment, transaction, transaction.cursor()


def get_once(environment, index):
    with environment.begin() as transaction:
        return transaction.get(b"%d" % index)


def get(store, index):
    found = store[1].get(b"%d" % index)
    return type(found).__name__, bytes(found)


def hdf5(mode="r"):
    return h5py.File("0.h5", mode)


def collect(plan, index):
    return plan.slice(index, 1).collect().item()


STORES = {
    "hdf5 file": (hdf5, lambda file, index: file["group/x"][index] * file.attrs["scale"]),
    "hdf5 group": (lambda: hdf5()["group"], lambda group, index: group["x"][index]),
    "hdf5 dataset": (lambda: hdf5()["group/x"], lambda rows, index: rows[index]),
    "hdf5 view": (lambda: hdf5()["group/x"].astype("float32"), lambda rows, index: rows[index]),
    "lmdb environment": (lambda: lmdb.open("db"), get_once),
    "lmdb transaction": (partial(with_transaction, readonly=True, lock=False), get),
    "lmdb buffers": (partial(with_transaction, buffers=True), get),
    "polars frame": (lambda: pl.read_parquet("x.parquet"), lambda frame, index: frame.row(index)),
    "polars series": (lambda: pl.read_parquet("x.parquet")["X"], lambda series, index: series[index]),
    "polars scan": (lambda: pl.scan_parquet("x.parquet").select(pl.col("X") * 2), collect),
    "polars lazy": (lambda: pl.read_parquet("x.parquet").lazy(), collect),
}


@pytest.mark.parametrize("is_lazy", [False, True], ids=["set-up", "lazily"])
@pytest.mark.parametrize("name", STORES)
def test_data_that_is_only_read_resumes_exactly(name, is_lazy):
    assert_exact_through_crashes(partial(reading, *STORES[name], is_lazy))


def test_a_writable_hdf5_file_that_is_only_read_is_no_loss():
    assert_exact_through_crashes(partial(reading, partial(hdf5, "r+"), STORES["hdf5 file"][1], False))


def test_the_shard_that_the_loops_have_moved_on_to_is_opened_again():
    def trainer(run, loop):
        rows, seen = hdf5()["group/x"], []
        with run:
            for index in loop(range(4)):
                tick()
                if index == 1:
                    rows = h5py.File("1.h5")["group/x"]
                seen.append(rows[index])
        return seen

    assert_exact_through_crashes(trainer)
    with pytest.raises(Crash):
        attempt(trainer, "run", 3)
    os.rename("1.h5", "moved.h5")
    with pytest.raises(ResumeError, match=r"had opened 1\.h5.*Put it back"):
        attempt(trainer, "run")


def advance(store, index):
    store[2].next()
    return store[2].item()


def test_a_cursor_goes_on_from_its_record():
    assert_exact_through_crashes(partial(reading, with_cursor, advance, False))


def add_to_hdf5(file, index):
    file["group/x"][0] += 1


def add_to_lmdb(environment, index):
    with environment.begin(write=True) as transaction:
        transaction.put(b"0", transaction.get(b"0") + b"0")


def with_write_transaction():
    environment = lmdb.open("db")
    return environment, environment.begin(write=True)


@pytest.mark.parametrize(
    ("open_store", "step", "said"),
    [
        (partial(hdf5, "r+"), add_to_hdf5, "write to its HDF5 file"),
        (lambda: lmdb.open("db"), add_to_lmdb, "write to its LMDB database"),
        (with_write_transaction, lambda store, index: store[1].put(b"9", b"9"), "open write transaction"),
        (with_cursor, lambda store, index: list(store[2]), "cursor is at no record"),
    ],
)
def test_what_cannot_be_taken_back_is_warned_of_and_refused(open_store, step, said):
    assert_warned_and_refused(partial(reading, open_store, step, False), said, crash_at=4)


def test_a_polars_frame_that_the_loops_change_or_make_comes_back():
    def row(index):
        columns = {"number": [np.random.rand()], "gap": [index or None], "text": [str(index)], "list": [[index]]}
        columns["day"] = [datetime.datetime(2020, 1, index + 1, tzinfo=datetime.UTC)]
        kinds = {"gap": pl.Int16, "text": pl.Enum(list("01234"))}
        return pl.DataFrame(columns, schema_overrides=kinds).with_columns(kind=pl.col("text").cast(pl.Categorical))

    def trainer(run, loop):
        grown, filled, order = row(0), pl.DataFrame({"x": [0.0] * 4}), None
        holder = {"alias": filled}
        with run:
            for index in loop(range(4)):
                tick()
                grown = pl.concat([grown, row(index + 1)], rechunk=False)
                filled[index, "x"] = grown["number"].sum()
                order = grown["number"].sort(descending=True)
        tables = [(it.schema, it.rows(), it.n_chunks("all")) for it in (grown, holder["alias"])]
        return tables, order.to_list(), order.flags

    assert_exact_through_crashes(trainer)


def with_a_function():
    return pl.scan_parquet("x.parquet").select(pl.col("X").map_elements(abs, pl.Float64))


def test_a_plan_with_a_python_function_is_never_pickled():
    assert_exact_through_crashes(partial(reading, with_a_function, collect, False))
    assert_warned_and_refused(partial(reading, with_a_function, collect, True), "made inside the loops", crash_at=4)
    with pytest.raises(ValueError, match="may not hold such a Polars plan"):
        PolarsAdapter().rebuild(["expression", json.dumps({"AnonymousFunction": {}})])
