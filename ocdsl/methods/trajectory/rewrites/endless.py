"""An infinite horizon, as finite ones that grow until the rest no longer counts."""

import math
from dataclasses import replace

import numpy as np

from ocdsl.methods.trajectory.rewrites import horizons
from ocdsl.methods.trajectory.rewrites.common import Solve, along, answered, attempt, ending, final, without
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array
from ocdsl.model.functionals import discounted, functionals, split
from ocdsl.model.graph import ZERO, apply, const, substitute
from ocdsl.model.model import Constraint, Model
from ocdsl.model.rewrites import with_terms
from ocdsl.results.solution import Solution, SolveError

_MOST_HORIZONS = 24
_MOST_STEPS = 20_000
_FAINT = 1e-4  # once the discount is below this, the objective no longer decides the path sharply


def applies(model: Model) -> bool:
    return model.endless


def solve(model: Model, start: Solution | None, inner: Solve, tol: float, shortest: float = 0) -> Solution:
    model = with_terms(model, lambda e: substitute(e, {f: ZERO for f in functionals(e) if f.op == "final"}))
    assert model.objective is not None
    discount = discounted(model, split(model.objective.value).running)
    rho = max(0.0, float(model.value(discount[0]))) if discount else 0.0
    shortest = max(shortest, 2 * horizons.last_event(model))
    pace = horizons.time_scale(model)
    if rho and (resting := horizons.resting(model, rho)) is not None:

        def lengthened(problem: Model, earlier: Solution | None) -> Solution:
            length = max(min(2 / rho, 20 * pace), 4 * pace)
            return _shown(_lengthened(problem, earlier, inner, tol, length, rho), rho)

        helpers = resting.variables[len(model.variables) :]
        outcome = attempt(lengthened, resting, start, lambda solution: without(solution, helpers))
        if isinstance(outcome, Solution) or outcome.status == "unbounded":
            return answered(outcome)
    found = _lengthened(model, start, inner, tol, max(shortest, 4 / rho if rho else 4 * pace), rho)
    if _profits_from_the_end(model, found[-1], tol):

        def held(problem: Model, earlier: Solution | None) -> Solution:
            assert earlier is not None
            return inner(_held_to_course(problem, earlier), earlier)

        found = _lengthened(model, found[-1], held, tol, np.ptp(found[-1].t), rho)
        if _profits_from_the_end(model, found[-1], tol):
            raise _failure(model, found[-1:])
    return _shown(found, rho)


def _lengthened(
    model: Model, start: Solution | None, inner: Solve, tol: float, length: float, rho: float
) -> list[Solution]:
    """The answers on ever longer horizons, up to the first whose tail is within the tolerance."""
    t0 = float(model.value(model.time.start))
    found: list[Solution] = []
    targeted = any(f.op == "final" for f in functionals(*(c.condition for c in model.constraints)))
    retries = 2 if targeted else 0  # rest may be out of reach in a short time
    confined = bool(model.constraints) or any(map(model.bounded, model.states))
    for _ in range(_MOST_HORIZONS):
        length = math.ceil(length) if model.time.discrete else length
        if model.time.discrete and length > _MOST_STEPS:
            break
        finite = ending(model, const(float(t0 + length)))
        outcome = attempt(inner, finite, _stretched(found[-1], t0 + length, model) if found else start)
        if isinstance(outcome, SolveError):
            if outcome.status == "infeasible" and not found and retries:
                length, retries = 4 * length, retries - 1
                continue
            too_long = _diverges(found) or (len(found) > 3 and outcome.status == "not converged")
            if not too_long or (confined and outcome.status == "infeasible"):
                raise outcome
            break
        found.append(outcome)
        if _tail(found, rho) <= tol * _scale(outcome, tol):
            return found
        if _grows(found, 9) or (_grows(found, 3) and _changes(found)[-1] > 1e12 * _changes(found)[-4]):
            break
        length = _longer(length, found, rho)
    raise _failure(model, found)


def _scale(solution: Solution, tol: float) -> float:
    return max(sum(map(abs, solution.terms.values())), solution.error / tol)


def _profits_from_the_end(model: Model, solution: Solution, tol: float) -> bool:
    """Whether the cost stirs again near the end however far off that is, as when a stock is used up there."""
    assert model.objective is not None
    running, t = split(model.objective.value).running, solution.t
    if running.whole:
        return False
    late = t >= t[-1] - np.ptp(t) / 4
    costs = np.nan_to_num(abs(along(model, solution)(running)), posinf=0)[late]
    return bool(np.trapezoid(costs, t[late]) > max(1e-4, 100 * tol) * _scale(solution, tol))


