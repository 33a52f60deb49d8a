"""Feedback laws and values, as arrays that can be saved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, get, index, indices, reduce, tabulate, where
from ocdsl.results import formulas
from ocdsl.results.solution import StateFunction


def lagrange(nodes: Array, points: Array) -> Array:
    """The weights, one row a point, that interpolate values at the nodes by a polynomial."""
    same = np.eye(len(nodes), dtype=bool)
    ratios = (points[:, None, None] - nodes) / np.where(same, 1, nodes[:, None] - nodes)
    weights: Array = np.where(same, 1, ratios).prod(axis=-1)
    return weights


@dataclass(frozen=True, eq=False)
class Schedule:
    """A matrix that is a polynomial in time on each panel, and acts on `(x - centre, 1)`.

    A time on an edge belongs to the later panel. With one node, the matrix is constant on each panel.
    """

    edges: Array  # rising; the last may be infinite
    nodes: Array  # fractions of a panel
    matrices: Array  # at (panel, node)
    centre: Array

    def panels(self, t: Array) -> Iterator[tuple[int, NDArray[np.intp], Array]]:
        """Each panel that holds some of these times, with their positions in `t` and their weights."""
        first, last = self.edges[0], self.edges[-1]
        slack = 1e-12 * max(abs(first), abs(last) if np.isfinite(last) else 0)
        if (outside := ~((first - slack <= t) & (t <= last + slack))).any():
            raise ProblemError(f"t = {t[outside][0]:g} is outside the times covered, {first:g} to {last:g}")
        which = np.searchsorted(self.edges[1:-1], t, side="right")
        order = np.argsort(which, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(which[order])) + 1) if len(t) else ():
            panel = int(which[rows[0]])
            left, width = self.edges[panel], self.edges[panel + 1] - self.edges[panel]
            fractions = (t[rows] - left) / width if 0 < width < np.inf else np.ones(len(rows))
            yield panel, rows, lagrange(self.nodes, fractions)

    def until(self, time: float) -> Self:
        """Without the later times."""
        panel = int(np.searchsorted(self.edges[1:-1], time, side="right"))
        left, right = self.edges[panel : panel + 2]
        weights = lagrange(self.nodes, self.nodes * (time - left) / (right - left))
        matrices = np.concatenate([self.matrices[:panel], [np.tensordot(weights, self.matrices[panel], 1)]])
        return replace(self, edges=np.append(self.edges[: panel + 1], time), matrices=matrices)

    def lifted(self, x: Array) -> Array:
        return np.column_stack([x - self.centre, np.ones(len(x))])

    def applied(self, t: Array, z: Array) -> Array:
        result = np.zeros((len(t), self.matrices.shape[2]))
        for panel, rows, weights in self.panels(t):
            for weight, matrix in zip(weights.T, self.matrices[panel], strict=True):
                result[rows] += weight[:, None] * (z[rows] @ matrix.T)
        return result


class _Graph:
    """A schedule's arrays as params, and their polynomials as formulas in time."""

    def __init__(self, schedule: Schedule, time: Expr, **more: Array) -> None:
        self.named, self.params = formulas.as_params(
            "policy", edges=schedule.edges, nodes=schedule.nodes, matrices=schedule.matrices, **more
        )
        edges, self._panel = self.named["edges"], formulas.panel(time, self.named["edges"])
        left, width = get(edges, self._panel), get(edges, self._panel + 1) - get(edges, self._panel)
        proper = apply("and", apply("lt", 0, width), apply("lt", width, INF))
        s = where(proper, apply("min", (time - left) / width, ONE), ONE)
        nodes = [get(self.named["nodes"], k + 1) for k in range(len(schedule.nodes))]
        self._weights = [
            combine("mul", [ONE, *((s - b) / (a - b) for b in nodes if b is not a)]) for a in nodes
        ]

    def entry(self, name: str, *at: Expr | int) -> Expr:
        parts = (w * get(self.named[name], self._panel, k, *at) for k, w in enumerate(self._weights, 1))
        return apply("add", *parts)

    def product(self, row: Expr, states: Sequence[Expr], origin: Callable[[Expr], Expr]) -> Expr:
        """A row of the matrix, times the flat state less the origin's entry at each position."""
        total, offset = ZERO, 0
        for x in states:
            over = indices(x.shape)
            at = formulas.position(over, offset)
            total += reduce("sum", over, self.entry("matrices", row, at) * (get(x, *over) - origin(at)))
            offset += x.size
        return total


@dataclass(frozen=True, eq=False)
class AffineFeedback(Schedule, StateFunction):
    kind: ClassVar[str] = "affine_feedback"

    def __call__(self, t: Array, x: Array) -> Array:
        return self.applied(t, self.lifted(x))

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
        graph, row = _Graph(self, time, centre=self.centre), index(1, self.matrices.shape[2])
        gain = graph.product(row, states, lambda at: get(graph.named["centre"], at))
        return [tabulate([row], gain + graph.entry("matrices", row, len(self.centre) + 1))], graph.params


@dataclass(frozen=True, eq=False)
class PathFeedback(Schedule, StateFunction):
    """A path's control, plus a gain on the departure from its state, cut off at the bounds."""

    kind: ClassVar[str] = "path_feedback"
    path: Array  # at (panel, node), the states and the controls as a column
    lower: Array
    upper: Array
    obstacle: str  # why some gains are NaN

    def __call__(self, t: Array, x: Array) -> Array:
        on_path = replace(self, matrices=self.path).applied(t, np.ones((len(t), 1)))
        count = x.shape[1]
        correction = self.applied(t, x - on_path[:, :count])
        if self.obstacle and np.isnan(correction[np.isfinite(x).all(axis=1)]).any():
            raise ProblemError(f"{self.obstacle}. A controller, which plans anew, needs no gain")
        return np.clip(on_path[:, count:] + correction, self.lower, self.upper)

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
        graph = _Graph(self, time, path=self.path[..., 0], lower=self.lower, upper=self.upper)
        row = index(1, len(self.lower))
        control = graph.entry("path", row + len(self.centre))
        control += graph.product(row, states, lambda at: graph.entry("path", at))
        lower, upper = (get(graph.named[end], row) for end in ("lower", "upper"))
        return [tabulate([row], apply("min", apply("max", control, lower), upper))], graph.params


@dataclass(frozen=True, eq=False)
class QuadraticValue(Schedule, StateFunction):
    """The matrix's quadratic form.

    Far from the end of a long discrete horizon only the constant changes, so one panel holds all those
    steps: it has the value at the last of them, and each earlier one adds `step_cost`.
    """

    kind: ClassVar[str] = "quadratic_value"
    step_cost: Array

    def __call__(self, t: Array, x: Array) -> Array:
        z = self.lifted(x)
        value: Array = (self.applied(t, z) * z).sum(axis=1)
        if self.step_cost:
            value += self.step_cost * np.maximum(self.edges[1] - 1 - t, 0)
        return value
