"""A jump in the final cost. Sampled at points, it would sit anywhere in its cell, and refining the grid
could leave it there by luck. Averaged over the cell, its error falls steadily."""

import numpy as np

from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import switches
from ocdsl.model.expr import Array

# A lattice rule, whose samples are evenly spaced along every axis.
_SAMPLES, _GENERATOR = 64, (1, 27, 19, 11)


def averaged(equation: Equation, lattice: Lattice, time: float, values: Array) -> Array:
    """The final cost's `values`, with the mean over each cell in which it switches."""
    if not (parts := switches(equation.terminal)):
        return values
    now, dimension = {equation.model.time.symbol: time}, len(lattice.counts)
    shares = (np.outer(np.arange(_SAMPLES), _GENERATOR[:dimension]) % _SAMPLES + 0.5) / _SAMPLES - 0.5
    centre = equation.at(lattice.points, now)
    total, crossed = np.zeros(lattice.size), np.zeros(lattice.size, bool)
    for share in shares:
        points = lattice.points + share * lattice.spacing
        wrapped = lattice.lower + (points - lattice.lower) % (lattice.upper - lattice.lower)
        at = equation.at(np.where(lattice.periodic, wrapped, points.clip(lattice.lower, lattice.upper)), now)
        total += at(equation.terminal)
        for part in parts:
            crossed |= (at(part) != centre(part)).reshape(lattice.size, -1).any(axis=1)
    return np.where(crossed & np.isfinite(total), total / _SAMPLES, values)
