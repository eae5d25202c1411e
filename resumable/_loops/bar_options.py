"""Refuses a misspelt option of `loop`. With `save_evry=100` ignored, a job would run without its saves."""

import difflib
from collections.abc import Iterable

from resumable._errors import BadOption
from resumable._options import Backend

_OF_LOOP = "name save_every stop_at total desc initial postfix".split()
#: The options of tqdm, including those that have no effect here, and then those of `progress`.
_OF_BARS = """
    ascii bar_format colour delay disable dynamic_ncols file gui leave lock_args maxinterval mininterval miniters ncols
    nrows position smoothing unit unit_divisor unit_scale write_bytes
    bar_prefix bar_suffix color empty_fill fill width
    """.split()
_KNOWN = frozenset(_OF_LOOP + _OF_BARS)


def check_spelling(options: Iterable[str], backend: Backend | None) -> None:
    """A user's own backend may take any, so there only near misses of `loop`'s count."""
    module = getattr(getattr(backend, "func", backend), "__module__", "")
    is_built_in = backend is None or str(module).startswith("resumable_adapters.")
    for option in (it for it in options if it not in _KNOWN):
        nearest = difflib.get_close_matches(option, _KNOWN if is_built_in else _OF_LOOP, 1, 0.6 if is_built_in else 0.8)
        if nearest or is_built_in:
            hint = f" Did you mean {nearest[0]}=?" if nearest else " Remove it."
            raise BadOption(f"a loop has no option {option}=.{hint}")
