"""State and data that go round. A lap is so short that most kills come after the first."""

from generated.holders import Holder
from generated.learners import BATCHES
from generated.loops import Data

RESHUFFLED = """
    class Reshuffled:
        def __init__(self, items):
            self.items, self.rng = list(items), random.Random(1)

        def __iter__(self):
            self.rng.shuffle(self.items)
            return iter(self.items)
"""
RING = """
    class Ring:
        def __init__(self, size):
            self.rows, self.added = np.zeros((3, size)), 0

        def add(self, value):
            self.rows[self.added % 3] += value
            self.added += 1
"""
RESTARTING = """
    class Restarting:
        def __init__(self, items):
            self.items, self.iterator = items, iter(items)

        def __next__(self):
            try:
                return next(self.iterator)
            except StopIteration:
                self.iterator = iter(self.items)
                return next(self.iterator)
"""


def _endless(label, make, definitions=""):
    return Holder(label, make, "next($x)", "next($x)", definitions=definitions)


HOLDERS = [
    _endless("short itertools.cycle", "itertools.cycle(range(3))"),
    _endless("itertools.cycle of a shuffled list", "itertools.cycle(random.sample(range(99), 3))"),
    _endless("itertools.cycle of a chain", "itertools.cycle(itertools.chain('ab', [0.5]))"),
    _endless("zip of two cycles", "zip(itertools.cycle('abc'), itertools.cycle([1, 2]))"),
    _endless("slice of a cycle", "itertools.islice(itertools.cycle([1, 2, 3]), 1, None, 2)"),
    _endless("chain of a repeated list", "itertools.chain.from_iterable(itertools.repeat([1, 2, 3]))"),
    _endless("resumable.cycle of a list", "resumable.cycle([1, 2, 3])"),
    _endless("resumable.cycle that shuffles each lap", "resumable.cycle(Reshuffled(range(3)))", RESHUFFLED),
    _endless("iterator that is made again at its end", "Restarting([1, 2, 3])", RESTARTING),
    Holder(
        "cycle of lists that change",
        "itertools.cycle([[0.0], [1.0], [2.0]])",
        "next($x).append(value)",
        "next($x)",
    ),
    Holder("ring buffer", "Ring($n)", "$x.add(value)", "$x.rows.tobytes()", definitions=RING, thresholds=(2730,)),
    Holder(
        "list that is overwritten in turn",
        "[]",
        "$x[step % 3 : step % 3 + 1] = [{'loss': value, 'before': $x[step % 3 :][:1]}]",
    ),
    Holder("full deque", "collections.deque([0.0], maxlen=3)", "$x.append($x[0] + $x[-1] + value)"),
    Holder("deque that rotates", "collections.deque('abc')", "$x.rotate()"),
]
TORCH_HOLDERS = [
    Holder(
        "resumable.cycle of a loader",
        "resumable.cycle(DataLoader(range(6), batch_size=2, shuffle=True))",
        "next($x)",
        "next($x).tolist()",
        weight=4,
    ),
]


def _data(label, endless, definitions=()):
    """Each epoch takes its batches from one endless stream, whose laps are shorter than an epoch."""
    set_up = f"{BATCHES}\nendless = {endless}"
    return [
        Data(f"slice of {label}", "itertools.islice(endless, len(batches))", definitions, set_up),
        Data(f"list drawn from {label}", "[next(endless) for _ in batches]", definitions, set_up),
    ]


DATA = [
    *_data("an itertools.cycle", "itertools.cycle(batches[:2])"),
    *_data("a resumable.cycle", "resumable.cycle(batches[:2])"),
    *_data("a resumable.cycle that shuffles", "resumable.cycle(Reshuffled(batches[:2]))", (RESHUFFLED,)),
]
