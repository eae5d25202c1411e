"""A resume touches only what is provably its job's."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from file_trials import assert_goes_on_exactly, assert_refused, go, kill, tree, write
from replaying import printed_ignore
from resumable._files.journal import outputs
from resumable._files.journal.journal import SMALL_BYTES
from resumable._files.undoing import set_aside

ROW = "print(os.environ.get('RUN', 'run'), i, file=log, flush=True)"
SHARING = {
    "held open": {"set_up": "log = open('out/all.csv', 'a')", "body": ROW},
    "reopened": {"body": f"with open('out/all.csv', 'a') as log:\n    {ROW}"},
    "named": {"set_up": "name = resumable.LogFile('out/all.csv')", "body": f"with open(name, 'a') as log:\n    {ROW}"},
    "locked": {
        "set_up": "import fcntl",
        "body": f"with open('out/all.csv', 'a') as log:\n    fcntl.flock(log, 2)\n    {ROW}",
    },
}
REWRITE = "Path('out/latest').write_text(str(i))"


def rows_of(job):
    return [int(row.split()[1]) for row in Path("job/out/all.csv").read_text().splitlines() if row.split()[0] == job]


@pytest.mark.parametrize("name", ["held open", "reopened", "locked"])
def test_two_killed_jobs_share_a_file_and_each_has_its_rows_once(name):
    write(**SHARING[name])
    kill(RUN="a")
    kill(RUN="b", at=17)
    assert [go(RUN=job).steps for job in "aba"] == [10, 5, 0]
    assert rows_of("a") == rows_of("b") == list(range(20))


def test_a_named_log_that_another_job_has_added_to_is_left_alone():
    write(**SHARING["named"])
    kill(RUN="a")
    go(RUN="b")
    go(RUN="a")
    assert rows_of("b") == list(range(20))


def test_a_file_that_another_job_holds_open_is_not_cut():
    write(**SHARING["reopened"])
    kill()
    holder = (
        "import sys; log = open('job/out/all.csv', 'a'); print('b 0', file=log, flush=True); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert_refused("is being written by another job")
        other.communicate(b"\n")
    assert go().steps == 10
    assert (rows_of("run"), rows_of("b")) == (list(range(20)), [0])


@pytest.mark.parametrize("mode", "wa")
def test_a_file_that_was_changed_after_the_kill_moves_nothing(mode):
    write(f"{REWRITE}\nPath(f'out/{{i}}').touch()")
    kill()
    with open("job/out/latest", mode) as file:
        file.write("by hand")
    said = assert_refused("out/latest has been changed by something else")
    kill(at=10, OPTIONS=repr({"ignore": printed_ignore(said)}))
    assert not Path("job/out/13").exists()


def test_consent_leaves_a_file_in_doubt_as_it_is():
    write("if i == 12:\n    Path('out/new').write_text('ours')")
    kill()
    Path("job/out/new").write_text("by hand")
    kill(at=10, RESUMABLE_ALLOW_INEXACT="1", strict=False)
    assert Path("job/out/new").read_text() == "by hand"


def test_a_folder_with_a_strangers_file_stays_and_is_made_again():
    write("os.mkdir(f'out/{i}')")
    kill()
    Path("job/out/12/mine").write_text("by hand")
    assert go().steps == 10
    assert Path("job/out/12/mine").read_text() == "by hand"


def test_a_refusal_after_the_undoing_takes_it_back():
    set_up = "last = None"
    body = f"{REWRITE}\nos.mkdir(f'out/{{i}}')\nprint(i, file=open('out/log', 'a'), flush=True)"
    write(body, set_up, top="Path('out/top').write_text(str(epoch))\nif os.environ.get('ASTRAY'):\n    continue")
    kill()
    assert_refused("on the way back", ASTRAY="1")
    assert_goes_on_exactly()


def test_a_copy_of_a_run_does_not_touch_the_originals_files():
    write(f"{REWRITE}\nPath(f'out/{{i}}').touch()")
    kill()
    before = tree("job/out")
    shutil.copytree("job/run", "job/copy")
    assert_refused("a journal that was written somewhere else", RUN="copy")
    write(f"{REWRITE}\nPath(f'out/{{i}}').touch()", folder="far")
    shutil.copytree("job/run", "far/run")
    go("far")
    assert tree("job/out") == before


@pytest.mark.parametrize("set_up", ["", "shutil.rmtree('out')\nos.mkdir('out')"])
def test_a_project_that_is_moved_as_a_whole_goes_on(set_up):
    body = "os.mkdir(f'out/{i}')\nPath(f'out/{i}/a').write_text('a')\nprint(i, file=open('out/log', 'a'), flush=True)"
    write(f"{REWRITE}\n{body}", set_up)
    kill()
    shutil.copytree("job", "moved")
    before = tree("job/out")
    assert_goes_on_exactly("moved")
    assert tree("job/out") == before


@pytest.mark.parametrize("victim", ["../outside.txt", "out/../../outside.txt", "helper.py", ".profile"])
def test_a_journal_from_elsewhere_makes_no_file_outside_and_no_code(victim):
    write(REWRITE, folder="theirs")
    kill("theirs")
    for entries in Path("theirs/run/resumable-journal").rglob("entries"):
        entries.write_text(entries.read_text().replace("out/latest", victim))
    write(REWRITE)
    shutil.copytree("theirs/run", "job/run")
    go(RESUMABLE_ALLOW_INEXACT="1", strict=False)
    assert not os.path.exists(f"job/{victim}")


def test_a_new_run_in_the_old_folder_undoes_nothing():
    write("Path(f'out/{i}').touch()")
    kill()
    kill(at=0, OPTIONS="{'resume': False}")
    assert Path("job/out/13").exists()


def test_a_link_that_has_taken_a_folders_place_is_not_followed():
    write("os.makedirs('out/sub', exist_ok=True)\nPath('out/sub/latest').write_text(str(i))")
    kill()
    shutil.move("job/out/sub", "job/mine")
    os.symlink("../mine", "job/out/sub")
    assert_refused("is a link now")
    assert Path("job/mine/latest").read_text() == "13"


def test_a_second_name_of_a_file_keeps_its_content():
    body = "Path(f'out/{i}').write_text(str(i))\nos.link(f'out/{i // 2}', 'out/new')\n"
    write(body + "Path('out/latest').unlink(missing_ok=True)\nos.replace('out/new', 'out/latest')")
    kill()
    assert_goes_on_exactly()


def test_only_older_folders_that_were_set_aside_go_and_only_our_files_in_them(monkeypatch):
    monkeypatch.setattr(set_aside, "MOST_BYTES", 25)
    for number in range(4):
        Path("image").unlink(missing_ok=True)
        Path("image").write_text(json.dumps("8 bytes."))
        aside = set_aside.SetAside(os.path.abspath("aside"), os.getcwd())
        aside.add(os.path.abspath("out/file"), "image")
    Path("aside/files-1/mine").write_text("by hand")
    aside.keep_the_budget(newest=1)
    left = sorted(name for name, content in tree("aside").items() if content and ".set-aside" not in name)
    assert left == ["files-1/mine", "files-3/out/file~", "files-4/out/file~"]


def test_a_large_file_that_the_user_has_moved_away_is_not_linked_back():
    write(f"if i % 5 == 4:\n    Path('out/model').write_bytes(str(i).encode().ljust({SMALL_BYTES + 1}))")
    kill()
    os.rename("job/out", "job/kept")
    assert go().steps == 10
    assert Path("job/kept/model").read_bytes().strip() == b"9"


def test_a_replay_leaves_a_shared_file_that_it_reads_in_its_place():
    Path("job/out").mkdir(parents=True)
    Path("job/out/all.csv").touch()
    write(SHARING["reopened"]["body"], top="Path('out/all.csv').read_text()")
    kill(at=15)
    inode = os.stat("job/out/all.csv").st_ino
    assert go().steps == 5
    assert os.stat("job/out/all.csv").st_ino == inode


def test_what_a_replay_has_taken_in_is_set_aside(tmp_path):
    top = "for path in Path('.cache').glob('*'):\n    shutil.copy(path, 'out')\n    path.unlink()"
    write("pass", top=top)
    kill(at=16)
    Path("job/.cache").mkdir()
    Path("job/.cache/new").write_text("arrived since")
    assert "run/set-aside/files-1" in go().output
    assert Path("job/run/set-aside/files-1/out/new~").read_text() == "arrived since"


def test_a_rerun_of_a_finished_run_finds_all_that_the_code_after_the_loops_has_removed():
    body = f"for n in range({outputs.MOST_FILES // 16}):\n    Path(f'out/{{i}}-{{n}}').touch()"
    after = "names = os.listdir('out')\nfor name in names:\n    os.remove(f'out/{name}')\nprint('merged', len(names))"
    write(body)
    with open("job/train.py", "a") as script:
        script.write(textwrap.indent(after, "    "))
    assert [go().output.splitlines()[-1].split()[-1] for _ in range(2)] == [str(outputs.MOST_FILES // 16 * 20)] * 2


def test_what_a_killed_resume_had_displaced_is_set_aside_even_if_it_is_then_ignored():
    write(
        "if i == 16:\n    Path('out/late').write_text('only here')",
        top="os.environ.get('TOP') and os.kill(os.getpid(), 9)",
    )
    kill(at=17)
    kill(TOP="1")
    kill(at=15, OPTIONS="{'ignore': 'out/late'}")
    assert Path("job/run/set-aside/files-1/out/late~").read_text() == "only here"


def test_a_large_file_that_is_emptied_keeps_its_inode_for_whoever_has_it_open():
    Path("job/out").mkdir(parents=True)
    Path("job/out/big").write_bytes(bytes(SMALL_BYTES + 1))
    write("if i == 12:\n    open('out/big', 'w').close()")
    with open("job/out/big", "a") as other:
        assert go().steps == 20
        other.write("theirs")
    assert Path("job/out/big").read_text() == "theirs"


def test_a_log_that_this_job_began_and_another_added_to_keeps_its_header():
    write("if i >= 11:\n    print(i, file=open('out/all.csv', 'a'), flush=True)")
    kill()
    with open("job/out/all.csv", "a") as other:
        other.write("theirs\n")
    assert_refused("was begun by this job")


def test_a_backup_that_is_moved_over_a_half_written_file_stays():
    write("with open('out/best', 'wb') as file:\n    os.environ.get('DIE') == str(i) and os.kill(os.getpid(), 9)")
    Path("backup").write_text("older")
    os.utime("backup", (1e9, 1e9))
    kill()
    os.replace("backup", "job/out/best")
    assert_refused("has been changed by something else")


def test_a_file_that_came_from_an_ignored_folder_stays_where_it_went():
    Path("job/inbox").mkdir(parents=True)
    Path("job/inbox/a").write_text("only here")
    write("if i == 12:\n    os.rename('inbox/a', 'out/a')", options="ignore='inbox/'")
    kill()
    kill(at=10)
    assert Path("job/out/a").read_text() == "only here"


EPOCH_LOG = {"top": "open(f'out/{epoch}', 'w').close()", "body": "print(i, file=open(f'out/{epoch}', 'a'), flush=True)"}


def test_a_replay_that_cannot_be_recorded_is_stopped_before_it_changes_a_file():
    set_up = """
        from resumable._files.journal.journal import Journal
        def full(*_):
            raise OSError(28, "No space left on device")
        if os.environ.get("FULL"):
            Journal.keep_as = full
    """
    write(set_up=set_up, top=EPOCH_LOG["top"], body=f"if i < 15:\n    {EPOCH_LOG['body']}")
    kill(at=16)
    assert_refused("cannot record what the way back", FULL="1")
    assert_goes_on_exactly(steps=5)


def test_a_replay_does_not_empty_an_ignored_file():
    write(**EPOCH_LOG)
    kill(at=16)
    Path("job/out/1").write_text("by hand\n")
    assert go(OPTIONS="{'ignore': 'out/1'}").steps == 5
    assert Path("job/out/1").read_text() == "by hand\n15\n16\n17\n18\n19\n"


@pytest.mark.parametrize("folder", ["staging", ".cache"])
def test_what_an_earlier_step_left_out_of_bounds_is_not_lost_when_a_later_one_moves_it(folder):
    body = f"if i == 7:\n    Path('{folder}/a').write_text('7')\nif i == 12:\n    shutil.move('{folder}/a', 'out')"
    write(f"{body}\ntime.sleep(0.01)", f"os.makedirs('{folder}', exist_ok=True)", options="ignore='staging/'")
    kill()
    kill(at=10)
    assert [path.read_text() for path in Path("job").glob("*/a")] == ["7"]


def test_a_rerun_of_a_finished_run_keeps_its_results():
    write(REWRITE)
    with open("job/train.py", "a") as script:
        script.write("    if not os.path.exists('out/report'):\n        os.mkdir('out/report')\n")
        script.write("        Path('out/latest').write_text('final')\n")
    assert [go().steps for _ in range(3)] == [20, 0, 0]
    assert tree("job/out") == {"latest": b"final", "report": None}


def test_a_result_that_a_sibling_writes_during_set_up_is_not_taken_for_set_ups():
    set_up = "subprocess.run(f'echo {os.environ[\"BEST\"]} > out/latest', shell=True)"
    write(REWRITE, set_up)
    kill(BEST="0.500")
    assert "ResumeError" in go(BEST="0.987").output
    assert Path("job/out/latest").read_text() == "0.987\n"


def test_an_earlier_row_is_not_cut_for_a_later_one_that_the_user_has_deleted():
    write("print('nan' if i in (3, 13) else i, file=open('out/log', 'a'), flush=True)")
    kill()
    Path("job/out/log").write_text(Path("job/out/log").read_text().removesuffix("nan\n"))
    assert_goes_on_exactly()


def test_with_consent_a_move_is_undone_whole_or_not_at_all():
    Path("job/out").mkdir(parents=True)
    Path("job/out/batch").write_text("first")
    os.utime("job/out/batch", (1e9, 1e9))
    write("if i == 12:\n    os.rename('out/batch', 'out/done')")
    kill()
    Path("job/out/batch").write_text("the second")
    kill(at=10, RESUMABLE_ALLOW_INEXACT="1", strict=False)
    assert tree("job/out") == {"batch": b"the second", "done": b"first"}


def test_the_rows_that_a_thread_holds_at_the_save_are_not_cut():
    set_up = """
        import queue
        rows = queue.Queue()
        def in_fours():
            batch = []
            while True:
                batch.append(rows.get())
                if len(batch) == 4:
                    print(*batch, file=open('out/log', 'a'), flush=True)
                    batch = []
        threading.Thread(target=in_fours, daemon=True).start()
    """
    write("rows.put(i)\ntime.sleep(0.02)", set_up, options="ignore='rows'")
    kill(strict=False)
    kill(at=10, strict=False, RESUMABLE_ALLOW_INEXACT="1")
    assert "8 9 10 11" in Path("job/out/log").read_text()


DELIVER = "os.system(f'echo {i} > inbox/batch')"


@pytest.mark.parametrize("options", ["", "ignore='inbox/'"])
def test_no_file_that_another_process_has_delivered_is_lost_to_the_undoing_of_a_move(options):
    body = f"if i in (11, 12):\n    {DELIVER}\n    os.rename('inbox/batch', f'out/{{i}}')"
    write(body, "os.makedirs('inbox', exist_ok=True)", options=options)
    kill()
    kill(at=10)
    found = [*Path("job/inbox").iterdir(), *Path("job/out").iterdir()]
    assert sorted(path.read_text() for path in found) == ["11\n", "12\n"]


def test_a_file_that_is_rewritten_under_a_lock_is_left_to_the_jobs_that_share_it():
    Path("job/out").mkdir(parents=True)
    Path("job/out/all").write_text("--")
    ours = "with open('out/all', 'r+') as file:\n    fcntl.flock(file, fcntl.LOCK_EX)\n    file.write(str(i % 10))"
    write(f"{ours}\nif i == 12:\n    os.system('echo theirs >> out/all')", "import fcntl")
    kill()
    assert_refused("out/all has been changed by something else")


def test_what_a_child_of_an_earlier_step_writes_after_the_save_stays():
    body = """
        if i == 8:
            subprocess.Popen('until [ -e .cache ]; do sleep 0.01; done; echo result', shell=True, stdout=log)
        if i == 11:
            Path('.cache').touch()
            while not os.path.getsize('out/log'):
                time.sleep(0.01)
    """
    write(body, "log = open('out/log', 'a')")
    kill()
    assert go().steps == 10
    assert Path("job/out/log").read_text() == "result\n"


def test_a_replay_does_not_empty_a_file_in_a_place_that_is_left_alone():
    parts = {name: code.replace("out/", ".cache/") for name, code in EPOCH_LOG.items()}
    write(set_up="os.makedirs('.cache', exist_ok=True)", **parts)
    kill(at=15)
    assert go().steps == 5
    assert Path("job/.cache/1").read_text().split()[:5] == ["10", "11", "12", "13", "14"]


def test_a_file_that_a_replay_begins_anew_and_a_child_adds_to_goes_back():
    write(top=f"{EPOCH_LOG['top']}\nos.system(f'echo child >> out/{{epoch}}')", body=EPOCH_LOG["body"])
    kill(at=16)
    assert_goes_on_exactly(steps=5)


def test_a_file_that_is_replaced_and_then_changed_by_another_job_in_the_same_step_stays():
    body = """
        descriptor, name = tempfile.mkstemp(dir='out')
        with os.fdopen(descriptor, 'w') as file:
            file.write(str(i))
        os.replace(name, 'out/board')
        if i == 12:
            os.system('echo theirs >> out/board')
    """
    write(f"if i <= 12:{textwrap.indent(textwrap.dedent(body), '    ')}", "import tempfile")
    kill()
    assert_refused("out/board has been changed by something else")


def test_what_a_late_thread_hands_to_another_stays():
    set_up = """
        from concurrent.futures import ThreadPoolExecutor
        pool, go_on = ThreadPoolExecutor(1), threading.Event()
        pool.submit(int).result()
        def evaluate():
            go_on.wait()
            pool.submit(Path('out/score').write_text, 'of step 8').result()
    """
    body = (
        "if i == 8:\n    threading.Thread(target=evaluate).start()\nif i == 11:\n    go_on.set()\n    time.sleep(0.3)"
    )
    write(body, set_up, options="ignore='go_on'")
    kill(strict=False)
    kill(at=10, strict=False, RESUMABLE_ALLOW_INEXACT="1")
    assert Path("job/out/score").read_text() == "of step 8"


@pytest.mark.parametrize(
    "deed", ["os.replace('out/next', 'out/now')", "os.remove('out/now'), os.link('out/next', 'out/now')"]
)
def test_a_file_that_is_put_back_in_place_spoils_no_other_name_of_its_inode(deed):
    Path("job/out").mkdir(parents=True)
    for name in ("now", "next"):
        Path("job/out", name).write_text(name)
        os.utime(f"job/out/{name}", (1e9, 1e9))
    write(f"if i == 12:\n    {deed}", "logging.getLogger('held').addHandler(logging.FileHandler('out/now'))")
    kill()
    go(DIE="10")
    assert Path("job/out/next").read_text() == "next"


def test_a_file_that_made_way_for_one_from_an_ignored_folder_comes_back_and_both_are_kept():
    for name in ("out/data", "inbox/new"):
        Path("job", name).parent.mkdir(parents=True)
        Path("job", name).write_text(name)
    body = "if i == 12:\n    os.rename('out/data', 'out/old')\n    os.rename('inbox/new', 'out/data')"
    write(body, options="ignore='inbox/'")
    kill()
    kill(at=10)
    assert tree("job/out")["data"] == b"out/data"
    assert tree("job/run/set-aside")["files-1/out/data~"] == b"inbox/new"


def test_a_replay_that_renames_an_ignored_folder_is_undone():
    top = "shutil.rmtree('out/last', True)\nos.rename('out/now', 'out/last')\nos.mkdir('out/now')"
    write(
        "Path(f'out/now/{i}').write_text(str(i))", "os.makedirs('out/now', exist_ok=True)", top, options="ignore='out/'"
    )
    kill(at=16)
    assert_goes_on_exactly(steps=5)


def after_the_loops(code):
    with open("job/train.py", "a") as script:
        script.write(textwrap.indent(code, "    "))


@pytest.mark.parametrize("keep", ["shutil.copy", "os.replace"])
def test_the_rerun_of_a_finished_fold_does_not_take_a_later_folds_output_for_its_own(keep):
    write("Path('out/best').write_text(os.environ['RUN'] * i)")
    after_the_loops(f"{keep}('out/best', 'out/kept-' + os.environ['RUN'])")
    assert go(RUN="a").code == 0
    kill(RUN="b")
    for _ in range(2):
        assert_refused("out/best, which is no longer as this run's loops left it", RUN="a")
    assert Path("job/out/kept-a").read_text() == "a" * 19


def test_an_output_that_the_code_after_the_loops_rewrites_is_not_rewritten_twice():
    write(REWRITE)
    after_the_loops("Path('out/latest').write_text(str(2 * int(Path('out/latest').read_text())))")
    assert [(go().steps, Path("job/out/latest").read_text()) for _ in range(3)] == [(20, "38"), (0, "38"), (0, "38")]


def test_rows_that_are_added_to_a_file_which_the_loops_empty_are_not_taken_for_theirs():
    write("open('out/inbox', 'w').close()\nos.system(f'echo {i} >> out/inbox')")
    kill()
    assert_refused("out/inbox has been changed by something else")


def test_an_ignored_file_that_a_killed_replay_had_emptied_comes_back():
    top = f"{EPOCH_LOG['top']}\nos.environ.get('TOP') and os.kill(os.getpid(), 9)"
    write(EPOCH_LOG["body"], top=top, options="ignore='out/'")
    kill(at=15)
    kill(TOP="1")
    assert go().steps == 5
    assert Path("job/out/1").read_text().split()[:5] == ["10", "11", "12", "13", "14"]


def test_cleared_outputs_that_are_then_ignored_are_set_aside():
    write("Path(f'out/{i}').write_text(str(i))", "shutil.rmtree('out')\nos.mkdir('out')")
    kill()
    assert go(OPTIONS="{'ignore': 'out/'}").steps == 10
    assert Path("job/run/set-aside/files-1/out/3~").read_text() == "3"


def test_a_log_that_a_step_begins_in_each_process_keeps_its_earlier_lines():
    write(
        "logging.basicConfig(filename='out/log', filemode='w', format='%(message)s')\nlogging.error(i)",
        "import logging",
    )
    kill()
    assert go().steps == 10
    kept = max(Path("job/run/set-aside").glob("*/out/log~")).read_text()
    lines = (kept + Path("job/out/log").read_text()).splitlines()
    assert [int(line) for line in lines if line.isdecimal()] == list(range(20))


def test_a_file_that_is_rotated_away_for_a_childs_comes_back():
    body = """
        os.system(f'echo {i} > out/new')
        if i:
            os.replace('out/latest', f'out/{i - 1}')
        os.replace('out/new', 'out/latest')
    """
    write(body)
    kill()
    assert_goes_on_exactly()


def test_a_moved_in_file_that_a_repeated_step_replaces_is_set_aside():
    body = "os.replace(f'inbox/{min(os.listdir(\"inbox\"), key=int)}', f'out/{i}')"
    write(body, options="ignore='inbox/'")
    Path("job/inbox").mkdir()
    for number in range(30):
        Path(f"job/inbox/{number}").write_text(f"input {number}")
    kill()
    assert go().code == 0
    kept = {*tree("job/inbox").values(), *tree("job/out").values(), *tree("job/run/set-aside").values()}
    assert kept >= {f"input {number}".encode() for number in range(30)}


def test_a_log_that_a_replay_replaces_with_a_childs_file_goes_back():
    top = "os.system('echo header > out/new'); os.replace('out/new', f'out/{epoch}')"
    write("if i != 15:\n    with open(f'out/{epoch}', 'a') as log: print(i, file=log)", top=top)
    kill(at=15)
    assert_goes_on_exactly(steps=5)


@pytest.mark.parametrize("mode", ["a", "r+"])
def test_a_file_that_set_up_copies_with_its_old_time_goes_back(mode):
    body = f"if i != 10:\n    with open('out/rows', {mode!r}) as file: file.seek(0, 2); print(i, file=file)"
    write(body, "shutil.copy2('../template', 'out/rows')")
    Path("template").write_text("header\n")
    os.utime("template", (1e9, 1e9))
    kill(at=10)
    assert_goes_on_exactly()


def test_a_replay_whose_child_writes_over_an_output_in_place_is_refused():
    body = "if i != 15:\n    with open(f'out/{epoch}', 'r+') as file: file.seek(i); file.write('x')"
    write(body, top="os.system(f'printf %030d 0 > out/{epoch}')")
    kill(at=15)
    child = go()
    assert (child.code, child.steps) == (1, 0) and "out/1 has been changed from C or by another process" in child.output


def test_a_moved_in_file_that_a_repeated_step_writes_over_is_set_aside():
    body = "if i == 12: os.replace('inbox/a', 'out/a') if os.listdir('inbox') else Path('out/a').write_text('none')"
    write(body, options="ignore='inbox/'")
    Path("job/inbox").mkdir()
    Path("job/inbox/a").write_text("labels")
    kill()
    assert go().code == 0 and Path("job/run/set-aside/files-1/out/a~").read_text() == "labels"


def test_an_output_that_is_replaced_unheard_during_the_replay_is_set_aside():
    top = "if 'EDIT' in os.environ: os.system('echo edited > new && mv new out/report')"
    write("if i == 1: Path('out/report').write_text('draft')", top=top)
    kill()
    assert go(EDIT="1").code == 0 and Path("job/run/set-aside/files-1/out/report~").read_text() == "edited\n"


KEEP_THE_NEWEST = """
    if i in {steps}:
        time.sleep(0.02)
        os.makedirs(f'out/{{i}}')
        Path(f'out/{{i}}/model.pt').write_text(str(i))
        for old in sorted({found}, key=os.path.getmtime)[:-3]:
            shutil.rmtree({folder})
