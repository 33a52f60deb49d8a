"""Evenly spaced points in a box of states."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ocdsl.model.expr import Array

# At an `open` end only the grid ends. A `wall` is a state's bound.
End = Literal["open", "wall", "reflecting", "periodic"]


@dataclass(frozen=True, eq=False)
class Lattice:
    """A periodic axis leaves out its upper end."""

    lower: Array
    upper: Array
    counts: tuple[int, ...]
    ends: tuple[tuple[End, End], ...]

    @cached_property
    def periodic(self) -> np.typing.NDArray[np.bool_]:
        return np.array([first == "periodic" for first, _ in self.ends])

    @cached_property
    def cells(self) -> np.typing.NDArray[np.intp]:
        return np.asarray(np.array(self.counts) - ~self.periodic)

    @cached_property
    def spacing(self) -> Array:
        return (self.upper - self.lower) / self.cells

    @cached_property
    def axes(self) -> list[Array]:
        parts = zip(self.lower, self.upper, self.counts, self.periodic, strict=True)
        return [np.linspace(a, b, count, endpoint=not wraps) for a, b, count, wraps in parts]

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def points(self) -> Array:
        """One row a point, with the last axis moving fastest."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(self.size, -1)

    def with_cells(self, cells: np.typing.ArrayLike) -> Self:
        counts = np.broadcast_to(cells, len(self.counts)) + ~self.periodic
        return replace(self, counts=tuple(counts.tolist()))

    def refined(self) -> Self:
        return self.with_cells(2 * self.cells)

    def widened(self, least: Array, greatest: Array) -> Self:
        """With a quarter more cells at each open end, as far as these limits leave room."""
        room = np.floor(np.array([self.lower - least, greatest - self.upper]) / self.spacing - 1e-9)
        is_open = np.array(self.ends).T == "open"
        below, above = (np.clip(room, 0, -(-self.cells // 4)) * is_open).astype(np.intp)
        wider = replace(
            self, lower=self.lower - below * self.spacing, upper=self.upper + above * self.spacing
        )
        return wider.with_cells(self.cells + below + above)
