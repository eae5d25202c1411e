"""`tf.summary` writers."""

import os
from typing import Any

import tensorflow as tf

from resumable.adapter import Handler, look_for_logs
from resumable_adapters.tensorboard import EventLog
from resumable_adapters.writers import events


class _Writer(EventLog):
    def directory(self) -> str:
        """A writer does not keep its folder. So close it once, and see which file is no longer open."""
        if events.file_of(self.target) is None:
            if not events.open_event_files():
                return "unknown://"
            (path,) = self.close()
            events.note(self.target, path)
            self.settle()
        return os.path.dirname(str(events.file_of(self.target)))

    def state(self) -> dict[str, Any]:
        return {} if self.target._closed or "://" in self.directory() else super().state()

    def load(self, state: dict[str, Any]) -> None:
        self.directory()
        super().load(state)

    def close(self) -> set[str]:
        before = events.open_event_files()
        self.target.flush()
        with tf.device("cpu:0"):
            tf.raw_ops.CloseSummaryWriter(writer=self.target._resource)
        return before - events.open_event_files()

    def settle(self) -> None:
        with tf.device("cpu:0"):
            tf.raw_ops.CreateSummaryFileWriter(
                writer=self.target._resource,
                logdir=self.directory(),
                max_queue=10,
                flush_millis=120_000,
                filename_suffix=".v2",
            )
        look_for_logs()


def handler(value: Any) -> Handler | None:
    is_writer = issubclass(type(value), tf.summary.SummaryWriter) and hasattr(value, "_resource")
    return _Writer(value) if is_writer else None
