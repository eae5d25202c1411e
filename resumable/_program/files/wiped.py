"""Brings back the loops' earlier files that set-up code has removed, as with `shutil.rmtree(out)` at a script's top."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from resumable._errors import MALFORMED, notify
from resumable._files.journal.entries import NOTHING, look
from resumable._files.journal.journal import Line
from resumable._files.undoing.plan import Step, first_changes
from resumable._program.files.desk import Desk
from resumable._program.files.displaced import Displaced
from resumable._program.files.doubts import Doubts

_TOO_MUCH_GONE = (
    "has been emptied as the script started, and too much of what the loops had written there is gone. "
    "If set-up code empties it, have it do so only when the run's directory does not exist"
)


def load_outputs(desk: Desk, here: Callable[[str], str | None], displaced: Displaced) -> None:
    outputs = desk.recorder.outputs
    try:
        outputs.load(here)
    except MALFORMED as error:
        notify(f"{desk.journal.folder} has a damaged list of outputs, which is begun anew: {error}")
    for path, output in outputs.unplaced.items():  # their links are about to go
        image = outputs.image_of(output)
        if image and look(image).kind == "file" and look(image).names == 1:
            displaced.owe(path, image)


def wiped_outputs(desk: Desk, lines: list[Line], carried: Iterable[str | None], doubts: Doubts) -> list[Step]:
    """Those that the checkpoint has `carried`, or that the journal's `lines` name, come back by other ways."""
    outputs, changes, steps = desk.recorder.outputs, first_changes(lines), []
    # An earlier launch was bringing these back when it was killed.
    begun = {path for path, change in changes.items() if change.is_proved and change.found == NOTHING}
    begun &= outputs.files.keys()
    elsewhere = {*carried, *(changes.keys() - begun)}
    wiped = dict.fromkeys(begun, False) | outputs.wiped(desk.recorder.logs.script_began)
    for path, is_with_its_folder in wiped.items():
        if path in elsewhere or desk.bounds.is_spared(path):
            continue
        output = outputs.files[path]
        image = outputs.image_of(output)
        is_kept = bool(image) or output.found.kind != "file"
        if is_kept:
            steps.append(Step(path, NOTHING, output.found, image))
        if is_with_its_folder and not (is_kept and outputs.is_whole):
            doubts[os.path.dirname(path)] = _TOO_MUCH_GONE
    return steps
