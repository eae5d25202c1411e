"""The types of Python and NumPy. A case is `make(rng, file_name)` and `use(value, rng)`, which changes and reads it."""

import array
import collections
import contextvars
import dataclasses
import functools
import io
import itertools
import operator
import random
import threading
import types
from pathlib import Path

import numpy as np

import resumable


def numbers(rng):
    return rng.sample(range(200), rng.randint(1, 9))


def filled(kind):
    return lambda rng, _: kind(numbers(rng))


def mapping(kind):
    return lambda rng, _: kind(dict.fromkeys(numbers(rng), 1))


# Objects


class Plain:
    def __init__(self, items):
        self.items, self.count = items, 0


class Slotted:
    __slots__ = ("count", "items")
    __init__ = Plain.__init__


@dataclasses.dataclass
class Record:
    items: list
    count: int = 0


class Complete(Plain):
    def state_dict(self):
        return {"items": self.items, "count": self.count}

    def load_state_dict(self, state):
        self.items, self.count = state["items"], state["count"]


class Forgetful(Plain):
    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


class Rebuilder:
    def __init__(self, items):
        self.load_state_dict({"items": items, "taken": 0})

    def _laps(self):
        while True:
            self.taken += 1
            yield self.items[self.taken % len(self.items)], self.taken

    def state_dict(self):
        return {"items": self.items, "taken": self.taken}

    def load_state_dict(self, state):
        self.items, self.taken = state["items"], state["taken"]
        self.stream = self._laps()


def use_object(value, rng):
    value.count += 1
    value.items.append(rng.random())
    return type(value).__name__, value.count, value.items


def use_two_names(names, rng):
    names[0].append(rng.random())
    return names[1]


def with_views(rng, _):
    whole = np.zeros((rng.randint(2, 5), 4))
    return [whole, whole[1:], whole.T[::-1]]


def use_views(views, rng):
    rng.choice(views)[0] += rng.random()
    return [view.tolist() for view in views]


OBJECTS = {
    "object": (filled(Plain), use_object),
    "object with slots": (filled(Slotted), use_object),
    "dataclass": (filled(Record), use_object),
    "SimpleNamespace": (filled(lambda items: types.SimpleNamespace(items=items, count=0)), use_object),
    "complete state_dict": (filled(Complete), use_object),
    "forgetful state_dict": (filled(Forgetful), use_object),
    "rebuilder": (filled(Rebuilder), lambda value, rng: next(value.stream)),
    "two names for one list": (filled(lambda items: [items, items]), use_two_names),
    "views of one array": (with_views, use_views),
}


# Containers


def use_sequence(items, rng):
    if items and rng.random() < 0.4:
        del items[rng.randrange(len(items))]
    else:
        items.append(rng.randrange(200))
    return items


def use_mapping(items, rng):
    if items and rng.random() < 0.4:
        del items[rng.choice(list(items))]
    else:
        items[rng.randrange(200)] = rng.randrange(9)
    return type(items).__name__, list(items.items())


def use_ordered(items, rng):
    if items:
        items.move_to_end(rng.choice(list(items)), last=rng.random() < 0.5)
    return use_mapping(items, rng)


def use_defaults(items, rng):
    items[rng.randrange(9)].append(rng.random())
    return items


def use_set(items, rng):
    if items and rng.random() < 0.4:
        return items.pop(), list(items)
    items.update(numbers(rng))
    return list(items)


def replacing(combine):
    """For what cannot change: the only item of a list."""

    def use(box, rng):
        box[0] = combine(box[0], type(box[0])(numbers(rng)))
        return type(box[0]).__name__, list(box[0])

    return use


CONTAINERS = {
    "list": (filled(list), use_sequence),
    "deque": (filled(collections.deque), use_sequence),
    "deque with a maxlen": (filled(lambda items: collections.deque(items, 3)), use_sequence),
    "bytearray": (filled(bytearray), use_sequence),
    "tuple": (filled(lambda items: [tuple(items)]), replacing(operator.add)),
    "set": (filled(set), use_set),
    "frozenset": (filled(lambda items: [frozenset(items)]), replacing(operator.xor)),
    "dict": (mapping(dict), use_mapping),
    "OrderedDict": (mapping(collections.OrderedDict), use_ordered),
    "Counter": (mapping(collections.Counter), use_mapping),
    "ChainMap": (mapping(collections.ChainMap), use_mapping),
    "defaultdict": (lambda *_: collections.defaultdict(list), use_defaults),
}


# What comes back whole


