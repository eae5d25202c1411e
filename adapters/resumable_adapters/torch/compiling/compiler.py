"""`torch.compile`: keeps it out of the library, and has a resume compile the graphs that the saved run was using.

This file alone knows the private parts of Dynamo and Inductor.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import xxhash

import resumable
from resumable.adapter import Switch, warn_of_loss
from resumable_adapters.patch import around, replaced
from resumable_adapters.torch.compiling import conditions, graphs
from resumable_adapters.torch.compiling.graphs import Graph, Shapes

_PACKAGES = ("resumable.", "resumable_adapters.")
_UNSEEN = (
    "torch.compile has gone over to sizes that vary, and a resume cannot make the same graphs again, since {}. "
    "Pass dynamic=False to torch.compile."
)
_AT_LIMIT = (
    "torch.compile has reached its limit of graphs for a function, and runs new cases uncompiled. A resume would "
    "compile them. Raise torch._dynamo.config.recompile_limit."
)


def keep_out() -> None:
    """Makes Dynamo skip this library. It would otherwise compile discovery, if a compiled function holds a loop."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    members = [
        it for module in modules for it in vars(module).values() if getattr(it, "__module__", "") == module.__name__
    ]
    members += [it for cls in members if isinstance(cls, type) for it in vars(cls).values()]
    for function in (it.fget if isinstance(it, property) else it for it in members):
        if type(function) is FunctionType and function.__globals__["__name__"].startswith(_PACKAGES):
            _skip_with_all_it_calls(function)
    vars(resumable.Loop.__iter__)["_torchdynamo_disable"] = True  # or it would be traced into, with a warning


