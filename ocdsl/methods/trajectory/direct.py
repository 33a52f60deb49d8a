"""The method `direct`: solve on a mesh, check, refine, until a finer mesh no longer changes the answer."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.accuracy import Accuracy, assess
from ocdsl.methods.trajectory.answer import at_points, by_name, controls, last_iterate
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.guess import is_defined, starts
from ocdsl.methods.trajectory.hamiltonian import Hamiltonian
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.refinement import enriched, refined
from ocdsl.methods.trajectory.scaling import first_scales, rescaled
from ocdsl.methods.trajectory.simulation import Simulator
from ocdsl.methods.trajectory.switches import switch_times, with_switches
from ocdsl.methods.trajectory.transcription import Attempt, Transcription
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory import DirectOptions

_MOST_ROUNDS = 30
_MOST_UNKNOWNS = 500_000
_FIRST_TOLERANCE = 1e-8
_WARM, _TEPID = 1e-8, 1e-4  # first barrier parameters


def solve(model: Model, options: DirectOptions, run: Run) -> Solution:
    with np.errstate(all="ignore"):
        search = _Search(Formulation(model), options, run)
        attempt = search.first()
        return search.steps(attempt) if model.time.discrete else search.refine(attempt)


class _Search:
    def __init__(self, problem: Formulation, options: DirectOptions, run: Run) -> None:
        self.problem, self.options, self.progress = problem, options, run.progress
        self.hamiltonian = Hamiltonian(problem)
        self.tolerance = float(np.clip(1e-4 * options.tol, 1e-13, _FIRST_TOLERANCE))  # IPOPT's
        self.programs = self.iterations = self.misplacements = 0

    def first(self) -> Attempt:
        """A solution on a coarse mesh, from the first start that leads to one."""
        errors: list[SolveError] = []
        for guess in starts(self.problem, self.options.steps):
            if not is_defined(guess):
                raise errors[0] if errors else failures.undefined(guess)
            self.scales = self.first_scales = first_scales(guess)
            attempt = self._solve(guess, _FIRST_TOLERANCE)
            if attempt.converged:
                self._rescale(attempt.path)
                return self._improved(attempt)
            errors.append(failures.failure(attempt))
        raise max(
            errors,
            key=lambda error: (
                (error.status != "not converged") * sum(e.status == error.status for e in errors)
            ),
        )

    def steps(self, rough: Attempt) -> Solution:
        """Discrete time has no mesh to refine, so the error is the program's."""
        attempt = self._next(rough.path, rough.path.mesh)
        if attempt.gap > self.options.tol * self.scales.objective:
            raise failures.unconverged(attempt.path, f"the error is still {attempt.gap:.2g}")
        return self._answer(attempt, rough.path, 2 * attempt.gap, {})

    def refine(self, attempt: Attempt) -> Solution:
        tol, simulator = self.options.tol, Simulator(self.problem, self.options.tol)
        reference: Path | None = None  # the last path that passed its own checks
        for _ in range(_MOST_ROUNDS):
            if reference is None and not attempt.path.mesh.pins.any():
                attempt = self._placed(attempt)
            path, size = attempt.path, self.scales.objective
            accuracy = assess(path, self.scales, simulator, self.hamiltonian)
            excess = accuracy.excess(tol, size)
            trace(self, attempt, accuracy, excess)
            if reference is not None and excess.max() <= 2:
                error = 2 * abs(path.objective - reference.objective) + accuracy.error + attempt.gap
                if error <= tol * size:
                    improved = self._improved(attempt)
                    if improved is attempt:
                        return self._checked(attempt, reference, error, accuracy)
                    attempt, reference = improved, None
                    continue
                reference = None
                if excess.max() <= 1 or with_switches(path) is not None:
                    continue
            if excess.max() <= 1:
                reference, mesh = path, enriched(path.mesh)
            else:
                mesh = refined(path, self.scales, excess)
                if accuracy.shortfall[path.mesh.pins.any(axis=1)].sum() > tol * size / 10:
                    mesh = mesh.unpinned()
            if mesh.degrees.sum() * self.problem.u.stop > _MOST_UNKNOWNS:
                break
            attempt = self._next(path, mesh)
        failures.check_continuity(path, self.scales)
        worst = path.time(path.mesh.edges[excess.argmax()])
        name = self.problem.model.time.symbol.name
        raise failures.unconverged(
            path, f"refining the mesh did not reach the tolerance, above all near {name} = {worst:.4g}"
        )

    def _solve(self, start: Path, tolerance: float, barrier: float | None = None) -> Attempt:
        self.progress(f"solving on {len(start.mesh)} intervals", self.programs, None)
        attempt = Transcription(start, self.scales).solve(tolerance, self.options.iterations, barrier)
        self.programs += 1
        self.iterations += attempt.result.iterations
        trace(self, attempt)
        return attempt

    def _rescale(self, path: Path) -> None:
        self.scales = rescaled(path, self.scales, self.first_scales)

    def _next(self, path: Path, mesh: Mesh) -> Attempt:
        """The solution on another mesh, trusting the last one less after each failure."""
        for start, barrier in ((mesh, _WARM), (mesh.unpinned(), _TEPID), (mesh.unpinned(), None)):
            attempt = self._solve(path.on(start), self.tolerance, barrier)
            if attempt.converged:
                self._rescale(attempt.path)
                return attempt
        if not self.problem.discrete:
            failures.check_continuity(path, self.scales)
        raise failures.failure(attempt)

    def _placed(self, attempt: Attempt) -> Attempt:
        """With edges that move to where the controls jump, if that works."""
        mesh = with_switches(attempt.path) if self.misplacements < 3 else None
        if mesh is None:
            return attempt
        placed = self._solve(attempt.path.on(mesh), self.tolerance, _WARM)
        if placed.converged:
            return placed
        self.misplacements += 1
        return attempt

    def _improved(self, attempt: Attempt) -> Attempt:
        """Start again from controls with a lower Hamiltonian, for as long as that lowers the objective."""
        least = self.options.tol * self.scales.objective / 10
        for _ in range(5):
            start, saving = self.hamiltonian.better_controls(attempt.path, self.scales)
            if saving <= least:
                break
            other = self._solve(start, self.tolerance, _TEPID)
            if not other.converged or other.path.objective > attempt.path.objective - least:
                break
            attempt = other
            self._rescale(attempt.path)
        return attempt

    def _checked(self, attempt: Attempt, reference: Path, error: float, accuracy: Accuracy) -> Solution:
        path = attempt.path
        failures.check_continuity(path, self.scales)
        diagnostics = {
            "switch_times": switch_times(path),
            "simulation_error": float(accuracy.departure.max()),
            "constraint_violation": float(accuracy.violation.max()),
            "refinement_change": abs(path.objective - reference.objective),
            "intervals": len(path.mesh),
            "nodes": len(path.u),
        }
        return self._answer(attempt, reference, error, diagnostics)

    def _answer(self, attempt: Attempt, coarser: Path, error: float, diagnostics: dict[str, Any]) -> Solution:
        path, problem, model = attempt.path, self.problem, self.problem.model
        change = abs(controls(path)[0] - controls(coarser)[0])
        return replace(
            last_iterate(path),
            error=error + 10 * self.tolerance * self.scales.objective,
            control_error=by_name(model.u, 2 * change + self.options.tol * self.scales.z[problem.u]),
            costate=by_name(model.x, self._costates(path)),
            diagnostics=diagnostics | {"programs": self.programs, "iterations": self.iterations},
        )

    def _costates(self, path: Path) -> Array:
        """At the points. A step's multiplier is the costate after it, so the first needs one step back."""
        assert path.duals is not None
        costates = at_points(path, path.duals.costates)
        if self.problem.discrete:
            first = path.mesh.first_nodes[:1]
            weights = self.hamiltonian.weights(path, path.duals.costates[first], path.duals.path[first])
            costates[0] += self.hamiltonian.state_slopes(path.z[first], weights)[0]
        return costates


def trace(search, attempt, accuracy=None, excess=None):
    import os

    if not os.environ.get("TRACE"):
        return
    m = attempt.path.mesh
    if accuracy is None:
        print(
            f"   solve K={len(m)} n={m.degrees.sum()} anchors={len(m.anchors)} it={attempt.result.iterations} {attempt.result.status} J={attempt.path.objective:.11g} gap={attempt.gap:.1e}"
        )
    else:
        s = search.scales.objective
        print(
            f"     check dep={accuracy.departure.max():.1e} viol={accuracy.violation.max():.1e} cos={accuracy.costate_defect.max():.1e} inf={accuracy.infeasibility.sum() / s:.1e} short={accuracy.shortfall.sum() / s:.1e} excess={excess.max():.1e} n={(excess > 1).sum()} at {attempt.path.time(m.edges[excess.argmax()]):.4g} size={s:.3g}"
        )
