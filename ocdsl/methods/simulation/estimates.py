"""The objective's mean under a law, and the horizon and the steps that it takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.structure import cost
from ocdsl.methods.method import Progress
from ocdsl.methods.sampling.grid import Grid, discrete_grid, finite_grid
from ocdsl.methods.simulation.batches import Batches, Engine, Tally
from ocdsl.methods.simulation.kernel import BROKEN
from ocdsl.methods.simulation.loop import Loop
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.functionals import discounted
from ocdsl.model.model import Model

PILOT = 2048  # paths, to choose the horizon and the steps
MOST_STEPS = 2**18
_FIRST_STEPS = 256
_LAUNCH_WORK, _MOST_WORK = 2e10, 2e11  # operations: between two reports of progress; of one run of the paths
_LEAST_CARRIERS = 20
_DOUBLINGS = 8  # of an endless horizon
_EXACT = 1e-8  # the relative error to aim for where nothing is random
_ROUGH = 1 / (math.sqrt(2) - 1)  # a bias of order √dt, over its change when dt doubles


@dataclass(frozen=True)
class Estimate:
    """Over the paths that keep to the constraints; over those with a cost, if none does."""

    tally: Tally
    counted: np.typing.NDArray[np.bool_]
    shares: Array  # by counted path and term

    @classmethod
    def of(cls, loop: Loop, tally: Tally) -> "Estimate":
        measured = tally.quantities[:, : len(loop.terms.quantities)]
        counted = tally.kept if tally.kept.any() else np.asarray(np.isfinite(measured).all(axis=1))
        if not counted.any():
            nothing = math.inf if (tally.outcomes[:, 0] == BROKEN).all() else math.nan
            return cls(tally, counted, np.full((1, len(loop.terms.labels)), nothing))
        with np.errstate(all="ignore"):
            return cls(tally, counted, loop.terms.shares(measured[counted]))

    @property
    def cost(self) -> float:
        return float(self.shares.sum(axis=1).mean())

    @property
    def noise(self) -> float:
        return float(standard_error(self.shares.sum(axis=1)))

    @property
    def moments(self) -> Array:
        """The sums of the costs' squared departures from their mean, and of the squares of those."""
        with np.errstate(all="ignore"):
            squares = (self.shares.sum(axis=1) - self.cost) ** 2
            return np.array([squares.sum(), squares @ squares])

    @property
    def scale(self) -> float:
        """The objective's size, or that of its terms where they cancel."""
        return float(abs(self.shares.mean(axis=0)).sum())

    def departure(self, other: "Estimate") -> tuple[float, float]:
        """How far the cost is from another on the same noise, and the standard error of that."""
        pulls = np.zeros(len(self.counted))
        with np.errstate(all="ignore"):
            for sign, side in ((1, self), (-1, other)):
                pulls[side.counted] += sign * (side.shares.sum(axis=1) - side.cost) / side.counted.mean()
        change = 0 if self.cost == other.cost else abs(self.cost - other.cost)
        return (change if change < math.inf else math.inf), float(np.nan_to_num(standard_error(pulls)))


def tail_warning(moments: Array, paths: int) -> str:
    """If so few paths carry the variance that the standard error is itself a guess."""
    with np.errstate(all="ignore"):
        few = moments[0] ** 2 / moments[1]
    if not few < min(_LEAST_CARRIERS, paths / 100):
        return ""
    return f"About {few:.2g} of the runs carry all the cost's spread, so the error may be much larger."


def standard_error(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values.std(axis=0) / math.sqrt(max(len(values) - 1, 1)))


@dataclass(frozen=True)
class Plan:
    grid: Grid
    tail: float = 0.0  # how much the cost still changed when the horizon last doubled
    settled: bool = True


