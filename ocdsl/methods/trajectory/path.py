"""A path on a mesh: a guess, an iterate or a solution."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.model.expr import Array


@dataclass(frozen=True)
class Duals:
    """The multipliers, with H = L + p·f. Each is the objective's change for a unit of its constraint."""

    costates: Array  # at the nodes
    path: Array  # of the path constraints at the nodes
    state_bounds: Array  # at the nodes
    ends: Array


@dataclass(frozen=True, eq=False)
class Path:
    problem: Formulation
    mesh: Mesh
    times: Array  # of the events
    x: Array  # at the points
    u: Array  # at the nodes
    constants: Array
    duals: Duals | None = None

    def time(self, positions: Array) -> Array:
        return np.asarray(np.interp(positions, np.arange(len(self.times)), self.times))

    @cached_property
    def lengths(self) -> Array:
        """Of the intervals, in time."""
        return self.mesh.widths * np.diff(self.times)[self.mesh.stages]

    @property
    def duration(self) -> float:
        return float(self.times[-1] - self.times[0])

    @cached_property
    def quadrature(self) -> Array:
        """The time that each node stands for."""
        return self.mesh.weights * self.lengths[self.mesh.intervals]

    def inputs(self, x: Array, u: Array, intervals: Integers, tau: Array) -> Array:
        """Rows of `z`."""
        t = self.time(self.mesh.inner_position(intervals, tau))
        constants = np.broadcast_to(self.constants, (len(t), len(self.constants)))
        return np.column_stack([x, u, constants, t, self.mesh.phases[intervals]])

    @cached_property
    def z(self) -> Array:
        """At the nodes."""
        points, tau = node_places(self.problem, self.mesh)
        return self.inputs(self.x[points], self.u, self.mesh.intervals, tau)

    @cached_property
    def outputs(self) -> Array:
        """The rates, the integrands and the path constraints, at the nodes."""
        return self.problem.point(self.z)

    @property
    def integrands(self) -> Array:
        return self.outputs[:, self.problem.nx : self.problem.nx + self.problem.nq]

    @property
    def constraints(self) -> Array:
        return self.outputs[:, self.problem.nx + self.problem.nq :]

    @cached_property
    def end_inputs(self) -> Array:
        points, nodes = tap_places(self.problem, self.mesh)
        return np.concatenate(
            [np.hstack([self.x[points], self.u[nodes]]).ravel(), self.constants, self.times]
        )

    @cached_property
    def ends(self) -> Array:
        """The objective, and the constraints that bind once."""
        integrals = self.quadrature @ self.integrands
        return self.problem.ends(self.end_inputs[None]).ravel() + self.problem.integral_weights @ integrals

    @property
    def objective(self) -> float:
        return float(self.ends[0])

    @cached_property
    def terms(self) -> Array:
        return self.problem.terms(np.append(self.end_inputs, self.quadrature @ self.integrands)[None]).ravel()

    def controls(self, intervals: Integers, tau: Array) -> Array:
        """Between the nodes: each interval's polynomial, cut off at the bounds."""
        problem = self.problem
        values = self.mesh.interpolate(self.u, intervals, tau)
        return np.clip(values, problem.lower[problem.u], problem.upper[problem.u])

    def on(self, mesh: Mesh) -> "Path":
        """The same path on another mesh."""
        old = self.mesh
        if mesh is old:
            return self
        places = old.locate(mesh.positions)
        x = np.empty((len(mesh.point_positions), self.x.shape[1]))
        x[mesh.start_points] = old.interpolate(self.x, *old.locate(mesh.edges[:-1], after=True))
        x[mesh.node_points] = old.interpolate(self.x, *places)
        duals = self.duals and Duals(
            old.interpolate(self.duals.costates, *places),
            _shared_out(self.duals.path, old, mesh),
            _shared_out(self.duals.state_bounds, old, mesh),
            self.duals.ends,
        )
        moved = replace(self, mesh=mesh, x=x, u=self.controls(*places), duals=duals)
        # A polynomial can swing out of the bounds, or to where the problem is undefined. A chord cannot.
        bounds = self.problem.lower[self.problem.x], self.problem.upper[self.problem.x]
        wild = np.asarray(((x < bounds[0]) | (x > bounds[1])).any(axis=1))
        wild[mesh.node_points] |= ~np.isfinite(moved.outputs).all(axis=1)
        if not wild.any():
            return moved
        for state, known in enumerate(self.x.T):
            x[wild, state] = np.interp(mesh.point_positions[wild], old.point_positions, known)
        return replace(moved, x=x)


def node_places(problem: Formulation, mesh: Mesh) -> tuple[Integers, Array]:
    """The point, and the place in its interval, at which each node is evaluated. A step uses its start."""
    return (mesh.start_points, np.zeros(len(mesh))) if problem.discrete else (mesh.node_points, mesh.tau)


def tap_places(problem: Formulation, mesh: Mesh) -> tuple[Integers, Integers]:
    """The point of each tap, and the first node from there on."""
    events, after = np.array(problem.taps, np.intp).reshape(-1, 2).T
    following = np.minimum(mesh.stage_starts[events], len(mesh) - 1)
    before = mesh.node_points[mesh.last_nodes[mesh.stage_starts[events] - 1]]
    return np.where(after, mesh.start_points[following], before), mesh.first_nodes[following]


def _shared_out(masses: Array, old: Mesh, new: Mesh) -> Array:
    """Multipliers are measures, so a new node gets the mass of the stretch that it stands for."""
    old_ends, new_ends = (np.append(0, np.cumsum(m.weights * m.widths[m.intervals])) for m in (old, new))
    cells = np.interp(new_ends, old_ends, np.arange(len(old_ends)))
    whole = np.minimum(cells.astype(np.intp), len(masses) - 1)
    totals = (np.cumsum(masses, axis=0) - masses)[whole] + (cells - whole)[:, None] * masses[whole]
    return np.asarray(np.diff(totals, axis=0))
