"""An infinite horizon: implicit steps that grow until they are policy iteration.

The matrix is that of the first-order scheme, and the residual that of the full one (defect correction).
"""

import math

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from ocdsl.methods.grid.hjb.scheme import Report, Scheme
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_MOST_STEPS = 400
_SETTLED = 1e-8  # the last change, as a share of the values' range
_LONGEST = 1e4  # step, as a multiple of the time to diffuse across the grid at the greatest rate


def settle(scheme: Scheme, times: Array, progress: Progress) -> Tables:
    equation = scheme.equation
    values = scheme.terminal(0)
    neighbours = _neighbours(scheme)
    first = 1 / (float(np.median(scheme.report(values, 0).jumps.sum((0, 1)))) + max(scheme.counts))
    length, longest = first, first * _LONGEST * max(scheme.counts) ** 2
    for step in range(_MOST_STEPS):
        progress("iterating on the policy", step, None)
        report = scheme.report(values, 0)
        residual = report.hamiltonian - equation.discount * values
        stops = (report.obstacle - values) * (report.stiffness + equation.discount + 1 / length) < residual
        average = float(residual[np.argmin(values)]) if equation.average else 0.0
        right = np.where(stops, report.obstacle - values, residual - average)
        if not np.isfinite(right).all():
            break
        change = _solved(_matrix(scheme, report, neighbours, stops, 1 / length), right, len(scheme.counts))
        if equation.average:
            change -= change[np.argmin(values)]
        values = values + change
        if length == longest and np.abs(change).max() <= _SETTLED * np.abs(values).max():
            controls = report.controls.reshape(1, *scheme.counts, -1).copy()
            table = values.reshape(1, *scheme.counts)
            return Tables(times[:1], table, controls, average=average if equation.average else None)
        length = min(longest, 3 * length)
    raise SolveError(
        "not converged",
        "the value does not settle: the cost may be infinite from some states of the grid. "
        "Discount it, end the horizon, or leave those states out with a `domain`",
    )


def _neighbours(scheme: Scheme) -> Array:
    """(axes, 2, points), with the ends joined or mirrored."""
    numbers = np.arange(scheme.size).reshape(scheme.counts)
    found = []
    for axis, (count, ends) in enumerate(zip(scheme.counts, scheme.ends, strict=True)):
        padded = np.pad(np.arange(count), 1, "wrap" if ends[0] == "periodic" else "reflect")
        found.append([numbers.take(beside, axis).ravel() for beside in (padded[:-2], padded[2:])])
    return np.array(found)


def _matrix(
    scheme: Scheme, report: Report, neighbours: Array, stops: Array, inertia: float
) -> sparse.csc_array:
    rates = np.where(stops | (scheme.cuts > 0), 0, report.jumps)
    rows = np.broadcast_to(np.arange(scheme.size), rates.shape)
    used = rates > 0
    moves = sparse.csc_array((rates[used], (rows[used], neighbours[used])), (scheme.size, scheme.size))
    diagonal = np.where(stops, 1, report.stiffness + scheme.equation.discount + inertia)
    return (sparse.diags_array(diagonal) - moves).tocsc()


def _solved(matrix: sparse.csc_array, right: Array, dimensions: int) -> Array:
    if dimensions <= 2:
        # The matrix is diagonally dominant, so it needs no pivots.
        return np.asarray(linalg.splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(right))
    scale = sparse.diags_array(1 / matrix.diagonal())
    most = 20 * math.ceil(len(right) ** (1 / dimensions))
    return np.asarray(linalg.bicgstab(scale @ matrix, scale @ right, rtol=1e-3, maxiter=most)[0])
