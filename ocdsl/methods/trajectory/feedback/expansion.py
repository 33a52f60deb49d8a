"""A problem to second order about its optimal path: the linear-quadratic problem of small deviations.

Everything is in units of the scales, so that one penalty suits every constraint that binds.
"""

from dataclasses import dataclass

import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.nlp import Element, at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array

PENALTY = 1e9  # a larger one loses more to rounding than it gains in stiffness
_TOUCHING = 1e-6
_GRAZING = 1e3  # a state that only lies along its limit has a multiplier below this many times its slack


@dataclass(frozen=True)
class Local:
    """One row a time. The columns are the states and then the controls."""

    rates: Array
    slopes: Array  # of the rates
    gradient: Array  # of H
    ageing: Array  # its derivative in time
    hessian: Array  # of H, with a penalty on leaving a constraint that binds
    held: Flags  # the controls on their bounds
    binds: Flags  # the path constraints
    crowded: Flags  # whether more constraints bind than the other controls can meet


def derivatives(element: Element, inputs: Array, weights: Array, columns: Integers) -> tuple[Array, Array]:
    """The dense Jacobians, and the Hessians of the weighted outputs, in these inputs."""
    place = np.full(inputs.shape[1], -1)  # the other inputs land in a last column, which is dropped
    place[columns] = np.arange(len(columns))
    jacobian = np.zeros((len(inputs), weights.shape[1], len(columns) + 1))
    hessian = np.zeros((len(inputs), len(columns) + 1, len(columns) + 1))
    jacobian[:, element.entries[0], place[element.entries[1]]] = at_rows(element.jacobian, inputs)[0]
    i, j = np.array(element.hessian.sparsity_out(0).get_triplet(), np.intp)
    hessian[:, place[i], place[j]] = at_rows(element.hessian, inputs, weights)[0]
    return jacobian[..., :-1], hessian[:, :-1, :-1]


def binding(multipliers: Array, slack: Array) -> Flags:
    """An interior-point method leaves one of the two near zero, and neither at it."""
    return multipliers > np.maximum(slack, _TOUCHING)


def penalty(normals: Array) -> Array:
    """On moving along any of these rows."""
    lengths = np.linalg.norm(normals, axis=-1, keepdims=True)
    units = np.divide(normals, lengths, out=np.zeros_like(normals), where=lengths > 0)
    return np.asarray(PENALTY * np.swapaxes(units, -1, -2) @ units)


def _independent(normals: Array, binds: Flags, slack: Array) -> Flags:
    """At each time, the rows that bind, less any whose normal depends on those of tighter rows."""
    times, met, rest = np.arange(len(normals)), np.zeros_like(binds), normals.copy()
    order = np.argsort(np.where(binds, slack, np.inf), axis=1)
    for row in order.T[: binds.sum(axis=1).max()]:
        length = np.linalg.norm(rest[times, row], axis=1)
        new = binds[times, row] & (length > 1e-8 * np.linalg.norm(normals[times, row], axis=1))
        met[times, row] = new
        unit = rest[times, row] * (new / np.where(new, length, 1))[:, None]
        rest -= (rest @ unit[..., None]) * unit[:, None]
    return met


class Expansion:
    def __init__(self, path: Path, scales: Scales) -> None:
        assert path.duals is not None
        self.path, self.problem, self.duals, self.scales = path, path.problem, path.duals, scales
        self.units = scales.reach[: self.problem.u.stop]
        self.span = 1.0 if self.problem.discrete else path.duration  # the time that a penalty is spread over

    def at_steps(self) -> Local:
        return self._local(self.path.z, self.duals.costates, self.duals.path)

    def within(self, interval: int, tau: Array) -> Local:
        """In continuous time, where only a constraint that holds a control has a multiplier at each time."""
        path, mesh, intervals = self.path, self.path.mesh, np.full(len(tau), interval)
        z = path.inputs(
            mesh.interpolate(path.x, intervals, tau), path.controls(intervals, tau), intervals, tau
        )
        densities = self.duals.path * self.problem.mixed / path.quadrature[:, None]
        both = mesh.interpolate(np.hstack([self.duals.costates, densities]), intervals, tau)
        return self._local(z, both[:, : self.problem.nx], both[:, self.problem.nx :])

    def _local(self, z: Array, costates: Array, multipliers: Array) -> Local:
        problem, units, size, n = self.problem, self.units, self.scales.objective, self.problem.nx
        outputs, first = problem.point(z), n + problem.nq
        binds = self.binds(multipliers * self.span, outputs[:, first:])
        prices = np.tile(self.duals.ends @ problem.integral_weights, (len(z), 1))
        weights = np.hstack([costates, prices, multipliers * binds]) / size
        columns = np.append(np.arange(len(units)), problem.c.stop)
        jacobian, hessian = derivatives(problem.point, z, weights, columns)
        ageing = np.sum(weights * np.nan_to_num(jacobian[..., -1]), axis=1)
        jacobian, hessian = jacobian[..., :-1] * units, hessian[:, :-1, :-1] * np.outer(units, units)
        gradient = np.einsum("kr,krc->kc", weights, jacobian)

        u, push = z[:, problem.u], gradient[:, n:]
        above, below = (u - problem.lower[problem.u]) / units[n:], (problem.upper[problem.u] - u) / units[n:]
        room = np.minimum(above, below)
        curvature = abs(np.diagonal(hessian, axis1=1, axis2=2)[:, n:])
        pushed = np.where(above < below, push, -push) > 3 * curvature * room
        held = (room < _TOUCHING) | (pushed & (room < 1e-2))
        # Where one limit on a control hands over to another, both seem to bind, and would pin the states.
        met = binds
        if not problem.discrete:
            slack = abs(outputs[:, first:]) / self.scales.path
            met = _independent(jacobian[:, first:, n:] * ~held[:, None], binds, slack)
        hessian += penalty(jacobian[:, first:] * met[..., None]) / self.span
        crowded = (binds & ~met & jacobian[:, first:, :n].any(axis=2)).any(axis=1)
        slopes = jacobian[:, :n] / units[:n, None]
        return Local(
            outputs[:, :n] / units[:n], slopes, gradient, ageing, hessian, held, binds, np.asarray(crowded)
        )

    def binds(self, multipliers: Array, values: Array) -> Flags:
        """Which path constraints do."""
        scale = self.scales.path
        pressing = binding(
            multipliers * scale / self.scales.objective,
            -values / scale * np.where(self.problem.mixed, 1, _GRAZING),
        )
        return np.asarray(pressing | self.problem.path_rows.equal)

    def states_on_bounds(self) -> Flags:
        """At the nodes."""
        problem, x = self.problem, self.path.x[self.path.mesh.node_points]
        units = self.units[problem.x]
        slack = np.minimum(x - problem.lower[problem.x], problem.upper[problem.x] - x) / units
        return binding(abs(self.duals.state_bounds) * units / self.scales.objective, _GRAZING * slack)
