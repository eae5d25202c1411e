"""A checkpoint's `manifest.json`, and the names of its files. See docs/format.md."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np
from msgspec import Struct

from resumable._arrays import Array, Bytes
from resumable._errors import MALFORMED, Abandoned, Damaged, ResumeError
from resumable._migration.manifests import migrate
from resumable._progress import Progress
from resumable._records import Count, RankRecord
from resumable._storage.format.parity import parity_of, suspects
from resumable._storage.format.tensor_files import Seal, checksum

VERSION = 3
MANIFEST = "manifest.json"
#: Far above what a program's plain values take. It keeps a damaged file's size from exhausting memory.
MAX_MANIFEST_BYTES = 16 << 30
#: A manifest without a checksum is parsed only to tell whether it is of a later format.
_MAX_UNSEALED_BYTES = 64 << 20

IS_WINDOWS = os.name == "nt"
#: Windows takes these for devices, whatever follows the dot.
_DEVICE_NAME = re.compile(r"(aux|con|nul|prn|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_SEAL = '{"checksum": "%s", '
#: It follows the seal, and has a fixed length, so that the body is found whichever byte is damaged.
_PARITY = '"parity": "%016x %016x %016x %016x", '
_PARITY_AT = len(_SEAL % ("0" * 16))
_BODY_AT = _PARITY_AT + len(_PARITY % (0, 0, 0, 0))
_SEALED = re.compile(rb'\{"checksum": "(.{16})", ', re.DOTALL)
_FILE_NAME = re.compile(r"[\w@%~\[\]-][\w@%~\[\].-]*\.safetensors", re.ASCII)
#: The folder of a checkpoint, from the root of its run.
_FOLDER = r"(snapshots/[\w%~\[\]-][\w%~\[\].-]*/)?ckpt-\d{8,18}"
_PATH = re.compile(f"{_FOLDER}/{_FILE_NAME.pattern}", re.ASCII)


def escape(name: str) -> str:
    """A name that is safe, short and distinct as a file name, also where case is ignored."""
    escaped = quote(name, safe="[]", errors="surrogatepass")
    if IS_WINDOWS and _DEVICE_NAME.match(escaped):
        escaped = f"%{ord(escaped[0]):x}{escaped[1:]}"
    if len(escaped) > 100 or escaped != escaped.lower() or not escaped or escaped[0] == "." or escaped[-1] == ".":
        return f"{escaped[:100].strip('.')}~{checksum(ascii(name).encode())[:8]}"
    return escaped


def write_manifest(head: dict[str, Any], parts: Iterable[dict[str, Any]]) -> bytes:
    """`parts` hold, for each rank, `record` (a draft's text), `arrays` and `next_item`."""
    ranks = ",\n".join(
        f'{{"next_item": {json.dumps(part["next_item"])},\n"arrays": {json.dumps(part["arrays"])},\n'
        f'"record": {part["record"]}}}'
        for part in parts
    )
    body = f'{json.dumps({"format": VERSION} | head)[1:-1]},\n"ranks": [{ranks}]}}\n'.encode()
    if len(body) > MAX_MANIFEST_BYTES:
        raise Abandoned(f"the manifest would take more than {MAX_MANIFEST_BYTES >> 30} GiB. Keep large data in arrays")
    return _head(body) + body


def _head(body: bytes) -> bytes:
    parity = (_PARITY % parity_of(np.frombuffer(body, np.uint8))).encode()
    return (_SEAL % checksum(parity + body)).encode() + parity


def _is_sealed(text: bytes) -> bool:
    seal = _SEALED.match(text)
    return seal is not None and seal[1] == checksum(text[seal.end() :]).encode()


def _mended(text: bytes) -> bytes | None:
    """The manifest as it was written, if one byte of `text` is damaged."""
    head, body = text[:_BODY_AT], text[_BODY_AT:]
    right_head = _head(body)
    if len(head) == len(right_head) and sum(found != right for found, right in zip(head, right_head)) == 1:
        return right_head + body
    numbers = [int(digits, 16) for digits in re.findall(rb"[0-9a-f]{16}", head[_PARITY_AT:])]
    if len(numbers) != 4:
        return None
    for offset, bits in suspects(np.frombuffer(body, np.uint8), (numbers[0], numbers[1], numbers[2], numbers[3])):
        attempt = bytearray(text)
        attempt[_BODY_AT + offset] ^= bits
        if _is_sealed(bytes(attempt)):
            return bytes(attempt)
    return None


def manifest_text(data: Bytes, on_mended: Callable[[str], None]) -> bytes:
    """The bytes of a manifest's file, mended if one is damaged."""
    if data.nbytes > MAX_MANIFEST_BYTES + _BODY_AT:
        raise Damaged(f"{MANIFEST} is larger than the limit of {MAX_MANIFEST_BYTES >> 30} GiB")
    try:
        text = data.tobytes()
    except MemoryError:
        raise Damaged(f"{MANIFEST} has {data.nbytes} bytes, for which there is no memory") from None
    if _is_sealed(text) or (mended := _mended(text)) is None:
        return text
    on_mended(MANIFEST)
    return mended


class Rank(Struct):
    record: RankRecord
    #: For each array: its file, its key there, its adapter, dtype and shape, and the adapter's notes.
    arrays: list[tuple[str, str, str, str, list[Count], dict[str, Any]]]
    next_item: str | None = None


class Manifest(Struct):
    """The arrays in its records are blank until `read_checkpoint` has read the files."""

    created: float
    progress: list[Progress]
    files: dict[str, Seal]
    ranks: list[Rank]
    #: The files that could not be linked into its folder, and where in the run they lie.
    elsewhere: dict[str, str] = {}
    #: By name, the hashes of the weights that have become NaN or infinite.
    non_finite: dict[str, str] = {}


def read_manifest(text: bytes) -> Manifest:
    seal = _SEALED.match(text)
    if seal and not _is_sealed(text):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if not seal and len(text) > _MAX_UNSEALED_BYTES:
        raise Damaged(f"{MANIFEST} has no checksum, and is larger than the limit for that")
    try:
        fields = json.loads(text, object_hook=lambda item: Slot(item["$"]) if item.keys() == {"$"} else item)
        version = fields["format"]
        if version > VERSION:
            raise ResumeError(
                f"the checkpoint has format {version}, and this version of resumable reads up to "
                f"{VERSION}. Upgrade with: pip install -U resumable-training",
                page="library-version",
            )
        if not seal:
            raise ValueError("it has no checksum")
        for rank in fields["ranks"]:
            rank["record"] = migrate(rank["record"], version)
        manifest = msgspec.convert(fields, Manifest)
        names = [*map(_FILE_NAME.fullmatch, manifest.files), *map(_PATH.fullmatch, manifest.elsewhere.values())]
        if not all(names) or not manifest.ranks:
            raise ValueError("it names a file that is not a checkpoint's")
        for loop in manifest.progress:
            if not all(0 <= count < 2**63 for count in (loop.index, loop.step, loop.total or 0, loop.elapsed)):
                raise ValueError("a loop's progress is out of range")
    except MALFORMED as error:
        raise Damaged(f"{MANIFEST} is malformed: {error}") from error
    return manifest


class Slot(Array):
    """A reference to an array, filled in once the files are read."""

    def __init__(self, place: int) -> None:
        self.place = place
