"""Data that has to be replayed, wrappers around loops, and code above and between the inner loops."""

from dataclasses import dataclass

from generated.draft import counting_generator, fill
from generated.learners import BATCHES

#: By whether the learner is PyTorch's. `draw` shares its generator with the step.
WORDS = {
    False: {
        "draw": "int(np.random.randint(n))",
        "probe": "float(np.abs(weights).sum())",
        "decay": "weights *= 0.99",
        "warm": "optimizer.step(weights, np.random.randn(len(weights)))",
        "score": "float(np.abs(weights).sum()) + np.random.rand()",
    },
    True: {
        "draw": "int(torch.randint(n, ()))",
        "probe": "sum(float(p.detach().abs().sum()) for p in model.parameters())",
        "decay": "model.prompts.data.mul_(0.99)",
        "warm": "model(jitter(inputs[:4])).sum().backward()\n    optimizer.step()",
        "score": "float(model(inputs[:4]).detach().sum())",
    },
}
DRAW = "def draw(n):\n    return $draw"
LAZILY = """
    def lazily(items):
        pool = list(items)
        while pool:
            yield pool.pop(draw(len(pool)))
"""
MIXED = """
    def mixed(*sources):
        streams = [iter(source) for source in sources]
        while streams:
            stream = streams[draw(len(streams))]
            item = next(stream, None)
            if item is None:
                streams.remove(stream)
            else:
                yield item
"""
BUFFERED = """
    class Buffered:
        def __init__(self, items, rng):
            self.items, self.rng = items, rng

        def __iter__(self):
            held = []
            for item in self.items:
                held.append(item)
                if len(held) > 2:
                    yield held.pop(self.rng.randrange(3))
            yield from held
"""
RANKED = """
    def ranked(items, number):
        return [items[i] for i in sorted(range(len(items)), key=lambda i: number * 1e4 * (i + 1) % 1)]
"""
REFILLED = "def refilled(backlog, items):\n    backlog[:] = items[:2]\n    return backlog"
STEERED = """
    def steered(items, wheel):
        pool = list(items)
        while pool:
            yield pool.pop(wheel[0] % len(pool))
"""
SAMPLER = """
    class Lazy(torch.utils.data.Sampler):
        def __init__(self, size):
            self.size = size

        def __iter__(self):
            return lazily(range(self.size))

        def __len__(self):
            return self.size
"""
HALVES = "halves = [DataLoader(TensorDataset(inputs[a:b], targets[a:b]), 4, True) for a, b in ((0, 8), (8, None))]"
ROWS = "rows = TensorDataset(inputs, targets)"


@dataclass(frozen=True)
class Data:
    label: str
    source: str
    definitions: tuple = ()
    set_up: str = BATCHES
    each_step: str = ""
    #: No replay can follow it, so its loop must give up its save points.
    is_coarse: bool = False


def _by_priority(size):
    return Data(
        f"choice by {size} priorities",
        "[batches[i % len(batches)]"
        " for i in np.random.choice(len(priority), len(batches), p=priority / priority.sum())]",
        set_up=f"{BATCHES}\npriority = np.ones({size})",
        each_step="priority[step::7] *= 0.5",
    )


