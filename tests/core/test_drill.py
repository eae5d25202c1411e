"""The drill, on real processes with real kills. State goes missing only in ways that discovery cannot mend."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from drilling import forked_drill
from harness import wait_until
from resumable._probe.walk import Walk
from resumable._tools.cli import main
from resumable._tools.drill.workspace import Workspace
from resumable.testing import drill

#: A variable that a library sets is not saved.
HIDDEN_COUNT = (
    "exec(\"environ['COUNT_KEY'] = str(int(environ.get('COUNT_KEY', 0)) + 1)\", "
    "{'__name__': 'json', 'environ': os.environ})"
)


@pytest.fixture
def script(tmp_path):
    def write(body="", setup="", after="", options=""):
        (tmp_path / "helper.py").write_text("counter = 0\n")
        (tmp_path / "train.py").write_text(
            "import os, pickle, random, shutil, sys, time, warnings, helper, resumable, numpy as np\n"
            f"weights, started = np.zeros(2), time.time()\n{setup}\n"
            f"with resumable.Run('real', {options}):\n"
            "    for epoch in resumable.loop(range(3), 'epoch'):\n"
            "        for item in resumable.loop(range(3), 'train'):\n"
            f"            weights += 0.5\n{textwrap.indent(body, ' ' * 12)}\n{after}\n"
        )
        return tmp_path / "train.py"

    return write


@pytest.fixture
def drilled(tmp_path, script):
    def run(*parts, steps=None, everywhere=False, **named):
        return forked_drill(tmp_path, script(*parts, **named), steps=steps, everywhere=everywhere)

    return run


def assert_verdict(report, verdict, *words):
    assert report.verdict == verdict, str(report)
    assert [word for word in words if word not in str(report)] == [], str(report)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_command_passes_an_exact_script_and_leaves_its_folder_as_it_was(tmp_path, script, capsys):
    setup = "random.seed(0)\nopen('notes.txt', 'w').close()\nlog = 'log.csv'"
    body = "weights += random.random()\nelapsed = time.time() - started\nprint(epoch, item, file=open(log, 'a'))"
    train = script(body, setup)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "log.csv").write_text("an earlier run\n")
    before = files_in(tmp_path)
    code = main(["drill", "--steps", "9", "--", sys.executable, str(train)])
    output = "".join(capsys.readouterr())
    assert code == 0, output
    assert "side effects" in output and "kill 5 of 5" in output and "most likely) in started, elapsed" in output
    assert "what the code after it prints and writes, were not compared" in output
    assert files_in(tmp_path) == before and not (tmp_path / "real").exists()


def test_the_command_names_the_cause_before_its_effects(script, capsys):
    train = script("helper.counter += 1\nweights += helper.counter", options="{'w': weights}, discover=False")
    code = main(["drill", "--json", "--", sys.executable, str(train)])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["verdict"]) == (1, "differs")
    assert report["findings"][0].startswith("helper.counter was not restored") and "state=" in report["findings"][0]
    assert "weights" in report["findings"][1] and len(report["findings"]) == 2


def test_what_was_not_restored_is_exact_once_state_names_it(drilled):
    parts = "lost.append(item)\nweights += len(lost)", "lost = []"
    assert_verdict(drilled(*parts, options="ignore='lost'", steps=4), "differs", "Name such state in state=")
    assert_verdict(drilled(*parts, options="state={'lost': lost}", steps=4), "exact")


def test_the_users_own_sitecustomize_still_runs(tmp_path, script, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("GREETING = 'hello from the site'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    train = script(setup="import sitecustomize\nsys.exit(sitecustomize.GREETING)")
    assert_verdict(drill([sys.executable, train]), "unknown", "hello from the site")


# Values


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("lost = []", "lost.append(item)"),
        ("lost = {}", "lost[epoch, item] = 0.5"),
        ("lost = set()", "lost.add((epoch, item))"),
        ("class Box:\n    __slots__ = ['n']\nlost = Box(); lost.n = 0", "lost.n += 1"),
        ("class Box: pass\nlost = Box()", "lost.n = getattr(lost, 'n', 0) + 1"),
        ("import itertools; lost = itertools.count()", "next(lost)"),
        ("lost = np.random.default_rng(0)", "lost.random()"),
    ],
)
def test_a_lost_value_differs_though_nothing_depends_on_it(drilled, setup, body):
    report = drilled(body, setup, options="ignore='lost'")
    assert_verdict(report, "differs")
    assert report.findings[0].startswith("lost") and "was not restored" in report.findings[0], str(report)


def test_a_dead_variable_is_not_taken_for_the_cause(drilled):
    report = drilled("batch = item + 1\nlost += batch", "batch = lost = 0", options="ignore=['lost', 'batch']")
    assert report.findings[0].startswith("lost was not restored") and "batch" not in str(report)


def test_the_locals_of_a_function_that_breaks_out_of_its_loop_are_compared(tmp_path):
    (tmp_path / "train.py").write_text(
        "import resumable\n@resumable.checkpointed('real', ignore='total')\ndef train():\n    total = 0\n"
        "    for step in resumable.loop(range(9)):\n        total += step\n        if step == 6:\n            break\n"
        "train()"
    )
    assert_verdict(forked_drill(tmp_path, tmp_path / "train.py"), "differs", "total (in train) was not restored")


def test_state_in_the_environment_is_found_by_its_effect(drilled):
    report = drilled(f"{HIDDEN_COUNT}\nweights += int(os.environ['COUNT_KEY'])")
    assert_verdict(report, "differs", "weights differs", "the environment")


def test_leftovers_caches_and_an_unused_unseeded_generator_are_exact(drilled):
    setup = "cache, batch, unused = {}, None, np.random.default_rng()"
    body = "batch = [epoch, item]\nif epoch == 0:\n    early = item\nweights += cache.setdefault(item, item / 7)"
    assert_verdict(drilled(body, setup, options="ignore=['cache', 'batch']"), "exact")


def test_a_kill_at_every_point_is_exact(drilled):
    report = drilled("last = weights * 2", "last = None", "print(weights)", everywhere=True)
    assert_verdict(report, "exact")
    assert len(report.kills) == 16


def test_timings_are_known_by_their_behaviour(drilled):
    setup = "from time import perf_counter\nloss, rows, score = np.zeros(9), [], 0"
    body = (
        "mark = perf_counter()\nloss[3 * epoch + item] = 1000 * (perf_counter() - mark)\n"
        "rows.append({'a': item / 3, 'b': perf_counter() - mark})\nscore = int(9 / (time.time() - started))"
    )
    assert_verdict(drilled(body, setup), "exact", "loss", "score")


def test_a_timing_that_the_straight_runs_round_alike_is_no_difference(drilled):
    # Only a resumed run is quick.
    body = "if epoch == item == 0:\n    time.sleep(0.5)"
    assert_verdict(drilled(body, after="print('took', int(2 * (time.time() - started)))"), "exact")


@pytest.mark.parametrize(
    ("setup", "body", "reason"),
    [
        ("", "weights += random.random()", "does not repeat itself: weights"),
        ("", "weights += np.random.default_rng().normal() - 9", "does not repeat itself: weights"),
        ("elapsed_time = 0", "elapsed_time += random.random()", "does not repeat itself: elapsed_time"),
        ("", "1 / 0", "ZeroDivision"),
    ],
)
def test_it_cannot_tell_if_the_straight_runs_differ_or_fail(drilled, setup, body, reason):
    assert_verdict(drilled(body, setup), "unknown", reason)


def test_a_filtered_warning_still_rules_out_exact(drilled):
    setup = "warnings.simplefilter('ignore')\nones = eval('(1 for _ in range(99))')"
    report = drilled("weights += next(ones)", setup)
    assert report.verdict != "exact" and "InexactWarning" in str(report) and "ones" in str(report)


def test_matching_ends_with_a_warning_are_unknown(drilled):
    report = drilled("warnings.warn('x is lost', resumable.InexactWarning)", "warnings.simplefilter('ignore')")
    assert_verdict(report, "unknown", "ended like the straight one", "x is lost")


def test_a_run_directory_that_changes_is_noticed(tmp_path, script):
    train = script()
    train.write_text(train.read_text().replace("'real'", "str(time.time())"))
    report = forked_drill(tmp_path, train)
    assert_verdict(report, "differs", "started over instead of resuming")
    assert len(report.findings) == 2 and "named after the time of this launch" in report.findings[1]


def test_a_crash_after_the_resume_comes_with_its_cause(drilled):
    report = drilled("seen.append(0)", "seen = []", "assert len(seen) == 9", options="ignore='seen'")
    assert_verdict(report, "differs", "AssertionError")
    assert report.findings[0].startswith("seen was not restored")


# Prints and files


def test_a_timing_does_not_hide_the_number_beside_it(drilled):
    after = "print(f\"took {time.time() - started}, count={os.environ.get('COUNT_KEY')}\")"
    assert_verdict(drilled(HIDDEN_COUNT, after=after), "differs", "prints after training", "count=9")


@pytest.mark.parametrize("name", ["log.csv", "../outside.csv", ".hidden/log.csv"])
def test_a_log_is_put_back_and_differs_only_if_the_run_leaves_it_alone(tmp_path, script, name):
    folder = tmp_path / "work"
    (folder / ".hidden").mkdir(parents=True)
    (folder / name).write_text("mine\n")
    body = f"with open('{name}', 'a') as file:\n    print(time.time(), epoch, item, sep=',', file=file)"
    report = forked_drill(folder, script(body, options=f"ignore='./{name}'"))
    assert_verdict(report, "differs", name.lstrip("./"), "10 lines", "instead of 9", "keep it out of ignore=")
    assert_verdict(forked_drill(folder, script(body)), "exact")
    assert (folder / name).read_text() == "mine\n"


def test_state_in_a_file_starts_afresh_in_each_trial(tmp_path, drilled):
    setup = "from pathlib import Path\nif not os.path.exists('count'):\n    Path('count').write_text('0')"
    body = "Path('count').write_text(str(int(Path('count').read_text()) + 1))"
    assert_verdict(drilled(body, setup), "exact")
    assert_verdict(drilled(body, setup, options="ignore='./count'"), "differs", "count differs: '10' instead of '9'")
    assert not (tmp_path / "count").exists()


def test_a_buffer_in_a_memory_map_starts_afresh_in_each_trial(tmp_path, drilled):
    setup = "os.path.exists('data') or np.ones(9).tofile('data')\ndata = np.memmap('data', float)"
    assert_verdict(drilled("data[item] += 1\nweights += data.sum()", setup), "exact")
    assert not (tmp_path / "data").exists()


def test_a_write_that_an_adapter_announces_is_undone_by_both_journals(tmp_path, drilled):
    (tmp_path / "sum").write_text("0\n")
    body = (
        "total = int(open('sum').read()) + 1\n"
        "with resumable.adapter.writing('sum'):\n    os.system(f'echo {total} > sum')"
    )
    report = drilled(body, "import resumable.adapter")
    assert_verdict(report, "exact")
    assert (tmp_path / "sum").read_text() == "0\n" and not list(tmp_path.glob("*.before-drill-*"))


def test_what_hidden_folders_and_child_processes_get_is_put_back_or_named(tmp_path, script):
    names = [".out/model", ".cache/model", "forked", "started", "by-a-shell", "grown", "unclosed"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    after = textwrap.dedent("""
        import subprocess
        for name in ('.out/model', '.cache/model'):
            open(name, 'w').write('trial')
        if not os.fork():
            open('forked', 'w').write('trial'), os._exit(0)
        os.wait()
        check = "import sys; open('started', 'w').write('trial'); assert 'numpy' not in sys.modules"
        subprocess.run([sys.executable, '-c', check], check=True)
        os.system('echo trial > by-a-shell; echo trial > new; echo trial >> grown')
        unclosed = open('unclosed', 'a')
        unclosed.write('trial')
        sys.exit(3)
    """)
    report = drill([sys.executable, script(after=after)], cwd=tmp_path)
    assert_verdict(report, "unknown", "exited with 3", "in by-a-shell.before-drill-1", "wrote them: new", "grown grew")
    kept = {*names, "by-a-shell.before-drill-1"} - {"by-a-shell", "grown"}
    assert {name: (tmp_path / name).read_text() for name in kept} == dict.fromkeys(kept, "mine")


def test_another_jobs_rows_and_files_among_the_commands_are_not_destroyed(tmp_path, script):
    (tmp_path / "log").write_text("mine\n")
    setup = "os.mkdir('out')\nprint('trial', file=open('log', 'a'))"
    other_job = "os.system('echo theirs >> log; echo theirs > out/theirs')"
    report = forked_drill(tmp_path, script(f"{other_job}\nprint('trial', file=open('log', 'a'))\n1 / 0", setup))
    assert (tmp_path / "log").read_text() == "mine\ntheirs\n"
    aside = Path(next(note for note in report.notes if "taken away" in note).rpartition(" is in ")[2])
    assert (aside / "out/theirs").read_text() == "theirs\n"
    shutil.rmtree(aside.parent)


@pytest.mark.parametrize(
    "write", ["np.savez_compressed(name + '.npz', count)", "pickle.dump([time.time(), count], open(name, 'wb'))"]
)
def test_a_wrong_file_with_a_stamped_name_differs(drilled, write):
    after = f"name, count = f'result-{{time.time_ns()}}', int(os.environ['COUNT_KEY'])\n{write}"
    assert_verdict(drilled(HIDDEN_COUNT, after=after), "differs", "the file result-")


def test_stamped_names_and_times_inside_files_are_exact(tmp_path, drilled):
    setup = "out = f'out/{time.time_ns()}'\nos.makedirs(out)\nnames = []"
    setup += "\nline = lambda: f'{time.ctime()} {weights}' + os.linesep"
    body = "names.append('loss')\nwith open(f'{out}/log', 'ab') as file:\n    file.write(line().encode())"
    after = "pickle.dump([names, time.time()], open('end.pkl', 'wb'))\nnp.savez(f'{out}/weights.npz', weights)"
    assert_verdict(drilled(body, setup, after, "ignore='out'"), "exact", "gives a new name to out/")
    assert not (tmp_path / "out").exists()


def test_what_the_command_removes_or_renames_comes_back_and_a_download_stays(tmp_path, script):
    for name in ("old/deep/a", "moved/b", "c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to("c")
    setup = "if not os.path.exists('data'):\n    open('data', 'w').close()"
    after = "shutil.rmtree('old')\nos.rename('moved', 'new')\nos.remove('latest')\nos.replace('c', 'd')\nsys.exit(3)"
    train = script(setup=setup, after=after)
    before = files_in(tmp_path)
    assert_verdict(forked_drill(tmp_path, train), "unknown", "exited with 3")
    assert files_in(tmp_path) == before | {tmp_path / "data": b""} and (tmp_path / "latest").is_symlink()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_drill_that_is_ended_by_a_signal_puts_the_files_back(tmp_path, script, number):
    (tmp_path / "best").write_text("the user's")
    train = script(after="open('best', 'w').close()\nimport time\ntime.sleep(60)")
    with subprocess.Popen([sys.executable, "-m", "resumable", "drill", "--", sys.executable, train]) as process:
        wait_until(lambda: not (tmp_path / "best").read_text())
        process.send_signal(number)
    assert (process.returncode, (tmp_path / "best").read_text()) == (128 + number, "the user's")


def test_an_interrupted_tidying_keeps_the_copies(tmp_path, script, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    (tmp_path / "only").write_text("the only copy")
    monkeypatch.setattr(Workspace, "reset", interrupt)
    with pytest.raises(OSError, match="Its copies are in") as failure:
        forked_drill(tmp_path, script(after="os.remove('only')"))
    rescued = Path(str(failure.value).rpartition(" in ")[2])
    assert b"the only copy" in [path.read_bytes() for path in rescued.rglob("*") if path.is_file()]
    shutil.rmtree(rescued.parent)


def test_files_that_someone_else_changes_meanwhile_are_left_alone(tmp_path, script):
    train = script("1 / 0")
    (tmp_path / "notes.txt").write_text("old")

    def edit(line):
        (tmp_path / "notes.txt").write_text("new")
        (tmp_path / "fresh.txt").write_text("fresh")

    report = forked_drill(tmp_path, train, say=edit)
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "fresh.txt")] == ["new", "fresh"]
    assert (tmp_path / "notes.txt.before-drill-1").read_text() == "old" and "before-drill-1" in str(report)


# The walk


class Touchy:
    def __getattr__(self, name):
        raise AssertionError(name)

    def __getstate__(self):
        raise AssertionError

    __repr__ = __iter__ = __len__ = __getstate__


def test_the_walk_runs_none_of_the_programs_code_and_advances_nothing():
    generator, iterator, walk = (n for n in range(3)), iter([1, 2]), Walk()
    value = {"touchy": Touchy(), Touchy(): 10**5000, "live": [generator, iterator], "lock": threading.Lock()}
    value["itself"] = value
    first = walk.leaves("value", value)
    assert walk.gaps == {} and (next(generator), next(iterator)) == (0, 1)
    changed = {path[:11] for path, leaf in Walk().leaves("value", value).items() if leaf[0] != first.get(path, [0])[0]}
    assert changed == {"['live'][0]", "['live'][1]"}


def test_the_walk_says_where_it_gave_up():
    chain, walk = [], Walk()
    for _ in range(10_000):
        chain = [chain]
    assert len(walk.leaves("chain", chain)) < 100 and walk.gaps == {"chain": "too large"}


def test_the_advice_to_seed_names_the_generator_and_works(drilled):
    body = "weights += noise.random()"
    assert_verdict(drilled(body, "noise = np.random.default_rng()"), "unknown", "Seed noise")
    assert_verdict(drilled(body, "noise = np.random.default_rng(0)"), "exact")
