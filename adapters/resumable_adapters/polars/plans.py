"""Lazy frames and expressions as JSON. Polars pickles any Python function in one, so only listed steps are taken."""

import io
import json
import warnings
from typing import Any

import polars as pl

#: Steps, expressions and types that neither run the file's code nor write anything.
_STEPS = frozenset(
    """IR Scan DataFrameScan Paths Parquet Csv Ipc NDJson Filter Select HStack Sort Slice GroupBy Join Distinct Union
    MapFunction RowIndex Rename Column Alias BinaryExpr Ternary Cast Literal Dyn Scalar Selector ByName Agg Function
    Sum Mean Min Max Std Var Median Count First Last Boolean Pow Int Float Str String Null Int8 Int16 Int32 Int64
    UInt8 UInt16 UInt32 UInt64 Float32 Float64 List Array Struct Date Datetime Duration""".split()
)
#: These hold credentials, or a Python function that gets them.
_SECRETS = ("config", "credential_provider", "decryption")


def _is_plain(plan: Any) -> bool:
    if isinstance(plan, list):
        return all(map(_is_plain, plan))
    if not isinstance(plan, dict):
        return True
    if any(plan.get(name) is not None for name in _SECRETS):
        return False
    for key, inner in plan.items():
        if key[:1].isupper() and key not in _STEPS:
            return False
        is_schema = key == "fields" and isinstance(inner, dict)  # whose keys are the user's names for columns
        if not _is_plain(list(inner.values()) if is_schema else inner):
            return False
    return True


def describe(value: Any) -> str | None:
    """None if it cannot be stored."""
    serialize = value.serialize if type(value) is pl.LazyFrame else value.meta.serialize
    try:
        with warnings.catch_warnings(action="ignore"):  # JSON is deprecated, but the other format cannot be checked
            text: str = serialize(format="json")
    except pl.exceptions.PolarsError:  # as for a function that cannot be pickled
        return None
    return text if _is_plain(json.loads(text)) else None


def rebuild(cls: Any, text: str) -> Any:
    plan = json.loads(text)
    if not _is_plain(plan):
        raise ValueError("a checkpoint may not hold such a Polars plan")
    return cls.deserialize(io.StringIO(json.dumps(plan)), format="json")
