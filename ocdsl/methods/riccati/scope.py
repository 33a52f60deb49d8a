"""Which linear-quadratic problems have a Riccati equation, and are small enough."""

import numpy as np

from ocdsl.derive.linear_quadratic import exponential_quadratic, linear_quadratic
from ocdsl.derive.mean_variance import mean_variance
from ocdsl.derive.structure import Unfit, risk
from ocdsl.methods.riccati.stage import FLAT, definite, directions, semidefinite
from ocdsl.methods.riccati.system import System, gradient, system
from ocdsl.model.flat import Jacobian, element_name, size
from ocdsl.model.graph import ZERO, apply
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError
from ocdsl_grammar.diagnostics import Span

MOST_STATES = 2000  # and as many controls
MOST_VARYING_STATES = 600  # where the solution is kept as a function of time
MOST_ENTRIES = 150_000_000  # of the gains and values, over all times


def fit(model: Model) -> None:
    if embedded := mean_variance(model):
        model = embedded.steered
    if sensitive := risk(model):
        exponential_quadratic(sensitive)
    else:
        linear_quadratic(model)
    assert model.objective is not None
    _check_count(model, MOST_STATES, "")
    problem = system(model)
    if problem.varying or not model.endless:
        _check_size(problem)
    _check_instants(problem, model.objective.span)
    if problem.theta and model.endless and (problem.average or problem.rate <= 0):
        raise Unfit(model.time.span, "a risk-sensitive objective without an end needs a discount")
    if problem.average:
        _check_average(problem, model.objective.span)
    if model.controls and not problem.discrete:
        _check_weights(problem, model.objective.span)


def _check_count(model: Model, most: int, when: str) -> None:
    for kind, quantities in (("states", model.states), ("controls", model.controls)):
        if (count := size([quantity.symbol for quantity in quantities])) > most:
            largest = max(quantities, key=lambda quantity: quantity.symbol.size)
            raise Unfit(largest.span, f"there are {count} {kind}; the limit is {most}{when}")


def _check_size(problem: System) -> None:
    model, width = problem.model, problem.states + 1 + problem.controls
    if not problem.discrete:
        _check_count(model, MOST_VARYING_STATES, " where the gains depend on time")
    elif not model.endless:
        steps = problem.end - problem.start
        entries = steps * width * max(problem.states + 1 if problem.varying else 0, 8)
        if entries > MOST_ENTRIES:
            reason = (
                f"{steps:.0f} steps need {entries * 8e-9:.2g} GB; the limit is {MOST_ENTRIES * 8e-9:.2g} GB"
            )
            raise Unfit(model.time.span, reason)


def _check_instants(problem: System, span: Span) -> None:
    for term in problem.problem.terms:
        for time, cost in [(problem.model.time.start, term.initial), *term.waypoints.items()]:
            chosen = problem.discrete and problem.model.value(time) < problem.end
            if cost.mentions("control") and not chosen:
                raise Unfit(span, "the objective holds a control at a single instant")
        if term.terminal.mentions("control") and not problem.model.endless:
            raise Unfit(span, "the objective holds a control at the end")


def _check_average(problem: System, span: Span) -> None:
    others = [e for t in problem.problem.terms for e in (t.running, t.initial, *t.waypoints.values())]
    if any(cost is not ZERO for cost in others):
        raise Unfit(span, "the objective adds a long-run average to other costs")
    if not problem.model.endless:
        raise Unfit(problem.model.time.span, "a long-run average needs a horizon without end")
    if problem.varying or problem.rate:
        raise Unfit(span, "the long-run average is of a problem that changes with time")


def _check_weights(problem: System, span: Span) -> None:
    """In continuous time a control that acts must cost something, or bring noise with it."""
    model, n = problem.model, problem.states + 1
    hessian = Jacobian(gradient(apply("add", ZERO, *problem.running), model.u), model.u)
    length = 10.0 if model.endless else problem.end - problem.start
    for fraction in (0, 1, *(np.arange(1, 24) * 0.618034 % 1)) if problem.varying else (0,):
        time = problem.start + fraction * length
        weight = hessian(problem.at(time))
        if not np.isfinite(weight).all() or definite(weight) or not semidefinite(weight):
            continue  # solving tells what is wrong with a weight that is undefined or negative
        try:
            stage, _ = problem.stage(time)
        except SolveError:
            continue
        weight = weight + stage.noise.curvature(np.eye(n))[n:, n:]
        curvatures, vectors = directions(weight, abs(weight))
        effects = np.vstack([stage.dynamics, stage.cost])[:, n:]
        for free in vectors.T[curvatures <= FLAT]:
            if (abs(effects @ free) > 1e-9 * abs(effects) @ abs(free)).any():
                name = element_name(model.u, int(abs(free).argmax()))
                what = f"'{name}'" if np.count_nonzero(free) == 1 else f"a mix of '{name}' and other controls"
                when = f" at t = {time:.6g}" if problem.varying else ""
                raise Unfit(span, f"{what} has no quadratic cost{when}")
