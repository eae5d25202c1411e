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

from harness import Crash
from replaying import (
    assert_exact_through_crashes,
    assert_goes_on_exactly,
    assert_warned_and_refused,
    attempt,
    crash,
    refusal_of,
    tick,
)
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


@pytest.fixture
def _with_slow_restarts(monkeypatch):
    """HDF5 gives a file a new time as it opens it. Right after a crash that would pass for the job's last write."""
    monkeypatch.setattr("resumable._files.undoing.plan.GRACE", -(10**9))


@pytest.mark.usefixtures("_with_slow_restarts")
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
    os.rename("moved.h5", "1.h5")
    assert_goes_on_exactly(trainer, "run", 3)


def test_a_database_that_the_loops_had_opened_is_put_back():
    trainer = partial(reading, *STORES["lmdb environment"], True)
    crash(trainer, "run", 3)
    os.rename("db", "moved")
    refusal_of(trainer, "run", "had opened db.*Put it back")
    os.rename("moved", "db")
    assert_goes_on_exactly(trainer, "run", 3)


def advance(store, index):
    store[2].next()
    return store[2].item()


def test_a_cursor_goes_on_from_its_record():
    assert_exact_through_crashes(partial(reading, with_cursor, advance, False))


def test_the_record_that_a_cursor_was_at_is_put_back():
    trainer = partial(reading, with_cursor, advance, False)
    crash(trainer, "run", 3)
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        value = transaction.pop(b"2")
    refusal_of(trainer, "run", "was at the key b'2', which is gone. Put the database back")
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"2", value)
    assert_goes_on_exactly(trainer, "run", 3)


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
        (with_write_transaction, lambda store, index: store[1].put(b"9", b"9"), "open write transaction.*Collect the"),
        (with_cursor, lambda store, index: list(store[2]), "cursor is at no record"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is written by code in C")  # the journal of files sees it too
def test_what_cannot_be_taken_back_is_warned_of_and_refused(open_store, step, said):
    assert_warned_and_refused(partial(reading, open_store, step, False), said, crash_at=4)


def test_a_cursor_that_has_run_off_the_end_is_set_to_its_first_record():
    def read_all(store, index):
        records = list(store[2])
        store[2].first()
        return records

    assert_exact_through_crashes(partial(reading, with_cursor, read_all, False))


def test_an_hdf5_file_with_another_driver_is_opened_for_reading():
    def with_mode(mode):
        return partial(reading, partial(h5py.File, "0.h5", mode, driver="core"), STORES["hdf5 file"][1], False)

    assert_warned_and_refused(with_mode("r+"), "with the driver 'core'. Open it with mode='r'")
    assert_exact_through_crashes(with_mode("r"))


@pytest.mark.usefixtures("_with_slow_restarts")
def test_what_is_collected_is_written_after_the_loops():
    def trainer(run, loop):
        values, records = [], {}
        with h5py.File("out.h5", "w") as file, lmdb.open("db") as environment, run:
            for index in loop(range(4)):
                tick()
                values.append(np.random.rand())
                records[b"%d" % index] = np.random.bytes(2)
            file["values"] = values
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(records.items())
            return file["values"][:].tolist(), [get_once(environment, index) for index in range(4)]

    assert_exact_through_crashes(trainer)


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
