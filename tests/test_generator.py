"""The trainer generator's own tests: a campaign is only as good as what it can notice."""

import random
from dataclasses import replace

import pytest

from generated import changes, holders, learners, places, shapes, timings
from generated.draft import Draft
from generated.trainer import lay_out
from generated.trial import judge, unwrapped_result, write


def small_draft(add_learner=learners.add_numpy_learner):
    draft = Draft(epochs=4, steps=3, is_one_loop=False)
    add_learner(draft, random.Random(0))
    return draft


def small_trainer(draft):
    return lay_out(draft, shapes.in_main, save_every=2, kills=[7])


def result_of(draft, folder):
    trainer = small_trainer(draft)
    return unwrapped_result(trainer, write(trainer, folder), folder)


@pytest.mark.parametrize(
    "holder", [it for it in holders.WITHOUT_TORCH + holders.TORCH if not it.is_made_once], ids=lambda it: it.label
)
def test_losing_a_holder_changes_the_result(tmp_path, holder):
    def result_with(timing):
        draft, state = small_draft(), places.State("alpha", holder, 5, places.WITHOUT_TORCH[0])
        timing(draft, state, 1, "each_step")
        state.define(draft)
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


REFUSE = "if os.path.exists('run'):\n        raise ValueError('no')"
WARN = "__import__('warnings').warn('careful', getattr(resumable, 'InexactWarning', UserWarning))"
FORGET = ("bar='none'", "bar='none', ignore='weights'")


def at_the_start(code):
    return "def main():", f"def main():\n    {code}"


@pytest.mark.parametrize(
    ("outcome", "edits"),
    [
        ("exact", []),
        ("redone", [("save_every=2", "save_every=5")]),
        ("alarm", [at_the_start(WARN)]),
        ("warned", [at_the_start(WARN), FORGET]),
        ("refused", [at_the_start(REFUSE)]),
        ("wrong", [FORGET]),
        pytest.param("wrong", [at_the_start(f"os.path.exists('run') and {WARN}"), FORGET], id="warned too late"),
    ],
)
def test_the_judge_tells_the_outcomes_apart(tmp_path, outcome, edits):
    trainer = small_trainer(small_draft())
    source = trainer.files["train.py"]
    for old, new in edits:
        source = source.replace(old, new)
    assert judge(replace(trainer, files={"train.py": source}), tmp_path).outcome == outcome
