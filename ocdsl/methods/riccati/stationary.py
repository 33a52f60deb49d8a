"""A horizon without end, and coefficients that do not change."""

import math

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.algebraic import Escapes, Unsettled, solve_algebraic
from ocdsl.methods.riccati.answer import ROUNDING, Answer, expected, gross
from ocdsl.methods.riccati.backward import Accuracy, Policy
from ocdsl.methods.riccati.forward import forward, sampled
from ocdsl.methods.riccati.lyapunov import Diverges, Drifts, Loop
from ocdsl.methods.riccati.stage import NoMinimum, Stage, closed_form, closed_map, semidefinite
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.model.flat import element_name
from ocdsl.results.policies import AffineFeedback, QuadraticValue
from ocdsl.results.solution import SolveError

_CANCELLED = 1e-12  # a cost per unit time this small, beside its terms, is zero


def stationary(system: System, steps: int | None, accuracy: Accuracy, progress: Progress) -> Answer:
    plain, forms = system.stage(system.start)
    stage = plain.discounted(system.rate)
    try:
        gain, gain_error, value, rate, change = _optimum(stage)
        loop = Loop(stage, gain)
        rate_size = loop.rate_size(loop.sizes.cost, value)
        if not system.average and abs(rate) > _CANCELLED * rate_size:
            raise _endless_cost(system, rate)
        terms = _terms(system, loop, gain, forms)
        policy_cost = _cost(system, loop, gain, stage.cost) if terms is None else float(terms.sum())
    except (Diverges, Escapes, Unsettled, NoMinimum) as fault:
        raise _failure(system, stage, fault) from None
    edges, node = np.array([system.start, math.inf]), np.zeros(1)
    policy = Policy(
        AffineFeedback(edges, node, gain[None, None], system.centre),
        QuadraticValue(edges, node, value[None, None], system.centre, np.array(0.0)),
        np.array([math.inf]),
        value,
        gain_error,
    )
    poles = np.sort_complex(np.linalg.eigvals(closed_map(plain.dynamics, gain)[:-1, :-1]))
    end = system.start + (steps if system.discrete and steps else _window(system, poles))
    if system.discrete or stage.noise.multiplicative:
        path = forward(system, policy, end, end, steps, accuracy, progress)
    else:
        path = sampled(system, gain, end, steps or 200)
    first = {
        k: expected(system, form[: stage.size, : stage.size])
        for k, form in system.instants.get(system.start, {}).items()
    }
    optimum = rate if system.average else expected(system, value) + sum(first.values())
    policy_cost += sum(first.values())
    terms = None if terms is None else terms + [first.get(k, 0) for k in range(len(terms))]
    monomials = (
        rate_size if system.average else gross(system, value) + (system.rate and rate_size / system.rate)
    )
    size = abs(optimum) if terms is None else float(abs(terms).sum())
    rounding = ROUNDING * monomials
    error = 2 * abs(optimum - policy_cost) + change * size + rounding
    notes = _notes(system, poles)
    pairs = np.column_stack([poles.real, poles.imag])
    return Answer(system, policy, path, optimum, policy_cost, terms, error, size, rounding, pairs, notes)


def _optimum(stage: Stage) -> tuple[Array, Array, Array, float, float]:
    """The gain and its error, the value, the cost per unit time, and the value's last relative change."""
    quadratic, correction = solve_algebraic(stage)
    # The value's linear part does not depend on the gain's offset, and then decides it.
    gain, _ = stage.minimized(np.pad(quadratic, (0, 1)), strict=False)
    for _ in range(2):
        loop = Loop(stage, gain)
        value, rate = loop.completed(loop.stage.cost, loop.sizes.cost, quadratic)
        earlier, (gain, _) = gain, stage.minimized(value)
        if np.array_equal(gain, earlier):
            break
    before, _ = stage.minimized(value - np.pad(correction, (0, 1)), strict=False)
    change = abs(correction).max(initial=0) / (abs(quadratic).max(initial=0) or 1)
    return gain, abs(gain - earlier) + abs(gain - before), value, rate, float(change)


def _cost(system: System, loop: Loop, gain: Array, form: Array) -> float:
    """What one running cost comes to under the feedback, from the Lyapunov equation alone."""
    cost, sizes = closed_form(form, gain), closed_form(abs(form), abs(gain))
    value, rate = loop.completed(cost, sizes, loop.solver(cost, sizes)(cost[:-1, :-1]))
    if system.average:
        return rate
    if abs(rate) > 100 * _CANCELLED * loop.rate_size(sizes, value):
        raise Diverges
    return expected(system, value)


def _terms(system: System, loop: Loop, gain: Array, forms: list[Array]) -> Array | None:
    try:
        return np.array([_cost(system, loop, gain, form) for form in forms])
    except Diverges:
        return None


def _growth(system: System, poles: Array) -> Array:
    return np.log(abs(poles) + 1e-300) if system.discrete else poles.real


def _window(system: System, poles: Array) -> float:
    """Long enough to show the slowest mode die out, and no mode grow out of sight."""
    growth = _growth(system, poles)
    still = abs(growth) <= 1e-12 * (1 if system.discrete else abs(poles).max(initial=0))
    decays, grows = -growth[(growth < 0) & ~still], growth[(growth > 0) & ~still]
    length = min(8 / decays.min() if len(decays) else 10, 5 / grows.max() if len(grows) else math.inf)
    length = min(length, 10 / system.rate) if system.rate else length
    return min(1000, max(10, math.ceil(length))) if system.discrete else float(f"{length:.2g}")


def _notes(system: System, poles: Array) -> tuple[str, ...]:
    notes = []
    if _growth(system, poles).max(initial=-1) > 1e-9 * (1 if system.discrete else abs(poles).max(initial=0)):
        notes.append("The closed loop is unstable: it costs less to let a mode grow than to hold it.")
    if system.average:
        notes.append(
            "The value is relative: the cost in excess of the average, added up over all later times."
        )
    return tuple(notes)


def _endless_cost(system: System, rate: float) -> SolveError:
    unit = "step" if system.discrete else "unit of time"
    return SolveError(
        "infinite" if rate > 0 else "unbounded",
        f"the total is infinite: at best it keeps changing by {abs(rate):.6g} a {unit}, for ever; "
        "use average(...) for that long-run rate, or a discount",
    )


def _failure(system: System, stage: Stage, fault: Exception) -> SolveError:
    if isinstance(fault, NoMinimum):
        return system.no_minimum(fault, "on a horizon without end")
    if isinstance(fault, Escapes):
        return SolveError(
            "unbounded",
            "the objective has no bound: the running cost is not convex, and the Riccati solution escapes to "
            f"infinity on a horizon shorter than {fault.length:.3g}",
        )
    if not isinstance(fault, Diverges):
        return SolveError("not converged", "the Riccati solution does not settle as the horizon grows")
    mode = "a mode" if fault.state is None else f"a mode of '{element_name(system.model.x, fault.state)}'"
    if isinstance(fault, Drifts):
        return SolveError(
            "unbounded", f"the objective has no bound: it is linear in {mode} that does not decay"
        )
    if fault.state is None and stage.noise.multiplicative:
        mode = "the mean square of a mode"
    kept = np.arange(len(stage.cost)) != system.states
    convex = semidefinite(stage.cost[np.ix_(kept, kept)])
    return SolveError(
        "unstabilisable" if convex else "unbounded",
        f"the objective is infinite from almost every start: no control makes {mode} decay"
        f"{', even with the discount' * bool(system.rate)}, and the objective depends on it",
    )
