"""`tf.summary` writers."""

import os
from typing import Any

import tensorflow as tf

from resumable.adapter import Handler, files_being_written
from resumable_adapters.tensorboard import EventLog


def _open_event_files() -> set[str]:
    return {path for path in files_being_written() if "tfevents" in os.path.basename(path)}


class _Writer(EventLog):
    def directory(self) -> str:
        """A writer does not keep its folder. So close it once, and see which file is no longer open."""
        if "_resumable_file" not in vars(self.target):
            before = _open_event_files()
            if not before:
                return "unknown://"
            self.close()
            (self.target._resumable_file,) = before - _open_event_files()
            self.settle()
        return str(os.path.dirname(self.target._resumable_file))

    def state(self) -> dict[str, Any]:
        return {} if self.target._closed or "://" in self.directory() else super().state()

    def load(self, state: dict[str, Any]) -> None:
        self.directory()
        super().load(state)

    def flush(self) -> None:
        self.target.flush()

    def close(self) -> None:
        self.flush()
        with tf.device("cpu:0"):
            tf.raw_ops.CloseSummaryWriter(writer=self.target._resource)

    def settle(self) -> None:
        with tf.device("cpu:0"):
            tf.raw_ops.CreateSummaryFileWriter(
                writer=self.target._resource,
                logdir=self.directory(),
                max_queue=10,
                flush_millis=120_000,
                filename_suffix=".v2",
            )


def handler(value: Any) -> Handler | None:
    is_writer = issubclass(type(value), tf.summary.SummaryWriter) and hasattr(value, "_resource")
    return _Writer(value) if is_writer else None
