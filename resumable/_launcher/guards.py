"""Tells from the source whether a look at a folder guards work that is to be done once.

In `if not os.path.exists(out): split_the_data(out)` a folder that looked missing would have a resume do that work
again. In a search for a free name, or a check that refuses a used one, it only lets set-up take its first way.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import FrameType

from resumable._cpython.frames import module_of, outward
from resumable._launcher.outline import last_name

#: These look on behalf of their caller.
_HELPERS = ("os", "posixpath", "ntpath", "genericpath", "pathlib", "glob", "shutil", "resumable")
_QUESTIONS = ("exists", "lexists", "isdir", "is_dir")
_MAKING = ("mkdir", "makedirs")
_TELLING = ("print", "debug", "info", "warning")
_NAMING = "Path basename format glob int iterdir join len list listdir map max sorted str strftime".split()
#: A call of any other name is taken for work.
_REPEATABLE = frozenset((*_QUESTIONS, *_MAKING, *_TELLING, *_NAMING))
_FOR_A_TAKEN_NAME = ("FileExistsError", "OSError", "Exception")


def is_a_guard(frame: FrameType) -> bool:
    """`frame` is the innermost of a look or a `mkdir`. In doubt it is one, and so sees what is there."""
    return _guards((it for it in outward(frame) if module_of(it).partition(".")[0] not in _HELPERS), False)


def _guards(askers: Iterator[FrameType], is_a_question: bool) -> bool:
    asker = next(askers, None)
    lineage = _lineage(asker) if asker else []
    if not lineage:
        return True
    is_a_question |= last_name(lineage[0]) in _QUESTIONS
    count = next(place for place, node in enumerate(lineage) if isinstance(node, ast.stmt))
    expressions, statements = lineage[:count], lineage[count:]
    if _is_a_search_in_one_line(expressions):
        return False
    if _does_work(_chosen_within(expressions)):
        return True
    match statements[0]:
        case ast.If():
            return _is_work_for_once(_only_if_missing(expressions, statements), statements)
        case ast.While() | ast.Assert():
            return False
        case ast.Return() if is_a_question:
            return _guards(askers, True)
        case ast.Expr(call) if last_name(call) in _MAKING:
            return _is_work_for_once(_only_if_made(statements), statements)
    is_used_here = any(isinstance(it, ast.IfExp) for it in expressions) or isinstance(statements[0], ast.Expr)
    return is_a_question and not is_used_here  # there is no telling what a stored answer decides


def _lineage(frame: FrameType) -> list[ast.AST]:
    """The node that the frame is running, and those around it. Empty if there is no source."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    place = inspect.getframeinfo(frame, 0).positions
    if not source or place is None or None in place:
        return []
    lineage: list[ast.AST] = [_parsed(source)]
    # By its end, since a call of a method is said to begin on the line of that method's name.
    start, end = (place.lineno, place.col_offset), (place.end_lineno, place.end_col_offset)
    while inner := next((it for it in _placed_children(lineage[0]) if _spans(it, start, end)), None):
        lineage.insert(0, inner)
    return lineage if any(isinstance(it, ast.stmt) for it in lineage) else []


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # it has been edited since it was imported, so it is as good as gone
        return ast.Module([], [])


def _placed_children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if hasattr(child, "lineno") else _placed_children(child)


def _spans(node: ast.AST, start: tuple[object, ...], end: tuple[object, ...]) -> bool:
    place = vars(node)
    return (place["lineno"], place["col_offset"]) <= start and end <= (place["end_lineno"], place["end_col_offset"])


def _is_a_search_in_one_line(expressions: list[ast.AST]) -> bool:
    pairs = pairwise(expressions)
    return any(isinstance(inner, ast.GeneratorExp) and last_name(outer) == "next" for inner, outer in pairs)


def _chosen_within(expressions: list[ast.AST]) -> list[ast.AST]:
    """What the answer decides on inside its own statement, as in `os.path.exists(out) or prepare(out)`."""
    chosen: list[ast.AST] = []
    for inner, outer in pairwise(expressions):
        if isinstance(outer, ast.IfExp) and inner is outer.test:
            chosen += [outer.body, outer.orelse]
        if isinstance(outer, ast.BoolOp) and outer is expressions[-1]:
            chosen += _following(inner, outer)
    return chosen


def _only_if_missing(expressions: list[ast.AST], statements: list[ast.AST]) -> list[ast.AST]:
    """The statements that an `if` may run for a missing folder, and not for one that is there."""
    choice = statements[0]
    assert isinstance(choice, ast.If)
    after = _following(choice, statements[1])
    if_true: list[ast.AST] = [*choice.body, *(after if _leaves(choice.orelse) else ())]
    if_false: list[ast.AST] = [*choice.orelse, *(after if _leaves(choice.body) else ())]
    negations = [it for it in expressions[1:] if isinstance(it, ast.UnaryOp) and isinstance(it.op, ast.Not)]
    is_plain = all(it in negations or isinstance(it, ast.BoolOp) for it in expressions[1:])
    if not is_plain:
        return if_true + if_false
    return if_true if len(negations) % 2 else if_false


def _only_if_made(statements: list[ast.AST]) -> list[ast.AST]:
    """The statements that a `FileExistsError` would skip, where the code goes on after that."""
    making, around = statements[:2]
    if isinstance(around, ast.With) and any(last_name(it.context_expr) == "suppress" for it in around.items):
        return _following(making, around)
    if not isinstance(around, ast.Try) or making not in around.body:
        return []
    handlers = [it for it in around.handlers if _catches_a_taken_name(it)]
    if not handlers or isinstance(handlers[0].body[-1], ast.Raise):
        return []
    after = _following(around, statements[2]) if _leaves(handlers[0].body) else []
    return [*_following(making, around), *around.orelse, *after]


def _catches_a_taken_name(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(last_name(it) in _FOR_A_TAKEN_NAME for it in ast.walk(handler.type))


def _following(node: ast.AST, parent: ast.AST) -> list[ast.AST]:
    block = next(it for _, it in ast.iter_fields(parent) if isinstance(it, list) and node in it)
    return block[block.index(node) + 1 :]


def _leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Continue | ast.Break)


def _is_work_for_once(block: list[ast.AST], statements: list[ast.AST]) -> bool:
    """Not if it ends a loop, which has then found its free name."""
    is_in_a_loop = any(isinstance(it, ast.For | ast.While) for it in statements[1:3])
    ends_a_search = is_in_a_loop and bool(block) and isinstance(block[-1], ast.Break | ast.Return)
    return not ends_a_search and _does_work(block)


def _does_work(code: list[ast.AST]) -> bool:
    """A flag that is set counts too, since the work may follow from that."""
    for node in (inner for outer in code for inner in ast.walk(outer)):
        match node:
            case ast.Call() if last_name(node) not in _REPEATABLE:
                return True
            case ast.Assign(value=ast.Constant(bool())) | ast.Return(ast.Constant(bool())):
                return True
    return False
