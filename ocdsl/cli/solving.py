"""The commands that compute an answer."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ocdsl
from ocdsl.cli.flags import (
    AsJson,
    Cluster,
    Device,
    File,
    MethodName,
    Options,
    Out,
    Params,
    Plot,
    Report,
    Seed,
    Start,
    load,
    method_options,
    pairs,
)
from ocdsl.cli.output import bad_input, check_destinations, no_answer, print_json, show, write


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
    report: Report = None,
) -> None:
    """Solve a problem, and check the answer."""
    from ocdsl.cli.progress import progress_bar
    from ocdsl.methods import driver
    from ocdsl.results import text

    with bad_input():
        problem = load(file, params)
        check_destinations(out, plot, report)
        earlier = ocdsl.load_solution(start) if start else None
        with no_answer(file, as_json), progress_bar() as progress:
            solution = driver.solve(
                problem.model, method, method_options(option, device), seed, earlier, progress, cluster
            )
        if as_json:
            print_json(solution.to_dict())
        else:
            print(text.describe(solution))
        write(solution, problem, out, plot, report)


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
    report: Report = None,
) -> None:
    """Solve a problem for each value of a param."""
    from ocdsl.cli.progress import progress_bar
    from ocdsl.results.sweep import SUFFIXES

    with bad_input():
        problem, axes, options = load(file, params), pairs("--over", over), method_options(option, device)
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
        check_destinations(out, plot, report, SUFFIXES)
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
        show(table, as_json)
        write(table, problem, out, plot, report)
    raise typer.Exit(0 if table.solved else 1)


def verify(
    file: File,
    params: Params = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these; give it once for each.")
    ] = None,
    option: Options = None,
    device: Device = None,
    out: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Save as .json.")] = None,
    seed: Seed = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The time that the methods share.")] = 60,
    as_json: AsJson = False,
    report: Report = None,
) -> None:
    """Solve a problem by every method that applies, and compare the answers."""
    from ocdsl.cli.progress import progress_bar
    from ocdsl.methods.verification import verify as compare

    with bad_input():
        problem = load(file, params)
        check_destinations(out, None, report, [".json"])
        options = method_options(option, None if device == "cpu" else device)
        with progress_bar() as progress:
            verification = compare(problem.model, method or (), options, seed, budget, progress)
        show(verification, as_json)
        write(verification, problem, out, None, report)
    raise typer.Exit(0 if verification.agree else 1)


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
    report: Report = None,
) -> None:
    """Run a policy or a controller in closed loop, many times."""
    from ocdsl.cli.progress import progress_bar

    with bad_input():
        problem, changes, options = (
            load(file, params),
            pairs("--plant", plant),
            method_options(option, device),
        )
        check_destinations(out, plot, report)
        with no_answer(file, as_json), progress_bar() as progress:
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
        show(result, as_json)
        write(result, problem, out, plot, report)
    raise typer.Exit(1 if result.diagnostics["nan_runs"] == result.runs else 0)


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
    report: Report = None,
) -> None:
    """Follow the state's density over time, on a grid."""
    from ocdsl.cli.progress import progress_bar

    with bad_input():
        problem, options = load(file, params), pairs("--option", option)
        points: Any = options.pop("points", None)
        if options:
            raise ocdsl.ProblemError(f"'density' has no option '{min(options)}'; it takes points")
        points = int(points) if points and points.isdecimal() else points
        check_destinations(out, plot, report)
        try:
            with progress_bar() as progress:
                result = problem.density(
                    backward=backward, killed=killed, start=start, points=points, progress=progress
                )
        except ocdsl.SolveError as error:
            print(f"{file}: no density ({error.status}): {error}", file=sys.stderr)
            if as_json:
                print_json({"status": error.status, "message": str(error)})
            raise typer.Exit(1) from None
        show(result, as_json)
        write(result, problem, out, plot, report)
