"""The price on a control's highest modes, which keeps it from chattering on a singular arc.

A control that enters linearly has no curvature of its own, and profits from the quadrature's error. The price
vanishes as the mesh resolves the control, and what is left of it counts as error.
"""

from functools import cache

import numpy as np

from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.radau import radau
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array

_LEAST = 1e-3  # relative to the objective
_STEADYING = 1.0  # the same, for any control, when a coarse mesh has let it run wild
_MARGIN = 3.0


def prices(path: Path, scales: Scales, steadied: bool) -> Array:
    """For each interval and control: of a mode's square, relative to the objective."""
    problem = path.problem
    usual_size, tame_size = scales.z[problem.u], np.minimum(scales.z, scales.first)[problem.u]
    least = np.where(problem.affine, _LEAST / usual_size**2, steadied * _STEADYING / tame_size**2)
    usual = np.outer(path.lengths / (path.duration or 1), least)
    priced = (path.mesh.pins == 0) & (path.mesh.degrees[:, None] > 2)
    return np.where(priced, np.maximum(usual, _MARGIN * _profits(path) / scales.objective), 0)


def false_profit(path: Path) -> float:
    """What the objective owes to chatter."""
    top = path.mesh.modes(path.u)[np.arange(len(path.mesh)), path.mesh.degrees - 1]
    return float((_profits(path) * top**2).sum())


def _profits(path: Path) -> Array:
    """What the square of the highest mode takes off the objective, through the term δu·H_ux·δx."""
    problem, mesh = path.problem, path.mesh
    if path.duals is None or problem.discrete or problem.feedthrough is None:
        return np.zeros((len(mesh), problem.nu))
    integrands = np.tile(path.duals.ends @ problem.integral_weights, (len(path.z), 1))
    feedthrough = problem.feedthrough(np.hstack([path.z, path.duals.costates, integrands]))
    worst = np.maximum.reduceat(np.nan_to_num(-feedthrough, posinf=0).clip(min=0), mesh.first_nodes)
    return np.asarray(worst * (path.lengths**2 * [_excess(d) for d in mesh.degrees.tolist()])[:, None])


@cache
def _excess(degree: int) -> float:
    """The quadrature of u·∫u over a unit interval, for the highest mode u. The true integral is zero."""
    scheme = radau(degree)
    u = np.linalg.inv(scheme.node_modes)[:, -1]
    return float(scheme.weights @ (u * np.linalg.solve(scheme.differences[:, 1:], u)))
