"""Where the grid should lie: round the paths of its own policy, and so wide that its ends do not matter."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.discrete.gridded.edges import edges
from ocdsl.methods.discrete.gridded.grid import Chart, Grid
from ocdsl.methods.discrete.gridded.paths import Paths, Walker
from ocdsl.methods.discrete.gridded.policy import Policy
from ocdsl.methods.discrete.gridded.search import Chosen
from ocdsl.methods.discrete.gridded.solver import Setting, Solved, Solver
from ocdsl.methods.discrete.gridded.stage import MOST_ENTRIES, Stage
from ocdsl.methods.grid.domain import given_domain, hull
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.model import REAL_LAWS
from ocdsl.results.solution import SolveError

MOST_WORK = 1e11  # operations in one solve; eight times as many are allowed for a `tol` that the user gave
_CELLS = (0, 128, 32, 16, 12)  # an axis at first, by the number of real states
_OUTWARDS = np.array([[-1], [1]])
_MARGIN, _SKEW, _LOG_REACH = 0.25, 6, 12  # the last in e-folds
_ROUNDS, _WIDENINGS, _RUNS, _PILOT_STEPS, _LONGEST = 12, 8, 256, 50, 1000


@dataclass(frozen=True)
class Placed:
    solved: Solved
    error: float  # from the ends of the grid
    scale: float  # what the objective is measured against where it is near 0


class Domain:
    """Boxes are in the chart of the edges, so that a margin beside a pole is a factor."""

    def __init__(self, solver: Solver) -> None:
        self._solver, self._stage, stage = solver, solver.stage, solver.stage
        self.walker, opening = Walker(stage), stage.opening
        bounds = stage.bounds[:, [s.start is None for s in stage.owners]]
        middle = np.where(
            np.isfinite(bounds).all(axis=0), bounds.mean(axis=0), np.clip(1, bounds[0] + 1, bounds[1] - 1)
        )
        self._free = np.where([s.set.real for s in stage.owners if s.start is None], middle, bounds[0])
        starts = self.walker.starts(self._free, _RUNS, np.random.default_rng(0))[1][stage.real]
        self._starts = np.array([starts.min(axis=1), starts.max(axis=1)])
        self._unit = float(abs(starts).max(initial=0)) or 1
        self._scales = np.full(size([u.symbol for u in stage.model.controls if u.set.real]), self._unit)
        found = edges(solver, starts, self._scales)
        self._limits, self._chart, solver.fences = found.limits, found.chart, found.fences
        self._given = given_domain(stage.model)[:, stage.real]
        self._wraps = np.array([s.boundary == "periodic" for s in stage.owners], bool)[stage.real]
        self._graded = np.isfinite(self._chart.poles).any(axis=0)
        drawn = size([name for name, law in stage.move.laws.items() if law.name in REAL_LAWS])
        dimension = len(stage.reals)
        self.order = (
            max(3, 6 - max(dimension, 1)) if drawn == 1 else 2 if drawn > 2 or drawn * dimension > 4 else 3
        )
        self.drawn = drawn + any(law.name in REAL_LAWS for law in opening.laws.values())

    def placed(self) -> Placed:
        solved, paths = self._settled(self._first())
        solved, paths = self._explored(solved, paths)
        scale = self._scale(solved, paths)
        return Placed(*self._widened(solved, scale), scale)

    def affordable(self, setting: Setting) -> bool:
        solver = self._solver
        most = MOST_WORK * (1 if solver.options.tol is None else 8)
        return solver.entries(setting) <= MOST_ENTRIES and solver.work(setting) <= most

    def steps(self, longest: int) -> int:
        """For which to follow a path."""
        stage = self._stage
        fading = math.ceil(-8 / math.log(stage.discount)) if stage.discount < 1 else math.inf
        return stage.steps or int(min(fading, longest if stage.model.stop else longest // 3))

    def _first(self) -> Setting:
        stage = self._stage
        horizon = stage.steps or (1 / (1 - stage.discount) if stage.discount < 1 else 100)
        grid = self._grid(
            self._chart.even(self._starts) + _OUTWARDS, np.full(len(stage.reals), _CELLS[len(stage.reals)])
        )
        setting = Setting(grid, 0, min(self.order, 3), self._scales, horizon)
        while setting.grid.cells.max(initial=0) > 8 and not self.affordable(
            replace(setting, order=self.order)
        ):
            setting = replace(
                setting, grid=replace(grid, cells=np.maximum(8, setting.grid.cells * 3 // 16 * 4))
            )
        setting = replace(setting, grid=self._grid(self._pilot(setting), setting.grid.cells))
        return setting.refined(-1) if len(stage.reals) > 2 else setting

    def _pilot(self, setting: Setting) -> Array:
        """A box round paths that each keep to one random place between the limits of their controls."""
        solver, rng = self._solver, np.random.default_rng(0)
        step = solver.first_step(setting.grid)
        reals, params = step.controls.reals, solver.params(step, setting)
        spans = [
            (0, 1) if all(r.firm) else (0, 0.3) if r.firm[0] else (0.7, 1) if r.firm[1] else (0.4, 0.6)
            for r in reals
        ]
        places = np.reshape([rng.uniform(low, high, _RUNS) for low, high in spans], (len(reals), _RUNS))
        choices = rng.integers(step.controls.space.size, size=_RUNS).astype(float)

        def law(time: float, x: Array) -> Array:
            runs = x.shape[1]
            return step.values(
                params,
                np.vstack([np.full(runs, time), x]),
                Chosen(choices[:runs], choices[:runs], places[:, :runs]),
            )

        paths = self.walker(law, self._free, _RUNS, min(self.steps(_LONGEST), _PILOT_STEPS))
        early, starts = (
            self._extent(replace(paths, x=paths.x[:2], acting=paths.acting[:2])),
            self._chart.even(self._starts),
        )
        sane = np.where(
            self._graded, _LOG_REACH / 2, _PILOT_STEPS * (early[1] - early[0]) + abs(starts).max(axis=0)
        )
        return self._around(np.clip(self._extent(paths), *(starts + _OUTWARDS * sane)))

    def _settled(self, setting: Setting) -> tuple[Solved, Paths]:
        """A box shrinks to its paths, unless they have left it since it last did."""
        shrunk, fixed = np.zeros((2, len(self._stage.reals)), bool)
        failures = 0
        for _ in range(_ROUNDS):
            solved = self._feasible(setting)
            setting, policy = solved.setting, Policy(self._solver, solved)
            paths, held = self._followed(solved, policy), self._chart.even(setting.grid.box)
            width, extent = held[1] - held[0], self._extent(paths)
            wanted = np.clip(self._around(extent, width / 64), *(held + 2 * _OUTWARDS * width))
            fixed |= shrunk & (_OUTWARDS * (extent - held) > 0).any(axis=0)
            grid = self._grid(np.where(fixed, hull(held, wanted), wanted), setting.grid.cells, paths)
            box = self._chart.even(grid.box)
            narrower = box[1] - box[0] < 0.6 * width
            scales, horizon = self._rescaled(solved, policy, paths), self._horizon(setting, paths)
            still = (_OUTWARDS * (box - held) <= width / 8).all() and not narrower.any()
            still &= (
                bool((abs(np.log(scales / setting.scales)) < 2.5).all()) and horizon < 2 * setting.horizon
            )
            failures += not solved.converged
            if (still and grid.chart.graded == setting.grid.chart.graded) or failures > 2:
                break
            if (scales > 1e15 * self._unit).any():
                raise SolveError(
                    "unbounded", "the objective keeps improving as a control grows without bound"
                )
            shrunk |= narrower
            setting = replace(setting, grid=grid, scales=scales, horizon=horizon)
        return solved, paths

    def _feasible(self, setting: Setting) -> Solved:
        """A coarse grid, or a narrow one, can miss every path that keeps to the constraints."""
        for finer, wider in ((0, 1), (2, 1), (0, 4), (2, 16), (4, 1), (4, 4)):
            trial = self._stretched(setting, wider).refined(finer) if finer or wider > 1 else setting
            if trial is setting or (self._stage.reals and self._solver.work(trial) < MOST_WORK / 10):
                solved = self._solver.solved(trial)
                if solved.objective < -1e60:
                    raise SolveError("unbounded", "some policy has a cost of minus infinity")
                if solved.objective < np.inf:
                    return solved
        raise infeasible(self._stage)

    def _explored(self, solved: Solved, paths: Paths) -> tuple[Solved, Paths]:
        """Grids over far larger boxes look for a better route, which must prove itself in simulation."""
        held, bar = solved.setting.grid, solved.objective + abs(solved.objective) / 10
        if not (self._stage.model.controls and solved.converged) and not self._stage.opening.controls:
            return solved, paths
        reached = held
        for factor in (4, 16):
            setting = self._stretched(solved.setting, factor)
            if np.array_equal(setting.grid.box, reached.box):
                continue
            reached, warm = setting.grid, self._solver.warm
            scout = self._solver.solved(setting if self._stage.steps else setting.refined(-1))
            self._solver.warm = warm
            if (
                not -1e60
                < scout.objective
                < (bar if self._stage.steps else solved.objective - abs(solved.objective) / 100)
            ):
                continue
            route = self._followed(scout, Policy(self._solver, scout))
            extent, gains = self._extent(route), paths.costs - route.costs
            leaves = (_OUTWARDS * (extent - self._chart.even(held.box)) > 0).any()
            if leaves and gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
                grid = self._grid(self._around(extent), held.cells, route)
                found = self._settled(replace(setting, grid=grid))
                if found[0].objective < solved.objective:
                    return found
        return solved, paths

    def _widened(self, solved: Solved, scale: float) -> tuple[Solved, float]:
        """Wider until that no longer matters, and twice what it last did."""
        change = 0.0
        for _ in range(_WIDENINGS):
            grid = solved.setting.grid
            wider = grid.widened(np.clip(self._limits, *grid.chart.poles))
            if wider.counts == grid.counts or not solved.converged:
                break
            found = self._solver.solved(replace(solved.setting, grid=wider))
            change = abs(found.objective - solved.objective)
            if not self._solver.tol * max(abs(solved.objective), scale) / 8 < change < np.inf:
                break
            solved = self._solver.solved(replace(solved.setting, grid=replace(wider, cells=grid.cells)))
        return solved, 2 * change

    def _followed(self, solved: Solved, policy: Policy) -> Paths:
        return self.walker(policy, solved.free, _RUNS if self.walker.random else 1, self.steps(_LONGEST))

    def _extent(self, paths: Paths) -> Array:
        """Of the states at which the paths act, or end short of a pole."""
        x = paths.x[:, self._stage.real].transpose(0, 2, 1)
        known = np.where(self._graded & ~paths.acting[:, :, None], np.nan, self._chart.even(x))
        every = np.vstack([known.reshape(paths.acting.size, -1), self._chart.even(x[0])])
        return np.array([np.nanmin(every, axis=0), np.nanmax(every, axis=0)])

    def _around(self, extent: Array, least: Array | float = 0) -> Array:
        width, sizes = extent[1] - extent[0], abs(extent).max(axis=0)
        idle = np.where(self._graded, 0.5, np.where(width > 1e-9 * sizes, 0, np.where(sizes, sizes, 1) / 2))
        return np.asarray(extent + _OUTWARDS * np.maximum(np.maximum(_MARGIN * width, idle), least))

    def _stretched(self, setting: Setting, factor: float) -> Setting:
        if factor == 1:
            return setting
        box = self._chart.even(setting.grid.box)
        more = (box[1] - box[0]) * (factor - 1) / 2
        grid = self._grid(
            box + _OUTWARDS * np.where(self._graded, np.minimum(more, math.log(factor) * 2), more),
            setting.grid.cells,
        )
        return replace(setting, grid=grid, scales=setting.scales * factor**0.5)

    def _grid(self, wanted: Array, cells: np.typing.NDArray[np.intp], paths: Paths | None = None) -> Grid:
        """A `domain` replaces the box. A limit ends the grid, unless the paths stay far from it."""
        limits, poles, box = self._limits, self._chart.poles.copy(), self._chart.real(wanted)
        given = np.where(_OUTWARDS * (self._given - poles) < 0, self._given, np.nan)
        box = np.where(
            np.isnan(given),
            box,
            hull(np.nan_to_num(given), self._starts) if not self._stage.opening.controls else given,
        )
        # Where the domain reaches a pole, the grid goes most of the way to it.
        near = poles + (box[::-1] - poles) / 1000
        box = np.where(
            np.isnan(given) & ~np.isnan(self._given), hull(box, np.where(np.isnan(near), box, near)), box
        )
        room = np.where(np.isnan(given), 2 * (box[1] - box[0]), 0)
        wall = (self._wraps | (_OUTWARDS * (limits - box) <= room)) & np.isinf(poles)
        box = np.where(wall, limits, box)
        if paths is not None and paths.acting.any():
            x = paths.x[:, self._stage.real].transpose(0, 2, 1)[paths.acting]
            # Paths that crowd against a wall, or against 0 as products of noises do, get more points there.
            positive = (x.min(axis=0) > 0) & (box[0] < 0) & np.isnan(given[0]) & self.walker.random
            foot = np.where(positive, 0, box[0])
            typical = x.mean(axis=0) - foot
            crowded = (wall[0] | positive) & ~self._graded & ~self._wraps & (box[1] - foot > _SKEW * typical)
            poles[0] = np.where(crowded, foot - np.maximum(typical, (box[1] - foot) / 300), poles[0])
            box[0], wall[0] = np.where(crowded, foot, box[0]), wall[0] & ~(crowded & positive)
        return Grid(Chart(poles), box, ~wall, cells)

    def _rescaled(self, solved: Solved, policy: Policy, paths: Paths) -> Array:
        """Of the controls that have no limit: their size on the paths, or a part of that on the grid."""
        solver, scales = self._solver, solved.setting.scales
        steps = [solver.first_step(solved.setting.grid), *([solver.last] if self._stage.steps else [])]
        limited = np.all([[all(real.firm) for real in step.controls.reals] for step in steps], axis=0)
        real = [u.set.real for u in self._stage.model.controls for _ in range(u.symbol.size)]
        on_paths = np.nan_to_num(abs(paths.u[:, real])).max(axis=(0, 2)) / 2
        found = np.maximum(on_paths, np.nan_to_num(np.median(abs(policy.reals), axis=1)) / 4)
        return np.where(limited | (found == 0), scales, np.maximum(found, scales / 1e3))

    def _horizon(self, setting: Setting, paths: Paths) -> float:
        stage = self._stage
        if stage.steps or not stage.model.stop:
            return setting.horizon
        lasting = 2 * paths.acting.sum(axis=0).mean() / max(1 - paths.running, 0.1)
        return float(max(10, min(lasting, 1 / max(1 - stage.discount, 1e-9))))

    def _scale(self, solved: Solved, paths: Paths) -> float:
        """A hundredth of the charges before they cancel, or of the values beside the start."""
        points, values = self._solver.points(solved.setting.grid)[1:], solved.plan[0].value
        spans = np.ptp(points, axis=1, keepdims=True).clip(1e-300)
        distances = (((points - paths.x[0, :, :1]) / spans) ** 2).sum(axis=0)
        near = values[np.argsort(distances)[: 2 + 2 ** len(self._stage.reals)]]
        return max(paths.magnitude, float(abs(near[np.isfinite(near)]).max(initial=0))) / 100


def infeasible(stage: Stage) -> SolveError:
    message = "on the grid, every policy from the start may break a constraint, or has no finite cost"
    unbounded = any(law.name == "normal" for law in stage.move.laws.values())
    return SolveError("infeasible", message + "; a normal noise can cross any bound" * unbounded)
