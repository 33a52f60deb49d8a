"""Finding enough samples, small enough steps and a long enough horizon."""

import math
from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.devices import available
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.grid import Grid, discrete_grid, endless_grid, finite_grid, switches
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.launches import Rollouts, Setting
from ocdsl.methods.sampling.samplers import NestedSampler, Sampler, starts
from ocdsl.methods.sampling.steering import UNGUIDED
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten

DEFAULT_TOL = 1e-2

# Work is counted in operations on one lane, so that a seed gives one answer on fast and slow machines.
_WORK = 5e11  # some ten seconds on two cores; a `tol` of the user's own gets ten times as much
_SPARE_WORK = 5e10  # too little to notice, and spent on the control if the objective needs less
_FIRST_SAMPLES, _GOOD_ESS = 2**13, 1000
_MOST_STEPS, _MOST_DOUBLINGS = 2**17, 48
_TRIAL_PATHS = 512
_MOST_GUIDED, _GUIDE_ENTRIES = 2000, 2**23  # states and controls; numbers in the tables
# A bias of order √dt is this many times what halving the step takes off it.
_ROUGH = 1 / (math.sqrt(2) - 1)


class Search:
    """After `run`, `estimate` and the errors are those of the last sampling."""

    def __init__(self, diffusion: Diffusion, options: Options, run: Run) -> None:
        model, self.diffusion = diffusion.model, diffusion
        real, device = np.dtype(options.precision), available(options.device)
        setting = Setting(diffusion.process, diffusion.params, real, options.threads, run, device)
        self.model = model
        self.guide: Guide | None = None
        self.setting, self.options, self.tol = setting, options, options.tol or DEFAULT_TOL
        self.temperature = abs(diffusion.temperature)
        self.budget = _WORK * (10 if options.tol else 1)
        self.start = float(model.value(model.time.start))
        self.marks = self._marks()
        self.fineness, self.doublings, self.scale = 1, 6 if model.time.discrete else 2, 1.0
        self.samples = min(_FIRST_SAMPLES, options.samples or _FIRST_SAMPLES)
        # What the last two quadruplings of an endless horizon changed.
        self.tail, self.earlier_tail = 0.0, math.inf
        if model.endless and not model.time.discrete:
            self._find_scale()
        if diffusion.targets:
            self.setting = replace(setting, params={**setting.params, **self._spreads()})
        self._restart()

    def run(self) -> None:
        while True:
            self.estimate = self.sampler.estimate(self.samples)
            if self.shorter:
                cut = self.shorter.estimate(self.samples)["action"]
                self.tail = self.temperature * abs(float(cut) - float(self.estimate["action"]))
            if self.unbounded or not (self._rescue() if self.estimate.collapsed else self._improve()):
                return

    @property
    def first_grid(self) -> Grid:
        return self._grid(None)

    @property
    def unbounded(self) -> bool:
        return bool(self.estimate["action"] < -1e200)

    @property
    def value(self) -> float:
        return float(self.diffusion.temperature * self.estimate["action"] + self.diffusion.constants.sum())

    @property
    def costs(self) -> Array:
        """The mean of each term, without what the control adds to it."""
        return self.estimate["outcomes"][:-1] + self.diffusion.constants

    @property
    def goal(self) -> float:
        scale = max(abs(self.value), *abs(self.costs), self.value - self.costs.sum())
        return self.tol * float(np.clip(scale, *self.diffusion.scales))

    @property
    def standard_error(self) -> float:
        return self.temperature * float(self.estimate.noise("action"))

    @property
    def bias(self) -> float:
        return self.temperature * self._roughness * abs(float(self.estimate["bias"]))

    @property
    def error(self) -> float:
        rounding = float(np.finfo(self.setting.real).eps) * math.sqrt(self.grid.steps)
        rest = self.estimate.nesting + rounding * (1 + abs(float(self.estimate["action"])))
        return self._unseen + self.standard_error + self.bias + self.tail + self.temperature * rest

    @property
    def control_error(self) -> Array:
        return self.estimate.noise("control") + self._roughness * abs(self.estimate["control bias"])

    @property
    def _unseen(self) -> float:
        return self.temperature * self.guide.unseen if self.guide else 0.0

    @property
    def _sure_bias(self) -> float:
        """Less what may be the noise in measuring it."""
        return self.bias - 1.5 * self.temperature * self._roughness * float(self.estimate.noise("bias"))

    @property
    def _roughness(self) -> float:
        return _ROUGH if self.diffusion.rough or self.estimate.undefined else 1

    def _improve(self) -> bool:
        """Changes one thing, if anything needs it and the budget allows."""
        wanted = max(self.options.samples or self._needed(), self.samples)
        shrink = (self.samples / wanted) ** self.sampler.order
        allowed = max(self.standard_error * shrink, self.goal / (3 if self.guide else 1e4))
        # An endless horizon's tail need only be well below the tolerance.
        tail = max(allowed, 0 if self.options.samples else self.goal / 4) / 2
        if (
            self.shorter
            and self._is_cut_short(tail)
            and self.doublings < _MOST_DOUBLINGS
            and self.grid.steps < _MOST_STEPS / 4
        ):
            self.doublings, self.earlier_tail = self.doublings + 2, self.tail
            return self._restart()
        if self._refine(self._excess_bias(allowed, shrink)) or self._grow(wanted):
            return True
        within_reach = not self.options.samples and self.error > self.goal > self._sure_bias + self._unseen
        return within_reach and self._grow(min(2 * self.samples, self._affordable(self.budget)))

    def _rescue(self) -> bool:
        """Weights collapse when good paths are rare, and also when the steps are too long to be stable."""
        action, bias = float(self.estimate["action"]), abs(float(self.estimate["bias"]))
        unstable = self.estimate.undefined or math.inf > bias > abs(action) / 10
        refined = (unstable or action == math.inf) and self.fineness < 256 and self._refine(2)
        if isinstance(self.sampler, NestedSampler) or (refined and unstable):
            return bool(refined)
        wanted = self.options.samples or min(
            8 * self.samples, self._affordable(self.budget / (2 if refined else 1))
        )
        return self._grow(wanted) or bool(refined)

    def _needed(self) -> int:
        estimate, power = self.estimate, 1 / self.sampler.order
        factor = (2 * self.standard_error / self.goal) ** power if self.goal else 1
        if not isinstance(self.sampler, NestedSampler):
            factor = max(factor, _GOOD_ESS / estimate.ess)
        noise, control = np.linalg.norm(estimate.noise("control")), np.linalg.norm(estimate["control"])
        for_control = float(3 * noise / (self.tol * max(control, noise) or 1)) ** power
        wanted = (
            min(self.samples * f, self._affordable(work))
            for f, work in ((factor, self.budget), (for_control, _SPARE_WORK))
        )
        return math.ceil(max(wanted))

    def _affordable(self, work: float) -> int:
        return int(self.samples * work / self.estimate.work)

    def _grow(self, wanted: int) -> bool:
        if wanted <= self.samples * (1 if self.options.samples else 1.05):
            return False
        self.samples = min(wanted, 32 * self.samples)
        return True

    def _excess_bias(self, allowed: float, shrink: float) -> float:
        """How many times too large the bias surely is, in the objective or in a control."""
        estimate = self.estimate
        if not math.isfinite(self.bias):
            return 2
        controls = abs(estimate["control bias"]) - 3 * estimate.noise("control bias")
        room = np.maximum(estimate.noise("control") * shrink, self.tol * abs(estimate["control"]) / 2)
        return max(self._sure_bias / allowed if allowed else 0, *(controls[room > 0] / room[room > 0]), 0)

    def _refine(self, excess: float) -> bool:
        if self.options.steps or excess <= 1 or not self.grid.paired:
            return False
        room = self._affordable(self.budget) / (self.options.samples or self.samples)
        room = min(max(room, 4 / self.fineness), _MOST_STEPS / self.grid.steps, 8)
        room = min(room, _GUIDE_ENTRIES / (self.sampler.rollouts.mixture.gains.size or 1))
        if room < 2:
            return False
        factor = 2 ** min(math.ceil(math.log2(excess)), math.floor(math.log2(room)))
        self.fineness *= factor
        self.samples = max(self.samples // factor, min(self.samples, _FIRST_SAMPLES))
        return self._restart()

    def _is_cut_short(self, allowed: float) -> bool:
        """Paths that are still going matter, unless a horizon 16 times as long has changed nothing."""
        going = float(self.estimate["outcomes"][-1])
        never_stop = self.earlier_tail <= allowed and going < 1 - 1e-9
        return self.tail > allowed or (self.temperature * going > allowed and not never_stop)

    def _restart(self) -> bool:
        kind = NestedSampler if Feature.RANDOM_START in features(self.model) else Sampler
        self.grid = self._grid(self.options.steps).finer(self.fineness)
        self.guide = self._guided() if self.setting.process.normals else None
        mixture = self.guide.mixture() if self.guide else UNGUIDED
        self.sampler, self.shorter = kind(self.diffusion, self.setting, self.grid, mixture), None
        if self.model.endless:
            cut = self.grid.until(self.start + self.scale * 2.0 ** (self.doublings - 2))
            self.shorter = kind(self.diffusion, self.setting, cut, mixture.until(cut.steps, self.grid.steps))
        return True

    def _guided(self) -> Guide | None:
        if self.options.guide is None or size([*self.model.x, *self.setting.process.normals]) > _MOST_GUIDED:
            return None
        if self.guide and self.guide.grid.breaks[-1] == self.grid.breaks[-1]:
            return self.guide.on(self.grid).adapted()
        # Routes are searched for on the first grid, whatever the steps.
        first = min(self.first_grid, self.grid, key=lambda grid: grid.steps)
        points = starts(
            self.model, self.setting.run.seed, 32 if Feature.RANDOM_START in features(self.model) else 1
        )
        at = self.model.at({self.model.time.symbol: self.start, **unflatten(self.model.x, points)})
        if self.model.stop and at(self.model.stop.condition).all():
            return None
        guide = Guide.found(self.setting, self.diffusion.terrain, points, first)
        guide = guide if first.steps == self.grid.steps else guide.on(self.grid)
        while not self.options.steps and self.fineness < 8 and guide.unresolved:
            self.fineness, self.grid = 2 * self.fineness, self.grid.finer(2)
            guide = guide.on(self.grid)
        return guide.adapted()

    def _grid(self, steps: int | None) -> Grid:
        if self.model.time.discrete and self.model.endless:
            corners = self.start + 2.0 ** np.arange(self.doublings + 1)
            return discrete_grid(self.start, corners[-1], np.append(self.marks, corners))
        if self.model.time.discrete:
            return discrete_grid(self.start, float(self.model.value(self.model.time.end)), self.marks)
        if self.model.endless:
            return endless_grid(self.start, self.scale, self.doublings, self.marks, steps)
        return finite_grid(self.start, float(self.model.value(self.model.time.end)), self.marks, steps)

    def _marks(self) -> Array:
        """The times that must be on the grid: those of `at`, and those at which the model switches."""
        model, waypoints = self.model, flatten(self.model.value, self.diffusion.waypoints)
        exprs = [state.dynamics[0].rate for state in model.states] + [c.condition for c in model.constraints]
        exprs += [model.stop.condition] if model.stop else []
        times = switches(model, exprs + ([model.objective.value] if model.objective else []))
        taken = np.append(waypoints, [self.start, model.value(model.time.end)])
        return np.append(waypoints, times[~np.isclose(times[:, None], taken, 1e-12, 0).any(axis=1)])

    def _find_scale(self) -> None:
        """A time within which most paths have not ended, and a horizon well past every mark."""
        setting, points = self.setting, starts(self.model, self.setting.run.seed, 16)
        for _ in range(12):
            grid = finite_grid(self.start, self.start + self.scale, np.empty(0), 16)
            rollouts = Rollouts(
                setting.process, setting.params, grid, setting.real, tracks=1, device=setting.device
            )
            states = rollouts.traces(points, 0, 64, setting.run.seed, 1)[0][:, -2:, : size(self.model.x)]
            if (states[:, 0] != states[:, 1]).any(axis=1).mean() > 0.5:
                break
            self.scale /= 4
        last = max([self.scale, *(self.marks[np.isfinite(self.marks)] - self.start)])
        self.doublings += math.ceil(math.log2(last / self.scale))

    def _spreads(self) -> dict[Expr, Array]:
        """The quartiles of each target's residual, from a trial run."""
        model, diffusion, seed = self.model, self.diffusion, self.setting.run.seed
        trial = {target.spread: np.ones(target.spread.shape) for target in diffusion.targets}
        grid = self._grid(self.options.steps or 1024)
        params, setting = {**diffusion.params, **trial}, self.setting
        rollouts = Rollouts(diffusion.process, params, grid, setting.real, tracks=1, device=setting.device)
        paths = rollouts.paths(starts(model, seed, 1)[0], 0, _TRIAL_PATHS, seed)[:, :, : size(model.x)]
        for target in diffusion.targets:
            time = model.value(target.time)
            states = unflatten(model.x, paths[:, np.searchsorted(rollouts.times[1:], time)])
            low, high = np.nanquantile(
                model.at({model.time.symbol: time, **states})(target.residual), (0.25, 0.75), axis=0
            )
            if not np.all(high > low):
                raise Unfit(target.span, "no noise reaches this quantity, so it has no density")
            trial[target.spread] = (high - low) / 1.35
        return trial
