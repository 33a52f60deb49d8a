"""The manual's examples run as they stand, and what it lists is what there is."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app
from ocdsl.methods import AUTOMATIC, METHODS
from ocdsl.model.build.functions import BUILT_IN

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))}
NUMBER = re.compile(r"(-?\d[\d.]*(?:e-?\d+)?)")


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def pages_with(language):
    return [pytest.param(text, id=page.stem) for page, text in PAGES.items() if blocks(language, text)]


def settle_in(folder, text):
    """With the bundled problems, and each of the page's own that starts with its file's name."""
    (folder / "problems").symlink_to(ROOT / "problems")
    for problem in blocks("oc", text):
        if named := re.match(r"# (\w+\.oc)\n", problem):
            (folder / named[1]).write_text(problem, "utf-8")
    return folder


def same_line(shown, printed):
    """Errors and last digits differ between machines."""
    a, b = (NUMBER.split(" ".join(line.split())) for line in (shown, printed))
    numbers = [[float(number.rstrip(".")) for number in parts[1::2]] for parts in (a, b)]
    return a[::2] == b[::2] and numbers[0] == pytest.approx(numbers[1], abs=1e-5)


@pytest.mark.parametrize("text", pages_with("oc"))
def test_problems_have_no_mistakes(text):
    assert all(ocdsl.parse(problem).warnings == () for problem in blocks("oc", text))


@pytest.mark.parametrize("text", pages_with("python"))
def test_python_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(settle_in(tmp_path, text))
    exec("\n".join(blocks("python", text)), {})


@pytest.mark.parametrize("text", pages_with("console"))
def test_commands_print_what_is_shown(text, tmp_path, monkeypatch):
    monkeypatch.chdir(settle_in(tmp_path, text))
    for block in blocks("console", text):
        command, *shown = block.splitlines()
        result = CliRunner().invoke(app, shlex.split(command.removeprefix("$ ocdsl")))
        assert result.exit_code == 0, result.output
        printed = iter(result.stdout.splitlines())
        for line in shown:
            assert line == "…" or any(same_line(line, other) for other in printed), (line, result.stdout)


def test_the_commands_flags_and_problems_that_are_named_exist():
    commands = typer.main.get_command(app).commands
    for page, text in PAGES.items():
        for name, rest in re.findall(r"(?:`|^\$ |^(?=ocdsl \w+ \S+\.oc))ocdsl ([a-z]+)([^`\n]*)", text, re.M):
            flags = {flag for param in commands[name].params for flag in param.opts}
            assert set(re.findall(r" (--?[a-z]+)", rest)) <= {*flags, "--help"}, (page.name, name, rest)
        for path in re.findall(r"\b(?:problems|examples|benchmarks)/[a-z]\w*\.\w+", text):
            assert (ROOT / path).exists(), (page.name, path)
    assert all(f"`ocdsl {name}" in PAGES[DOCS / "usage.md"] for name in commands)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / (path or page.name)).resolve()
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_readme_lists_every_page_and_counts_the_methods():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []
    assert f" {len(METHODS)} methods" in readme


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_methods_row_and_pages_have_its_options(method):
    text = PAGES[DOCS / "methods.md"]
    (row,) = re.findall(rf"^\| [^|]*\[`{method.name}`\].*", text, re.M)
    _, _, _, figure, listed, *_ = row.split("|")
    if "learning.md" in row:
        listed += re.search(r"All take ([^.]*)", text)[1]
    options = {field.name.removesuffix("_") for field in dataclasses.fields(method.options)}
    assert set(re.findall(r"`(\w+)`", listed)) == options
    assert figure.strip() == method.figure
    explained = "".join(PAGES[DOCS / name] for name in re.findall(r"\((\w+\.md)", row))
    assert {name for name in options if f"`{name}`" not in explained} == set()


def test_the_automatic_order_is_the_registrys():
    order = PAGES[DOCS / "methods.md"].split("\n\n")[2]
    listed = re.findall(r"`(\w+)`(?: \(up to (\d) states\))?", order)
    assert [(name, float(most or "inf")) for name, most in listed] == [(m.name, n) for m, n in AUTOMATIC]


def test_the_language_lists_every_function():
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGES[DOCS / "language.md"]))
    assert BUILT_IN.keys() <= set(re.findall(r"\w+", code))


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = [line for line in PAGES[ROOT / "README.md"].splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
