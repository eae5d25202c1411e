"""The adapter for Polars. A frame is read as its columns; a lazy frame or an expression cannot change."""

from typing import Any

import polars as pl

from resumable.adapter import Adapter, Handler, Role
from resumable_adapters.polars import columns, plans


class _Plan(Handler):
    """With a handler, only a plan that the loops have made is asked for its data. That may hold a whole frame."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {}


class PolarsAdapter(Adapter):
    name = "polars"

    def handler(self, value: Any) -> Handler | None:
        return _Plan(value) if issubclass(type(value), pl.LazyFrame | pl.Expr) else None

    def allows(self, module: str, name: str) -> bool | None:
        if module.partition(".")[0] != "polars":
            return None
        return module in ("polars.datatypes.classes", "polars.schema")

    def reduce(self, value: Any) -> Any | None:
        cls = type(value)
        if cls is pl.DataFrame:
            return ["frame", value.height, [columns.reduce(series) for series in value.get_columns()]]
        if cls is pl.Series:
            return ["series", columns.reduce(value)]
        text = plans.describe(value) if cls in (pl.LazyFrame, pl.Expr) else None
        return None if text is None else ["lazy frame" if cls is pl.LazyFrame else "expression", text]

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["frame", int(height), []] if height:
                return pl.DataFrame(height=height)
            case ["frame", int(), list(found)]:
                return pl.DataFrame([columns.rebuild(column) for column in found])
            case ["series", column]:
                return columns.rebuild(column)
            case ["lazy frame", str(text)]:
                return plans.rebuild(pl.LazyFrame, text)
            case ["expression", str(text)]:
                return plans.rebuild(pl.Expr, text)
        raise ValueError("unknown Polars value")
