"""The sections of a report. All text is escaped where it enters, and the page may run and fetch nothing."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from importlib.resources import files
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pygments import highlight
from pygments.formatters import HtmlFormatter

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic import derive
from ocdsl.derive.symbolic.mathml import mathml
from ocdsl.highlighting import OcLexer
from ocdsl.model.errors import ProblemError
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe, names_in
from ocdsl.results.origin import Origin, versions
from ocdsl.results.report import Contents
from ocdsl.results.statement import statement
from ocdsl.results.summary import Summary, Table
from ocdsl.results.text import measured

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_CHARACTERS, _MOST_ROWS = 10**5, 200
_NO_MODEL = "The saved solution does not hold this problem's data. To derive it, give `report` the problem."


def page(contents: Contents, given: Model | None) -> str:
    kept = contents.origin
    model = given or (kept.model if isinstance(kept, Origin) else _rebuilt(kept))
    # How it was computed is the result's to say, even when the problem is given.
    run = {key: kept[key] for key in ("options", "versions") if key in kept}
    origin = {**Origin(given), **run} if given else kept
    facts = [fact for fact in contents.summary.facts if fact[0] not in ("details", "seed")]
    tables = list(contents.summary.tables)
    # The table of a sweep or a verification is its answer. A path's numbers only back its plot.
    answer = replace(contents.summary, facts=facts, tables=[] if contents.diagnostics else tables)
    sections = {
        "Answer": answer.html() + "".join(map(_picture, contents.drawn)),
        "Problem": _problem(origin, model) if origin else "",
        "Derivation": _derivation(model) if origin else "",
        "Evidence": _evidence(contents.diagnostics, tables) if contents.diagnostics else "",
        "Run": _run(origin, contents.seed),
    }
    shown = {name: body for name, body in sections.items() if body}
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    colours = HtmlFormatter(nobackground=True).get_style_defs("pre")  # type: ignore[no-untyped-call]
    title = escape(origin.get("name", "ocdsl"))
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>",
            f"<style>\n{style}{colours}\n</style>",
            f"</head>\n<body>\n<h1>{title}</h1>",
            "<nav>" + " ".join(f'<a href="#{name}">{name}</a>' for name in shown) + "</nav>",
            *(f'<section id="{name}">\n<h2>{name}</h2>\n{body}\n</section>' for name, body in shown.items()),
            "</body>\n</html>\n",
        ]
    )


def _recipe(origin: Mapping[str, Any]) -> Recipe:
    return Recipe.from_text(origin["text"], origin["name"], Path())


def _rebuilt(origin: Mapping[str, Any]) -> Model | None:
    """Of a saved solution. No file is read: it may have changed since, or be none of this problem's."""
    if not origin or any(value is None for value in origin["params"].values()):
        return None
    recipe = _recipe(origin)
    if "load" in names_in(recipe.parsed.statements):
        return None
    try:
        model = recipe.model()
        # A param that follows from a changed one may come right by itself, so they are set in turn.
        for name, value in origin["params"].items():
            if not any(p.symbol.name == name and np.array_equal(p.value, value) for p in model.params):
                recipe = recipe.with_params({name: value})
                model = recipe.model()
    except ProblemError:
        return None
    return model


def _picture(result: Any) -> str:
    with TemporaryDirectory() as folder:
        result.plot(path := Path(folder, "plot.svg"))
        data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="A plot of the result" src="data:image/svg+xml;base64,{data}">'


def _problem(origin: Mapping[str, Any], model: Model | None) -> str:
    text = origin["text"]
    cut = "<p>The rest of the file is left out.</p>" if len(text) > _MOST_CHARACTERS else ""
    source = f"<pre>{highlight(text[:_MOST_CHARACTERS], OcLexer(), HtmlFormatter(nowrap=True))}</pre>{cut}"
    if model is None:
        return source
    # Each param is shown by its value, since the file's text need not be what was solved.
    valued = replace(_recipe(origin), overrides={param.symbol.name: param.value for param in model.params})
    return f'<div class="formula">{mathml(statement(valued, model), display=True)}</div>\n{source}'


def _derivation(model: Model | None) -> str:
    if model is None:
        return f"<p>{_NO_MODEL}</p>"
    try:
        return derive(model).html()
    except Unfit as unfit:
        return f"<p>Nothing is derived: {escape(unfit.reason)} (line {unfit.span.line}).</p>"


def _listing(heading: str, rows: Mapping[str, str]) -> list[Table]:
    names, more = list(rows)[:_MOST_ROWS], len(rows) - _MOST_ROWS
    columns = [[heading, *names], ["value", *(rows[name] for name in names)]]
    return [Table(columns, f"{more:,} more" if more > 0 else "", words=True)] if rows else []


def _evidence(diagnostics: Mapping[str, Any], tables: list[Table]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        if isinstance(value, list | np.ndarray) and len(value) and isinstance(value[0], Real):
            return measured(value, 0)
        return str(value) if isinstance(value, str | Real) else ""

    figures = {name: text for name, value in diagnostics.items() if (text := shown(value))}
    return Summary(tables=[*_listing("figure", figures), *tables]).html()


def _run(origin: Mapping[str, Any], seed: int | None) -> str:
    facts = [
        ("seed", "" if seed is None else str(seed)),
        ("options", ", ".join(f"{name}={value}" for name, value in origin.get("options", {}).items())),
        ("versions", ", ".join(map(" ".join, (origin.get("versions") or versions()).items()))),
    ]
    params = {
        name: "too large to list" if value is None else measured(value, 0)
        for name, value in origin.get("params", {}).items()
    }
    return Summary(facts, _listing("param", params)).html()
