"""The manual's examples run as they stand."""

import re
from pathlib import Path

import pytest

import ocdsl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)) for page in PAGES]
    return [pytest.param(texts, id=page.stem) for page, texts in found if texts]


@pytest.mark.parametrize("texts", blocks("oc"))
def test_problems_have_no_mistakes(texts):
    assert all(ocdsl.parse(text).warnings == () for text in texts)


@pytest.mark.parametrize("texts", blocks("python"))
def test_python_runs(texts, tmp_path, monkeypatch):
    (tmp_path / "problems").symlink_to(ROOT / "problems")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(texts), {})


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = [line for line in PAGES[0].read_text("utf-8").splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
