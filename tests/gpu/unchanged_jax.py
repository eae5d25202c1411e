"""JAX with donated weights, and no line of the library. Run as `unchanged_jax.py cpu|cuda`."""

import os
import signal
import sys
from functools import partial

os.environ |= {"JAX_PLATFORMS": "cuda,cpu" if sys.argv[1] == "cuda" else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
import jax


@partial(jax.jit, donate_argnums=0)
def update(params, key):
    key, noise = jax.random.split(key)
    return jax.tree.map(lambda it: 0.9 * it + jax.random.normal(noise, it.shape), params), key


params, key = {"w": jax.numpy.zeros((600, 600)), "b": jax.numpy.zeros(3)}, jax.random.key(0)
for epoch in range(3):
    for step in range(4):
        print(f"step {epoch}.{step}", flush=True)
        params, key = update(params, key)
        if (epoch, step) == (1, 1) and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
print("result:", params["w"][::97, ::89].tolist(), params["b"].tolist(), params["w"].devices())
