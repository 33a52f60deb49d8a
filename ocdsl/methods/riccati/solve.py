"""Solve, check by the closed loop, and solve again more carefully if the two disagree."""

import numpy as np

from ocdsl.derive.mean_variance import mean_variance
from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.answer import Answer
from ocdsl.methods.riccati.backward import Accuracy
from ocdsl.methods.riccati.embedding import solve_embedded
from ocdsl.methods.riccati.frame import Frame
from ocdsl.methods.riccati.horizons import finite, truncated
from ocdsl.methods.riccati.lyapunov import Loop
from ocdsl.methods.riccati.stage import NoMinimum, Stage, cleaned, closed_form, definite
from ocdsl.methods.riccati.stationary import stationary
from ocdsl.methods.riccati.system import System, system
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_FINEST = 1e-12  # a step's tolerance; rounding hides anything less


def solve(model: Model, tol: float, steps: int | None, progress: Progress) -> Solution:
    if embedded := mean_variance(model):
        return solve_embedded(embedded, tol, lambda plain: solve(plain, tol, steps, progress))
    problem = system(model)
    if problem.discrete and not model.endless and steps not in (None, problem.end - problem.start):
        raise ProblemError(f"'steps' cannot be {steps}: the horizon has {problem.end - problem.start:g}")
    horizon = finite if not model.endless else stationary if _is_stationary(problem) else truncated
    answers = []
    with np.errstate(all="ignore"):
        if horizon is not stationary and (frame := _frame(problem)):
            problem = System(model, frame=frame)
        accuracy = Accuracy(min(max(tol / 10, _FINEST), 1e-5), _first_units(problem), exact=True)
        for _ in range(3):
            answers.append(answer := horizon(problem, steps, accuracy, progress))
            if answer.error <= tol * (answer.size + abs(problem.constants).sum()):
                return answer.solution()
            problem, accuracy = _more_carefully(answer, accuracy)
        best = min(answers, key=lambda answer: answer.error)
        if max(best.error, best.size) <= 10 * best.rounding:  # the objective is zero, to rounding
            return best.solution()
        message = f"the error is {best.error:.2g}, above tol = {tol:g} of the objective, and will not shrink"
        raise SolveError("not converged", message, best.solution())


def _is_stationary(problem: System) -> bool:
    n = problem.states + 1
    steers = problem.instant(problem.start)[n:].any() or any(
        time > problem.start for time in problem.instants
    )
    return not (problem.varying or steers or problem.rate < 0)


def _frame(problem: System) -> Frame | None:
    """If there are modes that no cost sees, and that grow. A few times are enough: any frame is valid."""
    n, span = problem.states, problem.end - problem.start
    times = problem.start + (span if span < np.inf else 10) * np.array([0.618, 0.146, 0.91])
    stages = (
        problem.stage(t // 1 if problem.discrete else t)[0] for t in times[: 3 if problem.varying else 1]
    )
    first = next(stages)
    try:
        gain, _ = first.minimized(np.zeros((n + 1, n + 1)), strict=False)
    except NoMinimum:
        return None
    loop = Loop(first, gain)
    if definite(cleaned(loop.stage.cost, loop.sizes.cost)[:n, :n], 1e-6) or not _grows(
        loop.stage, np.eye(n), span
    ):
        return None
    instants = [form for forms in problem.instants.values() for form in forms.values()]
    forms = [first.cost, *(stage.cost for stage in stages), *instants]
    rows = np.vstack([closed_form(form, gain)[:n, :n] for form in forms])
    seen = loop.seen(rows, np.vstack([closed_form(abs(form), abs(gain))[:n, :n] for form in forms]))
    hidden = np.linalg.qr(seen.T, "complete")[0][:, len(seen) :]
    return Frame.of(hidden, gain) if _grows(loop.stage, hidden, span) else None


def _grows(closed: Stage, modes: Array, span: float) -> bool:
    """Whether these orthonormal columns span a mode that may grow much over this time."""
    if not modes.size or closed.noise.multiplicative:
        return bool(modes.size)
    poles = np.linalg.eigvals(modes.T @ closed.dynamics[:-1, :-1] @ modes)
    return bool((np.log(abs(poles)) if closed.discrete else poles.real).max() > 2 / span)


def _more_carefully(answer: Answer, accuracy: Accuracy) -> tuple[System, Accuracy]:
    """Measure the states from where they end, so that large targets do not cancel, and in their own sizes."""
    problem, path, n = answer.system, answer.path, answer.system.states
    spread = np.sqrt((path.mean - path.mean[-1]) ** 2 + path.variance).max(axis=0)[:n]
    units = np.append(np.where(spread > 0, spread, accuracy.units[:n]), 1)
    finer = Accuracy(max(accuracy.tolerance / 100, _FINEST), units, exact=False)
    shift = path.mean[-1, :n] * (~problem.frame.hidden[:n] if problem.frame else 1)
    return System(problem.model, problem.centre + shift, problem.frame), finer


def _first_units(problem: System) -> Array:
    """One size for all the states, until a path shows better."""
    mean, covariance = problem.initial
    size = np.sqrt(mean**2 + covariance.diagonal())[:-1].max(initial=0)
    return np.append(np.full(problem.states, size or 1), 1)
