"""Takes the credentials out of a record on its way to a file, and puts this launch's into one that has been read.

So all that lies between, from the capture to the check of a restore, deals in real values.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from resumable._arrays import Array
from resumable._consent import refuse_inexact
from resumable._credentials.known import Credentials, at_hand, spellings
from resumable._credentials.substitution import Substitution, to_bytes
from resumable._errors import MALFORMED, Damaged, notify
from resumable._records import RankRecord, Tree
from resumable._state.base.scopes import GIVEN, Scope
from resumable._state.codec.rewriting import Rewriter, encodings, is_in_array, is_text_array, may_be_in, with_bytes
from resumable._state.scan.graph import Scan
from resumable._state.scan.named_texts import named_texts

#: The key in an array's `meta` for what has been blanked: each placeholder, its encoding, its size and its offsets.
_BLANKS = "credentials"
_VARIABLE = re.compile(r"os\.environ\['(.*)'\]")
_MOST_NAMED = 3


def with_references(record: RankRecord, credentials: Credentials, verbatim: Collection[Tree] = ()) -> RankRecord:
    """A copy with a placeholder for each credential, and a list of where to read them again."""
    known = list(credentials.labelled())
    table: dict[str, str] = {}
    for label, value, _ in known:
        for placeholder, text in spellings(label, value).items():
            table.setdefault(text, placeholder)
    substitution = Substitution(table)
    made: RankRecord = _Blanking(substitution, verbatim).rewrite(record)
    used = {label: sources for label, value, sources in known if substitution.used & spellings(label, value).keys()}
    return replace(made, credentials=used)


class _Blanking(Rewriter):
    def fixed(self, array: Array) -> Array:
        array.key = self.substitution.apply(array.key)
        if not is_in_array(self.substitution, array):
            return array
        data, blanks = array.bytes().tobytes(), []
        for encoding in encodings(array):
            for text in self.substitution.table:
                old = to_bytes(text, encoding)
                if offsets := [match.start() for match in re.finditer(re.escape(old), data)]:
                    blanks.append([self.substitution.replacement(text), encoding, len(old), offsets])
                    data = data.replace(old, to_bytes("*" * len(old), encoding)[: len(old)])
        return with_bytes(array, data, array.meta | {_BLANKS: blanks}, array.shape)


def with_credentials(record: RankRecord, credentials: Credentials, is_told: bool = True) -> RankRecord:
    """A copy with this launch's value in place of each placeholder. Refuses a launch that lacks one."""
    if not record.credentials:
        return record
    table: dict[str, str] = {}
    replaced: dict[str, str] = {}
    for label, sources in record.credentials.items():
        if (value := _read_again(label, sources, credentials)) is None:
            continue
        table |= spellings(label, value)
        if not credentials.is_unchanged(label, value):
            replaced |= dict.fromkeys(spellings(label, value), _described(sources))
    try:
        made: RankRecord = _Filling(Substitution(table), replaced).rewrite(replace(record, credentials={}))
    except MALFORMED as error:
        raise Damaged(f"the checkpoint's references to credentials are malformed: {error!r:.200}") from error
    for described in dict.fromkeys(replaced.values()) if is_told else ():
        notify(f"the credential in {described} is a new one; the run goes on with it")
    return made


def for_objects(ranks: list[RankRecord], objects: Mapping[str, Any], trees: list[Tree]) -> list[RankRecord]:
    """For filling some objects from `trees`. A credential that these do not refer to need not be at hand."""
    credentials = at_hand()
    credentials.learn(named_texts(Scan([Scope(GIVEN, "", dict(objects))])))
    arrays: list[Array] = []
    text = json.dumps(trees, default=arrays.append) + json.dumps([array.meta.get(_BLANKS) for array in arrays])

    def is_wanted(label: str, sources: list[str]) -> bool:
        is_needed = may_be_in(Substitution({label: label}), text, arrays)
        return is_needed or len(credentials.read_again(label, sources)) == 1

    wanted = ({label: it for label, it in rank.credentials.items() if is_wanted(label, it)} for rank in ranks)
    return [with_credentials(replace(rank, credentials=it), credentials, False) for rank, it in zip(ranks, wanted)]


def _described(sources: list[str], joint: str = " and ") -> str:
    variables = [f"the environment variable {it[1]}" for it in map(_VARIABLE.fullmatch, sources) if it]
    others = [it for it in sources if not _VARIABLE.fullmatch(it)]
    return joint.join([*variables, *others][:_MOST_NAMED])


def _read_again(label: str, sources: list[str], credentials: Credentials) -> str | None:
    values = credentials.read_again(label, sources)
    if not values:
        refuse_inexact(
            f"the checkpoint refers to the credential in {_described(sources)}, and this launch has none there",
            f"Credentials are never saved, so set {_described(sources, ' or ')} before the loops begin.",
            page="credential",
        )
        return None
    if len(values) > 1:
        refuse_inexact(
            f"{_described(sources)} held the same credential at the save, and now they differ, so it is not known "
            "which of them the saved copies are of",
            "Give them the same value for this launch.",
            page="credential",
        )
    return next((it for it in values if not credentials.is_unchanged(label, it)), values[0])


class _Filling(Rewriter):
    def __init__(self, substitution: Substitution, replaced: dict[str, str]) -> None:
        """`replaced` has the placeholders of the credentials that have changed, and where each of those is."""
        super().__init__(substitution)
        self._replaced = replaced

    def fixed(self, array: Array) -> Any:
        if _BLANKS not in array.meta:
            return array
        data = bytearray(array.bytes().data)
        for placeholder, encoding, size, offsets in array.meta[_BLANKS]:
            if encoding not in encodings(array):
                raise ValueError("an array's blanks have an unknown encoding")
            if placeholder not in self.substitution.table:  # it is missing, and the user has consented to that
                continue
            new = to_bytes(self.substitution.table[placeholder], encoding)
            if placeholder in self._replaced and not (is_text_array(array) and len(new) == size):
                refuse_inexact(
                    f"the credential in {self._replaced[placeholder]} has changed, and the checkpoint has it inside "
                    "binary data or an array, where the new one cannot take its place",
                    "Resume with the earlier value.",
                    page="credential",
                )
            for offset in offsets if len(new) == size else ():
                memoryview(data)[offset : offset + size] = new
        meta = {key: it for key, it in array.meta.items() if key != _BLANKS}
        return with_bytes(array, data, meta, array.shape)
