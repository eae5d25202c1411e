"""The drill's verdict, and its wording."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from resumable import _errors


@dataclass
class Report:
    """`exact`; `differs`, with the likely cause as its first finding; or `unknown`, with the reason."""

    verdict: Literal["exact", "differs", "unknown"] = "exact"
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kills: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        title = {
            "exact": f"exact: all {len(self.kills)} killed runs ended bit-identical to the straight one",
            "differs": "differs: a killed run did not end like the straight one",
            "unknown": "could not tell",
        }[self.verdict]
        return "\n".join([title, *(f"  - {line}" for line in self.findings), *(f"  note: {n}" for n in self.notes)])


def listed(names: Iterable[str], most: int = 6) -> str:
    return _errors.listed(list(dict.fromkeys(names)), most)