def use_buffer(buffer, rng):
    text = f"{rng.random()}\n"
    if rng.random() < 0.3:
        buffer.seek(rng.randint(0, buffer.tell()))
    buffer.write(text if isinstance(buffer, io.StringIO) else text.encode())
    return buffer.getvalue(), buffer.tell()


def tally(items, number, *, counts):
    items.append(number)
    counts["calls"] = counts.get("calls", 0) + 1
    return items, counts


def use_context(variable, rng):
    variable.set([*variable.get([]), rng.random()])
    return variable.get()


def use_local(local, rng):
    local.items = [*getattr(local, "items", []), rng.random()]
    return local.items


def cached(size):
    def make(rng, _):
        calls = []

        @functools.lru_cache(size)
        def numbered(key):
            calls.append(key)
            return len(calls)

        return numbered

    return make


WHOLE = {
    "StringIO": (lambda *_: io.StringIO(), use_buffer),
    "BytesIO": (lambda *_: io.BytesIO(), use_buffer),
    "array": (filled(functools.partial(array.array, "h")), use_sequence),
    "partial": (filled(lambda items: functools.partial(tally, items, counts={})), lambda call, rng: call(rng.random())),
    "context variable": (lambda _, name: contextvars.ContextVar(name), use_context),
    "thread-local variable": (lambda *_: threading.local(), use_local),
    "lru_cache": (cached(3), lambda function, rng: function(rng.randrange(5))),
    "lru_cache without a limit": (cached(None), lambda function, rng: function(rng.randrange(9))),
}


# Iterators


def take(iterator, rng):
    return next(iterator, "end")


def over(wrap):
    """An iterator that alone holds its data."""
    return filled(wrap), take


def use_growing(pair, rng):
    items, iterator = pair
    if rng.random() < 0.4:
        items.append(rng.randrange(200))
    return next(iterator, "end")


def over_growing(wrap, kind=list):
    """An iterator over a sequence that the loop adds to."""

    def make(rng, _):
        items = kind(numbers(rng))
        return [items, wrap(items)]

    return make, use_growing


class Indexed:
    def __init__(self, items):
        self.items = items

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


def as_text(items, offset):
    return "".join(chr(offset + item % 26) for item in items)


SEQUENCES = {
    "list": list,
    "tuple": tuple,
    "range": lambda items: range(items[0], items[0] + 2 * len(items), 2),
    "range of huge numbers": lambda items: range(1 << 70, (1 << 70) + len(items)),
    "str": lambda items: as_text(items, ord("a")),
    "str beyond ASCII": lambda items: as_text(items, ord("à")),
    "bytes": bytes,
    "bytearray": bytearray,
    "array": functools.partial(array.array, "h"),
    "NumPy array": np.array,
    "dict": dict.fromkeys,
    "dict's values": lambda items: dict(enumerate(items)).values(),
    "dict's items": lambda items: dict(enumerate(items)).items(),
}
OF_A_LIST = {
    "iter": iter,
    "reversed": reversed,
    "enumerate": lambda items: enumerate(items, 5),
    "zip": lambda items: zip(items, range(7)),
}
ITERTOOLS = {
    "chain": lambda items: itertools.chain(items, "ab", items),
    "chain.from_iterable": lambda items: itertools.chain.from_iterable([items, (), items]),
    "combinations": lambda items: itertools.combinations(items, 2),
    "count": lambda items: itertools.count(items[0], 0.1),
    "cycle": itertools.cycle,
    "islice": lambda items: itertools.islice(items, 1, 8, 2),
    "islice of a cycle": lambda items: itertools.islice(itertools.cycle(items), 2, 20),
    "permutations": lambda items: itertools.permutations(items, 2),
    "product": lambda items: itertools.product(items, "ab"),
    "repeat": lambda items: itertools.repeat(items, 7),
    "zip_longest": lambda items: itertools.zip_longest(items, "abcd", fillvalue=-1),
}


def _composed(outer, inner):
    return lambda items: outer(inner(items))


ITERATORS = {
    **{f"iter of {name}": over(_composed(iter, kind)) for name, kind in SEQUENCES.items()},
    **{f"reversed {name}": over(_composed(reversed, kind)) for name, kind in SEQUENCES.items()},
    **{f"iter of growing {name}": over_growing(iter, SEQUENCES[name]) for name in ("bytearray", "array")},
    **{f"{name} of a growing list": over_growing(wrap) for name, wrap in OF_A_LIST.items()},
    "iter of set": over(_composed(iter, set)),
    "enumerate": over(OF_A_LIST["enumerate"]),
    "zip": over(OF_A_LIST["zip"]),
    "resumable.cycle": over(resumable.cycle),
    **{f"itertools.{name}": over(wrap) for name, wrap in ITERTOOLS.items()},
    **{f"itertools.{name} of a growing list": over_growing(wrap) for name, wrap in ITERTOOLS.items()},
}


