"""The adapter for Hugging Face Evaluate, whose metrics collect their batches in an open Arrow stream."""

import os
from pathlib import Path
from typing import Any

import pyarrow
from evaluate import EvaluationModule

from resumable.adapter import Adapter, Handler

#: How a metric stores its batches.
_MACHINERY = frozenset(
    """selected_feature_format buf_writer writer data cache_file_name filelock rendez_vous_lock file_paths filelocks
    compute add_batch add""".split()
)


class _Metric(Handler):
    def state(self) -> dict[str, Any]:
        metric = self.target
        if metric.writer is None or metric.num_process > 1:
            return {"rows": None, "format": 0}
        # Only a stream that has been ended can be read. So the metric goes on with a new one.
        metric.writer.finalize()
        in_memory = metric.keep_in_memory
        rows = metric.buf_writer.getvalue().to_pybytes() if in_memory else Path(metric.cache_file_name).read_bytes()
        self._begin_with(rows)
        return {"rows": rows, "format": self._formats().index(metric.selected_feature_format)}

    def _formats(self) -> list[Any]:
        features = self.target.features
        return features if isinstance(features, list) else [features]

    def _begin_with(self, rows: bytes) -> None:
        table = pyarrow.ipc.open_stream(rows).read_all()
        table.validate(full=True)
        self.target._init_writer()
        for batch in table.to_batches():  # one by one, or they would be joined, and `state` would give other bytes
            self.target.writer.write_table(pyarrow.Table.from_batches([batch]))

    def load(self, state: dict[str, Any]) -> None:
        metric = self.target
        if metric.writer is not None:
            metric.writer.close()
        metric.writer = None
        if state["rows"] is not None:
            metric.selected_feature_format = self._formats()[state["format"]]
            self._begin_with(state["rows"])

    def attributes(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self.target).items() if name not in _MACHINERY}

    def concerns(self) -> list[str]:
        if self.target.writer is None or self.target.num_process == 1:
            return []
        return ["it shares its batches with other processes through files. Gather them, and use num_process=1."]


class EvaluateAdapter(Adapter):
    name = "evaluate"

    def __init__(self) -> None:
        self._folders: set[str] = set()

    def handler(self, value: Any) -> Handler | None:
        if not issubclass(type(value), EvaluationModule):
            return None
        self._folders.add(os.path.realpath(value.data_dir))
        return _Metric(value)

    def is_left_alone(self, path: str) -> bool | None:
        """A metric's stream, which its handler writes anew."""
        return os.path.dirname(path) in self._folders or None
