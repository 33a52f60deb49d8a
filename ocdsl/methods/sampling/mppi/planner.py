"""One plan, carried from call to call."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling.devices import available
from ocdsl.methods.sampling.mppi.failure import no_survivor
from ocdsl.methods.sampling.mppi.memory import Dial, Mode
from ocdsl.methods.sampling.mppi.reach import natural_reach
from ocdsl.methods.sampling.mppi.sampler import Sampler
from ocdsl.methods.sampling.mppi.scope import task
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from ocdsl.methods.sampling.mppi import PlanOptions

STEPS = 50
_FRACTION = 0.025  # of the paths count
_NOISY_FRACTION = 0.6  # under the model's own noise, or a few extreme draws of it would decide
_ENOUGH, _FRACTIONS = (
    100,
    (0.01, 0.1),
)  # with a λ, weights are tempered to keep so many paths, within these shares
SMOOTHING = 0.125  # of the horizon
# What a repair tries: sigma as a share of the reach, and from how many steps before the paths are lost.
TRIES = ((1, 3), (1, math.inf), (1 / 4, 8), (1 / 4, math.inf), (1 / 16, math.inf), (4, math.inf))
REPAIRS = 8  # rounds of those without progress
MOST_GRACE = 0.2  # of the horizon
# Plain numbers index an array faster than the members of an enum.
_STEPS, _SHIFT, _SURVIVORS = int(Dial.STEPS), int(Dial.SHIFT), int(Dial.SURVIVORS)


class SampledPlanner:
    _sampler: Sampler

    def __init__(self, options: PlanOptions, run: Run) -> None:
        available(options.device)
        self._options, self._seed = options, run.seed
        self._model: Model | None = None
        self.reset()

    def reset(self) -> None:
        self._start, self._dt = math.inf, math.nan
        self._report: tuple[str, bool] | None = None  # the last call's status, and whether it was warm
        self._last: tuple[Sampler, Model, float, float, Array] | None = None

    def step(self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None) -> Array:
        assert end is not None
        if model is not self._model:
            self._adopt(model, end - start)
        steps = self._count(end - start)
        if steps > self._sampler.capacity:
            self._build(model, steps)
        sampler, memory, dt = self._sampler, self._sampler.memory, (end - start) / steps
        shift = (start - self._start) / self._dt
        if shift == 0:  # a caller that gives no time has still moved on, unless it asks the same again
            shift = x.tobytes() != sampler.state.tobytes()
        warm = 0 <= shift < memory[_STEPS] + 0.5
        sampler.state[:] = x
        memory[_STEPS], memory[_SHIFT] = steps, shift
        if not abs(dt - self._dt) <= 1e-9 * dt:
            self._pace(dt)
        self._start = start
        sampler.open(start, end, self._dt)
        if sampler.grace:
            sampler.forgive(0)
        if not warm:
            self._begin(start)
        for _ in range(self._options.iterations + (0 if warm else self._options.warmup)):
            sampler.update()
            if not memory[_SURVIVORS]:
                self._repair(warm)
        self._report, self._last = ("solved", warm), (sampler, model, start, end, memory.copy())
        return self._controls(sampler, sampler.plan[0]) if self._rounds else sampler.plan[0].copy()

    def prepare(self, model: Model) -> tuple[float, float]:
        """Compile now. Gives the length of a step, and roughly the operations of an update."""
        self._adopt(model, 0)
        return 1 if self._discrete else self._pitch, self._sampler.work

    @property
    def diagnostics(self) -> dict[str, Any]:
        if self._report is None:
            return {}
        sampler, memory = self._sampler, self._sampler.memory
        return {
            "status": self._report[0],
            "warm": bool(self._report[1]),
            "ess": float(memory[Dial.ESS]),
            "ess_fraction": float(memory[Dial.ESS]) / sampler.paths,
            "survivors": int(memory[Dial.SURVIVORS]),
            "undefined": int(memory[Dial.UNDEFINED]),
            "grace": sampler.grace,
            "temperature": float(memory[Dial.TEMPERATURE]),
            "sigma": memory[Dial.FOCUS] * sampler.reach,
        }

    def plan(self) -> Solution | None:
        if self._last is None:
            return None
        sampler, model, start, end, memory = self._last
        now = sampler.memory.copy()
        sampler.memory[:] = memory
        sampler.tables.set(model.param_values)
        path, cost = self._traced(sampler, start, end)
        sampler.memory[:] = now
        if self._model is not None and sampler is self._sampler:
            sampler.tables.set(self._model.param_values)
        return Solution(
            objective=cost + flatten(model.value, [part.constant for part in sampler.task.plant.costs]).sum(),
            error=math.inf,
            t=path.pop(model.time.symbol),
            trajectory={quantity.name: values for quantity, values in path.items()},
            control={u.name: path[u][0] for u in model.u},
            control_error={u.name: np.full(u.shape, np.inf) for u in model.u},
        )

    def _traced(self, sampler: Sampler, start: float, end: float) -> tuple[dict[Expr, Array], float]:
        """The time, states and controls along the plan, and its cost."""
        model, steps = sampler.task.model, int(sampler.memory[Dial.STEPS])
        sampler.open(start, end, (end - start) / steps)
        states, cost = sampler.trace()
        controls = self._controls(sampler, sampler.plan[[*range(steps), steps - 1]])
        times = {model.time.symbol: np.linspace(start, end, steps + 1)}
        return times | unflatten(model.x, states) | unflatten(model.u, controls), cost

    def _controls(self, sampler: Sampler, levers: Array) -> Array:
        task = sampler.task
        return flatten(task.model.at(unflatten(task.levers, levers)), list(task.controls.values()))

    def _count(self, length: float) -> int:
        """A horizon that shrinks keeps its steps, and loses them one by one."""
        if self._discrete:
            return round(length)
        return max(1, min(self._sampler.capacity, round(length / self._pitch)))

    def _adopt(self, model: Model, length: float) -> None:
        """New values of params go straight into the tables, unless the sampler was built on them."""
        old = self._model
        if old is not None and model.states is old.states:
            pairs = zip(model.params, old.params, strict=True)
            changed = {new.symbol: new.value for new, before in pairs if new is not before}
            settled = self._sampler.task.settled.intersection(changed)
            if all(np.array_equal(changed[s], old.param_values[s]) for s in settled):
                self._sampler.tables.set(changed)
                self._model = model
                return
        steps, self._discrete = self._options.steps, model.time.discrete
        whole = float(model.value(model.time.end - model.time.start))
        if self._discrete and steps not in (None, round(whole)):
            raise ProblemError(f"in discrete time a plan has {whole:g} steps; set 'horizon', not 'steps'")
        self._pitch = whole / (steps or STEPS)
        self._build(model, round(max(length, whole)) if self._discrete else steps or STEPS)

    def _build(self, model: Model, capacity: int) -> None:
        options, old = self._options, None if self._model is None else self._sampler
        sigma = _sigma(model, options.sigma)
        own_noise = options.sigma is None and options.temperature is None and not options.smoothing
        made = task(model, own_noise=own_noise, nominal=options.nominal)
        fraction = _NOISY_FRACTION if made.plant.process.normals else _FRACTION
        if made.natural:
            fraction = float(np.clip(_ENOUGH / options.samples, *_FRACTIONS))
        real = np.dtype(options.precision)
        sampler = Sampler(
            made, real, options.samples, capacity, fraction, self._seed, options.threads, options.device
        )
        memory = sampler.memory
        self._adapts, self._rounds = sigma is None and not made.natural, bool(made.whole.any())
        if old is not None and old.memory.shape == memory.shape and old.plan.shape == sampler.plan.shape:
            memory[: len(Dial)], sampler.state[:], sampler.plan[:] = (
                old.memory[: len(Dial)],
                old.state,
                old.plan,
            )
            sampler.base[:], sampler.reach[:] = old.base, old.reach
        if old is not None and (made.natural is None) != (old.task.natural is None):
            memory[Dial.STEPS] = -1  # nothing to go on from
        memory[Dial.RATE], memory[Dial.ADAPTS] = options.rate, self._adapts
        memory[Dial.FRACTION] = 0 if options.temperature else fraction
        memory[Dial.LAMBDA] = made.natural.temperature if made.natural else 0
        if sigma is not None:
            sampler.reach[:] = sigma
        if not memory[Dial.HELD]:
            self._start = math.inf
        self._model, self._sampler = model, sampler
        self._pace(self._dt)

    def _pace(self, dt: float) -> None:
        """Set what depends on the length of a step."""
        sampler, smoothing = self._sampler, self._options.smoothing
        sampler.memory[Dial.STRETCH], self._dt = dt / self._dt, dt
        if natural := sampler.task.natural:
            sampler.reach[:] = np.sqrt(natural.temperature / (natural.weights * dt))
            smoothing = 0
        elif smoothing is None:
            smoothing = SMOOTHING * sampler.capacity * dt
        sampler.memory[Dial.CORRELATION] = math.exp(-dt / smoothing) if smoothing else 0

    def _begin(self, start: float) -> None:
        """From the file's guess, or else from the control nearest to zero."""
        sampler, memory, task = self._sampler, self._sampler.memory, self._sampler.task
        assert self._model is not None
        at = self._model.at({task.model.time.symbol: start + self._dt * np.arange(sampler.capacity)})
        guesses = [self._model.guesses.get(u, 0 * u) for u in task.model.u]
        sampler.plan[:] = np.clip(np.nan_to_num(flatten(at, guesses)), task.low, task.high)
        memory[Dial.SHIFT], memory[Dial.STRETCH], memory[Dial.HELD] = 0, 1, memory[Dial.STEPS]
        memory[Dial.FOCUS] = 1
        memory[Dial.TEMPERATURE] = self._options.temperature or memory[Dial.LAMBDA] or 1e-30
        if self._adapts:
            fraction, memory[Dial.FRACTION], memory[Dial.ADAPTS] = memory[Dial.FRACTION], 0, 0
            sampler.base[:] = sampler.reach[:] = natural_reach(sampler)
            memory[Dial.FRACTION], memory[Dial.ADAPTS] = fraction, 1
        sampler.probe()  # for the first temperature

    def _repair(self, warm: bool) -> None:
        """Move the plan towards the paths that live longest, until one survives.

        A plant can overshoot a limit that the last plan only touched, so a warm plan gets steps of grace.
        """
        sampler, memory = self._sampler, self._sampler.memory
        focus, most = memory[Dial.FOCUS], math.ceil(MOST_GRACE * memory[Dial.STEPS]) if warm else 0
        lived, plan, failures = -1.0, sampler.plan.copy(), 0
        while failures < REPAIRS * len(TRIES):
            rounds, turn = divmod(failures, len(TRIES))
            sampler.forgive(max(sampler.grace, min(2**rounds // 2, most)))
            width, back = TRIES[turn]
            memory[Dial.FOCUS], memory[Dial.SPARED], memory[Dial.MODE] = (
                width,
                max(lived - back, 0),
                Mode.REPAIR,
            )
            try:
                sampler.update()
            finally:
                memory[Dial.FOCUS], memory[Dial.SPARED], memory[Dial.MODE] = focus, 0, Mode.SEARCH
            if memory[Dial.SURVIVORS]:
                return
            longest = -memory[Dial.LEAST]
            failures = 0 if longest > lived else failures + 1
            if longest >= lived:
                lived, plan[:] = longest, sampler.plan
            sampler.plan[:] = plan
        assert self._model is not None
        path, _ = self._traced(sampler, self._start, self._start + self._dt * memory[Dial.STEPS])
        error = no_survivor(self._model, path, sampler.paths, int(memory[Dial.UNDEFINED]))
        self._report, self._start = (error.status, warm), math.inf
        raise error


def _sigma(model: Model, given: Any) -> Array | None:
    if given is None:
        return None
    try:
        sigma = np.broadcast_to(np.ravel(np.array(given, float)), size(model.u))
    except (TypeError, ValueError):
        sigma = np.array(np.nan)
    if not ((sigma >= 0) & (sigma < np.inf)).all() or not sigma.any():
        counts = "a positive number" + (f", or {size(model.u)}: one a control" if size(model.u) > 1 else "")
        raise ProblemError(f"the option 'sigma' cannot be {given!r}; give {counts}")
    return sigma
