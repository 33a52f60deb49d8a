"""The commands that write a problem out: as code, as arrays, or as a copy."""

from pathlib import Path
from typing import Annotated

import typer

import ocdsl
from ocdsl.bundled import title
from ocdsl.cli.flags import File, Params, load, pairs
from ocdsl.cli.output import bad_input, check_destinations


def generate(
    file: File,
    target: Annotated[
        str, typer.Option(metavar="numba|c|cuda", help="The kind of code.", show_default=False)
    ],
    output: Annotated[
        Path, typer.Option("--output", "--out", "-o", metavar="PATH", help="The file to write.")
    ],
    start: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Include a saved .npz solution's policy.")
    ] = None,
    params: Params = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as precision=float32.")
    ] = None,
) -> None:
    """Write the model, its sampler and a controller as code that needs no ocdsl."""
    with bad_input():
        problem, options = load(file, params), pairs("--option", option)
        if taken := options.keys() & {"target", "path", "start", "self"}:
            raise ocdsl.ProblemError(f"'{min(taken)}' is no option; see 'ocdsl generate --help'")
        print(*problem.generate(target, output, start=start, **options), sep="\n")


def arrays(
    file: File,
    output: Annotated[
        Path, typer.Option("--output", "--out", "-o", metavar="PATH", help="The .npz file to write.")
    ],
    params: Params = None,
) -> None:
    """Write a finite problem as sparse arrays, in QuantEcon's layout."""
    with bad_input():
        problem = load(file, params)
        check_destinations([output], None, None, [".npz"])
        problem.to_arrays().save(output)
        print(output)


def examples(
    name: Annotated[str | None, typer.Argument(help="The problem to copy.", show_default=False)] = None,
    to: Annotated[Path, typer.Argument(help="A folder, or the copy's name.")] = Path(),
) -> None:
    """List the bundled problems, or copy one out."""
    bundled = ocdsl.examples()
    if name is None:
        for stem, path in bundled.items():
            print(f"{stem:<{max(map(len, bundled)) + 2}}{title(path)}")
        return
    from ocdsl.model.errors import suggestion
    from ocdsl.results.files import write_atomically

    with bad_input():
        if (source := bundled.get(name.removesuffix(".oc"))) is None:
            fix = suggestion(name, bundled, "'ocdsl examples' lists them")
            raise ocdsl.ProblemError(f"there is no example '{name}'; {fix}")
        target = to / source.name if to.is_dir() else to
        if target.exists():
            raise ocdsl.ProblemError(f"'{target}' exists already; give the copy another name")
        write_atomically(target, lambda copy: copy.write(source.read_bytes()))
        print(target)
