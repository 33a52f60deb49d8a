"""The prices that enforce the constraints on the states. They grow without limit as the grid is refined."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ocdsl.methods.closed_loop import starts
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.minimiser import unbounded
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import Tables
from ocdsl.model.expr import Array

_COARSE, _COARSER = 24, 4
_STEERED = 10  # times the toll, on a state that an unbounded control drives
_RAISE, _MOST_RAISES = 4, 6
_UNFELT = 1e-4  # a rise, as a share of the cost


class Tolls(NamedTuple):
    walls: Array  # by axis: for a unit of distance that a wall has to hold back
    trespass: float  # for a unit of time, one cell deep in what a `require` forbids
    grace: float = 0  # the cells of that depth that are free


Solve = Callable[[Lattice, Tolls], Tables]


class Pricing:
    def __init__(self, equation: Equation) -> None:
        self._equation = equation
        self._known: list[tuple[Array, Tolls]] = []  # each at that spacing
        # An unbounded control can hold a state that it drives, and would gain without limit from a free wall.
        strong = {c.symbol for c in equation.real if unbounded(equation, c)}
        self._steered = np.array([not strong.isdisjoint(rate.symbols) for rate in equation.drift])

    def __call__(self, lattice: Lattice, solve: Solve) -> Tolls:
        if not (self._equation.model.constraints or any("wall" in pair for pair in lattice.ends)):
            return Tolls(np.zeros(len(lattice.counts)), 0)
        # Refining and widening keep the prices, so that they show only their own effect.
        if not any(_halved(spacing / lattice.spacing) for spacing, _ in self._known):
            self._known.append((lattice.spacing, self._searched(lattice, solve)))
        spacing, tolls = next(known for known in self._known if _halved(known[0] / lattice.spacing))
        finer = spacing[0] / lattice.spacing[0]
        return self._held(Tolls(tolls.walls * math.sqrt(finer), tolls.trespass))

    def cell_worth(self, lattice: Lattice, solve: Solve) -> float:
        """What moving the requirements' edges by one cell is worth, as measured on a coarser grid."""
        coarse = lattice.with_cells(lattice.cells // _COARSER)
        tolls = self(coarse, solve)
        kept, eased = (self._cost(coarse, solve(coarse, tolls._replace(grace=cells))) for cells in (0, 1))
        return abs(kept - eased) / _COARSER

    def _cost(self, lattice: Lattice, tables: Tables) -> float:
        """From the start."""
        from scipy.ndimage import map_coordinates

        if tables.average is not None:
            return tables.average
        first = starts(self._equation.model, 64, np.random.default_rng(0))
        places = ((first - lattice.lower) / lattice.spacing).T
        return float(map_coordinates(tables.values[0], places, order=1, mode="nearest").mean())

    def _held(self, tolls: Tolls) -> Tolls:
        walls = np.where(self._steered, _STEERED * np.maximum(tolls.walls, 1), tolls.walls)
        return tolls._replace(walls=walls)

    def _searched(self, lattice: Lattice, solve: Solve) -> Tolls:
        """Too low a toll is paid, and too high a one blurs into the paths that only come near. So it starts
        from the scale of the values, and is raised until the cost from the start levels off."""
        equation, model = self._equation, self._equation.model
        coarse = lattice.with_cells(np.minimum(lattice.cells, _COARSE))
        values = solve(coarse, Tolls(0 * coarse.spacing, 0)).values
        scale = (np.ptp(values) or np.abs(values).max() or 1) if np.isfinite(values).all() else 1
        horizon = float(model.value(model.time.end - model.time.start))
        pace = (equation.discount or 1) if model.endless else 1 / horizon
        walls = scale / np.sqrt((lattice.upper - lattice.lower) * lattice.spacing)
        ladder = [Tolls(walls * _RAISE**k, scale * pace * _RAISE**k) for k in range(-1, _MOST_RAISES)]
        costs: list[float] = []
        for tolls in ladder:
            costs.append(self._cost(coarse, solve(coarse, self._held(tolls))))
            if len(costs) >= 3:
                before, last = np.diff(costs[-3:])
                if not last > max(before, _UNFELT * abs(costs[-1])):
                    break
        # A wall's own slopes are not held to second order, and it does better one rung lower.
        return Tolls(ladder[len(costs) - 2].walls, tolls.trespass)


def _halved(ratios: Array) -> bool:
    return bool(np.allclose(ratios, 2 ** max(0, np.round(np.log2(ratios[0]))), rtol=1e-9))
