"""Read the arcs off `direct`'s optimum, solve the boundary-value problem on them, check, and repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import DirectOptions
from ocdsl.methods.trajectory.direct import Optimum, optimum
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.indirect.answer import answer
from ocdsl.methods.trajectory.indirect.boundary import Boundary, end_limits
from ocdsl.methods.trajectory.indirect.collocation import Collocation, Outcome
from ocdsl.methods.trajectory.indirect.extremal import Extremal
from ocdsl.methods.trajectory.indirect.review import collapsed, worst_flaw
from ocdsl.methods.trajectory.indirect.structure import Arc, Reading, merged, read_arcs
from ocdsl.methods.trajectory.indirect.system import System
from ocdsl.methods.trajectory.interrupts import interruptible
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory.indirect import PmpOptions

# Each is tried if those before it lead to no answer.
_READINGS = (
    Reading(near=1e-6, smear=12, blur=0.03, force=1e-3),
    Reading(near=1e-6, smear=3, blur=0, force=1e-6),
    Reading(near=1e-4, smear=3, blur=0.3, force=1e-6),
    Reading(near=1e-8, smear=6, blur=0, force=0),
)
_MOST_REPAIRS, _MOST_ROUNDS, _MOST_UNKNOWNS = 12, 30, 200_000
_HUGE = 1e3  # a multiplier, relative to the objective


class _Failure(Exception):
    """These arcs lead to no answer."""


class _Chattering(_Failure):
    pass


def solve(model: Model, options: PmpOptions, run: Run) -> Solution:
    start = optimum(Formulation(model), DirectOptions(steps=options.steps), run)
    with interruptible(), np.errstate(all="ignore"):
        return _Search(start, options, run).solution()


class _Search:
    def __init__(self, start: Optimum, options: PmpOptions, run: Run) -> None:
        self.start, self.options, self.progress = start, options, run.progress
        self.system = System(start.path, start.search.scales)
        self.iterations = 0

    def solution(self) -> Solution:
        system, path, known = self.system, self.start.path, self.start.solution
        excess, equal = end_limits(path, system)
        tried: list[tuple[list[Arc], list[int]]] = []
        failures = []
        for way in _READINGS:
            reading = read_arcs(system, path, way), np.flatnonzero(equal | (excess > -way.near)).tolist()
            if reading not in tried:
                tried.append(reading)
                try:
                    return self._repaired(*reading)
                except _Failure as failure:
                    failures.append(failure)
        status, reason = "not converged", f"the minimum principle fails on the arcs found: {failures[0]}"
        assert path.duals is not None
        if isinstance(failures[0], _Chattering):
            status, reason = "chattering", str(failures[0])
        elif abs(path.duals.ends * system.scales.ends).max() > _HUGE * system.scales.objective:
            reason += "; the multipliers are huge, so the problem may be abnormal"
        raise SolveError(status, f"{reason}; `direct` solves this problem to within {known.error:.1g}", known)

    def _repaired(self, arcs: Sequence[Arc], binding: Sequence[int]) -> Solution:
        path, tol, most = self.start.path, self.options.tol, _MOST_REPAIRS + len(arcs)
        tried: list[tuple[list[Arc], Sequence[int]]] = []
        while True:
            arcs = merged(arcs)
            _check_order(self.system, arcs)
            tried.append(([replace(arc, start=0, end=0) for arc in arcs], binding))
            equations = Collocation(Extremal.near(path, Boundary(self.system, arcs, binding)))
            equations.fit_duals()
            coarse, fine = self._refined(self._newton(equations))
            flaw = collapsed(fine.extremal)
            if flaw is None:
                if fine.residual > tol:
                    raise _Failure(f"Newton's method stops at a residual of {fine.residual:.1g}")
                path = fine.extremal.path()
                flaw = worst_flaw(fine.extremal, path, tol)
            if flaw is None:
                return self._accepted(answer(self.start, fine, path, coarse.extremal.path(), tol))
            if flaw.arcs is None or len(tried) == most or tried.count(tried[-1]) > 1:
                raise _Failure(flaw.words)
            arcs, binding = flaw.arcs, flaw.binding

    def _newton(self, equations: Collocation) -> Outcome:
        self.progress("solving the boundary-value problem", self.iterations, None)
        outcome = equations.solve(self.options.iterations)
        self.iterations += outcome.iterations
        return outcome

    def _refined(self, outcome: Outcome) -> tuple[Outcome, Outcome]:
        """Split rough intervals until none is left, and then all. Gives the last two solutions."""
        system, tol = self.system, self.options.tol
        for _ in range(_MOST_ROUNDS):
            extremal = outcome.extremal
            u_scale = system.scales.reach[system.problem.u]
            roughness = [piece.roughness(system.y_scale, u_scale) for piece in extremal.pieces]
            worst = max(part.max() for part in roughness)
            if collapsed(extremal) or not outcome.residual < min(1e-3, max(tol, 100 * worst)):
                return outcome, outcome
            done = worst <= 10 * tol
            counts = [np.ceil((part / tol) ** (1 / 8)).clip(2, 4).astype(np.intp) for part in roughness]
            counts = [
                np.where(done | (part > 10 * tol), n, 1) for part, n in zip(roughness, counts, strict=True)
            ]
            pieces = [piece.divided(n) for piece, n in zip(extremal.pieces, counts, strict=True)]
            if sum(piece.y.size for piece in pieces) > _MOST_UNKNOWNS:
                break
            coarse, outcome = outcome, self._newton(Collocation(replace(extremal, pieces=pieces)))
            if done:
                return coarse, outcome
        raise _Failure("refining the mesh does not reach the tolerance")

    def _accepted(self, solution: Solution) -> Solution:
        known, allowed = self.start.solution, self.options.tol * self.system.scales.objective
        if (gap := solution.diagnostics["hamiltonian_gap"]) > allowed:
            raise _Failure(f"other controls have a lower Hamiltonian, which is worth {gap:.1g}")
        if not solution.error <= allowed:
            raise _Failure(f"the checks show an error of {solution.error:.1g}, which is above `tol`")
        difference, notes = solution.objective - known.objective, solution.notes
        if difference > solution.error + known.error:
            raise _Failure(f"the extremal is worse than its start, by {difference:.1g}")
        if -difference > solution.error + known.error:
            notes += (f"This path is better than the one that `direct` finds, by {-difference:.2g}.",)
        return replace(
            solution, notes=notes, diagnostics={**solution.diagnostics, "iterations": self.iterations}
        )


def _check_order(system: System, arcs: Sequence[Arc]) -> None:
    """Refuse a singular control that first appears in the fourth derivative of its switching function."""
    for arc in arcs:
        for k, control in enumerate(arc.regime.singular):
            if ca.depends_on(arc.regime.equations[control], system.u):
                continue
            if ca.depends_on(arc.regime.switching(4)[-1][k], system.u):
                raise _Chattering(
                    f"'{system.names[system.problem.nx + control]}' has a singular arc of order two from "
                    f"about {system.when(arc.start)}; as in Fuller's problem, a bounded control chatters "
                    "into such an arc with infinitely many switches"
                )
