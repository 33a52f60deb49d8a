"""Where the real states end: at their bounds, or at 0 if nothing beyond it has a finite cost."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.methods.discrete.gridded.grid import Chart
from ocdsl.methods.discrete.gridded.search import Search
from ocdsl.methods.discrete.gridded.solver import Solver
from ocdsl.methods.discrete.gridded.step import Step
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import apply

_ASIDE = (0, -0.5, 2, 10, -10)  # how far the other states are moved, in their own sizes
_MOST_LAYERS, _MOST_TIMES, _ORDER = 8, 100, 2


@dataclass(frozen=True)
class Edges:
    limits: Array  # the lower and the upper ones, as two rows
    chart: Chart  # with a pole at each limit where the cost is infinite, as for a logarithm of wealth
    fences: list[Expr]  # that say the same to a step


def edges(solver: Solver, starts: Array, scales: Array) -> Edges:
    """`starts` holds real states, as columns."""
    stage, probe = solver.stage, _Probe(solver, starts, scales)
    limits, poles = stage.bounds[:, stage.real], np.outer([-np.inf, np.inf], np.ones(len(stage.reals)))
    fences: list[Expr] = []
    free = [k for k, s in enumerate(s for s in stage.owners if s.set.real) if not s.boundary]
    for k, side in itertools.product(free, (0, 1)):
        inwards, bound = 1 - 2 * side, float(limits[side, k])
        edge = 0.0 if inwards * bound < 0 and (inwards * starts[k] > 0).all() else bound
        for place in dict.fromkeys([edge, bound]):
            if not (math.isfinite(place) and (inwards * (starts[k] - place) > 0).all()):
                continue
            strict, loose = (apply(op, *(place, stage.reals[k])[::inwards]) for op in ("lt", "le"))
            beyond = (
                np.clip(-starts[k].mean() * np.array([1e-4, 1e-2, 1]), *limits[:, k])
                if place != bound
                else []
            )
            if probe.lost(k, [place], strict) and (probe.lost(k, beyond, strict) or probe.flips(k, beyond)):
                limits[side, k] = poles[side, k] = place
                fences.append(strict)
                break
            if len(beyond) and probe.lost(k, beyond, loose):
                limits[side, k] = place
                fences.append(loose)
                break
    return Edges(limits, Chart(poles), fences)


class _Probe:
    """Single steps, from states with chosen values along one axis and a few along the others."""

    def __init__(self, solver: Solver, starts: Array, scales: Array) -> None:
        self._solver, self._stage, self._scales, centre = solver, solver.stage, scales, starts.mean(axis=1)
        moved = centre + np.outer(_ASIDE if len(centre) > 1 else 0, np.where(centre, abs(centre), 1))
        self._others = np.clip(moved, *self._stage.bounds[:, self._stage.real]).T

    def lost(self, axis: int, values: ArrayLike, fence: Expr) -> bool:
        """Whether they cost inf at the last step, and at the others if they must get within the fence."""
        steps = self._stage.steps
        if not np.size(values):
            return True
        if (self._least(self._base, axis, values, max(steps - 1, 0)) < np.inf).any():
            return False
        times = np.unique(np.linspace(0, steps - 2, _MOST_TIMES).round())
        return steps < 2 or not (self._least(self._inner(fence), axis, values, times) < np.inf).any()

    def flips(self, axis: int, beyond: ArrayLike) -> bool:
        """Whether the cost comes back from minus infinity past a pole, as that of a negative power does."""
        last, near = max(self._stage.steps - 1, 0), np.ravel(beyond)[0]
        outside, inside = (self._least(self._base, axis, [x], last) for x in (near, self._others[axis, 0]))
        return bool(((outside == np.inf) | (outside < inside - 10 * abs(inside))).all())

    @cached_property
    def _base(self) -> Step:
        return self._solver.last if self._stage.steps else self._inner()

    def _inner(self, *fences: Expr) -> Step:
        stage = self._stage
        return Step(stage, stage.move, stage.arrival(fences=fences), None, self._solver.options.threads)

    def _least(self, step: Step, axis: int, values: ArrayLike, elapsed: ArrayLike) -> Array:
        stage, real = self._stage, np.tile(self._others, np.size(values))
        real[axis] = np.repeat(values, self._others.shape[1])
        layers = stage.points(real).reshape(len(stage.x), stage.space.size, -1)
        x = layers[:, :: math.ceil(stage.space.size / _MOST_LAYERS)].reshape(len(layers), -1)
        points = np.vstack([stage.first + np.repeat(elapsed, x.shape[1]), np.tile(x, np.size(elapsed))])
        cost = step.given(step.params(_ORDER, self._scales), _ORDER)({})
        return Search(step.controls, 8 if len(self._scales) < 3 else 2, 1e-2)(cost, points).value
