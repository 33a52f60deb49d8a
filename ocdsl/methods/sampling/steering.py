"""Steering a rollout by a mixture of feedback laws, with the exact weight for having done so.

Route k draws a step's normals with the mean offset + gain·(x - centre) + pull·hint(x), and with a covariance
that tends to 1 as the step shrinks. Each path follows one route, drawn by lot, or none. Its weight is divided
by share₀ + Σ share_k·L_k, where L_k is the path's density under route k over its plain density (Girsanov's
theorem, for Euler steps). So whatever the routes, no weight is more than 1/share₀ times a plain path's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.process import MOST_FED_BACK, Process
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, get
from ocdsl_codegen import BOOL, F64, I32, Kernel, Type, Value, maths, select


@dataclass(frozen=True)
class Mixture:
    """The tables have the rows of the schedule on their first axis, and the routes on their second."""

    shares: Array  # of the unguided paths, and then of each route
    centres: Array
    offsets: Array
    gains: Array
    pulls: Array
    spreads: Array  # on a third axis, the covariance's symmetric root and its inverse; or neither, for 1
    volumes: Array  # the logarithm of that root's determinant

    @property
    def work(self) -> int:
        """Roughly the operations in one step."""
        return 2 * (self.gains[:1].size + self.spreads[:1].size) + 10 * self.offsets[:1].size

    def until(self, steps: int, whole: int) -> Self:
        """For the first steps of a schedule that has `whole` fine ones."""
        rows = np.append(np.arange(steps), whole + np.arange(steps // 2))
        rows = rows[rows < len(self.offsets)]
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)[1:]})

    def arguments(self, tracks: int, *, hinted: bool = False) -> dict[str, Any]:
        routes = len(self.shares) - 1
        sizes = {"routes": routes, "shifts": self.offsets[:1].size, "likelihoods": routes * tracks}
        tables = {
            name: np.clip(table, -1e30, 1e30) for name, table in vars(self).items()
        }  # float32 holds them
        return tables | sizes | {"hinted": hinted or self.pulls.any(), "shaped": self.spreads.size > 0}


UNGUIDED = Mixture(np.ones(1), *[np.empty(0)] * 6)


class Feedback:
    """gain·(x - centre), the short way round for a periodic state."""

    def __init__(self, kernel: Kernel, real: Type, states: int, noises: int, periods: Sequence[Expr]) -> None:
        self.kernel, self.real, self.noises = kernel, real, noises
        self.states = states if states + noises <= MOST_FED_BACK else 0
        periodic = any(get(period, *[1] * len(period.shape)) is not ZERO for period in periods)
        self.periods = kernel.input("periods", real) if periodic else None
        self.departure = Window(kernel.scratch("departure", real, self.states))

    def __call__(self, x: Window, centre: Window, gains: Window) -> Iterator[tuple[Value | int, Value]]:
        """Each noise's position, and its shift."""
        k = self.kernel
        for i in k.each(self.states):
            away = x[i] - centre[i]
            if self.periods:
                turns = maths.floor(away * (1 / self.periods[i]) + 0.5)
                away = select(self.periods[i] > 0, away - self.periods[i] * turns, away)
            self.departure[i] = away
        yield from self.product(gains, self.departure, self.states)

    def product(self, matrix: Window, vector: Window, columns: int) -> Iterator[tuple[Value | int, Value]]:
        k = self.kernel
        for j in k.each(self.noises):
            total = k.variable(k.value(0, self.real))
            for i in k.each(columns):
                total.value += matrix[j * columns + i] * vector[i]
            yield j, total.value


