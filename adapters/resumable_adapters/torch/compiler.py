"""Keeps `torch.compile` out of the library. This file alone knows how Dynamo is told to pass over a function."""

import sys
from types import FunctionType
from typing import Any

import torch

import resumable

_PACKAGES = ("resumable.", "resumable_adapters.")


def keep_out() -> None:
    """Makes Dynamo skip this library. It would otherwise compile discovery, if a compiled function holds a loop."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    members = [
        it for module in modules for it in vars(module).values() if getattr(it, "__module__", "") == module.__name__
    ]
    members += [it for cls in members if isinstance(cls, type) for it in vars(cls).values()]
    for function in (it.fget if isinstance(it, property) else it for it in members):
        if type(function) is FunctionType and function.__globals__["__name__"].startswith(_PACKAGES):
            _skip_with_all_it_calls(function)
    vars(resumable.Loop.__iter__)["_torchdynamo_disable"] = True  # or it would be traced into, with a warning


def _skip_with_all_it_calls(function: FunctionType) -> None:
    """Uses Dynamo's private hooks. If they are missing, only a compiled function that holds a loop is affected."""
    eval_frame: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if all(hasattr(eval_frame, name) for name in ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    elif hasattr(eval_frame, "skip_code"):  # PyTorch 2.6 can only pass over the function itself
        eval_frame.skip_code(function.__code__)
