"""What the machine allows: its memory, and file systems that are not disks."""

import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest

import resumable
from resumable._storage.directory import claim
from resumable._storage.format import direct
from resumable._storage.writing import copies
from resumable._system import memory, mounts

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
LAYOUTS = {
    "no limit": ({"proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/memory.max": "max\n"}, 8192000),
    "a limit further up": (
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.current": "4000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 3000\ninactive_file 600\n",
        },
        1600,
    ),
    "version 1 in a container": (
        {
            "proc/self/cgroup": "3:cpu:/other\n2:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
        },
        4000,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_free_memory_is_the_least_of_all_limits_and_is_shared_by_the_ranks(tmp_path, monkeypatch, layout):
    files, free = LAYOUTS[layout]
    for name, text in (MEMINFO | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert memory.own_share_of_memory(tmp_path) == free / 8


def test_a_state_that_does_not_fit_twice_is_written_without_a_copy(monkeypatch, caplog):
    monkeypatch.setattr(copies, "own_share_of_memory", lambda: 40 << 20)
    weights = np.zeros(3 << 20)
    with resumable.Run("run", bar="none"):
        for _ in resumable.loop(range(2), save_every=1):
            weights += 1
    assert "it would take 24 MiB, and this process may fill 20 MiB" in caplog.text
    assert (resumable.load("run/ckpt-00000001").variables["weights"] == 1).all()


def test_a_mount_that_cannot_rename_is_refused_at_the_start(tmp_path, monkeypatch):
    Path("mounts").write_text(f"/dev/sda / ext4 rw 0 0\nmountpoint-s3 {tmp_path}/my\\040bucket fuse rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    with pytest.raises(resumable.ResumeError, match="s3://bucket/run"), resumable.Run("my bucket/run"):
        pass
    assert not Path("my bucket").exists()


def test_a_save_changes_the_times_of_a_file_once_at_most(monkeypatch):
    calls = []
    monkeypatch.setattr(os, "utime", calls.append)
    with resumable.Run("run", bar="none", ignore="calls"):
        for _ in resumable.loop(range(2), save_every=1):
            pass
    assert len(calls) == 1


def test_memory_that_cannot_be_written_directly_is_written_in_the_ordinary_way():
    class Refusing(io.FileIO):
        def write(self, data):
            if sink._is_direct:
                raise OSError(errno.EFAULT, "Bad address")
            return super().write(data)

    data = np.random.default_rng(0).integers(256, size=direct.LARGE + 5, dtype=np.uint8)
    with Refusing("file", "w") as file:
        sink = direct._Sink(file, data.nbytes)
        sink._is_direct = True
        sink.add(data), sink.finish()
    assert Path("file").read_bytes() == data.tobytes()


@pytest.fixture
def on_nfs(tmp_path, monkeypatch):
    Path("mounts").write_text(f"/dev/sda / ext4 rw 0 0\nserver:/home {tmp_path} nfs4 rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(claim, "SILENCE", 1.0)
    monkeypatch.setattr(claim, "_BETWEEN_SIGNS", 0.05)
    other = claim.Claim(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(claim, "this_process", lambda: "process 7 on another-machine")
        other.take()
    yield other
    other.release()


def test_on_nfs_a_job_on_another_machine_keeps_its_directory(on_nfs):
    with pytest.raises(resumable.ResumeError, match="being written by process 7"), resumable.Run("run"):
        pass
    on_nfs.check()


def test_on_nfs_the_lock_of_a_dead_machine_is_no_obstacle(on_nfs):
    on_nfs._stop_signs()
    with resumable.Run("run", bar="none"):
        for step in resumable.loop(range(2)):
            last = step
        with pytest.raises(resumable.ResumeError, match="taken over"):
            on_nfs.check()
    assert resumable.load("run").variables["last"] == last
