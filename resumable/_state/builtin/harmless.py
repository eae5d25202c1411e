"""What no result depends on, or cannot change. It is neither saved nor warned of. Adapters add to this list."""

import io
import logging
import os
import random
import threading
import types
from typing import Any

from resumable._cpython.looking import is_a
from resumable._cpython.user_code import is_user_module
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base import in_flight
from resumable._state.builtin.files import is_standard_stream
from resumable._state.iterators import bars

#: Everything from these packages and modules.
_MODULES = tuple(
    f"{name}."
    for name in """
    resumable resumable_adapters
    logging loguru structlog absl.logging warnings
    argparse optparse click
    tqdm rich progress progressbar IPython ipykernel ipywidgets
    matplotlib mpl_toolkits seaborn plotly
    typing typing_extensions abc _abc _csv codecs encodings concurrent.futures.thread filelock
    pyarrow.lib tokenizers tiktoken sentencepiece
    _pytest pytest hypothesis unittest
    """.split()
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_TYPES = (
    *(*_LOCKS, threading.Condition, threading.Semaphore, threading.Barrier),
    *(BaseException, types.TracebackType, types.FrameType, types.CodeType, types.GenericAlias, types.UnionType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(type(os.environ), random.SystemRandom, type(NotImplemented)),
)


def is_harmless(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, io.IOBase) and cls not in (io.StringIO, io.BytesIO):
        return value.closed or is_standard_stream(value) or getattr(value, "name", None) == os.devnull
    if issubclass(cls, threading.Thread):
        return not value.is_alive()
    if cls is enumerate:
        return _is_a_loops_own(value.__reduce__()[1][0])
    if cls is types.GeneratorType:
        return _is_a_loops_own(value)
    module = value.__globals__.get("__name__") if cls is types.FunctionType else cls.__module__
    # The user may have a module of the same name, such as `progress.py`.
    is_listed = is_harmless_module(module) and not is_user_module(module)
    is_config = module == "argparse" and cls.__name__ == "Namespace"
    if issubclass(cls, _TYPES) or (is_listed and not is_config):
        return True
    return in_flight.is_machinery(value) or bool(ask(Adapter.is_harmless, value))


def _is_a_loops_own(iterator: Any) -> bool:
    """The iterator of a pass that a `for` statement drives, which the replay brings back."""
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    is_ours = frame is not None and str(frame.f_globals.get("__name__")).startswith("resumable.")
    return is_ours and not bars.is_one(iterator)


def is_harmless_module(name: object) -> bool:
    return f"{name}.".startswith(_MODULES)


def is_plumbing(value: Any) -> bool:
    """A lock or a logger, which a checkpoint can make again."""
    return issubclass(type(value), (*_LOCKS, logging.Logger))


def is_data(value: Any) -> bool:
    """Whether a value is harmless only because it cannot change, so that replacing it by another does matter."""
    return is_a(value, BaseException) or type(value).__module__.startswith(("pyarrow", "tokenizers"))
