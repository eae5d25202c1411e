"""The code after the loops runs again in the rerun of a finished run. It must find the outputs that it first found."""

from __future__ import annotations

import shutil
from collections.abc import Collection

from resumable._consent import refuse_inexact
from resumable._errors import notify
from resumable._files.journal.entries import look
from resumable._files.undoing.plan import Step
from resumable._files.undoing.set_aside import SetAside
from resumable._files.undoing.undoing import Undoing
from resumable._program.files.desk import Desk


class StaleOutputs:
    """`own` are those that this very code has changed. Others may be a later job's, as with folds that share a name."""

    def __init__(self, desk: Desk, own: Collection[str]) -> None:
        self._desk, self._own, self._recorder = desk, own, desk.recorder
        outputs, logs = desk.recorder.outputs, desk.recorder.logs
        files = ((path, output) for path, output in outputs.untouched() if output.found.kind == "file")
        self._stale = {
            path: output
            for path, output in files
            if not logs.has(path) and (now := look(path)).kind == "file" and not now.matches(output.found)
        }

    def __bool__(self) -> bool:
        return bool(self._stale)

    def before_use(self, path: str) -> None:
        output = self._stale.pop(path, None)
        if output is None or path in self._recorder.images:  # it has been written anew
            return
        if path in self._own and (image := self._recorder.outputs.image_of(output)):
            step = Step(path, look(path), output.found, image)
            aside = SetAside(self._desk.set_aside, self._desk.site.home)
            shutil.copy2(path, aside.place_for(path))
            if not Undoing(self._recorder, self._desk.held()).try_to_carry_out([step]):
                shown = self._desk.shown
                notify(f"back to the save: {shown(path)}; what that displaced is in {shown(aside.folder or '')}")
                return
        refuse_inexact(
            f"the code after the loops uses {self._desk.shown(path)}, which is no longer as this run's loops left it",
            "Give each job of a sweep or a k-fold a file of its own, and a new directory. If the file may differ, "
            f"pass ignore={[self._desk.as_ignored(path)]!r}.",
            page="files",
        )
