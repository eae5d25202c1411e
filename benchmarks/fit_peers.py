"""Each library's own way to resume, beside ours, on the trainers of `tests/trainers/fitting`.

Each is killed in its first, second and third epoch, one trial for each, and compared with its own unbroken run.
"""

import sys
import tempfile
from pathlib import Path

from common import table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import LAUNCH, TRAINERS, Child, results

KILLS = (3, 5, 8)
#: The harness's imports, the script with its words, and what the library's own way is.
LIBRARIES = {
    "Transformers": ("transformers", "with_transformers.py", "`resume_from_checkpoint`"),
    "Lightning": ("lightning", "with_lightning.py", "`ckpt_path`"),
    "Keras": ("keras on tensorflow", "with_keras.py", "`BackupAndRestore`"),
    "Stable-Baselines3": ("stable-baselines", "with_stable_baselines.py PPO", "`CheckpointCallback` and `load`"),
}


def weights(child):
    return [line.split(",")[0] for line in results(child.wait().output)]


def exact_trials(imports, launcher, words):
    command = [TRAINERS / "fitting" / words[0], *words[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        expected, count = weights(Child(command, Path(scratch, "plain"), imports)), 0
        assert expected
        for kill in KILLS:
            folder = Path(scratch, str(kill))
            assert Child([*launcher, *command], folder, imports, {"STOP": f"SIGKILL {kill}"}).wait().code == -9
            rerun = Child([*launcher, *command], folder, imports)
            found = weights(rerun)
            assert found, rerun.output
            count += found == expected and rerun.output.count("<step") < 9
    return f"{count} of {len(KILLS)}"


def row(library):
    imports, script, own_way = LIBRARIES[library]
    words = script.split()
    return library, own_way, exact_trials(imports, [], [*words, "own-resume"]), exact_trials(imports, LAUNCH, words)


if __name__ == "__main__":
    table(["library", "its own way", "exact by that", "exact by `resumable run`"], map(row, sys.argv[1:] or LIBRARIES))
