"""What every adapter must do, as tests to inherit.

The trainer here must look like a user's to discovery, which leaves the library's own frames alone. So it
names its state.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import resumable
from resumable._data.fingerprints import fingerprint
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.codec.tree import freeze, tree_digest
from resumable._state.snapshot.capture import random_state

_EPOCHS = 3


class _Crash(Exception):
    """Stands in for a kill: an exception never saves."""


class AdapterConformance:
    """Subclass this as `class TestMine(AdapterConformance)` in a pytest module, and write five methods."""

    #: False for a framework whose random state is in the program's own variables. It then needs no `seed`.
    has_global_generators = True

    def seed(self, seed: int) -> None:
        """Seed the framework's global generators."""
        if self.has_global_generators:
            raise NotImplementedError

    def make_objects(self, width: int) -> dict[str, Any]:
        """A fresh `"model"`, whose size depends on `width`, and whatever trains it, by name."""
        raise NotImplementedError

    def make_data(self) -> Iterable[Any]:
        """A few batches, shuffled anew on each pass."""
        raise NotImplementedError

    def step(self, objects: dict[str, Any], batch: Any) -> Any:
        """Train on one batch, drawing global random numbers. Returns the loss as a tensor.

        What cannot change in place is replaced in `objects`.
        """
        raise NotImplementedError

    def make_tensors(self) -> list[Any]:
        """Tensors of every awkward kind: scalar, empty, strided, each dtype."""
        raise NotImplementedError

    def _train(self, directory: Path | None, crash_at: int | None = None, width: int = 4) -> tuple[Any, int]:
        """The end state, and how many steps this call made. Without a directory, unwrapped."""
        self.seed(0)
        objects, data, steps = self.make_objects(width), self.make_data(), 0
        losses: list[Any] = []
        state = {"objects": objects, "data": data, "losses": losses}
        wrap: Callable[..., Any] = resumable.loop if directory else lambda items, *names, **options: items
        with (
            resumable.Run(directory, state, bar="none") if directory else nullcontext(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("error", resumable.InexactWarning)
            for _ in wrap(range(_EPOCHS), "epoch"):
                for batch in wrap(data, "train", save_every=1):
                    losses.append(self.step(objects, batch))
                    steps += 1
                    if len(losses) == crash_at:
                        raise _Crash
        states = {
            name: it.state()["state_dict"] if (it := ask(Adapter.handler, value)) else value
            for name, value in objects.items()
        }
        return (fingerprint(losses), tree_digest(freeze(states))), steps

    def test_wrapping_alone_changes_nothing(self, tmp_path: Path) -> None:
        assert self._train(tmp_path) == self._train(None)

    def test_a_resume_from_every_step_is_exact_and_skips_what_is_done(self, tmp_path: Path) -> None:
        expected, steps = self._train(None)
        for crash_at in range(2, steps + 1):
            with suppress(_Crash):
                self._train(tmp_path / str(crash_at), crash_at)
            assert self._train(tmp_path / str(crash_at)) == (expected, steps - crash_at + 1), crash_at

    def test_a_changed_model_is_refused(self, tmp_path: Path) -> None:
        with suppress(_Crash):
            self._train(tmp_path, crash_at=3)
        message = "it was accepted"
        try:
            self._train(tmp_path, width=5)
        except resumable.ResumeError as error:
            message = str(error)
        assert "cannot restore" in message and "4" in message and "5" in message, message

    def test_reading_the_generators_draws_nothing_and_sees_a_draw(self) -> None:
        self.seed(0)
        objects, batch = self.make_objects(4), next(iter(self.make_data()))
        before = tree_digest(random_state())
        assert tree_digest(random_state()) == before
        self.step(objects, batch)
        assert (tree_digest(random_state()) != before) == self.has_global_generators

    def test_tensors_come_back_with_their_type_dtype_shape_and_bits(self, tmp_path: Path) -> None:
        tensors = self.make_tensors()
        kept: list[Any] = []
        with resumable.Run(tmp_path, {"kept": kept}, bar="none"):
            for tensor in resumable.loop(tensors):
                kept.append(tensor)
        restored: list[Any] = []
        with resumable.Run(tmp_path, {"kept": restored}, bar="none"):
            for _ in resumable.loop(tensors):
                raise AssertionError("a finished run ran again")
        assert [(type(it), fingerprint(it)) for it in restored] == [(type(it), fingerprint(it)) for it in tensors]
