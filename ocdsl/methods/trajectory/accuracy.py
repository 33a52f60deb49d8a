"""How far a solution on a mesh is from solving the continuous problem, interval by interval."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre

from ocdsl.methods.trajectory.hamiltonian import Hamiltonian
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.methods.trajectory.simulation import Simulator
from ocdsl.model.expr import Array

_FINE = 10
_BRIEF = 1e-2  # of the horizon
_SAMPLES = 24  # in each interval
_SAMPLES_IN_TIME = 1500  # over the horizon, where the problem changes with time and so may hide a short event


@dataclass(frozen=True)
class Accuracy:
    """Each array has an entry for each interval."""

    # Relative to the scales:
    departure: Array  # of a simulation from the path
    violation: Array  # of the bounds and the path constraints, along that simulation
    costate_defect: Array
    # In the objective's units:
    infeasibility: Array  # what the departure and the violation are worth
    shortfall: Array  # what better controls between the nodes would save

    @property
    def error(self) -> float:
        return float(self.infeasibility.sum() + self.shortfall.sum())

    def roughness(self, tol: float) -> Array:
        """The factor by which the path itself misses the tolerance in each interval."""
        parts = [
            self.departure / (5 * tol),
            self.violation / (2 * tol),
            self.costate_defect / (tol**0.5 / 10),
        ]
        return np.asarray(np.max(parts, axis=0))

    def excess(self, tol: float, size: float) -> Array:
        """The same, or the factor by which the interval exceeds its share of the objective's error."""
        budget = tol * size / 5
        worth = (self.infeasibility + self.shortfall) / budget
        share = worth * np.count_nonzero(worth > 0.3 / len(worth)) / 0.7 if self.error > budget else worth
        return np.maximum(share, self.roughness(tol))


def assess(path: Path, scales: Scales, simulator: Simulator, hamiltonian: Hamiltonian) -> Accuracy:
    problem, mesh, duals = path.problem, path.mesh, path.duals
    assert duals is not None
    samples = _SAMPLES
    while problem.varies_in_time and samples * len(mesh) < _SAMPLES_IN_TIME:
        samples *= 2
    scale = np.append(scales.z[problem.x], _integral_scales(path, scales))
    # Where a costate is large, the simulation has to resolve less than the state's scale would ask.
    prices = abs(hamiltonian.weights(path, duals.costates[mesh.last_nodes])[:, : len(scale)])
    fine = np.fmin(scale, _FINE * scales.objective / prices)
    departures = simulator.departures(path, fine, samples) * (fine / scale)[:, None]
    failed = ~np.isfinite(departures).all(axis=(1, 2))
    departures[failed] = 0

    intervals, tau = (
        np.repeat(np.arange(len(mesh)), samples + 1),
        np.tile(np.linspace(0, 1, samples + 1), len(mesh)),
    )
    z = path.inputs(mesh.interpolate(path.x, intervals, tau), path.controls(intervals, tau), intervals, tau)
    weights = hamiltonian.weights(path, mesh.interpolate(duals.costates, intervals, tau))
    shortfalls = hamiltonian.shortfall(z, weights, scales).reshape(len(mesh), -1)
    # An active state constraint makes the costates jump from node to node, so no polynomial holds them.
    jumping = _states_are_held(path, scales).astype(float)
    jumping[mesh.last_nodes] = 0
    shortfalls[mesh.by_interval(jumping) > 0] = 0
    last_weights = weights[samples :: samples + 1, : len(scale)]
    drift = abs(last_weights * scale * departures[:, -1]).sum(axis=1)
    departure = np.where(failed, np.inf, abs(departures).max(axis=(1, 2), initial=0))
    costate_defect = _costate_defects(path, scales, hamiltonian)
    # From a singular point, such as a root at rest, a simulation fails or stays put, and costates blow up.
    first = slice(0, None, samples + 1)
    steep = ~np.isfinite(hamiltonian.state_slopes(z[first], weights[first])).all(axis=1)
    if (singular := (failed | steep) & (path.lengths < _BRIEF * path.duration)).any():
        residuals = _residuals(path, z.reshape(len(mesh), samples + 1, -1))
        departure[singular] = (residuals / scale).max(axis=1)[singular]
        dearest = np.maximum.reduceat(abs(hamiltonian.weights(path, duals.costates)), mesh.first_nodes)
        drift[singular] = (residuals * dearest[:, : len(scale)]).sum(axis=1)[singular]
        costate_defect[singular] = 0
    z[:, problem.x] += (departures * scale).reshape(len(z), -1)[:, problem.x]
    violation, worth = _violations(path, z, scales)
    return Accuracy(
        departure=departure,
        violation=violation,
        costate_defect=costate_defect,
        infeasibility=drift + worth,
        shortfall=path.lengths * np.trapezoid(shortfalls, dx=1 / samples),
    )


