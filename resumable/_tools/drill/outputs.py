"""Compares what a killed run printed and wrote with what the straight runs did."""

import os
import re
from collections.abc import Iterator

from resumable._tools.drill.observation import EVENTS, Observation
from resumable._tools.drill.report import listed
from resumable._tools.drill.rows import Expected, Row

#: A word with a digit, or several in a row: a time stamp, a process's id or a random name.
_STAMP = re.compile(r"[^\W_]*\d[^\W_]*(?:[-_.: ][^\W_]*\d[^\W_]*)*")


class Outputs:
    def __init__(self, straight: Observation, again: Observation, racing: Observation | None) -> None:
        self._straight = straight
        self._split: list[str] = []
        self._prints = {key: Expected(rows) for key, rows in straight.prints.items()}
        for key, expected in self._prints.items():
            expected.learn(again.prints.get(key, []))
            if racing is not None:
                expected.learn(racing.prints.get(key, []), only_fields=True)
        self._files: dict[str, Expected] = {}
        self._unmatched: list[str] = []
        self._renamed = straight.files.keys() - again.files.keys()
        for name, rows in straight.files.items():
            if (twin := self._twin(name, again)) is None:
                self._unmatched.append(name)
                continue
            self._files[name] = Expected(rows)
            self._files[name].learn(self._same_tail(name, twin))
            if racing is not None and (twin := self._twin(name, racing)) is not None:
                self._files[name].learn(self._same_tail(name, twin), only_fields=True)

    def _namesakes(self, name: str, trial: Observation) -> list[str]:
        """The trial's files that are named like `name` but for a stamp, oldest first."""
        alike = [other for other in trial.files if _STAMP.sub("*", other) == _STAMP.sub("*", name)]
        alike = [other for other in alike if other == name or other not in self._straight.files]
        return [other for other in alike if os.path.basename(other) == os.path.basename(name)] or alike

    def _twin(self, name: str, straight: Observation) -> list[Row] | None:
        if name in straight.files:
            return straight.files[name]
        theirs = self._namesakes(name, straight)
        is_stamped_folder = any(os.path.basename(other) == os.path.basename(name) for other in theirs)
        ours = [
            other
            for other in self._straight.files
            if other not in straight.files and _STAMP.sub("*", other) == _STAMP.sub("*", name)
            if not is_stamped_folder or os.path.basename(other) == os.path.basename(name)
        ]
        return straight.files[theirs[ours.index(name)]] if len(ours) == len(theirs) else None

    def _same_tail(self, name: str, rows: list[Row]) -> list[Row]:
        """Gives an event file the straight run's last steps, since an unclosed writer may lose those in any run."""
        if os.path.basename(name) != EVENTS:
            return rows
        ours = self._straight.files[name]
        our_last, their_last = ({row.form: int(row.fields[0]) for row in side} for side in (ours, rows))
        kept = [row for row in rows if int(row.fields[0]) <= our_last.get(row.form, -1)]
        return kept + [row for row in ours if int(row.fields[0]) > their_last.get(row.form, -1)]

    def differences(self, killed: Observation) -> Iterator[str]:
        for name, expected in self._files.items():
            if how := self._file_difference(name, expected, killed):
                yield f"the file {name} differs: {how}"
        for (stream, rank), expected in self._prints.items():
            if how := expected.difference(killed.prints.get((stream, rank), []), allows_others=True):
                yield f"what {f'rank {rank}' if rank else 'it'} prints after training differs: {how}"

    def _file_difference(self, name: str, expected: Expected, killed: Observation) -> str | None:
        is_fixed = name in killed.files and name not in self._renamed
        names = [name] if is_fixed else self._namesakes(name, killed)
        if not names:
            return "it was not written"
        pieces = [killed.files[other] for other in names]
        if len(pieces) == 1:
            how = expected.difference(self._same_tail(name, pieces[0]), is_ordered=not killed.has_ranks)
            # The straight runs may have shared a stamp, being so close in time.
            names = self._namesakes(name, killed)
            if how is None or len(names) == 1 or expected.difference_of_pieces(self._joined(name, names, killed)):
                return how
        elif any(expected.difference(piece) is None for piece in pieces):
            return None
        elif how := expected.difference_of_pieces(self._joined(name, names, killed)):
            return how
        self._split.append(name)
        return None

    def _joined(self, name: str, names: list[str], killed: Observation) -> list[Row]:
        return self._same_tail(name, [row for other in names for row in killed.files[other]])

    def notes(self) -> Iterator[str]:
        partial = [name for name, expected in self._files.items() if expected.is_partial]
        partial += ["the prints after training" for expected in self._prints.values() if expected.is_partial]
        if partial:
            yield f"compared only where the straight runs agree, which may be nowhere: {listed(partial)}"
        if self._unmatched:
            yield f"not compared, as only one straight run wrote them: {listed(self._unmatched)}"
        if self._split:
            yield (
                f"each start of the command gives a new name to {listed(self._split)}. Together the pieces hold "
                "every row, and those between the save and the kill twice"
            )