class Steering:
    """Follows a Mixture. After a step, `fresh` holds how far the normals fell from their mean."""

    def __init__(self, kernel: Kernel, real: Type, process: Process) -> None:
        k, self.real, self.process = kernel, real, process
        self.kernel, self.noises = k, size(process.normals)
        self.feedback = Feedback(k, real, size(process.states), self.noises, process.periods)
        self.routes, self.shares = k.scalar("routes", I32), k.input("shares", F64)
        self.hinted, self.shaped = (k.scalar(name, I32).ne(0) for name in ("hinted", "shaped"))
        self.tables = {field.name: k.input(field.name, real) for field in fields(Mixture)[1:]}
        self.shifts, self.likelihoods = k.scratch("shifts", real), k.scratch("likelihoods", real)
        self.hint, self.fresh, self._miss = (
            Window(k.scratch(n, real, self.noises)) for n in ("hint", "fresh", "miss")
        )

    def draw(self, lot: Value, tracks: Value) -> None:
        """Begins a path. `route` counts from 0, and is -1 for none."""
        k = self.kernel
        route, passed = k.variable(k.value(-1, I32)), k.variable(k.value(0, F64), varying=False)
        with k.loop(self.routes) as number:
            passed.value += self.shares[number]
            route.value = select(lot > passed.value, number, route.value)
        with k.loop(self.routes * tracks) as entry:
            self.likelihoods[entry] = 0
        for j in k.each(self.noises):
            self.hint[j] = 0
        self.route = route.value

    def steer(self, track: Value, row: Value, scope: Scope, x: Window, drawn: Window, pushed: Window) -> None:
        """Leaves in `pushed` the normals that were `drawn`, as the path's own route moves them."""
        k, m, live = self.kernel, self.noises, scope(self.process.live, BOOL)
        with k.when(self.hinted):
            scope.inside().assign(laid_out(self.hint, self.process.hints))
            for j in k.each(m):
                self.hint[j] = select(live & (abs(self.hint[j]) < math.inf), self.hint[j], 0)
        for j in k.each(m):
            pushed[j], self.fresh[j] = 0, drawn[j]
        with k.loop(self.routes) as route:
            entry, own, n = row * self.routes + route, live & self.route.eq(route), self.feedback.states
            offsets, pull = self._table("offsets", entry * m), self.tables["pulls"][entry]
            for j, correction in self.feedback(
                x, self._table("centres", entry * n), self._table("gains", entry * (m * n))
            ):
                shift = self.shifts[route * m + j] = correction + pull * self.hint[j] + offsets[j]
                pushed[j] = select(own, shift, pushed[j])
            for j, value in self._shaped(2 * entry, drawn):
                self.fresh[j] = select(own, value, self.fresh[j])
        for j in k.each(m):
            pushed[j] += self.fresh[j]
        with k.loop(self.routes) as route:
            entry, twice = row * self.routes + route, k.variable(k.value(0, self.real))
            for j in k.each(m):
                shift = self.shifts[route * m + j]
                self._miss[j] = pushed[j] - shift
                twice.value += shift * (pushed[j] + self._miss[j])
            for j, value in self._shaped(2 * entry + 1, self._miss):
                twice.value += (self._miss[j] - value) * (self._miss[j] + value)
            change = 0.5 * twice.value - self.tables["volumes"][entry]
            self.likelihoods[track * self.routes + route] += select(live, change, 0)

    def log_density(self, track: Value) -> Value:
        """Of the path under the mixture, relative to the plain process."""
        k = self.kernel
        top = k.variable(k.value(0, F64))
        with k.loop(self.routes) as route:
            top.value = maths.maximum(self._likelihood(track, route), top.value)
        total = k.variable(self.shares[0] * maths.exp(-top.value))
        with k.loop(self.routes) as route:
            total.value += self.shares[route + 1] * maths.exp(self._likelihood(track, route) - top.value)
        return top.value + maths.log(total.value)

    def _table(self, name: str, offset: Value) -> Window:
        return Window(self.tables[name], offset)

    def _shaped(self, matrix: Value, vector: Window) -> Iterator[tuple[Value | int, Value]]:
        """The product with one of the spreads; nothing, if there are none."""
        if self.feedback.states:
            with self.kernel.when(self.shaped):
                yield from self.feedback.product(
                    self._table("spreads", matrix * self.noises**2), vector, self.noises
                )

    def _likelihood(self, track: Value, route: Value) -> Value:
        """A route whose law overflows on this path could not have led to it."""
        value = self.likelihoods[track * self.routes + route].astype(F64)
        return select(value > -1e300, value, -1e300)
