"""Tells an attribute that builds on its own past, such as a count, from one that is only filled in, such as a cache."""

import dis
from collections import defaultdict
from functools import cache
from itertools import pairwise
from types import FunctionType


@cache
def accumulators(cls: type) -> frozenset[str]:
    """The attributes that some statement of the class works out from their own earlier value."""
    members = (it for base in cls.__mro__ for name, it in vars(base).items() if name != "__init__")
    found: set[str] = set()
    for function in (it for it in members if type(it) is FunctionType):
        for line in _lines(function):
            found |= _accumulated_in(line)
    return frozenset(found)


def _lines(function: FunctionType) -> list[list[dis.Instruction]]:
    lines = defaultdict(list)
    for step in dis.get_instructions(function):
        lines[step.positions.lineno if step.positions else None].append(step)
    return list(lines.values())


def _accumulated_in(line: list[dis.Instruction]) -> set[str]:
    loaded = [step.argval for step in line if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    stored = {step.argval for step in line if step.opname == "STORE_ATTR"}
    if stored:  # self.mean = 0.9 * self.mean + x
        return stored.intersection(loaded)
    if any(step.opname == "STORE_SUBSCR" for step in line):
        is_augmented = any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in line)
        if is_augmented:  # self.visits[index] += 1
            return set(loaded[:1])
        return {name for name in loaded if loaded.count(name) > 1}  # self.visits[index] = self.visits[index] + 1
    # self.mean.lerp_(x, 0.1)
    return {name for name, method in pairwise(loaded) if method in ("add_", "sub_", "mul_", "div_", "lerp_")}
