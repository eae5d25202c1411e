"""Each backend on a real pseudo-terminal, and in a real notebook kernel."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pyte
import pytest
from jupyter_client.manager import start_new_kernel

import resumable
from harness import TRAINERS, Crash
from resumable._loops import open_loops


class Terminal:
    def __init__(self, columns, **env):
        self.screen = pyte.Screen(columns, 40)
        self._stream = pyte.ByteStream(self.screen)
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
        env = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"} | env
        self.process = subprocess.Popen([sys.executable, TRAINERS / "bars.py"], env=env, stdout=slave, stderr=slave)
        os.close(slave)

    def lines(self):
        """The screen, once the program is held or has ended."""
        with suppress(OSError):  # how a pseudo-terminal says that it is closed
            while not os.path.exists("held") or select.select([self._master], [], [], 0.1)[0]:
                if select.select([self._master], [], [], 0.05)[0]:
                    self._stream.feed(os.read(self._master, 65536))
        return [line.rstrip() for line in self.screen.display if line.strip()]


@pytest.mark.parametrize("columns", [120, 30])
@pytest.mark.parametrize("backend", ["tqdm", "progress", "rich", "auto"])
def test_a_terminal_across_a_kill_and_a_resume(backend, columns):
    killed = Terminal(columns, RESUMABLE_BAR=backend, DIE_AT="0.95")
    assert "epoch" in killed.lines()[-2] and killed.process.wait() == -9 and not killed.screen.cursor.hidden

    resumed = Terminal(columns, RESUMABLE_BAR=backend, HOLD_AT="0.90", NOW="86400")
    *above, epoch, train = resumed.lines()
    os.remove("held")
    assert above[-2:] == ["printed line", "logged line"] and not any("%" in line or "|" in line for line in above)
    assert epoch.startswith("epoch") and train.startswith("100% [b]{x}")
    if columns > 100:
        assert "0/2" in epoch and all(part in train for part in ("90/100", "01:30<00:10", "loss=0.25", "a [2J b"))
    *above, epoch, end = resumed.lines()
    assert epoch.startswith("epoch") and end == "the end" and not any("[b]" in line for line in above)
    assert resumed.process.wait() == 0 and not resumed.screen.cursor.hidden


@pytest.mark.parametrize("backend", ["tqdm", "progress", "rich", "log", "auto", "none"])
def test_off_a_terminal(backend):
    def output(**env):
        env = os.environ | env | {"RESUMABLE_BAR": backend}
        return subprocess.run([sys.executable, TRAINERS / "bars.py"], env=env, capture_output=True, text=True).stderr

    output(DIE_AT="0.95")
    resumed = output(NOW="86400")
    frames = [line for line in resumed.splitlines() if "[b]" in line]
    if backend == "none":
        assert not frames
        return
    assert "90/100" in frames[0] and "01:30<00:10" in frames[0]
    if backend in ("log", "auto"):
        assert "\x1b" not in resumed and len(resumed.splitlines()) < 12
    else:
        assert any(re.search(r"\b0/100.*00:00<\?", frame) for frame in frames), "the next pass starts at 0"


def test_a_long_replay_shows_a_bar_and_a_backend_of_ones_own_draws(monkeypatch):
    frames = []

    class Own:
        def __init__(self, depth, **options):
            self.draw = self.close = lambda progress: frames.append(str(progress))

    def train(crash):
        with resumable.Run("run", bar=Own, ignore="frames"):
            for item in resumable.loop(iter(range(9)), "rows", save_every=5, miniters=1, its_own=1):
                if crash and item == 6:
                    raise Crash

    monkeypatch.setattr(open_loops, "_QUIET_REPLAY", 0)
    with pytest.raises(Crash):
        train(True)
    frames.clear()
    train(False)
    assert frames == ["replaying data 1/5", "replaying data 5/5", "rows 5", "rows 9"]


SETUP = """
import signal, time, numpy as np, resumable
weights, history, best, pauses = np.zeros(2), [], None, [30]
"""
CELL = """
with resumable.Run("run", ignore="pauses"):
    for step in resumable.loop(range(6), "train", save_every=1):
        weights += step
        if step == 3:
            best = weights.copy() if best is None else "twice"
            print("half way", flush=True)
            time.sleep(pauses.pop() if pauses else 0)
        history.append(step)
    last = {"step": step}
"""


@pytest.mark.parametrize("interrupts", [1, 2])
def test_a_notebook_cell_is_interrupted_and_run_again(tmp_path, interrupts):
    kernel, client = start_new_kernel(cwd=str(tmp_path))

    def execute(code, on_half_way=lambda: None):
        messages = []

        def note(message):
            messages.append(message)
            if "half way" in message["content"].get("text", ""):
                on_half_way()

        reply = client.execute_interactive(code, output_hook=note, timeout=60)
        return reply["content"], messages

    def printed(code):
        """The kernel may send one `print` in several pieces."""
        return "".join(it["content"]["text"] for it in execute(code)[1] if it["content"].get("name") == "stdout")

    def interrupt():
        for _ in range(interrupts):
            kernel.interrupt_kernel()
            select.select([], [], [], 0.3)

    try:
        execute(SETUP.replace("30", "1" if interrupts == 1 else "30"))
        handlers = "print([signal.getsignal(number) for number in (2, 10, 15)])"
        before = printed(handlers)
        reply, messages = execute(CELL, interrupt)
        assert "To exit" not in str(messages) and "To exit" in str(execute("raise SystemExit")[1])
        assert reply["ename"] == ("Interrupted" if interrupts == 1 else "KeyboardInterrupt")
        reply, messages = execute(CELL)
        assert reply["status"] == "ok", reply
        (bar,) = [message["content"]["data"] for message in messages if message["msg_type"] == "display_data"]
        assert "application/vnd.jupyter.widget-view+json" in bar and f"{5 - interrupts}/6" in bar["text/plain"]
        shown = printed("print(weights.tolist(), history, best.tolist())")
        assert shown == "[15.0, 15.0] [0, 1, 2, 3, 4, 5] [6.0, 6.0]\n"
        assert printed(handlers) == before
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_notebook_without_widgets_has_text_that_is_replaced_in_place(tmp_path):
    kernel, client = start_new_kernel(cwd=str(tmp_path))
    cell = """
import sys, resumable
sys.modules["ipywidgets"] = None
with resumable.Run("{0}", bar="{0}"):
    for _ in resumable.loop(range(2), "epoch", mininterval=0):
        for _ in resumable.loop(range(3), "train", mininterval=0):
            pass
"""
    try:
        for backend in ("auto", "rich", "progress"):
            messages = []
            client.execute_interactive(cell.format(backend), output_hook=messages.append, timeout=60)
            printed = "".join(message["content"].get("text", "") for message in messages)
            shown = [message for message in messages if message["msg_type"].endswith("display_data")]
            frames = [message["content"]["data"]["text/plain"] for message in shown]
            assert [message["msg_type"] for message in shown].count("display_data") == 1
            assert any("1/2" in frame and "2/3" in frame for frame in frames)
            assert "2/2" in frames[-1] and "train" not in frames[-1]
            assert "\x1b" not in printed and ("pip install ipywidgets" in printed) == (backend == "auto")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
