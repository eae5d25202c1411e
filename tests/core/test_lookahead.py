"""What the code above an inner loop is found to read. Too little is a wrong resume; too much is a needless copy."""

import dataclasses
import functools
import inspect
import logging
import textwrap

import numpy as np
import pytest

import resumable
from resumable._bytecode import nested_code
from resumable._lookahead import interpreter, reads, values

SCRIPT = """
import contextlib, functools, resumable
from resumable import loop

def own_decorator(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def batches(box, rate=1):
    for _ in loop(range(2), "train", save_every=1):
        box.weights += rate

def peek():
    return shared.weights.sum()

class Base:
    def fit(self):
        batches(self)

class Box(Base):
    def __init__(self):
        self.weights, self.history, self.epoch = np.zeros(20_000), [], 0
        self.hooks = [Box.count]

    def count(self):
        self.epoch += 1

    def fit(self):
        super().fit()

    @contextlib.contextmanager(lambda: (yield))()
    def decorated(self):
        batches(self)

    @property
    def norm(self):
        return self.weights.sum()

    @property
    def label(self):
        return f"epoch {self.epoch}"

shared = box = Box()
decorated, partial = own_decorator(batches), functools.partial(batches, rate=2)
in_a_library_decorator = contextlib.contextmanager(lambda: (yield))()(batches)

def main(box):
    with resumable.Run("run", keep=9, background=False, bar="none") as run:
        for epoch in loop(range(2), "epoch"):
{body}
"""

READ_NOTHING = [
    "batches(box)",
    "batches(rate=2, box=box)",
    "decorated(box, rate=3)",
    "partial(box)",
    "in_a_library_decorator(box)",
    "box.fit()",
    "box.decorated()",
    "getattr(box, 'fit')()",
    "print(box.label, box.epoch); box.history.append(epoch); box.count(); batches(box)",
    "for hook in box.hooks:\n    hook(box)\nbatches(box)",
    "if box is not None and isinstance(box, Box):\n    batches(box)",
    "other = box\nbatches(other)",
    "print([box.epoch + i for i in range(2)]); batches(box)",
    "batches(box); print(box.norm)",
    "if epoch > 5:\n    print(box.norm)\n    continue\nbatches(box)",
    "if not run.replaying:\n    print(box.norm)\nbatches(box)",
    "batches(box, **dict(rate=2))",
    "for _ in enumerate(loop(*[range(2)], **dict(save_every=1))):\n    box.weights += 1",
]
READ_THE_WEIGHTS = [
    "box.weights.sum()",
    "box.weights[0] + 1",
    "print(box.norm)",
    "print(vars(box))",
    "print(f'{box.__dict__}')",
    "peek()",
    "(lambda: peek())()",
    "list(map(lambda _: peek(), [0]))",
    "sum(peek() for _ in [0])",
    "[box.norm for _ in [0]]",
    "{name: it for name, it in locals().items()}",
    "eval('box.norm')",
    "getattr(box, 'no' + str('rm'))",
    "other = box if epoch else None\nif other:\n    print(other.norm)",
    "holder = {}\nholder['it'] = box\nprint(holder['it'].norm)",
    "first, second = box, 1\nprint(first.norm)",
    "for it in (box, box):\n    print(it.norm)",
    "try:\n    int('x')\nexcept ValueError:\n    print(box.norm)",
    "try:\n    with contextlib.nullcontext():\n        int('x')\nexcept ValueError:\n    print(box.norm)",
    "if run.replaying:\n    print(box.norm)",
    "own_decorator(peek)()",
    "box.hooks.append(lambda it: it.norm)\nfor hook in box.hooks:\n    hook(box)",
    "match box:\n    case Box(norm=5):\n        pass",
]


def is_copied(body, at_module_level):
    source = SCRIPT.replace("{body}", textwrap.indent(body, " " * 12))
    source = source.replace("def main(box):", "if True:") if at_module_level else f"{source}\nmain(box)"
    exec(source, {"__name__": "script", "np": np})
    store = resumable.Store("run")
    (checkpoint,) = (it for it in map(store.read, store.names()) if [loop.index for loop in it.progress] == [1, 1])
    return any(it.path.endswith("weights") and it.whole for it in checkpoint.ranks[0].loops[0].start.nodes)


@pytest.mark.parametrize("at_module_level", [False, True])
@pytest.mark.parametrize("body", READ_NOTHING)
def test_code_that_reads_no_weights_gets_no_copy(body, at_module_level):
    assert not is_copied(body, at_module_level)


@pytest.mark.parametrize("at_module_level", [False, True])
@pytest.mark.parametrize("above", READ_THE_WEIGHTS)
def test_code_that_reads_the_weights_gets_a_copy(above, at_module_level, caplog):
    assert is_copied(f"{above}\nbatches(box)", at_module_level)
    assert "cannot tell" not in caplog.text


def test_code_that_is_too_long_to_follow_gets_a_copy(monkeypatch, caplog):
    monkeypatch.setattr(reads, "MAX_STEPS", 3)
    assert is_copied("batches(box)", at_module_level=False)
    assert "cannot tell what main reads" in caplog.text


@pytest.mark.parametrize("module", [dataclasses, functools, logging])
def test_this_pythons_instructions_keep_the_stack_in_bounds(module):
    for code in nested_code(compile(inspect.getsource(module), "module", "exec")):
        if not code.co_flags & inspect.CO_GENERATOR:
            running = interpreter.Interpreter(reads._World(), code, {}, dict.fromkeys(code.co_varnames, values.UNKNOWN))
            running.run()
            assert max(len(state.stack) for state in running._states.values()) <= code.co_stacksize + 2, code


def test_a_key_that_is_not_known_may_be_any_even_if_none_is_one():
    assert values.item(values.Known({None: "a", "x": "b"}), values.UNKNOWN) == {values.Known("a"), values.Known("b")}
