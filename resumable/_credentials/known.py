"""The credentials that a run knows, where each came from, and what stands for them in files and messages."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote

from resumable._credentials.rule import essence, is_credential, is_named_like_one
from resumable._credentials.substitution import Substitution, to_bytes

#: Stands for any credential in a message or a hash.
HIDDEN = "<credential>"
_PLACEHOLDER = re.compile(r"<credential \w+ #\w+[ \w]*>")
#: The ways in which a credential is written inside a longer text. Where two give the same, the first counts.
_SPELLINGS: dict[str, Callable[[str], str]] = {
    "": str,
    " in a URL": lambda text: quote(text, safe="", errors="surrogatepass"),
    " in a URL path": lambda text: quote(text, errors="surrogatepass"),
    " in Python": lambda text: repr(text)[1:-1],
    " in JSON": lambda text: json.dumps(text)[1:-1],
}
#: Makes it slow to test guesses at a password against its fingerprint.
_ROUNDS = 20_000


class Named(NamedTuple):
    """A text under a name. `source` finds it again in another process."""

    source: str
    name: str
    text: str


def in_environment(name: str, text: str) -> Named:
    return Named(f"os.environ[{name!r}]", name, text)


def environment() -> list[Named]:
    return [in_environment(name, os.environ.get(name, "")) for name in list(os.environ) if is_named_like_one(name)]


def spellings(label: str, value: str) -> dict[str, str]:
    """For each placeholder of a credential, the text that it stands for."""
    return {f"<credential {label}{how}>": spell(value) for how, spell in _SPELLINGS.items()}


class Credentials:
    def __init__(self) -> None:
        #: By value, the places where each was found.
        self._found: dict[str, list[Named]] = {}
        #: By source, all that it has held, the latest last. A new password counts even if it is a plain word.
        self._held: dict[str, list[str]] = {}
        self._fingerprints: dict[str, str] = {}
        self.hiding = Substitution({})

    def learn(self, values: Iterable[Named]) -> None:
        """Takes in the values that the launch was given, or that its set-up code has made."""
        count = len(self._found)
        for named in values:
            if not (is_named_like_one(named.name) and (value := essence(named.text))):
                continue
            held = self._held.setdefault(named.source, [])
            if held[-1:] != [value]:
                held.append(value)
            if is_credential(named.name, value) and named not in self._found.setdefault(value, []):
                self._found[value].append(named)
        if len(self._found) > count:
            texts = [spell(value) for value in list(self._found) for spell in _SPELLINGS.values()]
            self.hiding = Substitution(dict.fromkeys(texts, HIDDEN))

    def notice_new(self, values: Iterable[Named]) -> None:
        """Takes in what the loops have put in the environment. A copy of a known one is no source of it."""
        self.learn([it for it in values if essence(it.text) not in self._found])

    def _fingerprint(self, value: str) -> str:
        if value not in self._fingerprints:
            self._fingerprints[value] = hashlib.pbkdf2_hmac("sha256", to_bytes(value), b"resumable", _ROUNDS, 4).hex()
        return self._fingerprints[value]

    def labelled(self) -> Iterator[tuple[str, str, list[str]]]:
        """The label, the value and the sources of each credential."""
        for value, places in list(self._found.items()):
            name = re.sub(r"\W", "_", places[0].name, flags=re.ASCII)
            name = "setting" if self.hiding.occurs_in(f"{name} {places[0].name}") else name
            sources = dict.fromkeys(self.hiding.apply(it.source) for it in places)
            yield f"{name} #{self._fingerprint(value)}", value, list(sources)

    def is_unchanged(self, label: str, value: str) -> bool:
        return label.endswith(f"#{self._fingerprint(value)}")

    def read_again(self, label: str, sources: list[str]) -> list[str]:
        """The distinct values that a saved credential's sources have now. If they are gone, it may have been moved."""
        values = []
        for source, held in self._held.items():
            if self.hiding.apply(source) in sources:
                values.append(next((it for it in held if self.is_unchanged(label, it)), held[-1]))
        return list(dict.fromkeys(values)) or [it for it in self._found if self.is_unchanged(label, it)]

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """Within the block, `hide` knows these credentials, in every thread."""
        self.learn(environment())
        _in_effect.append(self)
        try:
            yield
        finally:
            _in_effect.remove(self)


_in_effect: list[Credentials] = []
_NOTHING = Substitution({})


def hiding() -> Substitution:
    """Puts `HIDDEN` in place of the credentials of the runs in effect. It is false if there are none."""
    match _in_effect[:]:
        case []:
            return _NOTHING
        case [only]:
            return only.hiding
        case several:
            return Substitution({old: HIDDEN for it in several for old in it.hiding.table})


def at_hand() -> Credentials:
    """A copy of all that the environment and the runs in effect have."""
    found = Credentials()
    found.learn(it for run in _in_effect[:] for places in list(run._found.values()) for it in places)
    found.learn(environment())
    return found


def hide(text: str) -> str:
    return hiding().apply(text)


def to_hash(value: object) -> bytes:
    """`ascii(value)`, in a form that stays the same when a credential in it is replaced."""
    return hide(repr(value)).encode("ascii", "backslashreplace")


def stands_for(saved: str, text: str) -> bool:
    """Whether a saved text is this one, whatever its credentials are now."""
    return re.fullmatch(".+".join(map(re.escape, _PLACEHOLDER.split(saved))), text, re.DOTALL) is not None
