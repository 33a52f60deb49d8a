"""The algebraic Riccati equation, as the limit of ever longer horizons.

That limit is the optimum. It is the stabilising solution only if the cost sees every unstable mode.
"""

from dataclasses import replace

import numpy as np

from ocdsl.methods.riccati.flow import Equation, Flow, without_cross_terms
from ocdsl.methods.riccati.lyapunov import MOST_DOUBLINGS, Diverges, Loop, quadratic_part
from ocdsl.methods.riccati.observability import observed
from ocdsl.methods.riccati.stage import (
    Noise,
    NoMinimum,
    Stage,
    cleaned,
    definite,
    pseudo_inverse,
    semidefinite,
    speed,
)
from ocdsl.model.expr import Array


class Escapes(Exception):
    """Over a horizon of this length the cost has no lower bound."""

    def __init__(self, length: float) -> None:
        self.length = length


class Unsettled(Exception):
    """The value keeps changing as the horizon grows."""


def solve_algebraic(stage: Stage) -> tuple[Array, Array]:
    """The value's quadratic part, and the last correction that Newton's method (Kleinman 1968) found for it.

    Raises Diverges, Escapes, Unsettled or NoMinimum.
    """
    part = quadratic_part(stage)
    value = _stabilising(stage) if part.noise.multiplicative else _limit(part)
    last = np.inf
    for _ in range(60):
        loop = Loop(stage, _gain(stage, value))
        cost, sizes = loop.stage.cost, loop.sizes.cost
        solve = loop.solver(cost, sizes)
        if part.noise.multiplicative and last == np.inf:  # the first guess was only for its feedback
            value = np.zeros_like(value)
        correction = solve(loop.residual(cost, np.pad(value, (0, 1)))[:-1, :-1])
        value = value + correction
        change = _relative(correction, value)
        if change < 1e-11 or last / 1.2 < change < 1e-5:
            return value, correction
        last = change
    raise Unsettled


def _gain(stage: Stage, quadratic: Array) -> Array:
    gain, _ = quadratic_part(stage).minimized(quadratic)
    return np.pad(gain, ((0, 0), (0, 1)))


def _relative(change: Array, value: Array) -> float:
    roots = np.sqrt(abs(value).diagonal() + 1e-8 * abs(value).max(initial=0) + 1e-300)
    return float((abs(change) / (abs(value) + roots * roots[:, None])).max(initial=0))


def _stabilising(stage: Stage) -> Array:
    """A value whose feedback has a finite cost under multiplicative noise.

    Each round charges the noise at the last value, as an ordinary cost. From zero, that rises to the limit.
    """
    part = quadratic_part(stage)
    n, convex = part.size, semidefinite(part.cost)
    quiet = Noise(part.noise.covariance, np.zeros((0, n)), np.zeros((0, len(part.cost))), np.zeros((0, 0)))
    charge = np.zeros_like(part.cost)
    if not part.discrete and not definite(part.cost[n:, n:]):  # only the noise weighs the control
        seed = 1e-6 * abs(part.cost).max() / (speed(part.dynamics[:, :n]) or 1)
        charge[n:, n:] = part.noise.curvature(seed * np.eye(n))[n:, n:]
    value = _limit(replace(part, cost=part.cost + charge, noise=quiet))
    for _ in range(50 if convex else 2000):
        # A convex problem may overshoot, which saves many rounds near the edge of stability.
        charge = part.noise.curvature(value * (3 if convex else 1))
        earlier = value
        try:
            value = _limit(replace(part, cost=part.cost + charge, noise=quiet))
            if convex or _relative(value - earlier, value) < 1e-4:
                loop = Loop(stage, _gain(stage, value))
                loop.solver(loop.stage.cost, loop.sizes.cost)
                return value
        except Diverges:
            pass
        except (Escapes, NoMinimum):
            if not convex:
                raise
            break  # rounding, in a value that has outgrown the cost
        if value is earlier or abs(value).max() > 1e100:
            break
    raise Diverges


def _limit(part: Stage) -> Array:
    """Without noise: by doubling the horizon, on the modes that the cost sees."""
    n = part.size
    shift, cost, sizes = _regularized(part)
    inverse = pseudo_inverse(cost[n:, n:], sizes[n:, n:], (cost[n:, :n], sizes[n:, :n]))
    a, g, q = without_cross_terms(part.dynamics, cost, inverse)
    a_sizes, _, q_sizes = without_cross_terms(abs(part.dynamics), sizes, -abs(inverse))
    q = cleaned(q, q_sizes)
    basis = np.eye(n) if definite(q, 1e-6) else observed(q, q_sizes, a, a_sizes)
    if not len(basis):
        return shift
    convex = semidefinite(part.cost)
    if len(basis) < n:
        a, g, q = (basis @ matrix @ basis.T for matrix in (a, g, q))
    equation = Equation(a, g, q)
    span = 1.0 if part.discrete else equation.short
    if np.isinf(span):  # nothing moves, or nothing that the control can reach
        raise Diverges(int(abs(q.diagonal() @ basis).argmax()))
    flow = Flow(a, g, q) if part.discrete else equation.flow(span)
    for doubling in range(MOST_DOUBLINGS):
        if not (convex or flow.bounded(flow.cost)):
            raise Escapes(span * 2 ** (doubling + 1))
        try:
            longer = flow.doubled()
        except np.linalg.LinAlgError:
            break
        if not np.isfinite(longer.cost).all():
            break
        earlier, flow = flow, longer
        if _relative(flow.cost - earlier.cost, flow.cost) < 1e-9 and speed(flow.transition) < 1e-3:
            return shift + basis.T @ flow.cost @ basis
    raise Diverges(_unreachable(a, g, basis, part.discrete))


def _regularized(part: Stage) -> tuple[Array, Array, Array]:
    """A value, then the cost of the problem for what remains of the limit, and that cost's sizes.

    In discrete time, a control that costs nothing at once comes to have a weight after some steps.
    """
    n, value = part.size, np.zeros((part.size,) * 2)
    cost, sizes = part.cost, abs(part.cost)
    for _ in range(n + 1 if part.discrete else 0):
        if definite(cost[n:, n:] - np.diag(1e-9 * sizes.diagonal()[n:]), 0):
            break
        _, value = part.minimized(value)
        cost, sizes = part.hamiltonian(value), part.absolute().hamiltonian(abs(value))
        cost[:n, :n] -= value
    return value, cost, sizes


def _unreachable(a: Array, g: Array, basis: Array, discrete: bool) -> int | None:
    """A state that takes a large part in a mode that does not decay and that no control moves."""
    rates, modes = np.linalg.eig(a.T)
    lasting = abs(rates) > 1 - 1e-9 if discrete else rates.real > -1e-9 * abs(rates).max()
    fixed = (abs(g @ modes) <= 1e-6 * abs(g).max(axis=1)[:, None]).all(axis=0)
    return next((int(abs(mode @ basis).argmax()) for mode in modes.T[lasting & fixed]), None)
