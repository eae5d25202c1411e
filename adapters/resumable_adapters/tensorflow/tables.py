"""Lookup tables, whose entries are in no variable."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from resumable.adapter import Handler, Mismatch, Role
from resumable_adapters.patch import around

_STATIC = (tf.lookup.StaticHashTable, tf.lookup.StaticVocabularyTable)
#: How many times its present entries a table is assumed to have had at most.
_MOST_SHRINKAGE = 64
#: The most entries that each table had before some were removed.
_peaks: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class _Static(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {}


class _Dense(Handler):
    """Its export has every bucket, the empty ones too, so an import gives the very same table."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        keys, values = self.target.export()
        return {"state_dict": {"keys": keys, "values": values}}

    def check(self, state: dict[str, Any]) -> None:
        for name, live in self.state()["state_dict"].items():
            saved = state["state_dict"][name]
            was, now = (f"{tf.as_dtype(it.dtype).name}{list(it.shape[1:])}" for it in (saved, live))
            if was != now:
                raise Mismatch(name, was, now)

    def load(self, state: dict[str, Any]) -> None:
        self._replace(**state["state_dict"])

    def _replace(self, keys: Any, values: Any) -> None:
        tf.raw_ops.LookupTableImportV2(table_handle=self.target.resource_handle, keys=keys, values=values)


class _Mutable(_Dense):
    """The order of `export` is restored too, since a sum over the entries depends on it.

    The table puts each new entry first among those of its bucket, so the order comes back if the entries go in last to
    first, and the table has as many buckets as it had. It keeps the buckets that it has ever needed.
    """

    def state(self) -> dict[str, Any]:
        return super().state() | {"peak": _peaks.get(self.target, 0)}

    def load(self, state: dict[str, Any]) -> None:
        keys, values = state["state_dict"]["keys"], state["state_dict"]["values"]
        _peaks[self.target] = state["peak"]
        count = room = max(keys.shape[0], state["peak"])
        # If a tf.function has removed entries, the peak is not known. Then take the first size that gives the order.
        while True:
            self._make_room(room, keys.dtype, values)
            self._replace(keys[::-1], values[::-1])
            if room > count * _MOST_SHRINKAGE or np.array_equal(self.target.export()[0], keys):
                return
            room += room // 2 + 1

    def _make_room(self, count: int, dtype: Any, like: Any) -> None:
        numbers = tf.range(count, dtype=tf.int64)
        keys = tf.strings.as_string(numbers) if dtype == tf.string else tf.cast(numbers, dtype)
        self._replace(keys, tf.zeros([count, *like.shape[1:]], like.dtype))


def _remove(remove: Callable[..., Any], table: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        _peaks[table] = max(_peaks.get(table, 0), int(table.size()))
    return remove(table, *args, **kwargs)


def watching() -> AbstractContextManager[None]:
    return around(tf.lookup.experimental.MutableHashTable, "remove", _remove)


def handler(value: Any) -> Handler | None:
    cls = type(value)
    if issubclass(cls, tf.lookup.experimental.MutableHashTable):
        return _Mutable(value)
    if issubclass(cls, tf.lookup.experimental.DenseHashTable):
        return _Dense(value)
    return _Static(value) if issubclass(cls, _STATIC) else None
