"""The code in the docs runs, and their diffs are true of the examples."""

import ast
import pickle
import re
import shlex
from pathlib import Path

import pytest

import resumable
from harness import ROOT, Child
from resumable._tools.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "resumable/help").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_code_and_commands_run(tmp_path, page):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    child = Child([tmp_path / "page.py"], tmp_path, "torch").wait()
    assert child.code == 0, child.output
    for command in re.findall(r"^\$ resumable (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        assert main(shlex.split(command)) == 0, command


def test_diffs_show_the_examples_as_they_are():
    diffs = [diff for page in PAGES for diff in blocks(page, "diff")]
    assert len(diffs) == 6
    for diff in diffs:
        title, *lines = diff.splitlines()
        source = (ROOT / title.removeprefix("# ")).read_text()
        assert [line for line in lines if line[0] != "-" and line[1:].strip() not in f"{source}..."] == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    links = [(page, *it) for page in PAGES for it in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())]
    assert len(links) > 100
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)


SOURCES = [path for folder in ("resumable", "adapters") for path in (ROOT / folder).rglob("*.py")]


def test_every_warning_and_error_names_a_page():
    calls = [(path, it) for path in SOURCES for it in ast.walk(ast.parse(path.read_text())) if type(it) is ast.Call]
    names = ("ResumeError", "warn", "warn_once", "warn_of_loss", "refuse_inexact")
    messages = [(path, it) for path, it in calls if getattr(it.func, "id", getattr(it.func, "attr", "")) in names]
    unnamed = [(path.name, it.lineno) for path, it in messages if "page" not in {key.arg for key in it.keywords}]
    assert len(messages) > 80 and [name for name, _ in unnamed] == ["_errors.py"], unnamed


def test_every_page_is_named_and_listed_and_the_command_prints_it(capsys):
    source = "".join(path.read_text() for path in SOURCES)
    pages = {page.stem for page in (ROOT / "resumable/help").glob("*.md")} - {"README"}
    assert set(re.findall(r'(?:page ?= ?"|resumable help )([a-z-]+)', source)) <= pages
    assert {page for page in pages if f'"{page}"' not in source and f"help {page}" not in source} == set()
    assert main(["help"]) == 0
    assert set(re.findall(r"\[([a-z-]+)\]", capsys.readouterr().out)) == pages
    for page in pages:
        assert main(["help", page]) == 0
        assert re.search("## Why it came.*## What to do", capsys.readouterr().out, re.DOTALL)
    assert main(["help", "live-iter"]) == 2 and "mean live-iterator?" in capsys.readouterr().err


def test_a_message_ends_with_one_page_however_many_it_quotes():
    with resumable.Run("run", bar=False):
        for _ in resumable.loop(range(1)):
            pass
    Path("run/ckpt-00000001/manifest.json").write_text("cut")
    with pytest.raises(resumable.ResumeError, match=r"\(See: resumable help damaged\)$") as caught:
        resumable.load("run")
    assert str(pickle.loads(pickle.dumps(caught.value))).count("resumable help") == 1


def test_the_code_map_names_every_file_of_the_core_and_nothing_that_is_gone():
    text = (ROOT / "docs/code-map.md").read_text()
    files = [*SOURCES, *(path for folder in ("tests", "benchmarks") for path in (ROOT / folder).rglob("*.py"))]
    assert [it for it in re.findall(r"`([\w/]+\.py)`", text) if not any(path.match(it) for path in files)] == []
    tests = "".join(path.read_text() for path in files if path.name.startswith("test_"))
    assert [it for it in re.findall(r"`(test_\w+)`", text) if f"def {it}" not in tests] == []
    core = [
        path
        for folder in ("_data", "_engine", "_files", "_loops", "_program", "_state", "_storage")
        for path in (ROOT / "resumable" / folder).rglob("[a-z]*.py")
    ]
    assert [path for path in core if not re.search(rf"[`/]{path.stem}(\.py)?`", text)] == []
