"""The bars. Each backend is imported only when it is asked for."""

import sys
from typing import Any

from resumable import Bar
from resumable.adapter import is_terminal


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def open_suitable_bar(**options: Any) -> Bar:
    """`bar="auto"`: tqdm where someone is watching, plain lines elsewhere."""
    if in_notebook() or is_terminal(options.get("file") or sys.stderr):
        from resumable_adapters.bars.tqdm import open_bar

        return open_bar(**options)
    from resumable_adapters.bars.log import LogBar

    return LogBar(**options)
