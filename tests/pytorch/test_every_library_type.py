"""Each of the libraries' types that the manual lists comes back, from any position, through two resumes."""

import pytest

from every_type import MAKERS, Trial, library_types

NAMES = list(library_types.CASES)
#: Not read from `writer_types`, whose imports are slow.
WRITERS = ["torch's SummaryWriter", "tensorboardX's SummaryWriter"]


@pytest.fixture(scope="module", params=MAKERS)
def trial(request, tmp_path_factory):
    return Trial(
        tmp_path_factory.mktemp("types"), "library_types", NAMES, request.param, samples=2, imports="libraries"
    )


@pytest.fixture(scope="module", params=MAKERS)
def writers_trial(request, tmp_path_factory):
    return Trial(
        tmp_path_factory.mktemp("writers"), "writer_types", WRITERS, request.param, samples=3, imports="torch+"
    )


def test_a_trainer_that_holds_every_type_resumes(trial):
    trial.assert_finished()


@pytest.mark.parametrize("name", NAMES)
def test_comes_back(trial, name):
    trial.assert_exact(name)


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_comes_back(writers_trial, name):
    writers_trial.assert_exact(name)
