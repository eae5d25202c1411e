"""What the first launch's set-up code found on the disk, as the run's directory keeps it."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from resumable._launcher.own_folders import Made


class Sight(msgspec.Struct):
    missing: set[bytes] = msgspec.field(default_factory=set)
    folders: dict[bytes, set[bytes]] = msgspec.field(default_factory=dict)
    made: list[Made] = []
    #: What was in a folder before set-up made its own there, whose name may follow from that.
    before_ours: dict[bytes, set[bytes]] = {}
    #: What was in a folder that set-up wrote in first, and listed then.
    listed: dict[bytes, set[bytes]] = {}
    #: The numbered files that set-up made, each with what was in its folder before.
    numbered: dict[bytes, set[bytes]] = {}
    #: A hash of the script and its arguments.
    program: str = ""
    stamps: dict[str, list[Any]] = {}
    began: float = 0
    loops_began: float = 0
    #: The working directory, and the run's.
    home: bytes = b""
    run: bytes = b""

    def follow_the_project(self, home: bytes, run: bytes) -> None:
        """If it has been moved or copied as a whole, what lay below the old directory lies below the new."""

        def moved(path: bytes) -> bytes:
            is_below = os.path.join(path, b"").startswith(os.path.join(self.home, b""))
            return home + path.removeprefix(self.home) if is_below else path

        if run == self.run or run != moved(self.run):
            return
        self.missing = set(map(moved, self.missing))
        self.folders, self.before_ours, self.listed, self.numbered = (
            {moved(path): names for path, names in places.items()}
            for places in (self.folders, self.before_ours, self.listed, self.numbered)
        )
        self.home, self.run = home, run

    def lacks(self, path: bytes) -> bool:
        folder, name = os.path.split(path)
        if not name:
            return False
        is_new = folder in self.folders and name not in self.folders[folder]
        return is_new or path in self.missing or self.lacks(folder)
