"""The least action from many starts at once, one a lane, by differential dynamic programming.

Each iteration sweeps a quadratic model of the action backwards, which gives a Newton step and the Riccati
feedback about the path (Jacobson and Mayne, 1970), and then runs that law forwards with a line search.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from ocdsl.lowering.kernel import Lowering, Scope, Window, laid_out
from ocdsl.methods.sampling.guide.terrain import SETTINGS, SUMS, Terrain
from ocdsl.methods.sampling.process import DT, END, MIDDLE, clock
from ocdsl.methods.sampling.steering import Feedback
from ocdsl.model.arrays import inner
from ocdsl.model.calculus import derivative
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import Jacobian, size
from ocdsl.model.graph import ZERO, apply, symbol
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    Compiled,
    Kernel,
    Value,
    any_lane,
    compile_kernel,
    maths,
    select,
    vector_lanes,
)

_HALVINGS = 14  # of a step, before a lane gives up
_LEAST_PIVOT = 0.02  # the normals' own squares give 1
_SETTLED = 1e-9  # the gain that is no longer worth a step, relative to the action
_FIGURES = ("merit", "action", "contact", "breach", "damping", "settled")


@dataclass(frozen=True)
class Paths:
    """Candidates, along the first axis of each field. The normals are `offsets` + `gains`·(x - `centres`)."""

    centres: Array  # one more than there are steps; the first is the start
    offsets: Array
    gains: Array  # with no columns, if there is no feedback yet
    curvatures: Array  # of the action in each step's normals, less 1; likewise
    settings: Array  # the terrain's SETTINGS
    figures: Array  # what `descend` found

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, chosen: Any) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[chosen] for field in fields(self)})

    def __setitem__(self, chosen: Any, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[chosen] = getattr(other, field.name)

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return replace(self, **{n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in names})

    @classmethod
    def open_loop(cls, start: Array, offsets: Array, settings: Array) -> Self:
        count, steps, _ = offsets.shape
        centres = np.broadcast_to(start, (count, steps + 1, len(start)))
        nothing = np.zeros((*offsets.shape, 0))
        return cls(centres, offsets, nothing, nothing, settings, np.zeros((count, len(_FIGURES))))

    def figure(self, name: str) -> Array:
        """`merit` is the `action` with the springs. `damping` is above 0 at a saddle."""
        return self.figures[:, _FIGURES.index(name)]


class Descent:
    """A terrain on one grid of times."""

    def __init__(self, terrain: Terrain, params: Mapping[Expr, Array], times: Array, periods: Array) -> None:
        self._built, kernel = _compiled(terrain)
        rows = Evaluator({**params, **clock(terrain.time, times[:-1], times[1:])})
        steps, built = len(times) - 1, self._built
        self._kernel = kernel.given(
            built.lowering.arguments(Evaluator(params), rows)
            | {"steps": steps, "periods": periods, "kept": (steps + 1) * built.stride}
        )

    def __call__(self, paths: Paths, iterations: int, threads: int | None = None) -> Paths:
        """With no iterations, it only follows each law, and gives no gains."""
        count, steps, noises = paths.offsets.shape
        found = Paths(
            np.empty(paths.centres.shape),
            np.empty(paths.offsets.shape),
            np.zeros((count, steps, noises, self._built.states if iterations else 0)),
            np.zeros((count, steps, noises, noises if iterations else 0)),
            paths.settings.copy(),
            np.empty(paths.figures.shape),
        )
        arguments = {f"given {name}": getattr(paths, name) for name in ("centres", "offsets", "gains")}
        arguments |= {
            name: getattr(found, name) for name in ("centres", "offsets", "gains", "curvatures", "figures")
        }
        arguments |= {"settings": paths.settings, "count": count, "iterations": iterations}
        self._kernel(math.ceil(count / self._built.kernel.lanes), arguments, threads)
        return found


@lru_cache(maxsize=8)
def _compiled(terrain: Terrain) -> tuple[_DescentKernel, Compiled]:
    built = _DescentKernel(terrain)
    return built, compile_kernel(built.kernel)


class _DescentKernel:
    def __init__(self, terrain: Terrain) -> None:
        self.terrain = terrain
        n, m = self.states, self.noises = size(terrain.states), size(terrain.normals)
        k = self.kernel = Kernel("descent", vector_lanes(F64))
        self.lowering = Lowering(k, F64, (terrain.time, MIDDLE, END, DT))
        self.feedback = Feedback(k, F64, n, m, terrain.periods)
        self.steps, self.iterations = k.scalar("steps", I32), k.scalar("iterations", I32)
        self.number = k.task * k.lanes + k.lane
        self.wanted = self.number < k.scalar("count", I32)
        given = Window(k.input("settings", F64), self.number * len(SETTINGS))
        self.settings = {setting: given[place] for place, setting in enumerate(SETTINGS)}
        # A step keeps the normals and state of the path and of a trial, Newton's step, gains and curvature.
        self.width = m + n
        self.stride = 2 * self.width + m + m * n + m * m
        self.kept = k.scratch("kept", F64)
        # The quadratic model in (normals, states), with its gradient as a last column.
        self.model = k.scratch("model", F64, self.width * (self.width + 1))
        self.value, self.slope = k.scratch("value", F64, n * n), k.scratch("slope", F64, n)
        self.jacobian, self.product = (
            k.scratch(name, F64, n * self.width) for name in ("jacobian", "product")
        )
        self.figures = {name: k.variable(k.value(0, F64)) for name in _FIGURES}
        self._load()
        self._iterate()
        self._store()

    def _point(self, step: Value | int, trial: bool = False) -> tuple[Window, Window]:
        normals = Window(self.kept, step * self.stride + trial * self.width)
        return normals, normals.after(self.noises)

    def _law(self, step: Value) -> tuple[Window, Window]:
        change = Window(self.kept, step * self.stride + 2 * self.width)
        return change, change.after(self.noises)

    def _scope(self, step: Value, trial: bool = False) -> Scope:
        """The state after the last step has that step's clock."""
        placed = laid_out(self._point(step, trial)[0], [*self.terrain.normals, *self.terrain.states])
        row = select(step < self.steps, step, self.steps - 1)
        return self.lowering.scope({**self.settings, **{s: window for window, s in placed}}, row)

    def _arrays(self, step: Value) -> list[tuple[str, Window, int, Value]]:
        """Each array of `Paths`: its name, and its place, size and position at this step."""
        (normals, x), n, m = self._point(step), self.states, self.noises
        entry = self.number * self.steps + step
        parts = [("centres", x, n, entry + self.number), ("offsets", normals, m, entry)]
        gains = self._law(step)[1]
        return [*parts, ("gains", gains, m * n, entry), ("curvatures", gains.after(m * n), m * m, entry)]

    def _load(self) -> None:
        k = self.kernel
        with k.loop(self.steps + 1) as step:
            for name, place, count, entry in self._arrays(step)[:-1]:
                with k.loop(count) as i:
                    place[i] = k.input(f"given {name}", F64)[entry * count + i]
            for j in k.each(self.noises):
                self._law(step)[0][j] = 0

    def _store(self) -> None:
        k = self.kernel
        with k.loop(self.steps + 1) as step:
            for name, place, count, entry in self._arrays(step):
                inside = self.wanted & (step < self.steps + (name == "centres"))
                output, asked = k.output(name, F64), self.iterations >= (name in ("gains", "curvatures"))
                with k.loop(select(asked, k.value(count, I32), 0)) as i:
                    output[select(inside, entry * count + i, -1)] = place[i]
        figures = k.output("figures", F64)
        for column, figure in enumerate(self.figures.values()):
            figures[self.number * len(_FIGURES) + column] = figure.value

    def _iterate(self) -> None:
        """Round 0 takes the given law as it is. Each round ends with the gains about its path."""
        k, merit, damping = self.kernel, self.figures["merit"], self.figures["damping"]
        merit.value = math.inf
        going, stepping = k.variable(self.wanted), k.variable(self.wanted)
        with k.loop(self.iterations + 1) as round:
            length, searching = k.variable(k.value(1, F64)), k.variable(stepping.value)
            with k.loop(_HALVINGS):
                k.exit_if(~any_lane(searching.value))
                found = self._forward(length.value)
                better = searching.value & ((found["merit"] < merit.value) | round.eq(0))
                self._accept(better, found)
                searching.value &= ~better
                length.value *= 0.5
            going.value &= ~searching.value & (abs(merit.value) < math.inf)
            k.exit_if(self.iterations.eq(0))
            eased = select(damping.value > 0.1, damping.value / 3, 0)
            damping.value = select(stepping.value & going.value, eased, damping.value)
            convex, gain = self._backward(damping.value)
            damping.value = select(convex, damping.value, 4 * damping.value + 0.25)
            settled = convex & (gain * (1 + damping.value) < _SETTLED * (1 + abs(merit.value)))
            self.figures["settled"].value = settled.astype(F64)
            going.value &= ~settled & (damping.value < 1e12)
            stepping.value = going.value & convex
            lacks_gains = ~convex & self.wanted & (damping.value < 1e12) & (abs(merit.value) < math.inf)
            k.exit_if(~any_lane(going.value | lacks_gains))

    def _forward(self, length: Value) -> dict[str, Value]:
        k, terrain = self.kernel, self.terrain
        parts = {name: getattr(terrain, name) for name in SUMS}
        sums = {name: k.variable(k.value(0, F64)) for name in parts}
        for i in k.each(self.states):
            self._point(0, trial=True)[1][i] = self._point(0)[1][i]
        with k.loop(self.steps) as step:
            (normals, centre), (tried, x) = self._point(step), self._point(step, trial=True)
            change, gains = self._law(step)
            for j, correction in self.feedback(x, centre, gains):
                tried[j] = normals[j] + length * change[j] + correction
                sums["action"].value += tried[j] * tried[j] * 0.5
            scope = self._scope(step, trial=True)
            for name, pair in parts.items():
                sums[name].value += scope(pair[0])
            scope.assign(laid_out(self._point(step + 1, trial=True)[1], terrain.step))
        scope = self._scope(self.steps, trial=True)
        found = {name: sums[name].value + scope(pair[1]) for name, pair in parts.items()}
        merit = found["action"] + found.pop("springs")
        return found | {"merit": select(maths.isnan(merit), math.inf, merit)}

    def _accept(self, better: Value, found: Mapping[str, Value]) -> None:
        k = self.kernel
        for name, value in found.items():
            self.figures[name].value = select(better, value, self.figures[name].value)
        with k.when(any_lane(better)), k.loop(self.steps + 1) as step:
            path, trial = self._point(step)[0], self._point(step, trial=True)[0]
            for i in k.each(self.width):
                path[i] = select(better, trial[i], path[i])

    def _backward(self, damping: Value) -> tuple[Value, Value]:
        """Whether each step's model was convex, and twice what Newton's step would gain."""
        k, terrain, n, m, width = self.kernel, self.terrain, self.states, self.noises, self.width
        convex, gain = k.variable(k.value(True, BOOL)), k.variable(k.value(0, F64))
        costates = [symbol(f"costate {x.name}", "auxiliary", x.shape) for x in terrain.states]
        point = [*terrain.normals, *terrain.states]
        self._expand(self._scope(self.steps), terrain.action[1] + terrain.springs[1], point)
        self._keep_value()
        with k.loop(self.steps) as count:
            step = self.steps - 1 - count
            scope = self._scope(step).inside({p: at for at, p in laid_out(Window(self.slope), costates)})
            hamiltonian = apply(
                "add", terrain.action[0], terrain.springs[0], *map(inner, costates, terrain.step)
            )
            self._expand(scope, hamiltonian, point)
            self._fill(scope, Window(self.jacobian), width, Jacobian(terrain.step, point))
            self._add_value()
            for j in k.each(m):
                for i in k.each(m):
                    self._law(step)[1][m * n + j * m + i] = self.model[j * (width + 1) + i]
                self.model[j * (width + 2)] += 1 + damping
                self.model[j * (width + 1) + width] += self._point(step)[0][j]
            for j in k.each(m):
                pivot, slope = self.model[j * (width + 2)], self.model[j * (width + 1) + width]
                convex.value &= pivot > _LEAST_PIVOT
                gain.value += slope * slope / pivot
                self._eliminate(j, 1 / pivot)
            change, gains = self._law(step)
            for j in k.each(m):
                change[j] = select(convex.value, -self.model[j * (width + 1) + width], 0)
                for i in k.each(n):
                    gains[j * n + i] = select(convex.value, -self.model[j * (width + 1) + m + i], 0)
            self._keep_value()
        return convex.value, gain.value

    def _expand(self, scope: Scope, cost: Expr, point: Sequence[Expr]) -> None:
        gradient = [derivative(cost, s) for s in point]
        self._fill(scope, Window(self.model), self.width + 1, Jacobian(gradient, point))
        scope.assign(laid_out(Window(self.model, self.width, self.width + 1), gradient))

    def _fill(self, scope: Scope, matrix: Window, pitch: int, jacobian: Jacobian) -> None:
        k = self.kernel
        with k.loop(jacobian.shape[0] * pitch) as entry:
            matrix[entry] = 0
        for rows, columns, block in jacobian.blocks:
            corner, across = matrix.after(rows.start * pitch + columns.start), columns.stop - columns.start
            if block is ZERO:
                continue
            if block.size == across:
                scope.assign([(corner, block)])
                continue
            entries = scope.array(block)
            with k.loop(rows.stop - rows.start) as r, k.loop(across) as c:
                corner[r * pitch + c] = entries[r * across + c]

    def _add_value(self) -> None:
        """model += jacobianᵀ·value·jacobian. Most of a step's Jacobian is zero, and is skipped."""
        k, n, width = self.kernel, self.states, self.width
        with k.loop(n * width) as entry:
            self.product[entry] = 0
        with k.loop(n) as r, k.loop(width) as c:
            factor = self.jacobian[r * width + c]
            with k.when(any_lane(factor.ne(0))):
                for i in k.each(n):
                    self.product[i * width + c] += self.value[r * n + i] * factor
        with k.loop(n) as r, k.loop(width) as c:
            factor = self.jacobian[r * width + c]
            with k.when(any_lane(factor.ne(0))):
                for i in k.each(width):
                    self.model[c * (width + 1) + i] += factor * self.product[r * width + i]

    def _eliminate(self, j: Value | int, inverse: Value) -> None:
        """One step of Gauss and Jordan's method. Columns up to the pivot's are not needed again."""
        k, pitch = self.kernel, self.width + 1
        later, first = self.width - j, Window(self.model, j * pitch + j + 1)
        with k.loop(later) as c:
            first[c] *= inverse
        with k.loop(self.width) as r:
            factor, other = self.model[r * pitch + j], Window(self.model, r * pitch + j + 1)
            with k.when(r.ne(j) & any_lane(factor.ne(0))), k.loop(later) as c:
                other[c] -= factor * first[c]

    def _keep_value(self) -> None:
        k, n, pitch = self.kernel, self.states, self.width + 1
        corner = Window(self.model, self.noises * (pitch + 1))
        with k.loop(n) as r:
            self.slope[r] = corner[r * pitch + n]
            for c in k.each(n):
                self.value[r * n + c] = (corner[r * pitch + c] + corner[c * pitch + r]) * 0.5
