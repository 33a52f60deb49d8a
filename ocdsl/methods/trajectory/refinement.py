"""The next mesh: a higher degree where the solution is smooth, and shorter intervals where it is not."""

import math

import numpy as np

from ocdsl.methods.trajectory.accuracy import Accuracy, constrained
from ocdsl.methods.trajectory.mesh import HIGHEST_DEGREE, USUAL_DEGREE, Flags, Mesh
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.methods.trajectory.switches import sides
from ocdsl.model.expr import Array

_RAISE = 2  # a change of one degree can leave a symmetric solution as it was
_MOST_PIECES = 5
_SHORT, _GRADING = 5e-3, 4.0  # a part of a stage; the ratio of neighbouring intervals towards an end
_MARGIN = 0.5  # an interval that only just passes would often fail on the next mesh


def refined(path: Path, scales: Scales, excess: Array) -> Mesh:
    """To cut each interval's error by the factor `excess`."""
    mesh = path.mesh
    wanted = np.log(np.clip(excess / _MARGIN, 1, 1e30))
    degrees = mesh.degrees + np.ceil(wanted / np.log(_gain_per_degree(path, scales))).astype(np.intp)
    rough = _has_junction(path, scales)
    split = rough | (degrees > HIGHEST_DEGREE - _RAISE)
    order = np.where(rough, 2, mesh.degrees + 1)
    pieces = np.clip(np.ceil(np.exp(wanted / order)), 2, _MOST_PIECES).astype(np.intp)
    degrees = np.where(split, np.where(rough, USUAL_DEGREE, np.clip(mesh.degrees, 5, 7)), degrees)
    # What still fails in a short interval at an end of the horizon is a thin layer, or a singular point.
    graded = [end for end in (0, -1) if excess[end] > 1 and mesh.widths[end] < _SHORT]
    split[graded], degrees[graded] = False, np.clip(mesh.degrees[graded], 6, 7)
    finer = mesh.divided(
        np.where((excess > _MARGIN) & split, pieces, 1), np.where(excess > _MARGIN, degrees, mesh.degrees)
    )
    for end in graded:
        count = min(_MOST_PIECES - 1, math.ceil(wanted[end] / math.log(_GRADING)))
        distances = mesh.widths[end] / _GRADING ** np.arange(1, count + 1)
        finer = finer.with_edges(np.append(finer.edges, mesh.edges[end] + (-distances if end else distances)))
    return finer


def enriched(mesh: Mesh) -> Mesh:
    """Finer everywhere, to see whether the objective still changes."""
    room = mesh.degrees + _RAISE <= HIGHEST_DEGREE
    return mesh.divided(np.where(room, 1, 2), np.where(room, mesh.degrees + _RAISE, 8))


def lacks_an_arc(path: Path, accuracy: Accuracy, tol: float, size: float) -> bool:
    """Whether H wants a pinned control elsewhere, by more than the path's own roughness explains."""
    saving = accuracy.shortfall[path.mesh.pins.any(axis=1)].sum() / size
    roughness = accuracy.roughness(tol).max()
    return bool(saving > tol * (roughness if roughness > 1 else 0.1) or accuracy.departure.max() > 1e-2)


def _gain_per_degree(path: Path, scales: Scales) -> Array:
    """How fast the states' Legendre coefficients fall in each interval."""
    mesh = path.mesh
    sizes = abs(mesh.modes(path.x) / scales.z[path.problem.x]).max(axis=2, initial=1e-15)
    intervals = np.arange(len(mesh))
    tails = np.maximum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]
    gain = (tails[:, 1] / tails[intervals, mesh.degrees]) ** (1 / np.maximum(1, mesh.degrees - 1))
    return np.asarray(np.clip(gain / 1.5, 1.1, 8))


def _has_junction(path: Path, scales: Scales) -> Flags:
    """Whether a bound or a constraint comes into force, or goes out of it, within each interval."""
    mesh = path.mesh
    status = np.hstack([sides(path), constrained(path, scales)])
    changes = np.count_nonzero(np.diff(status, axis=0, prepend=status[:1]), axis=1)
    changes[mesh.first_nodes[mesh.anchors[:-1]]] = 0
    return np.asarray(mesh.by_interval(changes) > 0)
