"""Where paths leave: the edge of the stopping set between the points of a lattice."""

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO

_BISECTIONS = 20


def must_stop(equation: Equation, points: Array) -> NDArray[np.bool_]:
    """Whatever the controls."""
    stops = np.ones(len(points), bool)
    for choice in equation.choices if equation.stop.mentions("control") else equation.choices[:1]:
        stops &= equation.at(points, dict(zip(equation.finite, choice, strict=True)))(equation.stop) > 0
    return stops


def cuts(equation: Equation, lattice: Lattice) -> Array:
    """By axis, side and point: the cell's width over the distance to the set, if the neighbour is in it."""
    if not equation.stop.mentions("state"):
        return np.zeros((len(equation.states), 2, 1))
    points = lattice.points
    stopped = must_stop(equation, points).reshape(lattice.counts)
    found = np.zeros((stopped.ndim, 2, stopped.size))
    for axis, upper in np.ndindex(found.shape[:2]):
        side = 2 * upper - 1
        beside = np.roll(stopped, -side, axis) & ~stopped
        if lattice.ends[axis][upper] != "periodic":
            np.moveaxis(beside, axis, 0)[-upper] = False
        near = np.flatnonzero(beside)
        share = np.ones(len(near))
        for halving in range(1, _BISECTIONS + 1):
            trial = points[near]
            trial[:, axis] += side * (share - 0.5**halving) * lattice.spacing[axis]
            share -= 0.5**halving * must_stop(equation, trial)
        found[axis, upper, near] = 1 / share
    return found


def clear(equation: Equation, lattice: Lattice, reach: Array) -> Array:
    """1 where the points within this reach on each axis are on the grid, and none of them must stop."""
    if not equation.correlated:
        return np.zeros(1)
    from scipy.ndimage import minimum_filter1d

    free: Array = np.where(must_stop(equation, lattice.points), 0.0, 1.0).reshape(lattice.counts)
    widths = [1 if row[i] is ZERO else 2 * int(reach[i]) + 1 for i, row in enumerate(equation.covariance)]
    for axis, wraps in enumerate(lattice.periodic):
        free = minimum_filter1d(free, widths[axis], axis, mode="wrap" if wraps else "constant")
    return free.ravel()


def continue_controls(equation: Equation, lattice: Lattice, controls: Array) -> None:
    """Gives the stopping set the real controls of the nearest points outside, so that a policy which
    interpolates still steers into it."""
    if not (equation.real and equation.stop.mentions("state")):
        return
    from scipy.ndimage import distance_transform_edt

    stopped = must_stop(equation, lattice.points).reshape(lattice.counts)
    nearest = distance_transform_edt(stopped, return_distances=False, return_indices=True)
    for control in equation.real:
        table = controls[..., equation.controls.index(control.symbol)]
        table[:] = table[(slice(None), *nearest)]