def _skip_with_all_it_calls(function: FunctionType) -> None:
    """Uses Dynamo's private hooks. If they are missing, only a compiled function that holds a loop is affected."""
    eval_frame: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if all(hasattr(eval_frame, name) for name in ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    elif hasattr(eval_frame, "skip_code"):  # PyTorch 2.6 can only pass over the function itself
        eval_frame.skip_code(function.__code__)


class _OtherGraph(Exception):
    """Ends a trial: these inputs are not those of the saved graph."""


class _Entry(NamedTuple):
    """One of the compiled forms of a function."""

    guards: Any
    #: The globals that the guards read last only as long as this does.
    code: CodeType


class _Compilation:
    """One tracing of a function. If it is a trial, it must give the graph `wanted`."""

    def __init__(self, record: Any, wanted: Graph | None = None) -> None:
        self.record, self.wanted = record, wanted
        self.graph: Graph | None = None


class _Follower:
    """Writes down each graph that Dynamo makes. After a resume it finds which of them a call would have used.

    Guards cannot be saved, so it traces the call with the knowledge of each saved graph, the newest first, as Dynamo
    tries its own. The one that comes out the same is the one. Only that goes to the back end.
    """

    def __init__(self, patches: ExitStack) -> None:
        self.history = graphs.History()
        self._patches = patches
        self._is_attached = self._is_tuning = False
        self._now: _Compilation | None = None
        #: What was compiled before the run: Dynamo's knowledge by its own key, and the entries by the code's id.
        self._early_shapes: dict[Any, Shapes] = {}
        self._early_entries: dict[int, list[_Entry]] = {}
        #: By a graph's symbols' environment: the sizes to tune it for.
        self._tunings: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def attach(self) -> None:
        if self._is_attached:
            return
        self._is_attached = True
        frames = _dynamo("convert_frame")
        self._wrap(_dynamo("output_graph").OutputGraph, "call_user_compiler", self._on_graph)
        if not can_follow():
            return
        self._early_shapes = {key: _read_shapes(it) for key, it in (_dynamo("pgo")._CODE_STATE or {}).items()}
        self._early_entries = {id(code): _entries_of(code) for code in _compiled_code()}
        self._wrap(frames, "compile_frame", self._on_function)
        self._wrap(frames, "exceeds_recompile_limit", _on_limit)
        self._wrap(torch._dynamo, "reset_code_state", self._on_reset)

    def attach_on_use(self) -> None:
        """Importing Dynamo takes seconds, which a program that compiles nothing should not pay."""

        def attach_first(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            self.attach()
            return stock(*arguments, **options)

        self._wrap(torch, "compile", attach_first)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._patches.enter_context(around(owner, name, wrapper))

    def restore(self, text: str) -> None:
        self.attach()
        superseded = {key.partition(" ")[0] for key in self.history.restore(text)}
        for code in _compiled_code():
            # A graph from set-up code, or from the replay, would go on being used. Dynamo must ask again.
            if graphs.code_key(code) in superseded and not self._varied_early(code):
                _dynamo("eval_frame").reset_code(code)

    def _varied_early(self, code: CodeType) -> bool:
        place = code.co_filename, code.co_firstlineno
        found = (shapes for key, shapes in self._early_shapes.items() if (key.filename, key.firstlineno) == place)
        return any(map(graphs.has_varying_sizes, found))

    def _on_reset(self, stock: Callable[[], None]) -> None:
        stock()
        self.history.clear()
        self._early_shapes, self._early_entries = {}, {}

    def _on_function(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trace = partial(stock, *arguments, **options)
        if options.get("export"):
            return trace()
        code, _, variables, _, closure = arguments[:5]
        key, their_key = graphs.function_key(code, closure), _dynamo("pgo").CodeId.make(code, closure)
        record, early = _dynamo("pgo").get_code_state()[their_key], self._early_shapes.get(their_key, {})
        if (owed := self.history.owed(key)) is not None:
            is_early = any(it.guards.check(variables) for it in self._early_entries.get(id(code), ()))
            try:
                return self._trace_again(trace, record, owed.graphs, early if is_early else None)
            except _OtherGraph:
                pass  # the saved run had not met such inputs, so it would have compiled here too
            finally:
                _write_shapes(record, owed.shapes)
        compilation = _Compilation(record)
        try:
            return self._trace(trace, compilation)
        finally:
            shapes = _read_shapes(record)
            self.history.note(key, shapes, compilation.graph)
            if self._varied_early(code) and graphs.has_widened(early, shapes):
                warn_of_loss(_UNSEEN.format("it began to do so before the run"), page="compiled-function")

    def _trace_again(self, trace: Callable[[], Any], record: Any, owed: list[Graph], early: Shapes | None) -> Any:
        """Makes the graph that the saved run had for these inputs. `early` is given if set-up code had made one."""
        for graph in reversed(owed):
            _write_shapes(record, graph.shapes)
            try:
                traced = self._trace(trace, _Compilation(record, graph))
            except _OtherGraph:
                continue
            owed.remove(graph)
            return traced
        if early is None:
            raise _OtherGraph
        _write_shapes(record, early)
        return self._trace(trace, _Compilation(record))

    def _trace(self, trace: Callable[[], Any], compilation: _Compilation) -> Any:
        outer, self._now = self._now, compilation
        try:
            return trace()
        finally:
            self._now = outer

    def _on_graph(self, stock: Callable[..., Any], output: Any, module: Any, *inputs: Any) -> Any:
        """PyTorch 2.6 passes no `inputs`."""
        now, symbols = self._now, output.shape_env
        if not can_follow():
            if _sizes_in(module):
                warn_of_loss(_UNSEEN.format("this version of PyTorch hides them"), page="compiled-function")
            return stock(output, module, *inputs)
        if now is None:
            return stock(output, module, *inputs)
        if now.graph is None:  # else the back end has asked for a second tracing
            now.graph = Graph(_digest(module, symbols), _read_shapes(now.record), _sizes_in(module))
            if now.wanted is not None and not _serves(now.wanted, now.graph, symbols):
                raise _OtherGraph
        if now.wanted is not None and now.wanted.sizes != now.graph.sizes:
            self._tune(symbols, now.wanted.sizes)
        if now.graph.sizes and getattr(torch._dynamo.config, "automatic_dynamic_exclusion_guard", False):
            warn_of_loss(_UNSEEN.format("automatic_dynamic_exclusion_guard is set"), page="compiled-function")
        compiled = stock(output, module, *inputs)
        now.graph.conditions = [conditions.written(guard.expr) for guard in symbols.guards]
        return compiled

    def _tune(self, symbols: Any, sizes: dict[str, int]) -> None:
        """Inductor picks tiles, threads and what to recompute by the first sizes. These hints set no guards."""
        known = symbols.backed_var_to_val
        integer = import_module("sympy").Integer
        self._tunings[symbols] = known | {it: integer(sizes[str(it)]) for it in known if str(it) in sizes}
        if not self._is_tuning:
            self._is_tuning = True
            self._wrap(import_module("torch._inductor.sizevars"), "_optimization_hint_base", self._on_hint)
            self._wrap(import_module("torch._functorch.partitioners"), "optimization_hint", self._on_size_hint)

    def _on_hint(self, stock: Callable[..., int], symbols: Any, *arguments: Any, **options: Any) -> int:
        if symbols not in self._tunings:
            return stock(symbols, *arguments, **options)
        with replaced(symbols, "backed_var_to_val", symbols.backed_var_to_val | self._tunings[symbols]):
            return stock(symbols, *arguments, **options)

    def _on_size_hint(self, stock: Callable[..., int], size: Any, *arguments: Any, **options: Any) -> int:
        if isinstance(size, torch.SymInt) and size.node.shape_env in self._tunings:
            tuned = size.node.expr.xreplace(self._tunings[size.node.shape_env])
            if tuned.is_number:
                return int(tuned)
        return stock(size, *arguments, **options)


_followers: list[_Follower] = []


@contextmanager
def following() -> Iterator[None]:
    with ExitStack() as patches:
        follower = _Follower(patches)
        if "torch._dynamo" in sys.modules:
            follower.attach()
        else:
            follower.attach_on_use()
        _followers.append(follower)
        patches.callback(_followers.remove, follower)
        yield


def switches() -> dict[str, Switch]:
    if not _followers:
        return {}
    follower = _followers[-1]
    return {"torch.compile": Switch(follower.history.text, follower.restore)}


def can_follow() -> bool:
    """Whether this version of PyTorch has the private parts that are used here."""
    hints = import_module("torch.fx.experimental.symbolic_shapes")
    return hasattr(_dynamo("convert_frame"), "compile_frame") and hasattr(hints, "_optimization_hint_base")


def _dynamo(name: str) -> Any:
    return import_module(f"torch._dynamo.{name}")


def _compiled_code() -> list[CodeType]:
    found = (held() for held in _dynamo("convert_frame").input_codes.seen)
    return [code for code in found if code is not None and _entries_of(code)]


def _entries_of(code: CodeType) -> list[_Entry]:
    entries = _dynamo("eval_frame")._debug_get_cache_entry_list(code)
    live = (it for it in entries if not hasattr(it.guard_manager, "invalidation_reason"))
    return [_Entry(it.guard_manager, it.code) for it in live]


def _on_limit(stock: Callable[..., tuple[bool, str]], *arguments: Any) -> tuple[bool, str]:
    is_exceeded, limit = stock(*arguments)
    if is_exceeded:
        warn_of_loss(_AT_LIMIT, page="compiled-function")
    return is_exceeded, limit


def _serves(saved: Graph, traced: Graph, symbols: Any) -> bool:
    """Whether the saved graph would have taken the inputs that have just been traced."""
    if saved.digest != traced.digest:
        return False
    sizes = {str(symbol): value for symbol, value in symbols.backed_var_to_val.items()}
    return all(conditions.holds(it, sizes) for it in saved.conditions)


def _examples(module: Any) -> list[Any]:
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def _sizes_in(module: Any) -> dict[str, int]:
    """A graph takes each size that varies as an input of its own."""
    nodes = (it.node for it in _examples(module) if isinstance(it, torch.SymInt))
    return {str(node.expr): int(node.hint) for node in nodes if node.hint is not None}


def _digest(module: Any, symbols: Any) -> str:
    tensors = [it for it in _examples(module) if isinstance(it, torch.Tensor)]
    inputs = [(it.shape, it.dtype, it.device.type, it.requires_grad) for it in tensors]
    modes = torch.is_grad_enabled(), [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    branches = sorted(str(guard.expr) for guard in symbols.guards)
    return xxhash.xxh3_64_hexdigest(repr((module.code, inputs, modes, branches)).encode())


def _read_shapes(record: Any) -> Shapes:
    entries = record.automatic_dynamic.items()
    return {name: [_plain(it.scalar), _plain(it.size), _plain(it.stride)] for name, it in entries}


def _write_shapes(record: Any, shapes: Shapes) -> None:
    record.automatic_dynamic.clear()
    for name, shape in shapes.items():
        record.automatic_dynamic[name] = _dynamo("pgo").FrameStateSizeEntry(*map(_theirs, shape))


def _plain(value: Any) -> Any:
    pgo = _dynamo("pgo")
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, pgo.InferStride):
        return {"stride": value.dim}
    if isinstance(value, float):  # JSON has no infinity
        return {"float": value.hex()}
    if value is pgo.auto_dynamic:
        return graphs.VARIES
    return None if value is pgo.auto_unset else value


def _theirs(value: Any) -> Any:
    pgo = _dynamo("pgo")
    match value:
        case list():
            return tuple(map(_theirs, value))
        case {"stride": axis}:
            return pgo.InferStride(axis)
        case {"float": text}:
            return float.fromhex(text)
        case graphs.VARIES:
            return pgo.auto_dynamic
        case None:
            return pgo.auto_unset
    return value
