"""Each of Python's types that the manual lists comes back, from any position, through two resumes."""

import re
import sys
from dataclasses import replace

import pytest

from every_type import MAKERS, Trial
from every_type.python_types import OTHER_ITERATORS, PROMISED

#: Python 3.14 no longer tells where its itertools stand.
NAMES = [name for name in PROMISED if sys.version_info < (3, 14) or not name.startswith("itertools.")]


@pytest.fixture(scope="module", params=MAKERS)
def trial(request, tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("types"), "python_types", NAMES, request.param, samples=12)


def test_a_trainer_that_holds_every_type_resumes(trial):
    trial.assert_finished()


@pytest.mark.parametrize("name", NAMES)
def test_comes_back(trial, name):
    trial.assert_exact(name)


@pytest.fixture(scope="module", params=MAKERS)
def other_trial(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    return Trial(folder, "python_types", list(OTHER_ITERATORS), request.param, samples=1, strict=False)


@pytest.mark.parametrize("name", OTHER_ITERATORS)
def test_another_iterator_comes_back_or_is_warned_of_and_refused(tmp_path, other_trial, name):
    first, *_, last = other_trial.launches
    if re.search(rf"InexactWarning: .*held\.{name.replace('.', '_')}_0\b", first.output):
        assert last.code == 1 and "ResumeError" in last.output, last.output
    else:
        replace(other_trial, folder=tmp_path, names=[name], samples=12, strict=True).assert_exact(name)
