"""A guide that follows the search from grid to grid: the routes, and what trial paths have added to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.guide.adaptation import Trial, effective
from ocdsl.methods.sampling.guide.descent import Paths
from ocdsl.methods.sampling.guide.routes import Router, distinct, weighty, wrapped
from ocdsl.methods.sampling.guide.terrain import Terrain
from ocdsl.methods.sampling.launches import Rollouts, Setting
from ocdsl.methods.sampling.process import MOST_FED_BACK
from ocdsl.methods.sampling.steering import Mixture
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten, size

_GOOD, _GAIN = 0.95, 0.03  # an effective fraction that needs no more work; a gain that is worth another round
_UNGUIDED, _LEAST_SHARE, _NEGLIGIBLE = 0.05, 0.02, 1e-4
_ROUNDS, _INTERVALS, _TRIAL_PATHS, _TRIAL_ENTRIES, _TRIAL_WORK = 30, 24, 3000, 2**23, 1e11
_ENOUGH, _MOST_SEARCHED = 100, 1024  # effective paths; steps
_FIRST_TRIAL_PATH = 2**48  # so that no trial path is also in the estimate


@dataclass(frozen=True)
class Push:
    """By step and route, the Brownian motion's rate: drift + gain·(x - centre) + pull·hint/√dt."""

    drifts: Array
    gains: Array
    pulls: Array

    def mapped(self, function: Callable[..., Array], *others: "Push") -> "Push":
        return Push(*(function(*(getattr(p, f.name) for p in (self, *others))) for f in fields(Push)))


@dataclass(frozen=True)
class Laws(Push):
    centres: Array  # at the end of the last step too
    curvatures: Array


