"""What the tests of libraries share: a trainer is either exact, or warned of before the kill and refused after it."""

import pytest

from harness import Crash
from replaying import attempt
from resumable import InexactWarning, ResumeError


def assert_warned_and_refused(trainer, said, crash_at=3, directory="refused"):
    with pytest.warns(InexactWarning, match=said), pytest.raises(Crash):
        attempt(trainer, directory, crash_at)
    with pytest.raises(ResumeError, match=said):
        attempt(trainer, directory)