"""


def test_a_folder_that_comes_back_is_as_old_as_its_files():
    write(KEEP_THE_NEWEST.format(steps=(1, 3, 5, 12), found="Path('out').iterdir()", folder="old"))
    kill()
    assert_goes_on_exactly()


def test_what_is_set_aside_is_not_found_by_a_search_for_the_scripts_files():
    write(KEEP_THE_NEWEST.format(steps=(1, 3, 5, 12), found="Path().rglob('*.pt')", folder="old.parent"))
    kill()
    assert_goes_on_exactly()


def test_a_save_keeps_the_order_of_the_outputs_change_times():
    write("time.sleep(0.02); Path(f'out/{i}.pt').write_text(str(i))")
    kill(at=15)
    times = [os.stat(f"job/out/{step}.pt").st_ctime_ns for step in range(15)]
    assert times == sorted(set(times))


def test_a_replay_that_empties_an_ignored_log_or_removes_a_link_is_undone():
    top = """
        shutil.rmtree(f'out/links{epoch}', True); os.mkdir(f'out/links{epoch}')
        os.close(os.open(f'out/{epoch}', os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND))
    """
    body = """
        if i != 15:
            os.symlink('target', f'out/links{epoch}/{i}')
            with open(f'out/{epoch}', 'a') as log: print(i, file=log)
    """
    write(body, top=top, options="ignore='out/'")
    kill(at=15)
    assert_goes_on_exactly(steps=5)


POLLING_WRITER = """
    import collections
    jobs = collections.deque()
    def work():
        while True:
            while jobs:
                with open(*jobs[0][:2]) as file: print(jobs[0][2], file=file)
                jobs.popleft()
            time.sleep(0.002)
    def hand_over(*job):
        jobs.append(job)
        while jobs: time.sleep(0.002)
    threading.Thread(target=work, daemon=True).start()
