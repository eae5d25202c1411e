"""The weights among what a scan has found: whether they have changed, and which must stay finite."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from resumable._arrays import LiveArray
from resumable._plugins import adapters, ask
from resumable._protocols import Adapter, Role
from resumable._state.base.batches import identities
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.tracker import Tracker, hold
from resumable._state.scan.graph import Scan

#: Which of `"nan"` and `"inf"` an array must not hold: by its identity, or else by the path of its owner.
Alarms = Mapping[Hashable, frozenset[str]]
_NAN, _NAN_OR_INFINITY = frozenset({"nan"}), frozenset({"nan", "inf"})


class Weights:
    def __init__(self, scan: Scan | None = None) -> None:
        nodes = scan.nodes if scan else []
        self._held = [hold(node.value) for node in nodes if not node.owner and node.kind in (Kind.OBJECT, Kind.ARRAY)]

    def values(self) -> list[Any]:
        """The objects and arrays of that scan that are still alive."""
        return [value for held in self._held if (value := held()) is not None]

    def stamp(self) -> Hashable | None:
        """A mark that changes when the weights do. None if no framework knows of any weights."""
        if not (values := self.values()):
            return None
        return tuple(filter(None, (adapter.weights_mark(values) for adapter in adapters()))) or None


class Health:
    """Decides whether NaN or infinity is a bad sign in each weight. It is not if the weight, say a mask, began so."""

    def __init__(self, set_up: Scan | None = None, tracker: Tracker | None = None) -> None:
        self._tracker = tracker or Tracker()
        self._by_name: dict[str, frozenset[str]] = {}
        self._by_identity: dict[Hashable, frozenset[str]] = {}
        self._take_as_usual(_weight_arrays(set_up) if set_up else [])

    def note_healthy(self, restored: Scan) -> None:
        """After a resume from a finite checkpoint. What `np.empty` left in a buffer differs from launch to launch."""
        guesses = (it for it in _weight_arrays(restored) if it.is_guess and it.array.mutable)
        self._take_as_usual(it for it in guesses if it.name in self._by_name)

    def _take_as_usual(self, weights: Iterable["_Weight"]) -> None:
        for name, array, *_ in weights:
            self._by_name[name] = usual = array.non_finite() if array.mutable or array.is_transient else frozenset()
            if not array.is_transient and (usual or array.identity in self._by_identity):
                self._by_identity[array.identity] = usual

    def alarms(self, scan: Scan) -> Alarms:
        found: dict[Hashable, frozenset[str]] = {node.path: _NAN for node in _holders(scan)}
        for name, array, is_trained, is_guess in _weight_arrays(scan):
            first = self._tracker.replaced_by(name) if array.is_transient else None
            usual = self._by_identity.get(array.identity, self._by_name.get(first.name if first else name))
            if usual is not None or not is_guess:  # else the loops have made it, and it is a result such as a loss
                alarming = _NAN_OR_INFINITY if is_trained else _NAN
                found[name if array.identity is None else array.identity] = alarming - usual if usual else alarming
        return found


class _Weight(NamedTuple):
    name: str
    array: LiveArray
    is_trained: bool  # an untrained one may be a mask that is filled in later, so infinity is allowed in it
    is_guess: bool = False


def _models(scan: Scan) -> list[Node]:
    return [node for node, handler in scan.objects() if handler.role is Role.WEIGHTS]


def _trained(scan: Scan) -> set[int]:
    return set(identities([tensor for _, handler in scan.objects() for tensor in handler.trained()]).tolist())


def _holders(scan: Scan) -> list[Node]:
    """The objects that hold weights: the models, or every plain object if there is no model and no optimizer."""
    if (models := _models(scan)) or _trained(scan):
        return models
    return [node for node, handler in scan.objects() if handler.role is Role.PLAIN]


def _weight_arrays(scan: Scan) -> list[_Weight]:
    trained, holders, found = _trained(scan), set(_holders(scan)), []
    for owner, key, part in scan.parts():
        if owner in holders and (array := scan.array(part)) is not None:
            found.append(_Weight(f"{owner.path}.{key}", array, id(part) in trained))
    is_any_possible = not trained and not _models(scan)
    for node in scan.nodes:
        if node.array is None or node.kind is not Kind.ARRAY:
            continue
        if id(node.value) in trained:
            found.append(_Weight(node.path, node.array, is_trained=True))
        elif not trained and (is_any_possible or node.array.is_transient or _is_marked(node.value)):
            found.append(_Weight(node.path, node.array, is_trained=True, is_guess=True))
    return found


def _is_marked(value: Any) -> bool:
    mark = ask(Adapter.weights_mark, [value])
    return bool(mark)
