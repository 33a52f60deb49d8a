"""A problem as a Gymnasium environment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from numpy.typing import ArrayLike, NDArray

from ocdsl.methods.closed_loop import control_bounds, starts
from ocdsl.methods.exchange.coding import Positions, Values, coding, is_finite
from ocdsl.methods.exchange.stepper import FIRST, LATER, MASK, RESET, Fate, Stepper
from ocdsl.methods.exchange.task import task
from ocdsl.methods.simulation.scenario import settled_by
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.flat import Jacobian, flatten, size, unflatten
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe
from ocdsl.results.solution import Solution
from ocdsl_grammar import Diagnostic

_STEPS, _ENDLESS_DT, _ENDLESS_STEPS, _FORGOTTEN = 200, 0.02, 1000, 1e-6
_SUBSTEPS, _MOST_SUBSTEPS, _MOST_LINEARISED = 8, 4096, 200
_MOST_REMEMBERED = 2**25  # bytes of masks


@dataclass(frozen=True)
class Settings:
    """See `Problem.to_gymnasium`."""

    dt: float | None
    substeps: int | None
    max_steps: int | None
    penalty: float
    miss_cost: float
    flat: bool
    compiled: bool

    def __post_init__(self) -> None:
        for name in ("dt", "substeps", "max_steps", "penalty", "miss_cost"):
            value, whole, cost = getattr(self, name), name.endswith("steps"), name in ("penalty", "miss_cost")
            number: Any = value if isinstance(value, Integral if whole else Real) else math.nan
            if not (number >= 0 if cost else value is None or 0 < number < math.inf):
                wanted = "zero or more" if cost else f"a positive {'whole ' * whole}number"
                raise ProblemError(f"'{name}' cannot be {value!r}; give {wanted}")


class Environment(gymnasium.Env[Any, Any]):
    """The mean of the sum of `gamma**k * reward` is the objective, or minus it for a cost."""

    def __init__(self, recipe: Recipe, solution: Solution | None, settings: Settings) -> None:
        self._made, self._settings = (recipe, solution, settings), settings
        self.spec = EnvSpec("ocdsl/Problem-v0", partial(Environment, *self._made))
        model = self._model = settled_by(recipe.model(), solution) if solution else recipe.model()
        posed, discrete = task(model), model.time.discrete
        if discrete and (settings.dt or settings.substeps):
            raise ProblemError("'dt' and 'substeps' are for continuous time")
        self._first, self._last = (float(model.value(end)) for end in (model.time.start, model.time.end))
        self.dt = 1.0 if discrete else settings.dt or _natural_step(self._last - self._first, posed.rate)
        self.gamma = math.exp(-posed.rate * self.dt)
        self.max_steps = settings.max_steps or _natural_limit(model, posed.rate * self.dt)

        self._seen = coding(posed.model, posed.seen, settings.flat)
        self._mixed = not settings.flat and len({is_finite(model, u) for u in model.controls}) > 1
        groups = [[u] for u in model.controls] if self._mixed else [list(model.controls)]
        self._given = [coding(model, group, settings.flat) for group in groups]
        self._parts = [_space(model, given) for given in self._given]
        self.observation_space = _space(model, self._seen)
        names = [control.name for control in model.controls]
        self.action_space = (
            spaces.Dict(list(zip(names, self._parts, strict=True))) if self._mixed else self._parts[0]
        )

        substeps = 1 if discrete else settings.substeps or _natural_substeps(posed.model, self.dt)
        self._stepper = Stepper(posed, self._seen, self._given, substeps, settings.compiled)
        self._marks = sorted({*self._stepper.marks, *(float(model.value(p.end)) for p in model.phases)})
        self._finite, self._masks = isinstance(self._seen, Positions), dict[bytes, NDArray[np.int8]]()
        self._single = [isinstance(s, spaces.Discrete) for s in (self.observation_space, self.action_space)]
        self.t, self._count, self._luck, self._over = self._first, 0, (1.0, 1.0), True

    def __reduce__(self) -> tuple[Any, ...]:
        """The kernel is tied to its arrays, so a copy is made afresh and then told where the episode is."""
        episode = {name: getattr(self, name) for name in ("t", "_count", "_luck", "_over", "_np_random")}
        return Environment, self._made, (episode, self._stepper.carried, self._stepper.observation)

    def __setstate__(self, state: tuple[dict[str, Any], Array, Array]) -> None:
        episode, self._stepper.carried[:], self._stepper.observation[:] = state
        vars(self).update(episode)

    @property
    def state(self) -> Array:
        """The flat state, as `solution.policy` takes it."""
        return self._stepper.carried[: size(self._model.x)].copy()

    def action(self, control: ArrayLike) -> Any:
        """The action for a flat control, such as `solution.policy(env.t, env.state)`."""
        at = self._model.at(unflatten(self._model.u, np.ravel(control)))
        parts: list[Any] = []
        for given, space in zip(self._given, self._parts, strict=True):
            numbers, inside = given.encoded()
            values = flatten(at, numbers)
            if not at(inside) and not np.isnan(values).any() and not np.isnan(np.ravel(control)).any():
                raise ProblemError(f"the control {np.ravel(control).tolist()} is not in its set")
            # A policy has no control for a state that stops, and there any will do.
            values = np.nan_to_num(values) if at(inside) else np.zeros(len(values))
            parts.append(int(values[0]) if isinstance(space, spaces.Discrete) else values.astype(space.dtype))
        return (
            {u.name: part for u, part in zip(self._model.controls, parts, strict=True)}
            if self._mixed
            else parts[0]
        )

    def action_masks(self) -> NDArray[np.int8]:
        """By action, 1 if it is sure to break nothing in this step."""
        stepper = self._stepper
        if stepper.mask is None:
            raise ProblemError("there is a mask only if the controls are finite, with at most 65,536 values")
        if (mask := self._masks.get(key := stepper.observation.tobytes())) is None:
            stepper.orders[:4] = MASK, self.t - self.dt, self.t, self.t - self._first
            stepper.launch()
            mask = stepper.mask.astype(np.int8).reshape(getattr(self.action_space, "nvec", -1))
            if self._finite and len(self._masks) * (mask.size + 256) < _MOST_REMEMBERED:
                self._masks[key] = mask
        return mask.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        stepper, random = self._stepper, self.np_random
        self.t, self._count, self._over = self._first, 0, False
        self._luck = 1 - random.random(), 1 - random.random()
        random.standard_normal(out=stepper.start_normals)
        stepper.orders[:3] = RESET, self.t - self.dt, self.t
        stepper.launch()
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._over:
            raise gymnasium.error.ResetNeeded("call reset() before step(), and after an episode has ended")
        self._take(action)
        before, began, purpose = self._stepper.observation.copy(), self.t, LATER if self._count else FIRST
        self._count += 1
        end, cost = self._first + self._count * self.dt, 0.0
        end = self._last if end > self._last - 1e-9 * self.dt else end
        for mark in (*(m for m in self._marks if began < m < end), end) if self._marks else (end,):
            paid, miss, fate = self._advance(purpose, mark, began)
            purpose, cost = LATER, cost + paid
            if fate:
                break
        if not fate:
            self._over = truncated = self._count == self.max_steps
            return self._observation(), 0 - cost, False, truncated, self._info()
        self._over, info = True, self._info() | self._ending(fate, miss)
        if fate == Fate.ENDED:
            return (
                self._observation(),
                0 - cost - (miss and self._settings.miss_cost * miss),
                True,
                False,
                info,
            )
        self._stepper.observation[:] = before  # the new state may lie outside the space
        return self._observation(), -float(self._settings.penalty), True, False, info

    def _advance(self, purpose: int, until: float, began: float) -> Sequence[float]:
        stepper = self._stepper
        if len(stepper.step_normals):
            self.np_random.standard_normal(out=stepper.step_normals)
        stepper.orders[:] = purpose, self.t, until, began - self._first, until == self._last, *self._luck
        stepper.launch()
        self.t = until
        return stepper.report.tolist()

    def _take(self, action: Any) -> None:
        target, parts = self._stepper.action, self._parts
        if self._single[1] and isinstance(action, int | np.integer) and 0 <= action < parts[0].n:
            target[0] = action
            return
        try:
            given = [action[u.name] for u in self._model.controls] if self._mixed else [action]
            values = [_checked(part, space) for part, space in zip(given, parts, strict=True)]
        except (TypeError, ValueError, LookupError):
            raise ProblemError(f"the action {action!r} is not in {self.action_space}") from None
        target[:] = np.concatenate(values) if self._mixed else values[0]

    def _observation(self) -> Any:
        values = self._stepper.observation
        return (
            int(values[0]) if self._single[0] else values.astype(np.int64) if self._finite else values.copy()
        )

    def _info(self) -> dict[str, Any]:
        return {} if self._stepper.mask is None else {"action_mask": self.action_masks()}

    def _ending(self, fate: float, miss: float) -> dict[str, Any]:
        if fate == Fate.LAWLESS:
            noises = sorted(self._model.noises, key=lambda noise: noise.law.arguments[-1].constant)
            message = f"these were no probabilities in the step to t = {self.t:g}"
            fix = "they must lie between 0 and 1, and add up to 1"
            raise ProblemError.at(self._model.source, Diagnostic(noises[0].law.span, message, fix))
        return {"broken": fate == Fate.BROKEN, "undefined": fate == Fate.UNDEFINED, "miss": math.sqrt(miss)}


def _space(model: Model, given: Positions | Values) -> Any:
    if isinstance(given, Positions):
        return spaces.MultiDiscrete(given.counts) if given.counts[1:] else spaces.Discrete(given.counts[0])
    low, high = (
        flatten(model.value, [getattr(q.set, end) for q in given.quantities]) for end in ("lower", "upper")
    )
    return spaces.Box(low, high, dtype=np.float64)


def _checked(part: Any, space: Any) -> Array:
    """Raises ValueError. A real value beyond its bounds is clipped later."""
    values = np.asarray(part, float).reshape(space.shape or 1)
    if isinstance(space, spaces.Box):
        fine = not math.isnan(values.dot(values))
    else:
        counts = space.nvec.tolist() if space.shape else [space.n]
        fine = all(
            0 <= value < count and not value % 1 for value, count in zip(values.tolist(), counts, strict=True)
        )
    if not fine:
        raise ValueError
    return values


def _natural_step(horizon: float, rate: float) -> float:
    return horizon / _STEPS if horizon < math.inf else min(_ENDLESS_DT, 0.02 / rate if rate else math.inf)


def _natural_limit(model: Model, decay: float) -> int | None:
    if not model.endless or (model.stop and not decay):
        return None
    return max(2, math.ceil(-math.log(_FORGOTTEN) / decay)) if decay else _ENDLESS_STEPS


def _natural_substeps(model: Model, dt: float) -> int:
    """Ten to the quickest time constant of the dynamics, as they are at a start."""
    if not 0 < size(model.x) <= _MOST_LINEARISED:
        return _SUBSTEPS
    x, u = starts(model, 1, np.random.default_rng(0))[0], np.clip(0, *control_bounds(model))
    at = model.at(
        {model.time.symbol: model.value(model.time.start), **unflatten(model.x, x), **unflatten(model.u, u)}
    )
    slopes = Jacobian([state.dynamics[0].rate for state in model.states], model.x)(at)
    quickest = abs(np.linalg.eigvals(np.where(np.isfinite(slopes), slopes, 0))).max()
    return int(np.clip(math.ceil(10 * dt * quickest), _SUBSTEPS, _MOST_SUBSTEPS))
