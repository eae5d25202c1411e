"""TensorBoard's writers. The journal of files takes their event files back to a save, so each step is there once."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from resumable.adapter import Adapter, Handler, Role, has_launch_stamp, notify, set_tail_aside, warn
from resumable_adapters.writers import events


class EventLog(Handler):
    """A writer. Subclasses know which."""

    role = Role.LOG

    def directory(self) -> str:
        raise NotImplementedError

    def subfolders(self) -> list[str]:
        """Returns the folders below `directory` that the writer has made, such as for `add_scalars`."""
        return []

    def close(self) -> set[str]:
        """Closes the writer's files, and returns them. `settle`, or the next event, opens a new one."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {"directory": self.directory()}

    def leave_files(self) -> None:
        """The journal has emptied this launch's files. A TensorBoard that had begun to read one needs a new one."""
        for path in self.close():
            with suppress(FileNotFoundError):  # the journal has removed it
                if not os.path.getsize(path):
                    os.remove(path)

    def load(self, state: dict[str, Any]) -> None:
        subfolders = self.subfolders()
        self.leave_files()
        if "sizes" in state:
            _cut_to_sizes(self.directory(), [*state["folders"], *subfolders], state)
        elif state["directory"] != self.directory():
            _tell_of_another_folder(self.directory())

    def concerns(self) -> list[str]:
        if "_resumable_is_told" not in vars(self.target) and has_launch_stamp(self.directory()):
            vars(self.target)["_resumable_is_told"] = True
            # It is a writer's default, and no result depends on it. So this is no warning.
            notify(
                f"TensorBoard's folder {self.directory()} is named after this launch. A resume will write to another.",
                page="time-stamp",
            )
        if "://" not in self.directory():
            return []
        return ["its event files are not on a disk, so steps after the last save will be in them twice."]


def _tell_of_another_folder(directory: str) -> None:
    notify(f"TensorBoard's steps until the save are not in {directory}", page="time-stamp")


def _cut_to_sizes(directory: str, subfolders: list[str], state: dict[str, Any]) -> None:
    """For a checkpoint of format 1 or 2, which has no journal but the lengths of all event files in the folders."""
    root, found = Path(directory), {}
    for path in list(root.rglob("events.out.tfevents.*")):
        # Only what is really below the live writer's folder, whatever names a checkpoint gives.
        name = path.relative_to(root).as_posix()
        if name.rpartition("/")[0] in ["", *subfolders]:
            with suppress(FileNotFoundError):  # another rank has just done the same
                found[name] = _cut(path, state["sizes"].get(name, 0))
    if all(found.get(name, 0) >= size for name, size in state["sizes"].items()):
        return
    if state.get("directory") != directory:
        _tell_of_another_folder(directory)
        return
    warn(
        f"the event files that {directory} had at the save are gone, so TensorBoard will lack the steps until "
        "then. If the script empties that folder as it starts, remove that code.",
        page="trackers",
    )


def _cut(path: Path, size: int) -> int:
    """Returns the length that the file had."""
    with path.open("rb+") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(size)
        tail = file.read()
        if tail and (size or not _is_only_a_header(tail)):  # under a name that TensorBoard does not read
            set_tail_aside(path, tail, path.name.replace("tfevents", "events"))
        if tail:
            file.truncate(size)
    if not size:
        path.unlink(missing_ok=True)
    return length


def _is_only_a_header(data: bytes) -> bool:
    """A record is its length in 8 bytes, the event, and two checksums of 4."""
    return len(data) == int.from_bytes(data[:8], "little") + 16


class SummaryWriterLog(EventLog):
    def directory(self) -> str:
        return str(getattr(self.target, "logdir", None) or self.target.log_dir)

    def subfolders(self) -> list[str]:
        root = Path(self.directory())
        folders = [Path(folder) for folder in self.target.all_writers or ()]
        return [folder.relative_to(root).as_posix() for folder in folders if root in folder.parents]

    def close(self) -> set[str]:
        writers = [getattr(it, "event_writer", None) for it in (self.target.all_writers or {}).values()]
        paths = {events.file_of(writer) for writer in writers if writer is not None}
        self.target.close()
        if hasattr(self.target, "_filename_suffix"):
            # tensorboardX names a file by the second alone, so the next might empty that of another job.
            self.target._filename_suffix = f".{uuid.uuid4().hex[:8]}{self.target._filename_suffix}"
        return set(filter(None, paths))


class EventsAdapter(Adapter):
    """For each library that writes event files."""

    def own_logs(self) -> list[str]:
        return events.files()

    def flush_logs(self) -> None:
        events.flush()

    @contextmanager
    def running(self) -> Iterator[None]:
        events.find_all()
        yield


class TensorBoardAdapter(EventsAdapter):
    name = "tensorboard"

    def handler(self, value: Any) -> Handler | None:
        modules = (sys.modules.get(name) for name in ("torch.utils.tensorboard", "tensorboardX"))
        is_writer = any(issubclass(type(value), module.SummaryWriter) for module in modules if module)
        return SummaryWriterLog(value) if is_writer else None
