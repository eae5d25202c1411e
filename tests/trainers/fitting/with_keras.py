"""Keras's fit, with shuffling, dropout, accumulation, validation and callbacks."""

import os

import keras
import numpy as np
from steps import WORDS, digest, report, step_done, under_a_run


class Steps(keras.callbacks.Callback):
    count = 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += 1
        step_done(self.count)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return x[4 * index : 4 * index + 4] + np.random.rand() / 9, y[4 * index : 4 * index + 4]


def endless():
    while True:
        chosen = np.random.choice(12, 4)
        yield x[chosen], y[chosen]


def data():
    if "tf.data" in WORDS:
        import tensorflow as tf

        rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(12)
        return {"x": rows.repeat().batch(5), "steps_per_epoch": 3} if "repeated" in WORDS else {"x": rows.batch(4)}
    if "endless" in WORDS:
        return {"x": endless(), "steps_per_epoch": 3}
    if "loader" in WORDS:
        import torch

        return {"x": torch.utils.data.DataLoader(list(zip(x, y)), 4, shuffle=True, num_workers=1)}
    return {"x": Batches()} if "pydataset" in WORDS else {"x": x, "y": y, "batch_size": 4}


keras.utils.set_random_seed(0)
x = np.random.rand(12, 3).astype("float32")
y = x.sum(1, keepdims=True)
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(0.3, gradient_accumulation_steps=2)
metrics = ["mae", keras.metrics.RootMeanSquaredError()]
model.compile(optimizer, "mse", metrics=metrics, steps_per_execution=1 + ("in-pairs" in WORDS))
os.makedirs("out", exist_ok=True)
callbacks = [
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=0),
    keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
    keras.callbacks.CSVLogger("out/log.csv"),
    keras.callbacks.ModelCheckpoint("out/best.weights.h5", save_best_only=True, save_weights_only=True),
    *[keras.callbacks.BackupAndRestore("backup")] * ("own-resume" in WORDS),
    *([keras.callbacks.TensorBoard("out/events", write_graph=False)] if "tensorboard" in WORDS else []),
    Steps(),
]


def train():
    if "twice" in WORDS:
        model.layers[0].trainable = False
        model.fit(**data(), epochs=2, callbacks=callbacks[-1:])
        model.layers[0].trainable = True
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model.fit(**data(), epochs=3, validation_data=(x[:4], y[:4]), callbacks=callbacks)


fitted = under_a_run(train)
report(digest(model.get_weights()), fitted.history)
