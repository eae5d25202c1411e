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
    paths = flow(code)
    steps = paths.instructions
    yields = [it for it in body if steps[it].opname == "YIELD_VALUE"]
    target = list(takewhile(lambda it: steps[it].opname.startswith(("UNPACK", "STORE_FAST")), count(head + 1)))
    loaded = steps[yields[0] - 1] if len(yields) == 1 else None
    if loaded is None or "LOAD_FAST" not in loaded.opname:
        return False
    stores = [it for it in body if ("STORE", variable_uses(loaded)[-1][1]) in variable_uses(steps[it])]
    if len(stores) != 1 or stores[0] not in target:
        return False
    body = body | set(takewhile(lambda it: steps[it].opname == "EXTENDED_ARG", count(head - 1, -1)))
    # No way from one item to the next goes around the `yield`; and only an error leaves the loop early.
    waiting, seen = [(head + 1, False)], set[tuple[int, bool]]()
    for place, has_yielded in waiting:
        if (place == head and has_yielded) or (place, has_yielded) in seen:
            continue
        if place == head or place not in body or steps[place].opname.startswith("RETURN"):
            return False
        if has_yielded and place == yields[0]:
            return False
        seen.add((place, has_yielded))
        waiting += [(it, has_yielded or place == yields[0]) for it in paths.without_errors(place)]
    return True
