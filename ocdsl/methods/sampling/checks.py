"""Running a search, and refusing what its paths do not back."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.answer import solution_of
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.faults import why_undefined
from ocdsl.methods.sampling.guide.routes import Unbounded
from ocdsl.methods.sampling.process import DT
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.model.errors import ProblemError
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_MOST_STEPS, _MOST_SAMPLES = 10**6, 10**13


def searched(built: Diffusion, options: Options, run: Run) -> Search:
    return finished(prepared(built, options, run))


def prepared(built: Diffusion, options: Options, run: Run) -> Search:
    """With its first guide, and no samples yet."""
    for name, given, most in (
        ("steps", options.steps, _MOST_STEPS),
        ("samples", options.samples, _MOST_SAMPLES),
    ):
        if given and given > most:
            raise ProblemError(f"the option '{name}' cannot be {given:g}; give at most {most:g}")
    if options.steps and built.model.time.discrete:
        raise ProblemError("the option 'steps' is for continuous time; here the file fixes them")
    if built.model.controls or Feature.RANDOM_START not in features(built.step.model):
        _check_start(built.model, run.seed)
    with _bounded(built):
        return Search(built, options, run)


def finished(search: Search) -> Search:
    with _bounded(search.diffusion):
        search.run()
    if search.unbounded:
        raise SolveError("unbounded", "some paths have a cost of minus infinity")
    return search


@contextmanager
def _bounded(built: Diffusion) -> Iterator[None]:
    try:
        yield
    except Unbounded:
        if built.temperature < 0:
            raise SolveError("breakdown", "the risk is too great: no control has a finite cost") from None
        raise SolveError("unbounded", "a harder push always lowers the cost further") from None


def checked(search: Search) -> Solution:
    lost, options = _lost(search), search.options
    if search.estimate.collapsed:
        raise _collapse(search, lost)
    if options.precision == "float32" and search.model.controls:
        _check_precision(search)
    short = _shortfall(search)
    solution = solution_of(search, [note for note in (lost, short) if note])
    if not np.isfinite([search.error, *search.control_error]).all():
        raise SolveError(
            "not converged", "no path survives on steps twice as long; give more steps", solution
        )
    if search.tail > max(search.goal, 2 * search.standard_error):
        raise SolveError("not converged", "the cost still changes as the horizon grows", solution)
    if short and options.tol:
        raise SolveError("not converged", short, solution)
    return solution


def _check_start(model: Model, seed: int) -> None:
    """Sampling would take its whole budget to find this out."""
    at = model.at(
        {model.time.symbol: model.value(model.time.start), **unflatten(model.x, starts(model, seed, 64))}
    )
    if model.stop and at(model.stop.condition).any():
        return
    broken = [
        c.span
        for c in model.constraints
        if not (c.once or c.condition.mentions("noise")) and not at(c.condition).all()
    ]
    broken += [
        s.set.span
        for s in model.states
        if ((at(s.symbol) < at(s.set.lower)) | (at(s.symbol) > at(s.set.upper))).any()
    ]
    if broken:
        span = broken[0]
        raise SolveError("infeasible", f"the start breaks '{model.source.excerpt(span)}' (line {span.line})")


def _check_precision(search: Search) -> None:
    """Rounding that swallows the noise, or the differences in cost, leaves no trace in the error."""
    model, built = search.model, search.diffusion
    start, normals = starts(model, search.setting.run.seed, 1)[0], built.process.normals
    point = {model.time.symbol: search.start, DT: search.grid.times[1] - search.start}
    trials = unflatten(normals, np.random.default_rng(0).standard_normal((16, size(normals))))
    at = model.at({**built.params, **point, **unflatten(model.x, start), **trials})
    noise, unit = np.ptp(flatten(at, list(built.step.moves.values())), axis=0), 10 * np.finfo(np.float32).eps
    # Noise that float64 would lose as well is a gain that is zero but for rounding, such as cos(π/2).
    swallowed = (noise < unit * abs(start)) & (noise > 1e-14 * abs(start))
    if swallowed.any() or unit * abs(search.estimate["action"]) > 1:
        raise SolveError("rounding", "float32 is too coarse for this problem's offsets; use float64")


def _lost(search: Search) -> str:
    estimate = search.estimate
    if not estimate.undefined:
        return ""
    cause = why_undefined(search.model, search.setting, search.sampler.rollouts)
    return f"{estimate.undefined:,} of {estimate.paths:,} paths came to NaN and have no weight: {cause}."


def _collapse(search: Search, lost: str) -> SolveError:
    estimate = search.estimate
    where = " from one of the random starts" if Feature.RANDOM_START in features(search.model) else ""
    if estimate.ess:
        message = f"the {estimate.paths:,} paths count for only {estimate.ess:.3g}{where}"
    else:
        message = f"none of the {estimate.paths:,} paths{where} has a finite cost"
    paths = "Even guided" if search.guide else "Uncontrolled"
    advice = f"{paths} paths seldom go where the cost is low; more samples or more noise may help."
    return SolveError("weights collapsed", f"{message}. {lost or advice}")


def _shortfall(search: Search) -> str:
    options = search.options
    if search.error <= search.goal or (options.samples and not options.tol) or not search.goal:
        return ""
    given = [name for name in ("samples", "steps") if getattr(options, name)]
    limit = f"with the given {' and '.join(given)}" if given else "at the work cap"
    return f"The error is {search.error:.2g} {limit}, but tol = {search.tol:g} asks for {search.goal:.2g}."
