"""The files that the loops write end as if the job had never stopped."""

import io
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import resumable
from file_trials import assert_goes_on_exactly, assert_refused, go, kill, tree, write
from generated.file_deeds import trial
from harness import wait_until
from replaying import printed_ignore
from resumable._files.hearing import taps, threads
from resumable._files.journal import outputs
from resumable._files.journal.journal import SMALL_BYTES

APPEND = "with open('out/log.csv', 'a') as file:\n    print(i, file=file)"
BEST = "np.save(f'out/best-{i}.npy', i)\nif last:\n    os.remove(last)\nlast = f'out/best-{i}.npy'"
SCRIPTS = {
    "only the best is kept": {"set_up": "last = None", "body": BEST},
    "a folder for each step": {"body": "os.mkdir(f'out/{i}')"},
    "skipped if it exists": {
        "set_up": "made = 0",
        "body": "if not os.path.exists(f'out/{i}'):\n    made += 1\n    Path(f'out/{i}').write_text(str(made))",
    },
    "read and rewritten": {
        "set_up": "path = Path('out/all.json')\nif not path.exists():\n    path.write_text('[]')",
        "body": "path.write_text(json.dumps([*json.loads(path.read_text()), i]))",
    },
    "a header in every launch": {"set_up": "Path('out/log.csv').write_text('step\\n')", "body": APPEND},
    "a header appended in every launch": {
        "set_up": "log = open('out/log.csv', 'a')\nlog.write('step\\n')",
        "body": "print(i, file=log)",
        "after": "log.close()",
    },
    "logging that empties its file": {
        "set_up": "log = logging.getLogger('train')\nlog.addHandler(logging.FileHandler('out/train.log', 'w'))",
        "top": "log.error('epoch %d', epoch)",
        "body": "log.error('step %d', i)",
    },
    "logging that rotates": {
        "set_up": "import logging.handlers\nlog = logging.getLogger('train')\n"
        "log.addHandler(logging.handlers.RotatingFileHandler('out/train.log', maxBytes=20, backupCount=2))",
        "body": "log.error('step %d', i)",
    },
    "logging that opens its file at the first record": {
        "set_up": "log = logging.getLogger('train')\nlog.addHandler(logging.FileHandler('out/log', 'w', delay=True))",
        "body": "log.error('step %d', i)",
    },
    "logging that buffers": {
        "set_up": "import logging.handlers as it\nlog = logging.getLogger('train')\n"
        "log.addHandler(it.MemoryHandler(4, 99, logging.FileHandler('out/train.log')))",
        "body": "log.error('step %d', i)",
        "after": "logging.shutdown()",
    },
    "prints that go to a file": {
        "set_up": "sys.stdout = open('out/train.log', 'w')",
        "body": "print(i)",
        "after": "sys.stdout.flush()",
    },
    "a log that is synced": {
        "set_up": "log = open('out/log.csv', 'a')",
        "body": "print(i, file=log, flush=True)\nos.fsync(log.fileno())",
    },
    "open bound early": {
        "set_up": "import bz2",
        "body": "with bz2.open('out/log.bz2', 'at') as file:\n    print(i, file=file)",
    },
    "a child that writes to our file": {
        "body": "with open('out/log.txt', 'a') as file:\n    subprocess.run(['echo', str(i)], stdout=file)"
    },
    "a child that appends to a LogFile": {
        "set_up": "log = resumable.LogFile('out/log.txt')",
        "body": "os.system(f'echo {i} >> {os.fspath(log)}')",
    },
    "a folder that set-up empties": {
        "set_up": "shutil.rmtree('out')\nos.mkdir('out')",
        "body": f"np.save(f'out/{{i}}.npy', i)\n{APPEND}",
    },
    "a queue that set-up fills": {
        "set_up": "for n in range(20):\n    Path(f'out/{n}.todo').write_text(str(n))",
        "body": "os.remove(f'out/{i}.todo')",
    },
    "the top of the epoch makes and removes": {
        "top": "os.mkdir(f'out/{epoch}')\nif epoch:\n    os.remove('out/0/9')\nopen(f'out/{epoch}/log', 'x').close()",
        "body": "Path(f'out/{epoch}/{i}').touch()\n"
        "with open(f'out/{epoch}/log', 'a') as file:\n    print(i, file=file)",
    },
    "a child at the top of the epoch clears its folder": {
        "top": "os.system(f'rm -rf out/{epoch}; mkdir out/{epoch}')",
        "body": "Path(f'out/{epoch}/{i}').write_text(str(i))\nprint(i, file=open(f'out/{epoch}/log', 'a'), flush=True)",
    },
    "a pool that is waited for": {
        "set_up": "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)",
        "body": "pool.submit(os.mkdir, f'out/{i}').result()",
    },
    "a large file that is written over": {
        "set_up": "sizes = []",
        "body": "sizes.append(i and os.path.getsize('out/big'))\n"
        f"Path('out/big').write_bytes(bytes({SMALL_BYTES} + i + 1))",
        "after": "Path('out/sizes').write_text(str(sizes))",
    },
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_files_end_as_in_the_unbroken_run(name):
    write(**SCRIPTS[name])
    kill(at=8)
    kill(at=17)
    assert_goes_on_exactly(steps=5)


@pytest.mark.parametrize("name", ["only the best is kept", "a header appended in every launch", "read and rewritten"])
def test_a_kill_before_the_first_save_is_undone_too(name):
    write(**SCRIPTS[name])
    kill(at=3)
    assert "back to the start" in assert_goes_on_exactly(steps=20).output


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_random_deeds_and_two_kills_anywhere(tmp_path, seed, is_shared):
    fault, skipped = trial(seed, tmp_path, is_shared)
    assert fault is None
    assert skipped or seed not in (2, 3)


def test_what_is_undone_is_set_aside_and_told_in_one_line():
    write(f"{APPEND}\nPath(f'out/{{i}}.txt').write_text(str(i))")
    kill(at=11)
    (line,) = [it for it in assert_goes_on_exactly().output.splitlines() if "back to the save" in it]
    assert line.endswith("is in run/set-aside/files-1") and "out/11.txt" in line
    kept = tree("job/run/set-aside/files-1/out")
    assert kept == {"10.txt~": b"10", "11.txt~": b"11", "log.csv~": "".join(f"{i}\n" for i in range(12)).encode()}


def test_a_large_file_that_is_removed_is_kept_by_a_link_and_keeps_its_mode():
    Path("job/out").mkdir(parents=True)
    (big := Path("job/out/big")).write_bytes(bytes(SMALL_BYTES + 1))
    big.chmod(0o640)
    os.utime(big, (1e9, 1e9))
    before = big.stat()
    write("if i == 12:\n    os.remove('out/big')")
    kill()
    kill(at=11)
    assert (big.stat().st_ino, big.stat().st_mode, big.stat().st_size) == (
        before.st_ino,
        before.st_mode,
        before.st_size,
    )


def test_the_journal_does_not_grow_with_the_run():
    def entries():
        return sum(path.stat().st_size for path in Path("run/resumable-journal").rglob("entries"))

    sizes = []
    with resumable.Run("run", bar="none", background=False, keep=1, ignore="sizes"):
        for epoch in resumable.loop(range(1), "epoch"):
            for step in resumable.loop(range(100, 100 + 3 * outputs.MOST_FILES), "train", save_every=500):
                Path(f"{step:04}").touch()
                sizes += [entries()] if step % 500 == 599 - 500 else []
    assert len(sizes) == 6 and max(sizes) < 1.2 * sizes[0]
    assert len(list(Path("run/resumable-journal").rglob("*"))) < outputs.MOST_FILES + 20


def test_a_run_that_writes_nothing_has_no_journal():
    write("pass")
    assert go().code == 0
    assert not Path("job/run/resumable-journal").exists()


def test_nothing_is_left_behind():
    stock = os.write, os.mkdir
    with open("log.txt", "w") as log:
        with resumable.Run("run", bar="none"):
            for step in resumable.loop(range(2)):
                print(step, file=log)
                assert taps.tap_of(log.buffer.raw) is not None
        assert vars(log.buffer.raw) == {"name": "log.txt"}
    assert (os.write, os.mkdir) == stock
    assert not [it for it in threading.enumerate() if it.name == "resumable-journal"]


def test_a_file_object_is_the_one_that_python_makes():
    with resumable.Run("run", bar="none"):
        for _ in resumable.loop(range(1)):
            with open("data", "w+b", buffering=0) as file:
                assert type(file) is io.FileIO and taps.tap_of(file) is not None
                assert (file.write(b"abcd"), file.write(b""), file.truncate(2)) == (4, 0, 2)
                with pytest.raises(TypeError):
                    file.write("text")
            with pytest.raises(ValueError):
                file.write(b"closed")
            with pytest.raises(FileNotFoundError):
                open("no/such/folder", "w")
            with pytest.raises(ValueError):
                open("a\0b", "w")
    assert Path("data").read_bytes() == b"ab"


def test_an_idle_worker_is_told_from_a_busy_one():
    def is_idle(thread):
        return threads._is_idle(sys._current_frames()[thread.ident])

    jobs, release = queue.Queue(), threading.Event()
    (waiter := threading.Thread(target=jobs.get, daemon=True)).start()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        wait_until(lambda: is_idle(waiter) and is_idle(worker))
        pool.submit(release.wait)
        try:
            wait_until(lambda: not is_idle(worker), seconds=5)
        finally:
            release.set()
    jobs.put(None)
    waiter.join()


def test_a_thread_that_writes_an_earlier_step_after_the_save_loses_nothing():
    set_up = "def save(i):\n    time.sleep(0.2 * (i == 9))\n    Path(f'out/{i}').write_text(str(i))"
    body = "threading.Thread(target=save, args=[i]).start()\ntime.sleep(0.4 * (i == 12))"
    write(body, set_up, after="time.sleep(0.3)")
    kill()
    assert_goes_on_exactly()


@pytest.mark.parametrize("name", ["'out/log.csv'", "'out'", "'*/*.csv'", "Path('out/log.csv')", "'~/out/log.csv'"])
def test_ignore_can_name_a_path(name):
    write(APPEND, options=f"ignore=[{name}]")
    home = str(Path("job").absolute())
    kill(HOME=home)
    assert go(HOME=home).steps == 10
    assert Path("job/out/log.csv").read_text().split().count("13") == 2


def test_a_variable_is_not_taken_for_the_folder_of_that_name():
    write(f"out += 1\n{APPEND}", "out = 0", options="ignore='out'")
    kill()
    assert_goes_on_exactly()


@pytest.mark.parametrize("folder", ["os.environ['TMPDIR']", "os.environ['MY_CACHE_DIR']", "'.cache'", "'other'"])
def test_caches_temporary_folders_and_other_runs_are_left_alone(folder):
    env = {"TMPDIR": str(Path("job/tmp").absolute()), "MY_CACHE_DIR": str(Path("job/mine").absolute())}
    write(f"Path({folder}, f'note {{i}}').touch()", "import tempfile\ntempfile.tempdir = None")
    for name in ("tmp", "mine", ".cache"):
        Path("job", name).mkdir()
    kill(at=0, RUN="other", **env)
    kill(**env)
    kill(at=10, **env)
    assert len(list(Path("job").glob("*/note 13"))) == 1


def test_what_the_shell_redirects_is_left_alone():
    write("print('row', i, flush=True)")
    script = f'DIE=13 "{sys.executable}" train.py >> all.txt; "{sys.executable}" train.py >> all.txt'
    subprocess.run(script, shell=True, cwd="job", check=True)
    assert Path("job/all.txt").read_text().count("row 13") == 2


SKIPS = "done = Path('out/log.csv').read_text().split() if os.path.exists('out/log.csv') else []"


def test_a_script_that_skips_its_own_output_keeps_it_without_a_checkpoint():
    write("if str(i) not in done:\n    print(i, file=open('out/log.csv', 'a'), flush=True)", SKIPS)
    kill(at=3)
    assert_goes_on_exactly(steps=20)


def test_a_script_that_skips_its_own_output_is_refused_with_a_remedy():
    write("if str(i) not in done:\n    print(i, file=open('out/log.csv', 'a'), flush=True)", SKIPS)
    kill()
    said = assert_refused("as if set-up code had read it")
    assert_goes_on_exactly(OPTIONS=repr({"ignore": printed_ignore(said)}))


def test_a_database_is_told_of_and_refused():
    set_up = "import sqlite3\ndef add(i):\n    with contextlib.closing(sqlite3.connect('out/rows.db')) as db, db:\n"
    write(
        "add(i)",
        set_up + "        db.execute('create table if not exists t(i)').execute('insert into t values (?)', [i])",
    )
    assert "out/rows.db is written by code in C" in kill(strict=False).output
    said = assert_refused("out/rows.db has been written by code in C")
    assert go(OPTIONS=repr({"ignore": printed_ignore(said)})).steps == 10


def test_too_many_files_in_a_folder_that_set_up_empties_are_refused():
    set_up = "shutil.rmtree('out')\nos.mkdir('out')\nlog = open('out/log', 'w')"
    body = f"for n in range({outputs.MOST_FILES // 8}):\n    Path(f'out/{{i}}-{{n}}').touch()"
    write(f"{body}\nprint(i, file=log)", set_up)
    kill()
    assert "out has been emptied as the script started" in go().output


def test_outputs_that_an_earlier_launch_has_cleared_come_back():
    set_up = (
        "for path in Path('out').iterdir():\n    path.unlink()\nos.environ.get('EARLY') and os.kill(os.getpid(), 9)"
    )
    write("Path(f'out/{i}').write_text(str(i))", set_up)
    kill()
    kill(EARLY="1")
    time.sleep(0.1)
    assert_goes_on_exactly()


def test_files_that_the_user_has_deleted_stay_deleted():
    write("Path(f'out/{i}').touch()")
    kill(at=14)
    kill(at=10)
    os.remove("job/out/3")
    time.sleep(0.1)  # a process knows its own start only roughly
    assert go().steps == 10
    assert not Path("job/out/3").exists()


def test_a_journal_that_cannot_be_written_ends_no_job_and_is_refused():
    set_up = """
        from resumable._files.journal.journal import Journal
        def full(*_):
            raise OSError(28, "No space left on device")
    """
    write(f"if i == 11 and os.environ.get('DIE'):\n    setattr(Journal, 'add', full)\n{APPEND}", set_up)
    assert "could not write to" in kill().output
    assert_refused("cannot be undone")
    assert go(RESUMABLE_ALLOW_INEXACT="1", strict=False).steps == 10


def test_a_rollback_takes_the_files_back_too():
    write(f"{BEST}\n{APPEND}", "last = None")
    kill(at=17)
    subprocess.run([sys.executable, "-m", "resumable", "rollback", "run", "ckpt-00000001"], cwd="job", check=True)
    assert_goes_on_exactly(steps=15)


TWO_PHASES = """
import os, shutil, resumable
from pathlib import Path
shutil.rmtree("out", ignore_errors=True)
os.mkdir("out")
log = open("out/log", "w", buffering=1)
def train(phase):
    with resumable.Run(phase, bar="none", background=False):
        for i in resumable.loop(range(12), save_every=5):
            print(phase, i, file=log)
            Path(f"out/{phase}-{i}").write_text(str(i))
            os.write(1, b"<step>")
            if os.environ.get("DIE") == f"{phase} {i}":
                os.kill(os.getpid(), 9)
train("first")
train("second")
"""


def test_two_runs_in_a_row_share_a_log_and_a_folder_that_set_up_clears():
    Path("job").mkdir()
    Path("job/train.py").write_text(TWO_PHASES)
    kill(at="second 11")
    assert_goes_on_exactly(steps=2)


def test_a_kill_just_after_the_journal_is_begun_anew_repeats_no_header():
    set_up = """
        log = open('out/log', 'a', buffering=1)
        log.write('header\\n')
        if 'DIE_IN_RESUME' in os.environ:
            from resumable._files.hearing.recorder import Recorder
            Recorder.forget_the_replay = lambda self: os.kill(os.getpid(), 9)
    """
    write("print(i, file=log)", set_up)
    kill(at=2)
    kill(DIE_IN_RESUME="1")
    assert_goes_on_exactly(steps=20)


def test_a_file_that_another_thread_closes_during_a_save_does_not_end_the_job():
    set_up = """
        from resumable._files.hearing import taps
        class ClosedJustNow(taps.Tap):
            descriptor = 999
        def open_taps(stock=taps.open_taps):
            with open('/dev/null', 'wb', buffering=0) as file:
                return [*stock(), taps.Tap(file, print, print), ClosedJustNow(file, print, print)]
        taps.open_taps = open_taps
    """
    write("Path(f'out/{i}').write_text(str(i))", set_up)
    child = go()
    assert (child.code, child.steps) == (0, 20), child.output


def test_a_file_may_be_closed_in_the_journals_own_thread_as_that_starts(monkeypatch):
    """The collector may run a finalizer there, before `Thread.start` has returned."""
    start, closed = threading.Thread.start, threading.Event()

    def write_and_close():
        Path("other").write_text("text")
        closed.set()

    def start_after_a_finalizer(thread):
        if thread.name == "resumable-journal":
            start(threading.Thread(target=write_and_close))
            assert closed.wait(10)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_after_a_finalizer)
    with resumable.Run("run", discover=False):
        for _ in resumable.loop(range(2)):
            Path("output").write_text("text")
    assert closed.is_set()


def test_opening_files_does_not_fail_a_thread_that_builds_tuples():
    """To find a new file object, the library looks through the collector's lists."""
    is_done, errors = threading.Event(), []

    def build():
        try:
            while not is_done.is_set():
                tuple(number for number in range(500))
        except SystemError as error:
            errors.append(error)

    interval, builder = sys.getswitchinterval(), threading.Thread(target=build)
    sys.setswitchinterval(1e-6)
    builder.start()
    try:
        with resumable.Run("run", discover=False):
            for step in resumable.loop(range(500)):
                Path("output").write_text(str(step))
    finally:
        is_done.set()
        builder.join()
        sys.setswitchinterval(interval)
    assert not errors
