"""A new rate and a longer horizon, where the loop is a library's."""

import re

import pytest

from harness import LAUNCH, Child

pytestmark = pytest.mark.slow

HEAD = """
import os, sys
RATE, EPOCHS, KIND = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
def step_done(step, rate):
    print(f"\\nrate {step} {float(rate):.6g}", flush=True)
    if os.environ.get("STOP") == str(step):
        os.kill(os.getpid(), 9)
"""
TRANSFORMERS = """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        step_done(trainer.state.global_step, trainer.optimizer.param_groups[0]["lr"])
        return {"loss": super().forward(x).square().mean()}
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, num_train_epochs=EPOCHS, learning_rate=RATE, lr_scheduler_type=KIND,
    warmup_steps=2, save_strategy="no", report_to=[], use_cpu=True, dataloader_num_workers=EPOCHS % 2,
)
trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 8)
trainer.train()
"""
KERAS = """
import keras, numpy as np
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
rate = keras.optimizers.schedules.CosineDecay(RATE, 4 * EPOCHS) if KIND == "cosine" else RATE
model.compile(keras.optimizers.Adam(rate), "mse")
class Steps(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        step_done(int(model.optimizer.iterations), model.optimizer.learning_rate)
model.fit(np.ones((8, 1)), np.ones(8), 2, EPOCHS, verbose=0, callbacks=[Steps()])
"""
OPTAX = """
import jax, jax.numpy as jnp, optax
rate = optax.cosine_decay_schedule(RATE, 4 * EPOCHS) if KIND == "cosine" else RATE
optimizer = optax.inject_hyperparams(optax.sgd)(rate) if KIND == "injected" else optax.sgd(rate)
weight = jnp.zeros(())
state = optimizer.init(weight)
update = jax.jit(optimizer.update)
for step in range(4 * EPOCHS):
    change, state = update(jax.grad(lambda it: -it)(weight), state)
    weight = optax.apply_updates(weight, change)
    step_done(step, change)
"""


@pytest.mark.parametrize(
    ("script", "imports", "kind"),
    [
        (TRANSFORMERS, "transformers", "cosine"),
        (KERAS, "keras on tensorflow", "cosine"),
        (KERAS, "keras on tensorflow", "constant"),
        (KERAS, "keras on torch", "constant"),
        (OPTAX, "jax", "cosine"),
        (OPTAX, "jax", "injected"),
    ],
    ids=lambda value: value[:20].split()[-1],
)
def test_the_run_goes_on_with_the_rate_that_the_new_settings_give(tmp_path, script, imports, kind):
    (path := tmp_path / "train.py").write_text(HEAD + script)

    def rates(folder, *words, stop=""):
        child = Child([*LAUNCH, path, *words, kind], tmp_path / folder, imports, {"STOP": stop}).wait()
        assert child.code == (-9 if stop else 0), child.output
        return re.findall(r"^rate (.*)$", child.output, re.MULTILINE)

    rates("killed", 0.1, 2, stop="5")
    assert rates("killed", 0.04, 3) == rates("straight", 0.04, 3)[5:]
