"""The code in the docs runs, and their diffs are true of the examples."""

import re
import shlex

import pytest

from harness import ROOT, Child
from resumable._tools.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
