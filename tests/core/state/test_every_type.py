"""Each of Python's types that the manual lists comes back, from any position, through two resumes."""

import sys
from dataclasses import replace

import pytest

from every_type import BY_THE_LOOP, MAKERS, Trial, made_by
from every_type.python_types import ONLY_FROM_SET_UP, OTHER_ITERATORS, PROMISED

#: Python 3.14 no longer tells where its itertools stand.
NAMES = [name for name in PROMISED if sys.version_info < (3, 14) or not name.startswith("itertools.")]


MADE = made_by(NAMES, ONLY_FROM_SET_UP)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return {it: Trial(tmp_path_factory.mktemp("types"), "python_types", MADE[it], it, samples=12) for it in MAKERS}


@pytest.mark.parametrize("maker", MAKERS)
def test_each_type_comes_back(trials, maker):
    for name in MADE[maker]:
        trials[maker].assert_exact(name)
    trials[maker].assert_finished()


def test_what_only_set_up_can_make_is_warned_of_and_refused_if_the_loop_makes_it(tmp_path):
    trial = Trial(tmp_path, "python_types", ONLY_FROM_SET_UP, BY_THE_LOOP, samples=1, strict=False)
    for name in ONLY_FROM_SET_UP:
        trial.assert_refused(name)


@pytest.fixture(scope="module", params=MAKERS)
def other_trial(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    return Trial(folder, "python_types", list(OTHER_ITERATORS), request.param, samples=1, strict=False)


@pytest.mark.parametrize("name", OTHER_ITERATORS)
def test_another_iterator_comes_back_or_is_warned_of_and_refused(tmp_path, other_trial, name):
    if other_trial.has_warned_of(name):
        other_trial.assert_refused(name)
    else:
        replace(other_trial, folder=tmp_path, names=[name], samples=12, strict=True).assert_exact(name)
