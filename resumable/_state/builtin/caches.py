"""`functools.lru_cache`, which offers no way to read or fill it. This file alone knows how it holds its entries."""

import functools
import gc
import types
from typing import Any

from resumable._cpython.user_code import is_user_module
from resumable._errors import Unstorable

Cache: Any = type(functools.lru_cache(len))


def is_users(value: Any) -> bool:
    function = vars(value).get("__wrapped__") if type(value) is Cache else None
    return type(function) is types.FunctionType and is_user_module(function.__module__)


def read(cache: Any) -> list[tuple[Any, ...]]:
    """Positional arguments, keyword arguments and result of each entry, the least recently used first."""
    held, count = gc.get_referents(cache)[1:], cache.cache_info().currsize
    options = cache.cache_parameters()
    links = 0 if options["maxsize"] is None else 3 * count
    if len(held) < links + 3 or type(held[links]) is not dict or held[links + 1] is not cache.__wrapped__:
        raise Unstorable("this version of Python hides what it holds")
    pairs = zip(held[0:links:3], held[1:links:3]) if links else held[0].items()
    return [(*_arguments(key, held[links + 2], options["typed"]), result) for key, result in pairs]


def _arguments(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the positional arguments, then a mark and the keywords, then perhaps the type of each."""
    if type(key) is not tuple:
        return (key,), {}
    split = next((place for place, item in enumerate(key) if item is mark), None)
    if split is None:
        return key[: len(key) // 2] if is_typed else key, {}
    keywords = (len(key) - 2 * split - 1) // 3 if is_typed else (len(key) - split - 1) // 2
    flat = key[split + 1 : split + 1 + 2 * keywords]
    return key[:split], dict(zip(flat[::2], flat[1::2]))


def fill(cache: Any, entries: list[Any]) -> None:
    """Refills the cache by calling it once per entry, while its function's body only returns the saved result."""
    function, results = cache.__wrapped__, [result for _, _, result in reversed(entries)]
    original = function.__code__
    function.__code__ = _stub(len(original.co_freevars), results)
    try:
        cache.cache_clear()
        for positional, keywords, _ in entries:
            cache(*positional, **keywords)
    finally:
        function.__code__ = original


def _stub(cells: int, results: list[Any]) -> types.CodeType:
    def stub(*args: Any, **kwargs: Any) -> Any:
        return "results".pop()  # type: ignore[attr-defined]

    constants = tuple(results if constant == "results" else constant for constant in stub.__code__.co_consts)
    return stub.__code__.replace(co_consts=constants, co_freevars=tuple(f"unused{n}" for n in range(cells)))
