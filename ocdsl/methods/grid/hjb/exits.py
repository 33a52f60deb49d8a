"""Where the stopping set begins, between the points of a lattice."""

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.model.expr import Array

_BISECTIONS = 20


def must_stop(equation: Equation, points: Array) -> NDArray[np.bool_]:
    """Whatever the controls."""
    place = dict(zip(equation.states, points.T, strict=True))
    stops = np.ones(len(points), bool)
    for choice in equation.choices if equation.stop.mentions("control") else equation.choices[:1]:
        stops &= equation.model.at(place | dict(zip(equation.finite, choice, strict=True)))(equation.stop) > 0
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
