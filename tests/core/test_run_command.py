"""`resumable run` and `@checkpointed` alone, on scripts that wrap no loop. Every kill is real."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import resumable
from harness import results
from launching import QUICKLY, launch, python, write


def assert_resumes(command, kill_at, flags=(), start=launch):
    """Returns what the rerun said."""
    plain = python(*command)
    killed = start(*flags, *command, KILL_AT=str(kill_at))
    assert killed.returncode == -9, killed.stderr
    rerun = start(*flags, *command)
    assert results(rerun.stdout) == results(plain.stdout) != [], rerun.stderr
    assert rerun.stdout.count("step\n") == plain.stdout.count("step\n") - kill_at + 1, rerun.stderr
    assert "Warning" not in killed.stderr + rerun.stderr
    return rerun.stderr


SCRIPTS = {
    "nested loops after one that builds the data": """
        rows = []
        for _ in range(6):
            rows.append(rng.random())
        for epoch in range(3):
            for number, row in enumerate(rows[:3], 1):
                weight += row * number * rng.random()
                step_done()
        """,
    "a while over a generator": """
        def forever():
            while True:
                yield from rng.sample(range(9), 2)
        batches, count = forever(), 0
        while (batch := next(batches)) >= 0 and count < 9:
            count += 1
            weight = weight / 2 + batch
            step_done()
            if batch % 2:
                continue
            weight += 1
        """,
    "an iterator over what has only items": """
        class Sampler:
            def __getitem__(self, index):
                self.last = getattr(self, "last", 0) + index + rng.random()
                return self.last
        samples = iter(Sampler())
        for _ in range(8):
            weight += next(samples)
            step_done()
        """,
    "a library that holds NumPy's global generator": """
        import numpy as np, sys, types
        library = sys.modules["statistical"] = types.ModuleType("statistical")
        library.__file__ = "/site-packages/statistical.py"
        library.known = [(np.random.mtrand._rand, iter(np.broadcast(1, 2)))]
        np.random.seed(0)
        for _ in range(8):
            weight += np.random.rand() * bool(library)
            step_done()
        """,
    "a loop that only calls, after one that adds up": """
        class Machine:
            def __init__(self):
                self.parts = []
            def turn(self):
                self.parts.append(rng.random())
        machine = Machine()
        for size in (1, 2):
            weight += size
        for _ in range(8):
            machine.turn()
            step_done()
        weight = weight + sum(machine.parts)
        """,
    "two phases in functions": """
        def train(weight, steps):
            for _ in range(steps):
                weight -= weight * rng.random()
                step_done()
            return weight
        weight = train(weight, 3) + 1
        weight = train(weight, 5)
        """,
    "the loops that lead to a gradient": """
        class Loss:
            def backward(self):
                global weight
                weight += rng.random()
                step_done()
        class Trainer:
            def epoch(self):
                for _ in range(3):
                    Loss().backward()
            def fit(self):
                for _ in range(3):
                    self.epoch()
        for _ in range(3):
            weight *= 1.5
        Trainer().fit()
        """,
    "its own bars": """
        from tqdm import tqdm, trange
        for epoch in trange(3):
            bar = tqdm(range(3), desc="train")
            for item in bar:
                weight += item * rng.random()
                bar.set_postfix(weight=weight)
                step_done()
        """,
}
HEAD = "import random\nfrom steps import step_done\nrng, weight = random.Random(0), 1.0\n"


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_unchanged_script_resumes(name):
    write("train.py", HEAD + textwrap.dedent(SCRIPTS[name]) + "print('result:', weight)")
    said = assert_resumes(["train.py"], 5, QUICKLY)
    assert "resuming at" in said and "chose the loop at train.py:" in said


def test_only_the_loops_that_train_are_chosen_unless_one_is_named():
    write("train.py", HEAD + textwrap.dedent(SCRIPTS["the loops that lead to a gradient"]))

    def chosen(*flags):
        said = launch("--fresh", *flags, "train.py").stderr
        return [line.rpartition(":")[2] for line in said.splitlines() if "chose the loop" in line]

    assert chosen() == ["15", "12"]
    assert chosen("--loop", "train.py:17") == ["17"]
    wrong = launch("--loop", "train.py:16", "train.py")
    assert wrong.returncode == 2 and "The lines with one: 12, 15, 17" in wrong.stderr


def test_a_module_of_a_package_with_its_loops_in_another():
    write("lab/__init__.py", "")
    write("lab/__main__.py", "from . import engine\nprint('result:', engine.fit(), __spec__.name)")
    write(
        "lab/engine.py",
        HEAD + "def fit(w=0):\n    for _ in range(8):\n        w += rng.random(); step_done()\n    return w",
    )
    assert "chose the loop at lab/engine.py:5" in assert_resumes(["-m", "lab"], 4, QUICKLY)
    assert results(python("-m", "lab").stdout), "python must not find rewritten bytecode"


def test_an_unseeded_script_repeats_its_set_up_but_not_another_runs():
    write(
        "train.py",
        """
        import random, numpy as np
        from steps import step_done
        first = [random.random(), np.random.rand(), np.random.default_rng().random(), list(set("abcdefgh"))]
        first.append(random.Random().random())
        total = 0
        for _ in range(4):
            total += first[0]
            step_done()
        print("result:", first)
        """,
    )
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    rerun, again, fresh = (launch(*QUICKLY, *more, "train.py") for more in ([], [], ["--fresh"]))
    assert rerun.stdout.count("step\n") == 2 and "Warning" not in rerun.stderr
    assert results(rerun.stdout) == results(again.stdout) != results(fresh.stdout)


def test_the_directory_follows_from_the_command():
    write("my train.py", "import os\nos.chdir('..')\ntotal = 0\nfor step in range(2):\n    total += step")
    for words in (["--lr", "0.1"], ["--lr", "0.1"], ["--lr", "0.2"]):
        said = launch("my train.py", *words).stderr
    folders = list(Path("resumable-runs").iterdir())
    assert len(folders) == 2 and any(str(folder.absolute()) in said for folder in folders)
    assert all(resumable.load(folder).variables["total"] == 1 for folder in folders)


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('a reason')", "raise KeyError('why')"])
def test_it_behaves_as_python_does(ending):
    write(
        "folder/train.py",
        f"""
        import multiprocessing, sys
        def double(number):
            return 2 * number
        if __name__ == "__main__":
            print(sys.argv, sys.orig_argv, sys.path[0], __file__, __spec__, __package__)
            print(sys.modules["__main__"].double(1))
            total = 0
            for step in range(2):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    total += pool.apply(double, [step])
            print(total)
            {ending}
        """,
    )
    words = ["folder/train.py", "--dir", "its own", "-m", "--help"]
    plain, launched = python(*words), launch(*words)
    errors = [line for line in launched.stderr.splitlines() if not line.startswith("resumable: ")]
    assert (launched.returncode, launched.stdout, errors) == (plain.returncode, plain.stdout, plain.stderr.splitlines())


def test_a_script_without_a_loop_is_told_so_and_leaves_nothing():
    write("train.py", "print('usage')")
    assert "Name it with --loop" in launch("train.py").stderr and not Path("resumable-runs").exists()


def test_wrapped_loops_win_and_get_the_run():
    loops = "for _ in range(2):\n    weight += rng.random()\n"
    loops += "for _ in resumable.loop(range(6)):\n    weight += 1; step_done()"
    write("train.py", f"import resumable\n{HEAD}{loops}\nprint('result:', weight)")
    assert "chose" not in assert_resumes(["train.py"], 4, QUICKLY)


def test_a_script_with_its_own_run_runs_as_it_is():
    write("train.py", "import resumable\nwith resumable.Run('own'):\n    for _ in resumable.loop(range(2)): pass")
    assert "a Run of its own" in launch("train.py").stderr
    assert resumable.Store("own").names() and not Path("resumable-runs").exists()


def test_the_drill_proves_it():
    write("train.py", HEAD + textwrap.dedent(SCRIPTS["a while over a generator"]) + "print('result:', weight)")
    done = python("-m", "resumable", "drill", "--", sys.executable, "-m", "resumable", "run", "train.py")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_decorator_alone_reaches_the_functions_that_it_calls_and_leaves_them_as_they_were():
    write(
        "train.py",
        HEAD
        + textwrap.dedent("""
        import builtins, os, resumable
        def epoch(weight):
            for _ in range(3):
                weight += rng.random()
                step_done()
            return weight
        def train():
            weight, done = 0, 0
            while done < 3:
                weight, done = epoch(weight), done + 1
            return weight
        before = epoch.__code__, train.__code__, set(vars(builtins))
        wrap = resumable.checkpointed("run", every=0, background=False) if "WRAP" in os.environ else lambda plain: plain
        print("result:", wrap(train)(), before == (epoch.__code__, train.__code__, set(vars(builtins))))
        """),
    )
    assert_resumes(["train.py"], 5, start=lambda *words, **env: python(*words, WRAP="1", **env))


def test_the_decorator_chooses_nothing_if_it_is_given_a_wrapped_loop():
    write(
        "train.py",
        """
        import resumable
        @resumable.checkpointed("run")
        def train(batches, total=0):
            for _ in range(1):
                for batch in batches:
                    total += batch
        train(resumable.loop(range(3), "given"))
        """,
    )
    assert "chose" not in python("train.py").stderr
    assert [loop.name for loop in resumable.load("run").progress] == ["given"]


def test_advice_names_flags_that_work():
    body = "for _ in range(6):\n    weight += 1; next(held['it']); step_done()\nprint('result:', weight)"
    write("train.py", f"{HEAD}held = {{'it': eval('(n for n in range(9))')}}\n{body}")
    assert "--allow-inexact" in launch(*QUICKLY, "train.py", KILL_AT="4").stderr
    refused = launch(*QUICKLY, "train.py")
    flags = shlex.split(re.search(r"pass (--ignore \S+)\. ", refused.stderr)[1])
    assert refused.returncode == 1 and launch(*QUICKLY, *flags, "train.py").stdout.count("step\n") == 3


def test_time_since_a_start_in_set_up_goes_on_beside_a_stamp():
    write(
        "train.py",
        """
        import os, time
        from steps import step_done
        began, stamp, last, total = time.perf_counter(), time.time(), 0.0, 0
        os.mkdir(str(stamp))
        for step in range(4):
            time.sleep(0.5 * (step == 0))
            assert last < (last := time.perf_counter() - began) and os.path.isdir(str(stamp))
            total += step
            step_done()
        print("result:", total)
        """,
    )
    assert_resumes(["train.py"], 3, QUICKLY)


def test_a_debugger_stops_at_the_users_line_in_a_chosen_loop():
    write("train.py", "total = 0\nwhile total < 30:\n    total += total + 7\nprint('result:', total)\n")
    commands = ["break train.py:3", "continue", "continue", "p 'seen', total", "clear 1", "continue", "quit"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    command = [sys.executable, "-m", "pdb", "-m", "resumable", "run", "train.py"]
    done = subprocess.run(command, input="\n".join(commands), env=env, capture_output=True, text=True)
    assert "-> total += total + 7" in done.stdout and "('seen', 7)" in done.stdout, done.stdout + done.stderr
    assert "result: 49" in done.stdout and "chose the loop" in done.stderr


LOOKING = {
    "by name": "['out/last.txt'] if os.path.exists('out/last.txt') else []",
    "by a pattern": "sorted(glob.glob('out/[0-9]*.txt'))",
    "beside a copy of its settings": (
        "os.makedirs('out', exist_ok=True) or shutil.copy('steps.py', 'out') and sorted(glob.glob('out/[0-9]*.txt'))"
    ),
    "in a folder that it makes": "sorted(map(str, Path('out').iterdir())) if Path('out').is_dir() else []",
}


@pytest.mark.parametrize("looking", LOOKING)
def test_a_scripts_own_resume_code_finds_what_it_found_the_first_time(looking):
    write(
        "train.py",
        f"""
        import glob, logging, os, random, shutil
        from pathlib import Path
        from steps import step_done
        logging.basicConfig(filename="own.log", filemode="w", level=logging.INFO)
        saved = {LOOKING[looking]}
        os.makedirs("out", exist_ok=True)
        start, weight = eval(Path(saved[-1]).read_text()) if saved else (0, 1.0)
        rng = random.Random(start)
        for step in range(start, 6):
            weight += rng.random()
            for name in (step, "last") if step % 2 else ():
                Path(f"out/{{name}}.txt").write_text(repr((step + 1, weight)))
            step_done()
        print("result:", start, weight, sorted(os.listdir("out")), Path("own.log").read_text())
        """,
    )
    plain = python("train.py")
    shutil.rmtree("out")
    _, second, last = (launch(*QUICKLY, "train.py", KILL_AT=kill_at) for kill_at in "330")
    assert results(last.stdout) == results(plain.stdout) != [] and last.stdout.count("step\n") == 2, last.stderr
    assert "set-up was not shown" in second.stderr and "Warning" not in second.stderr + last.stderr
    assert "result: 6" in launch("--fresh", "train.py").stdout


WARM_START = """
import os
from pathlib import Path
from steps import step_done
weight = {loading}
for step in range(4):
    weight += 1
    Path("last").write_text(str(weight))
    step_done()
