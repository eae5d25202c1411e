"""`run.id`, directories that change with each launch, and what a service is told."""

import importlib
import pickle
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from harness import Child, Crash
from resumable import InexactWarning, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._system.entry_points import registered
from resumable.adapter import Service


def id_of(directory, **options):
    with Run(directory, bar="none", discover=False, **options) as run:
        for _ in loop(range(2)):
            pass
    return run.id


def test_the_id_belongs_to_the_directory():
    assert id_of("a") == id_of("a") != id_of("b", start_from="a")
    assert len(id_of("a")) == 16 and id_of("a").isalnum()


def test_the_id_is_kept_without_a_checkpoint_and_in_a_pickle():
    with pytest.raises(RuntimeError, match="entered"):
        Run("a").id  # noqa: B018
    with suppress(Crash), Run("a") as run:
        raise Crash
    assert pickle.loads(pickle.dumps(run)).id == id_of("a")


@pytest.mark.parametrize("form", ["outputs/%Y-%m-%d/%H-%M-%S", "runs/%b%d_%H-%M-%S_host", "%Y%m%dT%H%M", "run-%s"])
def test_a_directory_named_after_the_launch_is_warned_of(form, monkeypatch):
    folder = Path(time.strftime(form))
    folder.mkdir(parents=True)
    with pytest.warns(InexactWarning, match="hydra.run.dir"):
        id_of(folder / "run")
    monkeypatch.chdir(folder)
    with pytest.warns(InexactWarning, match="time of this launch"):
        id_of("inside")


def test_a_date_that_the_user_chose_is_not_warned_of(monkeypatch):
    given = time.strftime("%Y%m%d-%H%M%S")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--out=runs/{given}"])
    assert all(map(id_of, [time.strftime("runs/%Y-%m-%d-baseline"), "runs/2020-02-30/25-61-00", f"runs/{given}"]))


class Diary(Service):
    """Names each thing that the program opens, and counts them in its state."""

    opened = []

    @contextmanager
    def running(self):
        self.count = 0
        sys.modules["diary"].open = self.open
        yield

    def open(self):
        self.count += 1
        self.opened.append((self.launch.name_here("page"), self.launch.is_repeating, self.count))

    def state(self):
        return self.count

    def load(self, state):
        self.count = state


@pytest.fixture
def diary(monkeypatch, tmp_path):
    (tmp_path / "diary.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registered("services"), "diary", EntryPoint("diary", f"{__name__}:Diary", ""))

    def launch(crash_at=None, save_every=1):
        forget_earlier_runs()
        sys.modules.pop("diary", None)
        Diary.opened = []
        with suppress(Crash), Run("run", bar="none", background=False, discover=False):
            importlib.import_module("diary").open()
            for step in loop(range(3), save_every=save_every):
                sys.modules["diary"].open()
                if step == crash_at:
                    raise Crash
        return Diary.opened

    yield launch
    sys.modules.pop("diary")


def test_a_service_gets_the_same_names_and_its_state_back(diary):
    finders, first = list(sys.meta_path), diary(crash_at=1)
    second = diary()
    assert second[:2] == [(first[0][0], True, 1), first[2]] and second[2][1:] == (False, 4)
    assert len({name for name, _, _ in first + second}) == 4
    assert sys.meta_path == finders and "resumable" not in type(sys.modules["diary"].__loader__).__module__


def test_without_a_checkpoint_only_the_same_command_gets_the_same_names(diary, monkeypatch):
    first = diary(crash_at=0, save_every=None)
    assert diary(crash_at=0, save_every=None) == first
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--rate=0.1"])
    assert diary()[0] != first[0]


def test_damaged_notes_do_not_stop_the_run(diary, caplog):
    first = diary(crash_at=1)
    Path("run/resumable-notes.json").write_bytes(b"\0" * 20)
    assert diary()[0] != first[0] and "notes.json is damaged" in caplog.text


def test_no_library_is_imported_unless_the_program_has(tmp_path):
    """The parent of these children has imported tqdm. `test_api.py` covers that one."""
    names = sorted(
        {*registered("adapters"), *registered("services"), "hydra", "optuna", "gymnasium", "peft"} - {"tqdm"}
    )
    script = "import sys, resumable\nwith resumable.Run('run'):\n    for _ in resumable.loop(range(3)): pass\n"
    (tmp_path / "script.py").write_text(f"{script}print('imported:', [it for it in {names} if it in sys.modules])")
    assert "imported: []" in Child([tmp_path / "script.py"], tmp_path).wait().output
