"""Rows that libraries add to a file, and files that they hold open, through real kills."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import pyarrow.parquet
import pytest

from file_trials import assert_goes_on_exactly, go, kill, write

ROWS = list(range(20))
APPENDERS = {
    "to_csv": ("import pandas", "pandas.DataFrame({'i': [i]}).to_csv('out/rows.csv', mode='a', header=not i)"),
    "a DictWriter that the first row makes": (
        "import csv\nfile, rows = open('out/rows.csv', 'w'), None",
        "rows = rows or csv.DictWriter(file, ['i', 'j'], delimiter=';')\nrows.writerow({'i': i})\nfile.flush()",
    ),
    "savetxt to a held file": ("file = open('out/rows.txt', 'w')", "np.savetxt(file, [i])\nfile.flush()"),
    "savetxt to a reopened file": ("", "with open('out/rows.txt', 'ab') as file:\n    np.savetxt(file, [i])"),
}


@pytest.mark.parametrize("name", APPENDERS)
def test_each_row_is_there_once(name):
    set_up, body = APPENDERS[name]
    write(body, set_up)
    kill(imports="tables")
    assert_goes_on_exactly(imports="tables")


KERAS = """
import keras
logger = keras.callbacks.CSVLogger("out/rows.csv", append={append})
{begin}
"""


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "begun in each step"])
def test_a_keras_csv_logger_has_each_row_once(is_held):
    step = "logger.on_epoch_end(i, {'loss': i / 2})"
    set_up = KERAS.format(append=not is_held, begin="logger.on_train_begin()" * is_held)
    write(step if is_held else f"logger.on_train_begin()\n{step}\nlogger.on_train_end()", set_up)
    kill(imports="tensorflow")
    resumed = go(imports="tensorflow")
    assert (resumed.code, resumed.steps) == (0, 10), resumed.output
    assert Path("job/out/rows.csv").read_text().split() == ["epoch,loss,val_loss", *(f"{i},{i / 2},NA" for i in ROWS)]


def warned_and_refused():
    """Returns the output of the killed launch, and of the refused one."""
    killed = kill(imports="tables", strict=False)
    assert "InexactWarning" in killed.output, killed.output
    refused = go(imports="tables", strict=False)
    assert (refused.code, refused.steps) == (1, 0) and "ResumeError" in refused.output, refused.output
    assert "live iterator" not in killed.output + refused.output
    return killed.output, refused.output


def goes_on(**parts):
    """In a folder of its own, as after a change to the script."""
    write(**parts, folder="mended")
    kill("mended", imports="tables")
    resumed = go("mended", imports="tables")
    assert (resumed.code, resumed.steps) == (0, 10), resumed.output


def rescued(name):
    (path,) = Path("job/run").rglob(f"output-at-*/*{name}")
    return path


SQLITE = """
import sqlite3
def connect():
    connection = sqlite3.connect("out/rows.db", isolation_level=None)
    connection.execute("pragma journal_mode = {mode}")
    connection.execute("create table if not exists rows (i)")
    return connection
