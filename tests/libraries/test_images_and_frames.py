"""Pillow's images, pandas' tables and rich's tasks, as trainers commonly hold them."""

import io
import random

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from rich.console import Console
from rich.progress import Progress

from replaying import assert_exact_at_every_step, assert_exact_through_crashes, tick


def noise(mode):
    return Image.fromarray(np.random.randint(0, 255, (4, 5, 3), np.uint8)).convert(mode)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "F"])
def test_images_come_back_whether_the_loops_read_change_or_make_them(mode):
    def trainer(run, loop):
        only_read, canvas, made = noise(mode), noise(mode), []
        with run:
            for step in loop(range(4)):
                tick()
                canvas.paste(only_read.crop((0, 0, step + 1, 1)), (0, step))
                made.append(noise(mode))
        return [image.convert("RGB").tobytes() for image in (canvas, *made)]

    assert_exact_through_crashes(trainer)


def test_images_that_are_opened_lazily_and_kept():
    def trainer(run, loop):
        for number in range(4):
            noise("RGB").save(f"{number}.png")
        kept = {}
        with run:
            for step in loop(range(4)):
                tick()
                kept[step] = Image.open(f"{step}.png")
                kept[step].load()
        return [image.tobytes() for image in kept.values()]

    assert_exact_through_crashes(trainer)


@pytest.mark.parametrize(
    "rows", [lambda frame: (row for _, row in frame.iterrows()), lambda frame: (frame.iloc[it] for it in range(5))]
)
def test_reading_the_rows_of_a_table_does_not_change_it(rows):
    def trainer(run, loop):
        frame, seen = pd.DataFrame({"x": range(5), "y": np.random.rand(5)}), []
        with run:
            for row in loop(rows(frame)):
                tick()
                seen.append(row["y"])
        return seen

    assert_exact_at_every_step(trainer)


def test_a_batch_whose_keys_come_in_another_order_is_the_same_batch():
    def trainer(run, loop):
        def batches():
            for number in range(5):
                yield {key: f"{key}{number}" for key in random.SystemRandom().sample("abcdef", 6)}

        seen = []
        with run:
            for batch in loop(batches()):
                tick()
                seen.append(batch["a"])
        return seen

    assert_exact_through_crashes(trainer)


def test_the_number_of_a_rich_task_still_finds_it():
    def trainer(run, loop):
        total = 0
        with run, Progress(console=Console(file=io.StringIO()), auto_refresh=False) as bars:
            for epoch in loop(range(3), "epoch"):
                task = bars.add_task(f"epoch {epoch}", total=2)
                for step in loop(range(2), "train"):
                    tick()
                    total += step
                    bars.update(task, advance=1)
        return total, task, bars.tasks[-1].description

    assert_exact_at_every_step(trainer)
