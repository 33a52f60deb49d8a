"""Wider problems, solved as one or several smooth problems on a finite horizon."""

from collections.abc import Callable

from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


def needs_rewriting(model: Model) -> bool:
    return False


def solve_rewritten(
    model: Model, solve: Callable[[Model, Solution | None], Solution], tol: float
) -> Solution:
    return solve(model, None)
