"""Installs in fresh environments outside the checkout, and the core's tests on the other Pythons."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import EXAMPLES, ROOT, TRAINERS, is_thorough, python_without, results

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def fresh(python, folder, *requirements):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *requirements], check=True)
    return folder / "bin/python"


def resumes(python):
    def run(**env):
        env = os.environ | {"SAVE_EVERY": "1", "OPTIONS": '{"background": false}'} | env
        return subprocess.run(
            [python, shutil.copy(TRAINERS / "plain.py", ".")], env=env, capture_output=True, text=True
        )

    killed, resumed, straight = run(DIE_AT="1.2"), run(), run(RUN="straight")
    assert killed.returncode == -9 and resumed.stdout.startswith("step 1.2"), resumed.stderr
    return results(resumed.stdout) == results(straight.stdout) != []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.iterdir())


def test_a_wheel_resumes_a_loop_and_carries_its_types(tmp_path, wheel):
    python = fresh(sys.executable, tmp_path / "env", wheel)
    assert resumes(python)
    assert subprocess.run([python.with_name("resumable"), "verify", "run"]).returncode == 0
    missing = subprocess.run([python, "-c", "import resumable; resumable.Run('r', bar='rich')"], capture_output=True)
    assert b"pip install 'resumable-training[rich]'" in missing.stderr
    Path("user.py").write_text("import resumable\nfor x in resumable.loop([1]):\n    reveal_type(x)\n")
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py"]
    assert 'Revealed type is "int"' in subprocess.check_output(mypy, text=True).replace("builtins.", "")


def test_a_git_url_resumes_a_loop(tmp_path):
    assert resumes(fresh(sys.executable, tmp_path / "env", f"git+file://{ROOT}"))


@pytest.mark.parametrize(
    ("absent", "script"), [("tensorflow keras", "quickstart.py"), ("torch", "tf_function_digits.py")]
)
def test_each_framework_works_without_the_other(tmp_path, absent, script):
    command = [python_without(tmp_path / "env", absent), EXAMPLES / script, "--batch-size", "800", "--epochs"]
    subprocess.run([*command, "1"], check=True)
    assert b"resuming at epoch 1/1" in subprocess.run([*command, "2"], check=True, capture_output=True).stderr


def find_python(version):
    """On the PATH, or among pyenv's."""
    pyenv = sorted(Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob(f"versions/{version}.*/bin/python"))
    candidates = filter(None, [shutil.which(f"python{version}"), *pyenv])
    return next((it for it in candidates if not subprocess.run([it, "-V"], capture_output=True).returncode), None)


OTHER_PYTHONS = sorted({"3.11", "3.12", "3.13", "3.14"} - {sysconfig.get_python_version()})


@pytest.mark.parametrize("version", OTHER_PYTHONS)
def test_the_core_passes_with_no_framework_on(tmp_path, wheel, version):
    python = find_python(version)
    if python is None:
        pytest.skip(f"no Python {version} here")
    if not is_thorough() and any(find_python(newer) for newer in OTHER_PYTHONS if newer > version):
        pytest.skip("a newer one is tried, and `make thorough` tries all")
    python = fresh(python, tmp_path / "env", f"{wheel}[test-core]")
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t", ROOT / "tests/core"]
    # Those that depend on the interpreter: its instructions, its frames and the layout of its types.
    wanted = "test_loops test_pasts test_save_points test_variables passes_an_exact_script order_of_a_set"
    files = "left_behind one_that_python_makes idle_worker is_set_aside_and_told"
    others = "iterators cached_draws swapped_functions built_in_types"
    wanted = " or ".join(f"{wanted} {files} {others}".split())
    slow = "growing_buffer or any_tree or any_nesting or body_draws_from"  # and the same everywhere
    command += ["-k", f"({wanted}) and not ({slow})"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
