"""What holds a piece of state, and how large it is."""

from dataclasses import dataclass

# Sizes at which a checkpointer may well change its method: rows or levels, items, and 64 KiB in several units.
ITEMS = (64, 1000)
BYTES, FLOAT32S, FLOAT64S = (65536,), (16384,), (8192,)


@dataclass(frozen=True)
class Holder:
    """Code in which `$x` is the state, `$n` its size and `$name` the idiom's name.

    `make` and `read` are expressions; the `repr` of `read` goes into the result. `reset` takes the state back to
    its first content in place. `view` is another object over the same memory.
    """

    label: str
    make: str
    update: str
    read: str = "$x"
    reset: str = "$x = $make"
    view: str = "$x"
    close: str = ""
    definitions: str = ""
    thresholds: tuple[int, ...] = ()
    is_made_once: bool = False
    can_be_saved: bool = True
    #: A resume cannot make one, only fill the one that set-up or replayed code makes.
    must_be_made_again: bool = False
    weight: float = 1

    def choose_size(self, rng):
        if not self.thresholds or rng.random() < 0.35:
            return rng.randint(4, 9)
        threshold = rng.choice(self.thresholds)
        about_to_cross = threshold - rng.randint(2, 10)
        return rng.choice([about_to_cross, about_to_cross, threshold, threshold + 1, threshold * 5 // 4])


SCALARS = [
    Holder("int", "0", "$x += step + 1"),
    Holder("huge int", "1", "$x = $x * 1000003 + step"),
    Holder("float", "0.0", "$x = 0.9 * $x + value"),
    Holder("best so far", "float('inf')", "$x = min($x, value + step)"),
    Holder("flag", "False", "$x = not $x"),
    Holder("complex", "1j", "$x = $x * (0.6 + 0.8j) + value"),
    Holder("fraction", "Fraction(0)", "$x += Fraction(1, step + 2)"),
    Holder("numpy scalar", "np.float32(0)", "$x += np.float32(value)"),
    Holder("text", "'.' * $n", "$x += f'{step}é'", thresholds=BYTES),
    Holder("bytes", "bytes($n)", "$x += bytes([step])", thresholds=BYTES),
    Holder("tuple", "tuple(range($n))", "$x += (value,)", thresholds=ITEMS),
    Holder(
        "enum",
        "Phase.WARM",
        "$x = Phase(($x.value + 1) % 3)",
        definitions="Phase = enum.Enum('Phase', ['WARM', 'MAIN', 'COOL'], start=0)",
    ),
]

TRANSITION = "Transition = collections.namedtuple('Transition', 'state action reward')"
TASK = """
    class Task:
        def __init__(self, number):
            self.number, self.visits = number, 0
"""

CONTAINERS = [
    Holder("list", "[0.0] * $n", "$x.append(value)", reset="del $x[$n:]", thresholds=ITEMS, weight=2),
    Holder("list by index", "[0] * $n", "$x[step * 7 % $n] += 1", reset="$x[:] = [0] * $n", thresholds=ITEMS),
    Holder("shuffled list", "[f'{i}.png' for i in range($n)]", "random.shuffle($x)", thresholds=ITEMS),
    Holder("mixed list", "[None, 1, 'a', 2.0] * ($n // 4)", "$x.insert(1, (step, [value]))", thresholds=ITEMS),
    Holder(
        "list of dicts",
        "[{'step': -i, 'loss': 0.0} for i in range($n)]",
        "$x[step % $n]['loss'] += value\n$x.append({'step': step, 'loss': value})",
        thresholds=ITEMS,
    ),
    Holder("grid", "[[0] * 4 for _ in range($n)]", "$x[step % $n][step % 4] += 1", thresholds=(64, 250)),
    Holder("one row many times", "[[0, 0]] * $n", "$x[step % $n][0] += 1", thresholds=ITEMS),
    Holder("dict", "{f'k{i}': i for i in range($n)}", "$x[f'step{step}'] = value", thresholds=ITEMS, weight=2),
    Holder(
        "dict that turns over",
        "dict.fromkeys(range($n), 0)",
        "$x[-step - 1] = $x.pop(next(iter($x))) + 1",
        thresholds=ITEMS,
    ),
    Holder(
        "table with tuple keys",
        "{(i, 'left'): 0.0 for i in range($n)}",
        "$x[step % 3, 'right'] = $x.get((step % 3, 'right'), 0.0) + value",
        thresholds=ITEMS,
    ),
    Holder(
        "vast dict",
        "dict.fromkeys(range($n), 0)",
        "$x[-step - 1] = value",
        "(len($x), sum($x.values()))",
        thresholds=(100_000,),
        weight=0.2,
    ),
    Holder(
        "dict with object keys",
        "{Task(i): 0.0 for i in range($n)}",
        """
        task = list($x)[step % $n]
        task.visits += 1
        $x[task] += value
        $x[Task(step)] = value
        """,
        "[(task.number, task.visits, score) for task, score in $x.items()]",
        definitions=TASK,
        thresholds=ITEMS,
    ),
    Holder(
        "OrderedDict",
        "collections.OrderedDict.fromkeys(range($n))",
        "$x.move_to_end(list($x)[step % 3])",
        thresholds=ITEMS,
    ),
    Holder("growing set", "set(range(0, 8 * $n, 8))", "$x.add(step * 1021 + 1)", "list($x)", thresholds=ITEMS),
    Holder(
        "set as a pool",
        "set(range(0, 24 * $n, 3))",
        "$x.difference_update(random.sample(list($x), len($x) // 8 + 1) if $x else [])",
        "list($x)",
        thresholds=(8, 125),
    ),
    Holder("set that is popped", "set(range($n))", "$x.add($x.pop() + 37)", "list($x)", thresholds=ITEMS),
    Holder("deque", "collections.deque(range($n), maxlen=$n + 5)", "$x.append(value)", thresholds=ITEMS),
    Holder(
        "Counter", "collections.Counter(range($n))", "$x[step * 5 % 7 - 3] += 1", "$x.most_common()", thresholds=ITEMS
    ),
    Holder("defaultdict", "collections.defaultdict(list)", "$x[step % 3].append(value)", reset="$x.clear()"),
    Holder(
        "defaultdict of a lambda",
        "collections.defaultdict(lambda: np.ones(2))",
        "$x[step // 3][step % 2] += value",
        "{key: row.tolist() for key, row in $x.items()}",
        reset="$x.clear()",
    ),
    Holder("heap", "[(float(i), i) for i in range($n)]", "heapq.heappush($x, (value, step))", thresholds=ITEMS),
    Holder(
        "namedtuple",
        "Transition([], 0, 0.0)",
        "$x.state.append(step)\n$x = $x._replace(reward=$x.reward + value)",
        definitions=TRANSITION,
    ),
    Holder(
        "replay buffer",
        "collections.deque((Transition(np.zeros(2), i, 0.0) for i in range($n)), maxlen=$n + 9)",
        "$x.append(Transition($x[-1].state + value, step, value))",
        "[(row.state.tolist(), row.action, row.reward) for row in $x]",
        definitions=TRANSITION,
        thresholds=(64, 333, 1000),
    ),
    Holder("bytearray", "bytearray($n)", "$x.append(step + 1)", reset="del $x[$n:]", thresholds=(1000, *BYTES)),
    Holder("array.array", "array.array('d', [0.0] * $n)", "$x.append(value)", thresholds=(1000, *FLOAT64S)),
    Holder("StringIO", "io.StringIO()", "print(step, value, file=$x)", "$x.getvalue()"),
    Holder("BytesIO", "io.BytesIO(bytes($n))", "$x.write(bytes([step + 1]))", "$x.getvalue()", thresholds=BYTES),
    Holder(
        "Queue",
        "queue.Queue()",
        "$x.put(value)\nif $x.qsize() > 4:\n    $x.get()",
        "list($x.queue)",
    ),
    Holder("PriorityQueue", "queue.PriorityQueue()", "$x.put((value, step))", "list($x.queue)", weight=0.5),
]

ITERATORS = [
    Holder("itertools.count", "itertools.count(1)", "next($x)", "next($x)"),
    Holder("itertools.cycle", "itertools.cycle(range(97))", "next($x)", "next($x)"),
    Holder("itertools.chain", "itertools.chain(range(9), [0.5] * 3, range(500))", "next($x)", "next($x)"),
    Holder("itertools.product", "itertools.product(range(30), 'abcdefg')", "next($x)", "next($x)"),
    Holder("list iterator", "iter(list(range(200 + $n)))", "next($x)", "next($x)", thresholds=(800,)),
    Holder("zip of iterators", "zip(range(500), reversed(range(500)))", "next($x)", "next($x)"),
]

ARRAYS = [
    Holder(
        "array",
        "np.zeros($n)",
        "$x[step * 7 % $n] += value",
        "$x.tobytes()",
        reset="$x[:] = 0",
        view="$x[::-1]",
        thresholds=FLOAT64S,
        weight=3,
    ),
    Holder("rebound array", "np.ones($n, np.float32)", "$x = 0.9 * $x + value", "$x.tobytes()", thresholds=FLOAT32S),
    Holder("growing array", "np.zeros($n)", "$x = np.append($x, value)", "$x.tobytes()", thresholds=FLOAT64S),
    Holder(
        "Fortran matrix",
        "np.zeros(($n, 4), order='F')",
        "$x[step % $n] += value",
        "($x.strides, $x.tobytes())",
        reset="$x.fill(0)",
        view="$x.T[1:]",
        thresholds=(2048,),
    ),
    Holder(
        "shuffled array",
        "np.arange($n)",
        "np.random.shuffle($x)",
        "$x.tobytes()",
        "$x.sort()",
        "$x[:3]",
        thresholds=FLOAT64S,
    ),
    Holder(
        "structured array",
        "np.zeros($n, [('hits', 'i4'), ('loss', 'f4')])",
        "$x['hits'][step % $n] += 1",
        "$x.tobytes()",
        view="$x['hits']",
        thresholds=FLOAT64S,
    ),
    Holder("masked array", "np.ma.masked_all(40)", "$x[step] = value", "$x.tolist()", weight=0.5),
    Holder(
        "object array",
        "np.array([{'seen': []} for _ in range($n)])",
        "$x[step % $n]['seen'].append(value)",
        "$x.tolist()",
        thresholds=ITEMS,
    ),
    Holder(
        "list of arrays",
        "[np.zeros(3) for _ in range($n)]",
        "$x[step % $n] += value\n$x.append(np.full(3, value))",
        "np.stack($x).tobytes()",
        thresholds=ITEMS,
    ),
    Holder(
        "list of frames",
        "[np.zeros($n, np.uint8) for _ in range(64)]",
        "$x[step][0] += 1",
        "[int(frame[0]) for frame in $x]",
        thresholds=BYTES,
        weight=0.3,
    ),
    Holder(
        "array and its rows",
        "with_rows(np.zeros(($n, 2)))",
        "$x['rows'][step % $n][0] += value",
        "$x['whole'].tobytes()",
        definitions="def with_rows(whole):\n    return {'whole': whole, 'rows': list(whole)}",
        thresholds=ITEMS,
    ),
]

GENERATORS = [
    Holder("random.Random", "random.Random(1)", "$x.gauss(0, 1)", "$x.gauss(0, 1)", "$x.seed(1)"),
    Holder("RandomState", "np.random.RandomState(1)", "$x.randn()", "$x.randn()", "$x.seed(1)"),
    *(
        Holder(
            f"Generator on {bits}",
            f"np.random.Generator(np.random.{bits}(1))",
            "$x.integers(9, dtype=np.uint32)",
            "$x.random(dtype=np.float32)",
            weight=0.4,
        )
        for bits in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    ),
    Holder("bit generator", "np.random.PCG64(1)", "$x.random_raw()", "np.random.Generator($x).random()"),
    Holder("spawning generator", "np.random.default_rng(1)", "$x.spawn(1)", "$x.spawn(1)[0].random()"),
    Holder("SeedSequence", "np.random.SeedSequence(1)", "$x.spawn(2)", "$x.spawn(1)[0].generate_state(1).tolist()"),
    Holder(
        "spawned generators",
        "np.random.default_rng(1).spawn($n)",
        "$x[step % 3].random()\n$x.append($x[0].spawn(1)[0])",
        "($x[0].random(), $x[-1].random())",
        thresholds=(64,),
    ),
    Holder("bound draw", "random.Random(1).random", "$x()", "$x()"),
    Holder(
        "subclass of Random",
        "CountingRandom(1)",
        "$x.draw()",
        "$x.draw()",
        definitions="""
        class CountingRandom(random.Random):
            draws = 0

            def draw(self):
                self.draws += 1
                return self.random() / self.draws
        """,
    ),
]

OBJECTS = [
    Holder(
        "meter",
        "Meter()",
        "$x.update(value)",
        "($x.sum, $x.count)",
        "$x.reset()",
        definitions="""
        class Meter:
            def __init__(self):
                self.reset()

            def reset(self):
                self.sum, self.count = 0.0, 0

            def update(self, value):
                self.sum += value
                self.count += 1
        """,
    ),
    Holder(
        "callable object",
        "EarlyStopping()",
        "$x(value)",
        "vars($x)",
        definitions="""
        class EarlyStopping:
            def __call__(self, loss):
                self.best = min(loss, getattr(self, 'best', loss))
                self.waited = getattr(self, 'waited', 0) + 1
        """,
    ),
    Holder(
        "agents with lambdas",
        "[Agent(i) for i in range($n)]",
        "for agent in $x[step % 2 :: 2]:\n    agent.wealth = agent.policy(agent.wealth)",
        "[agent.wealth for agent in $x]",
        definitions="""
        class Agent:
            def __init__(self, rate):
                self.wealth, self.policy = 0.0, lambda wealth: 0.5 * wealth + rate + 1
        """,
        thresholds=ITEMS,
    ),
    Holder(
        "population of dataclasses",
        "[Member(np.zeros(2)) for _ in range($n)]",
        "$x.append(Member($x[-1].genes + value, -value))\n$x.sort(key=lambda member: member.fitness)",
        "[(member.genes.tolist(), member.fitness) for member in $x]",
        definitions="""
        @dataclasses.dataclass(frozen=True)
        class Member:
            genes: np.ndarray
            fitness: float = 0.0
        """,
        thresholds=ITEMS,
    ),
    Holder(
        "tasks in a list and an index",
        "indexed([Task(i) for i in range($n)])",
        "$x[0][step % $n].visits += 1",
        "[task.visits for task in $x[1].values()]",
        definitions=TASK
        + """
    def indexed(tasks):
        return tasks, {task.number: task for task in tasks}
        """,
        thresholds=ITEMS,
    ),
    Holder(
        "linked list",
        "functools.reduce(Link, range($n), None)",
        "$x = Link($x, value)",
        "$x.values()",
        definitions="""
        class Link:
            def __init__(self, before, value):
                self.before, self.value = before, value

            def values(self):
                link, found = self, []
                while link is not None:
                    found.append(link.value)
                    link = link.before
                return found
        """,
        thresholds=ITEMS,
    ),
    Holder(
        "search tree with parents",
        "SearchNode(None)",
        "$x.expand(step).back_up(value)",
        "$x.totals()",
        definitions="""
        class SearchNode:
            def __init__(self, parent):
                self.parent, self.children, self.total = parent, {}, 0.0

            def expand(self, path):
                if path % 2 in self.children:
                    return self.children[path % 2].expand(path // 2)
                return self.children.setdefault(path % 2, SearchNode(self))

            def back_up(self, reward):
                self.total += reward
                if self.parent:
                    self.parent.back_up(reward)

            def totals(self):
                return self.total, [child.totals() for child in self.children.values()]
        """,
    ),
    Holder("dict that holds itself", "{}", "$x.setdefault('root', $x)['root'][step] = value", reset="$x.clear()"),
    Holder(
        "attribute dict",
        "AttrDict(total=0.0)",
        "$x.total += value",
        definitions="""
        class AttrDict(dict):
            def __init__(self, **items):
                super().__init__(**items)
                self.__dict__ = self
        """,
    ),
    Holder(
        "list of closures",
        "[]",
        "$x.append(scaled_by(value))",
        "[scale(2.0) for scale in $x]",
        "$x.clear()",
        definitions="def scaled_by(factor):\n    return lambda number: factor * number",
    ),
    Holder(
        "lru_cache of draws",
        "functools.lru_cache(maxsize=None)(lambda key: random.random())",
        "$x(step % 5)",
        "$x(0)",
        "$x.cache_clear()",
        weight=0.5,
    ),
    Holder(
        "cached_property",
        "Projection()",
        "$x.total += $x.direction",
        "$x.total",
        definitions="""
        class Projection:
            total = 0.0

            @functools.cached_property
            def direction(self):
                return random.random()
        """,
    ),
]

FILES = [
    *(
        Holder(
            label, f"open('$name.csv', {mode})", update, "$x.name", close="$x.close()", is_made_once=True, weight=0.5
        )
        for label, mode, update in [
            ("file opened to write", "'w'", "$x.write(f'{step},{value}\\n')"),
            ("file opened to append", "'a'", "print(step, value, file=$x, flush=True)"),
        ]
    ),
    Holder(
        "LogFile",
        "resumable.LogFile('$name.csv')",
        "with open($x, 'a') as file:\n    print(step, value, file=file)",
        "os.path.basename($x)",
        is_made_once=True,
    ),
]

LIBRARIES = [
    Holder(
        "DataFrame filled in",
        "pd.DataFrame({'loss': np.zeros($n), 'tag': 'none'})",
        "$x.loc[step % $n] = [value, f'step {step}']",
        "$x.to_dict('list')",
        thresholds=ITEMS,
    ),
    Holder(
        "growing DataFrame",
        "pd.DataFrame({'step': [-1], 'loss': [0.0]})",
        "$x = pd.concat([$x, pd.DataFrame({'step': [step], 'loss': [value]})], ignore_index=True)",
        "($x.to_dict(), $x.dtypes.tolist())",
    ),
    Holder("Series", "pd.Series({'start': 0.0})", "$x[f'step {step}'] = value", "$x.to_dict()"),
    Holder(
        "SGDRegressor",
        "SGDRegressor(random_state=0)",
        "$x.partial_fit([[value, 1.0], [0.5, step / 9]], [1.0, 0.0])",
        "$x.coef_.tolist() if hasattr($x, 'coef_') else None",
    ),
    Holder(
        "StandardScaler",
        "StandardScaler().fit([[0.0], [1.0]])",
        "$x.partial_fit([[value]])",
        "$x.transform([[1.0]]).tolist()",
    ),
    Holder(
        "gymnasium environment",
        "started(gymnasium.wrappers.NormalizeReward(gymnasium.make('CartPole-v1', max_episode_steps=7)))",
        "if any($x.step($x.action_space.sample())[2:4]):\n    $x.reset()",
        "(np.array($x.unwrapped.state).tolist(), float($x.return_rms.var))",
        definitions="""
        def started(environment):
            environment.reset(seed=0)
            environment.action_space.seed(0)
            return environment
        """,
        weight=1.5,
    ),
]

TORCH = [
    Holder(
        "tensor",
        "torch.zeros($n)",
        "$x[step * 7 % $n] += value",
        "$x.numpy().tobytes()",
        reset="$x.zero_()",
        view="$x[::2]",
        thresholds=FLOAT32S,
        weight=2,
    ),
    Holder("tensor under an array", "torch.zeros(2, 3)", "$x.add_(value)", "$x.tolist()", view="$x.numpy()"),
    Holder(
        "growing tensor", "torch.zeros($n)", "$x = torch.cat([$x, torch.rand(1)])", "$x.tolist()", thresholds=FLOAT32S
    ),
    Holder("bfloat16 tensor", "torch.ones(3, dtype=torch.bfloat16)", "$x.add_(value)", "($x.dtype, $x.tolist())"),
    Holder(
        "pending gradient",
        "torch.ones(3, requires_grad=True)",
        "($x * value).sum().backward()",
        "None if $x.grad is None else $x.grad.tolist()",
        "$x.grad = None",
    ),
    Holder(
        "list of tensors",
        "[torch.zeros(2) for _ in range($n)]",
        "$x.append($x[-1] + value)",
        "torch.stack($x).tolist()",
        thresholds=ITEMS,
    ),
    Holder(
        "torch.Generator",
        "torch.Generator().manual_seed(1)",
        "torch.randn(1, generator=$x)",
        "torch.randn(1, generator=$x).item()",
        "$x.manual_seed(1)",
    ),
    Holder(
        "BatchNorm",
        "nn.BatchNorm1d(2)",
        "$x(torch.randn(4, 2))",
        "$x.running_mean.tolist()",
        "$x.reset_running_stats()",
    ),
    Holder(
        "second model with its optimizer",
        "Critic()",
        "$x.learn(value)",
        "$x.net.weight.tolist()",
        definitions="""
        class Critic:
            def __init__(self):
                self.net = nn.Linear(2, 1)
                self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
                self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda count: 1 / (count + 1))

            def learn(self, target):
                self.optimizer.zero_grad()
                (self.net(torch.ones(2)) - target).square().sum().backward()
                self.optimizer.step()
                self.scheduler.step()
        """,
    ),
    Holder(
        "torchmetrics metric",
        "torchmetrics.MeanMetric()",
        "$x.update(value)",
        "($x.mean_value.item(), $x.weight.item())",
        "$x.reset()",
    ),
]

LIVE_GENERATOR = Holder(
    "live generator",
    "noise()",
    "next($x)",
    "next($x)",
    definitions="""
    def noise():
        level = 0.0
        while True:
            level = 0.9 * level + random.random()
            yield level
    """,
)
LIVE_LOADER = Holder(
    "live loader iterator",
    "iter(DataLoader(range(500), batch_size=2, shuffle=True))",
    "next($x)",
    "next($x).tolist()",
)
SOURCELESS_GENERATOR = Holder(
    "generator without a source",
    "eval('(random.random() for _ in range(500))', {'random': random})",
    "next($x)",
    "next($x)",
    can_be_saved=False,
)
STREAMS = [LIVE_GENERATOR, SOURCELESS_GENERATOR]
LIVE = [
    LIVE_GENERATOR,
    Holder("generator expression", "(number * random.random() for number in range(500))", "next($x)", "next($x)"),
    Holder(
        "zip of a generator and a map",
        "zip(noise(), map(abs, range(-500, 0)))",
        "next($x)",
        "next($x)",
        definitions=LIVE_GENERATOR.definitions,
    ),
    Holder(
        "generator of generators",
        "in_laps(3)",
        "next($x)",
        "next($x)",
        definitions="""
        def in_laps(size):
            for lap in itertools.count():
                try:
                    yield from (lap + number for number in random.sample(range(9), size))
                finally:
                    size = 2 + lap % 3
        """,
    ),
]

WITHOUT_TORCH = SCALARS + CONTAINERS + ITERATORS + ARRAYS + GENERATORS + OBJECTS + FILES + LIBRARIES
