"""Which of a trainer's code is installed. Each function gives the files, from a draft and what lays out its script."""

from generated.shapes import module_source

PACKAGE = "site-packages/lab"
FIND_THE_PACKAGE = """import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'site-packages'))
"""


def _helpers(draft, source, path):
    return {path: module_source(*draft.other_module)} if "import helpers" in source else {}


def in_a_script(draft, script):
    source = script()
    return {"train.py": source} | _helpers(draft, source, "helpers.py")


def all_in_an_installed_package(draft, script):
    source = script()
    return {
        "train.py": f"{FIND_THE_PACKAGE}import lab.training\n",
        f"{PACKAGE}/__init__.py": "",
        f"{PACKAGE}/training.py": source.replace("import helpers", "from lab import helpers"),
    } | _helpers(draft, source, f"{PACKAGE}/helpers.py")


def with_the_classes_of_its_state_installed(draft, script):
    source = script("from lab import *")
    return {
        "train.py": FIND_THE_PACKAGE + source,
        f"{PACKAGE}/__init__.py": module_source(*draft.parts),
    } | _helpers(draft, source, "helpers.py")


INSTALLED = [all_in_an_installed_package, with_the_classes_of_its_state_installed]
