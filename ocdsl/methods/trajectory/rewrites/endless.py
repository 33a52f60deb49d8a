"""An infinite horizon, as finite ones that grow until the rest no longer counts."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.common import (
    Solve,
    answered,
    at_start,
    attempt,
    ending,
    final,
    helper,
    with_terms,
    without,
)
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import Jacobian, flatten, size
from ocdsl.model.functionals import discounted, functionals, split
from ocdsl.model.graph import ONE, ZERO, apply, const, gathered, reduce, substitute, where
from ocdsl.model.model import Constraint, Model
from ocdsl.results.solution import Solution, SolveError

_MOST_HORIZONS = 24
_MOST_STEPS = 20_000
_FAINT = 1e-4  # once the discount is below this, the objective no longer decides the path sharply


def applies(model: Model) -> bool:
    return model.endless


def solve(model: Model, start: Solution | None, inner: Solve, tol: float, shortest: float = 0) -> Solution:
    model = with_terms(model, lambda e: substitute(e, {f: ZERO for f in functionals(e) if f.op == "final"}))
    assert model.objective is not None
    found = discounted(model, split(model.objective.value).running)
    rho = max(0.0, float(model.value(found[0]))) if found else 0.0
    shortest = max(shortest, 2 * _last_event(model))
    pace = _time_scale(model)
    if rho and (resting := _resting(model, rho)) is not None:

        def lengthened(problem: Model, earlier: Solution | None) -> Solution:
            return _lengthened(problem, earlier, inner, tol, max(min(2 / rho, 20 * pace), 4 * pace), rho)

        helpers = resting.variables[len(model.variables) :]
        outcome = attempt(lengthened, resting, start, lambda solution: without(solution, helpers))
        if isinstance(outcome, Solution):
            return outcome
    return _lengthened(model, start, inner, tol, max(shortest, 4 / rho if rho else 4 * pace), rho)


def _lengthened(
    model: Model, start: Solution | None, inner: Solve, tol: float, length: float, rho: float
) -> Solution:
    t0 = float(model.value(model.time.start))
    found: list[Solution] = []
    targeted = any(f.op == "final" for f in functionals(*(c.condition for c in model.constraints)))
    retries = 2 if targeted else 0  # a target may be out of reach in a short time
    for _ in range(_MOST_HORIZONS):
        length = math.ceil(length) if model.time.discrete else length
        if model.time.discrete and length > _MOST_STEPS:
            break
        finite = ending(model, const(t0 + length))
        outcome = attempt(inner, finite, _stretched(found[-1], t0 + length, model) if found else start)
        if isinstance(outcome, SolveError):
            if outcome.status == "infeasible" and not found and retries:
                length, retries = 4 * length, retries - 1
                continue
            if outcome.status in ("infeasible", "unbounded") or not _grows(found, 2):
                answered(outcome)
            break
        found.append(outcome)
        scale = max(sum(map(abs, outcome.terms.values())), outcome.error / tol)
        if (tail := _tail(found, rho)) <= tol * scale:
            return _shown(outcome, found[-2], tail, rho)
        if _grows(found, 9) or (
            _grows(found, 3) and abs(outcome.objective) > 1e12 * abs(found[0].objective) > 0
        ):
            break
        length = _longer(length, found, rho)
    raise _failure(model, found)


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
        return float(changes[-1])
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
    if not _grows(found, 2):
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


def _shown(solution: Solution, shorter: Solution, tail: float, rho: float) -> Solution:
    """The first half, which the end has not bent, with costates in the money of their time."""
    t = solution.t
    until = t[0] + min((t[-1] - t[0]) / 2, -math.log(_FAINT) / rho if rho else math.inf)
    count = max(2, int(np.searchsorted(t, until, "right")))
    worth = np.exp(rho * t[:count])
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


def _resting(model: Model, rho: float) -> Model | None:
    """The problem that ends at rest and pays for staying there, if time matters only by the discount.

    Unlike a bare end, that leaves no reason to use up a stock, and the discount need not be outlasted.
    """
    assert model.objective is not None
    t, rates = model.time.symbol, [state.dynamics[-1].rate for state in model.states]
    conditions = [c.condition for c in model.constraints]
    if model.phases or any(t in e.symbols or e.whole for e in rates + conditions) or not _steerable(model):
        return None
    for term in model.objective.terms:
        cost = split(term.value)
        found = (const(rho), ZERO) if cost.running is ZERO else discounted(model, cost.running)
        if cost.rest is not ZERO or cost.waypoints or not found or t in found[1].symbols:
            return None
        if not math.isclose(model.value(found[0]), rho):
            return None
    held = [helper(u.name, "variable", u.set.span, u.set.lower, u.set.upper) for u in model.controls]
    at_rest = {u: variable.symbol for u, variable in zip(model.u, held, strict=True)}

    def last(e: Expr) -> Expr:
        return final(substitute(e, at_rest))

    constraints = list(model.constraints)
    for state, rate in zip(model.states, rates, strict=True):
        drifts = entries(rate - state.symbol if model.time.discrete else rate)
        constraints += [
            Constraint(apply("eq", last(e), 0), True, None, state.span) for e in drifts if e is not ZERO
        ]
    constraints += [_at_end(c, last) for c in model.constraints if c.condition.mentions("control")]
    forever = 1 / (-math.expm1(-rho) if model.time.discrete else rho)
    guesses = {at_rest[u]: guess for u, guess in model.guesses.items() if u in at_rest}
    return replace(
        with_terms(model, lambda term: term + forever * last(split(term).running)),
        variables=(*model.variables, *held),
        constraints=tuple(constraints),
        guesses={**model.guesses, **guesses},
    )


def _at_end(constraint: Constraint, last: Callable[[Expr], Expr]) -> Constraint:
    condition = ONE
    for relation in relations(constraint.condition):
        if relation.test.mentions("control"):
            test = apply(relation.test.op, *map(last, relation.test.args))
            condition = apply(
                "and", condition, reduce("all", relation.over, where(relation.guard, test, ONE))
            )
    return Constraint(condition, True, None, constraint.span)


def _steerable(model: Model) -> bool:
    """Whether the controls reach every state. One that goes its own way never quite comes to rest."""
    reached = set(model.u)
    while more := {s.symbol for s in model.states if s.dynamics[-1].rate.symbols & reached} - reached:
        reached |= more
    return reached.issuperset(model.x)


def _time_scale(model: Model) -> float:
    """Of the fastest motion at the start; 1 where the dynamics show none."""
    if model.time.discrete or not 0 < size(model.x) <= 200:
        return 2.0
    slopes = Jacobian([state.dynamics[0].rate for state in model.states], model.x)(at_start(model))
    speed = np.abs(np.linalg.eigvals(np.nan_to_num(slopes, posinf=0, neginf=0))).max()
    return float(np.clip(1 / speed, 1e-6, 1e3)) if speed > 1e-6 else 1.0


def _last_event(model: Model) -> float:
    """How long it takes until phases, waypoints and passing changes in time are all over."""
    t, t0 = model.time.symbol, float(model.value(model.time.start))
    times = [phase.end for phase in model.phases[:-1]]
    times += [f.args[0] for f in functionals(*model.expressions) if f.op == "at"]
    latest = max((float(model.value(time)) - t0 for time in times if time.constant), default=0.0)

    def of_time(e: Expr) -> bool:
        return not e.whole and not e.mentions("state", "control", "variable", "noise", "increment")

    parts = postorder(*model.expressions, children=lambda e: () if of_time(e) else e.args)
    signals = [
        gathered(e.free, e) for e in parts if t in e.symbols and of_time(e) and not (e.shape and e.free)
    ]
    if signals:
        grid = np.geomspace(1e-3, 1e6, 8192)
        with np.errstate(all="ignore"):
            values = flatten(model.at({t: t0 + grid}), signals)
            departures = abs(values - values[-1])
            astir = departures > departures.max(axis=0) / 2
        ends = (grid[:, None] * astir).max(axis=0)
        latest = max(latest, ends[ends < 1e5].max(initial=0))
    return latest
