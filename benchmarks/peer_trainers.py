"""The trainer that `peers.py` compares, once for each library. Run as `peer_trainers.py FUNCTION SCENARIO`.

Every version saves each 5 batches. With KILL set, it dies two batches after the save at batch 15, which is
in the third epoch, and for `accumulation` between two updates.
"""

import hashlib
import itertools
import json
import os
import random
import sys
import time

import numpy as np

EPOCHS, BATCHES, EVERY, SAVED = 4, 6, 5, 15
SCENARIO = sys.argv[-1]
ACCUMULATE = 2 if SCENARIO == "accumulation" else 1
IS_SHUFFLED = SCENARIO != "plain"
IS_AUGMENTED = SCENARIO in ("augmentation", "workers", "persistent workers")
#: Printed for each step, since a count in memory would be restored with the rest.
STEP = "<step>"
_steps = itertools.count(1)


def count_step():
    print(STEP, flush=True)
    if os.environ.get("KILL") and next(_steps) == SAVED + 2:
        time.sleep(0.5)  # for a background writer
        os.kill(os.getpid(), 9)


def report(weights, averages):
    digest = hashlib.sha256(b"".join(np.asarray(weight).tobytes() for weight in weights)).hexdigest()
    print("\nresult:" + json.dumps({"weights": digest, "averages": averages[-2:]}))


class Rows:
    def __init__(self):
        self.rows = np.random.default_rng(0).random((2 * BATCHES, 4), "float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + np.float32(IS_AUGMENTED * (random.random() + np.random.rand()))


def build(loader_class=None):
    import torch

    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3 * IS_SHUFFLED), torch.nn.Linear(8, 1))
    workers = {"num_workers": 2 * ("workers" in SCENARIO), "persistent_workers": "persistent" in SCENARIO}
    loader = (loader_class or torch.utils.data.DataLoader)(Rows(), batch_size=2, shuffle=IS_SHUFFLED, **workers)
    return model, torch.optim.Adam(model.parameters(), 0.01), loader


def loss_of(model, batch):
    count_step()
    return model(batch).square().mean()


def finish(model, averages):
    report([parameter.detach() for parameter in model.parameters()], averages)


def plain():
    model, optimizer, loader = build()
    averages = []
    for epoch in range(EPOCHS):
        total = 0.0
        for i, batch in enumerate(loader):
            loss = loss_of(model, batch)
            loss.backward()
            if (i + 1) % ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item()
        averages.append(total / BATCHES)
    finish(model, averages)


def with_resumable():
    import resumable

    model, optimizer, loader = build()
    averages = []
    with resumable.Run("run"):
        for epoch in resumable.loop(range(EPOCHS)):
            total = 0.0
            for i, batch in enumerate(resumable.loop(loader, save_every=EVERY)):
                loss = loss_of(model, batch)
                loss.backward()
                if (i + 1) % ACCUMULATE == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                total += loss.item()
            averages.append(total / BATCHES)
    finish(model, averages)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    model, optimizer, loader = build()
    averages = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            loss = loss_of(model, batch)
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            averages.append(self.trainer.callback_metrics["loss"].item())

        def configure_optimizers(self):
            return optimizer

    saver = ModelCheckpoint("run", every_n_train_steps=EVERY // ACCUMULATE, save_last=True)
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[saver], accumulate_grad_batches=ACCUMULATE, logger=False)
    trainer.fit(Module(), loader, ckpt_path="run/last.ckpt" if os.path.exists("run/last.ckpt") else None)
    finish(model, averages)


def with_accelerate():
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    model, optimizer, loader = build()
    averages = []
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    done = max((int(name[5:]) for name in os.listdir() if name.startswith("step_")), default=0)
    if done:
        accelerator.load_state(f"step_{done}")
    for epoch in range(done // BATCHES, EPOCHS):
        total = 0.0
        loader.set_epoch(epoch)
        for i, batch in enumerate(
            accelerator.skip_first_batches(loader, done % BATCHES) if done % BATCHES else loader, done % BATCHES
        ):
            loss = loss_of(model, batch)
            accelerator.backward(loss)
            if (i + 1) % ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item()
            done += 1
            if done % EVERY == 0:
                accelerator.save_state(f"step_{done}")
        averages.append(total / BATCHES)
    finish(model, averages)


def with_ignite():
    import torch
    from ignite.engine import DeterministicEngine, Events
    from ignite.handlers import Checkpoint, DiskSaver, ProgressBar
    from ignite.metrics import Average

    model, optimizer, loader = build()
    averages = []

    def step(engine, batch):
        loss = loss_of(model, batch)
        loss.backward()
        if engine.state.iteration % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    trainer, average = DeterministicEngine(step), Average()
    average.attach(trainer, "loss")
    ProgressBar(file=sys.stdout).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: averages.append(trainer.state.metrics["loss"]))
    saved = {"trainer": trainer, "model": model, "optimizer": optimizer, "average": average}
    saver = Checkpoint(saved, DiskSaver("run", require_empty=False))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=EVERY), saver)
    for name in os.listdir("run"):
        Checkpoint.load_objects(saved, torch.load(f"run/{name}", weights_only=False))
    trainer.run(loader, max_epochs=EPOCHS)
    finish(model, averages)


