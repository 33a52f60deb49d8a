"""The commands. What they need beyond Typer is imported when one runs, so that `--help` is quick."""

import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import ocdsl
from ocdsl.bundled import title

app = typer.Typer(
    help="Optimal control from one declarative file.\n\n"
    "Exit status: 0 an answer that passed its check; 1 no trustworthy answer; 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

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


class Format(StrEnum):
    text = "text"
    latex = "latex"
    markdown = "markdown"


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


@app.command()
def solve(
    file: File,
    method: MethodName = None,
    params: Params = None,
    option: Options = None,
    seed: Seed = None,
    start: Start = None,
    device: Device = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
    out: Out = None,
    plot: Plot = None,
) -> None:
    """Solve a problem, and check the answer."""
    from ocdsl.cli.progress import progress_bar
    from ocdsl.methods import driver
    from ocdsl.results import text

    with _bad_input():
        problem = _load(file, params)
        _check_destinations(out, plot)
        earlier = ocdsl.load_solution(start) if start else None
        with _no_answer(file, as_json), progress_bar() as progress:
            solution = driver.solve(
                problem.model, method, _options(option, device), seed, earlier, progress, cluster
            )
        if as_json:
            _print_json(solution.to_dict())
        else:
            print(text.describe(solution))
        _write(solution, out, plot)


@app.command()
def sweep(
    file: File,
    over: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=VALUES",
            help="A param and its values: [1, 3, 10], 1..4 or linspace(0, 1, 5). Repeat it for a grid.",
        ),
    ],
    method: MethodName = None,
    params: Params = None,
    option: Options = None,
    seed: Seed = None,
    start: Start = None,
    device: Device = None,
    cluster: Cluster = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="Start no row from another's answer.")
    ] = False,
    as_json: AsJson = False,
    out: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Save as .csv or .json.")] = None,
    plot: Plot = None,
) -> None:
    """Solve a problem for each value of a param."""
    from ocdsl.cli.progress import progress_bar
    from ocdsl.results.sweep import SUFFIXES

    with _bad_input():
        problem, axes, options = _load(file, params), _pairs("--over", over), _options(option, device)
        if len(axes) < len(over):
            raise ocdsl.ProblemError("--over names a param twice; put all its values in one list")
        if taken := options.keys() & {
            "over",
            "method",
            "seed",
            "start",
            "progress",
            "independent",
            "client",
            "self",
        }:
            raise ocdsl.ProblemError(f"'{min(taken)}' is no option of a method; see 'ocdsl sweep --help'")
        _check_destinations(out, plot, SUFFIXES)
        with progress_bar() as progress:
            table = problem.sweep(
                axes,
                method,
                seed=seed,
                start=start,
                progress=progress,
                independent=independent,
                client=cluster,
                **options,
            )
        for k, row in enumerate(table, 1):
            if row.solution is None:
                print(f"{file}: no answer in row {k} ({row.status}): {row.message}", file=sys.stderr)
        _print(table, as_json)
        _write(table, out, plot)
    raise typer.Exit(0 if table.solved else 1)


@app.command()
def verify(
    file: File,
    params: Params = None,
    seed: Seed = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The time that the methods share.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Solve a problem by every method that applies, and compare the answers."""
    from ocdsl.cli.progress import progress_bar

    with _bad_input():
        problem = _load(file, params)
        with progress_bar() as progress:
            verification = problem.verify(seed=seed, budget=budget, progress=progress)
        _print(verification, as_json)
    raise typer.Exit(0 if verification.agree else 1)


@app.command()
def simulate(
    file: File,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="mppi or direct, as a controller; any other, for its policy."),
    ] = None,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Follow a saved .npz solution's policy.")
    ] = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", help="Under noise, 1000 of a policy or 20 of a controller.")
    ] = None,
    duration: Annotated[float | None, typer.Option(metavar="TIME", help="By default, the horizon.")] = None,
    plant: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Change a param in the plant alone.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="The plant's time steps. By default, enough.")
    ] = None,
    period: Annotated[
        float | None, typer.Option(metavar="TIME", help="Between two calls of a controller.")
    ] = None,
    params: Params = None,
    option: Options = None,
    seed: Seed = None,
    device: Device = None,
    as_json: AsJson = False,
    out: Out = None,
    plot: Plot = None,
) -> None:
    """Run a policy or a controller in closed loop, many times."""
    from ocdsl.cli.progress import progress_bar

    with _bad_input():
        problem, changes, options = _load(file, params), _pairs("--plant", plant), _options(option, device)
        _check_destinations(out, plot)
        with _no_answer(file, as_json), progress_bar() as progress:
            result = problem.simulate(
                method,
                runs=runs,
                duration=duration,
                plant=changes,
                steps=steps,
                period=period,
                seed=seed,
                start=start,
                progress=progress,
                options=options,
            )
        _print(result, as_json)
        _write(result, out, plot)
    raise typer.Exit(1 if result.diagnostics["nan_runs"] == result.runs else 0)


@app.command()
def density(
    file: File,
    backward: Annotated[bool, typer.Option("--backward", help="Solve the Kolmogorov equation.")] = False,
    killed: Annotated[bool, typer.Option("--killed", help="Kill paths at the rate V/λ.")] = False,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Follow a saved .npz solution's policy.")
    ] = None,
    params: Params = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="points=N", help="The grid's points on each axis.")
    ] = None,
    as_json: AsJson = False,
    out: Out = None,
    plot: Plot = None,
) -> None:
    """Follow the state's density over time, on a grid."""
    from ocdsl.cli.progress import progress_bar

    with _bad_input():
        problem, options = _load(file, params), _pairs("--option", option)
        points: Any = options.pop("points", None)
        if options:
            raise ocdsl.ProblemError(f"'density' has no option '{min(options)}'; it takes points")
        points = int(points) if points and points.isdecimal() else points
        _check_destinations(out, plot)
        try:
            with progress_bar() as progress:
                result = problem.density(
                    backward=backward, killed=killed, start=start, points=points, progress=progress
                )
        except ocdsl.SolveError as error:
            print(f"{file}: no density ({error.status}): {error}", file=sys.stderr)
            if as_json:
                _print_json({"status": error.status, "message": str(error)})
            raise typer.Exit(1) from None
        _print(result, as_json)
        _write(result, out, plot)


@app.command()
def derive(
    file: File,
    form: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="hamiltonian, pmp, hjb, bellman, linear-bellman, riccati, fokker-planck, kolmogorov, "
            "backward-drift or parts. By default, all that apply.",
        ),
    ] = None,
    format: Format = Format.text,
    params: Params = None,
    as_json: AsJson = False,
) -> None:
    """Print the optimality conditions, in the problem's own names."""
    with _bad_input():
        derivation = _load(file, params).derive(form)
        if as_json:
            _print_json(derivation.to_dict())
        else:
            print(getattr(derivation, format.value)())


