"""Compares output field by field, so that a timing cannot hide the number beside it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    form: str  # the line without its numbers
    fields: tuple[str, ...]
    text: str


_TIME = r"""
    (?:\d{4}-\d\d-\d\d[ T]|\d+\ days?,\ )?\d+:[0-5]\d:[0-5]\d(?:\.\d+|,\d{3}(?=\ ))?  # of day, or a timedelta
  | \d\d:[0-5]\d(?![\d.])                                                             # as on a progress bar
  | (?:\d+h\ ?)?(?:\d+m(?:in)?\ ?)?\d+(?:\.\d+)?\ ?(?:[mnuµ]?s|secs?|seconds?|it/s)\b # with its unit
"""
_NUMBER = r"[-+]?(?:[^\W\d_]*\d[^\W_]*(?:\.\d[^\W_]*)*(?:(?<=[eE])[-+]\d+)?|(?:nan|inf)\b)"
_FIELD = re.compile(rf"(?<![^\W_])(?:(?P<time>{_TIME})|{_NUMBER})", re.VERBOSE)


def text_rows(text: str) -> list[Row]:
    rows = []
    for whole in text.split("\n"):
        line = whole.rstrip("\r").rpartition("\r")[2]  # what a bar drew last
        fields = tuple("" if found["time"] else found[0] for found in _FIELD.finditer(line))
        if form := "".join(_FIELD.sub("#", line).split()):  # padding follows the numbers' widths
            rows.append(Row(form, fields, line.strip()))
    return rows


def _by_form(rows: Iterable[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row.form].append(row)
    return found


class Expected:
    """The rows of a straight run, less whatever another straight run does not repeat."""

    def __init__(self, rows: list[Row]) -> None:
        self._forms = _by_form(rows)
        self._unsteady: set[str] = set()  # forms whose rows come and go
        self._noise: dict[str, set[tuple[int | None, int]]] = defaultdict(set)  # row and column; None for every row

    def learn(self, rows: list[Row], only_fields: bool = False) -> None:
        forms = _by_form(rows)
        for form in {*forms, *self._forms}:
            ours, theirs = self._forms.get(form, []), forms.get(form, [])
            if len(ours) != len(theirs):
                self._unsteady.update(() if only_fields else [form])
                continue
            cells = {
                (index, column)
                for index, (one, other) in enumerate(zip(ours, theirs))
                for column, (first, second) in enumerate(zip(one.fields, other.fields))
                if first != second
            }
            columns = Counter(column for _, column in cells)
            # In a column of timings, a few are equal by chance.
            self._noise[form] |= cells | {(None, column) for column, size in columns.items() if size > len(ours) / 2}

    @property
    def is_partial(self) -> bool:
        return bool(self._unsteady) or any(self._noise.values())

    def _steady(self, row: Row, index: int | None) -> tuple[str, ...]:
        noise = self._noise.get(row.form, set())
        fields = enumerate(row.fields)
        return tuple("" if (None, column) in noise or (index, column) in noise else field for column, field in fields)

    def difference(self, rows: list[Row], *, is_ordered: bool = True, allows_others: bool = False) -> str | None:
        """Describes the first difference, if any. `allows_others` lets lines of a new form pass, such as warnings."""
        forms = _by_form(rows)
        for form, ours in self._forms.items():
            theirs = forms.get(form, [])
            first, second = ([self._steady(row, index) for index, row in enumerate(side)] for side in (ours, theirs))
            if form in self._unsteady or first == second or (not is_ordered and sorted(first) == sorted(second)):
                continue
            index = next((i for i, pair in enumerate(zip(first, second)) if pair[0] != pair[1]), None)
            return _described(ours, theirs, index)
        if allows_others or self._unsteady:
            return None
        new = [found[0] for form, found in forms.items() if form not in self._forms]
        return f"{_quoted(new[0])} is extra" if new else None

    def difference_of_pieces(self, rows: list[Row]) -> str | None:
        """For a log that each start of the command begins anew: together the pieces hold a few rows twice."""
        ours = {(row.form, self._steady(row, None)): row for found in self._forms.values() for row in found}
        theirs = {(row.form, self._steady(row, None)) for row in rows}
        missing = [row for key, row in ours.items() if key not in theirs and row.form not in self._unsteady]
        return f"{_quoted(missing[0])} is missing" if missing else None


def _quoted(row: Row) -> str:
    return repr(row.text if len(row.text) <= 100 else f"{row.text[:97]}...")


def _described(ours: list[Row], theirs: list[Row], index: int | None) -> str:
    if not theirs:
        return f"{_quoted(ours[0])} is missing"
    if index is None or len(ours) != len(theirs):
        return f"{len(theirs)} lines like {_quoted(ours[0])} instead of {len(ours)}"
    return f"{_quoted(theirs[index])} instead of {_quoted(ours[index])}"
