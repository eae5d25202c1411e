"""What the user is told, and that each remedy works."""

import argparse
import hashlib
import inspect
import logging
import random
import re
import socket
import subprocess
import sys
import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import resumable
from harness import Child, Crash, assert_exact, results
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs
from resumable._state.checks.verdicts import Account
from resumable._state.snapshot.capture import capture

SCRIPT = """\
import hashlib, os, sys, threading
import numpy as np
import resumable
options, readings = {{}}, []
{set_up}
with resumable.Run("run", bar="none", **options):
    for epoch in resumable.loop(range(3), "epoch"):
        for batch in resumable.loop(range(3), "train"):
            step = 3 * epoch + batch
            {step}
print("result:", readings)
"""
WRAPPER = """
class Digest:
    def __init__(self): self.load_state_dict(b"")
    def update(self, data): self.fed += data; self.hasher.update(data)
    def state_dict(self): return self.fed
    def load_state_dict(self, fed): self.fed, self.hasher = fed, hashlib.md5(fed)
digest = Digest(); """
HELPER = "count = 0\nclass Box:\n    total = 0\n"
LATE_CLASS = "box = box or Box(); box.total += 1; readings.append(box.total)"
COUNT = "helper.count += 1; readings.append(helper.count)"


#: The set-up and the step that are warned of, what the warning says, and both again once its remedy is applied.
WARNINGS = {
    "a live generator": (
        "def forever():\n    while True: (yield 3), (yield 1)\nstream = forever()",
        "readings.append(next(stream))",
        r"train.py:7: InexactWarning: stream is a live iterator.*middle of an expression.*resumable.cycle\(data\)",
        "stream = resumable.cycle([3, 1, 4, 1])",
        None,
    ),
    "state in C": (
        "digest = hashlib.md5()",
        "digest.update(b'x'); readings.append(getattr(digest, 'hasher', digest).hexdigest())",
        "train.py:5: InexactWarning: digest is a HASH.*whose state_dict and load_state_dict",
        WRAPPER,
        None,
    ),
    "something that no result depends on": (
        "import socket; tools = {'net': [socket.socket()]}",
        "readings.append(len(tools))",
        re.escape("""pass ignore=["tools['net'][0]"]"""),
        """import socket; tools = {'net': [socket.socket()]}; options['ignore'] = ["tools['net'][0]"]""",
        None,
    ),
    "a class defined in the loops": (
        "box = None",
        f"Box = type('Box', (), {{'total': 0}}); {LATE_CLASS}",
        "box is a Box, a class that was defined inside the loops.*Define the class before the loops",
        "box, Box = None, type('Box', (), {'total': 0})",
        LATE_CLASS,
    ),
    "a class imported in the loops": (
        "box = None",
        f"from helper import Box; {LATE_CLASS}",
        "from helper, which was first imported inside the loops.*Put `import helper` at the top",
        "import helper; box = None",
        None,
    ),
    "a module imported in the loops": (
        "def count():\n    import helper\n    helper.count += 1\n    return helper.count",
        "readings.append(count())",
        "helper:count changes, but helper was first imported inside the loops.*Put `import helper` at the top",
        "import helper\ndef count():\n    import helper\n    helper.count += 1\n    return helper.count",
        None,
    ),
    "a function whose code cannot be found": (
        "rule = None",
        "rule = rule or eval('lambda x: 2 * x'); readings.append(rule(step))",
        "rule is the function <lambda>, whose code a resume cannot find.*Define it in the script",
        "rule = None",
        "rule = rule or (lambda x: 2 * x); readings.append(rule(step))",
    ),
    "a file that is opened in the loops and kept": (
        "log = None",
        "log = log or open('steps.log', 'w'); print(step, file=log, flush=True)",
        "log is a TextIOWrapper that was made inside the loops.*Make it before them",
        "log = open('steps.log', 'w')",
        None,
    ),
    "a file that is closed in the loops": (
        "log = open('steps.log', 'w')",
        "log.closed or (print(step, file=log), log.close())",
        "log is a TextIOWrapper that was closed inside the loops.*Close it after them",
        "log = open('steps.log', 'w')",
        "step or print(step, file=log, flush=True)",
    ),
    "a text file that is iterated": (
        "lines = open(__file__)",
        "readings.append(next(lines))",
        r"cannot tell its position.*Read it with readline\(\)",
        "lines = open(__file__)",
        "readings.append(lines.readline())",
    ),
    "a folder with a time stamp": (
        "import time; os.mkdir(out := f'out-{time.time_ns()}')",
        "open(f'{out}/{step}', 'w').close(); readings.append(step and os.path.exists(f'{out}/0'))",
        "out is 'out-\\d+', a name with a time stamp.*Give it a name that stays the same",
        "os.makedirs(out := 'out', exist_ok=True)",
        None,
    ),
    "a dictionary keyed by id()": (
        "layer, counts = np.zeros(1), {}",
        "counts[id(layer)] = counts.get(id(layer), 0) + 1; readings.append(sum(counts.values()))",
        r"counts: it is keyed by id\(\).*Key it by the object or its name",
        "layer, counts = np.zeros(1), {}",
        "counts['layer'] = counts.get('layer', 0) + 1; readings.append(sum(counts.values()))",
    ),
}


