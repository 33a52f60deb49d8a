"""The HJB equation of one model, on one lattice after another."""

from functools import partial

import numpy as np

from ocdsl.methods.grid.hjb.equation import equation
from ocdsl.methods.grid.hjb.exits import continue_controls
from ocdsl.methods.grid.hjb.marching import march
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.methods.grid.hjb.tolls import Pricing, Tolls
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.model.model import Model


class Solver:
    def __init__(self, model: Model, threads: int | None, progress: Progress) -> None:
        self._equation, self._threads, self._progress = equation(model), threads, progress
        self._last: tuple[Lattice, Array] | None = None
        self._times = np.zeros(0)
        self._pricing = Pricing(self._equation)

    def __call__(self, lattice: Lattice, times: Array) -> Tables:
        tolls = self._pricing(lattice, partial(self._solved, times))
        tables = self._solved(times, lattice, tolls)
        continue_controls(self._equation, lattice, tables.controls)
        self._last = lattice, tables.values[0].copy()
        self._times = times
        return tables

    def obstacle_error(self) -> float:
        """Of the last lattice. An obstacle's edge can snap to the same point on several in a row, so their
        changes do not show it."""
        if not (self._equation.forbidding and self._last):
            return 0.0
        with np.errstate(all="ignore"):
            return self._pricing.cell_worth(self._last[0], partial(self._solved, self._times))

    def _solved(self, times: Array, lattice: Lattice, tolls: Tolls) -> Tables:
        scheme = Scheme(self._equation, lattice, tolls, self._threads)
        if not self._equation.model.endless:
            return march(scheme, times, self._progress)
        from ocdsl.methods.grid.hjb.stationary import settle  # SciPy is slow to import

        return settle(scheme, self._guess(lattice), times, self._progress)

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
