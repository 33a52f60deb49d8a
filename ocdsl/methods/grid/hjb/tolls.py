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

_COARSE = 24
_STEERED = 10  # times the toll, on a state that an unbounded control drives
_RAISE, _MOST_RAISES = 4, 6
_UNFELT = 1e-4  # a rise, as a share of the cost


class Tolls(NamedTuple):
    walls: Array  # by axis: for a unit of distance that a wall has to hold back
    trespass: float  # for a unit of time, one cell deep in what a `require` forbids


class Pricing:
    def __init__(self, equation: Equation) -> None:
        self._equation = equation
        self._known: list[tuple[Array, Tolls]] = []  # each at that spacing
        # An unbounded control can hold a state that it drives, and would gain without limit from a free wall.
        strong = {c.symbol for c in equation.real if unbounded(equation, c)}
        self._steered = np.array([not strong.isdisjoint(rate.symbols) for rate in equation.drift])

    def __call__(self, lattice: Lattice, solve: Callable[[Lattice, Tolls], Tables]) -> Tolls:
        if not (self._equation.model.constraints or any("wall" in pair for pair in lattice.ends)):
            return Tolls(np.zeros(len(lattice.counts)), 0)
        # Refining and widening keep the prices, so that they show only their own effect.
        if not any(_halved(spacing / lattice.spacing) for spacing, _ in self._known):
            self._known.append((lattice.spacing, self._searched(lattice, solve)))
        spacing, tolls = next(known for known in self._known if _halved(known[0] / lattice.spacing))
        finer = spacing[0] / lattice.spacing[0]
        return self._held(Tolls(tolls.walls * math.sqrt(finer), tolls.trespass))

    def _held(self, tolls: Tolls) -> Tolls:
        walls = np.where(self._steered, _STEERED * np.maximum(tolls.walls, 1), tolls.walls)
        return tolls._replace(walls=walls)

    def _searched(self, lattice: Lattice, solve: Callable[[Lattice, Tolls], Tables]) -> Tolls:
        """Too low a toll is paid, and too high a one blurs into the paths that only come near. So it starts
        from the scale of the values, and is raised until the cost from the start levels off."""
        from scipy.ndimage import map_coordinates

        equation, model = self._equation, self._equation.model
        coarse = lattice.with_cells(np.minimum(lattice.cells, _COARSE))
        places = ((starts(model, 64, np.random.default_rng(0)) - coarse.lower) / coarse.spacing).T
        values = solve(coarse, Tolls(0 * coarse.spacing, 0)).values
        scale = (np.ptp(values) or np.abs(values).max() or 1) if np.isfinite(values).all() else 1
        horizon = float(model.value(model.time.end - model.time.start))
        pace = (equation.discount or 1) if model.endless else 1 / horizon
        walls = scale / np.sqrt((lattice.upper - lattice.lower) * lattice.spacing)
        ladder = [Tolls(walls * _RAISE**k, scale * pace * _RAISE**k) for k in range(-1, _MOST_RAISES)]
        costs: list[float] = []
        for tolls in ladder:
            tables = solve(coarse, self._held(tolls))
            started = map_coordinates(tables.values[0], places, order=1, mode="nearest")
            costs.append(float(started.mean()) if tables.average is None else tables.average)
            if len(costs) >= 3:
                before, last = np.diff(costs[-3:])
                if not last > max(before, _UNFELT * abs(costs[-1])):
                    break
        # A wall's own slopes are not held to second order, and it does better one rung lower.
        return Tolls(ladder[len(costs) - 2].walls, tolls.trespass)


def _halved(ratios: Array) -> bool:
    return bool(np.allclose(ratios, 2 ** max(0, np.round(np.log2(ratios[0]))), rtol=1e-9))
