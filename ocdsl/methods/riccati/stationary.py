"""A horizon without end, and coefficients that do not change."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.algebraic import Escapes, Unsettled, solve_algebraic
from ocdsl.methods.riccati.answer import ROUNDING, Answer, expected, gross
from ocdsl.methods.riccati.backward import Accuracy, Policy
from ocdsl.methods.riccati.forward import forward, sampled
from ocdsl.methods.riccati.lyapunov import Diverges, Drifts, Loop
from ocdsl.methods.riccati.radau import mixed
from ocdsl.methods.riccati.stage import NoMinimum, Stage, closed_form, closed_map, semidefinite, speed
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.model.flat import element_name
from ocdsl.results.policies import AffineFeedback, QuadraticValue
from ocdsl.results.solution import SolveError

_CANCELLED = 1e-12  # a cost per unit time this small, beside its terms, is zero
_UNSTABLE = "The closed loop is unstable: it costs less to let a mode grow than to hold it."
_RELATIVE = "The value is relative: the cost in excess of the average, added up over all later times."


class _Optimum:
    """Found and checked in units that balance the dynamics; `gain` and `value` are in the user's."""

    def __init__(self, system: System, discount: float) -> None:
        self._system, self._average = system, system.average and not discount
        plain, forms = system.stage(system.start)
        self._units = np.append(
            _balancing(plain.dynamics[:-1, : system.states]), np.ones(1 + system.controls)
        )
        self._z = z = self._units[: plain.size]
        stage = plain.discounted(discount).in_units(self._units)
        self._gain, gain_error, value, rate, change = _solved(stage)
        self._loop = loop = Loop(stage, self._gain)
        self.gain, self.gain_error, self.value = self._gain / z, gain_error / z, value / z / z[:, None]
        rate_size = loop.rate_size(loop.sizes.cost, value)
        if self._average:
            self.total, self.gross = rate, rate_size
        else:
            self.total, self.gross = expected(system, self.value), gross(system, self.value)
            if discount:
                self.gross += rate_size / discount
            else:
                _check_dies_out(system, rate, rate_size, value * stage.noise.covariance)
        try:
            self.terms: Array | None = np.array([self._cost(form) for form in forms])
        except Diverges:
            self.terms = None
        self.policy_cost = self._cost(plain.cost) if self.terms is None else float(self.terms.sum())
        self.error = 2 * abs(self.total - self.policy_cost) + change * abs(self.total)

    def _cost(self, form: Array) -> float:
        """What one running cost comes to under the feedback, from the Lyapunov equation alone."""
        form, loop = form * self._units * self._units[:, None], self._loop
        cost, sizes = closed_form(form, self._gain), closed_form(abs(form), abs(self._gain))
        value, rate = loop.completed(cost, sizes, loop.solver(cost, sizes)(cost[:-1, :-1]))
        if self._average:
            return rate
        if abs(rate) > 100 * _CANCELLED * loop.rate_size(sizes, value):
            raise Diverges
        return expected(self._system, value / self._z / self._z[:, None])


def _best(system: System) -> _Optimum:
    try:
        return _Optimum(system, system.rate)
    except Diverges as fault:
        if system.average:
            with suppress(Diverges):
                return _vanishing_discount(system)
        raise fault from None


def _vanishing_discount(system: System) -> _Optimum:
    """An average may be finite though it sees a mode that never decays, such as a sine wave to be tracked.

    With a small discount d, d times the value is the average, plus d times the relative value, and so on.
    """
    dynamics = system.stage(system.start)[0].dynamics
    gain = _Optimum(
        system, 1e-3 * (1 if system.discrete else speed(dynamics[:-1, : system.states]) or 1)
    ).gain
    paces = abs(np.linalg.eigvals(closed_map(dynamics, gain)[:-1, :-1]) - system.discrete)
    step = 1e-4 * (paces[paces > 1e-7 * paces.max()].min() if paces.any() else 1)
    discounts = step * np.arange(1, 4)
    found = [_Optimum(system, -math.log1p(-d) if system.discrete else d) for d in discounts]
    at_zero, slope = np.array([3, -3, 1]), np.array([-2.5, 4, -1.5]) / step
    totals, best = discounts * [each.total for each in found], found[0]
    bend = abs(totals[0] - 2 * totals[1] + totals[2])
    if bend > 1e-3 * abs(totals).max() + ROUNDING * step * best.gross:  # it grows as the discount vanishes
        raise Diverges
    gain = mixed(at_zero, np.array([each.gain for each in found]))
    best.gain_error, best.gain = abs(2 * best.gain - found[1].gain - gain), gain
    best.value = mixed(slope * discounts, np.array([each.value for each in found]))
    terms = [each.terms for each in found if each.terms is not None]
    best.terms = mixed(at_zero * discounts, np.array(terms)) if len(terms) == 3 else None
    best.policy_cost = float(at_zero * discounts @ [each.policy_cost for each in found])
    best.total, best.gross = float(at_zero @ totals), step * best.gross
    best.error = bend + 12 * step * best.error
    return best


