"""IPython takes any `SystemExit` for a user who wants to quit, and says how to. `Stopped` is no such thing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import IPython

from resumable import Stopped
from resumable.adapter import Adapter


def _mute_until_the_cell_ends(shell: Any) -> None:
    warnings.filterwarnings("ignore", "To exit: use 'exit'", UserWarning)
    added = warnings.filters[0]

    def unmute(*result: object) -> None:
        shell.events.unregister("post_run_cell", unmute)
        warnings.filters[:] = [it for it in warnings.filters if it != added]  # type: ignore[index]

    shell.events.register("post_run_cell", unmute)


class IPythonAdapter(Adapter):
    name = "IPython"

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            if (shell := IPython.get_ipython()) is not None:
                _mute_until_the_cell_ends(shell)
            raise
