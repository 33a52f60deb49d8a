"""The conditions at the ends of the arcs.

Everything that is required of X there gets a multiplier and joins the objective in one Lagrangian. P is its
gradient at each arc's end, and minus its gradient at each start: that is transversality and every jump.
"""

import itertools
from collections.abc import Iterator, Sequence

import casadi as ca
import numpy as np

from ocdsl.lowering.casadi import take
from ocdsl.methods.trajectory.indirect.structure import Arc
from ocdsl.methods.trajectory.indirect.system import System
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array


def end_limits(path: Path, system: System) -> tuple[Array, Flags]:
    """The relative excess of each end constraint and each constant's bound, and which are equalities."""
    problem, scales = system.problem, system.scales
    lower, upper, scale = problem.lower[problem.c], problem.upper[problem.c], scales.z[problem.c]
    parts = [
        (path.ends / scales.ends)[1:],
        (lower - path.constants) / scale,
        (path.constants - upper) / scale,
    ]
    return np.concatenate(parts), np.concatenate([problem.end_rows.equal[1:], *[lower == upper] * 2])


class Boundary:
    """`element` takes (y, w) at the start and the end of each arc, and then the multipliers.

    The first multipliers are those of `binding`, which are positions in `end_limits`; then come the touches'.
    """

    def __init__(self, system: System, arcs: Sequence[Arc], binding: Sequence[int]) -> None:
        self.system, self.arcs, self.binding = system, arcs, binding
        self._points = [[ca.SX.sym("end", arc.regime.point.numel()) for _ in range(2)] for arc in arcs]
        self._X = [[point[: system.n] for point in pair] for pair in self._points]
        stages = [arc.stage for arc in arcs]
        self._firsts = [stages.index(stage) for stage in range(stages[-1] + 1)] + [len(arcs)]
        self.touches = [
            (k, side, limit)
            for k, arc in enumerate(arcs)
            for side, limits in enumerate((arc.first_touches, arc.last_touches))
            for limit in sorted(limits)
        ]
        objective, limits = self._ends()
        touching = [self._at(k, side, self._chain(k, limit)[0]) for k, side, limit in self.touches]
        required = ca.vertcat(take(limits, binding), *touching, *self._given(), *self._entries())
        multipliers = ca.SX.sym("nu", required.numel())
        X = ca.vertcat(*itertools.chain(*self._X))
        P = [
            sign * end[system.n : 2 * system.n]
            for pair in self._points
            for sign, end in zip((-1, 1), pair, strict=True)
        ]
        transversality = ca.vertcat(*P) - ca.gradient(objective + ca.dot(multipliers, required), X)
        points = ca.vertcat(*itertools.chain(*self._points))
        self.count, self.first_junction = required.numel(), required.numel() + X.numel()
        self.element = Element(
            ca.vertcat(points, multipliers), ca.vertcat(required, transversality, *self._junctions())
        )
        self.slopes = Element(
            points, ca.sqrt(ca.jacobian(required, X) ** 2 @ ca.DM(np.tile(system.sizes, 2 * len(arcs))) ** 2)
        )

    def _at(self, k: int, side: int, value: ca.SX) -> ca.SX:
        return ca.substitute(value, self.arcs[k].regime.point, self._points[k][side])

    def _chain(self, k: int, limit: int) -> list[ca.SX]:
        return self.system.chain(limit, self.arcs[k].regime.phase)

    def _event(self, event: int, after: bool) -> ca.SX:
        return self._X[self._firsts[event]][0] if after else self._X[self._firsts[event] - 1][1]

    def _ends(self) -> tuple[ca.SX, ca.SX]:
        system, problem = self.system, self.system.problem
        taps = [ca.vertcat(self._event(*tap)[problem.x, 0], ca.DM.zeros(problem.nu)) for tap in problem.taps]
        constants = self._X[0][0][system.c, 0]
        times = [self._event(event, event == 0)[-1] for event in range(len(self._firsts))]
        values = problem.ends.value(ca.vertcat(*taps, constants, *times))
        if problem.nq:
            values += ca.DM(problem.integral_weights) @ self._X[-1][1][system.q, 0]
        bounds = [ca.DM(problem.lower[problem.c]) - constants, constants - ca.DM(problem.upper[problem.c])]
        return values[0], ca.vertcat(values[1:, 0], *bounds)

    def _given(self) -> Iterator[ca.SX]:
        """The start, the fixed times, and continuity. Between phases the problem itself links the states."""
        system, problem = self.system, self.system.problem
        for k in np.flatnonzero(np.isfinite(problem.start)).tolist():
            yield self._X[0][0][k] - problem.start[k]
        yield self._X[0][0][system.q, 0]
        for event in np.flatnonzero(problem.timeline.fixed).tolist():
            yield self._event(event, event == 0)[-1] - problem.timeline.guess[event]
        for k, (before, after) in enumerate(itertools.pairwise(self.arcs)):
            first = 0 if before.regime.phase == after.regime.phase else problem.nx
            yield (self._X[k][1] - self._X[k + 1][0])[first:, 0]

    def _entries(self) -> Iterator[ca.SX]:
        """Where a boundary arc begins, the limit and its derivatives that hold no control are zero."""
        for k, arc in enumerate(self.arcs):
            before = self.arcs[k - 1].regime
            for limit in arc.regime.active:
                if k == 0 or before.phase != arc.regime.phase or limit not in before.active:
                    yield from (self._at(k, 0, value) for value in self._chain(k, limit)[:-1])

    def _junctions(self) -> Iterator[ca.SX]:
        """What else is true at a junction, and places it where the continuity of H holds to second order."""
        for k, arc in enumerate(self.arcs):
            if arc.regime.singular:
                yield from (self._at(k, 0, value) for value in arc.regime.switching(1))
        for k, (before, after) in enumerate(itertools.pairwise(self.arcs)):
            if before.stage != after.stage:
                continue
            for limit in before.last_touches:
                if before.regime is after.regime and len(chain := self._chain(k, limit)) > 2:
                    yield self._at(k, 1, chain[1])
            for free, held, place in ((before, after, (k, 1)), (after, before, (k + 1, 0))):
                added = {*held.regime.active} - {*free.regime.active}
                smooth = free.regime.singular == held.regime.singular and not before.last_touches
                if smooth and {*free.regime.active} < {*held.regime.active}:
                    yield from (self._at(*place, self._chain(k, limit)[-1]) for limit in added)
