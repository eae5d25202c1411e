"""A Flax model on the digits, with a donating step in jax.jit and three lines changed."""

import argparse
import hashlib
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.Dense(64)(x / 16))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x))


@partial(jax.jit, donate_argnums=0)
def train_step(state, x, y, key):
    def loss_of(params):
        logits = state.apply_fn(params, x, train=True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


images, labels = load_digits(return_X_y=True)
model, key, rng, history = Classifier(), jax.random.key(0), np.random.default_rng(0), []
state = TrainState.create(apply_fn=model.apply, params=model.init(key, images[:1]), tx=optax.adam(0.01))
batch_count = len(images) // args.batch_size

with resumable.Run("runs/flax-digits"):  # added
    for epoch in resumable.loop(range(args.epochs), "epoch"):  # wrapped
        total = 0.0
        batches = rng.permutation(len(images))[: batch_count * args.batch_size].reshape(batch_count, -1)
        for rows in resumable.loop(batches, "train"):  # wrapped
            key, dropout_key = jax.random.split(key)
            state, loss = train_step(state, images[rows], labels[rows], dropout_key)
            total += loss
        history.append(float(total / batch_count))

logits = np.asarray(model.apply(state.params, images))
print(f"result: losses {history}, predictions {hashlib.sha256(logits).hexdigest()[:16]}")
