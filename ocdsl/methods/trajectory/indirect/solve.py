"""Read the arcs off `direct`'s optimum, solve the boundary-value problem on them, check, and repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import casadi as ca
import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import DirectOptions
from ocdsl.methods.trajectory.accuracy import assess
from ocdsl.methods.trajectory.answer import by_name, controls, costates, last_iterate
from ocdsl.methods.trajectory.direct import Optimum, optimum
from ocdsl.methods.trajectory.evidence import hamiltonian_evidence
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.indirect.boundary import Boundary, end_limits
from ocdsl.methods.trajectory.indirect.collocation import Collocation, Outcome
from ocdsl.methods.trajectory.indirect.extremal import Extremal
from ocdsl.methods.trajectory.indirect.review import collapsed, worst_flaw
from ocdsl.methods.trajectory.indirect.structure import Arc, merged, read_arcs
from ocdsl.methods.trajectory.indirect.system import System
from ocdsl.methods.trajectory.interrupts import interruptible
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.simulation import Simulator
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory.indirect import PmpOptions

_NEARNESS = (1e-6, 1e-4, 1e-8)  # to a limit, for it to count as active: each gives a reading of the arcs
_MOST_REPAIRS, _MOST_ROUNDS, _MOST_UNKNOWNS = 12, 30, 200_000


class _Failure(Exception):
    """These arcs lead to no answer."""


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
        system, path, reasons = self.system, self.start.path, []
        readings: list[tuple[list[Arc], list[int]]] = []
        excess, equal = end_limits(path, system)
        for near in _NEARNESS:
            reading = read_arcs(system, path, near), np.flatnonzero(equal | (excess > -near)).tolist()
            if reading not in readings:
                readings.append(reading)
                try:
                    return self._repaired(*reading)
                except _Failure as failure:
                    reasons.append(str(failure))
        assert path.duals is not None
        if abs(path.duals.ends * system.scales.ends).max() > 1e4 * system.scales.objective:
            reasons[0] += (
                "; its multipliers are huge, so the problem may be abnormal (the constraints alone fix the path)"
            )
        raise self._error(
            "not converged", f"no path satisfies the minimum principle on the arcs found: {reasons[0]}"
        )

    def _error(self, status: str, message: str) -> SolveError:
        known = self.start.solution
        return SolveError(
            status, f"{message}; `direct` solves this problem to within {known.error:.1g}", known
        )

    def _repaired(self, arcs: Sequence[Arc], binding: Sequence[int]) -> Solution:
        path, tried = self.start.path, []
        for _ in range(_MOST_REPAIRS):
            arcs = merged(arcs)
            tried.append(([replace(arc, start=0, end=0) for arc in arcs], binding))
            DEBUG and print(
                [
                    (round(a.start, 6), a.regime.words, set(a.first_touches), set(a.last_touches))
                    for a in arcs
                ],
                binding,
            )
            equations = Collocation(Extremal.near(path, Boundary(self.system, arcs, binding)))
            equations.fit_duals()
            self._check_order(equations.extremal(equations.values))
            coarse, fine = self._refined(self._newton(equations))
            flaw = collapsed(fine.extremal)
            if flaw is None:
                if fine.residual > self.options.tol:
                    raise _Failure(f"Newton's method stops at a residual of {fine.residual:.1g}")
                path = fine.extremal.path()
                flaw = worst_flaw(fine.extremal, path, self.options.tol)
            if flaw is None:
                return self._answer(fine, path, coarse.extremal.path())
            DEBUG and print(flaw.words, flaw.size)
            if flaw.arcs is None or tried.count(tried[-1]) > 1:
                break
            arcs, binding = flaw.arcs, flaw.binding
        raise _Failure(flaw.words)

    def _check_order(self, extremal: Extremal) -> None:
        """Refuse a singular control that first appears in the fourth derivative of its switching function."""
        system = self.system
        for arc, piece in zip(extremal.boundary.arcs, extremal.pieces, strict=True):
            for k, control in enumerate(arc.regime.singular):
                if ca.depends_on(arc.regime.equations[control], system.u):
                    continue
                if ca.depends_on(arc.regime.switching(4)[-1][k], system.u):
                    time, name = (
                        system.problem.model.time.symbol.name,
                        system.names[system.problem.nx + control],
                    )
                    raise self._error(
                        "chattering",
                        f"{name} has a singular arc of order two from about {time} = {arc.start:.4g}; as in Fuller's "
                        "problem, a bounded control chatters into such an arc with infinitely many switches",
                    )

    def _newton(self, equations: Collocation) -> Outcome:
        self.progress("solving the boundary-value problem", self.iterations, None)
        outcome = equations.solve(self.options.iterations)
        self.iterations += outcome.iterations
        DEBUG and print(
            "  newton",
            outcome.iterations,
            outcome.residual,
            len(equations.values),
            [p.duration for p in outcome.extremal.pieces][:8],
        )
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

    def _answer(self, outcome: Outcome, path: Path, coarser: Path) -> Solution:
        problem, model, tol = path.problem, path.problem.model, self.options.tol
        scales, hamiltonian, known = self.system.scales, self.start.search.hamiltonian, self.start.solution
        accuracy = assess(path, scales, Simulator(problem, tol), hamiltonian)
        evidence = hamiltonian_evidence(path, hamiltonian, scales)
        gap = max(float(accuracy.shortfall.sum()), evidence["hamiltonian_gap"])
        change = abs(path.objective - coarser.objective)
        unmet = abs(path.duals.ends[1:] * path.ends[1:]).sum() if path.duals else 0
        error = 2 * change + float(accuracy.infeasibility.sum() + unmet) + gap
        error += (outcome.residual + 1e-13) * scales.objective
        DEBUG and print(
            "  parts", change, accuracy.infeasibility.sum(), unmet, gap, outcome.residual, scales.objective
        )
        if gap > tol * scales.objective:
            raise _Failure(f"other controls have a lower Hamiltonian, which is worth {gap:.1g}")
        if not error <= tol * scales.objective:
            raise _Failure(f"the checks show an error of {error:.1g}, which is above `tol`")
        if abs(path.objective - known.objective) > error + known.error:
            raise _Failure(
                f"the extremal's objective is {abs(path.objective - known.objective):.1g} from the start's"
            )
        first_change = abs(controls(path)[0] - controls(coarser)[0])
        return replace(
            last_iterate(path),
            error=error,
            notes=known.notes,
            feedback=known.feedback,
            control_error=by_name(model.u, 2 * first_change + tol * scales.z[problem.u]),
            costate=by_name(model.x, costates(path, hamiltonian)),
            diagnostics=_described(outcome.extremal)
            | {
                "simulation_error": float(accuracy.departure.max()),
                "constraint_violation": float(accuracy.violation.max()),
                **evidence,
                "boundary_residual": float(outcome.boundary_residual),
                "refinement_change": change,
                "direct_difference": path.objective - known.objective,
                "intervals": len(path.mesh),
                "iterations": self.iterations,
            },
        )


def _described(extremal: Extremal) -> dict[str, Any]:
    system, arcs = extremal.boundary.system, extremal.arcs
    words, time = [], system.problem.model.time.symbol.name
    for arc, after in zip(arcs, [*arcs[1:], None], strict=True):
        words.append(f"{time} from {round(arc.start, 13) + 0:.10g} to {arc.end:.10g}: {arc.regime.words}")
        if after:
            words += [
                f"at {time} = {arc.end:.10g}: {system.limits[k].words}" for k in sorted(arc.last_touches)
            ]
    pairs = [*zip(arcs, arcs[1:], strict=False)]
    changes = [
        a.end
        for a, b in pairs
        if a.regime.active != b.regime.active or a.stage == b.stage and a.regime is not b.regime
    ]
    return {
        "switch_times": changes,
        "touch_times": [a.end for a, _ in pairs if a.last_touches],
        "arcs": words,
    }


import os

DEBUG = os.environ.get("PMPDEBUG")
