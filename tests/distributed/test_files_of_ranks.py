"""The files of two ranks, which write some of their own, and one together."""

import signal
from pathlib import Path

import pytest

from file_trials import tree
from harness import can_isolate, finish, start

pytestmark = pytest.mark.skipif(not can_isolate(), reason="needs `unshare` and `ip`, to keep torch's store on loopback")

SCRIPT = """
import os
from pathlib import Path
import torch.distributed as dist
import resumable

dist.init_process_group("gloo")
rank, last = dist.get_rank(), None
os.makedirs("out", exist_ok=True)
own, shared = open(f"out/own-{rank}.log", "w"), open("out/shared.log", "a", buffering=1)
with resumable.Run("run", bar="none", background=False):
    for epoch in resumable.loop(range(2), "epoch"):
        os.mkdir(f"out/{rank}-{epoch}")
        shared.write(f"{rank} begins {epoch}\\n")
        for i in resumable.loop(range(10 * epoch, 10 * epoch + 10), "train", save_every=4):
            print(i, file=own)
            shared.write(f"{rank} {i}\\n")
            Path("out/both").write_text(str(i))
            if last:
                os.remove(last)
            last = f"out/{rank}-{epoch}/best-{i}"
            Path(last).write_text(str(i))
            os.write(1, b"<step>")
            dist.barrier()
            if os.environ.get("DIE") == str(i):
                os.kill(os.getpid(), 9)
own.close()
"""


def files_in(folder):
    found = tree(folder / "out")
    return found | {"shared.log": sorted(found["shared.log"].splitlines())}


def test_each_ranks_changes_are_undone_and_a_shared_log_has_each_row_once(tmp_path):
    Path("train.py").write_text(SCRIPT)
    argv, plain, job = [tmp_path / "train.py"], tmp_path / "plain", tmp_path / "job"
    assert finish(start(2, argv, plain, unwrapped=True))[0] == [0, 0]
    for step in ("2", "6", "14"):
        codes, output = finish(start(2, argv, job, {"DIE": step}))
        assert -signal.SIGKILL in codes, output
    codes, output = finish(start(2, argv, job))
    assert (codes, output.count("<step>")) == ([0, 0], 16), output
    assert files_in(job) == files_in(plain)
    # A rank's copy of another's log would be short whenever the other is slower to flush.
    reports = [line for line in output.splitlines() if "back to the save" in line]
    assert [("own-0.log" in line, "own-1.log" in line) for line in reports] == [(True, False), (False, True)]
