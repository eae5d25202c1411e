"""What a module's source says about who calls whom, by name. Nothing is imported or run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

LoopNode = ast.For | ast.While
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
#: A function that is given to one of these is traced, so its loops run only while a graph is built.
_TRACERS = frozenset("jit pjit pmap vmap filter_jit function compile script scan fori_loop while_loop grad".split())
_OPTIMIZERS = ("opt", "scaler", "solver")


@dataclass
class Uses:
    """The names in a stretch of code."""

    #: What it calls by a plain name, or through a module; and as a method.
    called: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    #: All that it reads, as `step` in `strategy.run(step)`.
    read: set[str] = field(default_factory=set)
    #: Of those, the ones that are no attribute of an object, and no parameter. Each may be a plain function.
    plain: set[str] = field(default_factory=set)
    #: It has `optimizer.step()`, `jax.grad(...)` or their like.
    steps: bool = False
    #: It works something out from its own past, as in `weights -= rate * slope`.
    updates: bool = False
    #: What it takes from this library, such as `loop` or `Run`.
    ours: set[str] = field(default_factory=set)


@dataclass
class Definition:
    """A function, a class, a variable that may hold either, or a module's own statements."""

    name: str
    uses: Uses
    is_method: bool = False
    is_variable: bool = False
    #: Its own loops, but none of a generator, which cannot be replayed into.
    loops: list[LoopNode] = field(default_factory=list)


class Outline:
    def __init__(self, tree: ast.Module, is_main: bool) -> None:
        self.tree, self._ours = tree, dict(_our_names(tree))
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
        self._imported = {alias.asname or alias.name.partition(".")[0] for alias in imports}
        self.packages = {name.partition(".")[0] for name in _imported_modules(tree)}
        running = ast.Module([node for node in tree.body if is_main or not _is_only_for_main(node)], [])
        self.top = Definition("<module>", self.uses_of(_own_nodes(running)), loops=_own_loops(running))
        self.definitions = list(self._definitions(tree))
        self.traced = set(_traced(tree))
        #: All that may have loops of its own.
        self.owners = [self.top, *self.definitions]

    def uses_of(self, nodes: Iterator[ast.AST]) -> Uses:
        uses, parameters = Uses(), set()
        for node in nodes:
            if isinstance(node, ast.Call):
                self._note_call(node.func, uses)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                uses.read.add(last_name(node))
                uses.ours.update(self._taken_from_us(node))
                if isinstance(node, ast.Name) or last_name(node.value) in self._imported:
                    uses.plain.add(last_name(node))
            elif isinstance(node, ast.arg):
                parameters.add(node.arg)
            uses.updates |= _is_update(node)
        uses.plain -= parameters
        return uses

    def _taken_from_us(self, node: ast.Name | ast.Attribute) -> list[str]:
        if isinstance(node, ast.Name):
            return [self._ours[node.id]] if node.id in self._ours else []
        return [node.attr] if self._ours.get(last_name(node.value)) == "resumable" else []

    def _note_call(self, function: ast.expr, uses: Uses) -> None:
        if isinstance(function, ast.Name):
            uses.called.add(function.id)
            uses.steps |= function.id == "grad"
        elif isinstance(function, ast.Attribute):
            owner = last_name(function.value)
            uses.methods.add(function.attr)
            if owner in self._imported:
                uses.called.add(function.attr)
            is_optimizer = any(word in owner.lower() for word in _OPTIMIZERS)
            uses.steps |= (function.attr in ("step", "update") and is_optimizer) or function.attr == "grad"

    def _definitions(self, parent: ast.AST) -> Iterator[Definition]:
        for node in _own_nodes(parent):
            if isinstance(node, ast.ClassDef):
                hooks = Uses(methods={"__init__", "__call__"} & {last_name(member) for member in node.body})
                own = (member for member in node.body if last_name(member) in hooks.methods)
                yield Definition(node.name, self.uses_of(inner for member in own for inner in ast.walk(member)))
            elif isinstance(node, ast.FunctionDef):
                is_method = isinstance(parent, ast.ClassDef)
                yield Definition(node.name, self.uses_of(ast.walk(node)), is_method, loops=_own_loops(node))
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                yield from self._variables(node, node.value)
            if isinstance(node, _DEFINITIONS):
                yield from self._definitions(node)

    def _variables(self, node: ast.Assign | ast.AnnAssign, value: ast.expr) -> Iterator[Definition]:
        """As for `step = jax.jit(train_step)`, and `self.update = make_update(model)`."""
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for single in target.elts if isinstance(target, ast.Tuple) else [target]:
                if isinstance(single, ast.Name | ast.Attribute):
                    is_method = isinstance(single, ast.Attribute)
                    yield Definition(last_name(single), self.uses_of(ast.walk(value)), is_method, is_variable=True)


def last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.FunctionDef(name):
            return name
        case ast.Subscript(inner) | ast.Call(inner):
            return last_name(inner)
    return ""


def _own_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    """All in it, but of an inner definition only the head."""
    for node in ast.iter_child_nodes(parent):
        yield node
        if isinstance(node, _DEFINITIONS):
            yield from (inner for decorator in node.decorator_list for inner in ast.walk(decorator))
        else:
            yield from _own_nodes(node)


def _own_loops(parent: ast.AST) -> list[LoopNode]:
    nodes = list(_own_nodes(parent))
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
        return []
    return [node for node in nodes if isinstance(node, LoopNode)]


def _is_update(node: ast.AST) -> bool:
    if isinstance(node, ast.AugAssign):
        return not isinstance(node.value, ast.Constant | ast.JoinedStr | ast.List)  # a count, a text or a list
    if not isinstance(node, ast.Assign):
        return False
    stored = {last_name(inner) for target in node.targets for inner in getattr(target, "elts", [target])}
    read = (inner for inner in ast.walk(node.value) if isinstance(inner, ast.Name | ast.Attribute))
    return not stored.isdisjoint(map(last_name, read))


def _is_only_for_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _imported_modules(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield str(node.module)


def _our_names(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """By the name that an import gives it, what is taken from this library. A module is given as "resumable"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                parts = alias.name.split(".")
                if parts[0] == "resumable":
                    yield from ((name, "resumable") for name in ([alias.asname] if alias.asname else parts))
        elif isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "resumable":
            for alias in node.names:
                names = ("loop", "Run", "checkpointed") if alias.name == "*" else [alias.name]
                yield from ((alias.asname or name, "resumable" if name == "auto" else name) for name in names)


def _traced(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            decorators = (last_name(inner) for decorator in node.decorator_list for inner in ast.walk(decorator))
            if not _TRACERS.isdisjoint(decorators):
                yield node.name
        elif isinstance(node, ast.Call) and last_name(node.func) in _TRACERS:
            given = (inner for argument in node.args for inner in ast.walk(argument))
            yield from (last_name(inner) for inner in given if isinstance(inner, ast.Name | ast.Attribute))
