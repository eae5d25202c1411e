"""Writes the project's entry points into a folder, so that a checkout can run without being installed."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
folder = Path(sys.argv[1], f"resumable_training-{project['version']}.dist-info")
folder.mkdir(parents=True, exist_ok=True)
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
with (folder / "entry_points.txt").open("w") as file:
    for group, points in project["entry-points"].items():
        print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
