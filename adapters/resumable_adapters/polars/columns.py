"""A series as plain data, with its chunks and its flags: they decide the order in which sums are taken."""

import io
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

#: NumPy has these too, so that a save can read them without a copy.
_NUMBERS = (pl.Float32, pl.Float64, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)


def _reduce_values(series: Any) -> Any:
    if series.dtype == pl.Object:
        return series.to_list()
    if series.dtype in _NUMBERS and not series.has_nulls():
        return series.rechunk().to_numpy()
    stream = io.BytesIO()
    series.rechunk().to_frame("values").write_ipc_stream(stream)
    return stream.getvalue()


def _rebuild_values(values: Any) -> Any:
    match values:
        case list():
            return pl.Series(values, dtype=pl.Object)
        case np.ndarray():
            return pl.Series(values.copy())
        case bytes():
            return pl.read_ipc_stream(io.BytesIO(values)).to_series()
    raise ValueError("unknown Polars column")


def reduce(series: Any) -> list[Any]:
    flags = series.flags
    return [series.name, _reduce_values(series), series.chunk_lengths(), flags["SORTED_ASC"], flags["SORTED_DESC"]]


def rebuild(data: Any) -> Any:
    name, values, lengths, is_ascending, is_descending = data
    series = _rebuild_values(values).alias(name)
    if len(lengths) > 1:
        starts = accumulate(lengths, initial=0)
        series = pl.concat([series.slice(start, length) for start, length in zip(starts, lengths)], rechunk=False)
    if is_ascending or is_descending:
        series = series.set_sorted(descending=is_descending)
    return series
