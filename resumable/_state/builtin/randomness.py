"""The random generators of Python and NumPy."""

import random
from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

from resumable._errors import Mismatch
from resumable._protocols import Handler, Role
from resumable._state.base import slots

_BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
#: What the functions of `random` and `numpy.random` are methods of.
GLOBAL = {"random": getattr(random.random, "__self__", None), "numpy": getattr(np.random.normal, "__self__", None)}


def _is_plain(data: Any) -> bool:
    """Whether `data` is only built-in containers, scalars and arrays. Indexing anything else could run code."""
    if type(data) in (list, tuple, dict):
        return all(map(_is_plain, data.values() if type(data) is dict else data))
    return type(data) in slots.SCALARS or type(data) is np.ndarray or isinstance(data, np.generic)


def read(generator: Any) -> Any:
    if isinstance(generator, random.Random) or generator is random:
        version, words, gauss = generator.getstate()
        return [version, np.array(words, np.uint32), gauss]
    if isinstance(generator, Generator):
        return read(generator.bit_generator)
    if isinstance(generator, BitGenerator):
        seeds = generator.seed_seq  # it counts what has been spawned
        return dict(generator.state) | ({"seeds": read(seeds)} if isinstance(seeds, SeedSequence) else {})
    return generator.state if isinstance(generator, SeedSequence) else generator.get_state(legacy=False)


def write(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random) or generator is random:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, Generator):
        write(generator.bit_generator, state)
    elif isinstance(generator, BitGenerator):
        generator.state = state
        if "seeds" in state and isinstance(generator.seed_seq, SeedSequence):
            write(generator.seed_seq, state["seeds"])
    elif isinstance(generator, SeedSequence):
        SeedSequence.__init__(generator, **state)  # its attributes are read-only
    else:
        generator.set_state(state)


class _Generator(Handler):
    role = Role.GENERATOR

    def state(self) -> dict[str, Any]:
        return {"state": read(self.target)}

    def check(self, state: dict[str, Any]) -> None:
        if isinstance(self.target, Generator):
            saved, found = state["state"]["bit_generator"], type(self.target.bit_generator).__name__
            if saved != found:
                raise Mismatch("bit_generator", saved, found)

    def load(self, state: dict[str, Any]) -> None:
        if not _is_plain(state):
            raise ValueError("a generator's state is not plain data")
        write(self.target, state["state"])

    def attributes(self) -> dict[str, Any]:
        return {name: it for name, it in slots.attributes(self.target).items() if name != "gauss_next"}


def with_seeds_of(state: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A handler's `state`, but with the other's seed sequence. Setting `bit_generator.state` leaves that out."""
    inner, seeds = state.get("state"), other.get("state")
    if type(inner) is dict and type(seeds) is dict and "seeds" in seeds:
        return state | {"state": inner | {"seeds": seeds["seeds"]}}
    return state


def handler(value: Any) -> Handler | None:
    cls = type(value)
    is_generator = issubclass(cls, (random.Random, Generator, RandomState, BitGenerator, SeedSequence))
    return _Generator(value) if is_generator and not issubclass(cls, random.SystemRandom) else None


def reduce(value: Any) -> list[Any] | None:
    if name := next((name for name, generator in GLOBAL.items() if value is generator), None):
        return ["global", name]
    if issubclass(type(value), random.Random) and type(value) not in (random.Random, random.SystemRandom):
        return [type(value), read(value), _Generator(value).attributes()]
    is_known = type(value) in (random.Random, Generator, RandomState, SeedSequence, *_BIT_GENERATORS.values())
    return [type(value).__name__, read(value)] if is_known else None


def rebuild(data: Any) -> Any:
    kind, state, *attributes = data
    if not _is_plain(state) or any(type(it) is not dict for it in attributes):
        raise ValueError("a generator's state is not plain data")
    if kind == "global":
        return GLOBAL[state]
    if isinstance(state, list):
        generator: Any = random.Random.__new__(kind if isinstance(kind, type) else random.Random)
        random.Random.setstate(generator, (state[0], tuple(state[1].tolist()), state[2]))
        vars(generator).update(*attributes)
        return generator
    if kind == "SeedSequence":
        generator = SeedSequence(0)
    else:
        generator = _BIT_GENERATORS[state["bit_generator"]](0)
        if kind not in _BIT_GENERATORS:
            generator = Generator(generator) if kind == "Generator" else RandomState(generator)
    write(generator, state)
    return generator


#: Under `resumable run`, the one generator that stands in for the system's entropy, as in `np.random.seed()`.
entropy: list[random.Random] = []
