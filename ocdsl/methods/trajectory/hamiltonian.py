"""What the minimum principle says about a path, with H = L + p·f."""

from dataclasses import replace

import casadi as ca
import numpy as np

from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.nlp import at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array

_REACH = 2.0  # how far from a control a better one is sought, relative to its scale
_TRIALS = 32


class Hamiltonian:
    def __init__(self, problem: Formulation) -> None:
        self.problem = problem
        z, outputs = problem.z, problem.point.outputs
        weights = ca.SX.sym("weights", outputs.numel())
        slopes = ca.densify(ca.gradient(ca.dot(weights, outputs), z))
        curvatures = ca.densify(ca.diag(ca.jacobian(slopes[problem.u, 0], z[problem.u, 0])))
        self._in_states = ca.Function("in_states", [z, weights], [slopes[problem.x, 0]])
        self._in_controls = ca.Function("in_controls", [z, weights], [slopes[problem.u, 0], curvatures])

    def weights(self, path: Path, costates: Array, multipliers: Array | None = None) -> Array:
        """Of the rates, the integrands and the path constraints. A bound on an integral adds to L."""
        assert path.duals is not None
        prices = np.tile(path.duals.ends @ self.problem.integral_weights, (len(costates), 1))
        none = np.zeros((len(costates), len(self.problem.mixed)))
        return np.hstack([costates, prices, none if multipliers is None else multipliers])

    def state_slopes(self, z: Array, weights: Array) -> Array:
        return at_rows(self._in_states, z, weights)[0]

    def shortfall(self, z: Array, weights: Array, scales: Scales) -> Array:
        """At each row, how much a nearby control that is allowed would lower H."""
        slope, curvature = (
            np.nan_to_num(part, posinf=0, neginf=0) for part in at_rows(self._in_controls, z, weights)
        )
        curvature = np.maximum(curvature, 0)
        with np.errstate(all="ignore"):
            step = np.clip(np.nan_to_num(-slope / curvature), *self._room(z, scales))
        return np.asarray(-(step * (slope + curvature * step / 2)).sum(axis=1))

    def _room(self, z: Array, scales: Scales) -> tuple[Array, Array]:
        """How far each control can go down, and up, by itself."""
        problem = self.problem
        u, reach = z[:, problem.u], _REACH * scales.reach[problem.u]
        down, up = (
            np.maximum(problem.lower[problem.u] - u, -reach),
            np.minimum(problem.upper[problem.u] - u, reach),
        )
        if problem.mixed.any():
            rows, columns = problem.point.entries
            rows = rows - (problem.nx + problem.nq)
            chosen = (rows >= 0) & (columns >= problem.u.start) & (columns < problem.u.stop)
            rows, controls = rows[chosen], columns[chosen] - problem.nx
            slopes = at_rows(problem.point.jacobian, z)[0][:, chosen]
            equal = problem.path_rows.equal[rows]
            slack = np.where(equal, 0, np.maximum(0, -problem.point(z)[:, problem.nx + problem.nq + rows]))
            limit = np.where(slopes != 0, slack / abs(slopes), np.inf)
            np.fmin.at(up.T, controls, np.where(equal | (slopes > 0), limit, np.inf).T)
            np.fmax.at(down.T, controls, np.where(equal | (slopes < 0), -limit, -np.inf).T)
        return down, up

    def better_controls(self, path: Path, scales: Scales) -> tuple[Path, float]:
        """With the best of some distant controls at each node, and what that promises to save.

        IPOPT can leave a control in the wrong one of several minima of H.
        """
        problem = self.problem
        curved = np.flatnonzero(~problem.affine)
        if not len(curved):
            return path, 0.0
        assert path.duals is not None
        count = problem.nx + problem.nq
        weights = self.weights(path, path.duals.costates)[:, :count]
        reach = abs(path.u).max(axis=0) + _REACH * scales.reach[problem.u]
        bounded = np.isfinite(problem.upper - problem.lower)[problem.u]
        lower = np.where(bounded, problem.lower[problem.u], np.maximum(problem.lower[problem.u], -reach))
        upper = np.where(bounded, problem.upper[problem.u], np.minimum(problem.upper[problem.u], reach))

        controls = curved[np.arange(_TRIALS) % len(curved)]
        rounds = -(-_TRIALS // len(curved))
        along = (np.arange(_TRIALS) // len(curved) + 0.5) / rounds
        z = np.tile(path.z, (_TRIALS, 1, 1))
        z[np.arange(_TRIALS), :, problem.nx + controls] = (
            lower[controls] + along * (upper - lower)[controls]
        )[:, None]
        with np.errstate(all="ignore"):
            changes = (
                problem.point(z.reshape(-1, z.shape[2])).reshape(_TRIALS, len(path.z), -1) - path.outputs
            )
            worse = np.where(problem.path_rows.equal, abs(changes[..., count:]), changes[..., count:])
            allowed = (worse <= np.where(problem.path_rows.equal, 0, np.maximum(0, -path.constraints))).all(
                axis=2
            )
            savings = -(changes[..., :count] * weights).sum(axis=2)
        savings = np.where(allowed & np.isfinite(savings), savings, 0)
        nodes, best = np.arange(len(path.z)), savings.argmax(axis=0)
        saving = np.maximum(0, savings[best, nodes])
        u = np.where(saving[:, None] > 1e-6 * saving.max(), z[best, nodes, problem.u], path.u)
        return replace(path, u=u), float(path.quadrature @ saving)