def is_odd(number):
    return number % 2 == 1


def _counted(wrap):
    """Over more items than a trainer takes."""
    return over(lambda items: wrap(list(range(items[0], 999))))


def _take_either(pair, rng):
    return next(rng.choice(pair))


#: The manual does not promise that these come back.
OTHER_ITERATORS = {
    "iter of deque": _counted(_composed(iter, collections.deque)),
    "reversed deque": _counted(_composed(reversed, collections.deque)),
    "iter of an own sequence": _counted(_composed(iter, Indexed)),
    "map": _counted(lambda items: map(abs, items)),
    "filter": _counted(lambda items: filter(is_odd, items)),
    "itertools.accumulate": _counted(itertools.accumulate),
    "itertools.combinations_with_replacement": _counted(lambda it: itertools.combinations_with_replacement(it, 2)),
    "itertools.compress": _counted(lambda items: itertools.compress(items, [1, 0] * 500)),
    "itertools.dropwhile": _counted(lambda items: itertools.dropwhile(is_odd, items)),
    "itertools.filterfalse": _counted(lambda items: itertools.filterfalse(is_odd, items)),
    "itertools.groupby": (_counted(itertools.groupby)[0], lambda groups, rng: next(groups)[0]),
    "itertools.pairwise": _counted(itertools.pairwise),
    "itertools.starmap": _counted(lambda items: itertools.starmap(operator.add, enumerate(items))),
    "itertools.takewhile": _counted(lambda items: itertools.takewhile(np.isfinite, items)),
    "itertools.tee": (_counted(itertools.tee)[0], _take_either),
}
if hasattr(itertools, "batched"):
    OTHER_ITERATORS["itertools.batched"] = _counted(lambda items: itertools.batched(items, 2))


# Random generators. Each draw leaves half of something cached.


def seeded(kind):
    return lambda rng, _: kind(rng.randrange(99))


def use_generator(generator, rng):
    return generator.random(dtype=np.float32), generator.spawn(1)[0].random()


GENERATORS = {
    "random.Random": (seeded(random.Random), lambda generator, _: generator.gauss(0, 1)),
    "RandomState": (seeded(np.random.RandomState), lambda generator, _: generator.randn()),
    "SeedSequence": (seeded(np.random.SeedSequence), lambda seeds, _: seeds.spawn(1)[0].generate_state(1)),
    "bit generator": (seeded(np.random.PCG64), lambda bits, _: bits.random_raw()),
    "global generators": (lambda *_: None, lambda *_: (random.gauss(0, 1), np.random.randn())),
    **{
        f"Generator on {bits.__name__}": (seeded(_composed(np.random.Generator, bits)), use_generator)
        for bits in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
    },
}


# Files


def opened(mode):
    return lambda _, name: open(name, mode)


def use_output(file, rng):
    line = f"{rng.random()}\n"
    file.write(line.encode() if "b" in file.mode else line)
    file.flush()
    return Path(file.name).read_text()


def opened_to_read(mode):
    def make(rng, name):
        Path(name).write_text("".join(f"é {number}\n" for number in numbers(rng)), encoding="utf-8")
        return open(name, mode, encoding=None if "b" in mode else "utf-8")

    return make


def use_log(log, rng):
    with open(log, "a") as file:
        print(rng.random(), file=file)
    return Path(log).read_text()


def use_memory_map(mapped, rng):
    mapped[rng.randrange(4)] += rng.random()
    mapped.flush()
    return mapped.tolist(), np.fromfile(mapped.filename).tolist()


FILES = {
    "file open to write": (opened("w"), use_output),
    "file open to append": (opened("a"), use_output),
    "binary file open to write": (opened("wb"), use_output),
    "file open to read": (opened_to_read("r"), lambda file, _: file.readline()),
    "binary file open to read": (opened_to_read("rb"), lambda file, _: file.read(3)),
    "LogFile": (lambda _, name: resumable.LogFile(name), use_log),
    "memory map": (lambda _, name: np.memmap(name, np.float64, "w+", shape=4), use_memory_map),
}

PROMISED = OBJECTS | CONTAINERS | WHOLE | ITERATORS | GENERATORS | FILES
CASES = PROMISED | OTHER_ITERATORS
#: These come back only if set-up code makes them.
ONLY_FROM_SET_UP = [*FILES, "resumable.cycle"]
