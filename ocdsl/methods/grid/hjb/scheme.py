"""The scheme on one lattice: a compiled kernel that passes over all its points."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ocdsl.lowering.kernel import Lowering
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.exits import clear, cuts
from ocdsl.methods.grid.hjb.hamiltonian import Hamiltonian
from ocdsl.methods.grid.hjb.stencil import INSET, locate
from ocdsl.methods.grid.hjb.tolls import Tolls
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO
from ocdsl_codegen import F64, I32, Compiled, Kernel, compile_kernel, lane_min, maths, select, vector_lanes

_POINTS_A_TASK = 16384
_FILTER, _UNFILTERED = 4.0, 1e300


class Report(NamedTuple):
    """At each point, for given values."""

    hamiltonian: Array  # inf where the process must stop
    obstacle: Array  # the cost of stopping; inf where it cannot
    stiffness: Array
    jumps: Array  # (axes, 2, points): down and up
    controls: Array  # (points, controls)


class Scheme:
    def __init__(self, equation: Equation, lattice: Lattice, tolls: Tolls, threads: int | None) -> None:
        self.equation, self.lattice, self._threads = equation, lattice, threads
        # With no end to the horizon, a path that could leave the grid might never pay again.
        edge = "reflecting" if equation.model.endless else "open"
        ends = tuple(tuple(edge if end == "open" else end for end in pair) for pair in lattice.ends)
        self.counts = tuple(map(int, lattice.counts))
        self.size = math.prod(self.counts)
        self.cuts = cuts(equation, lattice)
        compiled, lowering = _compiled(equation, ends)
        self._tasks = math.ceil(self.size / _POINTS_A_TASK)
        self._fastest = np.zeros(self._tasks)
        self._report = np.zeros((3 + 2 * len(ends) + len(equation.controls), self.size))
        reach, unset = np.ceil(np.sqrt(lattice.cells) / 2), np.zeros(len(ends))
        self._axes = np.column_stack(
            [lattice.lower, lattice.spacing, unset, tolls.walls, unset - np.inf, unset, reach]
        )
        fixed: dict[str, Any] = {
            **lowering.arguments(equation.model.value, equation.model.value),
            "blocks": math.ceil(self.size / self._tasks / lowering.kernel.lanes),
            "cuts": self.cuts,
            "clear": clear(equation, lattice, reach),
            "trespass": tolls.trespass,
            "grace": tolls.grace,
            "deepest": math.sqrt(max(lattice.cells)),
            "choices": equation.choices,
            "count of choices": len(equation.choices),
            "fastest": self._fastest,
            "report": self._report,
        }
        for number, count in enumerate(self.counts):
            fixed[f"count {number}"], fixed[f"axis {number}"] = count, self._axes[number]
            fixed[f"stride {number}"] = [math.prod(self.counts[number + 1 :])]
        self._kernel = compiled.given(fixed)
        self._unused = np.zeros(1)

    def terminal(self, time: float) -> Array:
        equation, lattice = self.equation, self.lattice

        def at(points: Array) -> Array:
            return equation.at(points, {equation.model.time.symbol: time})(equation.terminal)

        values = np.array(at(lattice.points))
        if not (finite := np.isfinite(values)).all():
            below, above = (np.array(lattice.ends).T == "wall") * lattice.spacing * INSET
            values[~finite] = at(
                np.clip(lattice.points[~finite], lattice.lower + below, lattice.upper - above)
            )
        return values

    def filter(self, values: Array, strength: float = 1) -> None:
        """Keeps the slopes within O(√h) of the first-order ones, on the scale of these values."""
        table = values.reshape(self.counts)
        for number, count in enumerate(self.counts):
            steepest = np.abs(np.diff(table, axis=number)).max()
            most = _FILTER * steepest / math.sqrt(count) or _UNFILTERED
            self._axes[number, [2, 5]] = most * strength, most * _FILTER / count

    def floor(self, least: float) -> None:
        """Nothing past an open end is taken to be lower than this."""
        self._axes[:, 4] = least

    def step(self, values: Array, time: float, length: float, out: Array, base: Array, kept: float) -> float:
        """An Euler step back in time, mixed with the share `kept` of `base`. Gives the greatest rate of
        leaving a point: a stable step is no longer than its inverse."""
        arrays = {"values": values, "base": base, "out": out}
        scalars = {"time": time, "length": length, "kept": kept, "reports": 0}
        self._kernel(self._tasks, arrays | scalars, self._threads)
        return float(self._fastest.max())

    def report(self, values: Array, time: float) -> Report:
        """It is overwritten by the next."""
        arrays = {"values": values, "base": values, "out": self._unused}
        scalars = {"time": time, "length": 0, "kept": 0, "reports": 1}
        self._kernel(self._tasks, arrays | scalars, self._threads)
        rows, split = self._report, 3 + 2 * len(self.counts)
        return Report(rows[0], rows[1], rows[2], rows[3:split].reshape(-1, 2, self.size), rows[split:].T)


@lru_cache(maxsize=8)
def _compiled(equation: Equation, ends: tuple[tuple[str, ...], ...]) -> tuple[Compiled, Lowering]:
    k = Kernel("hjb", vector_lanes(F64))
    lowering = Lowering(k, F64)
    values, base = k.input("values", F64), k.input("base", F64)
    out, report = k.output("out", F64), k.output("report", F64)
    length, kept, reports = k.scalar("length", F64), k.scalar("kept", F64), k.scalar("reports", I32)
    fastest = k.variable(k.value(0, F64))
    with k.paths(k.scalar("blocks", I32)) as path:
        # Lanes past the end would be written by two tasks, so they store nothing.
        number = path.astype(I32)
        inside = number < values.size
        point = select(inside, number, values.size - 1)
        hamiltonian = Hamiltonian(equation, lowering, values, point, locate(k, point, ends))
        least, controls, stopping = hamiltonian.minimum()
        jumps = hamiltonian.jumps(controls)
        rate = sum((pair.down + pair.up for pair in jumps), least.like(0))
        fastest.value = select((rate > fastest.value) & (least < math.inf), rate, fastest.value)
        stiffness, obstacle = (
            hamiltonian.stiffness(jumps),
            select(stopping < 0, math.inf, hamiltonian.terminal),
        )
        local = length
        if equation.stop is not ZERO:
            # A point just outside the stopping set follows it at once, and must not set the step of all.
            local = select(stiffness > rate, length / maths.maximum(length * stiffness, 1), length)
        moved = kept * base[point] + (1 - kept) * (values[point] + local * least)
        out[number] = select(obstacle < moved, obstacle, moved)
        with k.when(reports > 0):
            stops = (obstacle - values[point]) * stiffness <= least - equation.discount * obstacle
            stops = (stopping >= 0) & (stops | least.eq(math.inf))
            controls |= {u: select(stops, v, controls[u]) for u, v in hamiltonian.choice(stopping).items()}
            rows = [
                least,
                obstacle,
                stiffness,
                *(r for pair in jumps for r in pair),
                *(controls[u] for u in equation.controls),
            ]
            for row, entry in enumerate(rows):
                report[select(inside, values.size * row + number, -1)] = entry
    k.output("fastest", F64)[k.task] = -lane_min(-fastest.value)
    return compile_kernel(k), lowering
