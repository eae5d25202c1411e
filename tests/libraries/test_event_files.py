"""TensorBoard's event files through real kills. Each step must be there once."""

import shutil
import signal
from pathlib import Path

import pytest

from file_trials import go, kill, write
from harness import scalars

TORCH = """
from torch.utils.tensorboard import SummaryWriter as Writer
def log(writer, tag, step): writer.add_scalar(tag, step, step)
"""
TENSORBOARD_X = TORCH.replace("torch.utils.tensorboard", "tensorboardX").replace(
    "SummaryWriter as Writer",
    # It names a file by the second, and these launches follow each other faster than that.
    "SummaryWriter\ndef Writer(path): return SummaryWriter(path, filename_suffix=f'.{os.getpid()}')",
)
TENSORFLOW = """
import tensorflow as tf
Writer = tf.summary.create_file_writer
def log(writer, tag, step):
    with writer.as_default(): tf.summary.scalar(tag, step, step)
"""
LIBRARIES = {
    "torch": ("torch+", TORCH),
    "torch without TensorFlow": ("no tensorflow", TORCH),
    "tensorboardX": ("no tensorflow", TENSORBOARD_X),
    "tf.summary": ("tensorflow", TENSORFLOW),
}
STEP = "log(writer, 'step', i)\nif i % 3 == 0: writer.flush(), time.sleep(0.02)"
EXPECTED = sorted([("set-up", 0), ("epoch", 0), ("epoch", 1), *(("step", step) for step in range(20))])


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


def write_trainer(library, before="", folder="'out'", **more):
    set_up = f"{library[1]}\n{before}\nwriter = Writer({folder})\nlog(writer, 'set-up', 0)"
    write(**{"body": STEP, "set_up": set_up, "top": "log(writer, 'epoch', epoch)", "after": "writer.close()"} | more)


def logged(folder="job/out"):
    return sorted((tag, step) for _, tag, step, _ in scalars(Path(folder)))


def finish(library, steps, **env):
    child = go(imports=library[0], **env)
    assert (child.code, child.steps) == (0, steps), child.output
    return child


def test_each_step_is_there_once_after_many_kills(library):
    write_trainer(library)
    for step in (3, 8, 13, 13, 18):
        kill(at=step, imports=library[0])
    finish(library, 5)
    assert logged() == EXPECTED
    finish(library, 0)
    assert logged("job") == EXPECTED, "TensorBoard must not find what was set aside either"


def test_earlier_steps_come_back_if_the_script_empties_its_folder(library):
    write_trainer(library, "shutil.rmtree('out')")
    kill(at=8, imports=library[0])
    kill(at=13, imports=library[0])
    finish(library, 10)
    assert logged() == EXPECTED


def test_another_jobs_events_in_the_same_folder_are_untouched(library):
    write_trainer(library)
    kill(imports=library[0])
    ours = set(Path("job/out").iterdir())
    finish(library, 20, RUN="other")
    theirs = {path: path.read_bytes() for path in set(Path("job/out").iterdir()) - ours}
    finish(library, 10)
    assert theirs and {path: path.read_bytes() for path in theirs} == theirs
    assert logged() == sorted(2 * EXPECTED)


def test_a_writer_that_each_step_opens_and_closes(library):
    write("inner = Writer(f'out/{i}')\nlog(inner, 'step', i)\ninner.close()\ndel inner", library[1])
    kill(imports=library[0])
    finish(library, 10)
    assert logged() == [("step", step) for step in range(20)]


def test_a_writer_that_is_ignored_goes_on_in_its_file(library):
    write_trainer(library, options="ignore=['writer']")
    kill(imports=library[0])
    finish(library, 10)
    assert logged() == EXPECTED


def test_events_in_a_temporary_folder(library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporary")
    write_trainer(library, f"import tempfile; tempfile.tempdir = {str(folder)!r}", repr(str(folder / "events")))
    kill(imports=library[0])
    finish(library, 10)
    assert logged(folder) == EXPECTED


def test_a_stop_by_a_signal(library):
    write_trainer(library, end="if epoch == 0 and 'STOP' in os.environ: os.kill(os.getpid(), 15)")
    assert go(imports=library[0], STOP="1").code == 128 + signal.SIGTERM
    finish(library, 10)
    assert logged() == EXPECTED


def test_an_earlier_run_of_the_script_leaves_a_later_ones_steps(library):
    first = "with resumable.Run('first'):\n    for i in resumable.loop(range(2)):\n        log(writer, 'first', i)"
    write(STEP, f"{library[1]}\nwriter = Writer('out')\n{first}", after="writer.close()")
    kill(imports=library[0])
    finish(library, 10)
    assert logged() == [("first", 0), ("first", 1), *(("step", step) for step in range(20))]


def test_what_a_notebooks_earlier_cells_have_logged_stays():
    library = LIBRARIES["tensorboardX"]
    other = "if 'DIE' not in os.environ:\n    other = Writer('other')\n    log(other, 'other', 0)"
    write_trainer(library, f"sys.ps1 = '>>> '\n{other}", after="writer.close(), other.close()")
    kill(imports=library[0])
    finish(library, 10)
    assert logged("job/other") == [("other", 0)]


@pytest.mark.parametrize("name", [name for name in LIBRARIES if name != "tf.summary"])
def test_the_folders_of_add_scalars(name):
    write_trainer(library := LIBRARIES[name], body="writer.add_scalars('step', {'a': i, 'b': i}, i)\nwriter.flush()")
    kill(imports=library[0])
    finish(library, 10)
    assert logged() == sorted([*EXPECTED, *(("step", step) for step in range(20))])


#: What releases before the journal saved of a writer.
OLDER_STATE = """
from resumable_adapters.tensorboard import EventLog
from resumable_adapters.writers import events
def state(self):
    directory = self.directory()
    events.flush()
    sizes = {path.name: path.stat().st_size for path in Path(directory).iterdir()}
    return {"sizes": sizes, "folders": [], "directory": directory}
if "DIE" in os.environ:
    EventLog.state = state
"""


def test_a_checkpoint_that_has_only_the_sizes_of_the_files(library):
    write_trainer(library, OLDER_STATE, options="ignore=['./out'] * ('DIE' in os.environ)")
    kill(imports=library[0])
    shutil.rmtree("job/run/resumable-journal", ignore_errors=True)
    finish(library, 10)
    assert logged() == EXPECTED