DATA = [
    Data("chain of lazy shuffles", "itertools.chain(lazily(batches[:2]), lazily(batches[2:]))", (DRAW, LAZILY)),
    Data("generator that draws as it goes", "lazily(batches)", (DRAW, LAZILY)),
    Data("mix of two streams", "mixed(batches[:2], lazily(batches[2:]))", (DRAW, LAZILY, MIXED)),
    Data(
        "shuffle buffer on a generator that the step shares",
        "Buffered(batches, shared)",
        (BUFFERED,),
        f"{BATCHES}\nshared = random.Random(1)",
        "record('shared', shared.random())",
    ),
    Data("list ranked by the weights", "ranked(batches, $probe)", (RANKED,)),
    *map(_by_priority, (8192, 8193, 3_000_000)),
    Data(
        "queue that grows",
        "refilled(backlog, batches)",
        (REFILLED,),
        f"{BATCHES}\nbacklog = []",
        "backlog.extend(batches[len(backlog) : len(backlog) + 1])",
    ),
    Data(
        "generator that the step steers",
        "steered(batches, wheel)",
        (STEERED,),
        f"{BATCHES}\nwheel = [0]",
        "wheel[0] += 1",
        True,
    ),
]
TORCH_DATA = [
    Data("chain of loaders", "itertools.chain(*halves)", (), HALVES),
    Data("mix of loaders", "mixed(*halves)", (DRAW, MIXED), HALVES),
    Data(
        "loader that samples by the loss",
        "DataLoader(rows, 4, sampler=torch.utils.data.WeightedRandomSampler("
        "(model(inputs) - targets).detach().abs(), len(rows)))",
        set_up=ROWS,
    ),
    *(
        Data(
            f"loader with a sampler that draws as it goes, and {workers} workers",
            "loader",
            (DRAW, LAZILY, SAMPLER),
            f"{ROWS}\nloader = DataLoader(rows, 4, sampler=Lazy(len(rows)), num_workers={workers})",
        )
        for workers in (0, 1)
    ),
]

LOGGED = counting_generator("logged", "logged")
#: By label: the code around a loop, and what it needs.
WRAPPERS = {"tqdm": ("real_tqdm({}, file=io.StringIO())", ""), "a generator that counts": ("logged({})", LOGGED)}

EXPORT = "pathlib.Path(f'$where-{epoch}.csv').write_text(repr($probe))"
#: Code that runs again on a resume, by label.
REPLAYED = {
    "an export of the weights": EXPORT,
    "a decay of the weights": "$decay",
    "a decay and then an export": f"$decay\n{EXPORT}",
    "an export of a score that draws": EXPORT.replace("$probe", "$score"),
    "an export in some epochs": f"if epoch % 2:\n    {EXPORT}",
}


def add_data(draft, rng, has_torch):
    """In place of the learner's own source."""
    choices = [it for it in DATA + TORCH_DATA * (3 * has_torch) if not (it.is_coarse and draft.is_one_loop)]
    use_data(draft, rng.choice(choices), has_torch)


def use_data(draft, data, has_torch):
    words = WORDS[has_torch]
    draft.definitions += [fill(code, **words) for code in data.definitions]
    draft.set_up.append(data.set_up)
    draft.each_step = [code for code in draft.each_step if code != "x, y = batches[position]"] + [data.each_step]
    draft.source, draft.target, draft.is_coarse = fill(data.source, **words), "(x, y)", data.is_coarse
    draft.labels[0] = f"over a {data.label}"


def add_wrapper(draft, rng):
    label = rng.choice(list(WRAPPERS))
    draft.wrapper, definition = WRAPPERS[label]
    draft.definitions.append(fill(definition))
    draft.labels.append(f"inside {label}")


def add_replayed_code(draft, rng, has_torch, where):
    label = rng.choice(list(REPLAYED))
    getattr(draft, where).append(fill(REPLAYED[label], where=where, **WORDS[has_torch]))
    draft.labels.append(f"{label}, {where} the inner loops")


def add_first_phase(draft, has_torch):
    draft.first_phase = fill("for _ in range(2):\n    $warm", **WORDS[has_torch])
    draft.labels.append("a first phase")


def add_second_loop(draft, rng, has_torch):
    """Its steps are reported too, so that kills fall in it."""
    trains, draft.second_steps = rng.random() < 0.5, rng.randint(2, 3)
    validation = [fill("record('validation', $score)", **WORDS[has_torch])]
    draft.second_body = ["x, y = inputs[:4] * (position + 1), targets[:4]", *draft.each_step] if trains else validation
    draft.labels.append("a second training loop" if trains else "a validation loop")
