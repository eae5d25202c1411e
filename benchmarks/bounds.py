"""Tests the oldest releases that pyproject.toml allows, and the newest that there are."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import table

ROOT = Path(__file__).parent.parent
BARS, FRAMEWORKS = "progress,rich,notebook", "progress,rich,notebook,torch,tensorflow,s3"
SHOWN = (
    "filelock msgspec numpy pytimeparse2 tqdm wcwidth xxhash torch tensorflow jax keras progress rich ipywidgets s3fs"
)
#: What the tests themselves need. These come afterwards, and may not move what is under test.
CORE_TOOLS = "hypothesis psutil pytest pytest-timeout pytest-xdist safetensors pyte ipykernel jupyter-client"
ALL_TOOLS = f"{CORE_TOOLS} scikit-learn moto[s3] flask flask-cors tensorboard tensorboardX gymnasium pandas omegaconf"
JAX_TOOLS = f"{CORE_TOOLS} flax optax equinox grain"
#: An older release of each library that has the loop inside it.
FIT_TOOLS = f"{CORE_TOOLS} transformers==4.57.1 accelerate lightning==2.4.0 stable-baselines3==2.6.0 keras==3.10.0"
FIT_TOOLS += " torch==2.13.0 jax tensorboard"
FIT_TESTS = [
    f"fit/test_fit.py::test_is_exact_at_every_step[{words}]"
    for words in ("transformers workers", "lightning workers", "keras-jax", "PPO", "DQN")
]
JAX_TESTS = ["apart/test_jax.py", "apart/test_keras.py"]
CORE_TESTS = [
    *("core/test_api.py", "core/test_cli.py", "core/engine/test_setbacks.py"),
    *(f"core/state/test_{name}.py" for name in ("large_scopes", "state_kinds")),
    *(f"core/storage/test_{name}.py" for name in ("faults", "sharing", "untrusted")),
    "test_bars.py",
]
FRAMEWORK_TESTS = [
    *(f"pytorch/test_{it}.py" for it in "exactness many_tensors torch torch_replay torch_storage".split()),
    "pytorch/test_worker_signals.py",
    *("distributed", "gpu", "tf", "test_fixtures.py"),
]
LEFT_OUT = [
    # These need further libraries, whose own bounds would decide the versions.
    "sources_with_their_own_state_dict",
    "format-2-jax",
    "format-3-jax",
    "jax_processes",
    "rounding[accelerate",
    "rounding[trainer",
    "a_trainer_goes_on",
    # PyTorch 2.6 cannot run FSDP2 on a CPU.
    "rounding[fsdp",
    "shards_of_fsdp2",
    # These hold the draws of one build's dropout, which other builds do not repeat.
    "format-1-torch",
    "format-2-torch]",
    "format-3-torch]",
    # This holds the variables of one release's `fit`.
    "torch-keras-fit",
    # Keras itself cannot save a model under NumPy 1.
    "keras_can_save_a_model",
]
#: The frameworks have floors of their own, above the core's.
BOUNDS = {
    "oldest-core": ("lowest-direct", BARS, CORE_TOOLS, CORE_TESTS),
    "oldest": ("lowest-direct", FRAMEWORKS, ALL_TOOLS, FRAMEWORK_TESTS),
    "oldest-jax": ("lowest-direct", "jax,keras", JAX_TOOLS, JAX_TESTS),
    "older-fit": ("highest", "progress", FIT_TOOLS, FIT_TESTS),
    "newest-jax": ("highest", "jax,keras", JAX_TOOLS, JAX_TESTS),
    "newest": ("highest", FRAMEWORKS, ALL_TOOLS, CORE_TESTS + FRAMEWORK_TESTS),
}


def install(bound, folder):
    """Returns the interpreter, and the version of each package."""
    resolution, extras, tools, _ = BOUNDS[bound]
    python, uv = folder / "bin/python", [sys.executable, "-m", "uv", "--quiet"]
    pip = [*uv, "pip", "install", "--python", python]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*pip, "--resolution", resolution, "--editable", f"{ROOT}[{extras}]"], check=True)
    frozen = subprocess.check_output([sys.executable, "-m", "uv", "pip", "freeze", "--python", python], text=True)
    versions = dict(line.split("==") for line in frozen.splitlines() if line.split("==")[0] in SHOWN.split())
    subprocess.run([*pip, *tools.split(), *map("==".join, versions.items())], check=True)
    return python, versions


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BOUNDS)
    parser.add_argument("--folder", type=Path, help="where to keep the environments, for a second run")
    args = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)
    versions, codes = {}, {}
    for bound in [args.only] if args.only else BOUNDS:
        with tempfile.TemporaryDirectory() as scratch:
            python, versions[bound] = install(bound, (args.folder or Path(scratch)).absolute() / bound)
            pytest = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal", "-p", "no:cacheprovider"]
            env = os.environ | ({"JAX_NUM_CPU_DEVICES": "4", "KERAS_BACKEND": "jax"} if "jax" in bound else {})
            command = [*pytest, "-k", f"not ({' or '.join(LEFT_OUT)})", *BOUNDS[bound][-1]]
            codes[bound] = subprocess.run(command, cwd=ROOT / "tests", env=env).returncode
    rows = [[name, *(found.get(name, "") for found in versions.values())] for name in SHOWN.split()]
    table(["package", *versions], [*rows, ["the tests", *("failed" if it else "passed" for it in codes.values())]])
    sys.exit(any(codes.values()))
