"""A TensorFlow eager trainer: GradientTape, a v1 optimizer, and a global step that is twice the batch count."""

import argparse
import hashlib
import time

import keras
import numpy as np
import tensorflow as tf

import resumable


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = keras.layers.Dense(16, activation="relu")
        self.dropout = keras.layers.Dropout(0.2)
        self.out = keras.layers.Dense(2)

    def call(self, x, training=False):
        return self.out(self.dropout(self.hidden(x), training=training))


class Trainer:
    def __init__(self, args):
        self.args = args
        self.model = Net()
        self.learning_rate = tf.Variable(0.01, trainable=False)
        self.optimizer = tf.compat.v1.train.AdamOptimizer(self.learning_rate)
        self.accuracy = keras.metrics.SparseCategoricalAccuracy()
        self.writer = tf.summary.create_file_writer("events")

    def train(self, epoch, data):
        step = tf.compat.v1.train.get_or_create_global_step()
        self.accuracy.reset_state()
        with tf.device("/cpu:0"), self.writer.as_default():
            end = time.time()
            for batch, (x, y) in enumerate(resumable.loop(data, "train")):
                load_time = time.time() - end
                with tf.GradientTape() as tape:
                    logits = self.model(x + 0.1 * tf.random.normal(tf.shape(x)), training=True)
                    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
                variables = [variable.value for variable in self.model.trainable_variables]
                self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables), global_step=step)
                step.assign_add(1)
                self.accuracy.update_state(y, logits)
                tf.summary.scalar("loss", loss, step=step)
                step_time, end = time.time() - end, time.time()
                if self.args.display == "bar":
                    resumable.show(
                        load=load_time, step=step_time, loss=loss, acc=self.accuracy.result(), lr=self.learning_rate
                    )
                else:
                    print(f"epoch {epoch} batch {batch}: loss {loss:.4f}")
        return loss


def main(args):
    keras.utils.set_random_seed(0)
    x = np.random.randn(8 * args.batches, 8).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, (x[:, 0] > 0).astype("int64"))).shuffle(1000).batch(8).prefetch(2)
    trainer = Trainer(args)
    with resumable.Run("runs/tf-eager", bar="progress" if args.display == "bar" else "none"):
        for epoch in resumable.loop(range(args.epochs), "epoch"):
            loss = trainer.train(epoch, data)
            trainer.learning_rate.assign(trainer.learning_rate * 0.8)
    trainer.writer.flush()
    step = int(tf.compat.v1.train.get_global_step())
    logits = trainer.model(x).numpy()
    accuracy = float(trainer.accuracy.result())
    print(f"result: step {step}, loss {float(loss)}, accuracy {accuracy}, {hashlib.sha256(logits).hexdigest()[:16]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--display", choices=["bar", "lines"], default="bar")
    main(parser.parse_args())
