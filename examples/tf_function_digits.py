"""A Keras 3 model on the digits, with its step in tf.function and three lines changed."""

import argparse
import hashlib

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
data = tf.data.Dataset.from_tensor_slices((images.astype("float32"), labels)).shuffle(2000)
data = data.map(lambda x, y: (x / 16, y)).batch(args.batch_size, drop_remainder=True).prefetch(2)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(0.01)
mean_loss = keras.metrics.Mean()


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        logits = model(x + 0.05 * tf.random.normal(tf.shape(x)), training=True)
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    mean_loss.update_state(loss)


with resumable.Run("runs/tf-digits"):  # added
    for epoch in resumable.loop(range(args.epochs), "epoch"):  # wrapped
        mean_loss.reset_state()
        for x, y in resumable.loop(data, "train"):  # wrapped
            train_step(x, y)

logits = model(images.astype("float32") / 16).numpy()
print(f"result: loss {float(mean_loss.result())!r}, predictions {hashlib.sha256(logits).hexdigest()[:16]}")
