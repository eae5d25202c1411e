"""State in classes that have their own `load_state_dict`."""

from generated.draft import fill
from generated.holders import Holder

AVERAGE = """
    class $Class:
        def __init__(self):
            self.count, self.mean, self.recent = 0, np.zeros(2), []

        def update(self, value):
            self.count += 1
            self.mean += (value - self.mean) / self.count
            self.recent.append(value)

        def read(self):
            return self.count, self.mean.tolist(), self.recent[-3:]

        def state_dict(self):
            return $state

        def load_state_dict(self, state):
            $load
"""
WHOLE_STATE = "{'count': self.count, 'mean': self.mean, 'recent': self.recent}"
WHOLE_LOAD = "self.count, self.mean, self.recent = state['count'], state['mean'], state['recent']"


def _average(label, name, state, *load):
    """Its attributes hold all there is. So it can be saved, whatever its two methods do."""
    definitions = fill(AVERAGE, Class=name, state=state, load="\n        ".join(load))
    return Holder(label, f"{name}()", "$x.update(value)", "$x.read()", definitions=definitions)


PLAIN = [
    _average("class with a complete load", "Complete", WHOLE_STATE, WHOLE_LOAD),
    _average("class that loads its __dict__", "Wholesale", "self.__dict__", "self.__dict__.update(state)"),
    _average("class whose state_dict forgets", "Forgetful", "{'mean': self.mean}", "self.mean = state['mean']"),
    _average("class whose load forgets", "Careless", WHOLE_STATE, "self.count = state['count']"),
    _average(
        "class whose load starts afresh",
        "Afresh",
        "{'count': self.count}",
        "self.__init__()",
        "self.count = state['count']",
    ),
    _average("class whose load takes a step", "Eager", WHOLE_STATE, WHOLE_LOAD, "self.update(0.0)"),
    _average(
        "class whose load seeds the global generators",
        "Seeding",
        WHOLE_STATE,
        WHOLE_LOAD,
        "random.seed(self.count)",
        "np.random.seed(self.count)",
    ),
    _average(
        "class whose load empties the state",
        "Consuming",
        WHOLE_STATE,
        "for name in list(state):",
        "    setattr(self, name, state.pop(name))",
    ),
    _average(
        "class that saves and loads copies",
        "Copying",
        "copy.deepcopy(vars(self))",
        "vars(self).update(copy.deepcopy(state))",
    ),
    _average(
        "class that copies into its containers",
        "InPlace",
        "{'count': self.count, 'mean': self.mean.tolist(), 'recent': tuple(self.recent)}",
        "self.count = state['count']",
        "self.mean[:] = state['mean']",
        "self.recent[:] = state['recent']",
    ),
]


def _stream(label, name, definitions):
    """It holds a live generator. Its state is complete: the load needs nothing from `__init__`."""
    return Holder(label, f"{name}()", "$x.take()", "$x.take()", definitions=definitions, weight=1.5)


REBUILDERS = [
    _stream(
        "stream whose load opens it at its position",
        "Seeking",
        """
        class Seeking:
            def __init__(self):
                self.load_state_dict({'position': 0})

            def read_on(self):
                while True:
                    self.position += 1
                    yield self.position**2

            def take(self):
                return next(self.items)

            def state_dict(self):
                return {'position': self.position}

            def load_state_dict(self, state):
                self.position = state['position']
                self.items = self.read_on()
        """,
    ),
    _stream(
        "stream whose load skips forward",
        "Skipping",
        """
        class Skipping:
            def __init__(self):
                self.load_state_dict({'seed': 1, 'taken': 0})

            def take(self):
                self.taken += 1
                return next(self.items)

            def state_dict(self):
                return {'seed': self.seed, 'taken': self.taken}

            def load_state_dict(self, state):
                self.seed, self.taken = state['seed'], 0
                self.rng = random.Random(self.seed)
                self.items = (self.rng.random() for _ in range(10_000))
                for _ in range(state['taken']):
                    self.take()
        """,
    ),
    _stream(
        "stream whose load leaves the opening to the next step",
        "Deferring",
        """
        class Deferring:
            def __init__(self):
                self.taken, self.items = 0, None

            def take(self):
                if self.items is None:
                    self.items = (number**2 for number in range(self.taken, 10_000))
                self.taken += 1
                return next(self.items)

            def state_dict(self):
                return {'taken': self.taken}

            def load_state_dict(self, state):
                self.taken, self.items = state['taken'], None
        """,
    ),
    _stream(
        "stream that shuffles each lap, and loads its generator's state",
        "Lapping",
        """
        class Lapping:
            def __init__(self):
                self.rng, self.left = np.random.default_rng(1), []
                self.items = self.laps()

            def laps(self):
                while True:
                    if not self.left:
                        self.left = self.rng.permutation(7).tolist()
                    yield self.left.pop()

            def take(self):
                return next(self.items)

            def state_dict(self):
                return {'rng': self.rng.bit_generator.state, 'left': list(self.left)}

            def load_state_dict(self, state):
                self.rng, self.left = np.random.default_rng(), list(state['left'])
                self.rng.bit_generator.state = state['rng']
                self.items = self.laps()
        """,
    ),
]

HOLDERS = PLAIN + REBUILDERS
