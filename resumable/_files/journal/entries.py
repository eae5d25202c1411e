"""What the journal says, as types. See docs/format.md."""

from __future__ import annotations

import errno
import os
import stat
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]


class Found(Struct, omit_defaults=True):
    """What is at a path."""

    kind: Literal["nothing", "folder", "link", "file", "other"]
    size: Count = 0
    #: When a file was last written, in nanoseconds. None if only its size is known.
    time: int | None = None
    mode: int = 0
    inode: int = 0
    names: int = 1  # how many hard links it has
    target: str = ""  # of a link
    #: When a file was last written, renamed or given another time. A copy that keeps its source's time shows here.
    touched: int | None = None

    def matches(self, other: Found) -> bool:
        is_same_time = self.time is None or other.time is None or self.time == other.time
        return (self.kind, self.size, self.target) == (other.kind, other.size, other.target) and is_same_time


NOTHING, FOLDER = Found("nothing"), Found("folder")


def look(path: str) -> Found:
    """Follows no link."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return Found("link", target=os.readlink(path))
    except (FileNotFoundError, NotADirectoryError):
        return NOTHING
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EACCES, errno.ELOOP):
            raise
        return Found("other")  # the program cannot change it either
    return described(status)


def described(status: os.stat_result) -> Found:
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        return Found("folder", mode=mode)
    if not stat.S_ISREG(status.st_mode):
        return Found("other")
    size, written, touched = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Found("file", size, written, mode, status.st_ino, status.st_nlink, touched=touched)


class Origin(Struct):
    """What set-up code had left in a file that the loops went on to change. Every launch's set-up does it again."""

    size: Count
    lines: Count | None  # None for a large file
    last_lines: list[str]  # their hashes, without dates and times
    #: The hash of its end, without the dates and times in it.
    timeless: str
    #: The loops do more than append to it. Then it may be a result that several jobs share.
    is_rewritten: bool = False


class Entry(Struct, tag=True, omit_defaults=True):
    """Each is written before the deed that it tells of, so that a kill leaves no deed untold."""

    path: str


class Change(Entry):
    """The path is about to be made, removed, replaced or written over."""

    found: Found
    #: The name of the image of `found`, in the segment's folder. Only a segment's first change of a file has one.
    image: str = ""
    #: What will be there. If that cannot be foreseen, an `After` or an `Append` will tell.
    result: Found | None = None
    #: An undoing makes this change, and has proved that all of `found` is this job's.
    is_proved: bool = False
    moved_to: str = ""
    #: Code that runs again on the way back to a checkpoint makes it.
    is_replayed: bool = False


class After(Entry):
    """A change is complete."""

    found: Found


class Retimed(Entry):
    """The file is about to be given another time."""


class Made(Entry):
    """The file is about to be opened for appending, which makes it. Other jobs may append to it too."""


class Append(Entry):
    offset: Count
    size: Count
    hash: str  # of its first MiB
    head: str  # its first bytes, in hex


class Landed(Entry):
    """Where the last `Append` went. A log always has this, since another job may come first or move its rows."""

    offset: Count
    size: Count
    hash: str


class Cut(Entry):
    """Of a `Change` that only takes this job's appends out of a log: those from this time on."""

    since: int | None
    #: "planned" comes before that change. "end" or "middle" comes before the file is touched, and says where.
    stage: Literal["planned", "end", "middle", "done"]


class Growing(Entry):
    """From this offset on, the job may append to the file unseen, until the next `Append` or `After`."""

    offset: Count
    #: "may": its descriptor was asked for. "does": that was written to, or the user has named the file.
    #: "also": a named file that the job is seen to write, so the rest may be another's. "alone": no other job does.
    writes: Literal["may", "does", "also", "alone"]


class Shared(Entry):
    """The file has grown by bytes that are not this process's."""


class Unseen(Entry):
    """Code in C has the file open for writing, and there is no image of it."""

    found: Found


class Doubt(Entry):
    """The file has been changed unseen, or by bytes whose writer cannot be told."""


class Mapped(Entry):
    """Arrays of the program lie in the file, so it may be written unseen for as long as the process lives."""

    ranges: Annotated[list[tuple[Count, Count]], Meta(min_length=1)]
    #: Of those ranges as the loops first found them. It names their image.
    hash: str
    time: int
    #: It is too large to be read, so the hash is of samples.
    is_sampled: bool = False
    #: The run has made it or `state=` names it, and there is an image.
    is_ours: bool = False
    is_shared: bool = False
    is_written: bool = False
    group: int = 0  # of the process
    #: The file's time as the run ended, unless it was killed.
    last_time: int | None = None


class SetUp(Entry):
    origin: Origin


AnyEntry = Change | After | Retimed | Made | Append | Landed | Cut | Growing | Shared | Unseen | Doubt | Mapped | SetUp
