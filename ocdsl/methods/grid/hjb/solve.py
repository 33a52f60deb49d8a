"""The HJB equation of one model, on one lattice after another."""

import numpy as np

from ocdsl.methods.grid.hjb.equation import equation
from ocdsl.methods.grid.hjb.exits import continue_controls
from ocdsl.methods.grid.hjb.jumps import refuse_jump
from ocdsl.methods.grid.hjb.marching import march
from ocdsl.methods.grid.hjb.minimiser import unbounded
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.model.model import Model

_COARSE = 16
_PROHIBITIVE = 1e3


class Solver:
    def __init__(self, model: Model, threads: int | None, progress: Progress) -> None:
        self._equation, self._threads, self._progress = equation(model), threads, progress
        self._last: tuple[Lattice, Array] | None = None
        self._toll = np.full(len(self._equation.states), np.inf)
        # An unbounded control can hold a state that it drives, and would gain without limit from a free wall.
        strong = {c.symbol for c in self._equation.real if unbounded(self._equation, c)}
        self._steered = [not strong.isdisjoint(rate.symbols) for rate in self._equation.drift]

    def __call__(self, lattice: Lattice, times: Array) -> Tables:
        refuse_jump(self._equation, lattice)
        tables = self._solved(lattice, times, self._tolls(lattice, times))
        continue_controls(self._equation, lattice, tables.controls)
        self._last = lattice, tables.values[0].copy()
        return tables

    def _solved(self, lattice: Lattice, times: Array, tolls: Array) -> Tables:
        scheme = Scheme(self._equation, lattice, tolls, self._threads)
        if not self._equation.model.endless:
            return march(scheme, times, self._progress)
        from ocdsl.methods.grid.hjb.stationary import settle  # SciPy is slow to import

        return settle(scheme, self._guess(lattice), times, self._progress)

    def _tolls(self, lattice: Lattice, times: Array) -> Array:
        """A toll above the bound's multiplier enforces it exactly. These grow without limit as the grid is
        refined, from the scale of the values when the walls are free."""
        free = np.zeros(len(lattice.counts))
        if not any("wall" in pair for pair in lattice.ends):
            return free
        values = self._solved(lattice.with_cells(np.minimum(lattice.cells, _COARSE)), times, free).values
        scale = (np.ptp(values) or np.abs(values).max() or 1) if np.isfinite(values).all() else 1
        # A wider grid has steeper values far away, which must not change the answer.
        self._toll = np.minimum(self._toll, scale / np.sqrt(lattice.upper - lattice.lower))
        tolls = self._toll / np.sqrt(lattice.spacing)
        return np.asarray(np.where(self._steered, _PROHIBITIVE * np.maximum(tolls, 1), tolls))

    def _guess(self, lattice: Lattice) -> Array | None:
        """The last values, if they are of the same box."""
        from scipy.ndimage import map_coordinates

        if self._last is None or not np.isfinite(self._last[1]).all():
            return None
        old, values = self._last
        if (old.lower != lattice.lower).any() or (old.upper != lattice.upper).any():
            return None
        places = ((lattice.points - old.lower) / old.spacing).T
        guess: Array = map_coordinates(values, places, order=1, mode="grid-wrap")
        return guess
