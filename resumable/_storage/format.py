"""The bytes of a checkpoint: safetensors files and `manifest.json`. See docs/format.md."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from resumable._arrays import Array, Bytes
from resumable._errors import MALFORMED, Damaged, ResumeError, Unstorable
from resumable._progress import Progress
from resumable._state.records import Count, RankRecord, set_fields
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.migration import migrate

VERSION = 2
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20
#: Holds every array that is in no object's `state_dict`. No escaped object name starts with `@`.
REST = "@rest"

_SEAL = '{"checksum": "%s", '
_SEALED = re.compile(rb'\{"checksum": "(.{16})", ', re.DOTALL)
_FILE_NAME = re.compile(r"[\w@%~\[\]-][\w@%~\[\].-]*\.safetensors", re.ASCII)
_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|float8_e4m3fn|float8_e5m2|complex64")


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def escape(name: str) -> str:
    """A name that is safe, short and distinct as a file name, also where case is ignored."""
    escaped = quote(name, safe="[]", errors="surrogatepass")
    if len(escaped) > 100 or escaped != escaped.lower() or not escaped or escaped[0] == "." or escaped[-1] == ".":
        return f"{escaped[:100].strip('.')}~{checksum(ascii(name).encode())[:8]}"
    return escaped


@dataclass
class Entry:
    """One array and where it goes."""

    file: str
    key: str
    array: Array


class Draft:
    """One rank's part of a checkpoint on its way out: its record as text, and the arrays it refers to."""

    def __init__(self, record: RankRecord) -> None:
        self.entries: list[Entry] = []
        #: What the record refers to: the entry that has the bytes, and how to make a tensor of them.
        self.arrays: list[tuple[int, list[Any]]] = []
        self._entry_of: dict[Hashable, int] = {}
        self._array_of: dict[Hashable, int] = {}
        self._keys: set[tuple[str, str]] = set()
        for node in record.now.nodes:
            if node.state is not None:
                self._claim(node.path, node.state)
        self.text = json.dumps(record, default=self._refer, separators=(",", ":"))
        if len(self.text) > MAX_MANIFEST_BYTES:
            raise Unstorable(
                f"the run's plain variables take more than {MAX_MANIFEST_BYTES >> 20} MiB as JSON. "
                "Keep the largest in arrays, or leave it out with ignore=."
            )

    def _claim(self, name: str, state: Any) -> None:
        """Give an object's file all of its `state_dict`, tied keys too, so that safetensors alone can load it."""
        file, own = escape(name), set()

        def place(array: Any) -> None:
            if isinstance(array, Array) and array.key.startswith("state_dict."):
                known = self._entry_of.get(_memory(array))
                if known is None or known in own:
                    self._add(file, array.key.removeprefix("state_dict."), array)
                    own.add(self._entry_of[_memory(array)])

        json.dumps(state, default=place)

    def _add(self, file: str, key: str, array: Array) -> None:
        key = key.encode(errors="replace").decode()
        if (file, key) in self._keys or key == "__metadata__":
            key = f"{key}#{len(self.entries)}"
        self._keys.add((file, key))
        self._entry_of.setdefault(_memory(array), len(self.entries))
        self.entries.append(Entry(file, key, array))

    def _refer(self, value: Array | Struct) -> Any:
        if isinstance(value, Struct):
            return set_fields(value)
        memory = _memory(value)
        if memory not in self._entry_of:
            self._add(REST, str(len(self.entries)), value)
        place = self._array_of.setdefault((memory, repr(value.meta)), len(self.arrays))
        if place == len(self.arrays):
            self.arrays.append((self._entry_of[memory], [value.kind, value.dtype, list(value.shape), value.meta]))
        return {"$": place}


def _memory(array: Array) -> Hashable:
    return array if array.identity is None else array.identity


