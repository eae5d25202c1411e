"""A generator that is rebuilt from its data goes on as the original does, and its way back in runs nothing."""

import gc
import importlib.util
import itertools
import operator
import random
import textwrap
import traceback
from pathlib import Path

import pytest

from resumable import ResumeError
from resumable._cpython.suspended import set_silent
from resumable._state.iterators import live
from resumable._state.iterators.reentry import NoWayIn

HEAD = """
import math
log = []

class Noting:
    def __init__(self, name): self.name = name
    def __enter__(self):
        log.append(("enter", self.name))
        return self.name
    def __exit__(self, kind, *_):
        log.append(("exit", self.name, kind))

def helper(count):
    for number in range(count):
        log.append(("helper", number))
        sent = yield number
        log.append(sent)
    return count + 1
"""
_modules = itertools.count()


def module_of(text):
    path = Path(f"generated_{next(_modules)}.py").absolute()
    path.write_text(HEAD + textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def rebuilt(value):
    """With every generator in it rebuilt too. The old ones are dropped in silence, as by a restore."""
    if type(value) in (list, tuple):
        return type(value)(map(rebuilt, value))
    if not live.is_live(value):
        return value
    data = live.as_data(value)
    made = live.rebuild([*data[:-1], rebuilt(data[-1])])
    if data[0] == "generator":
        set_silent(value, True)
        set_silent(made, False)
    return made


def trace(module, rebuilds):
    """All that it yields and does, if it is rebuilt so many times at every `yield`."""
    module.log.clear()
    generator = module.main(3)
    for number in itertools.count():
        for _ in range(rebuilds):
            generator = rebuilt(generator)
        try:
            module.log.append(("item", generator.send(number) if module.SENDS and number else next(generator)))
        except StopIteration as end:
            return [*module.log, end.value]


def random_block(dice, depth, in_loop):
    return [line for _ in range(dice.randint(1, 3)) for line in random_statement(dice, depth, in_loop)]


def random_statement(dice, depth, in_loop):
    def inside(is_loop=in_loop):
        return ["    " + line for line in random_block(dice, depth - 1, is_loop)]

    name, other = dice.choice("abc"), dice.choice("abc")
    test = f"({other} + len(log)) % {dice.randint(2, 3)}"
    simple = [
        f"{name} = ({other} * 3 + 1) % 11",
        f"log.append(({name}, {other}))",
        f"yield {name} + {other}",
        "yield",
        f"sent = yield {name}; log.append(sent)",
        f"{name} = yield from helper({other} % 3)",
        f"yield from (math.floor(x + {name}) for x in range(2) if x != {other})",
        f"yield [{name} + x for x in range(2)]",
        f"read = lambda: math.floor({name})",
        "log.append(read())",
        *([f"if {test}: break", f"if {test}: continue"] if in_loop else []),
    ]
    if depth == 0 or dice.random() < 0.4:
        return [dice.choice(simple)]
    counter = f"turns{depth}"
    return dice.choice(
        [
            lambda: [f"for {name} in range({dice.randint(0, 3)}):", *inside(True)],
            lambda: [f"for _, {name} in enumerate(helper(2)):", *inside(False)],
            lambda: [f"for {name} in map(abs, [1, -2]):", *inside(True), "else:", *inside()],
            lambda: [f"{counter} = 0", f"while ({counter} := {counter} + 1) < 3:", *inside(True), "else:", *inside()],
            lambda: [f"if {test}:", *inside(), f"elif {name} % 2:", *inside(), "else:", *inside()],
            lambda: ["try:", *inside(), "finally:", f"    log.append(('finally', {name}))"],
            lambda: [
                "try:",
                *inside(),
                f"    1 / ({test})",
                "except KeyError:",
                "    yield 'never'",
                dice.choice(["except ArithmeticError:", "except ArithmeticError as unused:", "except:"]),
                *inside(),
                "else:",
                *inside(),
            ],
            lambda: [f"with Noting({name}) as {other}, Noting({other} + 1):", *inside()],
            lambda: [
                f"match {test}:",
                "    case 0:",
                *("    " + line for line in inside()),
                "    case b:",
                "        yield b",
            ],
        ]
    )()


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_a_random_generator_goes_on_from_every_yield_twice_over(first):
    for seed in range(first, first + 50):
        dice = random.Random(seed)
        body = ["b = c = 1", "read = lambda: 0", *random_block(dice, 3, False), "yield a", "return b"]
        text = "def main(a):\n" + "".join(f"    {line}\n" for line in body)
        module = module_of(f"{text}SENDS = {'yield from (' not in text}")
        assert trace(module, 2) == trace(module, 0), text


CASES = {
    "a method with private names and super": """
        class Base:
            def item(self, number): return number * 2
        class Rows(Base):
            __offset = 5
            def __iter__(self):
                for __number in range(3):
                    yield super().item(__number) + self.__offset + len(Rows.__name__)
        def main(count): return iter(Rows())
        """,
    "recursion": """
        def main(depth):
            yield depth
            for _ in range(depth):
                yield from main(depth - 1)
        """,
    "globals and the variables around it": """
        def main(count):
            global total
            total = seen = 0
            def inner(*rest, step=2, **named):
                nonlocal seen
                global total
                del rest
                while seen < count:
                    seen, total = seen + 1, total + step
                    yield seen, total, named
            return inner(1, name="x")
        """,
    "two expressions in one line": """
        def main(count): return (y * 2 for y in (x + 1 for x in range(count)) for _ in (z for z in "ab"))
        """,
    "a decorated function": """
        def same(function): return function
        @same
        def main(count):
            '''Its text.'''
            items: list = yield count
            return (yield from helper(2))
        """,
}


@pytest.mark.parametrize("case", CASES)
def test_goes_on(case):
    module = module_of(textwrap.dedent(CASES[case]) + "SENDS = False")
    assert trace(module, 2) == trace(module, 0)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("print((yield))", "in the middle of an expression"),
        ("try: 1 / 0\n    except Exception: yield; raise", "`except` block that uses its error"),
        ("try: pass\n    finally: yield", "`finally`"),
        ("with __import__('threading').Lock(): yield", "cannot enter again"),
    ],
)
def test_is_refused_with_the_reason(line, reason):
    generator = module_of(f"def main():\n    {line}\n").main()
    next(generator)
    with pytest.raises(NoWayIn, match=reason):
        live.as_data(generator)


