"""Estimates on one grid, from a fixed start or a random one. Asking for more samples keeps those drawn."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.launches import Rollouts, Setting
from ocdsl.methods.sampling.steering import Mixture
from ocdsl.methods.sampling.sums import Sums
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.model import Distribution, Model
from ocdsl_codegen.launch import crew

_LAUNCH_WORK = 3e10  # operations between two reports of progress
_HASTE = {"cpu": 1, "cuda": 64}  # a factor on that, where it changes no path
_ROUND_TRIP = 4  # likewise for each worker of a cluster, so that the scheduler's delay is small beside it
_LAUNCH_ENTRIES = 2**21  # of the sums of all starts
_LEAST_ESS, _SAFE_ESS = 10, 100
_TOP_UP_WORK, _PATH_WORK, _RECORD_WORK = 3e11, 1000, 25
_MOST_RECORDS, _MOST_RECORDED = 100, 2**13  # times along the mean path; numbers over all of them


@dataclass(frozen=True)
class Estimate:
    """The keys of `Sums.statistics`, over all the starts."""

    figures: Mapping[str, Array]
    paths: int
    ess: float  # of the worst start
    collapsed: bool
    undefined: int  # paths that came to NaN
    work: float
    nesting: float = 0.0  # what may be left of the bias from taking a logarithm for each start

    def __getitem__(self, name: str) -> Array:
        return self.figures[name]

    def noise(self, name: str) -> Array:
        """A figure's standard error."""
        return np.sqrt(np.maximum(self.figures[name + " variance"], 0))


def starts(model: Model, seed: int, count: int) -> Array:
    """Flat start states. A larger count begins with the same ones."""
    point = {}
    for number, state in enumerate(model.states):
        shape = (count, *state.shape)
        if isinstance(state.start, Distribution):
            arguments = [model.value(argument) for argument in state.start.arguments]
            point[state.symbol] = _draw(
                np.random.default_rng([seed, number]), state.start.name, arguments, shape
            )
        elif state.start is not None:
            point[state.symbol] = np.broadcast_to(model.value(state.start), shape)
    return flatten(model.at(point), [confined(state, state.symbol) for state in model.states])


def _draw(rng: np.random.Generator, law: str, arguments: list[Array], shape: tuple[int, ...]) -> Array:
    if law == "choice":
        values, probabilities = arguments
        chosen = (rng.random(shape)[..., None] >= np.cumsum(probabilities, axis=-1)[..., :-1]).sum(axis=-1)
        return np.take_along_axis(values[None], chosen[..., None], axis=-1)[..., 0]
    if law in ("bernoulli", "binomial"):
        trials = arguments[0].astype(int) if law == "binomial" else 1
        return np.asarray(rng.binomial(trials, arguments[-1], shape), float)
    return np.asarray(getattr(rng, law)(*arguments, shape), float)


