"""`path_integral`: J = -λ log E exp(-S/λ) over uncontrolled paths (Kappen 2005), drawn under a guide."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.closed_loop import simulate
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.faults import why_undefined
from ocdsl.methods.sampling.guide.feedback import route_feedback
from ocdsl.methods.sampling.guide.routes import Unbounded
from ocdsl.methods.sampling.process import DT
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.methods.scouting import best_constant
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_MOST_SCOUTED = 1000  # states
_MOST_STEPS, _MOST_SAMPLES = 10**6, 10**13


def solve(model: Model, options: Options, run: Run) -> Solution:
    return answer(model, searched(model, options, run))


def searched(model: Model, options: Options, run: Run) -> Search:
    for name, given, most in (
        ("steps", options.steps, _MOST_STEPS),
        ("samples", options.samples, _MOST_SAMPLES),
    ):
        if given and given > most:
            raise ProblemError(f"the option '{name}' cannot be {given:g}; give at most {most:g}")
    _check_start(model, run.seed)
    built = diffusion(model)
    try:
        search = Search(built, options, run)
        search.run()
    except Unbounded:
        if built.temperature < 0:
            raise SolveError("breakdown", "the risk is too great: no control has a finite cost") from None
        raise SolveError("unbounded", "a harder push always lowers the cost further") from None
    if search.unbounded:
        raise SolveError("unbounded", "some paths have a cost of minus infinity")
    return search


def answer(model: Model, search: Search) -> Solution:
    lost, options = _lost(search), search.options
    if search.estimate.collapsed:
        raise _collapse(search, lost)
    if options.precision == "float32":
        _check_precision(search)
    short = _shortfall(search)
    solution = _solution(search, [note for note in (lost, short, *_meanings(search)) if note])
    if not np.isfinite([search.error, *search.control_error]).all():
        raise SolveError(
            "not converged", "no path survives on steps twice as long; give more steps", solution
        )
    if search.tail > max(search.goal, 2 * search.standard_error):
        raise SolveError("not converged", "the cost still changes as the horizon grows", solution)
    if not (search.guide and search.guide.router):
        _check_against_a_constant(model, solution, search.temperature)
    if short and options.tol:
        raise SolveError("not converged", short, solution)
    return with_policy(model, solution, search)


def with_policy(model: Model, solution: Solution, search: Search) -> Solution:
    """With what its policy costs in the closed loop, which shows what a better one could gain."""
    if solution.feedback is None:
        return solution
    runs = simulate(model, solution.feedback, 1000, min(search.grid.steps, 256), search.setting.run.seed)
    figures = {
        "policy_cost": runs.cost,
        "policy_cost_error": runs.error,
        "violation_fraction": runs.violation_fraction,
    }
    solution = replace(solution, diagnostics={**solution.diagnostics, **figures})
    if search.diffusion.shares is None or not solution.sd:
        return solution
    # Under a risk, the weighted paths are those that the controller fears or hopes for, not those it gets.
    paths = named(model.x, runs.x) | named(model.u, runs.u)
    return replace(solution, t=runs.t, trajectory=paths, sd=named(model.x, runs.x_sd))


def _check_against_a_constant(model: Model, solution: Solution, temperature: float) -> None:
    """No policy costs less than the optimum. If one does, the paths have missed a far region that matters."""
    if model.endless or size(model.x) > _MOST_SCOUTED or (policy := best_constant(model)) is None:
        return
    ceiling = solution.objective - 5 * solution.error - 0.05 * (abs(solution.objective) + temperature)
    for runs, steps in ((16, 24), (1000, 400)):  # a glance, and then a proper look
        found = simulate(model, policy, runs, steps, seed=0)
        if found.violation_fraction or not found.cost + 5 * found.error * (runs > 16) < ceiling:
            return
    raise SolveError(
        "weights collapsed",
        "a constant control does better than the estimate, so the uncontrolled paths never reach the region "
        "that matters",
        solution,
    )


def _check_start(model: Model, seed: int) -> None:
    """Sampling would take its whole budget to find this out."""
    at = model.at(
        {model.time.symbol: model.value(model.time.start), **unflatten(model.x, starts(model, seed, 64))}
    )
    if model.stop and at(model.stop.condition).any():
        return
    broken = [c.span for c in model.constraints if not c.once and not at(c.condition).all()]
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


def _meanings(search: Search) -> list[str]:
    notes = []
    if search.diffusion.targets:
        notes.append(
            "An exact target has no finite cost under noise. The objective is -λ log of the sum, over the "
            "targets, of the uncontrolled density there times exp(-cost/λ)."
        )
    if Feature.RANDOM_START in features(search.model):
        notes.append("The start is random, so the control at the start is its mean over the starts.")
    return notes


def named(symbols: list[Expr], flat: Array) -> dict[str, Array]:
    return {symbol.name: values for symbol, values in unflatten(symbols, flat).items()}


def _solution(search: Search, notes: list[str]) -> Solution:
    model, estimate, times = search.model, search.estimate, search.sampler.rollouts.times
    means, squares = estimate["records"].reshape(2, len(times) - 1, -1)
    observed = len(estimate["start"])
    mean, sd = _spread(
        model,
        np.vstack([estimate["start"], means[:, :observed]]),
        np.vstack([estimate["start squared"], squares[:, :observed]]),
    )
    controls = means[:, observed : observed + size(model.u)] / np.diff(times)[:, None]
    controls = np.vstack([estimate["control"], controls[1:], controls[-1]])
    return Solution(
        objective=search.value,
        error=search.error,
        t=times,
        trajectory=mean | named(model.u, controls),
        control=named(model.u, estimate["control"]),
        control_error=named(model.u, search.control_error),
        terms=terms(search, search.costs, search.value),
        feedback=route_feedback(search.guide, search.diffusion.controls) if search.guide else None,
        sd=sd,
        diagnostics={
            "lambda": search.diffusion.noisiness,
            "samples": estimate.paths,
            "steps": search.grid.steps,
            "routes": len(search.sampler.rollouts.mixture.shares) - 1,
            "ess_fraction": float(estimate["ess fraction"]),
            "standard_error": search.standard_error,
            "step_bias": search.bias,
            "nan_paths": estimate.undefined,
        },
        notes=tuple(notes),
    )


def _spread(model: Model, means: Array, squares: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """Each state's mean and standard deviation; those of a periodic one are circular."""
    count = size(model.x)
    mean = named(model.x, means[:, :count])
    sd = named(model.x, np.sqrt(np.maximum(squares - means**2, 0))[:, :count])
    for state in model.states:
        if state.boundary == "periodic":
            both = means[:, count : count + 2 * state.symbol.size].reshape(-1, 2, *state.shape)
            count += 2 * state.symbol.size
            low, high = model.value(state.set.lower), model.value(state.set.upper)
            radian, cosine, sine = (high - low) / (2 * np.pi), both[:, 0], both[:, 1]
            mean[state.name] = low + radian * (np.arctan2(sine, cosine) % (2 * np.pi))
            sd[state.name] = radian * np.sqrt(abs(np.log(np.minimum(cosine**2 + sine**2, 1))))
    return mean, sd


def terms(search: Search, costs: Array, value: float) -> dict[str, float]:
    """`costs` leave out the control. Only its whole cost is known, so the terms that share it are joined."""
    assert search.model.objective is not None
    plain: dict[str, float] = {}
    controlled = []
    if (shares := search.diffusion.shares) is not None:
        constants = search.diffusion.constants * (np.array(shares) == 0)
        costs = constants + np.array(shares) * (value - constants.sum())
    for term, cost in zip(search.model.objective.terms, costs, strict=True):
        if term.value.mentions("control"):
            controlled.append(term.label)
        else:
            plain[term.label] = plain.get(term.label, 0) + float(cost)
    return {" + ".join(controlled): value - sum(plain.values())} | plain