def test_a_source_that_was_edited_after_it_was_loaded_is_not_used():
    module = module_of("def main():\n    yield 1\n    yield 2\n")
    Path(module.__file__).write_text(HEAD + "def main():\n    yield 1\n    yield 3\n")
    with pytest.raises(NoWayIn, match="edited"):
        live.as_data(module.main())


def test_only_a_change_to_its_code_is_refused():
    generator = module_of("def main():\n    yield 1\n    yield 2\n").main()
    next(generator)
    tag, _, *rest = live.as_data(generator)
    commented = module_of("\n\ndef main():\n    '''Counts.'''\n    yield (1)  # first\n    yield 2\n")
    assert list(live.rebuild([tag, commented.main, *rest])) == [2]
    with pytest.raises(ResumeError, match="a generator of main, which has been changed"):
        live.rebuild([tag, module_of("def main():\n    yield 1\n    yield 3\n").main, *rest])


def test_an_error_shows_the_users_line_and_closing_cleans_up():
    module = module_of("def main():\n    with Noting(1):\n        yield 1\n        yield 1 / 0\n")
    failing, closed, dropped = module.main(), module.main(), module.main()
    for generator in (failing, closed, dropped):
        next(generator)
    module.log.clear()
    with pytest.raises(ZeroDivisionError) as error:
        next(rebuilt(failing))
    assert traceback.extract_tb(error.tb)[-1].line == "yield 1 / 0"
    rebuilt(closed).close()
    rebuilt(dropped)
    del failing, closed, dropped, generator
    gc.collect()
    assert [kind for _, _, kind in module.log] == [ZeroDivisionError, GeneratorExit, GeneratorExit]


def pairs():
    return iter([(2, 1), (3, 2), (1, 5), (2, 2)])


IN_C = {
    "accumulate": lambda: itertools.accumulate(range(5), max, initial=2),
    "chain": lambda: itertools.chain("ab", [], "cd"),
    "combinations": lambda: itertools.combinations("abcd", 2),
    "too few to combine": lambda: itertools.combinations("ab", 3),
    "combinations_with_replacement": lambda: itertools.combinations_with_replacement("abc", 2),
    "compress": lambda: itertools.compress("abcd", [1, 0, 1, 1]),
    "count": lambda: itertools.count(3),
    "count by halves": lambda: itertools.count(1, 0.5),
    "cycle": lambda: itertools.cycle("abc"),
    "dropwhile": lambda: itertools.dropwhile(bool, [1, 0, 2, 0]),
    "filter": lambda: filter(None, [1, 0, 2, 0]),
    "filterfalse": lambda: itertools.filterfalse(None, [1, 0, 2, 0]),
    "groupby": lambda: map(operator.itemgetter(0), itertools.groupby("aabbbca")),
    "islice": lambda: itertools.islice(range(20), 2, 15, 3),
    "map": lambda: map(pow, range(4), range(1, 9)),
    "pairwise": lambda: itertools.pairwise("abcd"),
    "permutations": lambda: itertools.permutations("abc", 2),
    "product": lambda: itertools.product("ab", range(3)),
    "an empty product": lambda: itertools.product("ab", ()),
    "repeat": lambda: itertools.repeat(None, 4),
    "starmap": lambda: itertools.starmap(pow, pairs()),
    "takewhile": lambda: itertools.takewhile(bool, [1, 2, 0, 3]),
    "zip_longest": lambda: itertools.zip_longest("a", "bcd", fillvalue="-"),
} | ({"batched": lambda: itertools.batched("abcde", 2)} if hasattr(itertools, "batched") else {})


@pytest.mark.parametrize("kind", IN_C)
def test_an_iterator_in_c_goes_on_from_every_item(kind):
    expected, iterator, found = IN_C[kind](), IN_C[kind](), []
    for _ in range(9):
        iterator = rebuilt(rebuilt(iterator))
        assert live.refill(iterator, live.as_data(iterator))
        found.append(next(iterator, "end"))
    assert found == [next(expected, "end") for _ in range(9)]


@pytest.mark.parametrize("kind", IN_C)
def test_forged_fields_are_refused_or_harmless(kind):
    forgeries = [-1, 0, 7, 2**62, True, None, (), (None,), ((),), ([],), ((1, 2, 3, 4, 5),), [], [9], [0, 9], [(), ()]]
    refused = 0
    for place, forgery in itertools.product(range(6), forgeries):
        iterator = IN_C[kind]()
        next(iterator, None)
        tag, name, fields = live.as_data(iterator)
        try:
            forged = live.rebuild([tag, name, [*fields[:place], forgery, *fields[place + 1 :]]])
            if forgery != 2**62:  # which is a long way to skip, or a large batch
                list(itertools.islice(forged, 12))
        except (ValueError, TypeError):
            refused += 1
    assert refused
