"""The method `direct`: solve on a mesh, check, refine, until a finer mesh no longer changes the answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.accuracy import Accuracy, assess
from ocdsl.methods.trajectory.answer import controls, costates, last_iterate
from ocdsl.methods.trajectory.evidence import hamiltonian_evidence, locality
from ocdsl.methods.trajectory.feedback.neighbouring import neighbouring_feedback
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.interrupts import interruptible
from ocdsl.methods.trajectory.opening import first_solution
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.refinement import enriched, lacks_an_arc, refined
from ocdsl.methods.trajectory.search import Search
from ocdsl.methods.trajectory.simulation import Simulator
from ocdsl.methods.trajectory.switches import switch_times
from ocdsl.methods.trajectory.transcription import Attempt
from ocdsl.model.flat import by_name
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from ocdsl.methods.trajectory import DirectOptions

_MOST_ROUNDS = 30
_NEARLY = 100  # a path that misses by less has its mesh mended and enriched in one step
_ENRICHMENT = 4  # the least by which that cuts an interval's error
_PATIENCE = 8  # rounds in which the worst error must fall tenfold
_MOST_NODES, _MOST_UNKNOWNS = 20_000, 1_000_000


@dataclass(frozen=True)
class Optimum:
    """A checked answer, and what other methods need to go on from it."""

    solution: Solution
    path: Path
    search: Search


def solve(model: Model, options: DirectOptions, run: Run) -> Solution:
    return optimum(Formulation(model), options, run).solution


def optimum(problem: Formulation, options: DirectOptions, run: Run) -> Optimum:
    with interruptible(), np.errstate(all="ignore"):
        search = Search(problem, options.tol, options.iterations, run.progress)
        finish = _solve_steps if problem.discrete else _refine
        attempt, _ = search.improved(first_solution(search, options.steps, run.start))
        return finish(search, attempt, options.tol)


def _solve_steps(search: Search, rough: Attempt, tol: float) -> Optimum:
    """Discrete time has no mesh to refine, so the error is the program's."""
    attempt = search.next(rough.path, rough.path.mesh)
    if 2 * attempt.gap > tol * search.scales.objective:
        raise failures.failure(attempt)
    return _answer(search, attempt.path, rough.path, 2 * attempt.gap, {})


def _refine(search: Search, attempt: Attempt, tol: float) -> Optimum:
    simulator = Simulator(search.problem, tol)
    reference: Path | None = None  # the last path whose objective passed its own checks
    worst: list[float] = []
    for _ in range(_MOST_ROUNDS):
        if reference is None and not attempt.path.mesh.pins.any():
            attempt = search.placed(attempt)
        path, size = attempt.path, search.scales.objective
        accuracy = assess(path, search.scales, simulator, search.hamiltonian)
        excess = accuracy.excess(tol, size)

        if reference is not None and attempt.converged and excess.max() <= 2:
            error = 2 * abs(path.objective - reference.objective) + accuracy.error + attempt.gap
            if error <= tol * size:
                rival, promise = search.improved(search.released(attempt))
                error += 2 * max(0, path.objective - rival.path.objective)
                if error <= tol * size:
                    failures.check_optimality(path, promise, tol * size)
                    return _answer(
                        search, path, reference, error + promise, _evidence(path, reference, accuracy)
                    )
                attempt, reference = rival, None
                continue

        if excess.max() > 1 and lacks_an_arc(path, accuracy, tol, size):
            reference, mesh = None, refined(path, search.scales, excess).unpinned()
        elif excess.max() <= 1 or (
            reference is None and excess.max() <= _NEARLY and accuracy.error < tol * size
        ):
            reference, mesh = path, enriched(refined(path, search.scales, excess / _ENRICHMENT))
        else:
            mesh = refined(path, search.scales, excess)
        worst.append(excess.max())
        stuck = len(worst) > _PATIENCE and min(worst[-_PATIENCE:]) > max(1, min(worst[:-_PATIENCE]) / 10)
        if stuck or mesh.degrees.sum() > min(_MOST_NODES, _MOST_UNKNOWNS / max(1, search.problem.u.stop)):
            break
        attempt = search.next(path, mesh, departure=accuracy.departure.max(), patient=reference is not None)
    raise failures.unresolved(path, int(excess.argmax()))


def _evidence(path: Path, reference: Path, accuracy: Accuracy) -> dict[str, Any]:
    return {
        "switch_times": switch_times(path),
        "simulation_error": float(accuracy.departure.max()),
        "constraint_violation": float(accuracy.violation.max()),
        "refinement_change": abs(path.objective - reference.objective),
        "intervals": len(path.mesh),
        "nodes": len(path.u),
    }


def _answer(search: Search, path: Path, coarser: Path, error: float, evidence: dict[str, Any]) -> Optimum:
    problem, model, scales = path.problem, path.problem.model, search.scales
    change = abs(controls(path)[0] - controls(coarser)[0])
    solution = replace(
        last_iterate(path),
        error=error + 10 * search.tolerance * scales.objective,
        control_error=by_name(model.u, 2 * change + 1e4 * search.tolerance * scales.z[problem.u]),
        notes=(locality(model),),
        costate=by_name(model.x, costates(path, search.hamiltonian)),
        diagnostics=evidence | hamiltonian_evidence(path, search.hamiltonian, scales) | search.counts,
    )
    found = Optimum(solution, path, search)
    return replace(found, solution=replace(solution, feedback=neighbouring_feedback(found)))