"""


def test_a_log_that_set_up_begins_and_a_busy_thread_adds_to_keeps_its_rows():
    write("hand_over('out/log', 'a', i)", POLLING_WRITER + "    open('out/log', 'w').write('header\\n')")
    kill()
    assert_goes_on_exactly()


def test_a_file_that_a_replay_has_a_busy_thread_begin_anew_goes_back():
    write("if i != 15: hand_over(f'out/{epoch}', 'a', i)", POLLING_WRITER, "hand_over(f'out/{epoch}', 'w', 'header')")
    kill(at=15)
    assert_goes_on_exactly(steps=5)


def test_what_a_replay_appends_is_set_aside():
    write("pass", top="with open('out/labels', 'a') as file: print(os.environ.get('LABEL', epoch), file=file)")
    kill(at=16)
    assert go(LABEL="handed out once").code == 0
    assert "handed out once" in Path("job/run/set-aside/files-1/out/labels~").read_text()


def test_outputs_that_a_load_removes_come_back():
    set_up = """
        class Samples:
            count = 0
            def state_dict(self): return {'count': self.count}
            def load_state_dict(self, state):
                shutil.rmtree('out'); os.mkdir('out')
                self.count = state['count']
        samples = Samples()
    """
    write("samples.count += 1; Path(f'out/{i}').write_text(str(i))", set_up, options="state={'samples': samples}")
    kill()
    assert_goes_on_exactly()


def test_a_thread_that_a_replay_starts_is_waited_for():
    set_up = "def keep(text): time.sleep(0.2); Path('out/best').write_text(text)"
    top = "(thread := threading.Thread(target=keep, args=['first'])).start()"
    body = "if i % 10 == 1: thread.join(); Path('out/best').write_text(str(i))\nif i == 19: time.sleep(0.3)"
    write(body, set_up, top, options="ignore='thread'")
    kill(at=16)
    assert_goes_on_exactly(steps=5)


def test_logs_that_no_checkpoint_carries_are_set_aside_before_a_step_begins_them_anew():
    set_up = "from resumable._files.journal import logs; logs.MOST_LOG_BYTES = 0"
    body = """
        if not 10 <= i <= 13:
            logging.basicConfig(filename='out/log', filemode='w', format='%(message)s')
            logging.getLogger().error(i)
    """
    write(body, set_up)
    kill()
    assert go().steps == 10
    assert set(max(Path("job/run/set-aside").glob("*/out/log~")).read_text().split()) >= set("0123456789")


def test_a_moved_in_file_whose_new_place_set_up_clears_is_set_aside():
    body = "if i == 12 and os.listdir('inbox'): os.replace('inbox/a', 'out/a')"
    write(body, "shutil.rmtree('out'); os.mkdir('out')", options="ignore='inbox/'")
    Path("job/inbox").mkdir()
    Path("job/inbox/a").write_text("labels")
    kill()
    assert go().code == 0 and Path("job/run/set-aside/files-1/out/a~").read_text() == "labels"
