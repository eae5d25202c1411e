"""A resume's set-up code does not repeat what it could do only once, for an output folder that was missing."""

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
GUARDS = {
    "if not": "if not os.path.exists(out):\n    split()",
    "an early return": "def f():\n    if Path(out).is_dir():\n        return\n    split()\nf()",
    "a child": "if not os.path.exists(out):\n    os.mkdir(out)\n    os.system('rm data/$(ls data | head -1)')",
}


def launches(set_up):
    write("train.py", HEAD + textwrap.dedent(set_up) + TRAINING)
    os.mkdir("data")
    for row in "1234":
        Path("data", row).write_text(row)
    return launch(*QUICKLY, "train.py", KILL_AT="4"), launch(*QUICKLY, "train.py")


@pytest.mark.parametrize("name", GUARDS)
def test_data_that_is_split_as_the_folder_is_made_is_split_once(name):
    _, rerun = launches(GUARDS[name])
    assert results(rerun.stdout) == ["result: 54 out"] and rerun.stdout.count("step\n") == 3, rerun.stderr


def test_under_any_other_guard_the_resume_is_refused_before_it_moves_more():
    _, refused = launches("is_new = not os.path.exists(out)\nif is_new:\n    split()")
    assert "about to move or remove data/2" in refused.stderr and sorted(os.listdir("data")) == ["2", "3", "4"]
    write("train.py", f"{HEAD}if not os.path.exists('out/held/row'):\n    split(){TRAINING}")
    assert results(launch(*QUICKLY, "train.py").stdout) == ["result: 54 out"]


def test_a_search_for_a_free_name_is_no_guard_whatever_follows_it():
    _, rerun = launches(
        """
        if not os.path.exists("runs"):
            os.mkdir("runs")
            os.system("true")
        for number in range(9):
            if not os.path.exists(out := f"runs/{number}"):
                os.mkdir(out)
                os.system("true")
                break
        Path("scratch").touch()
        os.remove("scratch")
        """
    )
    assert results(rerun.stdout) == ["result: 60 runs/0"] and rerun.stdout.count("step\n") == 3, rerun.stderr
