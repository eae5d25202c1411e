"""Reads TensorBoard's event files as rows of tag, step and value, without their wall times."""

import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from resumable._tools.drill.rows import Row

# Field numbers in TensorBoard's messages: Event, Summary and Summary.Value.
_STEP, _SUMMARY, _VALUE, _TAG = 2, 5, 1, 1


def is_event_file(path: str) -> bool:
    return os.path.basename(path).startswith("events.out.tfevents.")


def event_rows(path: str) -> list[Row]:
    rows = []
    for record in _records(Path(path).read_bytes()):
        event = dict(_fields(record))
        step = _varint(event.get(_STEP, b"\0"), 0)[0]
        for number, value in _fields(event.get(_SUMMARY, b"")):
            if number == _VALUE:
                tag = dict(_fields(value)).get(_TAG, b"").decode(errors="replace")
                digest = xxhash.xxh3_64_hexdigest(value)
                rows.append(Row(tag, (str(step), digest), f"{tag} at step {step}: {digest[:8]}"))
    return rows


def _records(data: bytes) -> Iterator[bytes]:
    """Yields each whole event. A record is an 8-byte length, a 4-byte checksum, the event, and another checksum."""
    start = 0
    while (end := start + 16 + int.from_bytes(data[start : start + 8], "little")) <= len(data):
        yield data[start + 12 : end - 4]
        start = end


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the bytes of each field in a protocol buffer."""
    start = 0
    while start < len(message):
        key, start = _varint(message, start)
        if key & 7 == 0:
            size = _varint(message, start)[1] - start
        elif key & 7 == 2:
            size, start = _varint(message, start)
        else:
            size = 8 if key & 7 == 1 else 4
        yield key >> 3, message[start : start + size]
        start += size


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return value, len(data)
