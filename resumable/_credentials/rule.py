"""Which named values are credentials. This is the one place where the library reads a name.

A value that is taken for a credential follows its variable: if that changes, so does every saved copy. So a name that
training code also uses for other things counts only with a value that looks the part.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

_SHORTEST = 8
#: A word or a number that is shorter than this may well be in the data too.
_SHORTEST_WORD = 16


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: A word that ends in one of these counts too, as in `PGPASSWORD`.
_SECRET = ("secret", "password", "passwd", "passphrase", "credential", "credentials", "apikey", "authorization")
_AMBIGUOUS = _words("key auth pass pwd pat")
#: Before `key` or `token`, these leave no doubt.
_FOR_ACCESS = _words(
    "api access secret private auth oauth bearer refresh license encryption signing subscription "
    "hf hub github gitlab wandb openai anthropic"
)
#: Before `key` or `token`, these say that it is part of a vocabulary, or that it looks something up.
_NOT_FOR_ACCESS = _words(
    "pad padding bos eos sos eot eod unk unknown oov sep cls mask start end stop special image video audio "
    "placeholder class instance initializer trigger prefix suffix first last next prev current page "
    "continuation resume sort cache hash primary foreign partition group row column index lookup object "
    "s3 public rng prng random seed data dataset split shard sample run job experiment model config metric label "
    "text input output target"
)
#: After the word, these say that the value describes a credential, or leads to one.
_DESCRIBES = _words(
    "file path dir directory folder sock socket url uri endpoint host name type method mode scheme provider "
    "env var prefix suffix pattern regex format hash digest column field arn"
)

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_SCHEME = re.compile(r"(bearer|basic|token) +", re.IGNORECASE)
_PATH = re.compile(r"(~|\.\.?)[/\\].*|/[a-z_.-]+/.*|[A-Za-z]:\\.*|.*\.(json|pem|txt|key|ya?ml|env)")
#: As in `<your key>`, `[MASK]`, `${oc.env:TOKEN}` and `********`.
_STAND_IN = re.compile(r"<.*>|\[.*\]|\$\{.*\}|(.)\1*")
_UNBROKEN = re.compile(r"[\w.~+/=:|!@-]+", re.ASCII)
_RUN = re.compile(r"[A-Za-z0-9]{10,}")


def _is_unusual(text: str) -> bool:
    if len(text) < _SHORTEST or _PATH.fullmatch(text) or _STAND_IN.fullmatch(text):
        return False
    is_word = text.isalpha() and (text[1:].islower() or text.isupper())
    return len(text) >= _SHORTEST_WORD or not (is_word or text.isdigit())


def _is_unbroken(text: str) -> bool:
    return _is_unusual(text) and _UNBROKEN.fullmatch(text) is not None


def _is_no_word(text: str) -> bool:
    return _is_unbroken(text) and (len(text) >= 20 or any(map(str.isdigit, text)))


def _looks_random(text: str) -> bool:
    return _is_unbroken(text) and any(len(run) >= 24 or sum(map(str.isdigit, run)) >= 3 for run in _RUN.findall(text))


_Test = Callable[[str], bool]


def _test_of_word(before: str, word: str) -> _Test | None:
    if word.endswith(_SECRET):
        return _is_unusual
    is_token = word.endswith("token")
    if not (is_token or word in _AMBIGUOUS):
        return None
    if before in _NOT_FOR_ACCESS or word.removesuffix("token") in _NOT_FOR_ACCESS:
        return None
    if before in _FOR_ACCESS:
        return _is_unusual
    if is_token:
        return _is_unbroken if before or word != "token" else _is_no_word
    return _looks_random if before or word != "key" else None


@lru_cache(maxsize=4096)
def _test_of_name(name: str) -> _Test | None:
    """What a value under this name must be like. None if no value there is a credential."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _DESCRIBES:
        return None
    tests = [_test_of_word(before, word.rstrip("0123456789")) for before, word in zip(["", *words], words)]
    if tests[-1] is not None:
        return tests[-1]
    return _looks_random if any(tests) else None  # as in `API_KEY_STAGING`


def is_named_like_one(name: str) -> bool:
    return _test_of_name(name) is not None


def is_weak_credential(name: str, text: str) -> bool:
    """Whether the name leaves little doubt, but the value is too short or too ordinary to look for in other texts."""
    return _test_of_name(name) not in (None, _looks_random) and not is_credential(name, text)


def essence(text: str) -> str:
    """The part of a value that a program passes on: without white space around it, or a leading `Bearer`."""
    text = text.strip()
    scheme = _SCHEME.match(text)
    return text[scheme.end() :] if scheme else text


def is_credential(name: str, text: str) -> bool:
    test = _test_of_name(name)
    return test is not None and test(essence(text))