def write_script(folder, set_up, step):
    folder.mkdir()
    (folder / "helper.py").write_text(HELPER)
    (folder / "train.py").write_text(SCRIPT.format(set_up=set_up, step=step))
    return folder / "train.py"


@pytest.mark.parametrize("case", WARNINGS)
def test_a_warning_comes_once_in_the_first_steps_and_its_remedy_works(tmp_path, case):
    set_up, step, message, mended_set_up, mended_step = WARNINGS[case]
    script = write_script(tmp_path / "before", set_up, f"{step}; print('step', step, flush=True)")
    output = Child([script], script.parent, strict=False).wait().output
    assert re.search(message, output.partition("step 1")[0]), output
    assert "lost: nothing" not in output or case in ("a log that is opened at each step", "a folder with a time stamp")
    assert output.count("InexactWarning") == 1 and results(output), output
    assert_exact(tmp_path, write_script(tmp_path / "after", mended_set_up, mended_step or step))


def verdicts_now():
    program = Exception(resumable.current()._job._state.program)  # out of discovery's sight
    return (lambda scan: Account(scan, program.args[0].tracker, capture(program.args[0].tracker, scan), set(), []))(
        program.args[0].scan(full=True)
    ).verdicts()


def test_each_value_gets_one_verdict():
    def train():
        data, history, logger, cache, hasher = np.ones(3), [], logging.getLogger("x"), [], hashlib.md5()
        with Run("run", ignore="cache"):
            for step in loop(range(2)):
                batch = data * 2
                history.append(batch.sum())
                logger.debug("%s %s", cache, hasher)
                if step:
                    found = verdicts_now()
        return found

    with pytest.warns(InexactWarning, match="hasher"):
        verdicts = train()
    names = [verdicts[path].name for path in ("history", "data", "batch", "cache", "logger", "hasher")]
    assert names == ["SAVED", "UNCHANGED", "DEAD", "IGNORED", "HARMLESS", "LOST"]


def test_the_report_comes_after_the_first_step_with_sizes_and_no_noise(caplog):
    def train():
        parser, signature, pool = argparse.ArgumentParser(), inspect.signature(train), ThreadPoolExecutor(1)
        weights, best, lock = np.zeros(5000), 0, threading.Lock()
        with Run("run"), pool:
            for _ in loop(range(9), "epoch"):
                for step in loop(range(9), "train"):
                    if step:
                        return caplog.messages, best, parser, signature, lock
                    weights += pool.submit(abs, 1).result()
                    best = 1

    first, second = train()[0]
    assert re.fullmatch(r"a save to .*run will hold about 40 kB: weights \(40 kB\), best", first), first
    assert second == "save points in: epoch, train; lost: nothing"
    assert not resumable.Store("run").names()


def test_what_cannot_be_read_is_no_alarm_once_the_code_is_done_with_it():
    def train():
        peeked = (item for item in range(9))
        first = next(peeked)
        with socket.socket() as probe:
            probe.fileno()
        with Run("run"):
            for _ in loop(range(2)):
                first += 1
        return first

    assert train() == 2


