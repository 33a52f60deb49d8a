"""An extremal as an answer, with the evidence that does not come from its own equations."""

import itertools
from dataclasses import replace
from typing import Any

from ocdsl.methods.trajectory.accuracy import assess
from ocdsl.methods.trajectory.answer import controls, costates, last_iterate
from ocdsl.methods.trajectory.direct import Optimum
from ocdsl.methods.trajectory.evidence import hamiltonian_evidence
from ocdsl.methods.trajectory.indirect.collocation import Outcome
from ocdsl.methods.trajectory.indirect.extremal import Extremal
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.simulation import Simulator
from ocdsl.model.flat import by_name
from ocdsl.results.solution import Solution

_ROUNDING = 1e-13


def answer(start: Optimum, outcome: Outcome, path: Path, coarser: Path, tol: float) -> Solution:
    assert path.duals is not None
    problem, model, known = path.problem, path.problem.model, start.solution
    scales, hamiltonian = start.search.scales, start.search.hamiltonian
    accuracy = assess(path, scales, Simulator(problem, tol), hamiltonian)
    evidence = hamiltonian_evidence(path, hamiltonian, scales)
    gap = max(float(accuracy.shortfall.sum()), evidence["hamiltonian_gap"])
    change = abs(path.objective - coarser.objective)
    unmet = accuracy.infeasibility.sum() + abs(path.duals.ends * path.ends)[1:].sum()
    first_change = abs(controls(path)[0] - controls(coarser)[0])
    return replace(
        last_iterate(path),
        error=float(2 * change + unmet + gap + (outcome.residual + _ROUNDING) * scales.objective),
        control_error=by_name(model.u, 2 * first_change + tol * scales.z[problem.u]),
        costate=by_name(model.x, costates(path, hamiltonian)),
        notes=known.notes,
        feedback=known.feedback,
        diagnostics={
            **_described(outcome.extremal),
            "simulation_error": float(accuracy.departure.max()),
            "constraint_violation": float(accuracy.violation.max()),
            "hamiltonian_variation": evidence["hamiltonian_variation"],
            "hamiltonian_gap": gap,
            "boundary_residual": float(outcome.boundary_residual),
            "refinement_change": change,
            "direct_difference": path.objective - known.objective,
            "intervals": len(path.mesh),
        },
    )


def _described(extremal: Extremal) -> dict[str, Any]:
    system, arcs = extremal.boundary.system, extremal.arcs
    time, words = system.problem.model.time.symbol.name, []
    for arc in arcs:
        start = round(arc.start / system.scales.time, 14) and arc.start  # a zero with no rounding error
        words.append(f"{time} from {start + 0:.10g} to {arc.end:.10g}: {arc.regime.words}")
    pairs = list(itertools.pairwise(arcs))
    return {
        "switch_times": [a.end for a, b in pairs if a.regime.active != b.regime.active],
        "touch_times": [a.end for a, b in pairs if a.last_touches and a.regime is b.regime],
        "arcs": words,
    }
