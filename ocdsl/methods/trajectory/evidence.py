"""What speaks for an answer being optimal: the minimum principle, and convexity."""

import numpy as np

from ocdsl.methods.trajectory.accuracy import constrained
from ocdsl.methods.trajectory.convexity import is_convex
from ocdsl.methods.trajectory.hamiltonian import Hamiltonian
from ocdsl.methods.trajectory.nlp import at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array
from ocdsl.model.model import Model


def locality(model: Model) -> str:
    if is_convex(model):
        return "The optimum is global, because the problem is convex."
    return "The optimum is local: another `guess` may lead to a better one."


def hamiltonian_evidence(path: Path, hamiltonian: Hamiltonian, scales: Scales) -> dict[str, float]:
    """Both figures are zero on an optimal path. Neither need be in discrete time, which gets none.

    `hamiltonian_variation` is the mean distance of H from a constant, over the mean size of its terms.
    `hamiltonian_gap` is the integral of what other allowed controls would take off H.
    """
    if path.problem.discrete:
        return {}
    assert path.duals is not None
    weights = hamiltonian.weights(path, path.duals.costates)
    # On a state constraint, a control that lowers H would cross it.
    held = constrained(path, scales)[:, ~np.pad(path.problem.mixed, (path.problem.nx, 0))].any(axis=1)
    nearby = float((path.quadrature * ~held) @ hamiltonian.shortfall(path.z, weights, scales))
    return {
        "hamiltonian_variation": _variation(path, weights, scales),
        "hamiltonian_gap": max(0.0, nearby, hamiltonian.better_controls(path, scales)[1]),
    }


def _variation(path: Path, weights: Array, scales: Scales) -> float:
    """H may jump at an event, so each stage has a constant of its own."""
    terms, spans = np.nan_to_num(weights * path.outputs, posinf=0, neginf=0), path.quadrature
    values = terms.sum(axis=1)
    if path.problem.varies_in_time:
        values -= _explicit_change(path, weights)
    stages = path.mesh.stages[path.mesh.intervals]
    means = np.bincount(stages, spans * values) / np.maximum(np.bincount(stages, spans), 1e-300)
    size = max(spans @ abs(terms).sum(axis=1), scales.objective)
    return float(spans @ abs(values - means[stages]) / size)


def _explicit_change(path: Path, weights: Array) -> Array:
    """The integral, up to each node, of the slope in time of H and of the priced path constraints."""
    problem, mesh = path.problem, path.mesh
    assert path.duals is not None
    rows, columns = problem.point.entries
    timed = columns == problem.c.stop
    weights = weights * path.quadrature[:, None]
    weights[:, problem.nx + problem.nq :] = path.duals.path
    slopes = np.nan_to_num(at_rows(problem.point.jacobian, path.z)[0][:, timed], posinf=0, neginf=0)
    masses = (slopes * weights[:, rows[timed]]).sum(axis=1)
    change: Array = (np.cumsum(masses) - masses)[mesh.first_nodes][mesh.intervals]
    for scheme, _, nodes, _ in mesh.groups():
        change[nodes] += np.linalg.solve(scheme.differences[:, 1:], (masses[nodes] / scheme.weights).T).T
    return change
