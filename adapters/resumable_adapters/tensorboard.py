"""TensorBoard's event files, cut back to a save so that each step is in them once."""

import os
import sys
from pathlib import Path
from typing import Any

from resumable.adapter import Adapter, Handler, Role, has_launch_stamp, notify, set_tail_aside, warn


class EventLog(Handler):
    """The event files in a writer's folders. Subclasses know the writer."""

    role = Role.LOG

    def directory(self) -> str:
        raise NotImplementedError

    def subfolders(self) -> list[str]:
        """Returns the folders below `directory` that the writer has made, such as for `add_scalars`."""
        return []

    def flush(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Close the current file. `settle`, or the next event, opens a new one."""
        raise NotImplementedError

    def _files(self, subfolders: list[str]) -> dict[str, Path]:
        root = Path(self.directory())
        # Only what is really below the live writer's folder, whatever names a checkpoint gives.
        found = {path.relative_to(root).as_posix(): path for path in root.rglob("events.out.tfevents.*")}
        return {name: path for name, path in found.items() if name.rpartition("/")[0] in ["", *subfolders]}

    def state(self) -> dict[str, Any]:
        self.flush()
        folders = sorted({*self.subfolders(), *vars(self.target).get("_resumable_folders", ())})
        return {
            "sizes": {name: path.stat().st_size for name, path in sorted(self._files(folders).items())},
            "folders": folders,
            "directory": self.directory(),
        }

    def brief(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        folders = [*state["folders"], *self.subfolders()]
        vars(self.target)["_resumable_folders"] = folders  # their writers are made again only when next used
        self.close()
        found: dict[str, int] = {}
        for name, path in self._files(folders).items():
            size = state["sizes"].get(name, 0)
            try:
                with path.open("rb+") as file:
                    found[name] = file.seek(0, os.SEEK_END)
                    file.seek(size)
                    tail = file.read()
                    if tail and (size or not _is_only_a_header(tail)):  # under a name that TensorBoard does not read
                        set_tail_aside(path, tail, path.name.replace("tfevents", "events"))
                    if tail:
                        file.truncate(size)
            except FileNotFoundError:  # another rank has just done the same
                continue
            if not size:
                path.unlink(missing_ok=True)
        if any(found.get(name, 0) < size for name, size in state["sizes"].items()):
            self._tell_of_missing_files(state.get("directory"))

    def _tell_of_missing_files(self, earlier: str | None) -> None:
        if earlier == self.directory():
            warn(
                f"the event files that {earlier} had at the save are gone, so TensorBoard will lack the steps until "
                "then. If the script empties that folder as it starts, remove that code.",
                page="trackers",
            )
        else:
            notify(f"TensorBoard's steps until the save are not in {self.directory()}", page="time-stamp")

    def concerns(self) -> list[str]:
        if "_resumable_is_told" not in vars(self.target) and has_launch_stamp(self.directory()):
            vars(self.target)["_resumable_is_told"] = True
            # It is a writer's default, and no result depends on it. So this is no warning.
            notify(
                f"TensorBoard's folder {self.directory()} is named after this launch. A resume will write to another, "
                "and the steps since the last save will be in both.",
                page="time-stamp",
            )
        if "://" not in self.directory():
            return []
        return ["its event files are not on a disk, so steps after the last save will be in them twice."]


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

    def flush(self) -> None:
        for writer in (self.target.all_writers or {}).values():
            events = writer.event_writer
            if type(events).__module__.startswith("tensorboardX") and not events._closed:
                events._worker.stop()  # its `flush` does not wait for the queue
                events._closed = True
                events.reopen()
        self.target.flush()

    def close(self) -> None:
        self.target.close()


class TensorBoardAdapter(Adapter):
    name = "tensorboard"

    def handler(self, value: Any) -> Handler | None:
        modules = (sys.modules.get(name) for name in ("torch.utils.tensorboard", "tensorboardX"))
        is_writer = any(issubclass(type(value), module.SummaryWriter) for module in modules if module)
        return SummaryWriterLog(value) if is_writer else None
