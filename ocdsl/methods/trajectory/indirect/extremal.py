"""States, costates, controls and multipliers as polynomials on each arc, held at the Gauss points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import legendre

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.indirect.boundary import Boundary
from ocdsl.methods.trajectory.indirect.structure import Arc, sample
from ocdsl.methods.trajectory.indirect.system import Regime, System
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.path import Duals, Path
from ocdsl.methods.trajectory.radau import basis, radau
from ocdsl.model.expr import Array

DEGREE = 9
NODES = (legendre.leggauss(DEGREE)[0] + 1) / 2  # w has its values here
POINTS = np.append(0, NODES)  # and y here
_MODES = {len(places): np.linalg.inv(basis(places, len(places))) for places in (NODES, POINTS)}
DIFFERENCES = basis(NODES, DEGREE) @ legendre.legder(_MODES[DEGREE + 1], scl=2)
DIFFERENCES[:, 0] -= DIFFERENCES.sum(axis=1)  # or rounding would give a constant a slope


def interpolation(count: int, tau: Array) -> Array:
    """From values at the nodes, or at the points if `count` says so, to values at `tau`."""
    return np.asarray(basis(tau, count) @ _MODES[count])


@dataclass(frozen=True, eq=False)
class Piece:
    """One arc. `y` and `w` have the axes (interval, point or node, quantity)."""

    regime: Regime
    edges: Array  # from 0 to 1
    duration: float
    y: Array
    w: Array

    def at(self, tau: Array) -> Array:
        """(y, w) at these places of every interval, in rows."""
        parts = [interpolation(values.shape[1], tau) @ values for values in (self.y, self.w)]
        return np.concatenate(parts, axis=2).reshape(len(self.y) * len(tau), -1)

    def roughness(self, y_scale: Array, u_scale: Array) -> Array:
        """The highest modes on each interval, relative to the scales. A control's count by their effect."""
        y, u = (
            abs(_MODES[values.shape[1]][-2:] @ (values / scale) * [[0.1], [1]]).max(axis=(1, 2), initial=0)
            for values, scale in ((self.y, y_scale), (self.w[..., : len(u_scale)], u_scale))
        )
        return np.asarray(np.maximum(y, u * np.diff(self.edges) / 10))

    def divided(self, counts: Integers) -> "Piece":
        """Each interval in that many equal parts."""
        old = np.repeat(np.arange(len(counts)), counts)
        part = np.arange(len(old)) - np.repeat(np.cumsum(counts) - counts, counts)
        y, w = (
            interpolation(len(places), (part[:, None] + places) / counts[old, None]) @ values[old]
            for values, places in ((self.y, POINTS), (self.w, NODES))
        )
        edges = self.edges[old] + np.diff(self.edges)[old] * part / counts[old]
        return replace(self, edges=np.append(edges, 1), y=y, w=w)


@dataclass(frozen=True, eq=False)
class Extremal:
    boundary: Boundary
    pieces: Sequence[Piece]
    multipliers: Array  # the boundary's

    @classmethod
    def near(cls, path: Path, boundary: Boundary) -> "Extremal":
        """The path's states and controls on these arcs, with all else zero."""
        pieces = [_piece(boundary.system, path, arc) for arc in boundary.arcs]
        return cls(boundary, pieces, np.zeros(boundary.count))

    @property
    def arcs(self) -> list[Arc]:
        starts = [float(piece.y[0, 0, self.boundary.system.n - 1]) for piece in self.pieces]
        ends = [*starts[1:], starts[-1] + self.pieces[-1].duration]
        return [
            replace(arc, start=a, end=b) for arc, a, b in zip(self.boundary.arcs, starts, ends, strict=True)
        ]

    def path(self) -> Path:
        """The same polynomials in the form that `direct` checks and reports."""
        system, arcs, problem = self.boundary.system, self.arcs, self.boundary.system.problem
        stages = np.array([arc.stage for arc in arcs])
        starts = np.array([arc.start for arc in arcs])[np.diff(stages, prepend=-1) > 0]
        times = np.where(problem.timeline.fixed, problem.timeline.guess, np.append(starts, arcs[-1].end))
        mesh = self._mesh()
        nodes = [piece.at(radau(DEGREE).nodes) for piece in self.pieces]
        x = np.empty((len(mesh.point_positions), problem.nx))
        x[mesh.start_points] = np.concatenate([piece.y[:, 0, problem.x] for piece in self.pieces])
        x[mesh.node_points] = np.concatenate([values[:, problem.x] for values in nodes])
        x[0] = np.where(np.isfinite(problem.start), problem.start, x[0])
        u = np.concatenate([values[:, 2 * system.n :][:, : problem.nu] for values in nodes])
        path = Path(problem, mesh, times, x, u, self.pieces[0].y[0, 0, system.c])
        return replace(path, duals=self._duals(path, nodes))

    def _mesh(self) -> Mesh:
        system, edges, rows = self.boundary.system, [], []
        stages = np.array([arc.stage for arc in self.arcs])
        durations = np.array([piece.duration for piece in self.pieces])
        for k, (arc, piece) in enumerate(zip(self.arcs, self.pieces, strict=True)):
            own = np.where(stages == arc.stage, durations, 0)
            along = (own[:k].sum() + piece.duration * piece.edges[:-1]) / own.sum()
            edges.append(arc.stage + along)
            pins = np.zeros(system.problem.nu, np.intp)
            for limit in (system.limits[k] for k in arc.regime.active):
                if limit.row is None and limit.column is not None and not limit.pure:
                    pins[limit.column - system.problem.nx] = limit.side
            rows += [[DEGREE, arc.stage, arc.regime.phase, *pins]] * len(along)
        table = np.array(rows, np.intp)
        degrees, own_stages, phases = table.T[:3]
        return Mesh(np.concatenate([*edges, [stages[-1] + 1]]), degrees, own_stages, phases, table[:, 3:])

    def _duals(self, path: Path, nodes: Sequence[Array]) -> Duals:
        system, problem = self.boundary.system, path.problem
        costates, masses = np.zeros((len(path.u), problem.nx)), np.zeros((len(path.u), len(system.limits)))
        stops = np.cumsum([len(values) for values in nodes])
        for piece, values, stop in zip(self.pieces, nodes, stops, strict=True):
            own, adjoined = slice(stop - len(values), stop), piece.regime.adjoined(values)
            costates[own] = adjoined[:, problem.x]
            masses[own, list(piece.regime.active)] = adjoined[:, system.n :] * path.quadrature[own, None]
        binding = list(self.boundary.binding)
        for (k, side, j), mass in zip(self.boundary.touches, self.multipliers[len(binding) :], strict=False):
            masses[stops[k] - (1 if side else len(nodes[k])), j] += mass
        constraints, bounds = np.zeros((len(path.u), len(problem.mixed))), np.zeros_like(costates)
        for limit, column in zip(system.limits, masses.T, strict=True):
            if limit.row is not None:
                constraints[:, limit.row] += column
            elif limit.pure:
                bounds[:, limit.column] += limit.side * column
        ends = np.zeros(len(problem.end_rows.spans) + 2 * len(path.constants))
        ends[0], ends[1:][binding] = 1, self.multipliers[: len(binding)]
        return Duals(costates, constraints, bounds, ends[: len(problem.end_rows.spans)])


