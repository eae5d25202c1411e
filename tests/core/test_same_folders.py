"""Under `resumable run`, a resume names its output as the first launch did."""

import ast
import os
import shutil
import time
from pathlib import Path

import pytest

from harness import results
from launching import QUICKLY, launch, python, write
from resumable._launcher.stamp_sites import stamp_sites

SCRIPT = """
import atexit, datetime, glob, os, time, uuid
from pathlib import Path
from steps import step_done
atexit.register(lambda: print(f"ended at {{time.time()}}"))
os.makedirs("out", exist_ok=True)
{naming}
assert not os.path.exists(folder)
os.makedirs(folder)
Path(folder, "settings").write_text("rate")
logs, total = {{folder: open(f"{{folder}}/log", "w")}}, 0
for step in range(6):
    total += step
    print(total, file=logs[folder], flush=True)
    step_done()
print("result:", folder)
"""
NUMBERING = {
    "the first free number": "folder = next(it for n in range(9) if not os.path.exists(it := f'out/run{n}'))",
    "one more than the highest": "folder = 'out/%d' % (1 + max(map(int, os.listdir('out')), default=0))",
    "a count by a pattern": "folder = 'out/exp' + str(len(glob.glob('out/exp*')) or '')",
}
NAMING = NUMBERING | {
    "a fixed name": "folder = 'out/only'",
    "time.time": "folder = f'out/{int(time.time() * 1000)}'",
    "time.strftime": "folder = time.strftime('out/%Y%m%d-%H%M%S'); time.sleep(1)",
    "a datetime in a variable": "now = datetime.datetime.now(); folder = 'out/' + now.strftime('%m%d_%H%M%S.%f')",
    "isoformat": "folder = 'out/' + datetime.datetime.now(datetime.UTC).isoformat()",
    "a uuid": "folder = 'out/' + uuid.uuid4().hex[:8]",
    "a helper in another module": "from naming import stamp; folder = os.path.join('out', stamp())",
}


def logs():
    return {str(path.parent): path.read_text().split() for path in Path("out").rglob("log")}


WHOLE = ["0", "1", "3", "6", "10", "15"]


@pytest.mark.parametrize("naming", NAMING)
def test_all_launches_write_to_one_folder(naming):
    write("train.py", SCRIPT.format(naming=NAMING[naming]))
    write("naming.py", "import time\ndef stamp():\n    return str(time.time_ns())")
    first, second, last = (launch(*QUICKLY, "train.py", KILL_AT=kill_at) for kill_at in "330")
    assert last.stdout.count("step\n") == 2 and "ended at" in last.stdout, last.stderr
    assert "Warning" not in first.stderr + second.stderr + last.stderr
    assert list(logs().values()) == [WHOLE] and len(list(Path("out").iterdir())) == 1


def test_a_link_to_the_newest_folder_and_a_copy_of_the_project_come_out_as_at_first():
    script = SCRIPT.format(naming="import shutil; folder = 'out/%d' % len(os.listdir('out'))").replace(
        "logs, total",
        "shutil.copytree('.', f'{folder}/code', ignore=shutil.ignore_patterns('out', '__pycache__'))\n"
        "Path('out/latest').unlink(missing_ok=True); os.symlink('0', 'out/latest')\nlogs, total",
    )
    write("train.py", script)
    assert [launch(*QUICKLY, "train.py", KILL_AT=kill_at).returncode for kill_at in "330"] == [-9, -9, 0]
    assert logs() == {"out/0": WHOLE} and sorted(os.listdir("out/0/code")) == ["steps.py", "train.py"]


@pytest.mark.parametrize("naming", NUMBERING)
def test_a_later_job_does_not_move_the_number(naming):
    write("train.py", SCRIPT.format(naming=NUMBERING[naming]))
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    (ours,) = logs()
    assert python("train.py").returncode == 0
    assert results(launch(*QUICKLY, "train.py").stdout) == [f"result: {ours}"]
    assert list(logs().values()) == [WHOLE, WHOLE]


def test_a_folder_that_another_job_has_made_anew_is_left_alone():
    write("train.py", SCRIPT.format(naming=NUMBERING["the first free number"]))
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    shutil.rmtree("out/run0")
    time.sleep(2.1)
    Path("out/run0").mkdir()
    Path("out/run0/settings").write_text("another job's")
    for _ in range(2):
        launch(*QUICKLY, "train.py", KILL_AT="2")
    assert {path.name: path.read_text() for path in Path("out/run0").iterdir()} == {"settings": "another job's"}


def test_an_edited_script_is_not_led_into_a_later_jobs_folder():
    script = SCRIPT.replace(
        "assert not os.path.exists(folder)\nos.makedirs(folder)", "os.makedirs(folder, 0o755, True)"
    )
    write("train.py", script.format(naming="folder = 'out/%d' % len(os.listdir('out'))"))
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    assert python("train.py").returncode == 0
    write("train.py", script.format(naming="folder = 'out/%d' % (1 + len(os.listdir('out')))"))
    assert "perhaps by another job" in launch(*QUICKLY, "train.py").stderr
    assert logs()["out/1"] == WHOLE


WITH_A_LOG = """
import os
from steps import step_done
os.makedirs("logs", exist_ok=True)
log, total = open(f"logs/{NAME}.csv", "w"), 0
for step in range(4):
    total += step
    print(total, file=log, flush=True)
    step_done()
"""


def rows():
    return {path.stem: path.read_text().split() for path in Path("logs").iterdir()}


def test_a_numbered_log_stays_the_same_and_another_jobs_is_left_alone():
    write("train.py", WITH_A_LOG.replace("NAME", "len(next(os.walk('logs'))[2])"))
    assert launch(*QUICKLY, "train.py", KILL_AT="2").returncode == -9
    Path("logs/1.csv").write_text("another")
    assert [launch(*QUICKLY, "train.py", KILL_AT=kill_at).returncode for kill_at in "20"] == [-9, 0]
    assert rows() == {"0": WHOLE[:4], "1": ["another"]}


def test_a_log_whose_name_cannot_be_repeated_is_whole_and_the_earlier_one_is_named():
    write("train.py", WITH_A_LOG.replace("NAME", "os.urandom(4).hex() + 'x'"))
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    (earlier,) = rows()
    assert f"those in {earlier}.csv are there twice" in launch(*QUICKLY, "train.py").stderr
    assert WHOLE[:4] in rows().values()


def test_a_seed_from_the_clock_repeats():
    write(
        "train.py",
        """
        import random, time
        from steps import step_done
        random.seed(time.time())
        order, seen = random.sample(range(99), 5), []
        for step in range(5):
            seen += [order[step]]
            step_done()
        print("result:", seen == order)
        """,
    )
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    assert launch(*QUICKLY, "train.py").stdout == "step\n" * 3 + "result: True\n"


@pytest.mark.parametrize(
    "text",
    [
        "start = time.time(); print(f'{time.time() - start}')",
        "start = datetime.now(); print(f'began {start}'); Budget(start)",
        "print(f'until {time.time() + 60}')",
        "log(time.time())",
        "name = time.strftime('%Y', given)",
        "name = str(simulator.now())",
    ],
)
def test_a_reading_that_may_measure_is_the_launchs_own(text):
    assert not stamp_sites(ast.parse(text))
