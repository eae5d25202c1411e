"""What the loops collect for a tracker."""

from pathlib import Path

import numpy as np
import pytest
import wandb

from replaying import assert_exact_through_crashes, tick
from resumable import InexactWarning


def test_images_that_wait_to_be_logged_come_back_without_their_temporary_files():
    def trainer(run, loop):
        images = []
        try:
            with run:
                for step in loop(range(3)):
                    tick()
                    images.append(wandb.Image(np.full((2, 2, 3), step, np.uint8), caption=str(step)))
                    assert images[-1].image.size == (2, 2)
            return [(np.asarray(it.image).tolist(), it._caption) for it in images]
        finally:
            for image in images:  # as the end of a process does
                Path(image._path).unlink()

    assert_exact_through_crashes(trainer)


@pytest.mark.usefixtures("without_sources")
def test_what_a_tracker_holds_and_cannot_be_saved_is_only_a_warning():
    def trainer(run, loop):
        total, table = 0.0, wandb.Table(["step"])
        with run:
            for step in loop(range(3)):
                tick()
                total += np.random.rand()
                table.add_data(step)
                table.source = (it for it in "ab")
                next(table.source)
        return total, table.data

    with pytest.warns(InexactWarning, match="table.source") as caught:
        assert_exact_through_crashes(trainer)
    assert not any("refused" in str(it.message) for it in caught)
