"""Compiles a generator function anew, so that its first `next` leads straight to one `yield` and runs nothing else.

    def rows(documents):                    def rows(<its variables>, <stack>):
        random.shuffle(documents)               if not <returning>: random.shuffle(documents)
        for document in documents:              for <item> in <stack>.pop(0) if <returning> else documents:
                                                    if not <returning>: document = <item>
            yield document[:8]                      yield (<returning> := None) if <returning> else document[:8]

From there on it does what the original does. Each node keeps its place in the source, for tracebacks.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Collection, Iterator
from copy import deepcopy
from types import CodeType
from typing import Any

from resumable._cpython.bytecode import nested_code
from resumable._cpython.syntax import Definition, compile_quietly

#: No variable of the user's can have these names.
RETURNING, STACK, _ITEM = ".returning", ".stack", ".item"
Yield = ast.Yield | ast.YieldFrom
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp, ast.ClassDef)


class NoWayIn(Exception):
    """The reason why a generator cannot be entered where it stands. It completes "a generator that ..."."""


class Reentered:
    """Stands for an open statement's iterator or manager. The first use, on the way to the `yield`, does nothing."""

    def __init__(self, held: Any) -> None:
        self.held, self._is_inside = held, False

    def __iter__(self) -> Reentered:
        return self

    def __next__(self) -> Any:
        if self._is_inside:
            return next(self.held)
        self._is_inside = True
        return None

    def __getattr__(self, name: str) -> Any:
        """For the `send`, `throw` and `close` that a `yield from` passes on."""
        return getattr(self.held, name)

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> Any:
        return type(self.held).__exit__(self.held, *error)


def body_of(definition: Definition) -> list[ast.stmt]:
    """A generator expression is written out as the statements that it stands for."""
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        return node.body[1:] if ast.get_docstring(node) is not None else node.body
    if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        raise NoWayIn("is an expression with `:=` in it")
    statement: ast.stmt = ast.Expr(ast.Yield(node.elt))
    for clause in reversed(node.generators):
        for condition in reversed(clause.ifs):
            statement = ast.If(condition, [statement], [])
        source = _load(".0") if clause is node.generators[0] else clause.iter
        statement = ast.For(clause.target, source, [statement], [])
    return [ast.fix_missing_locations(ast.copy_location(statement, node))]


def yields_in(nodes: Any) -> Iterator[Yield]:
    for node in nodes:
        if isinstance(node, Yield):
            yield node
        if not isinstance(node, _OWN_SCOPES):
            yield from yields_in(ast.iter_child_nodes(node))


