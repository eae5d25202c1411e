"""Runs a script as a new interpreter would under the drill. A forked child never reads `sitecustomize`."""

import runpy
import sys
from pathlib import Path

from resumable._probe import clock, services, writes
from resumable._system.imports import watching_imports

writes.install()
clock.install()
services.install(watching_imports)
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
