"""The flags that several commands share, and what they give."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ocdsl

File = Annotated[
    Path,
    typer.Argument(help="The problem: a .oc file, or arrays in an .npz.", metavar="FILE", show_default=False),
]
Params = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Give a param another value.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MethodName = Annotated[
    str | None, typer.Option(metavar="NAME", help="See 'ocdsl methods'. By default, the first that fits.")
]
Options = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An option of the method.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Repeat a sampled run exactly.")]
Start = Annotated[
    Path | None, typer.Option("--from", metavar="FILE", help="Start from a saved .npz solution.")
]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|cuda", help="Where a sampling method's kernels run.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to share the work with.")
]
Out = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Save as .csv, .json or .npz.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")]
Report = Annotated[
    Path | None,
    typer.Option(metavar="FILE.html", help="Write one page: the problem, its equations, plots and evidence."),
]


def load(file: Path, params: list[str] | None) -> "ocdsl.Problem":
    problem = ocdsl.load(file, **pairs("--set", params))
    for warning in problem.warnings:
        print(problem.model.source.render(warning), file=sys.stderr)
    return problem


def pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    pairs = [item.partition("=") for item in items or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise ocdsl.ProblemError(f"{flag} takes NAME=VALUE, not '{name}'")
    return {name.strip(): value.strip() for name, _, value in pairs}


def method_options(items: list[str] | None, device: str | None) -> dict[str, Any]:
    return pairs("--option", items) | ({} if device is None else {"device": device})
