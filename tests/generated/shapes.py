"""Lays a draft out as a script: its loops, the functions around them, and its imports."""

import ast

from generated.draft import fill, under

PREAMBLE = """
    EPOCHS, STEPS = $epochs, $steps
    results = {}


    def record(name, reading):
        results[name] = zlib.crc32(repr(reading).encode(), results.get(name, 0))


    def report(step):
        print('step', step, flush=True)
        if os.environ.get('PAUSE_AT') == str(step):
            time.sleep(600)
"""
_MODULES = """argparse array collections copy dataclasses enum functools heapq io itertools os queue random time types
    pathlib zlib gymnasium torch torch_ema torchmetrics resumable helpers"""
IMPORTS = {name: f"import {name}" for name in _MODULES.split()} | {
    "Fraction": "from fractions import Fraction",
    "real_tqdm": "from tqdm import tqdm as real_tqdm",
    "tqdm": "from resumable import tqdm",
    "trange": "from resumable import trange",
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "SGDRegressor": "from sklearn.linear_model import SGDRegressor",
    "StandardScaler": "from sklearn.preprocessing import StandardScaler",
    "nn": "from torch import nn",
    "prune": "from torch.nn.utils import prune",
    "DataLoader": "from torch.utils.data import DataLoader",
    "TensorDataset": "from torch.utils.data import TensorDataset",
}


def _join(*blocks):
    return "\n".join(filter(None, blocks))


def _names(code):
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _assigned(code):
    """Leaves out the variables of comprehensions, which have a scope of their own."""
    nodes = list(ast.walk(ast.parse(code)))
    private = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in private]
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def module_source(*blocks):
    """The blocks, once each, under the imports that they need."""
    code = "\n\n\n".join(dict.fromkeys(filter(None, blocks)))
    used = _names(code)
    return _join(*(line for name, line in IMPORTS.items() if name in used)) + f"\n\n{code}\n"


class Layout:
    """The parts that every shape is made of. `options` is the code of the run's arguments.

    `imported_parts` is a statement that takes the place of the draft's `parts`.
    """

    def __init__(self, draft, options, save_every, spelling, imported_parts=""):
        self.draft, self.options, self._save_every, self._spelling = draft, options, save_every, spelling
        self._parts = [imported_parts] if imported_parts else draft.parts
        self.set_up = _join(*draft.set_up)
        self.variables = _assigned(self.set_up) - draft.global_names
        self.above = _join(*draft.above) and _join("step, value = epoch * STEPS, 1 / (epoch + 2)", *draft.above)
        self.below = _join(
            "step, value = (epoch + 1) * STEPS - 1, total / STEPS", "record('loss', value)", *draft.below
        )
        self.ending = _join(*draft.ending, "for name in sorted(results):\n    print('result:', name, results[name])")

    def _train_loop(self, *body):
        spelling = self._spelling
        bar = spelling.over(self.draft.source, "train", self._save_every)
        if spelling.naming:
            return spelling.around(bar, self._for_each("bar", *body, spelling.each_step))
        return self._for_each(bar, *body)

    def _for_each(self, items, *body):
        items = self.draft.wrapper.format(items)
        if self.draft.target:
            return under(f"for position, {self.draft.target} in enumerate({items}):", *body)
        return under(f"for position in {items}:", *body)

    def only_loop(self):
        loop = self._train_loop(
            "epoch, step = position // STEPS, position",
            under("if step % STEPS == 0:", "total = 0.0", self.above),
            *self.draft.each_step,
            "total += value",
            under("if (step + 1) % STEPS == 0:", self.below),
            "report(step)",
        )
        return _join(self.draft.first_phase, loop)

    def inner_loop(self):
        body = ["step = epoch * STEPS + position", *self.draft.each_step, "total += value", self._report(0)]
        return _join("total = 0.0", self._train_loop(*body))

    def _report(self, earlier):
        return f"report(epoch * {self.draft.steps + self.draft.second_steps} + {earlier} + position)"

    def _second_loop(self):
        draft = self.draft
        header = f"for position in {self._spelling.over(f'range({draft.second_steps})', 'second', 1)}:"
        body = ["step, value = (epoch + 1) * STEPS - 1, 0.5", *draft.second_body, self._report(draft.steps)]
        return _join(*draft.between, under(header, *body)) if draft.second_steps else ""

    def epoch_loop(self, inner):
        header = f"for epoch in {self._spelling.over('range(EPOCHS)', 'epoch')}:"
        return _join(self.draft.first_phase, under(header, self.above, inner, self._second_loop(), self.below))

    def loops(self):
        return self.only_loop() if self.draft.is_one_loop else self.epoch_loop(self.inner_loop())

    def in_run(self, loops):
        return under(f"with resumable.Run({self.options}):", loops)

    def function(self, header, *blocks):
        shared = sorted(_assigned(_join(*blocks)) & self.draft.global_names)
        return under(header, shared and f"global {', '.join(shared)}", *blocks)

    def script(self, *blocks):
        draft = self.draft
        seeds = ["random.seed(0)", "np.random.seed(0)"]
        if _names(_join(*draft.parts, *draft.definitions, *draft.other_module, *blocks)) & {
            "torch",
            "nn",
            "DataLoader",
        }:
            seeds.append("torch.manual_seed(0)")
        preamble = fill(PREAMBLE, epochs=draft.epochs, steps=draft.steps)
        return module_source(preamble, *self._parts, *draft.definitions, _join(*seeds), *blocks)


def at_module_level(layout):
    return layout.script(_join(layout.set_up, layout.in_run(layout.loops()), layout.ending))


def in_main(layout):
    main = layout.function("def main():", layout.set_up, layout.in_run(layout.loops()), layout.ending)
    return layout.script(main, "main()")


def under_the_decorator(layout):
    header = f"@resumable.checkpointed({layout.options})\ndef main():"
    return layout.script(layout.function(header, layout.set_up, layout.loops(), layout.ending), "main()")


def with_an_epoch_function(layout):
    inner = layout.inner_loop()
    call = f"train_epoch({', '.join(['epoch', *sorted(_names(inner) & layout.variables)])})"
    returned = ", ".join(["total", *sorted(_assigned(inner) & layout.variables)])
    loops = layout.in_run(layout.epoch_loop(f"{returned} = {call}"))
    return layout.script(
        layout.function(f"def {call}:", inner, f"return {returned}"),
        layout.function("def main():", layout.set_up, loops, layout.ending),
        "main()",
    )


class _OntoSelf(ast.NodeTransformer):
    def __init__(self, names):
        self._names = names

    def visit_Name(self, node):
        return ast.Attribute(ast.Name("self"), node.id) if node.id in self._names else node

    def visit_Lambda(self, node):
        own = {argument.arg for argument in node.args.args}
        return _OntoSelf(self._names - own).generic_visit(node)


def in_a_trainer_class(layout):
    methods = [
        layout.function("def __init__(self):", layout.set_up),
        layout.function("def train_epoch(self, epoch):", layout.inner_loop(), "return total"),
        layout.function(
            "def fit(self):", layout.in_run(layout.epoch_loop("total = self.train_epoch(epoch)")), layout.ending
        ),
    ]
    trainer = _OntoSelf(layout.variables).visit(ast.parse(under("class Trainer:", *methods)))
    return layout.script(ast.unparse(trainer), "Trainer().fit()")


FOR_ONE_LOOP = [at_module_level, in_main, under_the_decorator]
FOR_TWO_LOOPS = [*FOR_ONE_LOOP, with_an_epoch_function, in_a_trainer_class]
