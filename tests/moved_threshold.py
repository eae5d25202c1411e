"""Runs a script with one of the scan's thresholds moved: `moved_threshold.py NAME SHIFT SCRIPT`."""

import runpy
import sys

from resumable import _arrays
from resumable._state.base import thresholds

THRESHOLDS = {name: value for name, value in vars(thresholds).items() if name.isupper()} | {"SAMPLES": _arrays.SAMPLES}


def move(name, shift, assign=setattr):
    """Also in each module that has imported it. One that is loaded later gets the moved value by itself."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("resumable") and vars(module).get(name) == THRESHOLDS[name]:
            assign(module, name, THRESHOLDS[name] + shift)


if __name__ == "__main__":
    move(sys.argv[1], int(sys.argv[2]))
    runpy.run_path(sys.argv[3], run_name="__main__")
