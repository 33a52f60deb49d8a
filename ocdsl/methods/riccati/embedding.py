"""A mean-variance problem in two solves: one finds the best centres, and one steers to them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ocdsl.derive.mean_variance import MeanVariance
from ocdsl.methods.riccati.stage import FLAT, NoMinimum, directions, pseudo_inverse
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten
from ocdsl.model.model import Model
from ocdsl.results.policies import QuadraticValue
from ocdsl.results.solution import Solution, SolveError

_FAINT = 1e-4  # a curvature in the centres, as a share of the variances' weights
_NOTE = (
    "The policy is the best as judged from the start. The value is that of the cost it minimises, "
    "in which each variance is the mean square about the optimal mean."
)


def solve_embedded(problem: MeanVariance, tol: float, solve: Callable[[Model], Solution]) -> Solution:
    count, weights = len(problem.weights), problem.weights
    try:
        free = solve(problem.steered)
    except SolveError as error:
        error.solution = None  # it would be of another problem
        raise
    _refuse_faded(free, weights)
    slope = np.concatenate([rows[0].ravel() for rows in free.costate.values()])[-count:]
    curvature = free.diagnostics["riccati_matrix"][-count:, -count:]
    sizes = 2 * weights * abs(_along(problem, free)).max(axis=0)
    try:
        inverse = pseudo_inverse(curvature, np.diag(2 * weights), (slope[:, None], sizes[:, None]))
    except NoMinimum:
        message = "the objective has no bound: moving the mean improves it faster than the variance grows"
        raise SolveError("unbounded", message) from None
    centres = -inverse @ slope
    solution = solve(problem.centred(centres))
    # At the best centres the closed loop's means are those centres; what is left is the slope there.
    means = _along(problem, solution)[-1]
    left = 2 * weights * (centres - means)
    excess = float(left @ inverse @ left)
    solution = replace(solution, error=solution.error + excess, notes=(*solution.notes, _NOTE))
    if excess > max(tol * sum(map(abs, solution.terms.values())), solution.error - excess):
        message = f"the error is {solution.error:.2g}, above tol = {tol:g} of the objective"
        raise SolveError("not converged", message, solution)
    return solution


def _refuse_faded(free: Solution, weights: Array) -> None:
    """The curvature in the centres is the weights less what the control can hedge, so it can cancel.

    A gain without risk takes it to zero in one step, and a concave cost takes it well below. If it has
    only faded into rounding, as exp(-Sharpe²·T) does, that shows nothing about a bound.
    """
    assert isinstance(free.cost_to_go, QuadraticValue)
    count = len(weights)
    forms = free.cost_to_go.matrices[..., -count - 1 : -1, -count - 1 : -1].reshape(-1, count, count)
    curvatures, _ = directions(forms, np.diag(weights))
    faded = ((curvatures > FLAT) & (curvatures < _FAINT)).any(axis=0)
    if (faded & (curvatures[0] > -_FAINT) & (curvatures[0] <= FLAT)).any():
        raise SolveError(
            "ill-conditioned",
            "floating point cannot find the best mean: moving it adds less than 1e-12 of its square to the "
            "variance, as when the squared Sharpe ratio times the horizon passes 27; shorten the horizon, "
            "or give the control a cost",
        )


def _along(problem: MeanVariance, solution: Solution) -> Array:
    """What the variances are of, at each mean state, as if it were the last."""
    model = problem.model
    point = {x: solution.trajectory[x.name] for x in model.x}
    return flatten(
        model.at(point | {model.time.symbol: np.full_like(solution.t, solution.t[-1])}), problem.bodies
    )