"""
INSERT = "execute('insert into rows values (?)', [i])"


def rows_in(database):
    with closing(sqlite3.connect(database)) as connection:
        return [row for (row,) in connection.execute("select i from rows")]


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("is_held", [True, False], ids=["held", "reopened"])
def test_a_database_that_the_loops_write_is_refused_and_keeps_its_rows(mode, is_held):
    body = f"database.{INSERT}" if is_held else "add(i)"
    add = f"def add(i):\n    with contextlib.closing(connect()) as it:\n        it.{INSERT}\n"
    write(body, SQLITE.format(mode=mode) + add + "database = connect()" * is_held)
    warning, _ = warned_and_refused()
    assert "collect the values in a list, and write them after the loops" in warning
    assert rows_in("job/out/rows.db") == ROWS[:14]


def test_rows_that_are_collected_are_written_to_a_database_after_the_loops():
    set_up = SQLITE.format(mode="delete") + "database, values = connect(), []"
    goes_on(body="values.append(i)", set_up=set_up, after=f"for i in values: database.{INSERT}")
    assert rows_in("mended/out/rows.db") == ROWS


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("is_held", [True, False], ids=["held", "reopened"])
def test_a_database_that_is_only_read_is_no_alarm(mode, is_held):
    Path("mended/out").mkdir(parents=True)
    with closing(sqlite3.connect("mended/out/rows.db", isolation_level=None)) as connection:
        connection.executescript(f"pragma journal_mode = {mode}; create table rows (i); insert into rows values (1)")
    read = "def read():\n    with contextlib.closing(connect()) as it:\n        it.execute('select * from rows')\n"
    body = "database.execute('select * from rows').fetchall()" if is_held else "read()"
    goes_on(body=body, set_up=SQLITE.format(mode=mode) + read + "database = connect()" * is_held)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("cursor.execute('select 1').fetchone()", None),
        ("cursor.execute('select 1 union select 2').fetchone()", "cursor is a live iterator"),
        ("i or cursor.execute('begin')", "it has an open transaction"),
        ("cursor.execute('create temp table if not exists seen (i)')", "InexactWarning"),
    ],
)
def test_what_a_connection_holds_outside_its_file_is_warned_of(step, said):
    write(step, SQLITE.format(mode="delete") + "cursor = connect().cursor()")
    output = kill(imports="tables", strict=False).output
    assert said in output if said else "InexactWarning" not in output


def test_an_hdf5_file_that_is_held_is_refused_and_its_output_is_kept():
    write("file[str(i)] = i\nfile.flush()", "import h5py\nfile = h5py.File('out/rows.h5', 'w')")
    _, refusal = warned_and_refused()
    with h5py.File(rescued("rows.h5")) as file:
        assert sorted(map(int, file)) == ROWS[:10]

    assert 'Open it each time that you write, in a `with h5py.File(path, "a")`' in refusal
    goes_on(body='with h5py.File(path, "a") as file:\n    file[str(i)] = i', set_up="import h5py\npath = 'out/rows.h5'")
    with h5py.File("mended/out/rows.h5") as file:
        assert sorted(map(int, file)) == ROWS


def test_a_parquet_file_that_is_held_is_refused_and_its_bytes_are_kept():
    set_up = "import pyarrow, pyarrow.parquet as pq\ndef table(i): return pyarrow.table({'i': [i]})\n"
    write("writer.write(table(i))", f"{set_up}writer = pq.ParquetWriter('out/rows.parquet', table(0).schema)")
    kill("job", at=10, imports="tables", strict=False, RUN="measure")
    at_the_save = Path("job/out/rows.parquet").read_bytes()
    warning, _ = warned_and_refused()
    kept = rescued("rows.parquet").read_bytes()
    assert at_the_save.startswith(kept) and len(kept) > 0.8 * len(at_the_save)

    assert "Write a new file each time, and close it" in warning
    goes_on(body="pq.write_table(table(i), f'out/{i:02}.parquet')", set_up=set_up)
    assert pyarrow.parquet.read_table("mended/out")["i"].to_pylist() == ROWS


@pytest.mark.parametrize(
    ("opened", "step"),
    [
        ("file = gzip.open('out/rows.gz', 'wt')", "print(i, noise(i), file=file)"),
        ("file = gzip.open('out/rows.gz', 'wt')", "print(i, noise(i), file=file, flush=True)"),
        ("file = gzip.open('out/rows.gz', 'wb')", "file.write(f'{i} {noise(i)}\\n'.encode())"),
        ("file = gzip.open('out/rows.gz', 'wt')\nrows = csv.writer(file)", "rows.writerow([i, noise(i)])"),
    ],
    ids=["text", "flushed", "bytes", "csv"],
)
def test_a_gzip_file_that_is_held_goes_on(opened, step):
    set_up = f"import csv, gzip\ndef noise(i): return np.random.default_rng(i).bytes(5000).hex()\n{opened}"
    top = step.replace("(i", "(epoch").replace("[i", "[epoch").replace("{i", "{epoch")
    for folder in ("job", "whole", "plain"):
        write(step, set_up, top, after="file.close()", folder=folder)
    for killed_at in (3, 8, 13, 18):
        kill(at=killed_at)
    resumed = go()
    assert (resumed.code, resumed.steps) == (0, 5), resumed.output
    go("whole"), go("plain", unwrapped=True)
    job, whole, plain = (Path(folder, "out/rows.gz").read_bytes() for folder in ("job", "whole", "plain"))
    assert gzip.decompress(job) == gzip.decompress(plain)
    assert whole[8:] == plain[8:], "saves alone changed the file, whose first bytes hold the time"


def test_a_gzip_file_that_the_script_now_appends_to_is_not_written_over():
    write("print(i, file=file)", "import gzip\nfile = gzip.open('out/rows.gz', os.environ.get('MODE', 'wt'))")
    kill()
    before, refused = Path("job/out/rows.gz").read_bytes(), go(MODE="at")
    assert refused.code == 1 and 'has a gzip file with the mode "w"' in refused.output, refused.output
    assert Path("job/out/rows.gz").read_bytes().startswith(before)


@pytest.mark.parametrize(("module", "mode"), [("gzip", "at"), ("bz2", "wt"), ("lzma", "wt")])
def test_another_compressed_file_that_is_held_is_refused_until_it_is_reopened(module, mode):
    write("print(i, file=file)", f"import {module}\nfile = {module}.open('out/rows', {mode!r})")
    _, refusal = warned_and_refused()

    assert 'Open it inside the loop each time that you write to it, in a `with` and with the mode "at"' in refusal
    goes_on(body=f'with {module}.open("out/rows", "at") as file:\n    print(i, file=file)', set_up=f"import {module}")
    with __import__(module).open("mended/out/rows", "rt") as file:
        assert list(map(int, file)) == ROWS
