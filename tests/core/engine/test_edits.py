"""The user edits the script between the kill and the resume."""

from pathlib import Path

import pytest

from harness import LAUNCH, Child, results

SCRIPT = """
import os, sys, numpy as np, resumable
from resumable import loop

class Average:
    def __init__(self, decay):
        self.decay, self.value = decay, 0.0
    def state_dict(self):
        return dict(vars(self))
    def load_state_dict(self, state):
        vars(self).update(state)
    def add(self, value):
        self.value = self.decay * self.value + value

def step_done(epoch, batch):
    print("step", epoch, batch)
    if os.environ.get("DIE") == f"{epoch}.{batch}":
        os.kill(os.getpid(), 9)

def main(data="rows.txt"):
    weights, stats, average, noise = np.zeros(2), {"best": 0}, Average(0.5), 8.0
    with resumable.Run("run", background=False, bar="none"):
        for epoch in loop(range(3), "epoch"):
            total, sums = 0, {"loss": 0}
            for batch in loop(range(4), "train", save_every=1):
                step_done(epoch, batch)
                total += batch + epoch
                sums["loss"] += batch
                weights += noise
                noise /= 2
                stats["best"] = max(stats["best"], total)
                average.add(1)
            print("result:", epoch, total, list(sums.values()))
    print("result: end", weights.tolist(), list(stats.values()), average.value)

main()
"""


def run(*edits, die="", options="", strict=True):
    text = SCRIPT
    for old, new in zip(edits[::2], edits[1::2]):
        assert old in text
        text = text.replace(old, new)
    Path("train.py").write_text(text.replace('bar="none"', f'bar="none", {options}'))
    return Child(["train.py"], Path.cwd(), env={"DIE": die}, strict=strict).wait()


@pytest.fixture
def unbroken():
    """The results from the epoch in which the run is then killed."""
    expected = results(run('"run"', '"straight"').output)[1:]
    assert run(die="1.2").code == -9
    return expected


def assert_goes_on(unbroken, *edits, options=""):
    """Also through another kill, with the same edits and options."""
    first, second = (run(*edits, die=die, options=options) for die in ("1.3", ""))
    assert results(second.output) == unbroken, first.output + second.output
    assert first.output.count("step ") == 2 and second.output.count("step ") == 5
    return first.output


@pytest.mark.parametrize(
    ("old", "new", "renamed"),
    [
        ("weights", "params", {"weights": "params"}),
        ("total", "running", {"total": "running"}),
        ("average", "smooth", {"average": "smooth"}),
        ('"best"', '"top"', {"stats['best']": "stats['top']"}),
        ("self.value", "self.mean", {"average.value": "average.mean"}),
        ('"train"', '"batches"', {"train": "batches"}),
    ],
)
def test_a_new_name_is_refused_until_it_is_declared(unbroken, old, new, renamed):
    edits = (old, new, *(("average.value", "average.mean") if old == "self.value" else ()))
    refused = run(*edits)
    assert "ResumeError" in refused.output and "pass renamed={" in refused.output, refused.output
    assert_goes_on(unbroken, *edits, options=f"renamed={renamed}")


def test_a_new_key_in_what_the_loops_make_is_pointed_out_and_can_be_declared(unbroken):
    assert "now adds up sums['error']" in run('"loss"', '"error"').output
    assert_goes_on(unbroken, '"loss"', '"error"', options="""renamed={"sums['loss']": "sums['error']"}""")


def test_a_counter_beside_a_saved_sum_is_pointed_out(unbroken):
    edits = "total, sums = 0,", "count, total, sums = 0, 0,", "noise /= 2", "noise /= 2; count += 1"
    rerun = run(*edits, strict=False)
    assert "the program now adds up count, which the checkpoint does not have" in rerun.output
    assert results(rerun.output) == unbroken


IN_ONE_FUNCTION = """
def main():
    with resumable.Run("run", background=False):
        for epoch in loop(range(2), "epoch"):
            total = 0
            for batch in loop(range(4), "train", save_every=1):
                step_done(epoch, batch)
                total += batch
            print("result:", total)
main()
"""
IN_TWO_FUNCTIONS = """
def train(epoch):
    total = 0
    for batch in loop(range(4), "train", save_every=1):
        step_done(epoch, batch)
        total += batch
    return total
def main():
    with resumable.Run("run", background=False):
        for epoch in loop(range(2), "epoch"):
            total = train(epoch)
            print("result:", total)
main()
"""


def test_a_sum_is_found_in_the_function_that_its_loop_has_moved_to():
    main = SCRIPT[SCRIPT.index("def main") :]
    assert run(main, IN_ONE_FUNCTION, die="1.3").code == -9
    rerun = run(main, IN_TWO_FUNCTIONS)
    assert results(rerun.output) == ["result: 6"] and rerun.output.count("step ") == 1, rerun.output


