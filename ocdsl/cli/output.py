"""How a command ends: its result on the terminal and in files, or a message and an exit status."""

import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

import ocdsl


@contextmanager
def bad_input() -> Iterator[None]:
    try:
        yield
    except ocdsl.ProblemError as error:
        print(error if error.diagnostics else f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except MemoryError:
        print("error: this problem needs more memory than there is", file=sys.stderr)
        raise typer.Exit(1) from None


@contextmanager
def no_answer(file: Path, as_json: bool) -> Iterator[None]:
    try:
        yield
    except ocdsl.SolveError as error:
        print(f"{file}: no answer from {error.method} ({error.status}): {error}", file=sys.stderr)
        if as_json:
            print_json(error.to_dict())
        raise typer.Exit(1) from None


def check_destinations(
    out: list[Path] | None, plot: Path | None, report: Path | None, suffixes: Collection[str] = ()
) -> None:
    """Before the work, so that none is lost to a bad name."""
    from ocdsl.results import files
    from ocdsl.results.plots import canvas
    from ocdsl.results.report import SUFFIXES

    for path in out or ():
        files.destination(path, suffixes)
    if plot:
        files.destination(plot, canvas.SUFFIXES)
    if report:
        files.destination(report, SUFFIXES)


def write(
    result: Any, problem: "ocdsl.Problem", out: list[Path] | None, plot: Path | None, report: Path | None
) -> None:
    """One file that fails does not cost the others."""
    writers = [(path, result.save) for path in out or ()]
    writers += [(plot, result.plot)] if plot else []
    writers += [(report, lambda path: result.report(path, problem))] if report else []
    failures = []
    for path, writer in writers:
        try:
            writer(path)
        except ocdsl.ProblemError as error:
            failures.append(str(error))
        except OSError as error:  # from a temporary file of the writer's
            failures.append(f"cannot write '{path}': {error.strerror or error}")
    if failures:
        raise ocdsl.ProblemError("; ".join(failures))


def show(result: Any, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))