@dataclass(frozen=True, eq=False)
class Guide:
    setting: Setting
    starts: Array
    grid: Grid
    router: Router | None  # None for a process that is too large for one
    minima: Paths | None
    used: NDArray[np.intp]  # the minima that are routes
    blank: bool  # whether there is a last route, which starts as no push at all
    learned: Push
    shares: Array
    crowd: float  # about how many routes there are
    trial: Trial | None = None  # the last, which was drawn with these laws

    @classmethod
    def found(
        cls, setting: Setting, terrain: Terrain, starts: Array, grid: Grid, *, thorough: bool = True
    ) -> Self:
        """The routes from the middle of the starts, not yet adapted. Raises Unbounded."""
        router = routes = None
        if size([*terrain.states, *terrain.normals]) <= MOST_FED_BACK:
            setting.run.progress("finding routes", 0, None)
            router = Router(terrain, setting.params, np.median(starts, axis=0), grid.times, setting.threads)
            routes = router.search(thorough=thorough)
        return cls.along(setting, starts, grid, router, routes)

    @classmethod
    def along(
        cls, setting: Setting, starts: Array, grid: Grid, router: Router | None, minima: Paths | None
    ) -> Self:
        used = np.flatnonzero(weighty(minima)) if minima else np.zeros(0, int)
        merits = minima.figure("merit")[used] if minima and len(used) else np.zeros(1)
        shape = (grid.steps, len(merits), size(setting.process.normals))
        nothing = Push(
            np.zeros(shape), np.zeros((*shape, starts.shape[1] if router else 0)), np.zeros(shape[:2])
        )
        nothing.pulls[:] = not len(used) and bool(setting.process.hints)
        crowd = router.crowd if router else 0
        masses = np.append(0, np.exp(merits.min() - merits))
        return cls(
            setting, starts, grid, router, minima, used, not len(used), nothing, masses / masses.sum(), crowd
        )

    def on(self, grid: Grid) -> Self:
        """The same guide on other steps, unless those favour other routes."""
        guide = self
        while (
            guide.grid.paired and 3 * guide.grid.steps < grid.steps and guide.grid.steps < _MOST_SEARCHED / 2
        ):
            guide = guide._on(guide.grid.finer(2))
        return guide._on(grid)

    @property
    def unresolved(self) -> bool:
        """Whether steps twice as long give quite another least action."""
        if not (self.router and self.routes and self.grid.paired) or self.router.terrain.stops:
            return False
        coarse = self.router.on(self.grid.times[::2]).carried(self.routes, self.grid.times)
        least, other = (paths.figure("merit").min() for paths in (self.routes, coarse))
        return not abs(least - other) < max(50, abs(least) / 10)

    def _on(self, grid: Grid) -> Self:
        old, router, minima = self.grid.times, self.router and self.router.on(grid.times), self.minima
        if router and self.router and self.minima:
            minima = router.carried(self.minima, old)
            least, before = (paths.figure("merit").min() for paths in (minima, self.minima))
            router.crowd, router.doubtful = self.crowd, self.router.doubtful
            # Steps that change the least action much were too long to have shown which routes there are.
            moved = least - before if grid.steps > _MOST_SEARCHED else abs(least - before)
            again = router.doubtful and grid.steps <= _MOST_SEARCHED / 2
            if not router.terrain.stops and (again or not moved < max(10, abs(before) / 50)):
                return self.along(self.setting, self.starts, grid, router, router.search(minima))
            if not router.terrain.stops and (weighty(minima) & ~weighty(self.minima)).any():
                return self.along(self.setting, self.starts, grid, router, distinct(minima))
        rows = np.searchsorted(old, (grid.times[:-1] + grid.times[1:]) / 2).clip(1, len(old) - 1) - 1
        learned = self.learned.mapped(lambda a: a[rows])
        return replace(self, grid=grid, router=router, minima=minima, learned=learned, trial=None)

    @cached_property
    def routes(self) -> Paths | None:
        return self.minima[self.used] if self.minima and len(self.used) else None

    @property
    def unseen(self) -> float:
        """How much too high the action may be, because there are more routes than the guide holds."""
        covered = self.shares[0] > 0.01 or (self.blank and self.shares[-1] > 0.5)
        return 0.0 if covered else math.log(max(self.crowd / max(len(self.used), 1), 1))

    @cached_property
    def periods(self) -> Array:
        return flatten(Evaluator(self.setting.params), self.setting.process.periods)

    @cached_property
    def laws(self) -> Laws:
        return self._laws(self.router, self.routes, self.grid.times, self.learned)

    def mixture(self) -> Mixture:
        """For the fine steps and then the coarse ones, each with the routes that are best on them."""
        if not self.grid.paired:
            return self._mixture([self.laws], np.diff(self.grid.times), _LEAST_SHARE)
        times = self.grid.times[::2]
        router = self.router and self.router.on(times)
        routes = router.carried(self.routes, self.grid.times) if router and self.routes else None
        coarse = self._laws(router, routes, times, self.learned.mapped(lambda a: (a[::2] + a[1::2]) / 2))
        return self._mixture(
            [self.laws, coarse], np.append(np.diff(self.grid.times), np.diff(times)), _LEAST_SHARE
        )

    def tried(self) -> Self:
        """With a trial, and no correction."""
        return replace(self, trial=self._try(_TRIAL_PATHS, 0)[0])

    def adapted(self) -> Self:
        """After trials, each of which corrects the laws and the shares, until they gain no more."""
        guide, best, record, stale, count, work = self, self, 0.0, 0, _TRIAL_PATHS, 0.0
        for round in range(_ROUNDS):
            self.setting.run.progress("adapting the guide", round, None)
            trial, spent = guide._try(count, round)
            guide, work = replace(guide, trial=trial, shares=trial.masses), work + spent
            # A few effective paths say little about the effective fraction.
            sure = bool(effective(trial.weights) >= _ENOUGH)
            record *= guide.unseen >= best.unseen  # even weights were no merit while routes were missing
            best = guide if not record or trial.fraction > 0.9 * record else best
            stale = 0 if trial.fraction > 1.05 * record else stale + 1
            record = max(record, trial.fraction * sure)
            if (trial.fraction > _GOOD and not guide.unseen) or work > _TRIAL_WORK:
                break
            if round > 4 and not trial.weights.any():
                break
            if not sure and round % 4 == 3 and count <= len(trial.actions):
                count *= 4
            guide, gain = guide._corrected(trial)
            if not (round or guide.blank) and (
                guide.unseen or trial.fraction < (0.85 if trial.masses[0] > 0.01 else 0.15)
            ):
                guide = guide._with_blank()
            elif sure and (stale >= 12 if guide.unseen else gain < _GAIN or stale >= 4):
                break
        return best._pruned()

    def _laws(self, router: Router | None, routes: Paths | None, times: Array, learned: Push) -> Laws:
        if router is None:
            return Laws(
                **vars(learned), centres=np.zeros((len(times), 1, 0)), curvatures=learned.gains[..., :0]
            )
        paths = routes + router.blank() if routes and self.blank else routes or router.blank()
        roots = np.sqrt(np.diff(times))[:, None]
        drifts, gains = paths.offsets / roots, paths.gains / roots[..., None]
        # A spring's curvature is not the problem's, and normals that are too narrow make for uneven weights.
        true = (
            (paths.figure("contact") == 0) & (paths.figure("damping") == 0) & (paths.figure("settled") == 1)
        )
        curvatures = paths.curvatures * true[:, None, None, None]
        if router.terrain.stops:
            # A path may stop sooner or later than its route, so nothing holds it to the route's timetable.
            last = np.searchsorted(times, router.finish(paths) * (1 - 1e-12)).clip(1, len(roots)) - 1
            steps = np.minimum(np.arange(len(roots)), last[:, None])
            drifts, gains, curvatures = (
                np.take_along_axis(drifts, steps[..., None], axis=1),
                0 * gains,
                0 * curvatures,
            )
        drifts, gains, centres, curvatures = (
            np.nan_to_num(a.swapaxes(0, 1), posinf=0, neginf=0)
            for a in (drifts, gains, paths.centres, curvatures)
        )
        return Laws(drifts + learned.drifts, gains + learned.gains, learned.pulls, centres, curvatures)

    def _mixture(self, levels: list[Laws], lengths: Array, least_share: float) -> Mixture:
        # Each of several starts may want another route.
        least = least_share if len(self.starts) == 1 else max(least_share, 0.5 / len(self.shares))
        shares = np.maximum(self.shares, [_UNGUIDED, *[least] * (len(self.shares) - 1)])
        push, roots = (
            levels[0].mapped(lambda *a: np.concatenate(a), *levels[1:]),
            np.sqrt(lengths)[:, None, None],
        )
        centres = np.concatenate([level.centres[:-1] for level in levels])
        spreads = _spreads(np.concatenate([level.curvatures for level in levels]))
        return Mixture(
            shares / shares.sum(),
            centres,
            push.drifts * roots,
            push.gains * roots[..., None],
            push.pulls,
            *spreads,
        )

    def _try(self, count: int, round: int) -> tuple[Trial, float]:
        setting, laws, times, routes = self.setting, self.laws, self.grid.times, len(self.shares) - 1
        edges, mixture = _edges(self.grid), self._mixture([laws], np.diff(times), 0.5 / routes)
        rollouts = Rollouts(
            setting.process, setting.params, self.grid, setting.real, tracks=1, records=edges, mixture=mixture
        )
        total = min(count * routes, max(256, _TRIAL_ENTRIES // (len(edges) * rollouts.features)))
        each = -(-total // len(self.starts))
        first = _FIRST_TRIAL_PATH + (self.grid.steps * _ROUNDS + round) * 2**24
        records, actions, chosen = rollouts.traces(
            self.starts, first, each, setting.run.seed, setting.threads
        )
        seen = laws.centres.shape[2]
        begun = np.repeat(self.starts, each, axis=0)[:, None, :seen]
        states = np.concatenate([begun, records[..., :seen]], axis=1)
        with np.errstate(all="ignore"):
            departures = wrapped(
                states - laws.centres[edges].swapaxes(0, 1)[chosen.clip(0)], self.periods[:seen]
            )
            actions = actions.reshape(len(self.starts), each)
            actions = actions - actions.min(axis=1, keepdims=True)
            actions += np.log(np.exp(-actions).sum(axis=1, keepdims=True))
        actions = np.where(np.isnan(actions), np.inf, actions).ravel()
        hints, noises = np.split(records[..., -2 - laws.drifts.shape[2] :], [2], axis=2)
        work = len(actions) * (rollouts.step_work * self.grid.steps + 300 * records[0].size)
        return Trial(times[edges], actions, chosen, departures, noises, hints, routes), work

    def _corrected(self, trial: Trial) -> tuple[Self, float]:
        *parts, removed = zip(*map(trial.correction, range(trial.count)), strict=True)
        interval = np.searchsorted(trial.edges, self.grid.times[:-1], "right") - 1
        change = Push(*(np.stack(part, axis=1)[interval] for part in parts))
        # A blank route has no weight while it is learning.
        gain = trial.masses[1:] @ removed + self.blank * removed[-1] / 10
        return replace(self, learned=self.learned.mapped(np.add, change)), float(gain)

    def _with_blank(self) -> Self:
        """For when the weight is not where the action is least: that is likely under strong noise."""
        learned = self.learned.mapped(lambda a: np.concatenate([a, 0 * a[:, :1]], axis=1))
        learned.pulls[:, -1] = bool(self.setting.process.hints)
        shares = np.append(self.shares, self.shares[0])
        return replace(self, blank=True, learned=learned, shares=shares / shares.sum())

    def _pruned(self) -> Self:
        assert self.trial is not None
        kept = self.shares[1:] >= _NEGLIGIBLE * self.shares[1:].max()
        if kept.all() or len(self.starts) > 1 or self.routes is None:
            return self
        renumbered = np.where(kept, kept.cumsum() - 1, -1)
        return replace(
            self,
            used=self.used[kept[: len(self.used)]],
            blank=self.blank and bool(kept[-1]),
            learned=self.learned.mapped(lambda a: a[:, kept]),
            shares=self.shares[np.append(True, kept)],
            trial=replace(
                self.trial, routes=np.append(renumbered, -1)[self.trial.routes], count=int(kept.sum())
            ),
        )


def _edges(grid: Grid) -> NDArray[np.intp]:
    """The steps at which a correction may change: closer together before each break, where costs fall due."""
    ends = np.cumsum(grid.counts)
    stride = -(-grid.steps // (_INTERVALS if grid.paired else 256))
    near = stride >> np.arange(1, 4 if len(ends) <= 4 else 1)
    edges = np.concatenate([np.arange(0, grid.steps, stride), ends[:: -(-len(ends) // 256)], ends[-1:]])
    return np.unique(np.append(edges, (ends[:, None] - near).clip(0)))


def _spreads(curvatures: Array) -> tuple[Array, Array]:
    """A Mixture's spreads and volumes. They are a little wide, which is the safe side."""
    if (curvatures**2).sum(axis=(0, 2, 3)).max(
        initial=0
    ) < 0.1:  # about what they would take off the variance
        return np.zeros((*curvatures.shape[:2], 0)), np.zeros(curvatures.shape[:2])
    values, vectors = np.linalg.eigh(curvatures)
    scales = (1 + 0.9 * values.clip(-0.5))[..., None, :] ** -0.5
    both = [(vectors * scales**power) @ vectors.swapaxes(-1, -2) for power in (1, -1)]
    return np.stack(both, axis=2), np.log(scales).sum(axis=(2, 3))
