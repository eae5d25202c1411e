"""The loop is inside a library, and no line of the trainer is ours."""

import time

import pytest

from fitting import Fitting
from harness import LAUNCH, Child, results, scalars
from harness import TRAINERS as TRAINERS_FOLDER

pytestmark = pytest.mark.slow

TRAINERS = {
    "transformers": ("transformers", "with_transformers.py"),
    "trl": ("trl", "with_transformers.py", "trl"),
    "lightning": ("lightning", "with_lightning.py"),
    "bare-lightning": ("lightning", "with_bare_lightning.py"),
    **{f"keras-{name}": (f"keras on {name}", "with_keras.py") for name in ("tensorflow", "jax", "torch")},
    **{name: ("stable-baselines", "with_stable_baselines.py", name) for name in ("PPO", "DQN", "SAC")},
}


def fitting(folder, words):
    name, *others = words.split()
    return Fitting(folder, *TRAINERS[name], *others)


@pytest.mark.parametrize(
    "words",
    ["transformers workers", "lightning workers", "keras-tensorflow", "keras-jax", "keras-torch loader", "PPO", "DQN"],
)
def test_is_exact_at_every_step(tmp_path, words):
    fitting(tmp_path, words).assert_exact_at_every_step()


@pytest.mark.parametrize(
    "words",
    [
        *["transformers with seq2seq", "transformers decorated workers persistent", "trl"],
        *["lightning with tensorboard", "lightning decorated workers persistent", "bare-lightning"],
        *["keras-tensorflow with tf.data tensorboard", "keras-jax decorated pydataset", "keras-torch"],
        *["keras-tensorflow tf.data repeated", "keras-jax endless", "keras-jax twice"],
        *["SAC with", "PPO decorated"],
    ],
)
def test_is_exact_after_a_kill_and_a_signal(tmp_path, words):
    fitting(tmp_path, words).assert_exact_when_stopped_twice()


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_our_checkpoint_and_our_signals_win_over_the_librarys(tmp_path, name):
    trainer = fitting(tmp_path, f"{name} with own-resume")
    output = trainer.assert_exact([f"SIGTERM {trainer.steps[4]}", f"SIGINT {trainer.steps[6]}"])
    assert "is not used, since this run goes on from its own checkpoint" in output


def test_a_trainers_events_stay_in_one_folder(tmp_path):
    script = TRAINERS_FOLDER / "fitting/with_transformers.py"
    for stop in "SIGKILL 5", "":
        child = Child([*LAUNCH, script, "tensorboard"], tmp_path, "transformers", {"STOP": stop}).wait()
        assert "will write to another" not in child.output
        time.sleep(1)  # the folder is named by the second
    (folder,) = tmp_path.glob("out/runs/*")
    assert child.code == 0 and "<step 4>" not in child.output, child.output
    assert [step for _, tag, step, _ in scalars(folder) if tag == "train/loss"] == [2, 4, 6, 8]


@pytest.mark.parametrize(("words", "epoch"), [("pydataset", [4, 5, 6]), ("in-pairs", [3, 4])])
def test_keras_saves_between_epochs_where_tensorflow_has_the_data(tmp_path, words, epoch):
    trainer = fitting(tmp_path, f"keras-tensorflow {words}")
    trainer.launch(f"SIGKILL {epoch[-1]}")
    trainer.assert_exact([], first=epoch[0])


def test_a_release_with_other_loops_is_told_of_before_it_trains(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from stable_baselines3 import PPO\n"
        "from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm\n"
        "OnPolicyAlgorithm.collect_rollouts = lambda *given, **named: print('collecting')\n"
        "PPO('MlpPolicy', 'CartPole-v1').learn(1)\n"
    )
    child = Child([*LAUNCH, script], tmp_path, "stable-baselines").wait()
    told = child.output.index("the loops of Stable-Baselines3's learn in stable_baselines3 2.")
    assert child.code == 0 and told < child.output.index("collecting")


def test_a_long_call_into_another_library_is_told_of_by_name(tmp_path):
    library = tmp_path / "site-packages" / "boosting.py"
    library.parent.mkdir()
    library.write_text("import time\nclass Trees:\n    def grow(self):\n        time.sleep(1.5)\n")
    (script := tmp_path / "train.py").write_text("import boosting\nboosting.Trees().grow()\n")
    (tmp_path / "sooner.py").write_text(
        "from resumable._engine.shared.observers import NoLoopYet\nNoLoopYet.SECONDS = 0.5\nimport resumable.__main__"
    )
    child = Child([tmp_path / "sooner.py", "run", script], tmp_path, env={"PYTHONPATH": str(library.parent)}).wait()
    assert "the program is in boosting.Trees.grow. If this is set-up" in child.output


def test_no_library_is_left_patched(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import builtins, resumable, stable_baselines3 as sb3\n"
        "look = lambda: (sb3.DQN.__mro__[1].learn, sb3.DQN.__mro__[1].learn.__code__, set(vars(builtins)))\n"
        "before = look()\n"
        "with resumable.Run('run'):\n"
        "    sb3.DQN('MlpPolicy', 'CartPole-v1').learn(8)\n"
        "assert look() == before\n"
    )
    child = Child([script], tmp_path, "stable-baselines").wait()
    assert child.code == 0 and "chose the loops of Stable" in child.output, child.output


WITH_A_CLI = """
import os, signal, torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

class Task(BoringModel):
    def on_train_batch_start(self, batch, index):
        if os.environ.get("STOP") == str(self.global_step):
            os.kill(os.getpid(), signal.SIGKILL)

defaults = {"max_steps": 6, "accelerator": "cpu", "limit_val_batches": 0}
cli = LightningCLI(Task, seed_everything_default=0, trainer_defaults=defaults)
print("\\nresult:", cli.model.layer.bias.tolist(), os.listdir("lightning_logs"))
"""


def test_lightnings_command_line_goes_on_in_its_folder(tmp_path):
    (script := tmp_path / "train.py").write_text(WITH_A_CLI)
    plain = Child([script, "fit"], tmp_path / "plain", "lightning").wait()
    _, rerun = (Child([*LAUNCH, script, "fit"], tmp_path, "lightning", {"STOP": it}).wait() for it in ("4", ""))
    assert "resuming at epoch 0, step 4" in rerun.output, rerun.output
    assert results(rerun.output) == results(plain.output) != []
