"""Which variables a frame cannot read again. Discovery has its own analysis, which the drill must not trust."""

import dis
from bisect import bisect_right
from collections.abc import Iterator
from types import CodeType, FrameType

_NEVER_FALL_THROUGH = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}


def dead_names(frame: FrameType) -> set[str]:
    """The names that the frame binds, and on every way from here rebinds before it reads them."""
    return dead_at(frame.f_code, frame.f_lasti)


def dead_at(code: CodeType, offset: int) -> set[str]:
    instructions = list(dis.get_instructions(code))
    following = _successors(code, instructions)
    accesses = [_accesses(instruction) for instruction in instructions]
    live: list[set[str]] = [set() for _ in instructions]
    has_grown = True
    while has_grown:
        has_grown = False
        for index in reversed(range(len(instructions))):
            reads, writes = accesses[index]
            names = set().union(*(live[other] for other in following[index])) - writes | reads
            has_grown |= names != live[index]
            live[index] = names
    here = bisect_right([instruction.offset for instruction in instructions], offset) - 1
    shared = {*code.co_cellvars, *code.co_freevars}
    if code.co_name == "<module>":
        shared.update(_globals_read_within(code))
    return set().union(*(writes for _, writes in accesses)) - live[here] - shared


def _accesses(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    """The names that it reads, and those that it rebinds."""
    name, argument = instruction.opname, instruction.argval
    if name == "STORE_FAST_LOAD_FAST":
        return {argument[1]} - {argument[0]}, {argument[0]}
    names = argument if isinstance(argument, tuple) else (argument,)
    if name.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL")) and name != "LOAD_FAST_AND_CLEAR":
        return set(names), set()
    if name.startswith(("STORE_FAST", "STORE_NAME", "STORE_GLOBAL")):
        return set(), set(names)
    return set(), set()


def _successors(code: CodeType, instructions: list[dis.Instruction]) -> list[list[int]]:
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    found = []
    for index, instruction in enumerate(instructions):
        targets = [entry.target for entry in handlers if entry.start <= instruction.offset < entry.end]
        if instruction.opcode in dis.hasjrel:
            targets.append(instruction.argval)
        goes_on = instruction.opname not in _NEVER_FALL_THROUGH and index + 1 < len(instructions)
        found.append([index_at[target] for target in targets] + ([index + 1] if goes_on else []))
    return found


def _globals_read_within(code: CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (found.argval for found in dis.get_instructions(inner) if found.opname == "LOAD_GLOBAL")
            yield from _globals_read_within(inner)
