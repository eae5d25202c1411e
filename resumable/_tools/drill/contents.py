"""Reads an output file as rows, leaving out what its format adds by chance: times, and a pickle's sharing."""

import gzip
import io
import pickle
import posixpath
import zipfile
import zlib
from typing import IO, Any

import xxhash

from resumable._probe.walk import Walk
from resumable._tools.drill.rows import Row, text_rows

MAX_PARSED_BYTES = 8 << 20


def file_digest(path: str) -> str | None:
    """Hashes a file. Returns None if it has gone or may not be read."""
    try:
        with open(path, "rb") as file:
            return _digest(file)
    except (FileNotFoundError, PermissionError):
        return None


def is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(4096)


def _digest(file: IO[bytes] | gzip.GzipFile) -> str:
    hasher = xxhash.xxh3_64()
    while block := file.read(1 << 20):
        hasher.update(block)
    return hasher.hexdigest()


def _hashed(name: str, digest: str) -> Row:
    return Row(name, (digest,), f"{name}: {digest[:8]}")


def file_rows(path: str) -> list[Row]:
    try:
        if zipfile.is_zipfile(path):  # as `torch.save` and `numpy.savez` write
            return _archive_rows(path)
        with open(path, "rb") as file:
            is_packed = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if is_packed else open(path, "rb") as stream:
            return _stream_rows(stream)
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError):  # half written, encrypted or gone
        return [_hashed("bytes", str(file_digest(path)))]


def _archive_rows(path: str) -> list[Row]:
    rows = []
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        folders = [posixpath.dirname(name).lstrip("/") for name in names]
        folder = posixpath.commonpath(folders or [""])  # torch names it after the file
        for name in names:
            if not name.endswith(".data/serialization_id"):  # torch's hash of the other members' bytes
                with archive.open(name) as member:
                    label = name.removeprefix(f"{folder}/")
                    rows += [Row(f"{label} {r.form}", r.fields, f"{label} {r.text}") for r in _stream_rows(member)]
    return rows


def _stream_rows(stream: IO[bytes] | gzip.GzipFile) -> list[Row]:
    data = stream.read(MAX_PARSED_BYTES + 1)
    if len(data) <= MAX_PARSED_BYTES:
        if (rows := _pickle_rows(data)) is not None:
            return rows
        if b"\0" not in data and "\ufffd" not in (text := data.decode(errors="replace")):
            return text_rows(text)
    return [_hashed("bytes", xxhash.xxh3_64_hexdigest(data + _digest(stream).encode()))]


class _Inert:
    """Stands in for every class and function that a pickle names, so that reading it runs none of them."""

    name = ""

    def __new__(cls, *arguments: Any, **options: Any) -> "_Inert":
        made = super().__new__(cls)
        vars(made).update(name=cls.name, arguments=arguments, options=options, items=[], entries={})
        return made

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        if not self.name.startswith("resumable."):  # a run or a loop rightly remembers that it was resumed
            self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)["entries"][key] = value

    def extend(self, items: Any) -> None:
        vars(self)["items"].extend(items)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Pickled", (_Inert,), {"name": f"{module}.{name}", "__module__": "builtins"})

    def persistent_load(self, key: Any) -> Any:
        return key


def _pickle_rows(data: bytes) -> list[Row] | None:
    """Reads a pickle's values as rows, or returns None. Its bytes also depend on which equal objects are shared."""
    if not (data.startswith(b"\x80") and data.endswith(b".")):
        return None
    stream, walk = io.BytesIO(data), Walk()
    try:
        leaves = walk.leaves("", _InertUnpickler(stream).load())
    except Exception:  # any error means that it is no pickle, and its bytes are compared instead
        return None
    if walk.gaps or stream.tell() != len(data):
        return None
    return [_hashed(f"value{path}", f"{leaf.digest:016x}") for path, leaf in leaves.items()]
