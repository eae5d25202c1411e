import pytest

from resumable import _job

pytest.register_assert_rewrite("harness")


@pytest.fixture(autouse=True)
def _as_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RESUMABLE_BAR", raising=False)
    _job._undos.clear()
