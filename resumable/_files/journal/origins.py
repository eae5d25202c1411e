"""Knows bytes again: an append of the job's, and what set-up code does to a file before the journal can see it."""

from __future__ import annotations

import os
import re
from typing import IO

import xxhash

from resumable._files.journal.entries import Append, Found, Origin

HASHED_BYTES = 1 << 20
_HEAD_BYTES = 32
_MOST_LINES = 500
_TIME = re.compile(rb"\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d([.,]\d+)?|(?<![\d.])[12]\d{9}(\.\d+|\d{3,9})?")


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def unnoticed(path: str, flags: int) -> int:
    """An opener. A file's time of last reading tells a resume whether set-up code has read it."""
    is_own = hasattr(os, "O_NOATIME") and os.stat(path).st_uid == os.geteuid()
    return os.open(path, flags | (os.O_NOATIME if is_own else 0))


def read_range(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb", opener=unnoticed) as file:
        file.seek(offset)
        return file.read(size)


def hash_of_ranges(file: IO[bytes], ranges: list[tuple[int, int]]) -> str:
    hasher = xxhash.xxh3_64()
    for start, end in ranges:
        file.seek(start)
        hasher.update(file.read(min(end - start, HASHED_BYTES)))
    return hasher.hexdigest()


def append_entry(path: str, offset: int, size: int, data: memoryview) -> Append:
    return Append(path, offset, size, digest(data[:HASHED_BYTES]), data[:_HEAD_BYTES].hex())


def begins_with(path: str, start: str) -> bool:
    """Not `filecmp`, whose cache goes by a file's time, which two quick writes may share."""
    if os.path.samefile(path, start):
        return True
    with open(path, "rb") as file, open(start, "rb") as other:
        return all(file.read(len(block)) == block for block in iter(lambda: other.read(HASHED_BYTES), b""))


def _timeless(data: bytes) -> str:
    return digest(_TIME.sub(b"", data))


def read_origin(path: str, found: Found) -> Origin:
    start = max(found.size - HASHED_BYTES, 0)
    content = read_range(path, start, found.size - start)
    lines = content.splitlines()
    last_lines = [_timeless(line) for line in lines[-_MOST_LINES:]]
    return Origin(found.size, None if start else len(lines), last_lines, _timeless(content))


def is_made_anew(origin: Origin, path: str, found: Found) -> bool:
    """Whether the file is as set-up code makes it. A log's header may differ, as by an argument."""
    if found.kind != "file":
        return False
    now = read_origin(path, found)
    if origin.is_rewritten:
        return now.timeless == origin.timeless
    return now.size == origin.size or (bool(origin.lines) and now.lines == origin.lines)


def is_repeated(origin: Origin, added: bytes) -> bool:
    """Whether these are lines that set-up code had added the first time, such as a header, but for dates and times."""
    return set(map(_timeless, added.splitlines())) <= set(origin.last_lines)
