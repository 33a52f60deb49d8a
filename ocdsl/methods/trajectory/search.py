"""Getting IPOPT from one mesh to the next: how it is scaled, and what to try if it fails."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.trajectory import chatter, failures
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.hamiltonian import Hamiltonian
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.nlp import Effort
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import measured, rescaled
from ocdsl.methods.trajectory.switches import with_switches
from ocdsl.methods.trajectory.transcription import Attempt, Transcription
from ocdsl.model.expr import postorder

ROUGH = 1e-8  # IPOPT's tolerance while the scales are still guesses
_WARM, TEPID = 1e-8, 1e-4  # first barrier parameters
_COLD_ITERATIONS, _WARM_ITERATIONS = 250, 100  # on a mesh that is only a step towards the last
_MISPLACEMENTS = 3


class Search:
    def __init__(self, problem: Formulation, tol: float, iterations: int, progress: Progress) -> None:
        self.problem, self.hamiltonian = problem, Hamiltonian(problem)
        self.tolerance = float(np.clip(1e-4 * tol, 1e-13, ROUGH))  # IPOPT's
        self.counts = {"programs": 0, "iterations": 0}
        self._tol, self._iterations, self._progress = tol, iterations, progress
        self._misplacements, self._restarts = 0, 0
        # A table often ends just where a state's bound lies, and has a kink there.
        self.strict = any(e.op == "interp" for e in postorder(*problem.along_path))

    def begin(self, attempt: Attempt, guess: Path) -> Attempt:
        """Go on from this first solution, which came from this guess."""
        self._guess = guess
        self.scales = self._first_scales = attempt.program.scales
        return self._adopted(attempt)

    def next(self, path: Path, mesh: Mesh, *, departure: float = 0, patient: bool = True) -> Attempt:
        """The solution on another mesh. `departure` says how far the path is from obeying the dynamics."""
        if departure > 0.1 and self._restarts < 2 and not self.problem.affine.all():
            # The controls have fed on the coarse mesh's errors, and could lead to a poor local optimum.
            # If they do it again, a finer mesh is no cure, and they stay steadied from then on.
            self._restarts, self.scales = self._restarts + 1, self._first_scales
            attempt = self.solve(self._guess.on(mesh.unpinned()), ROUGH, steadied=True)
            if attempt.usable:
                return self._adopted(attempt)
        start, warm = path.on(mesh), _WARM if departure < 1e-2 else TEPID
        attempt = self.solve(start, self.tolerance, warm)
        if attempt.usable and not attempt.converged:
            # IPOPT's line search creeps along a curved constraint in a flat valley; whole steps do not.
            bold = self.solve(attempt.path, self.tolerance, _WARM, bold=True, patient=patient)
            lower = bold.path.objective <= attempt.path.objective + attempt.gap + bold.gap
            attempt = bold if bold.converged or (bold.usable and lower) else attempt
        if not (attempt.converged if patient else attempt.usable):
            self.scales = measured(start, self.scales.reach, self.scales.first)
            attempt = self.solve(path.on(mesh.unpinned()), self.tolerance, patient=patient)
        if attempt.converged if patient else attempt.usable:
            return self._adopted(attempt)
        failures.check_continuity(path)
        raise failures.failure(attempt)

    def placed(self, attempt: Attempt) -> Attempt:
        """With edges that move to where the controls jump, if there are jumps and that works."""
        if self._misplacements == _MISPLACEMENTS:
            return attempt
        # Under a scale that proved too large, the barrier still holds the controls off their bounds. And the
        # first solution had no costates by which to price chatter.
        blur = attempt.result.gap + chatter.false_profit(attempt.path) * (attempt.program.start.duals is None)
        if attempt.converged and blur > 1e-5 * self.scales.objective and with_switches(attempt.path):
            attempt = self.next(attempt.path, attempt.path.mesh, patient=False)
        if (mesh := with_switches(attempt.path)) is None:
            return attempt
        placed = self.solve(attempt.path.on(mesh), self.tolerance, _WARM)
        self._misplacements += not placed.converged
        return placed if placed.converged else attempt

    def released(self, attempt: Attempt) -> Attempt:
        """With no control pinned, in case the pins hide something better."""
        path = attempt.path
        return self.next(path, path.mesh.unpinned()) if path.mesh.pins.any() else attempt

    def improved(self, attempt: Attempt) -> tuple[Attempt, float]:
        """Start again from controls with a lower Hamiltonian, for as long as that lowers the objective.

        The number is what such controls still promise to save.
        """
        for _ in range(5):
            scales, least = self.scales, self._tol * self.scales.objective / 10
            start, saving = self.hamiltonian.better_controls(attempt.path, scales)
            if saving <= least:
                break
            ends = np.append(max(scales.objective, saving), scales.ends[1:])
            self.scales = replace(scales, z=scales.reach, ends=ends)
            other = self.solve(replace(start, mesh=start.mesh.unpinned()), self.tolerance, TEPID)
            if not other.converged or other.path.objective > attempt.path.objective - least:
                self.scales = scales
                break
            attempt = self._adopted(other)
        return attempt, saving

    def solve(
        self,
        start: Path,
        tolerance: float,
        barrier: float | None = None,
        *,
        steadied: bool = False,
        unhurried: bool = False,
        bold: bool = False,
        patient: bool = False,
    ) -> Attempt:
        self._progress(f"solving on {len(start.mesh)} intervals", self.counts["programs"], None)
        usual = _COLD_ITERATIONS if barrier is None else _WARM_ITERATIONS
        iterations = self._iterations if patient else min(self._iterations, usual)
        effort = Effort(tolerance, iterations, barrier, bold, patient and barrier is None, self.strict)
        steadied = steadied or self._restarts == 2
        attempt = Transcription(start, self.scales, steadied=steadied, unhurried=unhurried).solve(effort)
        self.counts["programs"] += 1
        self.counts["iterations"] += attempt.result.iterations
        return attempt

    def _adopted(self, attempt: Attempt) -> Attempt:
        path = _unwrapped(attempt.path)
        self.scales = rescaled(path, self.scales)
        return replace(attempt, path=path)


def _unwrapped(path: Path) -> Path:
    """An angle can land on another turn at each node, and no polynomial through those means anything."""
    problem = path.problem
    turned = np.unwrap(path.u, axis=0)
    turned -= 2 * np.pi * np.round(turned.mean(axis=0) / (2 * np.pi)) * np.isinf(problem.upper[problem.u])
    inside = ((turned >= problem.lower[problem.u]) & (turned <= problem.upper[problem.u])).all(axis=0)
    for control in np.flatnonzero(inside & ~problem.affine & (abs(turned - path.u) > 1).any(axis=0)):
        other = replace(path, u=np.where(np.arange(problem.nu) == control, turned, path.u))
        if (abs(other.outputs - path.outputs) <= 1e-9 * abs(path.outputs).max(axis=0)).all():
            path = other
    return path