def _residuals(path: Path, z: Array) -> Array:
    """How far the states and integrals of each interval are from the trapezoidal rule on its samples `z`."""
    problem, count = path.problem, path.problem.nx + path.problem.nq
    rates = problem.point(z.reshape(-1, z.shape[2])).reshape(*z.shape[:2], -1)[..., :count]
    steps = (rates[:, 1:] + rates[:, :-1]) * (path.lengths / (2 * z.shape[1] - 2))[:, None, None]
    steps = np.where(np.isfinite(steps), steps, 0)
    states = abs(np.diff(z[..., problem.x], axis=1) - steps[..., problem.x]).sum(axis=1)
    integrals = path.mesh.by_interval(path.quadrature[:, None] * path.integrands)
    return np.hstack([states, abs(integrals - steps[..., problem.nx :].sum(axis=1))])


def _integral_scales(path: Path, scales: Scales) -> Array:
    """The change in each integral that moves one of the rows that hold it by that row's scale."""
    effect = (abs(path.problem.integral_weights) / scales.ends[:, None]).max(axis=0)
    own = path.quadrature @ abs(path.integrands)
    return np.where(effect > 0, 1 / np.maximum(effect, 1e-300), np.where(own > 0, own, 1))


def _violations(path: Path, z: Array, scales: Scales) -> tuple[Array, Array]:
    """The worst in each interval, and their worth. One that holds a control counts by its mean over time."""
    problem, mesh, duals = path.problem, path.mesh, path.duals
    assert duals is not None
    x, values = z[:, problem.x], problem.point(z)[:, problem.nx + problem.nq :]
    outside = np.maximum(problem.lower[problem.x] - x, x - problem.upper[problem.x])
    excess = np.hstack([outside, np.where(problem.path_rows.equal, abs(values), values)])
    excess = np.nan_to_num(np.maximum(excess, 0), nan=0, posinf=0).reshape(len(mesh), len(z) // len(mesh), -1)
    mixed = np.pad(problem.mixed, (problem.nx, 0))
    mean, most = excess.mean(axis=1), excess.max(axis=1)
    counted = np.where(mixed, mean * (len(mesh) * path.lengths / scales.time).clip(max=1)[:, None], most)
    relative = counted / np.append(scales.z[problem.x], scales.path)
    multipliers = abs(np.hstack([duals.state_bounds, duals.path]))
    masses = mesh.by_interval(multipliers)
    masses[1:] += np.where(mixed, 0, multipliers[mesh.last_nodes[:-1]])
    return relative.max(axis=1, initial=0), (masses * np.where(mixed, mean, most)).sum(axis=1)


def constrained(path: Path, scales: Scales) -> Flags:
    """At each node, which state bounds and path constraints are active."""
    assert path.duals is not None
    multipliers = np.hstack(
        [path.duals.state_bounds * scales.z[path.problem.x], path.duals.path * scales.path]
    )
    return abs(multipliers) > 1e-8 * scales.objective


def _states_are_held(path: Path, scales: Scales) -> Flags:
    """At each node, whether the active constraints outnumber the controls in them that can still move."""
    problem, active = path.problem, constrained(path, scales)
    rows, columns = problem.point.entries
    rows, columns = rows - problem.nq, columns - problem.nx
    chosen = (rows >= problem.nx) & (columns >= 0) & (columns < problem.nu)
    rows, columns = rows[chosen], columns[chosen]
    room = np.minimum(path.u - problem.lower[problem.u], problem.upper[problem.u] - path.u)
    links = active.T[rows] & (room > 1e-6 * scales.z[problem.u]).T[columns]
    served, serving = np.zeros(active.T.shape, bool), np.zeros(path.u.T.shape, bool)
    np.logical_or.at(served, rows, links)
    np.logical_or.at(serving, columns, links)
    return np.asarray((active.T & ~served).any(axis=0) | (served.sum(axis=0) > serving.sum(axis=0)))


def _costate_defects(path: Path, scales: Scales, hamiltonian: Hamiltonian) -> Array:
    """The jump in the costates at each interval's end, where no constraint accounts for one.

    It shows a layer at the end of an interval that the states are too coarse even to have begun.
    """
    mesh, duals = path.mesh, path.duals
    assert duals is not None
    last = mesh.last_nodes
    slopes = legendre.legder(mesh.modes(duals.costates), scl=2, axis=1).sum(axis=1)
    rates = hamiltonian.state_slopes(path.z[last], hamiltonian.weights(path, duals.costates[last]))
    jumps = mesh.weights[last, None] * abs(slopes + path.lengths[:, None] * rates)
    size = np.maximum(abs(duals.costates).max(axis=0), scales.objective / scales.z[path.problem.x])
    free = mesh.by_interval(constrained(path, scales).sum(axis=1)) == 0
    return np.where(free, np.nan_to_num(jumps / size, posinf=0).max(axis=1, initial=0), 0)