def _piece(system: System, path: Path, arc: Arc) -> Piece:
    problem, edges = system.problem, _first_edges(system, path, arc)
    z = _sampled(path, arc, edges, POINTS)
    y = np.zeros((*z.shape[:2], 2 * system.n))
    y[..., problem.x], y[..., system.c], y[..., system.n - 1] = (
        z[..., problem.x],
        z[..., problem.c],
        z[..., -2],
    )
    w = np.pad(z[:, 1:, problem.u], ((0, 0), (0, 0), (0, len(arc.regime.active))))
    nodes = z[:, 1:].reshape(-1, z.shape[2])
    on = system.applies(nodes) & (abs(system.excess(nodes)) < 1e-3)
    for k in arc.regime.active:  # near a switch, a control may still be on its way to the limit
        limit = system.limits[k]
        if limit.column is None or limit.pure:
            continue
        if limit.row is None:
            w[..., limit.column - problem.nx] = (problem.upper if limit.side > 0 else problem.lower)[
                limit.column
            ]
        elif on[:, k].any():
            w[..., limit.column - problem.nx] = np.interp(
                z[:, 1:, -2], *nodes[on[:, k]][:, [-2, limit.column]].T
            )
    return Piece(arc.regime, edges, arc.end - arc.start, y, w)


def _sampled(path: Path, arc: Arc, edges: Array, tau: Array) -> Array:
    along = edges[:-1, None] + np.diff(edges)[:, None] * tau
    return sample(path, arc.stage, arc.start + (arc.end - arc.start) * along.ravel()).reshape(
        *along.shape, -1
    )


def _first_edges(system: System, path: Path, arc: Arc) -> Array:
    """Halve intervals until their polynomials follow the path's states, at its own nodes too."""
    problem, edges, t = system.problem, np.array([0.0, 1.0]), path.z[:, -2]
    inside = (t > arc.start) & (t <= arc.end) & (path.mesh.stages[path.mesh.intervals] == arc.stage)
    along, x = (t[inside] - arc.start) / (arc.end - arc.start), path.z[inside, problem.x]
    # On a boundary arc the costates hold a large multiple of the limit's gradient, which magnifies errors.
    allowed = 3e-6 if any(system.limits[k].pure for k in arc.regime.active) else 1e-4
    for _ in range(30):
        k = np.searchsorted(edges, along) - 1
        weights = interpolation(DEGREE + 1, (along - edges[k]) / np.diff(edges)[k])
        fitted = np.einsum("np,npc->nc", weights, _sampled(path, arc, edges, POINTS)[k][..., problem.x])
        poor = np.unique(k[(abs(fitted - x) > allowed * system.scales.z[problem.x]).any(axis=1)])
        if not len(poor):
            break
        edges = np.sort(np.append(edges, (edges[poor] + edges[poor + 1]) / 2))
    return edges
