"""Keeps a directory on a disk to one writer.

A lock refuses a second job. Where there are no locks, or the directory was deleted with its lock, the newest job takes
over: each job writes its name to a file, and checks that it is still there before it changes anything.

NFS keeps the lock of a machine that has died: version 4 until its lease ends, and version 3 until it has booted again.
So a job there also gives signs of life, and takes over from one that gives none.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from resumable._errors import ResumeError, notify
from resumable._system.mounts import mount_of

LOCK = "resumable-writer.lock"
HOLDER = "resumable-writer.txt"
#: Release 1.1 used these names. A user may too, so they are only read.
_EARLIER_LOCK, _EARLIER_HOLDER = "writer.lock", "writer.txt"
_TOKEN = re.compile(r"process \d+ on .* \([0-9a-f]{8}\)")
#: Seconds without a sign of life, after which a writer that no lock vouches for counts as dead.
SILENCE = 120.0
#: gcsfuse allows one change a second to a file's times.
_BETWEEN_SIGNS = 10.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Claim:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock: int | None = None
        self._token: str | None = None
        self._is_locked = False
        self._next_sign = 0.0
        self._is_over: threading.Event | None = None
        _claims.add(self)

    def take(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._root / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_locked = self._lock_or_refuse(lock)
            token = self._token or f"{this_process()} ({os.urandom(4).hex()})"
            # In place: a job that was killed in mid-save may have left no room for a new file.
            with open(os.open(self._root / HOLDER, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                file.write(token.encode())
                file.truncate()
        except BaseException:
            os.close(lock)
            raise
        self._lock, self._token, self._is_locked = lock, token, is_locked
        if self._is_on_nfs():
            self._is_over = threading.Event()
            threading.Thread(target=self._give_signs, args=[self._is_over], name="resumable-claim", daemon=True).start()

    def _lock_or_refuse(self, lock: int) -> bool:
        """Returns whether it has the lock."""
        deadline = time.monotonic() + 1  # `resumable status` holds it for an instant
        while (is_locked := _try_lock(lock)) is False or self._earlier_writer():
            if time.monotonic() < deadline:
                time.sleep(0.05)
            elif self._may_have_died_with_its_lock() and self._stays_silent(lock):
                return bool(_try_lock(lock))
            else:
                holder = self._earlier_writer() or self._holder() or "another process"
                raise ResumeError(
                    f"{self._root} is being written by {holder}. Stop that job, or use another directory.",
                    page="directory-in-use",
                )
        return bool(is_locked)

    def _is_on_nfs(self) -> bool:
        return (mount := mount_of(self._root)) is not None and mount.kind.startswith("nfs")

    def _may_have_died_with_its_lock(self) -> bool:
        holder = self._holder()
        is_elsewhere = holder is not None and f" on {socket.gethostname()} (" not in holder
        return is_elsewhere and self._is_on_nfs() and not self._earlier_writer()

    def _stays_silent(self, lock: int) -> bool:
        """Waits for a sign of life, until the lock is free or `SILENCE` is over. The machines' clocks may differ."""
        notify(f"{self._root} is locked by {self._holder()}. Waiting up to {SILENCE:.0f} s to see whether it has died")
        first, deadline = self._last_sign(), time.monotonic() + SILENCE
        while time.monotonic() < deadline and not _try_lock(lock):
            time.sleep(_BETWEEN_SIGNS / 10)
            if self._last_sign() not in (first, None):
                return False
        return True

    def _last_sign(self) -> int | None:
        with suppress(FileNotFoundError), (self._root / HOLDER).open("rb") as file:  # NFS asks anew at an open
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def _give_signs(self, is_over: threading.Event) -> None:
        while not is_over.wait(_BETWEEN_SIGNS):
            with suppress(OSError):  # the next change of the directory tells of it
                if self._holder() == self._token:
                    os.utime(self._root / HOLDER)

    def check(self) -> None:
        """Raises if this job no longer holds the directory. Called before each change; does nothing without a claim."""
        if self._token is None:
            return
        holder = self._holder()
        if holder is None:
            raise OSError(f"{self._root} has been deleted, or has lost its {HOLDER}")
        if holder != self._token:
            raise ResumeError(
                f"{self._root} has been taken over by {holder}; this job must stop", page="directory-in-use"
            )
        if time.monotonic() < self._next_sign:
            return
        self._next_sign = time.monotonic() + _BETWEEN_SIGNS
        with suppress(OSError):  # not every file system allows `utime`
            os.utime(self._root / HOLDER)  # shows that the writer is alive, also to tools that purge old files

    def renew(self) -> None:
        """Before a checkpoint, makes and claims a deleted directory again, unless another job has used it since."""
        if self._token is None or self._holder() is not None:
            return
        if self._has_the_lock() or not any(self._root.glob("ckpt-*/manifest.json")):
            self._stop_signs()
            self._close_lock()
            self.take()

    def _has_the_lock(self) -> bool:
        if self._lock is None or not self._is_locked or not (self._root / LOCK).exists():
            return False
        return os.path.samestat(os.fstat(self._lock), (self._root / LOCK).stat())

    def release(self) -> None:
        with suppress(OSError):  # then the name stays behind, as after a kill
            if self._token is not None and self._holder() == self._token:
                (self._root / HOLDER).unlink()
        self._stop_signs()
        self.forget()

    def _stop_signs(self) -> None:
        if self._is_over is not None:
            self._is_over.set()

    def forget(self) -> None:
        self._close_lock()
        self._token = self._is_over = None

    def _close_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def writer(self) -> str | None:
        if (holder := self._holder()) is None:
            return self._earlier_writer()
        is_free = None
        # The lock file may be another user's, or missing from a copied run.
        with suppress(OSError), (self._root / LOCK).open("rb") as file:
            is_free = _try_lock(file.fileno())
        if is_free is None:
            is_free = time.time() - (self._root / HOLDER).stat().st_mtime > SILENCE
        return None if is_free else holder

    def _earlier_writer(self) -> str | None:
        """A job of an earlier release that is writing here now."""
        with suppress(OSError), (self._root / _EARLIER_HOLDER).open(errors="replace") as file:
            if _TOKEN.fullmatch(holder := file.read(500)):
                with (self._root / _EARLIER_LOCK).open("rb") as lock:
                    return holder if _try_lock(lock.fileno()) is False else None
        return None

    def _holder(self) -> str | None:
        try:
            return (self._root / HOLDER).read_text(errors="replace") or None
        except (FileNotFoundError, NotADirectoryError):
            return None


def _try_lock(descriptor: int) -> bool | None:
    """Whether the lock was taken, or None if the file system has no locks. Closing the file releases it."""
    from filelock import lock_descriptor

    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return None


def _forget_claims() -> None:
    """Drops the claims in a forked child. It would hold the lock past its parent's death, or end the claim on exit."""
    for claim in _claims:
        claim.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_claims)