class Reentry:
    """The body of a function that goes to the `yield` with this number. Raises `NoWayIn`."""

    def __init__(self, body: list[ast.stmt], number: int | None) -> None:
        self._body = deepcopy(body)
        #: What is open there, outermost first: "for", "with", "except", and last perhaps "yield from".
        self.open_statements: list[str] = []
        if number is not None:
            self._target = list(yields_in(self._body))[number]
            self._body = self._block(self._body)

    def compile(self, like: CodeType, origin: Definition, given: list[str], shared: Collection[str]) -> CodeType:
        """It takes the `given` variables, `RETURNING` and `STACK`. The `shared` ones are cells that it is given too."""
        free = [*like.co_freevars, *shared]
        unbound = [name for name in _parameters(like) if name not in (*given, *free)]
        # Each name must belong to the scope that it had, though nothing may assign it on this way in.
        declared: list[ast.stmt] = [ast.Nonlocal(free)] if free else []
        declared += [ast.If(ast.Constant(False), [_assign(name, ast.Constant(None))], []) for name in unbound]
        # The names of these wrappers hide none of the user's. Underscores before a class's name do not change mangling.
        inner: ast.stmt = _function("<generator>", [*given, RETURNING, STACK], declared + self._body)
        if origin.class_name is not None:
            inner = ast.ClassDef("_" * 9 + origin.class_name, [], [], [inner], [], **_NO_TYPE_PARAMETERS)
        closure = _function("<closure>", free, [inner])
        closure.lineno = closure.end_lineno = like.co_firstlineno
        module = ast.Module([*(ast.Import([ast.alias(name)]) for name in origin.imported), closure], [])
        try:
            compiled = compile_quietly(ast.fix_missing_locations(module), like)
        except SyntaxError as error:
            raise NoWayIn(f"cannot be compiled again ({error.msg})") from error
        code = next(code for code in nested_code(compiled) if RETURNING in code.co_varnames)
        return _named_like(code, like.co_qualname).replace(co_name=like.co_name)

    def _holds_target(self, nodes: Any) -> bool:
        return any(node is self._target for node in yields_in(nodes))

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        place = next(place for place, statement in enumerate(statements) if self._holds_target([statement]))
        self._enter(statements[place])
        return [*_unless_returning(statements[:place]), *statements[place:]]

    def _enter(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value) | ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.Return(value) if (
                value is self._target
            ):
                self._stop_at(self._target)
            case ast.If() | ast.While() | ast.For() if self._holds_target(statement.orelse):
                self._enter_else(statement)
            case ast.If() | ast.While() if self._holds_target(statement.body):
                statement.test = _either(ast.Constant(True), statement.test)
                statement.body = self._block(statement.body)
            case ast.For() if self._holds_target(statement.body):
                self._enter_for(statement)
            case ast.With() if self._holds_target(statement.body):
                self._enter_with(statement)
            case ast.Try() if self._holds_target(statement.body):
                statement.body = self._block(statement.body)
            case ast.Try() if self._holds_target(statement.orelse):
                statement.body, statement.orelse = _unless_returning(statement.body), self._block(statement.orelse)
            case ast.Try() if self._holds_target(statement.handlers):
                self._enter_handler(statement)
            case ast.Match() if self._holds_target(statement.cases):
                self._enter_match(statement)
            case ast.Try() | ast.TryStar():
                raise NoWayIn("stands in a `finally` or an `except*` block")
            case _:
                raise NoWayIn("stands in the middle of an expression")

    def _stop_at(self, target: Yield) -> None:
        arrive = ast.NamedExpr(ast.Name(RETURNING, ast.Store()), ast.Constant(None))
        if isinstance(target, ast.Yield):
            target.value = _either(arrive, target.value or ast.Constant(None))
        else:
            target.value = _either(ast.BoolOp(ast.Or(), [arrive, self._reopen("yield from")]), target.value)

    def _reopen(self, statement: str) -> ast.expr:
        self.open_statements.append(statement)
        return ast.Call(ast.Attribute(_load(STACK), "pop", ast.Load()), [ast.Constant(0)], [])

    def _enter_else(self, statement: ast.If | ast.While | ast.For) -> None:
        if isinstance(statement, ast.For):
            statement.iter = _either(ast.Tuple([], ast.Load()), statement.iter)
        else:
            statement.test = _either(ast.Constant(False), statement.test)
        statement.orelse = self._block(statement.orelse)

    def _enter_for(self, statement: ast.For) -> None:
        statement.iter = _either(self._reopen("for"), statement.iter)
        statement.body = [*_take_item(statement.target), *self._block(statement.body)]
        statement.target = ast.Name(_ITEM, ast.Store())

    def _enter_with(self, statement: ast.With) -> None:
        first, *others = statement.items
        if others:  # the second may use what the first has given
            statement.items, statement.body = [first], [ast.copy_location(ast.With(others, statement.body), statement)]
        first.context_expr = _either(self._reopen("with"), first.context_expr)
        statement.body = self._block(statement.body)
        if first.optional_vars is not None:
            statement.body[:0] = _take_item(first.optional_vars)
            first.optional_vars = ast.Name(_ITEM, ast.Store())

    def _enter_handler(self, statement: ast.Try) -> None:
        """The way in raises an error of its own, which only this handler catches."""
        taken = next(handler for handler in statement.handlers if self._holds_target([handler]))
        inside = [node for part in taken.body for node in ast.walk(part)]
        if any(_reads_the_error(node, taken.name) for node in inside) or not self._holds_target(taken.body):
            raise NoWayIn("stands in an `except` block that uses its error")
        raising = [ast.Expr(self._reopen("except")), ast.Raise(_load("StopIteration"))]
        statement.body.insert(0, ast.copy_location(ast.If(_load(RETURNING), raising, []), statement))
        for handler in statement.handlers:
            if handler.type is not None:
                caught = _load("StopIteration") if handler is taken else ast.Tuple([], ast.Load())
                handler.type = _either(caught, handler.type)
        taken.body = self._block(taken.body)

    def _enter_match(self, statement: ast.Match) -> None:
        """A case of its own comes first, with the same body. Only that copy holds the way in."""
        taken = next(case for case in statement.cases if self._holds_target([case]))
        if not self._holds_target(taken.body):
            raise NoWayIn("stands in the middle of an expression")
        body, taken.body = taken.body, deepcopy(taken.body)
        statement.subject = _either(ast.Constant(None), statement.subject)
        statement.cases.insert(0, ast.match_case(ast.MatchAs(), _load(RETURNING), self._block(body)))


#: Python 3.12 wants them, and 3.11 ignores them.
_NO_TYPE_PARAMETERS: dict[str, Any] = {"type_params": []}


def _reads_the_error(node: ast.AST, name: str | None) -> bool:
    return (isinstance(node, ast.Raise) and node.exc is None) or (isinstance(node, ast.Name) and node.id == name)


def _parameters(code: CodeType) -> tuple[str, ...]:
    packed = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + packed]


def _named_like(code: CodeType, qualname: str) -> CodeType:
    """A checkpoint finds the functions that it defines by their qualified names."""

    def renamed(inner: CodeType) -> CodeType:
        constants = tuple(renamed(item) if type(item) is CodeType else item for item in inner.co_consts)
        own_part = inner.co_qualname[len(code.co_qualname) :]
        if qualname.endswith("<genexpr>"):  # which has no `<locals>`
            own_part = own_part.removeprefix(".<locals>")
        return inner.replace(co_consts=constants, co_qualname=qualname + own_part)

    return renamed(code)


def _function(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    arguments = ast.arguments([], [ast.arg(parameter) for parameter in parameters], None, [], [], None, [])
    return ast.FunctionDef(name, arguments, body, [], **_NO_TYPE_PARAMETERS)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _either(on_the_way_in: ast.expr, otherwise: ast.expr) -> ast.expr:
    return ast.copy_location(ast.IfExp(_load(RETURNING), on_the_way_in, otherwise), otherwise)


def _unless_returning(statements: list[ast.stmt]) -> list[ast.stmt]:
    if not statements:
        return []
    return [ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), _load(RETURNING)), statements, []), statements[0])]


def _take_item(target: ast.expr) -> list[ast.stmt]:
    assign = ast.copy_location(ast.Assign([target], _load(_ITEM)), target)
    return [*_unless_returning([assign]), ast.copy_location(ast.Delete([ast.Name(_ITEM, ast.Del())]), target)]