@app.command()
def check(file: File, params: Params = None, as_json: AsJson = False) -> None:
    """Report a file's mistakes, its class, and which methods apply."""
    with _bad_input():
        try:
            report = _load(file, params).check()
        except ocdsl.ProblemError as error:
            if as_json:
                _print_json(error.to_dict())
            raise
        _print(report, as_json)


@app.command()
def methods() -> None:
    """List the methods and their options."""
    from ocdsl.methods import METHODS
    from ocdsl.methods.options import describe

    print("\n\n".join(map(describe, METHODS.values())))


@app.command()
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
    with _bad_input():
        problem, options = _load(file, params), _pairs("--option", option)
        if taken := options.keys() & {"target", "path", "start", "self"}:
            raise ocdsl.ProblemError(f"'{min(taken)}' is no option; see 'ocdsl generate --help'")
        print(*problem.generate(target, output, start=start, **options), sep="\n")


@app.command()
def arrays(
    file: File,
    output: Annotated[
        Path, typer.Option("--output", "--out", "-o", metavar="PATH", help="The .npz file to write.")
    ],
    params: Params = None,
) -> None:
    """Write a finite problem as sparse arrays, in QuantEcon's layout."""
    with _bad_input():
        problem = _load(file, params)
        _check_destinations([output], None, [".npz"])
        problem.to_arrays().save(output)
        print(output)


@app.command()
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

    with _bad_input():
        if (source := bundled.get(name.removesuffix(".oc"))) is None:
            fix = suggestion(name, bundled, "'ocdsl examples' lists them")
            raise ocdsl.ProblemError(f"there is no example '{name}'; {fix}")
        target = to / source.name if to.is_dir() else to
        if target.exists():
            raise ocdsl.ProblemError(f"'{target}' exists already; give the copy another name")
        write_atomically(target, lambda copy: copy.write(source.read_bytes()))
        print(target)


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except ocdsl.ProblemError as error:
        print(error if error.diagnostics else f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except MemoryError:
        print("error: this problem needs more memory than there is", file=sys.stderr)
        raise typer.Exit(1) from None


@contextmanager
def _no_answer(file: Path, as_json: bool) -> Iterator[None]:
    try:
        yield
    except ocdsl.SolveError as error:
        print(f"{file}: no answer from {error.method} ({error.status}): {error}", file=sys.stderr)
        if as_json:
            _print_json(error.to_dict())
        raise typer.Exit(1) from None


def _load(file: Path, params: list[str] | None) -> "ocdsl.Problem":
    problem = ocdsl.load(file, **_pairs("--set", params))
    for warning in problem.warnings:
        print(problem.model.source.render(warning), file=sys.stderr)
    return problem


def _pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    pairs = [item.partition("=") for item in items or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise ocdsl.ProblemError(f"{flag} takes NAME=VALUE, not '{name}'")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _options(items: list[str] | None, device: str | None) -> dict[str, Any]:
    return _pairs("--option", items) | ({} if device is None else {"device": device})


def _check_destinations(out: list[Path] | None, plot: Path | None, suffixes: Collection[str] = ()) -> None:
    """Before the work, so that none is lost to a bad name."""
    from ocdsl.results import files, plots

    for path in out or ():
        files.destination(path, suffixes)
    if plot:
        files.destination(plot, plots.SUFFIXES)


def _write(result: Any, out: list[Path] | None, plot: Path | None) -> None:
    for path in out or ():
        result.save(path)
    if plot:
        result.plot(plot)


def _print(result: Any, as_json: bool) -> None:
    if as_json:
        _print_json(result.to_dict())
    else:
        print(result)


def _print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))
