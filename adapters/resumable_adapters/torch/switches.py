"""PyTorch's process-wide settings. This file alone knows the private functions behind `torch.backends`."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from resumable.adapter import Switch
from resumable_adapters.torch import devices

#: By public name: the getter and the setter in `torch._C`. The public attributes can be frozen, and some warn.
_FLAGS = {
    "cudnn.enabled": ("_get_cudnn_enabled", "_set_cudnn_enabled"),
    "cudnn.benchmark": ("_get_cudnn_benchmark", "_set_cudnn_benchmark"),
    "cudnn.deterministic": ("_get_cudnn_deterministic", "_set_cudnn_deterministic"),
    "mkldnn.enabled": ("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
    "mkldnn.deterministic": ("_get_mkldnn_deterministic", "_set_mkldnn_deterministic"),
    "nnpack.enabled": ("_get_nnpack_enabled", "_set_nnpack_enabled"),
    "quantized.engine": ("_get_qengine", "_set_qengine"),
    "cuda.flash_sdp_enabled": ("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "cuda.mem_efficient_sdp_enabled": ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "cuda.math_sdp_enabled": ("_get_math_sdp_enabled", "_set_sdp_use_math"),
    "cuda.cudnn_sdp_enabled": ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "cuda.fp16_bf16_reduction_math_sdp_allowed": (
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "_set_math_sdp_allow_fp16_bf16_reduction",
    ),
    "cuda.matmul.allow_fp16_accumulation": (
        "_get_cublas_allow_fp16_accumulation",
        "_set_cublas_allow_fp16_accumulation",
    ),
    "cuda.matmul.allow_fp16_reduced_precision_reduction": (
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_set_cublas_allow_fp16_reduced_precision_reduction",
    ),
    "cuda.matmul.allow_bf16_reduced_precision_reduction": (
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_set_cublas_allow_bf16_reduced_precision_reduction",
    ),
}
#: Each comes before those that inherit from it.
_OPERATIONS = [
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
]


@cache
def of_this_build() -> dict[str, Switch]:
    found = {
        "torch.default_dtype": Switch(_default_dtype, _set_default_dtype),
        "torch.default_device": Switch(_default_device, _set_default_device),
        "torch.grad_enabled": Switch(torch.is_grad_enabled, torch.set_grad_enabled),
        "torch.anomaly_enabled": Switch(_anomaly_mode, partial(_spread, torch.set_anomaly_enabled)),
        "torch.deterministic_algorithms": Switch(_determinism, _set_determinism),
        "torch.utils.deterministic.fill_uninitialized_memory": Switch(
            torch._C._get_deterministic_fill_uninitialized_memory,
            torch._C._set_deterministic_fill_uninitialized_memory,
        ),
        "torch.float32_precision": Switch(_precisions, _set_precisions),
        "torch.flush_denormal": Switch(_flushes_denormals, torch.set_flush_denormal),
        "torch.num_threads": Switch(torch.get_num_threads, torch.set_num_threads),
        "torch.backends.mha.fastpath_enabled": Switch(
            torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
        ),
    }
    for kind in ("cpu", "cuda"):
        found[f"torch.autocast.{kind}"] = Switch(partial(_autocast, kind), partial(_set_autocast, kind))
    for name, (getter, setter) in _FLAGS.items():
        if hasattr(torch._C, getter):
            write = partial(_spread, getattr(torch._C, setter))
            found[f"torch.backends.{name}"] = Switch(getattr(torch._C, getter), write)
    return found


def _spread(setter: Callable[..., object], value: Any) -> None:
    arguments = value if isinstance(value, tuple) else (value,)
    setter(*arguments)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _default_dtype() -> str:
    return _dtype_name(torch.get_default_dtype())


def _set_default_dtype(name: str) -> None:
    torch.set_default_dtype(vars(torch)[name])


def _default_device() -> str | None:
    """Not `get_default_device`, which may start an accelerator, and counts a `with torch.device(...)` too."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else devices.saved_name(context.device)


def _set_default_device(name: str | None) -> None:
    torch.set_default_device(None if name is None else devices.usable(name))


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(value: tuple[bool, bool]) -> None:
    is_on, only_warns = value
    torch.use_deterministic_algorithms(is_on, warn_only=only_warns)


def _autocast(kind: str) -> tuple[bool, str]:
    return torch.is_autocast_enabled(kind), _dtype_name(torch.get_autocast_dtype(kind))


def _set_autocast(kind: str, value: tuple[bool, str]) -> None:
    is_on, dtype = value
    torch.set_autocast_enabled(kind, is_on)
    torch.set_autocast_dtype(kind, vars(torch)[dtype])


def _flushes_denormals() -> bool:
    """It has no getter. But it is a mode of the processor, so Python's own arithmetic shows it."""
    return sys.float_info.min / 2 == 0


@cache
def _precision_switches() -> dict[str, Switch]:
    """The older settings come first, since each of them sets some of the newer ones."""
    found = {
        "matmul": Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cublas": Switch(torch._C._get_cublas_allow_tf32, torch._C._set_cublas_allow_tf32),
        "cudnn": Switch(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32),
    }
    for operation in _OPERATIONS if hasattr(torch._C, "_get_fp32_precision_getter") else ():
        read = partial(torch._C._get_fp32_precision_getter, *operation)
        write = partial(torch._C._set_fp32_precision_setter, *operation)
        found[".".join(operation)] = Switch(read, write)
    return found


def _precision(switch: Switch) -> Any:
    try:
        return switch.read()
    except RuntimeError:  # an older setting has no value once a newer one contradicts it
        return None


def _precisions() -> tuple[tuple[str, Any], ...]:
    """All in one switch, as they overlap and must be written in order."""
    return tuple((name, _precision(switch)) for name, switch in _precision_switches().items())


def _set_precisions(values: tuple[tuple[str, Any], ...]) -> None:
    saved = dict(values)
    for name, switch in _precision_switches().items():
        if saved.get(name) is not None and _precision(switch) != saved[name]:
            switch.write(saved[name])
