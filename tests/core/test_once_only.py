"""A resume's set-up code makes its output folder again, but does not take data away again."""

import os
import textwrap
from pathlib import Path

import pytest

from harness import results
from launching import QUICKLY, launch, write

HEAD = """
import os, shutil
from pathlib import Path
from steps import step_done
out = "out"
def split():
    os.makedirs(f"{out}/held")
    shutil.move(f"data/{min(os.listdir('data'))}", f"{out}/held/row")
"""
TRAINING = """
total = 0
for step in range(6):
    total += sum(map(int, os.listdir("data")))
    Path(out, "last").write_text(str(total))
    step_done()
print("result:", total, out)
"""


def launches(set_up):
    write("train.py", HEAD + textwrap.dedent(set_up) + TRAINING)
    os.mkdir("data")
    for row in "1234":
        Path("data", row).write_text(row)
    return launch(*QUICKLY, "train.py", KILL_AT="4"), launch(*QUICKLY, "train.py")


@pytest.mark.parametrize("work", ["split()", "os.mkdir(out); os.remove(f\"data/{min(os.listdir('data'))}\")"])
def test_the_resume_is_refused_before_it_takes_more_data_and_the_remedy_is_exact(work):
    _, refused = launches(f"if not os.path.exists(out):\n    {work}")
    assert "about to move or remove data/2" in refused.stderr and sorted(os.listdir("data")) == ["2", "3", "4"]
    assert "have it test for a file that this work makes" in refused.stderr
    write("train.py", f"{HEAD}if os.path.exists('data/1'):\n    {work}{TRAINING}")
    rerun = launch(*QUICKLY, "train.py")
    assert results(rerun.stdout) == ["result: 54 out"] and rerun.stdout.count("step\n") == 3, rerun.stderr


@pytest.mark.parametrize(
    "set_up",
    [
        "if out not in os.listdir():\n    os.mkdir(out)\n    min(Path('data').iterdir()).unlink()",
        "try:\n    os.mkdir(out)\n    min(Path('data').iterdir()).unlink()\nexcept FileExistsError:\n    pass",
        "if not os.path.exists(out):\n    os.mkdir(out)\n    shutil.rmtree(min(Path('classes').iterdir()))",
    ],
    ids=["by a listing", "by an error", "a whole folder"],
)
def test_so_it_is_however_the_script_looks_and_takes(set_up):
    for name in "abc":
        os.makedirs(f"classes/{name}")
    _, refused = launches(set_up)
    assert "about to move or remove" in refused.stderr, refused.stderr
    assert len(os.listdir("data")) + len(os.listdir("classes")) == 6


def test_an_error_from_work_that_cannot_be_done_twice_says_why_it_was_tried():
    _, failed = launches("if not os.path.exists(out):\n    os.mkdir(out)\n    os.symlink('../data', 'out/data')")
    assert "FileExistsError" in failed.stderr and "set-up code found out missing" in failed.stderr


def test_folders_inside_it_are_made_again_unless_the_script_goes_by_the_error():
    _, rerun = launches(
        """
        if not os.path.exists(out):
            os.makedirs(f"{out}/samples")
            Path(out, "samples/real").write_text("first")
            os.replace(shutil.copy("steps.py", "copy"), f"{out}/steps.py")
        try:
            os.mkdir(f"{out}/rows")
            print("row", file=open(f"{out}/rows/all", "a"), flush=True)
        except FileExistsError:
            pass
        """
    )
    assert results(rerun.stdout) == ["result: 60 out"] and rerun.stdout.count("step\n") == 3, rerun.stderr
    assert Path("out/rows/all").read_text() == "row\n"
