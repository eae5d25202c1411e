"""A script may begin its log at the first use in each process, and so begin it again after a resume.

    for step in loop(range(100)):
        logging.basicConfig(filename="train.log", filemode="w")

That cannot be told from a step that means to empty the file. So it is emptied, and its lines are set aside.
"""

from __future__ import annotations

from collections.abc import Iterable

from resumable._errors import notify
from resumable._files.journal.entries import look
from resumable._files.undoing.set_aside import SetAside
from resumable._program.files.desk import Desk


class ReopenedLogs:
    def __init__(self, desk: Desk, saved: Iterable[str]) -> None:
        self._desk = desk
        self._closed = set(saved) - desk.held().keys()

    def before_emptying(self, path: str) -> None:
        if path not in self._closed:
            return
        self._closed.remove(path)
        if not look(path).size:
            return
        desk = self._desk
        place = SetAside(desk.set_aside, desk.site.home).add(path, path)
        notify(f"{desk.shown(path)} is begun anew; its earlier lines are in {desk.shown(place)}", page="files")
