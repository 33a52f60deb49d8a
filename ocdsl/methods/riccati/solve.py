"""Solve, check by the closed loop, and solve again more carefully if the two disagree."""

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.answer import Answer
from ocdsl.methods.riccati.backward import Accuracy
from ocdsl.methods.riccati.horizons import finite, truncated
from ocdsl.methods.riccati.stationary import stationary
from ocdsl.methods.riccati.system import System, system
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_FINEST = 1e-12  # a step's tolerance; rounding hides anything less


def solve(model: Model, tol: float, steps: int | None, progress: Progress) -> Solution:
    problem = system(model)
    if problem.discrete and not model.endless and steps not in (None, problem.end - problem.start):
        raise ProblemError(f"'steps' cannot be {steps}: the horizon has {problem.end - problem.start:g}")
    horizon = finite if not model.endless else stationary if _is_stationary(problem) else truncated
    accuracy = Accuracy(min(max(tol / 10, _FINEST), 1e-5), _first_units(problem), exact=True)
    answers = []
    with np.errstate(all="ignore"):
        for _ in range(3):
            answers.append(answer := horizon(problem, steps, accuracy, progress))
            if answer.error <= tol * (answer.size + abs(problem.constants).sum()):
                return answer.solution()
            problem, accuracy = _more_carefully(answer, accuracy)
        best = min(answers, key=lambda answer: answer.error)
        if best.error <= 10 * best.rounding and best.size <= best.rounding * 1e3:  # the objective is zero
            return best.solution()
        message = f"the error is {best.error:.2g}, above tol = {tol:g} of the objective, and will not shrink"
        raise SolveError("not converged", message, best.solution())


def _is_stationary(problem: System) -> bool:
    n = problem.states + 1
    steers = problem.instant(problem.start)[n:].any() or any(
        time > problem.start for time in problem.instants
    )
    return not (problem.varying or steers or problem.rate < 0)


def _more_carefully(answer: Answer, accuracy: Accuracy) -> tuple[System, Accuracy]:
    """Measure the states from where they end, so that large targets do not cancel, and in their own sizes."""
    problem, path, n = answer.system, answer.path, answer.system.states
    spread = np.sqrt((path.mean - path.mean[-1]) ** 2 + path.variance).max(axis=0)[:n]
    units = np.append(np.where(spread > 0, spread, accuracy.units[:n]), 1)
    finer = Accuracy(max(accuracy.tolerance / 100, _FINEST), units, exact=False)
    return System(problem.model, problem.centre + path.mean[-1, :n]), finer


def _first_units(problem: System) -> Array:
    """One size for all the states, until a path shows better."""
    mean, covariance = problem.initial
    size = np.sqrt(mean**2 + covariance.diagonal())[:-1].max(initial=0)
    return np.append(np.full(problem.states, size or 1), 1)
