"""A JAX trainer on several processes that has never heard of the library. Its settings are in the environment."""

import hashlib
import os
import signal
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rank, size = int(os.environ["PROCESS"]), int(os.environ["PROCESSES"])
if size > 1:
    jax.distributed.initialize(os.environ["COORDINATOR"], size, rank)
# The devices of the processes take turns, so that none holds blocks which lie side by side.
devices = np.array(jax.devices()).reshape(size, -1).T
mesh = Mesh(devices.reshape([int(it) for it in os.environ.get("MESH", "4x1").split("x")]), ("data", "model"))
EPOCHS, STEPS, BATCH = int(os.environ.get("EPOCHS", "3")), 8, 8


def spread(array, *axes):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*axes)), lambda index: array[index])


rng = np.random.default_rng(0)
data = rng.normal(size=(STEPS * BATCH, 8)).astype("float32")
params = {
    "rows": spread(rng.normal(size=(8, 16)).astype("float32"), "data", "model"),
    "columns": spread(rng.normal(size=(16, 8)).astype("float32"), None, "data"),
    "bias": spread(np.zeros(8, "float32")),
}
places = jax.tree.map(lambda it: it.sharding, params)
optimizer = optax.adam(1e-2)
moments = optimizer.init(params)
key = jax.random.wrap_key_data(spread(np.array([0, 7], "uint32")))
own_key = jax.random.key(rank)
own_draws, losses = [], []


@partial(jax.jit, donate_argnums=(0, 1))
def update(params, moments, key, x, scale):
    key, noise = jax.random.split(key)

    def loss_of(params):
        hidden = jnp.tanh((x + 0.1 * jax.random.normal(noise, x.shape)) @ params["rows"])
        return scale * ((hidden @ params["columns"] + params["bias"] - x) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    changes, moments = optimizer.update(grads, moments)
    return jax.lax.with_sharding_constraint(optax.apply_updates(params, changes), places), moments, key, loss


for epoch in range(EPOCHS):
    order = rng.permutation(len(data)).reshape(STEPS, BATCH)
    scale = 1 / float(jnp.abs(params["rows"]).mean())  # a replay needs the weights as this epoch found them
    for step, chosen in enumerate(order):
        os.write(1, f"step {epoch}.{step}\n".encode())
        params, moments, key, loss = update(params, moments, key, spread(data[chosen], "data"), scale)
        own_key, drawn = jax.random.split(own_key)
        own_draws.append(int(jax.random.randint(drawn, (), 0, 1000)))
        losses.append(float(loss))
        time.sleep(float(os.environ.get("PAUSE", "0")))
        if os.environ.get("SIGNAL") and os.environ["AT"] == f"{epoch}.{step}" and rank == size - 1:
            os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))

whole = process_allgather(params, tiled=True) if size > 1 else jax.device_get(params)
np.savez(f"weights-{rank}.npz", **whole)
digest = hashlib.sha256(b"".join(it.tobytes() for it in whole.values()) + repr([losses, own_draws]).encode())
os.write(1, f"result: {rank} {digest.hexdigest()}\n".encode())