@pytest.mark.parametrize(
    ("folder", "module"),
    [("site-packages", "stopping"), *(("project", it) for it in ("progress", "datasets", "wandb"))],
)
def test_it_does_not_matter_who_wrote_a_class_or_whether_it_is_callable(tmp_path, folder, module):
    """Nor whether the user's module has the name of a library."""
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{module}.py").write_text(
        "class Patience:\n    def __init__(self): self.waited, self.trace = 0, print\n"
        "    def __call__(self): self.waited += 1; return self.waited"
    )
    set_up = f"sys.path.insert(0, {str(tmp_path / folder)!r}); import {module}; patience = {module}.Patience()"
    assert_exact(tmp_path, write_script(tmp_path / "script", set_up, "readings.append(patience())"))


@pytest.mark.parametrize(
    ("set_up", "step", "is_saved"),
    [
        (
            "exec('pass'); names = [globals()[name] for name in ['np']]",
            "vars(os); hasattr(os, 'x') and os.eval()",
            False,
        ),
        ("", "locals()", True),
        ("", "[eval('0') for _ in [0]]", True),
        ("def peek(): return globals()['last']", "pass", True),
    ],
)
def test_a_variable_is_dead_unless_the_code_can_still_read_it_by_reflection(tmp_path, set_up, step, is_saved):
    script = write_script(tmp_path / "script", set_up, f"{step}; last = np.ones(3)")
    script.write_text(script.read_text().replace('"train")', '"train", save_every=4)').replace("**options", "keep=9"))
    assert Child([script], tmp_path).wait().code == 0
    assert ("last" in resumable.load(tmp_path / "run/ckpt-00000001").variables) == is_saved


def test_a_state_dict_that_raises_is_a_warning_and_the_job_goes_on():
    class Refusing:
        def state_dict(self):
            raise NotImplementedError("only when stateful")

        load_state_dict = state_dict

    source = Refusing()
    with pytest.warns(InexactWarning, match="source is a Refusing.*only when stateful"), Run("run"):
        for _ in loop(range(2)):
            assert source
    assert resumable.load("run").progress[0].index == 2


@pytest.mark.usefixtures("without_sources")
def test_an_iterator_that_a_state_dict_forgets_is_warned_of():
    class Trainer:
        def __init__(self):
            self.stream = (item for item in range(9))

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    trainer = Trainer()
    with pytest.warns(InexactWarning, match="trainer.stream is a live iterator"), Run("run"):
        for _ in loop(range(2)):
            next(trainer.stream)


def test_a_thread_that_appends_during_saves_is_warned_of_and_ends_no_training():
    def produce():
        while not done.is_set():
            small.append([0])
            large.append([0])

    small, large, done = deque(maxlen=500), deque(maxlen=3000), threading.Event()
    producer, interval = threading.Thread(target=produce, name="producer"), sys.getswitchinterval()
    producer.start()
    sys.setswitchinterval(1e-5)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught, Run("run", ignore="producer"):
            for _ in loop(range(2)):
                for _ in loop(range(2), save_every=1):
                    len(small), len(large)
    finally:
        sys.setswitchinterval(interval)
        done.set()
    told = sorted(str(warning.message).partition(", so")[0] for warning in caught)
    assert told == [f"{name} is shared with the thread 'producer'" for name in ("large", "small")]


def test_a_renamed_function_around_the_inner_loop_is_refused():
    def one_epoch():
        total = 0
        for step in loop(range(3), "train", save_every=1):
            total += 1
            if step == 2:
                raise Crash

    def train():
        forget_earlier_runs()
        with Run("run"):
            for _ in loop(range(2), "epoch"):
                one_epoch()

    with pytest.raises(Crash):
        train()
    one_epoch.__code__ = one_epoch.__code__.replace(co_name="renamed")
    with pytest.raises(ResumeError, match=r"one_epoch:total: .*no one_epoch around the loop"):
        train()


def test_a_run_leaves_open_as_it_was():
    before = open
    with Run("run"):
        for _ in loop(range(1)):
            random.random()
    assert open is before


def test_without_discovery_that_layer_is_not_loaded():
    code = (
        "import sys, resumable as r\nwith r.Run('run', {'seen': []}, discover=False):\n for _ in r.loop([1]): pass\n"
        "print([name for name in sys.modules if name.startswith('resumable._discovery')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
