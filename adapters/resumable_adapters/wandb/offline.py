"""Finds the last row in the files of an offline run. W&B's Python package has no reader for them.

After a header of seven bytes, a file is a LevelDB log: blocks of chunks, and each record is one chunk or several.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from wandb.proto import wandb_internal_pb2

_FILE_HEADER, _BLOCK = 7, 32_768
_CHUNK = struct.Struct("<IHB")  # a checksum, the length and the kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


def records_in(path: Path) -> Iterator[bytes]:
    record, start = b"", _FILE_HEADER
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            while start + _CHUNK.size <= len(block):
                _, length, kind = _CHUNK.unpack_from(block, start)
                start += _CHUNK.size + length
                if start > len(block) or not kind:  # cut short by a kill, or padding
                    break
                record = (b"" if kind in (_WHOLE, _FIRST) else record) + block[start - length : start]
                if kind in (_WHOLE, _LAST):
                    yield record
            start = 0


def rows_in(files: list[str]) -> int | None:
    """The step after the last one in these files, which are in the order of their launches. None if one is gone."""
    for path in map(Path, reversed(files)):
        if not path.is_file():
            return None
        last = None
        for record in map(wandb_internal_pb2.Record.FromString, records_in(path)):
            last = record.history if record.HasField("history") else last
        if last is not None:
            return int(last.step.num) + 1
    return 0