def with_torchdata():
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer, loader = build(StatefulDataLoader)
    averages = []
    saved, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if os.path.exists("state.pt"):
        state, done = torch.load("state.pt", weights_only=False)
        for name, target in saved.items():
            target.load_state_dict(state[name])
    for epoch in range(done // BATCHES, EPOCHS):
        total = 0.0
        for i, batch in enumerate(loader, done % BATCHES):
            loss = loss_of(model, batch)
            loss.backward()
            if (i + 1) % ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.item()
            done += 1
            if done % EVERY == 0:
                torch.save(({name: target.state_dict() for name, target in saved.items()}, done), "state.pt")
        averages.append(total / BATCHES)
    finish(model, averages)


def with_ravex():
    import ravex

    @ravex.train_loop(checkpoint_every=EVERY // ACCUMULATE, max_steps=EPOCHS * BATCHES // ACCUMULATE)
    def train():
        model, optimizer, loader = build()
        averages = []
        for epoch in range(EPOCHS):
            total = 0.0
            for i, batch in enumerate(loader):
                loss = loss_of(model, batch)
                loss.backward()
                if (i + 1) % ACCUMULATE == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                total += loss.item()
            averages.append(total / BATCHES)
        finish(model, averages)

    train()


def tf_build():
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3 * IS_SHUFFLED), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *layers])
    optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps=ACCUMULATE if ACCUMULATE > 1 else None)
    optimizer.build(model.trainable_variables)
    data = tf.data.Dataset.from_tensor_slices(Rows().rows)
    data = data.shuffle(99) if IS_SHUFFLED else data
    data = data.map(lambda row: row + tf.random.uniform([])) if IS_AUGMENTED else data

    def step(batch):
        count_step()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return float(loss)

    return model, optimizer, data.batch(2), step


def tf_plain():
    model, optimizer, data, step = tf_build()
    averages = []
    for epoch in range(EPOCHS):
        total = 0.0
        for batch in data:
            total += step(batch)
        averages.append(total / BATCHES)
    report(model.get_weights(), averages)


def tf_with_checkpoint():
    import tensorflow as tf

    model, optimizer, data, step = tf_build()
    averages = []
    batches = iter(data.repeat())
    checkpoint = tf.train.Checkpoint(done=tf.Variable(0), model=model, optimizer=optimizer, batches=batches)
    manager = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=3)
    checkpoint.restore(manager.latest_checkpoint)
    for epoch in range(int(checkpoint.done) // BATCHES, EPOCHS):
        total = 0.0
        for _ in range(int(checkpoint.done) % BATCHES, BATCHES):
            total += step(next(batches))
            if checkpoint.done.assign_add(1) % EVERY == 0:
                manager.save()
        averages.append(total / BATCHES)
    report(model.get_weights(), averages)


def jax_build():
    import flax.linen as nn
    import grain
    import jax
    import optax
    from flax.training.train_state import TrainState

    model = nn.Sequential([nn.Dense(8), nn.Dropout(0.3 * IS_SHUFFLED, deterministic=False), nn.Dense(1)])
    params = model.init(jax.random.key(0), Rows().rows)
    optimizer = optax.MultiSteps(optax.adam(0.01), ACCUMULATE)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
    data = grain.MapDataset.source(list(Rows().rows)).seed(0)
    data = (data.shuffle() if IS_SHUFFLED else data).repeat(EPOCHS)
    data = data.random_map(lambda row, rng: row + rng.random(dtype="float32")) if IS_AUGMENTED else data

    @jax.jit
    def update(state, batch):
        keys = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}
        loss, gradients = jax.value_and_grad(lambda it: (model.apply(it, batch, rngs=keys) ** 2).mean())(state.params)
        return state.apply_gradients(grads=gradients), loss

    def step(state, batch):
        count_step()
        state, loss = update(state, batch)
        return state, float(loss)

    return state, iter(data.batch(2).to_iter_dataset()), step


def jax_finish(state, averages):
    report(sys.modules["jax"].tree.leaves(state.params), averages)


def jax_plain():
    state, batches, step = jax_build()
    averages = []
    for epoch in range(EPOCHS):
        total = 0.0
        for _ in range(BATCHES):
            state, loss = step(state, next(batches))
            total += loss
        averages.append(total / BATCHES)
    jax_finish(state, averages)


def jax_with_orbax():
    import orbax.checkpoint as ocp
    from grain.checkpoint import CheckpointRestore, CheckpointSave

    state, batches, step = jax_build()
    averages = []
    manager = ocp.CheckpointManager(os.path.abspath("run"), options=ocp.CheckpointManagerOptions(max_to_keep=3))
    if done := manager.latest_step() or 0:
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=CheckpointRestore(batches))
        state = manager.restore(done, args=wanted).state
    for epoch in range(done // BATCHES, EPOCHS):
        total = 0.0
        for _ in range(done % BATCHES, BATCHES):
            state, loss = step(state, next(batches))
            total += loss
            if (done := done + 1) % EVERY == 0:
                manager.save(
                    done, args=ocp.args.Composite(state=ocp.args.StandardSave(state), data=CheckpointSave(batches))
                )
        averages.append(total / BATCHES)
    manager.wait_until_finished()
    jax_finish(state, averages)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
