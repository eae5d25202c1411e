"""What tells whether the user's code has been edited, and what it adds up."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

import xxhash

from resumable._cpython.bytecode import nested_code, receivers, variable_uses

_GATHERING = ("append", "extend", "add", "update")


def digest_of(code: Iterable[CodeType], words: Iterable[str]) -> str:
    """The same after an edit that only moves lines, or changes comments."""
    return xxhash.xxh3_64_hexdigest(ascii([sorted(set(map(_digest, code))), *words]).encode())


@lru_cache(maxsize=4096)
def _digest(code: CodeType) -> str:
    parts = [(it.co_code, it.co_names, it.co_varnames, _steady(it.co_consts)) for it in nested_code(code)]
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


def _steady(constant: Any) -> Any:
    """Without what differs from process to process: an address, and the order of a set."""
    if type(constant) is frozenset:
        return sorted(ascii(_steady(item)) for item in constant)
    if type(constant) is tuple:
        return [_steady(item) for item in constant if type(item) is not CodeType]
    return hex(constant) if type(constant) is int else constant


@lru_cache(maxsize=4096)
def accumulators(code: CodeType) -> frozenset[str]:
    """The variables, attributes and keys that it works out from their own past, or gathers values in.

    A local variable comes with its function's name, as in `train:total`.
    """
    return frozenset(name for inner in nested_code(code) for name in _own_accumulators(inner))


def _own_accumulators(code: CodeType) -> set[str]:
    lines: defaultdict[int | None, list[dis.Instruction]] = defaultdict(list)
    for step in dis.get_instructions(code):
        lines[step.positions and step.positions.lineno].append(step)
    gathering = (receivers(code, method) for method in _GATHERING if method in code.co_names)
    names = set[str]().union(*gathering, *map(_updated_in, lines.values()))
    return {f"{code.co_name}:{name}" if name in code.co_varnames + code.co_cellvars else name for name in names}


def _updated_in(line: list[dis.Instruction]) -> set[str]:
    operators = [step.argrepr for step in line if step.opname == "BINARY_OP" and step.argrepr != "[]"]
    if not operators:
        return set()
    uses = {use for step in line for use in variable_uses(step)}
    uses |= {(step.opname.removesuffix("_ATTR"), step.argval) for step in line if step.opname.endswith("_ATTR")}
    found = {name for action, name in uses if action == "STORE" and ("LOAD", name) in uses}
    if operators[-1].endswith("=") and any(step.opname == "STORE_SUBSCR" for step in line):
        found |= {step.argval for step in line if step.opname == "LOAD_CONST" and type(step.argval) is str}
    return found
