"""The commands that describe a problem, or the methods."""

from enum import StrEnum
from typing import Annotated

import typer

import ocdsl
from ocdsl.cli.flags import (
    AsJson,
    File,
    Params,
    load,
)
from ocdsl.cli.output import bad_input, print_json, show


class Format(StrEnum):
    text = "text"
    latex = "latex"
    markdown = "markdown"


def derive(
    file: File,
    form: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="hamiltonian, pmp, hjb, bellman, linear-bellman, riccati, fokker-planck, kolmogorov, "
            "backward-drift, belief or parts. By default, all that apply.",
        ),
    ] = None,
    format: Annotated[
        Format, typer.Option(metavar="text|latex|markdown", help="How to write them.")
    ] = Format.text,
    params: Params = None,
    as_json: AsJson = False,
) -> None:
    """Print the optimality conditions, in the problem's own names."""
    with bad_input():
        derivation = load(file, params).derive(form)
        if as_json:
            print_json(derivation.to_dict())
        else:
            print(getattr(derivation, format.value)())


def check(file: File, params: Params = None, as_json: AsJson = False) -> None:
    """Report a file's mistakes, its class, and which methods apply."""
    with bad_input():
        try:
            report = load(file, params).check()
        except ocdsl.ProblemError as error:
            if as_json:
                print_json(error.to_dict())
            raise
        show(report, as_json)


def methods() -> None:
    """List the methods and their options."""
    print("\n\n".join(ocdsl.list_methods().values()))