print("result:", weight)
"""


@pytest.mark.parametrize(
    "loading",
    ["float(Path('last').read_text()) if os.path.exists('last') else 10.0", "float(open('last').read())"],
    ids=["a checkpoint of its own", "a file that the loops write over"],
)
def test_without_a_checkpoint_a_launch_that_has_read_what_goes_back_is_refused_once(loading):
    write("train.py", WARM_START.format(loading=loading))
    if "exists" not in loading:
        Path("last").write_text("10")
    _, refused, last = (launch("train.py", KILL_AT=kill_at) for kill_at in "200")
    assert "set-up code has read last as" in refused.stderr and "step" not in refused.stdout, refused.stderr
    assert results(last.stdout) == ["result: 14.0"], last.stderr


def test_lines_that_set_up_logs_with_the_time_are_there_once():
    start = "import logging\nlogging.basicConfig(filename='log', format='%(asctime)s %(message)s')\n"
    loop = "for step in range(5):\n    weight += 1; logging.error(step); step_done()"
    write("train.py", f"{HEAD}{start}logging.error('header')\n{loop}")
    assert [launch(*QUICKLY, "train.py", KILL_AT=kill_at).returncode for kill_at in "320"] == [-9, -9, 0]
    assert [line.split()[-1] for line in Path("log").read_text().splitlines()] == ["header", *"01234"]


def test_what_set_up_makes_once_is_not_hidden_from_it():
    making = "import os\nif not os.path.exists('data'):\n    os.mkdir('data'); open('data/rows', 'x').close()\n"
    loop = "for _ in range(4):\n    weight += len(os.listdir('data')); step_done()\nprint('result:', weight)"
    write("train.py", f"{HEAD}{making}{loop}")
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    rerun = launch(*QUICKLY, "train.py")
    assert rerun.stdout.count("step\n") == 2 and "not shown" not in rerun.stderr, rerun.stderr


@pytest.mark.parametrize(
    "free", ["len(os.listdir('out'))", "next(n for n in range(9) if not os.path.exists('out/%d' % n))"]
)
def test_a_resume_does_not_take_the_name_that_another_job_has_since(free):
    numbering = f"import os\nos.path.isdir('out') or os.mkdir('out')\nopen(f\"out/{{{free}}}\", 'w').close()\n"
    write("train.py", f"{HEAD}{numbering}for _ in range(4):\n    weight += 1; step_done()")
    assert launch(*QUICKLY, "train.py", KILL_AT="3").returncode == -9
    Path("out/1").write_text("another job's")
    assert launch(*QUICKLY, "train.py").returncode == 0
    assert Path("out/1").read_text() == "another job's"


def test_what_the_loops_seed_from_entropy_repeats_itself_too():
    drawing = "np.random.seed(); weight += np.random.rand() + random.Random().random(); step_done()"
    write("train.py", f"{HEAD}import numpy as np\nfor _ in range(5):\n    {drawing}\nprint('result:', weight)")
    assert launch("--dir", "killed", *QUICKLY, "train.py", KILL_AT="4").returncode == -9
    os.mkdir("whole")
    shutil.copy("killed/resumable-seed-0.txt", "whole")
    rerun, whole = (launch("--dir", name, "train.py").stdout for name in ("killed", "whole"))
    assert rerun.count("step\n") == 2 and results(rerun) == results(whole) != []


@pytest.mark.parametrize(("start", "steps"), [([], 2), (["nohup"], 5)])
def test_a_hangup_right_after_a_stop_signal_or_by_itself_is_saved_but_under_nohup(start, steps):
    loop = "for step in range(5):\n    weight += 1\n    step == 1 and [os.kill(os.getpid(), it) for it in SIGNALS]"
    for name, signals in {"alone": [1], "shutdown": [15, 1]}.items():
        write("train.py", f"import os\n{HEAD}SIGNALS = {signals}\n{loop}")
        subprocess.run(
            [*start, sys.executable, "-m", "resumable", "run", "--dir", name, "train.py"], capture_output=True
        )
    assert [resumable.load(name).progress[0].index for name in ("alone", "shutdown")] == [steps, 2]