def recorded(grid: Grid, setting: Setting) -> NDArray[np.intp]:
    """The steps at which the mean path is kept: even ones and, as far as they fit, the marked times."""
    features = size([*setting.process.observed, *setting.process.integrands, *setting.process.normals])
    even = max(2, min(_MOST_RECORDS if grid.paired else 10 * _MOST_RECORDS, _MOST_RECORDED // features))
    marks = np.cumsum(grid.counts)[:: math.ceil(len(grid.counts) * features / (8 * _MOST_RECORDED))]
    return np.union1d(np.linspace(0, grid.steps, min(even, grid.steps) + 1).round(), marks).astype(np.intp)


class Sampler:
    """From a fixed start."""

    order = 1 / 2  # the standard error falls as this power of the samples

    def __init__(self, diffusion: Diffusion, setting: Setting, grid: Grid, mixture: Mixture) -> None:
        self.diffusion, self.setting, self.model = diffusion, setting, diffusion.model
        self.rollouts = Rollouts(
            setting.process,
            setting.params,
            grid,
            setting.real,
            records=recorded(grid, setting),
            mixture=mixture,
            device=setting.device,
        )
        self._summing_work = _PATH_WORK + _RECORD_WORK * self.rollouts.records * self.rollouts.features
        self._path_work = self.rollouts.step_work * grid.steps + self._summing_work
        self._drawn, self._undefined, self._steps = 0, 0, 0.0
        self._sums: Sums | None = None

    def estimate(self, samples: int) -> Estimate:
        start = starts(self.model, 0, 1)
        haste = _ROUND_TRIP * others.slots if (others := crew.get()) else _HASTE[self.setting.device]
        most = _LAUNCH_WORK * haste / self._path_work
        for count in self._batches(self._drawn, samples, most):
            more = self._launch(start, count)
            self._sums = more if self._sums is None else self._sums + more
        assert self._sums is not None
        figures = {name: values[0] for name, values in self._statistics(self._sums, start).items()}
        ess = float(self._sums.ess[0])
        # A few paths out of many are also a sign that heavier ones have not been seen yet.
        return self._estimate(figures, ess, np.clip(samples / 10, _LEAST_ESS, _SAFE_ESS))

    def _batches(self, done: int, total: int, most: float) -> Iterator[int]:
        batch = max(1, int(most))
        for first in range(done, total, batch):
            self.setting.run.progress(f"sampling on {self.rollouts.grid.steps} steps", first, total)
            yield min(batch, total - first)

    def _launch(self, points: Array, count: int) -> Sums:
        sums = self.rollouts.prepare(points, self._drawn, count)(self.setting.run.seed, self.setting.threads)
        self._drawn += len(points) * count
        self._undefined += int(sums["undefined"].sum())
        self._steps += float(sums["steps"].sum())
        return sums

    def _statistics(self, sums: Sums, points: Array) -> dict[str, Array]:
        model, figures = self.model, dict(sums.statistics())
        at = model.at({model.time.symbol: model.value(model.time.start), **unflatten(model.x, points)})
        figures["control"] = figures["control"] + flatten(at, self.diffusion.passive)
        figures["start"] = flatten(at, self.diffusion.process.observed)
        figures["start squared"] = figures["start"] ** 2
        return figures

    def _estimate(self, figures: dict[str, Array], ess: float, enough: float, nesting: float = 0) -> Estimate:
        work = self._steps * self.rollouts.step_work + self._drawn * self._summing_work
        return Estimate(figures, self._drawn, ess, not ess >= enough, self._undefined, work, nesting)


class NestedSampler(Sampler):
    """From a random start. The controller sees the start, so each one has a logarithm of its own.

    n starts get at least √n paths each, which keeps the logarithm's bias below the standard error.
    """

    order = 1 / 3

    def __init__(self, diffusion: Diffusion, setting: Setting, grid: Grid, mixture: Mixture) -> None:
        super().__init__(diffusion, setting, grid, mixture)
        self._starts, self._worst = 0, math.inf
        self._totals: dict[str, Array] = {}
        self._squares: dict[str, Array] = {}

    @np.errstate(all="ignore")
    def estimate(self, samples: int) -> Estimate:
        count = max(32, math.ceil(samples ** (2 / 3)))
        each = 64 * math.ceil(math.sqrt(count) / 64)
        points = starts(self.model, self.setting.run.seed, count)
        most = min(_LAUNCH_WORK / (self._path_work * each), _LAUNCH_ENTRIES / self.rollouts.width)
        for batch in self._batches(self._starts, count, most):
            self._add(points[self._starts : self._starts + batch], each, max(30, math.sqrt(count) / 2))
            if self._worst < _LEAST_ESS:
                break
        n = self._starts
        figures = {name: total / n for name, total in self._totals.items()}
        # To first order, the logarithm of a mean is short by half the mean's relative variance.
        correction = float(figures["action variance"]) / 2
        for name in ("action", "bias", "control", "control bias"):
            figures[name + " variance"] = (self._squares[name] / n - figures[name] ** 2) / (n - 1)
        figures["action"] = figures["action"] - np.nan_to_num(correction)
        return self._estimate(figures, self._worst, _LEAST_ESS, correction / 4)

    def _add(self, points: Array, each: int, wanted: float) -> None:
        """Starts whose weights are uneven get more paths."""
        sums = self._launch(points, each)
        while (short := sums.ess < wanted).any() and short.sum() * 3 * each * self._path_work < _TOP_UP_WORK:
            for place in np.array_split(np.flatnonzero(short), min(short.sum(), 1 + each // 4096)):
                more = Sums(sums.layout, sums.rows[place]) + self._launch(points[place], 3 * each)
                sums.rows[place] = more.rows
            each *= 4
        self._starts += len(points)
        self._worst = min(self._worst, float(sums.ess.min()))
        for name, values in self._statistics(sums, points).items():
            self._totals[name] = self._totals.get(name, 0) + values.sum(axis=0)
            self._squares[name] = self._squares.get(name, 0) + (values**2).sum(axis=0)