def first_duration(model: Model) -> float:
    """The horizon's length. Of an endless one, how long its discount takes to fade, or else a guess."""
    if not model.endless:
        return float(model.value(model.time.end - model.time.start))
    discount = discounted(model, cost(model).running)
    rate = float(model.value(discount[0])) if discount else 0
    duration = 8 / rate if rate > 0 else 64 if model.time.discrete else 10
    return min(math.ceil(duration), MOST_STEPS // 2) if model.time.discrete else duration


class Estimator:
    """`goal` gives the bias that may be left, from a pilot's estimate."""

    def __init__(
        self, engine: Engine, runs: int, goal: Callable[[Estimate], float], progress: Progress, marks: Array
    ) -> None:
        self.engine, self.loop, self._progress, self._marks = engine, engine.loop, progress, marks
        self._runs, self._pilots, self._aim = runs, min(runs, PILOT), goal

    def grid(self, duration: float, steps: int) -> Grid:
        start, model = self.engine.start, self.loop.model
        end = start + duration if model.endless else float(model.value(model.time.end))
        if model.time.discrete:
            return discrete_grid(start, end)
        return finite_grid(start, end, np.append(self.engine.marks(end), self._marks), steps)

    def run(self, grid: Grid, first: int, count: int, *, doubled: bool = False) -> Estimate:
        batches = Batches(self.engine, grid, doubled=doubled, records=first == 0)
        most = max(PILOT, int(min(_LAUNCH_WORK / batches.work, 2**24 / self.engine.built.outcomes)))

        def parts() -> Iterator[Tally]:
            for done in range(0, count, most):
                self._progress(f"simulating on {grid.steps // (1 + doubled)} steps", done, count)
                yield batches.run(first + done, min(most, count - done))

        return Estimate.of(self.loop, Tally.joined(parts()))

    def bias(self, fine: Estimate, coarse: Estimate) -> float:
        rough = self.loop.plant.rough and self.loop.plant.process.normals
        return fine.departure(coarse)[0] * (_ROUGH if rough else 1)

    def plan(self, duration: float | None, steps: int | None, longest: float = math.inf) -> Plan:
        """What is not given is found by pilot runs. An endless horizon grows no further than `longest`."""
        model = self.loop.model
        length = duration or first_duration(model)
        if duration or not model.endless:
            grid = self.grid(length, steps or _FIRST_STEPS)
            return Plan(grid if steps else self._refined(grid)[0])
        length = self._shortened(min(length, longest))
        grid, before = self._refined(self.grid(length, _FIRST_STEPS))
        tail, settled = 0.0, not before.tally.running or not (self.loop.terms.labels or model.stop)
        for _ in range(_DOUBLINGS):
            if settled or length >= longest or not self._affordable(2 * grid.steps):
                break
            longer = min(2 * length, longest)
            grid = self.grid(longer, round(grid.steps * longer / length))
            length, after = longer, self._pilot(grid)
            tail, noise = after.departure(before)
            quiet = not self.loop.terms.labels or (model.stop and not after.cost)
            settled = not after.tally.running or (not quiet and tail <= max(self._goal(after), 2 * noise))
            before, tail = after, tail if tail > 2 * noise else min(tail, self._goal(after))
        return Plan(self.grid(length, steps) if steps else grid, tail, settled)

    def _goal(self, pilot: Estimate) -> float:
        return max(self._aim(pilot), _EXACT * pilot.scale)

    def _pilot(self, grid: Grid, *, doubled: bool = False) -> Estimate:
        return self.run(grid, 0, self._pilots, doubled=doubled)

    def _affordable(self, steps: int) -> bool:
        work = steps * self.engine.step_work * max(self._runs, 64 * self.engine.built.kernel.lanes)
        return steps <= MOST_STEPS and work <= _MOST_WORK

    def _shortened(self, length: float) -> float:
        """To the time that the paths take to stop."""
        model = self.loop.model
        for _ in range(_DOUBLINGS if model.stop and not model.time.discrete else 0):
            tally = self._pilot(self.grid(length, _FIRST_STEPS)).tally
            needed = 2 * tally.quantities[:, -1].max()
            if tally.running or not 0 < needed < length / 2:
                break
            length = needed
        return length

    def _refined(self, grid: Grid) -> tuple[Grid, Estimate]:
        fine, most = self._pilot(grid), MOST_STEPS // 16
        while grid.paired and grid.steps < most and self._affordable(2 * grid.steps):
            if (excess := self._excess(fine, self._pilot(grid, doubled=True))) <= 1:
                break
            fine = self._pilot(
                grid := grid.finer(4 if excess > 4 and self._affordable(4 * grid.steps) else 2)
            )
        return grid, fine

    def _excess(self, fine: Estimate, coarse: Estimate) -> float:
        """The step's bias, over what may be left. Without noise or an objective, the states count too."""
        if fine.tally.kept.any() != coarse.tally.kept.any():
            return math.inf
        change, noise = fine.departure(coarse)
        excess = (self.bias(fine, coarse) - 2 * noise) / max(self._goal(fine), 1e-300) if change else 0
        if self.loop.terms.labels and self.loop.random:
            return excess
        a, b = (side.tally.paths[..., : size(self.loop.model.x)] for side in (fine, coarse))
        with np.errstate(all="ignore"):
            allowed = a.std(axis=0).max(axis=0) / 50 + 10 * _EXACT * abs(a).max(axis=(0, 1))
            moved = abs(a.mean(axis=0) - b.mean(axis=0)) + abs(a.std(axis=0) - b.std(axis=0))
            ratios = np.nan_to_num(moved.mean(axis=0) / allowed.clip(1e-300), nan=math.inf)
        return float(ratios.max(initial=excess))
