import gc
import os
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from resumable._program.earlier_runs import forget_earlier_runs
from resumable._state.iterators import generators

pytest.register_assert_rewrite("every_type", "file_trials", "harness", "replaying")

# Several processes share the cores, and PyTorch's threads spin while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    from harness import is_thorough  # only once its assertions are to be rewritten

    left_out = set(Path(__file__).with_name("thorough_only.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in left_out and not is_thorough():
            item.add_marker(pytest.mark.skip(reason="`make thorough` runs it"))


@pytest.fixture(autouse=True, scope="module")
def _with_a_small_heap():
    """A worker has imported several frameworks. Each full collection would walk all their objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _as_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RESUMABLE_BAR", raising=False)
    monkeypatch.delenv("RESUMABLE_ALLOW_INEXACT", raising=False)
    forget_earlier_runs()


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(request, monkeypatch):
    """Only a power cut needs `fsync`, and a kill does not. The tests of storage keep it, in their children too."""
    if request.path.parent.name != "storage":
        monkeypatch.setattr(os, "fsync", os.fstat)
        monkeypatch.setenv("SPARE_FSYNC", "1")


@pytest.fixture
def without_sources(monkeypatch):
    """No generator can be saved, as when only compiled files are installed."""
    monkeypatch.setattr(generators, "_read_source", lambda code, file: "has no source")


# Shrinking is slow where each example writes a checkpoint.
settings.register_profile("quick", derandomize=True, deadline=None, phases=[Phase.generate])
settings.load_profile("quick")
