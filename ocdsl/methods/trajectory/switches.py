"""Finding where a control jumps between its bounds, so that the mesh can have an edge there."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_NEAR = 1e-3  # to a bound, relative to the control's range
_SLIGHT = 0.05  # a smaller part of the range makes no jump and no pulse


@dataclass(frozen=True)
class Arcs:
    """The stretches of one control: each is on its lower bound (-1), on its upper one (1), or between."""

    starts: Array  # positions
    sides: Integers


def sides(path: Path) -> Integers:
    """The bound that each control is on at each node."""
    problem = path.problem
    lower, upper = problem.lower[problem.u], problem.upper[problem.u]
    near = _NEAR * np.where(np.isfinite(upper - lower), upper - lower, np.ptp(path.u, axis=0))
    return (path.u >= upper - near).astype(np.intp) - (path.u <= lower + near)


def with_switches(path: Path) -> Mesh | None:
    """The mesh with an edge on each jump and the controls pinned between them, if any can be."""
    mesh, found = path.mesh, _arcs(path)
    if not any(arcs.sides.any() for arcs in found.values()):
        return None
    switches = np.concatenate([arcs.starts[1:] for arcs in found.values()])
    switches = np.sort(switches[abs(switches - np.round(switches)) > 1e-9])
    # An old edge just beside a switch would only leave a sliver.
    inner, room = mesh.edges[1:-1], np.minimum(mesh.widths[:-1], mesh.widths[1:])
    beside = np.searchsorted(switches, inner - room / 3) < np.searchsorted(switches, inner + room / 3)
    placed = mesh.with_edges(np.append(inner[~beside], switches))
    middles, pins = placed.edges[:-1] + placed.widths / 2, np.zeros_like(placed.pins)
    for control, arcs in found.items():
        pins[:, control] = arcs.sides[np.searchsorted(arcs.starts, middles) - 1]
    return replace(placed, pins=pins)


def switch_times(path: Path) -> list[float]:
    """When a control jumps onto a bound or off one."""
    problem, positions = path.problem, [np.zeros(0)]
    for control, arcs in _arcs(path).items():
        u, width = path.u[:, control], (problem.upper - problem.lower)[problem.u][control]
        nodes = np.searchsorted(path.mesh.positions, arcs.starts[1:])[:, None] + np.arange(-3, 4)
        steps = np.ptp(u[np.clip(nodes, 0, len(u) - 1)], axis=1)
        positions.append(arcs.starts[1:][steps > _SLIGHT * (width if np.isfinite(width) else np.ptp(u))])
    times = np.sort(path.time(np.concatenate(positions)))
    # A switching function that is 0 at an end can leave a sliver there, which costs nothing.
    times = times[
        abs(times[:, None] - path.time(path.mesh.edges[[0, -1]])).min(axis=1) > 1e-6 * path.duration
    ]
    return [float(t) for t in times[np.diff(times, prepend=-np.inf) > 1e-7 * path.duration]]


def _arcs(path: Path) -> dict[int, Arcs]:
    """Of each control that may jump."""
    mesh, on = path.mesh, sides(path)
    cells = np.append(0, np.cumsum(mesh.weights * mesh.widths[mesh.intervals]))
    found = {}
    for control in np.flatnonzero(on.any(axis=0)).tolist():
        arcs = _control_arcs(path, control, on[:, control], cells)
        # A control with curvature jumps only from one bound to the other; elsewhere it is continuous.
        if path.problem.affine[control] or arcs.sides.all():
            found[control] = arcs
    return found


def _control_arcs(path: Path, control: int, on: Integers, cells: Array) -> Arcs:
    """A few nodes between the bounds are a jump that the mesh has smeared; more are an arc of their own.

    Node k stands for the stretch from `cells[k]` to `cells[k + 1]`. A jump keeps the control's integral.
    """
    problem, mesh = path.problem, path.mesh
    lower, upper = problem.lower[problem.u][control], problem.upper[problem.u][control]
    few = mesh.degrees[mesh.intervals] if problem.affine[control] else np.ones(len(on))
    on = on.copy()
    on[-1] = on[-1] or on[max(0, len(on) - 2)]  # H often does not depend on the control at the very end
    for first, stop in _runs(on):  # an arc between the bounds can overshoot onto them
        if first > 0 and stop < len(on) and stop - first <= 2 and on[first - 1] == on[stop] == 0:
            on[first:stop] = 0
    arcs: list[tuple[float, int]] = []
    for first, stop in _runs(on):
        if on[first] or stop - first > few[first:stop].max() or not np.isfinite(upper - lower):
            arcs.append((cells[first], on[first]))
        else:
            high = np.diff(cells[first : stop + 1]) @ (path.u[first:stop, control] - lower) / (upper - lower)
            before, after = on[first - 1] if first else 0, on[stop] if stop < len(on) else 0
            arcs += _sharpened(cells[first], cells[stop], high, before, after)
    starts, labels = np.array([arc[0] for arc in arcs]), np.array([arc[1] for arc in arcs], np.intp)
    changed = np.diff(labels, prepend=2) != 0
    return Arcs(starts[changed], labels[changed])


def _sharpened(start: float, end: float, high: float, before: int, after: int) -> list[tuple[float, int]]:
    """Arcs from `start` to `end` that spend `high` on the upper bound. A neighbour of 0 is none."""
    length, forced = end - start, before * after < 0
    if not forced and min(high, length - high) < _SLIGHT * length:
        return [(start, 1 if 2 * high > length else -1)]
    side = before or -after
    kept = high if side > 0 else length - high
    if before != after:
        return [(start, side), (start + kept, -side)]
    return [(start, side), (start + kept / 2, -side), (end - kept / 2, side)]


def _runs(values: Integers) -> list[tuple[int, int]]:
    cuts = [0, *(1 + np.flatnonzero(np.diff(values))).tolist(), len(values)]
    return list(itertools.pairwise(cuts))
