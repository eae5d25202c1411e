"""Tells at a glance that containers and plain objects hold the very things that they held. It asks the collector."""

import gc
from operator import is_
from typing import Any

#: Stands between two holders, or an item could move unseen from one to the next.
_BOUNDARY = [object()]


class Picture:
    """It keeps the holders and what they hold alive, so that no address is reused.

    The collector does not see those keys of a dictionary that are texts, so a change of one may go unnoticed.
    """

    def __init__(self, holders: list[Any]) -> None:
        # An object shows its `__dict__`, and not what is in that.
        namespaces = [it for it in gc.get_referents(*holders) if type(it) is dict]
        self._holders = [it for holder in holders + namespaces for it in (holder, _BOUNDARY)]
        self._held = gc.get_referents(*self._holders)

    def is_current(self) -> bool:
        held = gc.get_referents(*self._holders)
        return len(held) == len(self._held) and all(map(is_, held, self._held))
