"""The adapter for pandas. A table is read as its columns, and filled in place."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from resumable.adapter import Adapter

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_MISSING = {"NA": pd.NA, "NaT": pd.NaT}


def _column(values: Any) -> Any:
    """The values of a series or an index: a NumPy array if its dtype is NumPy's."""
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def _zone(zone: Any) -> Any:
    return zone if zone is None or type(zone) is datetime.timezone else str(zone)


def _reduce_array(array: Any) -> list[Any]:
    dtype = array.dtype
    if isinstance(array, pd.Categorical):
        return ["categorical", array.codes, array.categories, bool(array.ordered)]
    if isinstance(array, _MASKED):
        return ["masked", type(array).__name__, array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", array.tz_convert(None).to_numpy(), _zone(dtype.tz)]
    if isinstance(dtype, pd.StringDtype):
        return ["texts", array.to_numpy(object, na_value=None).tolist(), dtype.storage, dtype.na_value is pd.NA]
    if isinstance(dtype, pd.SparseDtype):
        return ["sparse", array.to_dense(), dtype.fill_value]
    return ["array", list(array), str(dtype)]


def _reduce_index(index: Any) -> list[Any]:
    if isinstance(index, pd.RangeIndex):
        return ["range", range(index.start, index.stop, index.step), index.name]
    if isinstance(index, pd.MultiIndex):
        return ["levels", list(index.levels), list(index.codes), list(index.names)]
    has_step = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return ["index", _column(index), index.name, index.freqstr if has_step else None]


def _reduce_frame(frame: Any) -> list[Any]:
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(next(iter(dtypes)), np.dtype):  # however many columns, it is one array
        return ["matrix", frame.to_numpy(), frame.index, frame.columns, frame.attrs]
    return ["frame", [_column(series) for _, series in frame.items()], frame.index, frame.columns, frame.attrs]


def _reduce_scalar(value: Any) -> list[Any] | None:
    if value is pd.NA or value is pd.NaT:
        return ["missing", "NA" if value is pd.NA else "NaT"]
    if isinstance(value, pd.Timestamp):
        return ["timestamp", value.to_datetime64(), _zone(value.tz)]
    if isinstance(value, pd.Timedelta):
        return ["timedelta", value.to_timedelta64()]
    if isinstance(value, pd.Period):
        return ["period", value.ordinal, value.freqstr]
    return ["interval", value.left, value.right, value.closed] if isinstance(value, pd.Interval) else None


def _series(values: Any, index: Any = None, name: Any = None) -> Any:
    return pd.Series(values, index, values.dtype, name)  # with its dtype, or objects that are text would be converted


def _labelled(table: Any, attrs: dict[Any, Any], columns: Any = None) -> Any:
    table.attrs = attrs
    if columns is not None:
        table.columns = columns
    return table


class PandasAdapter(Adapter):
    name = "pandas"

    def is_harmless(self, value: Any) -> bool | None:
        return issubclass(type(value), pd.api.extensions.ExtensionDtype | pd.offsets.BaseOffset) or None

    def allows(self, module: str, name: str) -> bool | None:
        return False if module.partition(".")[0] == "pandas" else None

    def reduce(self, value: Any) -> Any | None:
        cls = type(value)
        if cls is pd.DataFrame:
            return _reduce_frame(value)
        if cls is pd.Series:
            return ["series", _column(value), value.index, value.name, value.attrs]
        if not cls.__module__.startswith("pandas"):
            return None
        if issubclass(cls, pd.Index):
            return _reduce_index(value)
        return _reduce_array(value) if issubclass(cls, pd.api.extensions.ExtensionArray) else _reduce_scalar(value)

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["matrix", np.ndarray() as values, index, columns, dict(attrs)]:
                return _labelled(pd.DataFrame(values, index, columns, values.dtype), attrs)
            case ["frame", list(arrays), index, columns, dict(attrs)]:
                frame = pd.DataFrame(dict(enumerate(map(_series, arrays))), pd.RangeIndex(len(index)))
                return _labelled(frame.set_axis(index), attrs, columns)
            case ["series", values, index, name, dict(attrs)]:
                return _labelled(_series(values, index, name), attrs)
            case ["range", range() as places, name]:
                return pd.RangeIndex(places, name=name)
            case ["levels", list(levels), list(codes), list(names)]:
                return pd.MultiIndex(levels, codes, names=names)
            case ["index", values, name, step]:
                index = pd.Index(values, values.dtype, name=name, tupleize_cols=False)
                return index if step is None else type(index)(index, freq=step)
            case ["categorical", codes, categories, bool(is_ordered)]:
                return pd.Categorical.from_codes(codes, categories, is_ordered)
            case ["masked", name, values, mask]:
                return {cls.__name__: cls for cls in _MASKED}[name](values, mask)
            case ["zoned", values, zone]:
                return pd.DatetimeIndex(values, tz="UTC").tz_convert(zone).array
            case ["texts", list(texts), storage, bool(uses_na)]:
                return pd.array(texts, pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, np.nan))
            case ["sparse", values, filler]:
                return pd.arrays.SparseArray(values, fill_value=filler)
            case ["array", list(items), str(dtype)]:
                return pd.array(items, dtype)
            case ["missing", name]:
                return _MISSING[name]
            case ["timestamp", moment, zone]:
                return pd.Timestamp(moment) if zone is None else pd.Timestamp(moment, tz="UTC").tz_convert(zone)
            case ["timedelta", length]:
                return pd.Timedelta(length)
            case ["period", int(ordinal), str(step)]:
                return pd.Period(ordinal=ordinal, freq=step)
            case ["interval", left, right, closed]:
                return pd.Interval(left, right, closed)
        raise ValueError("unknown pandas value")

    def refill(self, value: Any, data: Any) -> bool:
        made: Any = self.rebuild(data) if type(value) in (pd.DataFrame, pd.Series) else None
        if type(made) is not type(value):
            return False
        value.__setstate__(made.__getstate__())
        return True
