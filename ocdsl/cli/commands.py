"""The commands. What they need beyond Typer is imported when one runs, so that `--help` is quick."""

from typing import Annotated

import typer

import ocdsl
from ocdsl.cli.completion import completion
from ocdsl.cli.describing import check, derive, methods
from ocdsl.cli.exporting import arrays, examples, generate
from ocdsl.cli.solving import density, simulate, solve, sweep, verify

app = typer.Typer(
    help="Optimal control from one declarative file.\n\n"
    "Exit status: 0 an answer that passed its check; 1 no trustworthy answer; 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"ocdsl {ocdsl.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    pass


for command in (
    solve,
    sweep,
    verify,
    simulate,
    density,
    derive,
    check,
    methods,
    generate,
    arrays,
    examples,
    completion,
):
    app.command()(command)
