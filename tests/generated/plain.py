"""Takes the library out of a script, and writes its loops as people do who have never heard of it."""

import ast

from generated.draft import counting_generator, fill

FOREVER = """
    def forever(items):
        while True:
            yield from items
"""
HANDED_ON = counting_generator("handed_on", "handed")
#: By label. `BODY` stands for the loop's statements, and `$feed` is a variable of its own.
FORMS = {
    "for": "for $target in $items:\n    BODY",
    "for over a generator": "for $target in handed_on($items):\n    BODY",
    "for over a generator expression": "for $target in (item for item in $items):\n    BODY",
    "while True": """
        $feed = iter($items)
        while True:
            try:
                $target = next($feed)
            except StopIteration:
                break
            BODY
        """,
    "while a generator gives": """
        $feed = handed_on($items)
        while (${feed}_item := next($feed, None)) is not None:
            $target = ${feed}_item
            BODY
        """,
}
COUNTING = {"counting while": "$target = 0\nwhile $target < $count:\n    BODY\n    $target += 1"}
OPTIONS = "'run', every=0, background=False"
_WRAPPERS = ("resumable.loop", "tqdm", "trange")
_STAND_INS = {"resumable.cycle": "forever", "resumable.LogFile": "str"}


class Unwrapper(ast.NodeTransformer):
    def __init__(self, rng, keeps_the_decorator):
        self._rng, self._keeps_the_decorator = rng, keeps_the_decorator
        self.labels = []

    def source(self, wrapped):
        tree = self.visit(ast.parse(wrapped))
        return f"{fill(FOREVER)}\n\n\n{HANDED_ON}\n\n\n{ast.unparse(tree)}\n"

    def visit_Import(self, node):
        return None if node.names[0].name == "resumable" and not self._keeps_the_decorator else node

    def visit_ImportFrom(self, node):
        node.module = "tqdm" if node.module == "resumable" else node.module
        return node

    def visit_FunctionDef(self, node):
        if any("resumable.checkpointed" in ast.unparse(it) for it in node.decorator_list):
            node.decorator_list = [_expression(f"resumable.checkpointed({OPTIONS})")] * self._keeps_the_decorator
        return self.generic_visit(node)

    def visit_With(self, node):
        self.generic_visit(node)
        return node.body if ast.unparse(node.items[0]).startswith("resumable.Run") else node

    def visit_Call(self, node):
        self.generic_visit(node)
        called = ast.unparse(node.func)
        if called == "resumable.loop":
            return node.args[0]
        if called in _STAND_INS:
            node.func = ast.Name(_STAND_INS[called])
        node.keywords = [it for it in node.keywords if it.arg != "save_every"]
        return node

    def visit_For(self, node):
        names = {ast.unparse(it) for it in ast.walk(node.iter)}
        self.generic_visit(node)
        if names.isdisjoint([*_WRAPPERS, "bar"]):
            return node
        items = ast.unparse(node.iter)
        counts = items.startswith("range(")
        label = self._rng.choice([*FORMS, *list(COUNTING) * 2 * counts])
        self.labels.append(label)
        words = {"target": ast.unparse(node.target), "items": items, "count": items.removeprefix("range")}
        statements = ast.parse(fill((FORMS | COUNTING)[label], feed=f"feed{len(self.labels)}", **words)).body
        body = statements[-1].body
        place = [ast.unparse(it) for it in body].index("BODY")
        body[place : place + 1] = node.body
        return statements


def without_the_library(source):
    """For a module that has no loop of the trainer's."""
    return Unwrapper(None, False).source(source) if "import resumable" in source else source


def _expression(code):
    return ast.parse(code, mode="eval").body
