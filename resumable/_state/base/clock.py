"""Values that come from the clock. They differ at every launch, and are no choice of the user's."""

import datetime
import os
import re
import sys
import time
from pathlib import PurePath
from typing import Any

from resumable._cpython.looking import is_a
from resumable._paths import local_path
from resumable._system.process import started_at

_DAY = 86_400
#: The places where set-up code has taken a stamp that `resumable run` will give to every later launch too.
repeated_stamps: set[str] = set()
#: The names that an adapter gives to every launch, such as that of a library's folder of logs.
repeated_names: set[str] = set()


def is_clock_reading(value: Any) -> bool:
    if is_a(value, str | PurePath):
        return _has_time_stamp(str(value))
    if type(value) in (datetime.datetime, datetime.date):
        return bool(abs(datetime.date.today().toordinal() - value.toordinal()) < 2)
    if type(value) not in (int, float) or not abs(value) < 2**64:
        return False
    if any(abs(value - time.time() * scale) < _DAY * scale for scale in (1, 10**3, 10**9)):
        return True
    # A clock that counts from boot shows ordinary numbers. So only a reading from this process's lifetime is one.
    lifetime = time.time() - started_at() + 1
    return type(value) is float and round(value, 5) != value and 0 <= time.monotonic() - value <= lifetime


def _has_time_stamp(text: str) -> bool:
    numbers = map(int, re.findall(r"\d{10,19}", text))
    if any(map(is_clock_reading, numbers)):
        return True
    # Look for today's date with the year, or for today's date with the present hour.
    squeezed = re.sub(r"[-_/.: T]", "", text)
    stamps = (time.strftime(form) for form in ("%Y%m%d", "%d%m%Y", "%m%d%H", "%b%d%H"))
    return any(stamp in squeezed for stamp in stamps) and not any(text in argument for argument in sys.argv)


def is_stamped_output(value: Any) -> bool:
    """Whether this is the path of something that this launch has made, under a name that no other launch will have."""
    if repeated_stamps:
        return False
    if not is_a(value, str | PurePath) or not _has_time_stamp(str(value)) or "\0" in str(value):
        return False
    places = (
        place
        for place in (PurePath(value), *PurePath(value).parents)
        if _has_time_stamp(place.name) or place == PurePath(value)
    )
    return any(os.path.exists(place) and os.path.getmtime(place) >= started_at() - 1 for place in places)


def has_launch_stamp(location: str) -> bool:
    """Whether a folder in the path is named after the time, so that the next launch's will be another."""
    is_repeated = repeated_stamps or any(name in location and _has_time_stamp(name) for name in repeated_names)
    return not is_repeated and is_named_after_this_launch(location)


def is_named_after_this_launch(location: str) -> bool:
    """Whether a folder in the path has a time stamp from this process's lifetime that the command line did not give."""
    path = location if "://" in location else os.path.normpath(local_path(location))
    now = time.time()
    since = max(started_at() - 1, now - _DAY)
    minutes = [clock(at) for at in (*range(int(since), int(now), 60), now) for clock in (time.localtime, time.gmtime)]
    stamps = {time.strftime(f"{day}%H%M", minute) for minute in minutes for day in ("%m%d", "%d%m%Y", "%b%d")}
    for end in re.finditer(r"[/\\]|$", path):
        start = path[: end.start()]
        squeezed, numbers = re.sub(r"[-_/\\.: T]", "", start), re.findall(r"(?<!\d)(\d{10})(?:\d{3}){0,3}(?!\d)", start)
        if any(stamp in squeezed for stamp in stamps) or any(since - 1 <= int(it) <= now for it in numbers):
            return not any(os.path.basename(start) in argument for argument in sys.argv)
    return False
