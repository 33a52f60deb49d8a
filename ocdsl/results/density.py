"""A density of the state over time, or a solution of the backward equation, on a grid."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import destination, plain, write_atomically, write_json
from ocdsl.results.report import Reported

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = {
    "uncontrolled": "the density of the state with no control",
    "controlled": "the density of the state under the policy",
    "killed": "the normalised density of the paths that survive killing at the rate V/λ",
    "desirability": "ψ = exp(-J/λ), the mean weight of the paths from each state",
    "arrival": "the chance, from each state, of meeting the end condition (a density, if that is exact)",
    "expectation": "the mean of the objective's final term, from each state",
    "return": "the density, from each state, of ending where the problem starts",
}


@dataclass(frozen=True, eq=False, repr=False)
class Density(Reported):
    """A backward solution is no distribution, so it has no mass, moments or drift."""

    kind: str  # a key of KINDS
    t: Array
    axes: Mapping[str, Array]  # by each state element's name
    values: Array  # at (time, *point)
    mass: Array | None = None  # the share of the paths that is left, or their mean weight
    mean: Array | None = None  # at (time, state), of the paths that are left
    sd: Array | None = None
    backward_drift: Array | None = None  # at (time, *point, state); NaN where the density is zero
    error: float = 0.0  # of the values at the time that is reached last, as a share of their sum

    @property
    def backward(self) -> bool:
        return self.mass is None

    @property
    def mode(self) -> Array:
        """Where the values peak, at (time, state)."""
        peaks = np.unravel_index(self.values.reshape(len(self.t), -1).argmax(axis=1), self.values.shape[1:])
        return np.column_stack([axis[peak] for axis, peak in zip(self.axes.values(), peaks, strict=True)])

    def distance(self, coarser: Density) -> float:
        """From a solution on a coarser grid of the same box, in the sense of `error`."""
        from scipy.interpolate import CubicSpline

        last = 0 if self.backward else -1
        mine, theirs = self.values[last], coarser.values[last]
        for k, (fine, coarse) in enumerate(zip(self.axes.values(), coarser.axes.values(), strict=True)):
            mine = CubicSpline(fine, mine, axis=k)(coarse)
        return float(abs(mine - theirs).sum() / (abs(mine).sum() or 1))

    def __repr__(self) -> str:
        return f"<Density: {self.kind}, on {self._size} points, error {self.error:.2g}>"

    def __str__(self) -> str:
        from ocdsl.results.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ocdsl.results.notebook import display

        return display(self)

    @property
    def _size(self) -> str:
        return " × ".join(map(str, self.values.shape[1:]))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is not finite is null."""
        content: dict[str, Any] = plain(vars(self) | {"mode": self.mode})
        return content

    def save(self, path: str | PathLike[str]) -> None:
        """Write `.json`, `.npz`, or `.csv` with one row for each time and point."""
        writers = {".json": self._write_json, ".csv": self._write_csv, ".npz": self._write_npz}
        target = destination(path, writers)
        write_atomically(target, writers[target.suffix.lower()])

    def _write_json(self, file: IO[bytes]) -> None:
        write_json(self.to_dict(), file)

    def _write_npz(self, file: IO[bytes]) -> None:
        arrays = {key: value for key, value in vars(self).items() if key != "axes" and value is not None}
        arrays |= {f"axes/{name}": axis for name, axis in self.axes.items()}
        np.savez_compressed(file, allow_pickle=False, **arrays)

    def _write_csv(self, file: IO[bytes]) -> None:
        grids = np.meshgrid(self.t, *self.axes.values(), indexing="ij")
        text = io.StringIO()
        rows = np.column_stack([grid.ravel() for grid in (*grids, self.values)]).tolist()
        csv.writer(text).writerows([["t", *self.axes, "value"], *rows])
        file.write(text.getvalue().encode())

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """A map over time and curves, for one state; maps of the first two at four times for more.

        A density is integrated over further states, and a backward solution is cut through their middle.
        """
        from ocdsl.results.plots.densities import plot

        return plot(self, path)
