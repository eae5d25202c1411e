"""No bar, notice or warning ends a job or changes its exit code, whatever has become of its stream."""

import io
import os
import subprocess
import sys
import warnings

import pytest

import resumable.adapter
from resumable import InexactWarning, Run, loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and terminals")

BACKENDS = ["auto", "tqdm", "rich", "progress", "log"]
SCRIPT = """
import io, logging, os, sys
import resumable

def full(descriptor):
    os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)

def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)

class Tee:
    write, flush = sys.stderr.write, sys.stderr.flush

result = os.fdopen(os.dup(1), "w")
{harm}
for bar in {backends}:
    total, lost = 0, (number for number in range(9))
    with resumable.Run(bar, bar=bar):
        for epoch in resumable.loop(range(2), desc="époque ✓"):
            for step in resumable.tqdm(range(2), disable=None):
                total += next(lost)
    print(total, file=result, flush=True)
"""
HARMS = {
    "closed": "sys.stderr.close()",
    "its descriptor closed": "os.close(2)",
    "none": "sys.stderr = None",
    "full": "full(2)",
    "a broken pipe": "broken_pipe()",
    "a tee to a full disk": "full(2); sys.stderr = Tee()",
    "a log on a full disk": "full(1); logging.basicConfig(stream=sys.stdout); logging.captureWarnings(True)",
}


@pytest.mark.parametrize("harm", HARMS)
def test_the_job_ends_as_it_would_unwrapped(harm, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(harm=HARMS[harm], backends=BACKENDS))
    environment = {name: it for name, it in os.environ.items() if name not in ("PYTHONUNBUFFERED", "RESUMABLE_BAR")}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "6\n" * len(BACKENDS)), done.stderr


class OnlyWrites:
    """It has no other method, and takes only ASCII."""

    def __init__(self):
        self.written = b""

    def write(self, text):
        self.written += text.encode("ascii")


@pytest.fixture(autouse=True)
def _the_scripts_own_bars(monkeypatch):
    monkeypatch.delenv("RESUMABLE_BAR", raising=False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bar_is_drawn_on_a_stream_that_only_writes_ascii(backend, tmp_path):
    stream = OnlyWrites()
    with Run(tmp_path / "run", bar=backend, discover=False):
        for _ in loop(range(3), desc="époque", file=stream):
            pass
    assert b"?poque" in stream.written
    assert b"3/3" in stream.written


def test_a_warning_that_cannot_be_shown_is_said_plainly(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := OnlyWrites())
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *others: stream.write(str(message))
        resumable.adapter.warn("é is lost")
        warnings.simplefilter("error")
        with pytest.raises(InexactWarning):
            resumable.adapter.warn("as the program has asked")
    assert stream.written == b"resumable: ? is lost\n"


@pytest.mark.parametrize("fails_in", ["__init__", "draw", "close"])
def test_a_failing_backend_is_dropped_and_told_of_once(fails_in, tmp_path, caplog):
    def fail(*arguments, **options):
        raise KeyError("no screen")

    methods = dict.fromkeys(["__init__", "draw", "close"], lambda *arguments, **options: None) | {fails_in: fail}
    steps = 0
    with Run(tmp_path / "run", bar=type("Failing", (), methods), discover=False):
        by_hand = resumable.tqdm(total=9)
        for _ in loop(range(3)):
            for _ in loop(range(3)):
                steps += 1
                by_hand.update()
        by_hand.close()
    assert steps == 9
    assert caplog.text.count("a bar cannot be drawn, so its loop goes on without it: KeyError('no screen')") == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_print_does_not_fail_because_the_bars_terminal_has_gone(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(sys, "stdout", printed := Terminal())
    drawn = Terminal()
    with Run(tmp_path / "run", bar="tqdm", discover=False):
        for step in loop(range(3), file=drawn):
            drawn.close()
            print(step)
    assert sys.stdout is printed
    assert printed.getvalue() == "0\n1\n2\n"
    assert "a bar cannot be drawn" in caplog.text
