"""A resume's set-up code does not repeat the work that it does only if its output folder is missing."""

import os
import runpy
import sys
import textwrap
from pathlib import Path

import pytest

from harness import results
from launching import QUICKLY, launch, write
from resumable._launcher.guards import is_a_guard

#: Each has `work()` done only for a folder that is missing.
GUARDS = {
    "if not": "if not os.path.exists(out):\n    os.makedirs(out)\n    work()",
    "else": "if Path(out).is_dir():\n    print('there')\nelse:\n    Path(out).mkdir()\n    work()",
    "a comparison": "if os.path.isdir(out) == False:\n    os.mkdir(out)\n    work()",
    "one of two reasons": "if len(out) > 9 or not os.path.exists(out):\n    os.makedirs(out)\n    work()",
    "an early return": "def f():\n    if os.path.exists(out):\n        return\n    os.mkdir(out)\n    work()\nf()",
    "continue": "for it in [out]:\n    if os.path.exists(it):\n        continue\n    os.mkdir(it)\n    work()",
    "a stored answer": "is_new = not os.path.exists(out)\nos.makedirs(out, exist_ok=True)\nif is_new:\n    work()",
    "a flag": "new = False\nif not os.path.exists(out):\n    os.mkdir(out)\n    new = True\nif new:\n    work()",
    "a helper": "def there(it):\n    return os.path.exists(it)\nif not there(out):\n    os.mkdir(out)\n    work()",
    "or": "os.path.exists(out) or (os.mkdir(out), work())",
    "a list of the missing": "for it in [it for it in [out] if not os.path.exists(it)]:\n    os.mkdir(it)\n    work()",
    "over several lines": "if not (\n    Path(out)\n    .exists()\n):\n    os.mkdir(out)\n    work()",
    "a listing": "if out not in os.listdir('.'):\n    os.mkdir(out)\n    work()",
    "try": "try:\n    os.mkdir(out)\n    work()\nexcept FileExistsError:\n    pass",
    "try and else": "try:\n    os.makedirs(out)\nexcept OSError:\n    pass\nelse:\n    work()",
    "suppress": "with contextlib.suppress(FileExistsError):\n    Path(out).mkdir()\n    work()",
    "without a source": "exec('if not os.path.exists(out): os.mkdir(out); work()')",
}
#: Nothing is done twice if these take the folder for missing.
OTHERS = {
    "only making": "if not os.path.exists(out):\n    print('making', out)\n    os.makedirs(out)\nwork()",
    "an assertion": "assert not os.path.exists(out)\nwork()",
    "a refusal": "if os.path.exists(out):\n    raise SystemExit('taken')\nwork()",
    "clearing": "if os.path.exists(out):\n    work()",
    "while": "while os.path.exists(out):\n    out += '_'\nwork()",
    "a helper": "def there(it):\n    return os.path.exists(it)\nwhile there(out):\n    out += '_'",
    "break": "for n in [0]:\n    if not os.path.exists(out):\n        os.mkdir(out)\n        work()\n        break",
    "next": "out = next(it for it in [out] if not os.path.exists(it))",
    "a choice of name": "out = out + '2' if os.path.exists(out) else out",
    "a count": "out = f'{out}{len(os.listdir())}'",
    "the highest": "if len(os.listdir()) > 9:\n    out += str(max(map(int, os.listdir())))",
    "after another reason": "if not work() and os.path.exists(out):\n    raise SystemExit('taken')",
    "mkdir": "os.makedirs(out)\nwork()",
    "try": "while True:\n    try:\n        os.mkdir(out)\n        break\n    except FileExistsError:\n        work()",
    "try, to explain": "try:\n    os.mkdir(out)\n    work()\nexcept FileExistsError:\n    raise SystemExit('taken')",
}
HEAD = "import contextlib, os\nfrom pathlib import Path\nout = 'out'\n"


def verdict_on_the_first_look(text, monkeypatch):
    Path("script.py").write_text(HEAD + text)
    verdicts = []

    def watch(name):
        stock = getattr(os, name)

        def look(*arguments, **options):
            if arguments in [(), (".",)] or str(arguments[0]) == "out":
                verdicts.append(is_a_guard(sys._getframe(1)))
            return stock(*arguments, **options)

        patches.setattr(os, name, look)

    with monkeypatch.context() as patches:
        for name in ("stat", "listdir", "mkdir"):
            watch(name)
        runpy.run_path(os.path.abspath("script.py"), {"work": list})
    return verdicts[0]


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_is_told_by_its_source(name, monkeypatch):
    assert verdict_on_the_first_look(GUARDS[name], monkeypatch)


@pytest.mark.parametrize("name", OTHERS)
def test_other_looks_are_no_guards(name, monkeypatch):
    assert not verdict_on_the_first_look(OTHERS[name], monkeypatch)


@pytest.mark.parametrize("name", ["if not", "a listing", "try and else"])
def test_data_that_is_split_as_the_folder_is_made_is_split_once(name):
    splitting = """
        from steps import step_done
        def work():
            os.mkdir("out/held")
            os.rename(f"data/{min(os.listdir('data'))}", "out/held/row")
        """
    training = """
        total = 0
        for step in range(6):
            total += sum(map(int, os.listdir("data")))
            Path("out/last").write_text(str(total))
            step_done()
        print("result:", total, Path("out/held/row").read_text())
        """
    write("train.py", HEAD + textwrap.dedent(splitting) + GUARDS[name] + textwrap.dedent(training))
    os.mkdir("data")
    for row in "1234":
        Path("data", row).write_text(row)
    *_, last = (launch(*QUICKLY, "train.py", KILL_AT=kill_at) for kill_at in "330")
    assert results(last.stdout) == ["result: 54 1"] and last.stdout.count("step\n") == 2, last.stderr
