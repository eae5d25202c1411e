"""The trainer generator's own tests: a campaign is only as good as what it can notice."""

import copy
import random
from dataclasses import replace

import pytest

from generated import bars, changes, holders, homes, laps, learners, loaded, places, shapes, timings
from generated.draft import Draft, fill
from generated.trainer import lay_out
from generated.trial import judge, unwrapped_result, write


def small_draft(add_learner=learners.add_numpy_learner):
    draft = Draft(epochs=4, steps=3, is_one_loop=False)
    add_learner(draft, random.Random(0))
    return draft


def small_trainer(draft, **options):
    return lay_out(draft, shapes.in_main, save_every=2, kills=[7], **options)


def add_state(draft, holder, timing):
    state = places.State("alpha", holder, 5, places.WITHOUT_TORCH[0])
    timing(draft, state, 1, "each_step")
    state.define(draft)


def result_of(draft, folder):
    trainer = small_trainer(draft)
    return unwrapped_result(trainer, write(trainer, folder), folder)


HOLDERS = holders.WITHOUT_TORCH + holders.TORCH + loaded.HOLDERS + laps.HOLDERS + laps.TORCH_HOLDERS


@pytest.mark.parametrize("holder", [it for it in HOLDERS if not it.is_made_once], ids=lambda it: it.label)
def test_losing_a_holder_changes_the_result(tmp_path, holder):
    def result_with(timing):
        draft = small_draft()
        add_state(draft, holder, timing)
        return result_of(draft, tmp_path / timing.__name__)["alpha"]

    assert result_with(timings.each_step) != result_with(timings.replaced)


@pytest.mark.parametrize(
    ("change", "add_learner"),
    [
        pytest.param(change, add_learner, id=f"{name}: {change.label}")
        for name, lists, add_learner in [
            ("numpy", changes.FOR_NUMPY, learners.add_numpy_learner),
            ("torch", changes.FOR_TORCH, learners.add_torch_learner),
        ]
        for choices in lists
        for change in choices
    ],
)
def test_losing_a_change_of_structure_changes_the_result(tmp_path, change, add_learner):
    def result_if_made_in(epoch):
        draft = small_draft(add_learner)
        change.add_to(draft, epoch, "below")
        return result_of(draft, tmp_path / str(epoch))

    assert result_if_made_in(1) != result_if_made_in(99)


@pytest.mark.parametrize("spelling", bars.DROP_INS, ids=lambda it: it.label)
def test_each_spelling_of_the_drop_in_resumes_exactly(tmp_path, spelling):
    trainer = small_trainer(small_draft(), spelling=spelling)
    assert "resumable.loop" not in trainer.files["train.py"]
    verdict = judge(trainer, tmp_path)
    assert verdict.outcome == "exact", verdict.detail


@pytest.mark.parametrize("home", homes.INSTALLED)
def test_installed_code_resumes_exactly(tmp_path, home):
    draft = small_draft()
    add_state(draft, loaded.PLAIN[0], timings.replaced)
    trainer = small_trainer(draft, home=home)
    (defining,) = (name for name, source in trainer.files.items() if "class Complete" in source)
    assert defining.startswith("site-packages/")
    verdict = judge(trainer, tmp_path)
    assert verdict.outcome == "exact", verdict.detail


@pytest.mark.parametrize("holder", loaded.REBUILDERS, ids=lambda it: it.label)
def test_the_state_of_a_rebuilder_is_complete(holder):
    """Or a wrong result would be the trainer's own fault."""
    names = {}
    exec(shapes.module_source(fill(holder.definitions)), names)
    stream = eval(holder.make, names)
    for _ in range(20):
        empty = object.__new__(type(stream))
        empty.load_state_dict(copy.deepcopy(stream.state_dict()))
        assert [empty.take() for _ in range(3)] == [stream.take() for _ in range(3)]


def at_the_start(code):
    return "def main():", f"def main():\n    {code}"


def on_a_rerun(code):
    return at_the_start(f"if os.path.exists('run'):\n        {code}")


WARNING = "__import__('warnings').warn('careful', getattr(resumable, 'InexactWarning', UserWarning))"
WARN, WARN_LATE = at_the_start(WARNING), on_a_rerun(WARNING)
REFUSE = on_a_rerun("raise resumable.ResumeError('no')")
FAIL = on_a_rerun("raise ValueError('not a ResumeError: no')")
REFUSE_AT_ONCE = at_the_start("if hasattr(resumable, 'ResumeError'):\n        raise resumable.ResumeError('no')")
FORGET = ("bar='none'", "bar='none', ignore='weights'")


def edited(*edits, can_be_saved=True):
    trainer = small_trainer(small_draft())
    source = trainer.files["train.py"]
    for old, new in edits:
        source = source.replace(old, new)
    return replace(trainer, files={"train.py": source}, can_be_saved=can_be_saved)


@pytest.mark.parametrize(
    ("outcome", "can_be_saved", "edits"),
    [
        ("exact", True, []),
        ("redone", True, [("save_every=2", "save_every=5")]),
        ("held", False, [WARN]),
        ("held", False, [WARN, REFUSE]),
        ("alarm", True, [WARN]),
        ("alarm", True, [WARN_LATE]),
        ("alarm", True, [WARN, REFUSE]),
        ("refused", True, [REFUSE]),
        ("refused", False, [REFUSE, WARN_LATE]),
        ("crashed", False, [WARN, FAIL]),
        ("crashed", True, [REFUSE_AT_ONCE]),
        ("crashed", True, [on_a_rerun("os._exit(3)")]),
        ("wrong", True, [FORGET]),
        ("wrong", False, [WARN, FORGET]),
    ],
)
def test_the_judge_tells_the_outcomes_apart(tmp_path, outcome, can_be_saved, edits):
    assert judge(edited(*edits, can_be_saved=can_be_saved), tmp_path).outcome == outcome


def test_a_hang_is_a_crash(tmp_path):
    hang = at_the_start("time.sleep(600 if 'PAUSE_AT' in os.environ else 0)")
    verdict = judge(edited(hang), tmp_path, patience=0.1)
    assert (verdict.outcome, verdict.detail) == ("crashed", "it hung")