def stationary(system: System, steps: int | None, accuracy: Accuracy, progress: Progress) -> Answer:
    stage, n = system.stage(system.start)[0], system.states + 1
    try:
        best = _best(system)
    except (Diverges, Escapes, Unsettled, NoMinimum) as fault:
        raise _failure(system, stage, fault) from None
    edges, node = np.array([system.start, math.inf]), np.zeros(1)
    feedback = AffineFeedback(edges, node, best.gain[None, None], system.centre)
    value = QuadraticValue(edges, node, best.value[None, None], system.centre, np.array(0.0))
    policy = Policy(feedback, value, np.array([math.inf]), best.value, best.gain_error)
    poles = np.sort_complex(np.linalg.eigvals(closed_map(stage.dynamics, best.gain)[:-1, :-1]))
    growth = _growth(system, poles)
    end = system.start + (steps if system.discrete and steps else _window(system, growth))
    if system.discrete or stage.noise.multiplicative:
        path = forward(system, policy, end, end, steps, accuracy, progress)
    else:
        path = sampled(system, best.gain, end, steps or 200)
    first = np.zeros(len(system.running))
    for k, form in system.instants.get(system.start, {}).items():
        first[k] = expected(system, form[:n, :n])
    terms = None if best.terms is None else best.terms + first
    size, rounding = float(np.abs(best.total if terms is None else terms).sum()), ROUNDING * best.gross
    return Answer(
        system,
        policy,
        path,
        optimum=best.total + first.sum(),
        policy_cost=best.policy_cost + first.sum(),
        terms=terms,
        error=best.error + rounding,
        size=size,
        rounding=rounding,
        poles=np.column_stack([poles.real, poles.imag]),
        notes=(_UNSTABLE,) * bool((growth > 0).any()) + (_RELATIVE,) * system.average,
    )


def _balancing(matrix: Array) -> Array:
    """Powers of two that make each row about as large as its column (Osborne 1960)."""
    sizes, units = abs(matrix), np.ones(len(matrix))
    for _ in range(40):
        rows, columns = sizes @ units / units, units * (1 / units @ sizes)
        exponents = np.trunc(np.log2(np.where((rows > 0) & (columns > 0), rows / columns, 1)) / 3)
        if not exponents.any():
            break
        units *= 2**exponents
    return units


def _solved(stage: Stage) -> tuple[Array, Array, Array, float, float]:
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


def _growth(system: System, poles: NDArray[Any]) -> Array:
    """The rates of the modes that move. Rounding splits a repeated pole at rest into a slow pair."""
    growth = np.log(abs(poles) + 1e-300) if system.discrete else poles.real
    fastest = 1 if system.discrete else abs(poles).max(initial=0)
    split = growth[growth < 1e-4 * fastest].max(initial=0)
    moving: Array = growth[abs(growth) > max(1e-12 * fastest, 3 * split)]
    return moving


def _window(system: System, growth: Array) -> float:
    """Long enough to show the slowest mode die out, and no mode grow out of sight."""
    decays, grows = -growth[growth < 0], growth[growth > 0]
    length = min(8 / decays.min() if len(decays) else 10, 5 / grows.max() if len(grows) else math.inf)
    length = min(length, 10 / system.rate) if system.rate else length
    return min(1000, max(10, math.ceil(length))) if system.discrete else float(f"{length:.2g}")


def _check_dies_out(system: System, rate: float, rate_size: float, noise_costs: Array) -> None:
    if abs(rate) <= _CANCELLED * rate_size:
        rate = noise_costs.sum()  # a faint noise still adds up, though rounding hides it in the whole rate
        if not _CANCELLED * abs(noise_costs).sum() < abs(rate) < 2 * _CANCELLED * rate_size:
            return
    unit = "step" if system.discrete else "unit of time"
    raise SolveError(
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
