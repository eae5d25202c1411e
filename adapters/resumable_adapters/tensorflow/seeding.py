"""Seeds a script that may not seed itself."""

import random

import tensorflow as tf
from tensorflow.python.framework.random_seed import DEFAULT_GRAPH_SEED

from resumable_adapters.tensorflow import randomness


def sow(number: int) -> None:
    """The global seed is the one that an op with a `seed=` of its own gets anyway. Any other would change its draws."""
    tf.random.set_seed(DEFAULT_GRAPH_SEED)
    randomness.set_stream(random.Random(number).getstate())
