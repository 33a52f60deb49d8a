"""The first solution, on a coarse mesh, from the first start that leads to one."""

import numpy as np

from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.guess import is_defined, resumed, starts
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.methods.trajectory.search import ROUGH, TEPID, Search
from ocdsl.methods.trajectory.transcription import Attempt
from ocdsl.results.solution import Solution, SolveError


def first_solution(search: Search, steps: int, earlier: Solution | None) -> Attempt:
    if earlier is not None:
        guess, search.scales = resumed(search.problem, steps, earlier)
        if is_defined(guess):
            search.strict = _ends_at_a_bound(guess, search.scales)
            attempt = search.solve(guess, ROUGH, TEPID if guess.duals else None)
            if attempt.usable and attempt.path.duration > 1e-6 * guess.duration:
                return search.begin(attempt, guess)
    errors: list[SolveError] = []
    found: list[tuple[Attempt, Path]] = []
    for guess, scales in starts(search.problem, steps):
        search.scales = scales
        if not is_defined(guess):
            errors.append(failures.undefined(guess))
            break
        search.strict = search.strict or _ends_at_a_bound(guess, scales)
        attempt = _from_guess(search, guess, patient=len(errors) == 3)
        if not attempt.usable:
            errors.append(failures.failure(attempt))
            continue
        found.append((attempt, guess))
        if attempt.path.duration > 1e-6 * guess.duration:  # no time at all is often a false optimum
            break
    if found:
        return search.begin(*min(found, key=lambda pair: pair[0].path.objective))
    telling = [error for error in errors if error.status != "not converged"] or errors
    raise max(telling, key=lambda error: sum(other.status == error.status for other in telling))


def _from_guess(search: Search, guess: Path, *, patient: bool) -> Attempt:
    if guess.duration > 2 * np.ptp(search.problem.timeline.guess):
        # A short horizon has failed, so this long one may not shrink before the path is feasible.
        slow = search.solve(guess, ROUGH, unhurried=True)
        if slow.usable:
            return search.solve(slow.path, ROUGH, TEPID, patient=True)
    return search.solve(guess, ROUGH, patient=patient)


def _ends_at_a_bound(path: Path, scales: Scales) -> bool:
    """Whether the problem is undefined just beyond the bounds, as the root of a stock is."""
    problem, columns = path.problem, path.problem.c.stop
    z = np.tile(path.z[-1], (2, 1))
    beyond = np.array([problem.lower - 1e-9 * scales.z, problem.upper + 1e-9 * scales.z])
    z[:, :columns] = np.where(np.isfinite(beyond), beyond, z[:, :columns])
    return bool(np.isnan(problem.point(z)).any())
