"""The adapter for OmegaConf, and so for Hydra's configs."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from resumable.adapter import Adapter


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict) or (isinstance(tree, list) and any(isinstance(it, dict) for it in tree)):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, tree


class OmegaConfAdapter(Adapter):
    name = "omegaconf"

    def is_harmless(self, value: Any) -> bool | None:
        """The parse trees of interpolations, and their visitors."""
        return type(value).__module__.startswith(("omegaconf.grammar", "omegaconf.vendor", "antlr4")) or None

    def settings(self, value: Any) -> Mapping[str, Any] | None:
        if not issubclass(type(value), DictConfig | ListConfig):
            return None
        # Unresolved: a resolver is code, and one such as `${now:}` gives another value at every launch.
        return dict(_leaves(OmegaConf.to_container(value, resolve=False), ""))