def test_a_validation_may_be_added_above_the_batch_loop(unbroken):
    line = "            total, sums = 0"
    edit = line, f"            for _ in loop(range(2), 'valid'): pass\n{line}"
    first, second = run(*edit, die="2.1").output, run(*edit).output
    assert "the loop 'valid' is new" in first and (first.count("step "), second.count("step ")) == (4, 3)
    assert results(first + second) == unbroken


def test_another_start_of_a_range_is_told(unbroken):
    assert "began at 0 and begins at 1, but it goes on" in run("range(3)", "range(1, 4)").output


def test_what_only_the_user_has_changed_outlasts_a_load_state_dict(unbroken):
    rerun = run("Average(0.5)", "Average(0.0)")
    assert results(rerun.output)[-1].endswith(" 1.0") and "average.decay was 0.5 and is 0.0" in rerun.output


def test_what_both_have_changed_is_refused_and_consent_keeps_the_saved_value(unbroken):
    assert "noise was 8.0 and is 4.0, but the checkpoint has a value of its own" in run("8.0", "4.0").output
    assert results(run("8.0", "4.0", options="allow_inexact=True", strict=False).output) == unbroken


def test_what_starts_anew_is_saved_from_then_on(unbroken):
    assert "pass anew=['noise']" in run("8.0", "4.0").output
    run("8.0", "4.0", die="2.1", options="anew='noise'")
    weights = sum(8 / 2**step for step in range(6)) + sum(4 / 2**step for step in range(6))
    assert str([weights] * 2) in run("8.0", "4.0", options="anew='noise'").output


def test_a_short_name_is_renamed_in_each_function_that_has_lost_it():
    script = """
import os, numpy as np
def train(model):
    for batch in range(3):
        model += batch
        if os.environ.get("DIE") == str(model[0]):
            os.kill(os.getpid(), 9)
def main():
    model = np.zeros(1)
    for epoch in range(2):
        train(model)
    print("result:", model)
main()
"""
    head, _, main = script.partition("def main")
    for folder, edited in {
        "both": script.replace("model", "net"),
        "one": f"{head}def main{main.replace('model', 'net')}",
    }.items():
        Path("train.py").write_text(script)
        launch("--dir", folder, "train.py", die="4.0")
        Path("train.py").write_text(edited)
        assert "--renamed model=NEW" in launch("--dir", folder, "train.py")
        rerun = launch("--dir", folder, "--renamed", "model=net", "train.py")
        assert results(rerun) == ["result: [6.]"] and "batch 1/3" in rerun, rerun


def test_a_first_value_that_was_only_drawn_is_no_conflict():
    assert run("8.0", "np.random.default_rng().random()", die="1.2").code == -9
    rerun = run("8.0", "np.random.default_rng().random()", "range(3)", "range(4)")
    assert rerun.code == 0 and "at set-up, but goes on as saved" in rerun.output, rerun.output


def test_a_path_is_shown_as_it_is_but_no_other_text():
    for name in ("rows.txt", "más filas.txt"):
        Path(name).touch()
    assert run('data="rows.txt"', 'data="rows.txt", word="hunter2"', die="1.2").code == -9
    said = run('data="rows.txt"', 'data="más filas.txt", word="hunter3"').output
    assert "data was 'rows.txt' and is 'más filas.txt'" in said and "word was text #" in said
    assert not any(b"hunter" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


UNCHANGED = """
import os, sys
total = 0
for step in range(4):
    total += float(sys.argv[2])
    if os.environ.get("DIE") == str(step):
        os.kill(os.getpid(), 9)
print("result:", total)
"""


def launch(*words, die=""):
    return Child([*LAUNCH[:3], *LAUNCH[5:], *words], Path.cwd(), env={"DIE": die}).wait().output


def test_a_changed_argument_points_to_the_near_run_and_its_advice_works():
    Path("train.py").write_text(UNCHANGED)
    launch("train.py", "--lr", "1", "--depth", "3", die="2"), launch("train.py", "--lr", "7", "--depth", "4", die="1")
    said = launch("train.py", "--lr", "10", "--depth", "3", die="0")
    assert "its arguments differ in 10 from those of one that is at step 2/4" in said
    flags = said.partition(" put ")[2].split()[:2]
    Path("train.py").write_text(UNCHANGED.replace("total", "gathered"))
    assert "--renamed total=NEW" in launch(*flags, "train.py", "--lr", "10", "--depth", "3")
    rerun = launch(*flags, "--renamed", "total=gathered", "train.py", "--lr", "10", "--depth", "3")
    assert results(rerun) == ["result: 22.0"]
