"""Each of the libraries' types that the manual lists comes back, from any position, through two resumes."""

import pytest

from every_type import BY_THE_LOOP, MAKERS, Trial, library_types, made_by

NAMES = list(library_types.CASES)
#: Not read from `writer_types`, whose imports are slow.
WRITERS = ["torch's SummaryWriter", "tensorboardX's SummaryWriter"]
#: These come back only if set-up code makes them.
ONLY_FROM_SET_UP = ["spectral_norm"]
MADE = made_by(NAMES, ONLY_FROM_SET_UP)


@pytest.mark.parametrize("maker", MAKERS)
def test_each_type_comes_back(tmp_path, maker):
    trial = Trial(tmp_path, "library_types", MADE[maker], maker, samples=2, imports="libraries")
    for name in MADE[maker]:
        trial.assert_exact(name)
    trial.assert_finished()


def test_each_writer_comes_back(tmp_path):
    trial = Trial(tmp_path, "writer_types", WRITERS, MAKERS[0], samples=3, imports="torch+")
    for name in WRITERS:
        trial.assert_exact(name)


@pytest.mark.parametrize(
    ("module", "names", "imports"),
    [("library_types", ONLY_FROM_SET_UP, "libraries"), ("writer_types", WRITERS, "torch+")],
)
def test_what_only_set_up_can_make_is_warned_of_and_refused_if_the_loop_makes_it(tmp_path, module, names, imports):
    trial = Trial(tmp_path, module, names, BY_THE_LOOP, samples=1, imports=imports, strict=False)
    for name in names:
        trial.assert_refused(name)
