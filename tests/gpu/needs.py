"""Says at once what `make gpu` lacks. It imports only the standard library until it has looked."""

import re
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path


def plain(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
wanted = [it for it in project["dependencies"] if ";" not in it] + project["optional-dependencies"]["test-core"]
present = {plain(it.name) for it in distributions() if it.name}
if missing := [it for it in [*wanted, "torch"] if plain(it) not in present]:
    sys.exit(f"make gpu needs these packages: {' '.join(missing)}")
if "jax" not in present:
    print("JAX is not installed, so it is not tested")

import torch  # noqa: E402

sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU")
