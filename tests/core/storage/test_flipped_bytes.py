"""One damaged byte, wherever it is, costs nothing. More than one is never taken for one."""

import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import resumable
from harness import Crash
from resumable import ResumeError, Run, Store, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._storage.format import format, parity
from resumable._tools.cli import main

SIZE = 50_000


def train(directory="run", crash_at=None, between=lambda step: None, **options):
    """`frozen` changes in the first step only. So all checkpoints share its file, and set-up cannot supply it."""
    forget_earlier_runs()
    frozen, head, steps = np.arange(float(SIZE)), np.zeros(3), []
    state = {"frozen": frozen, "head": head}
    with suppress(Crash), Run(directory, state, discover=False, bar="none", background=False, **options):
        for step in loop(range(8), save_every=1):
            between(step)
            if step == crash_at:
                raise Crash
            frozen += step == 0
            head += frozen.sum() * step
            steps.append(step)
    return (frozen.tobytes(), head.tobytes()), steps


def flip(store, path, offset):
    store.patch(path, {offset: store.volume.read(path)[offset : offset + 1] ^ 0x55})


def path_of(store, kind):
    name = store.names()[-1]
    manifest = store.manifest(name)
    by_size = sorted(manifest.files, key=lambda file: manifest.files[file].size)
    paths = store.paths(name, manifest)
    return {"manifest": f"{name}/manifest.json", "own": paths[by_size[0]], "shared": paths[by_size[-1]]}[kind]


PLACES = [("shared", 200_000), ("shared", 3), ("shared", 20), ("own", 20), ("manifest", 0), ("manifest", 700)]


@pytest.mark.parametrize(("kind", "offset"), PLACES)
@pytest.mark.parametrize("keep", [1, 3])
@pytest.mark.parametrize("is_bucket", [False, True], ids=["disk", "bucket"])
def test_a_resume_is_exact_and_redoes_nothing(tmp_path, is_bucket, keep, kind, offset):
    directory = f"memory://{tmp_path.name}" if is_bucket else "run"
    train(directory, crash_at=5, keep=keep)
    flip(store := Store(directory), path_of(store, kind), offset)
    with pytest.warns(UserWarning, match="one byte of .* is damaged, and is put right"):
        assert train(directory, keep=keep) == (train("straight")[0], [5, 6, 7])
    assert main(["verify", directory]) == 0


@pytest.mark.parametrize(("kind", "offset"), PLACES)
def test_load_and_the_commands_read_past_it_and_change_nothing(capsys, caplog, kind, offset):
    train(keep=1)
    assert main(["copy", "run", "before"]) == 0
    flip(store := Store("run"), path := path_of(store, kind), offset)
    damaged = Path("run", path).read_bytes()
    assert resumable.load("run").variables["frozen"][-1] == SIZE and "is put right" in caplog.text
    assert main(["diff", "run", "before"]) == main(["show", "run"]) == main(["status", "run"]) == 0
    assert main(["verify", "run"]) == 1 and "is put right" in capsys.readouterr().out
    assert main(["copy", "run", "after"]) == 0 and Path("run", path).read_bytes() == damaged
    for file in os.listdir("before"):
        assert Path("after", file).read_bytes() == Path("before", file).read_bytes()
        assert file == "manifest.json" or load_file(f"after/{file}")


def test_a_running_job_mends_the_header_of_a_shared_file_for_the_older_checkpoints(caplog):
    train(between=lambda step: step == 5 and flip(Store("run"), path_of(Store("run"), "shared"), 20), keep=9)
    assert "has been mended" in caplog.text and main(["verify", "run"]) == 0


def test_two_damaged_bytes_are_refused():
    train(crash_at=5)
    for offset in (100_000, 200_000):
        flip(store := Store("run"), path_of(store, "shared"), offset)
    with pytest.raises(ResumeError, match="no checkpoint is whole"):
        train()


def test_every_byte_of_a_manifest_can_be_mended():
    train()
    text = Path("run", path_of(Store("run"), "manifest")).read_bytes()
    assert json.loads(text)["format"] == format.VERSION
    for offset in range(len(text)):
        damaged = np.frombuffer(text, np.uint8).copy()
        damaged[offset] ^= offset % 255 + 1
        assert format.manifest_text(damaged, lambda file: None) == text, offset


@settings(max_examples=200)
@given(st.lists(st.integers(0, 9) | st.integers(1, 3_000_000), min_size=1, max_size=5).filter(sum), st.data())
def test_the_damaged_byte_is_among_the_suspects_however_the_file_was_cut(sizes, draws):
    data, tally = np.frombuffer(np.random.default_rng(0).bytes(sum(sizes)), np.uint8).copy(), parity.Tally()
    for piece in np.split(data, np.cumsum(sizes)):
        tally.add(piece)
    written = tally.parity()
    assert not list(parity.suspects(data, written))
    offset, bits = draws.draw(st.integers(0, len(data) - 1)), draws.draw(st.integers(1, 255))
    data[offset] ^= bits
    assert (offset, bits) in list(parity.suspects(data, written))
