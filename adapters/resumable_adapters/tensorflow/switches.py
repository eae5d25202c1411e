"""TensorFlow's settings of the whole process that can change a result."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

from resumable.adapter import Switch

_config = tf.config


def _set_determinism(is_enabled: bool) -> None:
    if is_enabled:
        _config.experimental.enable_op_determinism()
    else:
        disable_op_determinism()


def _read_jit() -> bool:
    return bool(_config.optimizer.get_jit())


def _read_rewrites() -> tuple[tuple[str, Any], ...]:
    return tuple(sorted(_config.optimizer.get_experimental_options().items()))


def _write_rewrites(options: tuple[tuple[str, Any], ...]) -> None:
    _config.optimizer.set_experimental_options(dict(options))


SWITCHES = {
    "tf.config.functions_run_eagerly()": Switch(_config.functions_run_eagerly, _config.run_functions_eagerly),
    "tf.config.experimental.tensor_float_32_execution_enabled()": Switch(
        _config.experimental.tensor_float_32_execution_enabled, _config.experimental.enable_tensor_float_32_execution
    ),
    "tf.config.experimental.enable_op_determinism()": Switch(is_op_determinism_enabled, _set_determinism),
    "tf.config.optimizer.get_jit()": Switch(_read_jit, _config.optimizer.set_jit),
    "tf.config.optimizer.get_experimental_options()": Switch(_read_rewrites, _write_rewrites),
}
