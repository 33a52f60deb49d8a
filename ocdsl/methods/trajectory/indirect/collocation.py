"""The boundary-value problem on one mesh, and Newton's method for it.

Some conditions follow from others, and some multipliers are not unique. So each step is a least-squares one.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.indirect.extremal import DEGREE, DIFFERENCES, Extremal, Piece, interpolation
from ocdsl.methods.trajectory.indirect.least_squares import condensed, least_squares
from ocdsl.methods.trajectory.nlp import Element, Entries, at_rows
from ocdsl.model.expr import Array

_ENDS = np.array([0.0, 1.0])


@dataclass(frozen=True)
class Outcome:
    extremal: Extremal
    residual: float  # the largest, relative to the size of its equation's terms
    boundary_residual: float
    iterations: int


class Collocation:
    """The residuals are `linear` @ v, plus the outputs of elements whose inputs are linear in v."""

    def __init__(self, start: Extremal) -> None:
        self.start, self.system = start, start.boundary.system
        self._values: list[Array] = []
        self._scales: list[Array] = []
        self._soft: list[Integers] = []  # rows that the duals cannot meet exactly by themselves
        self._singular: list[Integers] = []
        self._blocks: list[tuple[Integers, Integers, Integers]] = []  # what `condensed` takes, for each arc
        self._size = self._height = 0
        self._linear, self._ends, self._end_count = Entries(), Entries(), 0
        self._uses: list[tuple[Element, int, Entries, Integers]] = []
        self._places = [self._add_piece(piece) for piece in start.pieces]
        self._add_boundary()
        self.values, self.scale = np.concatenate(self._values), np.concatenate(self._scales)
        self.linear = self._matrix(self._linear, self._height)
        self.uses = [
            (element, self._matrix(gather, count * element.inputs.numel()), rows)
            for element, count, gather, rows in self._uses
        ]

    def _matrix(self, entries: Entries, height: int) -> sparse.csr_array:
        rows, columns, values = entries.arrays()
        return sparse.csr_array((values, (rows, columns)), shape=(height, self._size))

    def _unknowns(self, values: Array, scale: Array | float) -> Integers:
        self._values.append(values.ravel())
        self._scales.append(np.broadcast_to(scale, values.shape).ravel())
        self._size += values.size
        return np.arange(self._size - values.size, self._size).reshape(values.shape)

    def _rows(self, *shape: int) -> Integers:
        first, self._height = self._height, self._height + int(np.prod(shape))
        return np.arange(first, self._height).reshape(shape)

    def _add_piece(self, piece: Piece) -> tuple[Integers, Integers, Integers]:
        system, count = self.system, len(piece.y)
        y = self._unknowns(piece.y, system.y_scale)
        w = self._unknowns(piece.w, system.w_scale(piece.regime))
        # Each interval has a copy of the duration, which keeps the matrix banded.
        duration = self._unknowns(np.full(count, piece.duration), system.scales.time)
        copies = self._rows(count - 1)
        self._linear.add(copies, duration[1:]).add(copies, duration[:-1], -1.0)
        ny, width = y.shape[2], y.shape[2] + w.shape[2]

        inputs = np.arange(count * DEGREE * (width + 1)).reshape(count, DEGREE, -1)
        gather = Entries().add(inputs[..., :ny], y[:, 1:]).add(inputs[..., ny:-1], w)
        gather.add(inputs[..., -1], duration[:, None], np.diff(piece.edges)[:, None])
        rows = np.pad(self._rows(count, DEGREE, width), ((0, 0), (0, 0), (0, 1)), constant_values=-1)
        rows[0, DEGREE // 2, -1] = self._rows()  # P·X′ is constant, so it is set to zero once
        causes = np.repeat(np.column_stack([y[:, 0], duration]), DEGREE * width, axis=0)
        self._blocks.append((rows[..., :-1].ravel(), np.concatenate([y[:, 1:], w], axis=2).ravel(), causes))
        self._soft.append(rows[..., ny:].ravel())
        self._singular.append(rows[..., ny:][..., list(piece.regime.singular)].ravel())
        self._uses.append((piece.regime.node, count * DEGREE, gather, rows.reshape(count * DEGREE, -1)))
        self._linear.add(rows[:, :, None, :ny], y[:, None], -DIFFERENCES[:, :, None])
        links = self._rows(count - 1, 1, ny)
        self._linear.add(links, y[:-1], interpolation(DEGREE + 1, _ENDS)[1, :, None]).add(
            links, y[1:, :1], -1.0
        )

        for side, interval in enumerate((0, -1)):
            for part in (y[interval], w[interval]):
                weights = interpolation(len(part), _ENDS)[side, :, None]
                self._ends.add(self._end_count + np.arange(part.shape[1]), part, weights)
                self._end_count += part.shape[1]
        return y, w, duration

    def _add_boundary(self) -> None:
        boundary = self.start.boundary
        points = self._matrix(self._ends, self._end_count) @ np.concatenate(self._values)
        slopes = boundary.slopes(points[None])[0]
        scale = self.system.price / np.where(slopes > 0, slopes, 1)
        self._multipliers = self._unknowns(self.start.multipliers, scale)
        self._ends.add(self._end_count + np.arange(boundary.count), self._multipliers)
        self._boundary_rows = self._rows(1, boundary.element.outputs.numel())
        self._soft.append(self._boundary_rows[0, boundary.first_junction :])
        self._uses.append((boundary.element, 1, self._ends, self._boundary_rows))

    def residuals(self, values: Array) -> Array:
        total = np.append(self.linear @ values, 0)  # the last takes the outputs that are not used
        for element, gather, rows in self.uses:
            total[rows] += element((gather @ values).reshape(len(rows), -1))
        return total[:-1]

    def jacobian(self, values: Array) -> tuple[sparse.csr_array, Array]:
        """In scaled unknowns, with rows of length one; and the factors that made them so."""
        total = self.linear
        for element, gather, rows in self.uses:
            inputs = (gather @ values).reshape(len(rows), -1)
            outputs, columns = element.entries
            slopes, used = at_rows(element.jacobian, inputs)[0], rows[:, outputs] >= 0
            places = rows[:, outputs][used], (columns + inputs.shape[1] * np.arange(len(rows))[:, None])[used]
            entries = np.nan_to_num(slopes[used], posinf=0, neginf=0)
            total = total + sparse.csr_array((entries, places), shape=(self._height, inputs.size)) @ gather
        total = total @ sparse.diags_array(self.scale)
        lengths = np.sqrt(total.power(2).sum(axis=1))
        factors = 1 / np.where(lengths > 0, lengths, 1)
        return sparse.csr_array(sparse.diags_array(factors) @ total), factors

    def fit_duals(self) -> None:
        """Given the states and the controls, all else enters linearly, so one step finds it."""
        system, free = self.system, np.ones(self._size, bool)
        for y, w, duration in self._places:
            for part in (y[..., : system.q.start], y[..., system.q.stop : system.n], duration):
                free[part] = False
            free[w[..., : system.problem.nu]] = False
        generic = np.where(
            free, self.scale, self.values
        )  # costates of zero would leave out terms of the rows
        matrix, factors = self.jacobian(generic)
        weights = np.ones(self._height + 1)
        weights[np.concatenate(self._soft)] = 1e-3
        weights[np.concatenate(self._singular)] = 0  # the start's singular controls are too rough to count
        matrix = sparse.diags_array(weights[:-1]) @ matrix[:, np.flatnonzero(free)]
        step = least_squares(matrix)(weights[:-1] * factors * self.residuals(self.values))
        self.values[free] -= self.scale[free] * step

    def solve(self, iterations: int) -> Outcome:
        """A step is halved until the next one would be shorter, or the residuals fall."""
        values, residuals, count = self.values, self.residuals(self.values), 0
        blocks = [np.concatenate(parts) for parts in zip(*self._blocks, strict=True)]
        while count < iterations:
            count += 1
            matrix, factors = self.jacobian(values)
            if not np.isfinite(residuals).all():
                break
            inverse = condensed(matrix, *blocks)
            step = inverse(factors * residuals)
            length, height = np.linalg.norm(step), np.linalg.norm(factors * residuals)
            for damping in 0.5 ** np.arange(10) / max(1, abs(step).max()):
                trial = values - damping * self.scale * step
                found = self.residuals(trial)
                rest = inverse(factors * found)
                shorter = np.linalg.norm(rest) < (1 - damping / 2) * length
                if shorter or np.linalg.norm(factors * found) < (1 - damping / 2) * height:
                    break
            else:
                break
            values, residuals = trial, found
            if abs(rest).max() < 1e-9:
                values = values - self.scale * rest
                residuals = self.residuals(values)
                break
            # On a coarse mesh the conditions that follow from others do so only nearly.
            left = np.linalg.norm(factors * found)
            if left < 1e-14 or (left < 1e-4 and abs(left - height) < 1e-3 * height):
                break
        errors = np.nan_to_num(abs(factors * residuals), nan=np.inf)
        return Outcome(self.extremal(values), errors.max(), errors[self._boundary_rows].max(), count)

    def extremal(self, values: Array) -> Extremal:
        pieces = [
            replace(piece, y=values[y], w=values[w], duration=float(values[duration[0]]))
            for piece, (y, w, duration) in zip(self.start.pieces, self._places, strict=True)
        ]
        return replace(self.start, pieces=pieces, multipliers=values[self._multipliers])
