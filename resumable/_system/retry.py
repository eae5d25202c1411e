"""Gets over a hiccup of the disk or the network. A longer outage is the engine's business."""

import errno
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

#: Seconds before each further attempt.
PAUSES = (0.1, 0.4, 1.6)


def retrying(action: Callable[[], T], pauses: Iterable[float] = PAUSES) -> T:
    for pause in pauses:
        try:
            return action()
        except OSError:
            time.sleep(pause)
    return action()


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
