"""The form of a controller: inputs, tanh layers, and a last linear one with weights for each slot.

A slot is an interval of time and a cell of the state. With no tanh layers the controller is linear in its
inputs; a table and a schedule have only the input 1.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, get, index, indices, reduce, stack, symbol, tabulate
from ocdsl.model.model import Model
from ocdsl.results.formulas import Formula, panel, position

Params = Mapping[Expr, Array]


@dataclass(frozen=True, eq=False)
class Form:
    model: Model
    name: str
    basis: Sequence[Expr]  # scalars; the first is 1 if there are tanh layers
    intervals: int = 1
    hidden: tuple[int, ...] = ()  # the widths of the tanh layers
    points: int = 1  # cells on each axis of the state

    @property
    def cells(self) -> int:
        return int(self.points ** size(self.model.x))

    @cached_property
    def weights(self) -> list[Expr]:
        """By slot, input and output. Each layer after the first has 1 as its first input."""
        widths = [len(self.basis) - 1, *self.hidden, size(self.model.u)]
        slots = self.intervals * self.cells
        return [
            symbol(f"weights {n}", "param", (slots, 1 + inputs, outputs))
            for n, (inputs, outputs) in enumerate(pairwise(widths))
        ]

    @cached_property
    def edges(self) -> Expr:
        return symbol("interval edges", "param", (self.intervals + 1,))

    @cached_property
    def frame(self) -> list[Expr]:
        """The origins and units of a table's states, or of a network's inputs."""
        count = len(self.basis) if self.hidden else size(self.model.x)
        return [symbol(f"frame {name}", "param", (count,)) for name in ("origins", "units")]

    @cached_property
    def inputs(self) -> Expr:
        raw = stack(self.basis, (len(self.basis),))
        return (raw - self.frame[0]) / self.frame[1] if self.hidden else raw

    @cached_property
    def cell(self) -> Expr:
        """From 0. The outer cells reach on outwards."""
        cell = ZERO
        for axis, x in enumerate(self._coordinates() if self.cells > 1 else (), 1):
            place = apply("floor", (x - get(self.frame[0], axis)) / get(self.frame[1], axis))
            cell = cell * self.points + apply("min", apply("max", place, 0), self.points - 1)
        return cell

    @cached_property
    def controls(self) -> list[Expr]:
        interval = panel(self.model.time.symbol, self.edges) if self.intervals > 1 else ONE
        slot, values = (interval - 1) * self.cells + self.cell + 1, stack(self.basis, (len(self.basis),))
        for n, weights in enumerate(self.weights):
            i, j = index(1, values.size), index(1, weights.shape[2])
            weight = get(weights, slot, i + 1 if n else i, j)
            if n == 0 and self.hidden:
                # With the frame in the weights, the origins' part is computed once, before a launch.
                weight /= get(self.frame[1], i)
                bias = -reduce("sum", [i], get(self.frame[0], i) * weight)
            else:
                bias = get(weights, slot, 1, j) if n else ZERO
            total = bias + reduce("sum", [i], get(values, i) * weight)
            values = tabulate([j], apply("tanh", total) if n < len(self.hidden) else total)
        return parted(values, self.model.u)

    def policy(self, params: Params) -> Formula:
        return Formula.of(self.controls, self.model.time.symbol, self.model.x, params)

    def blank(self) -> dict[Expr, Array]:
        """Params for which the control is zero."""
        params = {weights: np.zeros(weights.shape) for weights in self.weights}
        origins, units = self.frame
        frame = {origins: np.zeros(origins.shape), units: np.ones(units.shape)}
        return params | frame | {self.edges: np.arange(self.intervals + 1.0)}

    def initial(self, times: Array, states: Array, rng: np.random.Generator) -> dict[Expr, Array]:
        """Params to learn from, for paths that come near these points. The control is still zero."""
        params = {}
        if self.hidden:
            at = self.model.at({self.model.time.symbol: times, **unflatten(self.model.x, states)})
            low, high = _bulk(flatten(at, self.basis), 0.02)
            origins, units = np.append(0, (low + high)[1:] / 2), np.append(1, (high - low)[1:] / 2)
            params = dict(zip(self.frame, (origins, units), strict=True))
            params |= {w: rng.standard_normal(w.shape) / math.sqrt(w.shape[1]) for w in self.weights[:-1]}
        elif self.cells > 1:
            low, high = self._box(states)
            params = dict(zip(self.frame, (low, (high - low) / self.points), strict=True))
        return params

    def _coordinates(self) -> list[Expr]:
        """A periodic state is wrapped, because a policy may be asked about any turn."""
        wrapped = [
            s.set.lower + apply("mod", s.symbol - s.set.lower, s.set.upper - s.set.lower)
            if s.boundary == "periodic"
            else s.symbol
            for s in self.model.states
        ]
        return [entry for x in wrapped for entry in entries(x)]

    def _box(self, states: Array) -> Array:
        """The file's `domain`, or else where the paths go, within the states' bounds."""
        model, (low, high) = self.model, _bulk(states, 0.002)
        box = np.array([low - (high - low) / 4, high + (high - low) / 4])
        bounds = np.array(
            [flatten(model.value, [getattr(s.set, end) for s in model.states]) for end in ("lower", "upper")]
        )
        periodic = np.repeat([s.boundary == "periodic" for s in model.states], [x.size for x in model.x])
        box = np.where(periodic, bounds, box.clip(*bounds))
        for x, places in unflatten(model.x, np.arange(size(model.x))).items():
            if x in model.domains:
                given = np.array([model.value(end).ravel() for end in model.domains[x]])
                columns = places.ravel().astype(int)
                box[:, columns] = np.where(np.isnan(given), box[:, columns], given)
        return box


def parted(flat: Expr, like: Sequence[Expr]) -> list[Expr]:
    """A vector cut into these shapes."""
    parts, offset = [], 0
    for part in like:
        over = indices(part.shape)
        parts.append(tabulate(over, get(flat, position(over, offset))))
        offset += part.size
    return parts


def _bulk(values: Array, tail: float) -> Array:
    """The range of each column without its tails. It is never empty."""
    finite = values[np.isfinite(values).all(axis=1)]
    low, high = (
        np.quantile(finite, (tail, 1 - tail), axis=0) if len(finite) else np.zeros((2, values.shape[1]))
    )
    idle = high - low <= 1e-9 * abs(high)
    return np.array([low - idle, high + idle])
