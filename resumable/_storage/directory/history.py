"""What a run has shown, and where it was resumed or changed. Each checkpoint has it, and a file has the latest."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from resumable._errors import Damaged
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store

HISTORY = f"{PREFIX}history.json"
#: Its key among the memos of a checkpoint.
MEMO = "<history>"
_MOST_BYTES = 16 << 20


class Series(Struct):
    """One metric of one loop."""

    loop: str
    name: str
    steps: list[int] = []
    #: None for one that is not finite.
    values: list[float | None] = []
    #: The fewest steps from one point to the next.
    stride: int = 1
    last: float | int | str | None = None


class Resumed(Struct):
    where: str
    #: By loop, the items that it had done.
    steps: dict[str, int]
    changes: list[str] = []


class History(Struct):
    series: list[Series] = []
    resumes: list[Resumed] = []


def from_text(text: str | bytes) -> History:
    try:
        return msgspec.json.decode(text, type=History)
    except msgspec.DecodeError as error:
        raise Damaged(f"the history of metrics is malformed: {error}") from error


def read_history(store: Store) -> History:
    try:
        return from_text(store.file("", HISTORY, _MOST_BYTES).tobytes())
    except Damaged:  # the file is never synced, and a rollback removes it
        names = store.names()[-1:]
        return from_text(store.manifest(names[0]).ranks[0].record.memos.get(MEMO, "{}") if names else "{}")
