"""A seeded program that does random things to files, and a trial that kills it twice at any call into the system."""

import gzip
import hashlib
import io
import json
import logging
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from contextlib import nullcontext, redirect_stderr
from functools import cache
from pathlib import Path

import numpy as np

import resumable
from resumable._files.journal.journal import SMALL_BYTES
from resumable._files.undoing import undoing

EPOCHS, STEPS = 3, 6
REFUSED = -1
SHARED = ("out/shared-held.csv", "out/shared-reopened.csv")


class Deeds:
    """Each method does one thing below `out`. Most choose by what is on the disk, so a wrong state spreads."""

    def __init__(self, seed, is_shared):
        self.random, self.count, self.seen = random.Random(seed), 0, ""
        self.last_best = self.last_note = None
        self.is_shared = is_shared
        self.held = open("out/held.log", self.random.choice("wa"), buffering=self.random.choice([-1, 1]))
        self.held.write("a header, in every launch\n")
        self.shared = open(SHARED[0], "a", buffering=1) if is_shared else None
        self.logger = logging.getLogger("deeds")
        self.logger.setLevel(logging.INFO)
        self.logger.propagate = False
        self.logger.addHandler(logging.FileHandler("out/logging.log", self.random.choice("wa")))
        Path("out/reset.json").write_text("[]")
        Path("out/table.csv").write_text("step,value\n")

    def data(self):
        self.count += 1
        return f"{self.count} {self.random.random()} {self.seen}\n" * self.random.choice([1, 1, 3, 400])

    def find(self, is_wanted):
        found = sorted(path for path in Path("out/tree").rglob("*") if is_wanted(path))
        return self.random.choice(found) if found else None

    def file(self):
        return self.find(lambda path: path.is_file() and not path.is_symlink())

    def folder(self):
        return self.find(lambda path: path.is_dir() and not path.is_symlink())

    def new(self):
        self.count += 1
        return (self.random.choice([None, self.folder()]) or Path("out/tree")) / f"name é {self.count}"

    def do_create(self):
        with open(self.new(), "x") as file:
            file.write(self.data())

    def do_rewrite(self):
        (self.file() or self.new()).write_text(self.data())

    def do_append(self):
        with open(self.file() or self.new(), "a") as file:
            file.write(self.data())

    def do_append_by_descriptor(self):
        descriptor = os.open(self.file() or self.new(), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, self.data().encode())
        os.close(descriptor)

    def do_edit(self):
        if path := self.file():
            with open(path, "r+b") as file:
                file.seek(self.random.randrange(path.stat().st_size + 1))
                file.write(self.data().encode()[:50])

    def do_truncate(self):
        if path := self.file():
            os.truncate(path, path.stat().st_size // 2)

    def do_remove(self):
        if path := self.find(lambda path: path.is_symlink() or path.is_file()):
            path.unlink()

    def do_rename(self):
        if path := self.file():
            path.replace(self.random.choice([self.file(), self.new()]))

    def do_replace_atomically(self):
        target = self.file() or self.new()
        descriptor, name = tempfile.mkstemp(dir=self.random.choice([target.parent, "out"]))
        with os.fdopen(descriptor, "w") as file:
            file.write(self.data())
            file.flush()
            os.fsync(file.fileno())
        os.replace(name, target)

    def do_copy(self):
        if path := self.file():
            self.random.choice([shutil.copy2, shutil.copyfile])(path, self.new())

    def do_make_folder(self):
        os.mkdir(self.new())

    def do_remove_folder(self):
        if path := self.folder():
            shutil.rmtree(path)

    def do_rename_folder(self):
        if path := self.folder():
            self.count += 1
            path.rename(f"out/tree/moved {self.count}")

    def do_link(self):
        self.new().symlink_to(f"target {self.count}")

    def do_read(self):
        if path := self.file():
            self.seen = hashlib.sha1(path.read_bytes() + self.seen.encode()).hexdigest()[:8]

    def do_numpy(self):
        with open(self.file() or self.new(), self.random.choice(["wb", "ab"])) as file:
            np.save(file, np.full(self.random.choice([3, 3000]), self.random.random()))

    def do_large(self):
        if self.random.random() < 0.15:
            Path("out/tree/large").write_bytes(self.data().encode().ljust(SMALL_BYTES + 1))

    def do_gzip(self):
        with gzip.GzipFile("out/log.gz", "ab", mtime=0) as file:
            file.write(self.data().encode())

    def do_zip(self):
        with zipfile.ZipFile("out/all.zip", "a") as archive:
            archive.writestr(zipfile.ZipInfo(f"member {self.count}"), self.data())

    def do_logs(self):
        self.held.write(self.data())
        self.logger.info("at %d", self.count)
        with open("out/table.csv", "a") as file:
            np.savetxt(file, [[self.count, self.random.random()]])

    def do_reset_file(self):
        path = Path("out/reset.json")
        path.write_text(json.dumps([*json.loads(path.read_text()), self.count]))

    def do_in_a_thread(self):
        worker = threading.Thread(target=self.new().write_text, args=[self.data()])
        worker.start()
        worker.join()

    def step(self):
        for _ in range(self.random.randint(1, 4)):
            getattr(self, self.random.choice([name for name in vars(Deeds) if name.startswith("do_")]))()
        if self.is_shared:
            self.shared.write(f"ours {self.count} {self.random.random()}\n")
            with open(SHARED[1], "a") as file:
                file.write(f"ours {self.count} {self.random.random()}\n")

    def begin_epoch(self, epoch):
        """A replay runs this again."""
        os.mkdir(f"out/epoch {epoch}")
        Path(f"out/epoch {epoch}/steps.txt").write_text("begun\n")
        if self.last_note:
            self.seen = Path(self.last_note).read_text()[:4]
            os.remove(self.last_note)
        self.last_note = f"out/note {epoch}"
        with open(self.last_note, "x") as file:
            file.write(self.data())

    def keep_best(self, epoch):
        """And this, on the way to the second inner loop."""
        if self.last_best:
            os.rename(self.last_best, f"out/epoch {epoch}/earlier best")
        self.last_best = f"out/best {epoch}"
        Path(self.last_best).write_text(self.data())


def program(seed, is_shared, is_wrapped, on_step):
    choice = random.Random(seed)
    options = {
        "bar": "none",
        "background": choice.random() < 0.5,
        "keep": choice.choice([1, 3]),
        "ignore": ["on_step", "killer"],
    }
    every = choice.choice([3, 4, 7])
    if choice.random() < 0.15 and not is_shared:
        shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out/tree", exist_ok=True)
    deeds = Deeds(seed, is_shared)
    loop = resumable.loop if is_wrapped else lambda items, *_, **__: items
    with resumable.Run("run", **options) if is_wrapped else nullcontext():
        for epoch in loop(range(EPOCHS), "epoch"):
            deeds.begin_epoch(epoch)
            for step in loop(range(STEPS), "train", save_every=every):
                deeds.step()
                with open(f"out/epoch {epoch}/steps.txt", "a") as file:
                    print(step, file=file)
                on_step()
            deeds.keep_best(epoch)
            for _ in loop(range(2), "valid", save_every=3):
                deeds.step()
    for file in filter(None, (deeds.held, deeds.shared)):
        file.close()


class Killer:
    """Kills the process at its `calls`th call into the system after `steps` steps. A write counts twice."""

    def __init__(self, steps, calls):
        self.steps, self.calls = steps, calls
        sys.addaudithook(self.hear)
        os.write, undoing.write_all = self.around(os.write), self.around(undoing.write_all)

    def hear(self, event, arguments):
        if event == "open" or event.startswith(("os.", "fcntl.")):
            self.count()

    def around(self, write):
        def counted(*arguments):
            self.count()
            result = write(*arguments)
            self.count()
            return result

        return counted

    def count(self):
        self.calls -= self.steps <= 0
        if not self.calls:
            os.kill(os.getpid(), signal.SIGKILL)


@cache
def _warm_up():
    """Each child would load the same modules and plug-ins."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()), resumable.Run(folder, bar="none"):
        for _ in resumable.loop(range(1)):
            pass


def launch(folder, seed, is_shared=False, is_wrapped=True, kill_at=None):
    """In a forked child. Returns what it said, and how many steps it did."""
    _warm_up()
    said, steps = folder / "said", os.pipe()
    if not (child := os.fork()):
        try:
            os.chdir(folder)
            os.dup2(os.open(said, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            sys.stderr = open(2, "w", buffering=1)
            logging.getLogger().handlers.clear()
            warnings.resetwarnings()
            warnings.showwarning = lambda message, kind, *_: print(kind.__name__, message, file=sys.stderr)
            os.fsync = lambda descriptor: None  # only a power cut needs it
            killer = Killer(*kill_at or (0, -1))

            def on_step():
                os.write(steps[1], b".")
                killer.steps -= 1

            program(seed, is_shared, is_wrapped, on_step)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(steps[1])
    with open(steps[0]) as pipe:
        done = len(pipe.read())
    os.waitpid(child, 0)
    return said.read_text(), done


def tree(folder):
    found = {}
    for path in (folder / "out").rglob("*"):
        is_file = path.is_file() and not path.is_symlink()
        content = path.read_bytes() if is_file else os.readlink(path) if path.is_symlink() else None
        found[path.relative_to(folder).as_posix()] = content
    return found


def _prepare(folder, seed):
    """Files that were there before the run."""
    (folder / "out/tree/old").mkdir(parents=True)
    for number in range(3):
        (path := folder / f"out/tree/old/file {number}").write_text(f"old {seed} {number}\n")
        os.utime(path, (1e9, 1e9))
    for name in SHARED:
        (folder / name).write_text("a header\n")
    return folder


class OtherJob:
    """Appends numbered rows to the shared files: beside each launch, and between them. It is a thread of the parent."""

    def __init__(self, folder):
        self.folder, self.rows = folder, []

    def write(self):
        self.rows.append(f"theirs {len(self.rows)}\n")
        for name in SHARED:
            with open(self.folder / name, "a") as file:
                file.write(self.rows[-1])

    def beside(self, deed):
        """From a process of its own, which writes a row every few milliseconds."""
        stop, counted = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.close(stop[1])
            os.set_blocking(stop[0], False)
            while True:
                self.write()
                time.sleep(0.003)
                try:
                    os.read(stop[0], 1)
                except BlockingIOError:
                    continue
                os.write(counted[1], b"%d" % len(self.rows))
                os._exit(0)
        try:
            return deed()
        finally:
            os.write(stop[1], b".")
            self.rows = [f"theirs {number}\n" for number in range(int(os.read(counted[0], 20)))]
            os.waitpid(child, 0)
            for descriptor in (*stop, *counted):
                os.close(descriptor)


def _only(content, start):
    return [line for line in content.decode().splitlines(keepends=True) if line.startswith(start)]


def trial(seed, folder, is_shared=False):
    """Returns what went wrong, or None; and how many finished steps the last launch skipped, or `REFUSED`."""
    choice = random.Random(f"kills {seed}")
    plain, killed = (_prepare(folder / name, seed) for name in ("plain", "killed"))
    said, _ = launch(plain, seed, is_shared, is_wrapped=False)
    assert not said, said
    expected, other, outputs = tree(plain), OtherJob(killed), []
    # Not before the first step: of a first launch that dies in its set-up, no journal knows.
    first = max(choice.randint(0, EPOCHS * STEPS), 1), choice.randint(1, 400)
    # Half of the second kills fall before the first step, where the first kill is being undone.
    second = choice.choice([(0, choice.randint(1, 900)), (choice.randint(1, STEPS), choice.randint(1, 400))])
    for kill_at in (first, second, None):
        if is_shared and kill_at:
            said, done = other.beside(lambda: launch(killed, seed, True, kill_at=kill_at))
        else:
            said, done = launch(killed, seed, is_shared, kill_at=kill_at)
        outputs.append(f"--- killed at {kill_at}\n{said}")
        is_held_up = is_shared and re.search("ResumeError: out/shared-[a-z.]+ (is being written|was being cut)", said)
        if ("Warning" in said or "Traceback" in said) and not is_held_up:
            return "".join(outputs), 0
    found = tree(killed)
    for name in SHARED if is_shared else ():
        theirs = _only(found[name], "theirs")
        if not set(theirs) >= set(other.rows) or (theirs != other.rows and not is_held_up):
            return f"rows of the other job's are lost from {name}\n{''.join(outputs)}", 0
        found[name] = "".join(line for line in _only(found[name], "") if not line.startswith("theirs")).encode()
    if is_held_up:
        return None, REFUSED
    if differing := sorted(name for name in {*found, *expected} if found.get(name, 0) != expected.get(name, 0)):
        return f"these differ: {differing}\n{''.join(outputs)}", 0
    return None, EPOCHS * STEPS - done
