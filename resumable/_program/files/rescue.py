"""Writes out the output that a checkpoint holds, where set-up code has emptied it and no resume will put it back."""

from __future__ import annotations

import os
from pathlib import Path

from resumable._errors import MALFORMED, Damaged, notify
from resumable._files.hearing.hearing import unheard
from resumable._files.journal.entries import look
from resumable._files.undoing.carried import common_length
from resumable._program.files.desk import Desk
from resumable._records import CarriedFile, SavedFiles
from resumable._state.codec.tree import thaw
from resumable._storage.reading.checkpoint import Checkpoint


def content_of(carried: CarriedFile) -> bytes | None:
    try:
        content = None if carried.content is None else thaw(carried.content)
    except MALFORMED as error:
        raise Damaged(f"the checkpoint's copy of {carried.path} is malformed: {error!r:.200}") from error
    if not isinstance(content, bytes | None):
        raise Damaged(f"the checkpoint's copy of {carried.path} is not a file's")
    return content


def part_of(checkpoint: Checkpoint | None, rank: int) -> SavedFiles | None:
    return checkpoint.ranks[rank].files if checkpoint is not None and rank < len(checkpoint.ranks) else None


def rescue(desk: Desk, checkpoint: Checkpoint | None) -> None:
    """After a refusal that the user can mend, all is still to come back. Only a loss in the checkpoint is for good."""
    saved = part_of(checkpoint, desk.rank)
    if saved is None or checkpoint is None:
        return
    is_lossy = any(rank.lost for rank in checkpoint.ranks)
    folder = os.path.join(desk.set_aside, f"output-at-{os.path.basename(checkpoint.name)}")
    for carried in (it for it in saved.carried if it.is_unseen or (is_lossy and it.origin)):
        content = content_of(carried)
        copy = os.path.join(folder, desk.shown(carried.path).strip(os.sep).replace(os.sep, "--"))
        with unheard():
            if not content or os.path.lexists(copy) or _begins_with(carried.path, content):
                continue
            os.makedirs(folder, exist_ok=True)
            Path(copy).write_bytes(content)
        notify(f"{desk.shown(carried.path)} has been begun anew. What it held at the save is in {desk.shown(copy)}")


def _begins_with(path: str, content: bytes) -> bool:
    return look(path).kind == "file" and common_length(path, content) == len(content)
