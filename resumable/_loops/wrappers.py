"""Recognises a generator that hands a loop's items straight on, as tqdm's does."""

import inspect
from functools import lru_cache
from itertools import count, takewhile
from types import CodeType

from resumable._cpython.bytecode import flow, variable_uses

_ASKING = ("FOR_ITER", "SEND")


@lru_cache(maxsize=256)
def hands_items_on(code: CodeType, offset: int) -> bool:
    """Whether the `for` or the `yield from` that is at work at `offset` yields each item once, as it is.

    The generator must yield nothing else, and must not come back to that statement.
    """
    paths = flow(code)
    steps, start = paths.instructions, paths.place(offset)
    head = next((it for it in range(start, min(start + 4, len(steps))) if steps[it].opname in _ASKING), None)
    if head is None or not code.co_flags & inspect.CO_GENERATOR:
        return False
    inside = {it for it in range(len(steps)) if paths.is_inside(steps[it].offset, steps[head].offset)}
    before = {it for it in range(len(steps)) if it not in inside and head in paths.reach([it], wall=-1)}
    after = paths.reach([paths.exit(head)], wall=-1)
    if head in after or any(steps[it].opname == "YIELD_VALUE" for it in before | after):
        return False
    return steps[head].opname == "SEND" or _yields_its_variable(code, head, inside)


def _yields_its_variable(code: CodeType, head: int, body: set[int]) -> bool:
    """As in `for item in source: ...; yield item`, where nothing else assigns `item`."""
    steps = flow(code).instructions
    yields = [place for place in body if steps[place].opname == "YIELD_VALUE"]
    if len(yields) != 1 or "LOAD_FAST" not in steps[yields[0] - 1].opname:
        return False
    _, variable = variable_uses(steps[yields[0] - 1])[-1]
    stores = [place for place in body if ("STORE", variable) in variable_uses(steps[place])]
    target = list(takewhile(lambda place: steps[place].opname.startswith(("UNPACK", "STORE_FAST")), count(head + 1)))
    return len(stores) == 1 and stores[0] in target and _yields_once_per_item(code, head, body, yields[0])


def _yields_once_per_item(code: CodeType, head: int, body: set[int], the_yield: int) -> bool:
    """No way from one item to the next goes around the `yield`, and only an error leaves the loop early."""
    paths = flow(code)
    steps = paths.instructions
    body = body | set(takewhile(lambda place: steps[place].opname == "EXTENDED_ARG", count(head - 1, -1)))
    waiting, seen = [(head + 1, False)], set[tuple[int, bool]]()
    for place, has_yielded in waiting:
        if (place == head and has_yielded) or (place, has_yielded) in seen:
            continue
        if place == head or place not in body or steps[place].opname.startswith("RETURN"):
            return False
        if has_yielded and place == the_yield:
            return False
        seen.add((place, has_yielded))
        waiting += [(after, has_yielded or place == the_yield) for after in paths.without_errors(place)]
    return True
