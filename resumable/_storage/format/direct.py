"""Writes a large file past the page cache, since filling that costs several times as much as the write itself."""

import errno
import io
import os
from collections.abc import Iterable
from pathlib import Path

from resumable._arrays import PAGE, Bytes, empty_bytes

#: A smaller file or piece is not worth a trip to the disk of its own.
LARGE = 1 << 20
_BUFFER = 8 << 20


def write_file(path: Path, size: int, pieces: Iterable[Bytes]) -> None:
    """Writes `pieces` to a file, each before the next is asked for, so a buffer may be reused. The caller syncs it."""
    with path.open("wb", buffering=0) as file:
        sink = _Sink(file, size)
        for piece in pieces:
            sink.add(piece)
        sink.finish()


class _Sink:
    """Direct writes must be whole pages, from memory that begins on one. Other pieces go through a buffer."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file, self._used = file, 0
        self._buffer = empty_bytes(min(size + -size % PAGE, _BUFFER))
        self._is_direct = size >= LARGE and self._set_direct(True)

    def _set_direct(self, is_wanted: bool) -> bool:
        """Turns `O_DIRECT` on or off, and returns whether it is now on."""
        if not hasattr(os, "O_DIRECT"):
            return False
        import fcntl

        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if is_wanted else 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that the file system has no direct writes
                raise
            return False
        return is_wanted

    def add(self, piece: Bytes) -> None:
        if piece.nbytes >= LARGE and not piece.ctypes.data % PAGE and not self._used % PAGE:
            whole_pages = piece.nbytes - piece.nbytes % PAGE
            self._flush(self._used)
            self._write(piece[:whole_pages])
            piece = piece[whole_pages:]
        while piece.nbytes:
            count = min(piece.nbytes, self._buffer.nbytes - self._used)
            self._buffer[self._used : self._used + count] = piece[:count]
            self._used, piece = self._used + count, piece[count:]
            if self._used == self._buffer.nbytes:
                self._flush(self._used)

    def finish(self) -> None:
        """The last part of a page is not written directly, so the file needs no cut, which costs gcsfuse a copy."""
        rest = self._used % PAGE if self._is_direct else 0
        whole_pages = self._used - rest
        self._flush(whole_pages)
        if rest:
            self._is_direct = self._set_direct(False)
            self._write(self._buffer[whole_pages : whole_pages + rest])

    def _flush(self, count: int) -> None:
        self._write(self._buffer[:count])
        self._used = 0

    def _write(self, data: Bytes) -> None:
        while data.nbytes:
            try:
                data = data[self._file.write(data.data) :]
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT) or not self._is_direct:
                    raise
                # The file system needs blocks larger than a page, refuses direct writes only now, or cannot
                # take them from pinned memory.
                self._is_direct = self._set_direct(False)
