"""The distinct local minima of the action. The search is the same for every seed."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.sampling.guide.descent import Descent, Paths
from ocdsl.methods.sampling.guide.pushes import scouting_pushes, varied_pushes
from ocdsl.methods.sampling.guide.terrain import DURATION, FINISH, PULL, SETTINGS, SOFTNESS, Terrain
from ocdsl.methods.sampling.process import clock
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten

_SOFTNESS, _FINISH, _PULL = (SETTINGS.index(setting) for setting in (SOFTNESS, FINISH, PULL))
MOST_ROUTES, _WINDOW = 12, 20  # a route this much above the least action has no weight
_ITERATIONS, _TIGHTENINGS, _SOFTEST = 150, 20, 0.5
_SCOUTS, _SCOUTED_ENTRIES, _STARTS, _DESCENT_WORK = 2048, 2**22, 62, 3e8
_RUGGED, _EXPLORATIONS, _EXPLORED_STEPS = 6, 16, 4096
_APART = 4  # squared standard deviations, at which paths drawn about one route seldom reach another
_STRETCHES = 2 ** np.array([0, -1, 1, -1 / 3, 1 / 3, -1 / 9, 1 / 9])


class Unbounded(Exception):
    """The action has no lower bound."""


class Router:
    """On one grid of times."""

    def __init__(
        self, terrain: Terrain, params: Mapping[Expr, Array], start: Array, times: Array, threads: int | None
    ) -> None:
        self.terrain, self.start, self.times, self.threads = terrain, start, times, threads
        self.roots, self.noises = np.sqrt(np.diff(times))[:, None], size(terrain.normals)
        self.params = {DURATION: 2 * np.median(times - times[0]), **params}
        if terrain.scales.keys() - params.keys():
            self.params |= dict.fromkeys(terrain.scales, np.array(1.0))
            self.params |= self._scales(self._descent())
        self.descend = self._descent()
        self.crowd = 0.0  # after a search, about how many minima are as good as the best
        self.doubtful = False  # and whether there are so many others that a better one may be missed
        self._rng = np.random.default_rng(len(times))

    def on(self, times: Array) -> "Router":
        return Router(self.terrain, self.params, self.start, times, self.threads)

    def blank(self) -> Paths:
        """The path with no noise."""
        return self._with_gains(self.descend(self._paths(np.zeros((1, len(self.roots), self.noises))), 0))

    def search(self, *known: Paths, thorough: bool = True) -> Paths:
        """The best few minima, with those that are already `known`."""
        paths = sum(known, self.descend(self._starts(), _ITERATIONS, self.threads))
        self.crowd = _crowd(paths)
        paths = self._explored(paths) if thorough and not self.terrain.stops else paths
        paths = distinct(self.settled(distinct(paths, len(paths), paths.figure("merit"))))
        return distinct(self.timed(paths), 4 if self.terrain.stops and self.crowd <= 4 else MOST_ROUTES)

    def carried(self, paths: Paths, times: Array) -> Paths:
        """Routes from another grid. One that stops keeps its drift, so that a longer grid changes nothing."""
        if self.terrain.stops:
            return self._with_gains(self.descend(self._resampled(paths, times), 0))
        return self.refined(paths, times)

    def refined(self, paths: Paths, times: Array) -> Paths:
        """Routes from another grid, as minima on this one. An unstable one survives only small changes."""
        if len(self.times) > 2 * len(times) and len(self.times) % 2:
            paths, times = self.on(self.times[::2]).refined(paths, times), self.times[::2]
        return self.settled(self._resampled(paths, times), 3)

    def _resampled(self, paths: Paths, times: Array) -> Paths:
        before = (
            np.searchsorted(times, self.times[:-1] + self.roots[:, 0] ** 2 / 2).clip(1, len(times) - 1) - 1
        )
        ratio = self.roots / np.sqrt(np.diff(times))[before, None]
        return replace(
            paths,
            centres=interpolated(paths.centres.swapaxes(0, 1), times, self.times, self._periods).swapaxes(
                0, 1
            ),
            offsets=paths.offsets[:, before] * ratio,
            # A gain that suits short steps overshoots on longer ones.
            gains=paths.gains[:, before] * np.minimum(ratio, 1 / ratio)[..., None],
            curvatures=paths.curvatures[:, before],
        )

    def settled(self, paths: Paths, tightenings: int = _TIGHTENINGS) -> Paths:
        """Each at its local minimum, with springs stiff enough to keep it off the walls."""
        paths = self.descend(paths, _ITERATIONS, self.threads)
        for _ in range(tightenings):
            merit, broken = paths.figure("merit"), paths.figure("breach") > 0
            hopeful = broken & (merit < merit[~broken].min(initial=math.inf) + _WINDOW)
            if not hopeful.any():
                break
            paths.settings[hopeful, _SOFTNESS] /= 2
            paths[hopeful] = self.descend(paths[hopeful], _ITERATIONS, self.threads)
        if ((paths.figure("merit") < -1e9) & (paths.figure("settled") == 0) & _runaway(paths)).any():
            raise Unbounded
        return paths

    def sharpened(self, paths: Paths, softness: float) -> Paths:
        """With the springs so stiff that the paths touch their walls."""
        while self.terrain.scales and (soft := paths.settings[:, _SOFTNESS] > softness).any():
            paths.settings[soft, _SOFTNESS] /= 2
            paths = self.descend(paths, _ITERATIONS, self.threads)
        return paths

    def timed(self, paths: Paths) -> Paths:
        """Each with its best time to stop, which Newton's method cannot find."""
        for _ in range(8 if self.terrain.stops and len(paths) else 0):
            trials = self.settled(self._stretched(paths), tightenings=4)
            best = _ranks(trials).reshape(len(paths), -1).argmin(axis=1)
            paths = distinct(trials[np.arange(len(paths)) * len(_STRETCHES) + best])
            if not best.any():
                break
        return paths

    def finish(self, paths: Paths) -> Array:
        return paths.settings[:, _FINISH]

    @property
    def _periods(self) -> Array:
        return flatten(Evaluator(self.params), self.terrain.periods)

    def _descent(self) -> Descent:
        return Descent(self.terrain, self.params, self.times, self._periods)

    def _paths(self, offsets: Array) -> Paths:
        settings = np.zeros((len(offsets), len(SETTINGS)))
        settings[:, _SOFTNESS], settings[:, _FINISH] = _SOFTEST, self.times[-1]
        return Paths.open_loop(self.start, offsets, settings)

    def _with_gains(self, paths: Paths) -> Paths:
        gains, curvatures = (np.zeros((*paths.offsets.shape, n)) for n in (len(self.start), self.noises))
        return replace(paths, gains=gains, curvatures=curvatures)

    def _scales(self, descend: Descent) -> dict[Expr, Array]:
        """How far the noise typically spreads each distance that has a spring."""
        terrain, count = self.terrain, 32
        normals = np.random.default_rng(0).standard_normal((count, len(self.roots), self.noises))
        chosen = np.unique(np.linspace(0, len(self.roots) - 1, 16).astype(int))
        states = descend(self._paths(normals), 0).centres[:, chosen + 1].reshape(-1, len(self.start))
        point = clock(terrain.time, *(np.tile(self.times[chosen + k], count) for k in (0, 1)))
        point |= unflatten(
            terrain.normals, normals[:, chosen].reshape(-1, self.noises) / len(self.roots) ** 0.5
        )
        at = Evaluator({**self.params, **point, **unflatten(terrain.states, states)})
        scales = {}
        for scale, distance in terrain.scales.items():
            values = np.nan_to_num(at(distance)).reshape(count, -1)
            spreads = np.ptp(np.quantile(values, (0.16, 0.84), axis=0), axis=0) / 2
            usable = spreads[(spreads > 0) & (spreads < 1e100)]
            scales[scale] = np.median(usable) if len(usable) else np.array(1.0)
        return scales

    def _starts(self) -> Paths:
        """No push at all, the file's guess, and the best of many smooth pushes of each size and side."""
        steps, width = len(self.roots), len(self.start) + self.noises
        groups = self._groups
        each = int(np.clip(_SCOUTED_ENTRIES / (steps * width), groups, _SCOUTS)) // groups
        scouts = self.descend(self._scouts(groups, each), 0, self.threads)
        best = scouts.figure("merit").reshape(groups, each).argmin(axis=1)
        plain = self._paths(np.zeros((2, steps, self.noises)))
        if self.terrain.guessed:
            plain.settings[1, _PULL] = 100
            plain = self.descend(plain, _ITERATIONS)
            plain.settings[1, _PULL] = 0
            return plain + self._with_gains(scouts[np.arange(groups) * each + best])
        return plain[:1] + scouts[np.arange(groups) * each + best]

    def _scouts(self, groups: int, each: int) -> Paths:
        finish = np.full(groups * each, self.times[-1])
        if self.terrain.stops:  # each group has one time, so that short ones are kept
            steps = np.ceil(len(self.roots) ** self._rng.uniform(0.2, 1.2, groups)).clip(1, len(self.roots))
            finish = self.times[np.repeat(steps.astype(int), each)]
        paths = self._paths(scouting_pushes(self._rng, self.times, finish, self.noises, each))
        paths.settings[:, _FINISH] = finish
        return paths

    def _explored(self, paths: Paths) -> Paths:
        """Among many different minima, the best may have a small basin that is slow to descend."""
        self.doubtful = bool(_rises(paths).sum() >= _RUGGED)
        if not self.doubtful:
            return paths
        count = self._groups + 2
        for _ in range(min(_EXPLORATIONS, _EXPLORED_STEPS // len(self.roots))):
            parents = distinct(paths, 4, paths.figure("merit"))
            parents = parents[np.arange(count // 2) % len(parents)]
            fresh = self._with_gains(self._paths(varied_pushes(self._rng, self.times, parents.offsets)))
            paths += self.descend(fresh + self._hastened(parents), 4 * _ITERATIONS, self.threads)
            paths = paths[np.argsort(paths.figure("merit"))[:count]]
        return paths

    def _hastened(self, paths: Paths) -> Paths:
        """Each with its beginning cut off, and its feedback left to catch up: a swing fewer, say."""
        rows, steps = np.arange(len(paths))[:, None], len(self.roots)
        later = np.minimum(np.arange(steps + 1) + self._rng.integers(0, steps // 2 + 1, rows.shape), steps)
        centres, laws = paths.centres[rows, later], np.minimum(later[:, :-1], steps - 1)
        centres[:, 0] = self.start
        return replace(
            paths, centres=centres, offsets=paths.offsets[rows, laws], gains=paths.gains[rows, laws]
        )

    @property
    def _groups(self) -> int:
        return int(
            np.clip(_DESCENT_WORK / (len(self.roots) * (len(self.start) + self.noises) ** 3), 6, _STARTS)
        )

    def _stretched(self, paths: Paths) -> Paths:
        """Each route, slower and faster."""
        paths = paths[np.repeat(np.arange(len(paths)), len(_STRETCHES))]
        factors, first = np.tile(_STRETCHES, len(paths) // len(_STRETCHES)), self.times[0]
        old = self.finish(paths) - first
        later, earlier = (
            np.searchsorted(self.times, first + old * factors, side) for side in ("left", "right")
        )
        last = np.where(factors > 1, later, earlier - 1).clip(1, len(self.roots))
        factors = np.where(factors == 1, 1, (self.times[last] - first) / old)[:, None]
        middles = self.times[:-1] + self.roots[:, 0] ** 2 / 2
        before = np.searchsorted(self.times, first + (middles - first) / factors).clip(1, len(self.roots)) - 1
        drifts = (
            np.take_along_axis(paths.offsets / self.roots, before[..., None], axis=1) / factors[..., None]
        )
        paths.settings[:, _FINISH] = first + old * factors[:, 0]
        return Paths.open_loop(self.start, drifts * self.roots, paths.settings)


def weighty(paths: Paths) -> NDArray[np.bool_]:
    """Which are near enough to the least action to matter."""
    ranks = _ranks(paths)
    return np.asarray(np.isfinite(ranks) & (ranks <= ranks.min(initial=math.inf) + _WINDOW))


def distinct(paths: Paths, most: int = MOST_ROUTES, ranks: Array | None = None) -> Paths:
    """The best, and then the best that differ from it and from each other."""
    ranks = _ranks(paths) if ranks is None else ranks
    order = np.argsort(ranks, kind="stable")[: np.isfinite(ranks).sum()]
    close = ranks[order] <= ranks.min(initial=math.inf) + _WINDOW
    flat = paths.offsets[order].reshape(len(order), paths.offsets[:1].size)
    with np.errstate(all="ignore"):
        apart = np.array([((flat - other) ** 2).sum(axis=1) for other in flat])
    limit = 0.1
    while True:
        kept: list[int] = []
        for candidate in range(len(order)):
            if (apart[candidate, kept] > limit).all():
                kept.append(candidate)
        # Near copies of one route must not crowd out another that matters as much.
        if close[kept].sum() <= most:
            return paths[order[kept[:most]]]
        limit *= 1.3


def _rises(paths: Paths) -> NDArray[np.bool_]:
    """In order of action, whether each minimum is clearly worse than the last."""
    merits = np.sort(paths.figure("merit")[paths.figure("settled") == 1])
    return np.asarray(np.diff(merits) > 1 + 1e-4 * abs(merits[1:]))


def _crowd(paths: Paths) -> float:
    """Minima that only one start found suggest how many none did (Chao 1984)."""
    merit = paths.figure("merit")
    flat = paths.offsets[(merit < merit.min() + 2) & (paths.figure("settled") == 1)]
    finds = np.array([(((flat - other) ** 2).sum(axis=(1, 2)) < _APART).sum() for other in flat])
    once, twice = (finds == 1).sum(), (finds == 2).sum() / 2
    return float((1 / finds).sum() + once * (once - 1) / (2 * (twice + 1)))


def _ranks(paths: Paths) -> Array:
    """A path through a wall counts only if all go through one."""
    merit, broken = paths.figure("merit"), paths.figure("breach") > 0
    return np.where(broken, math.inf, merit) if (np.isfinite(merit) & ~broken).any() else merit


def _runaway(paths: Paths) -> Array:
    return np.asarray(abs(paths.offsets).max(axis=(1, 2)) > 1e7)


@np.errstate(invalid="ignore")
def wrapped(differences: Array, periods: Array) -> Array:
    """The short way round, where a period is above 0."""
    return differences - periods * np.round(differences / np.where(periods > 0, periods, math.inf))


@np.errstate(invalid="ignore")
def interpolated(states: Array, times: Array, wanted: Array, periods: Array) -> Array:
    """Linearly along the first axis."""
    before = np.searchsorted(times, wanted, "right").clip(1, len(times) - 1) - 1
    fractions = ((wanted - times[before]) / np.diff(times)[before]).clip(0, 1)
    change = wrapped(states[before + 1] - states[before], periods)
    return np.asarray(states[before] + fractions.reshape(-1, *[1] * (states.ndim - 1)) * change)
