"""The objects that the open loops' sources bring back themselves."""

import gc
from collections.abc import Iterable, Iterator

from resumable._cpython.looking import is_a
from resumable._engine.shared.levels import Level
from resumable._program.bookmark import TapedBookmark

_WRAPPERS = 3  # how many layers of wrappers, such as `enumerate`, are searched for inner iterators


def owned_by(chain: Iterable[Level]) -> set[int]:
    """The objects that these loops' sources restore by their own loads."""
    return {id(owned) for level in chain for owned in level.loop.source.owned}


def feeding(chain: list[Level]) -> set[int]:
    """The iterators that feed these loops, and that a replay brings to their places."""
    chain = [level for level in chain if not (isinstance(level.bookmark, TapedBookmark) and level.bookmark.is_stored)]
    found = [it for level in chain for it in (level.loop.iterator, level.loop.spec.iterable) if is_a(it, Iterator)]
    bookmarks = (level.bookmark for level in chain if isinstance(level.bookmark, TapedBookmark))
    found += [bookmark.tape.iterator for bookmark in bookmarks if bookmark.tape]
    for _ in range(_WRAPPERS):
        inner = (it for it in gc.get_referents(*found) if issubclass(type(it), Iterator | tuple))
        found += [it for it in inner if not is_a(it, tuple) or len(it) < 100]
    return set(map(id, found)) - {id(it) for level in chain for it in level.loop.driver.advanced_by_body()}