def write_arrays(arrays: dict[str, Array], path: Path) -> None:
    from safetensors import SafetensorError, TensorSpec, serialize_file

    data = {key: array.bytes() for key, array in arrays.items()}  # alive until the file is written
    specs = {}
    for key, array in arrays.items():
        is_native = _NATIVE.fullmatch(array.dtype) and "descr" not in array.meta
        specs[key] = TensorSpec(
            dtype=array.dtype if is_native else "uint8",
            shape=array.shape if is_native else [data[key].nbytes],
            data_ptr=data[key].ctypes.data,
            data_len=data[key].nbytes,
        )
    try:
        serialize_file(specs, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def write_manifest(head: dict[str, Any], parts: Iterable[dict[str, Any]]) -> bytes:
    """`parts` hold, for each rank, `record` (a draft's text), `arrays` and `next_item`."""
    ranks = ",\n".join(
        f'{{"next_item": {json.dumps(part["next_item"])},\n"arrays": {json.dumps(part["arrays"])},\n'
        f'"record": {part["record"]}}}'
        for part in parts
    )
    body = f'{json.dumps({"format": VERSION} | head)[1:-1]},\n"ranks": [{ranks}]}}\n'.encode()
    if len(body) > MAX_MANIFEST_BYTES:
        raise Unstorable(f"the manifest would take more than {MAX_MANIFEST_BYTES >> 20} MiB; see docs/format.md")
    return (_SEAL % checksum(body)).encode() + body


class Rank(Struct):
    record: RankRecord
    #: For each array: its file, its key there, its adapter, dtype and shape, and the adapter's notes.
    arrays: list[tuple[str, str, str, str, list[Count], dict[str, Any]]]
    next_item: str | None = None


class Manifest(Struct):
    """The arrays in its records are blank until `read_checkpoint` has read the files."""

    created: float
    progress: list[Progress]
    files: dict[str, tuple[Count, str]]
    ranks: list[Rank]


def read_manifest(data: Bytes) -> Manifest:
    if data.nbytes > MAX_MANIFEST_BYTES + len(_SEAL) + 16:
        raise Damaged(f"{MANIFEST} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    text = data.tobytes()
    seal = _SEALED.match(text)
    if seal and seal[1] != checksum(text[seal.end() :]).encode():
        raise Damaged(f"{MANIFEST} does not match its checksum")
    try:
        fields = json.loads(text, object_hook=lambda item: _Slot(item["$"]) if item.keys() == {"$"} else item)
        version = fields["format"]
        if version > VERSION:
            raise ResumeError(
                f"the checkpoint has format {version}, and this version of resumable reads up to "
                f"{VERSION}. Upgrade with: pip install -U resumable-training"
            )
        if not seal:
            raise ValueError("it has no checksum")
        for rank in fields["ranks"]:
            rank["record"] = migrate(rank["record"], version)
        manifest = msgspec.convert(fields, Manifest)
        if not all(map(_FILE_NAME.fullmatch, manifest.files)) or not manifest.ranks:
            raise ValueError("it names a file that is not a checkpoint's")
        for loop in manifest.progress:
            if not all(0 <= count < 2**63 for count in (loop.index, loop.step, loop.total or 0, loop.elapsed)):
                raise ValueError("a loop's progress is out of range")
    except MALFORMED as error:
        raise Damaged(f"{MANIFEST} is malformed: {error}") from error
    return manifest


class _Slot(Array):
    """A reference to an array, filled in once the files are read."""

    def __init__(self, place: int) -> None:
        self.place = place


def read_checkpoint(name: str, manifest: Manifest, read: Callable[[str], Bytes]) -> Checkpoint:
    """Verify every file, and give the records their arrays, as views of the files."""
    files = {file: _open(file, read(file), *expected) for file, expected in manifest.files.items()}
    try:
        for rank in manifest.ranks:
            _bind(rank.record, [_array(files, *entry) for entry in rank.arrays], 0)
            rank.record.next_item = rank.next_item
            if rank.record.loops and len(rank.record.loops) != len(manifest.progress):
                raise ValueError("its loops are not those of its progress")
    except MALFORMED as error:
        raise Damaged(f"{MANIFEST} is malformed: {error!r}") from error
    return Checkpoint(manifest.progress, [rank.record for rank in manifest.ranks], name, manifest.created)


def _open(file: str, data: Bytes, size: int, digest: str) -> Callable[[str], Bytes]:
    if data.nbytes != size:
        raise Damaged(f"{file} has {data.nbytes} bytes instead of {size}")
    if checksum(data) != digest:
        raise Damaged(f"{file} does not match its checksum")
    # safetensors hands out no raw bytes without a copy, and NumPy lacks some dtypes; so slice by the header.
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    try:
        if start > 100 << 20:
            raise ValueError("its header is over 100 MiB")
        header = json.loads(data[8:start].tobytes())
    except MALFORMED as error:
        raise Damaged(f"{file} is no safetensors file: {error}") from error
    return lambda key: data[start:][slice(*header[key]["data_offsets"][:2])]


def _array(
    files: dict[str, Callable[[str], Bytes]],
    file: str,
    key: str,
    kind: str,
    dtype: str,
    shape: Any,
    meta: Any,
) -> Array:
    data = files[file](key)
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**48 for size in shape):
        raise ValueError(f"{key} has no valid shape")
    count = math.prod(shape)
    if data.nbytes % count if count else data.nbytes or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError(f"{key} does not have the bytes of its shape")
    return Array(str(kind), str(dtype), tuple(shape), dict(meta), np.asarray(data))


def _bind(tree: Any, arrays: list[Array], depth: int) -> Any:
    if depth > 300:
        raise ValueError("it is nested too deep")
    if isinstance(tree, _Slot):
        return arrays[tree.place]
    if isinstance(tree, Struct):
        for name, item in set_fields(tree).items():
            setattr(tree, name, _bind(item, arrays, depth + 1))
    elif isinstance(tree, tuple):
        return tuple(_bind(list(tree), arrays, depth))
    places = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for place, item in places:
        if isinstance(item, dict | list | tuple | Struct | _Slot):
            tree[place] = _bind(item, arrays, depth + 1)
    return tree
