"""Who resumes exactly? One trainer, written for each library as its docs recommend, killed in mid-epoch.

Each version is compared with its own unbroken run. `lines changed` counts the lines of `peer_trainers.py`
that a version adds to or alters in the plain loop of its framework.
"""

import difflib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

from common import table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import peer_trainers

import harness

SCENARIOS = ["plain", "shuffle with dropout", "augmentation", "workers", "persistent workers", "accumulation"]
LIBRARIES = {
    "resumable run": "plain",
    "resumable, wrapped": "with_resumable",
    "Lightning": "with_lightning",
    "Accelerate": "with_accelerate",
    "Ignite": "with_ignite",
    "torchdata": "with_torchdata",
    "ravex": "with_ravex",
    "resumable run (TensorFlow)": "tf_plain",
    "tf.train.Checkpoint": "tf_with_checkpoint",
    "resumable run (JAX)": "jax_plain",
    "Orbax with Grain": "jax_with_orbax",
}
#: It has no count of steps to save by, so it saves before each.
UNCHANGED = [*harness.LAUNCH, "--bar", "tqdm"]
harness.IMPORTS["peers"] = [
    "torch._dynamo",
    "lightning",
    "accelerate",
    "ignite.handlers",
    "torchdata.stateful_dataloader",
]


def framework_of(function):
    """The start of its name. PyTorch's have none."""
    return function.partition("with_")[0].removesuffix("plain")


def trial(function, scenario):
    """Whether the weights and the running average match the unbroken run's, and what the resume printed."""

    def run(folder, env):
        imports = {"tf_": "tensorflow", "jax_": "jax", "": "peers"}[framework_of(function)]
        command = [*UNCHANGED * function.endswith("plain"), peer_trainers.__file__, function, scenario]
        child = harness.Child(command, folder, imports, env, strict=False).wait()
        found = harness.results(child.output)
        return json.loads(found[0].removeprefix("result:")) if found else None, child

    with tempfile.TemporaryDirectory() as folder:
        expected, straight = run(Path(folder, "straight"), {})
        _, killed = run(Path(folder, "killed"), {"KILL": "1"})
        resumed, child = run(Path(folder, "killed"), {})
        output, steps = child.output, straight.output.count(peer_trainers.STEP)
    if expected is None or resumed is None or killed.code != -9:
        return "fails", False, ""
    if output.count(peer_trainers.STEP) >= steps:
        return "starts over", False, ""
    is_exact = resumed["weights"] == expected["weights"]
    return "exact" if is_exact else "differs", resumed["averages"] == expected["averages"], output


def lines_changed(function):
    plain = getattr(peer_trainers, f"{framework_of(function)}plain")
    before, after = (
        [line.strip() for line in inspect.getsourcelines(it)[0][1:] if line.strip() and "import " not in line]
        for it in (plain, getattr(peer_trainers, function))
    )
    return sum(line.startswith("+ ") for line in difflib.ndiff(before, after))


def row(library):
    function = LIBRARIES[library]
    scenarios = [it for it in SCENARIOS if "workers" not in it or not framework_of(function)]
    found = {scenario: trial(function, scenario) for scenario in scenarios}
    _, has_average, output = found["plain"]
    counts = re.findall(rf"(\d+)/{peer_trainers.BATCHES}\b", output)
    place = peer_trainers.SAVED % peer_trainers.BATCHES  # some bars first draw after a step
    bar = "none" if not counts else "yes" if int(counts[0]) in (place, place + 1) else "no"
    verdicts = [found[scenario][0] if scenario in found else "n/a" for scenario in SCENARIOS]
    return library, *verdicts, lines_changed(function), "yes" if has_average else "no", bar


if __name__ == "__main__":
    table(
        ["library", *SCENARIOS, "lines changed", "average survives", "bar survives"],
        map(row, sys.argv[1:] or LIBRARIES),
    )
