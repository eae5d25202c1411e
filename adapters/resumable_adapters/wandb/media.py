"""Images and their like, until they are logged. Their content is in a temporary file, which goes with the process."""

import os
import tempfile
from pathlib import Path
from typing import Any

from wandb.sdk.data_types._private import MEDIA_TMP
from wandb.sdk.data_types.base_types.media import Media

from resumable.adapter import Handler, Role


class _Unlogged(Handler):
    role = Role.DATA
    is_complete = True

    def _temporary_file(self) -> Path | None:
        own = vars(self.target)
        return Path(own["_path"]) if own.get("_is_tmp") and own.get("_path") else None

    def state(self) -> dict[str, Any]:
        path = self._temporary_file()
        return {} if path is None else {"content": path.read_bytes(), "ending": "".join(path.suffixes)}

    def load(self, state: dict[str, Any]) -> None:
        descriptor, path = tempfile.mkstemp(os.path.basename(state["ending"]), dir=MEDIA_TMP.name)
        with open(descriptor, "wb") as file:
            file.write(state["content"])
        self.target._path = path

    def attributes(self) -> dict[str, Any]:
        found = dict(vars(self.target))
        if self._temporary_file() is not None:
            del found["_path"]
        if "_image" in found and self.target._path is not None:  # it is read from the file when it is asked for
            found["_image"] = None
        return found


def handler(value: Any) -> Handler | None:
    has_file = issubclass(type(value), Media) and not hasattr(type(value), "add_data")  # a table's rows are attributes
    return _Unlogged(value) if has_file else None
