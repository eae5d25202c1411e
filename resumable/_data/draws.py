"""The random draws of a source that shares its generators with the loop's body, kept so that a replay gets them too."""

from __future__ import annotations

import json
import pickle
from typing import Any

import numpy as np
import xxhash

from resumable._arrays import Array
from resumable._plugins import adapter_named, adapters
from resumable._protocols import Handler
from resumable._state.codec.tree import freeze, thaw
from resumable._state.snapshot.restore import load_object

#: A generator is known by its adapter and its key in that one's state; or by "" and its number among the source's own.
Key = tuple[str, str]
States = dict[Key, Any]


def _digest(state: Any) -> int:
    return xxhash.xxh3_64_intdigest(pickle.dumps(state, 5))  # only compared, never stored


class Draws:
    """Records a generator's state before each fetch that draws from it after other code has drawn from it."""

    def __init__(self, generators: list[Handler], written: Any = None) -> None:
        self._generators = generators
        self._text, self._data = (bytearray(), bytearray()) if written is None else map(bytearray, written)
        #: By generator, a digest of the state that a replay would reach unaided before the next fetch.
        self._replayed: dict[Key, int] = {}
        #: The states that the saved run recorded, by the index of the fetch. A replay consumes them.
        self.by_fetch = self._read()
        #: The adapters whose generators the source has drawn from.
        self._used = {owner for states in self.by_fetch.values() for owner, _ in states}
        #: If set, only the adapters in `_used` are read, because reading all of them took too much time.
        self.is_narrowed = False

    @property
    def has_drawn(self) -> bool:
        return bool(self._used)

    @property
    def nbytes(self) -> int:
        return len(self._text) + len(self._data)

    def written(self) -> list[Any]:
        return [np.frombuffer(bytes(it), np.uint8) for it in (self._text, self._data)]

    def states(self) -> States:
        found: States = {("", str(number)): it.state() for number, it in enumerate(self._generators)}
        for adapter in adapters():
            is_read = not self.is_narrowed or adapter.name in self._used
            if is_read and (state := adapter.random_state()) is not None:
                parts = state if type(state) is dict and all(type(key) is str for key in state) else {"": state}
                found |= {(adapter.name, key): part for key, part in parts.items()}
        return found

    def note(self, index: int, before: States, is_replayed_whole: bool) -> None:
        """Records what a fetch drew from. If a replay runs only part of a fetch, the state after it is unknown."""
        for key, state in self.states().items():
            if key not in before or (was := _digest(before[key])) == (now := _digest(state)):
                continue
            self._used.add(key[0])
            if self._replayed.get(key) != was:
                self._text += json.dumps([index, key, freeze(before[key])], default=self._pack).encode() + b"\n"
            if is_replayed_whole:
                self._replayed[key] = now

    def _pack(self, array: Array) -> dict[str, Any]:
        start = len(self._data)
        self._data += array.bytes().data
        return {"$": [start, len(self._data), array.kind, array.dtype, array.shape, array.meta]}

    def _read(self) -> dict[int, States]:
        data, found = np.frombuffer(bytes(self._data), np.uint8), dict[int, States]()

        def unpack(item: dict[str, Any]) -> Any:
            if item.keys() != {"$"}:
                return item
            start, end, kind, dtype, shape, meta = item["$"]
            return Array(kind, dtype, tuple(shape), meta, data[start:end])

        for line in self._text.splitlines():
            index, (owner, key), tree = json.loads(line, object_hook=unpack)
            found.setdefault(index, {})[owner, key] = tree
        return found

    def put_back(self, trees: States) -> None:
        for (owner, key), tree in trees.items():
            if not owner and int(key) < len(self._generators):
                load_object(self._generators[int(key)], tree)
            elif owner and (adapter := adapter_named(owner)) is not None:
                adapter.set_random_state(adapter.random_state() | {key: thaw(tree)} if key else thaw(tree))
