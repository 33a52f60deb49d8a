"""The first solution, on a coarse mesh, from the first start that leads to one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.convexity import is_convex
from ocdsl.methods.trajectory.fences import fenced, hides_a_bound, leaps_a_pole, presses, steered
from ocdsl.methods.trajectory.guess import detour, is_defined, resumed, starts
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.methods.trajectory.search import ROUGH, TEPID, Search
from ocdsl.methods.trajectory.transcription import Attempt
from ocdsl.results.solution import Solution, SolveError

_REACHES = (3.0, 1e2, 3e3, 1e5)  # of ever wider fences, relative to the scales


def first_solution(search: Search, steps: int, earlier: Solution | None) -> Attempt:
    if earlier is not None and (start := resumed(search.problem, steps, earlier)):
        guess, scales = start
        _prepare(search, guess, scales)
        attempt = _steered(
            search, guess, lambda path: search.solve(path, ROUGH, TEPID if path.duals else None)
        )
        if attempt.usable and not _collapsed(attempt, guess):
            return search.begin(attempt, guess)
    return _from_scratch(search, steps)


def _from_scratch(search: Search, steps: int) -> Attempt:
    errors: list[SolveError] = []
    found: list[tuple[Attempt, Path]] = []
    feasible = False
    for guess, scales in starts(search.problem, steps):
        if not is_defined(guess):
            errors.append(failures.undefined(guess))
            break
        _prepare(search, guess, scales)
        attempt = _steered(search, guess, partial(_from_guess, search, patient=len(errors) == 3))
        error = None if attempt.usable else failures.failure(attempt)
        if len(errors) < 2 and _is_wild(attempt, error) and (tame := _within_fences(search, guess)):
            attempt, guess, error = tame, replace(tame.path, duals=None), None
        if error:
            errors.append(error)
            feasible |= error.status == "not converged" and attempt.result.violations.max() < 1e-6
            # Another start changes nothing in a convex problem, though a finer mesh may.
            if [e.status for e in errors] == ["infeasible"] * 2 and is_convex(search.problem.model):
                break
            continue
        found.append((attempt, guess))
        if other := detour(guess, attempt.path, scales):
            rival = _steered(search, other, partial(_from_guess, search, patient=False))
            if rival.converged and not _collapsed(rival, other):
                found.append((rival, other))
        if not _collapsed(attempt, guess):
            break
    if found:
        return search.begin(*min(found, key=lambda pair: pair[0].path.objective))
    raise failures.verdict(errors, feasible=feasible)


def _steered(search: Search, guess: Path, solve: Callable[[Path], Attempt]) -> Attempt:
    fence = steered(guess)
    if fence is search.problem:
        return solve(guess)
    attempt = _freed(search, solve(replace(guess, problem=fence)))
    held = attempt.usable and presses(attempt.path, fence)
    return search.solve(attempt.path, ROUGH, TEPID) if held else attempt


def _prepare(search: Search, guess: Path, scales: Scales) -> None:
    search.scales = scales
    search.strict = search.strict or _ends_at_a_bound(guess, scales)


def _freed(search: Search, attempt: Attempt) -> Attempt:
    """Its path, in the problem that has no fences."""
    return replace(attempt, path=replace(attempt.path, problem=search.problem))


def _collapsed(attempt: Attempt, guess: Path) -> bool:
    """No time at all is often a false optimum."""
    return attempt.path.duration <= 1e-6 * guess.duration


def _from_guess(search: Search, guess: Path, *, patient: bool) -> Attempt:
    if guess.duration > 2 * np.ptp(search.problem.timeline.guess):
        # A short horizon has failed, so this long one may not shrink before the path is feasible.
        slow = search.solve(guess, ROUGH, unhurried=True)
        if slow.usable:
            attempt = search.solve(slow.path, ROUGH, TEPID, patient=True)
            # If that fails, the slow path still shows that the problem is feasible.
            return (
                attempt
                if attempt.usable
                else replace(slow, result=replace(slow.result, status="Not_Optimal"))
            )
    return search.solve(guess, ROUGH, patient=patient)


def _is_wild(attempt: Attempt, error: SolveError | None) -> bool:
    if error is None:
        return leaps_a_pole(attempt.path)
    astray = error.status == "not converged" and attempt.result.violations.max() > 1e-6
    return astray or error.status == "undefined"


def _within_fences(search: Search, guess: Path) -> Attempt | None:
    """Solve near the guess, widen the fences until they no longer matter, and then take them away.

    Feasible paths that gain more with each widening, however wide, show that the problem is unbounded.
    """
    scales, path = search.scales, guess
    objectives: list[float] = []
    for reach in _REACHES:
        strict, search.strict = search.strict, True
        fence = fenced(guess, reach * scales.z)
        attempt = _freed(search, search.solve(replace(path, problem=fence, duals=None), ROUGH))
        search.strict = strict
        if not attempt.usable:
            if objectives or attempt.result.status != "Infeasible_Problem_Detected":
                break
            continue
        path = attempt.path
        if not presses(path, fence) or (
            objectives and objectives[-1] - path.objective < 1e-3 * scales.objective
        ):
            free = search.solve(path, ROUGH, TEPID)
            return free if free.usable and not _collapsed(free, guess) else None
        objectives.append(path.objective)
    gains = -np.diff(objectives)
    if len(objectives) < len(_REACHES) or gains[0] < scales.objective or (np.diff(gains) <= 0).any():
        return None
    free = search.solve(path, ROUGH, TEPID)
    if free.converged:
        return free
    if hides_a_bound(fence, search.problem):
        return None
    raise failures.unbounded(attempt)


def _ends_at_a_bound(path: Path, scales: Scales) -> bool:
    """Whether the problem is undefined just beyond the bounds, as the root of a stock is."""
    problem, columns = path.problem, path.problem.c.stop
    z = np.tile(path.z[-1], (2, 1))
    beyond = np.array([problem.lower - 1e-9 * scales.z, problem.upper + 1e-9 * scales.z])
    z[:, :columns] = np.where(np.isfinite(beyond), beyond, z[:, :columns])
    return bool(np.isnan(problem.point(z)).any())