def _held_to_course(model: Model, earlier: Solution) -> Model:
    """Made to end where the earlier path is at half time."""
    middle = int(np.searchsorted(earlier.t, (earlier.t[0] + earlier.t[-1]) / 2))
    pins = [
        Constraint(apply("eq", final(element), float(value)), True, None, state.span)
        for state in model.states
        for element, value in zip(entries(state.symbol), earlier[state.name][middle].flat, strict=True)
    ]
    return replace(model, constraints=(*model.constraints, *pins))


def _diverges(found: list[Solution]) -> bool:
    return _grows(found, 2) or (_grows(found, 1) and _changes(found)[-1] > 100 * _changes(found)[-2])


def _longer(length: float, found: list[Solution], rho: float) -> float:
    if not rho:
        return length * (4 if _grows(found, 1) else 2)
    changes = _changes(found)
    if len(changes) > 1 and changes[-1] < changes[-2] / 5:  # where the discount is tiny, solving is hard
        return length + min(length / 2, 3 / rho)
    return length * (2 if _grows(found, 1) else 1.5)


def _changes(found: list[Solution]) -> Array:
    return np.abs(np.diff(np.array([solution.objective for solution in found])), dtype=float)


def _grows(found: list[Solution], count: int) -> bool:
    """Whether the last `count` changes in the objective were each no smaller than the one before."""
    changes = _changes(found)[-count - 1 :]
    return len(changes) > count and bool((changes[1:] >= 0.99 * changes[:-1]).all() and changes[0] > 0)


def _tail(found: list[Solution], rho: float) -> float:
    """What still longer horizons would change, if the changes go on shrinking as they have."""
    changes = _changes(found)
    errors = np.array([solution.error for solution in found])
    quiet = changes <= errors[1:] + errors[:-1]
    if len(changes) >= (1 if rho else 2) and quiet[-1]:
        before, last = (np.ptp(solution.t) for solution in found[-2:])
        stretches_left = math.exp(-rho * before) / (rho * (last - before)) if rho else 1
        return float(changes[-1] * max(1, stretches_left))
    if len(changes) < 3 or not changes[-3:-1].all():
        return math.inf
    ratio = (changes[-2:] / changes[-3:-1]).max()
    return float(2 * changes[-1] * ratio / (1 - ratio)) if ratio < 1 else math.inf


def _failure(model: Model, found: list[Solution]) -> SolveError:
    assert model.objective is not None
    subject = f"the objective (line {model.objective.span.line})"
    if not found:
        return SolveError("not converged", f"{subject} needs a horizon of more than {_MOST_STEPS} steps")
    last = replace(found[-1], error=math.inf, feedback=None, cost_to_go=None)
    reached = f"{model.time.symbol.name} = {last.t[-1]:.4g}"
    if not _diverges(found):
        return SolveError("not converged", f"{subject} has not settled on a horizon up to {reached}", last)
    status = "infinite" if last.objective > found[-2].objective else "unbounded"
    message = f"{subject} diverges: it still grows at {reached}; discount it more, or end the horizon"
    return SolveError(status, message, last)


def _stretched(solution: Solution, end: float, model: Model) -> Solution:
    """Lengthened by a stay at its middle, where the path is nearest to its long-run course."""
    t, middle = solution.t, int(np.searchsorted(solution.t, (solution.t[0] + solution.t[-1]) / 2))
    extra = end - t[-1]
    stay = np.arange(extra) if model.time.discrete else np.linspace(0, extra, 10, endpoint=False)
    rows = np.concatenate([np.arange(middle), np.full(len(stay), middle), np.arange(middle, len(t))])
    return replace(
        solution,
        t=np.concatenate([t[:middle], t[middle] + stay, t[middle:] + extra]),
        trajectory={name: values[rows] for name, values in solution.trajectory.items()},
        costate={},
        diagnostics={},
    )


def _shown(found: list[Solution], rho: float) -> Solution:
    """The first half, which the end has not bent, with costates in the money of their time."""
    shorter, solution = found[-2:]
    t, tail = solution.t, _tail(found, rho)
    until = t[0] + min((t[-1] - t[0]) / 2, -math.log(_FAINT) / rho if rho else math.inf)
    count = max(2, int(np.searchsorted(t, until, "right")))
    origin = t[0] if abs(rho * t[0]) > 500 else 0  # a discount from time 0 would be out of range
    worth = np.exp(rho * (t[:count] - origin))
    diagnostics = {**solution.diagnostics, "horizon": float(t[-1]), "tail_error": tail}
    if "switch_times" in diagnostics:
        diagnostics["switch_times"] = [time for time in diagnostics["switch_times"] if time <= until]
    return replace(
        without(solution, ()),
        error=solution.error + tail,
        t=t[:count],
        trajectory={name: values[:count] for name, values in solution.trajectory.items()},
        costate={name: (values[:count].T * worth).T for name, values in solution.costate.items()},
        control_error={
            name: error + abs(solution.control[name] - shorter.control[name])
            for name, error in solution.control_error.items()
        },
        diagnostics=diagnostics,
    )
