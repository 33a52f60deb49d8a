"""Wider problems, solved as one or several smooth problems on a finite horizon.

Each rewrite takes one feature out of a model, hands what is left to the next, and takes the answer back.
"""

from collections.abc import Callable

from ocdsl.methods.trajectory.rewrites import boundaries, choices, endless, kinks, stopping, walls
from ocdsl.methods.trajectory.rewrites.common import Solve, describes
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution

_Rewrite = Callable[[Model, Solution | None, Solve, float], Solution]

# Each may bring in the features of those after it, but none of those before.
_REWRITES: tuple[tuple[Callable[[Model], bool], _Rewrite], ...] = (
    (stopping.applies, stopping.solve),
    (endless.applies, endless.solve),
    (walls.applies, walls.solve),
    (choices.applies, choices.solve),
    (boundaries.applies, boundaries.solve),
    (kinks.applies, kinks.solve),
)


def needs_rewriting(model: Model) -> bool:
    return any(applies(model) for applies, _ in _REWRITES)


def solve_rewritten(model: Model, solve: Solve, tol: float, start: Solution | None = None) -> Solution:
    """`solve` takes a model that `fit_plain` admits, and a solution to start from or None."""

    def after(stage: int) -> Solve:
        def solver(problem: Model, start: Solution | None) -> Solution:
            for k, (applies, rewrite) in enumerate(_REWRITES[stage:], stage):
                if applies(problem):
                    return rewrite(problem, start, after(k + 1), tol)
            return solve(problem, start)

        return solver

    return after(0)(model, start if start and describes(start, model) else None)
