"""Compressed files that are open for writing. Much of what was written is still inside the compressor."""

import io
import sys
from typing import Any

from resumable._errors import Mismatch, Unstorable
from resumable._protocols import Handler, Role
from resumable._state.builtin import files

_KINDS = {("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile")}
_COUNTERS = ("crc", "size", "offset")
_REOPEN = 'Open it inside the loop each time that you write to it, in a `with` and with the mode "at" or "ab"'


def _stream(file: Any) -> Any:
    return file.buffer if type(file) is io.TextIOWrapper else file


def _emptied_gzip_file(stream: Any) -> Any | None:
    """The file that a gzip stream has opened by its path, with the mode "w"."""
    file = getattr(stream, "myfileobj", None)
    return file if file is not None and file.mode == "wb" and files.is_on_disk(file) else None


class CompressedFile(Handler):
    """Only zlib's compressor can be copied, and so be asked for what it holds without a change to the file."""

    role = Role.LOG

    def _fill_the_compressor(self) -> None:
        """Not by the stream's own `flush`, which would end a block where the script does not."""
        stream = _stream(self.target)
        vars(stream)["flush"] = lambda: None
        try:
            self.target.flush()
        finally:
            del vars(stream)["flush"]
        if type(stream).__module__ == "gzip" and hasattr(stream, "_buffer"):  # from Python 3.12
            stream._buffer.flush()

    def state(self) -> dict[str, Any]:
        self._fill_the_compressor()
        stream = _stream(self.target)
        if not (stream.size if type(stream).__module__ == "gzip" else stream.tell()):
            return {}
        if (file := _emptied_gzip_file(stream)) is None:
            raise Unstorable("a compressed file is held open, and part of its data is still in the compressor", _REOPEN)
        file.flush()
        return {
            "content": files.read_content(files.OutputFile(file).path()),
            "rest": stream.compress.copy().flush(sys.modules["zlib"].Z_SYNC_FLUSH),
            "counters": [getattr(stream, name) for name in _COUNTERS],
        }

    def check(self, state: dict[str, Any]) -> None:
        if _emptied_gzip_file(_stream(self.target)) is None:
            raise Mismatch("", 'a gzip file with the mode "w"', "another compressed file")

    def load(self, state: dict[str, Any]) -> None:
        """This launch has opened the file with "w", so all that is in it is this job's."""
        stream = _stream(self.target)
        file = stream.myfileobj
        self._fill_the_compressor()
        stream.compress.flush(sys.modules["zlib"].Z_FULL_FLUSH)  # it forgets what set-up and the replay gave it
        file.seek(0)
        file.truncate()
        file.writelines([state["content"], state["rest"]])
        file.flush()
        vars(stream).update(zip(_COUNTERS, state["counters"], strict=True))


def handler(value: Any) -> Handler | None:
    if type(value).__module__ not in ("_io", "gzip", "bz2", "lzma"):
        return None
    cls = type(stream := _stream(value))
    if (cls.__module__, cls.__name__) not in _KINDS or stream.closed or not stream.writable():
        return None
    return CompressedFile(value)
