"""Many paths under a policy, by NumPy: a check that shares nothing with the method that gave the policy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, cost, features
from ocdsl.model.conditions import relaxed
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.functionals import discounted, functionals, lift
from ocdsl.model.graph import substitute, symbol
from ocdsl.model.model import Distribution, Model

Policy = Callable[[Array, Array], Array]  # from (runs,) times and (runs, states), to (runs, controls)
Flags = np.typing.NDArray[np.bool_]

_BEYOND = (
    *(Feature.VARIABLE, Feature.FINITE_VARIABLE, Feature.PHASES, Feature.FREE_START),
    *(Feature.UNKNOWN, Feature.OBSERVATIONS, Feature.KL),
)
_SLACK = 1e-6  # in a bound or a constraint
_LONG = 20.0  # stands for an infinite horizon that has no discount to measure it by
_SMOOTH = 10.0  # steps × the share of a step's move that is Heun's correction: 5% at 200 steps
_MOST_SPLITS = 16  # of a step
_BISECTIONS = 8


@dataclass(frozen=True)
class Runs:
    """Means and figures are over the paths that keep to the constraints, if any do."""

    t: Array
    x: Array  # the mean flat state at each time; a stopped path stays where it is
    x_sd: Array
    u: Array
    u_sd: Array
    least: Array  # of each state, over all paths and times
    greatest: Array
    costs: Array  # of each path; inf where it breaks a constraint
    cost: float  # the objective
    error: float  # one standard error of that; the time step adds to it
    terms: Mapping[str, float]
    term_errors: Mapping[str, float]  # standard errors
    violation_fraction: float
    running_fraction: float  # of paths that had not stopped by the last time
    roughness: float  # about half the time step, times the closed loop's quickest rate


def simulate(
    model: Model,
    policy: Policy | None,
    runs: int,
    steps: int,
    seed: int,
    *,
    quiet: bool = False,
    glance: bool = False,
) -> Runs:
    """A policy of None holds each control as near zero as it may be; `quiet` leaves out Wiener noise.

    Unless this is a `glance`, the steps are split where the closed loop is too quick for them, and a horizon
    with no end and no discount grows until the paths settle. Raises Unfit for what it cannot run.
    """
    found = features(model)
    for feature in (f for f in _BEYOND if f in found):
        raise Unfit(found[feature][0], feature.value.format(found[feature][1]))
    discount = discounted(model, cost(model).running) if model.endless else None
    rate = float(model.value(discount[0])) if discount else 0
    duration = float(model.value(model.time.end - model.time.start))
    duration = duration if duration < math.inf else 12 / rate if rate > 0 else _LONG

    def run(duration: float, steps: int, splits: float = 1) -> Runs:
        with np.errstate(all="ignore"):
            return _Simulation(model, policy, runs, seed, quiet, glance).run(duration, steps, splits, rate)

    result = run(duration, steps)
    if model.endless and model.stop and result.running_fraction > 1e-3 and rate <= 0:
        result = run(duration := 10 * duration, 4 * steps)
    if not (result.running_fraction or model.time.discrete) and (needed := np.ptp(result.t)) < duration / 4:
        result = run(duration := min(duration, 2 * needed) or duration, steps)
    if glance:
        return result
    splits = result.roughness * steps / _SMOOTH
    if splits > 1:
        result = run(duration, steps, min(splits, _MOST_SPLITS))
    for _ in range(4 if model.endless and not model.stop and rate <= 0 else 0):
        if _settled(result) or 4 * splits > _MOST_SPLITS:
            break
        result = run(duration := 4 * duration, steps, splits := 4 * splits)
    return result


def _settled(runs: Runs) -> bool:
    """Whether the states' law is the same in the second quarter of the time as in the second half."""
    n = len(runs.t)
    change = sum(abs(v[n // 4 : n // 2].mean(axis=0) - v[n // 2 :].mean(axis=0)) for v in (runs.x, runs.x_sd))
    return bool((change <= 0.1 * runs.x_sd[-1] + 1e-3 * np.ptp(runs.x, axis=0)).all())


def control_bounds(model: Model) -> list[Array]:
    return [flatten(model.value, [getattr(u.set, end) for u in model.controls]) for end in ("lower", "upper")]


def draw(law: Distribution, at: Evaluator, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Of this shape, batch included. A Wiener noise is drawn over unit time."""
    arguments = [at(argument) for argument in law.arguments]
    if law.name == "wiener":
        normals = rng.standard_normal(shape)
        if law.arguments[0].shape == shape[1:]:
            return np.sqrt(arguments[0]) * normals
        values, vectors = np.linalg.eigh(arguments[0])
        return np.asarray(np.einsum("...ij,...j->...i", vectors, np.sqrt(values.clip(min=0)) * normals))
    if law.name == "choice":
        outcomes, chances = (np.broadcast_to(a, (*shape, a.shape[-1])) for a in arguments)
        chosen = (rng.random((*shape, 1)) > chances.cumsum(axis=-1)[..., :-1]).sum(axis=-1, keepdims=True)
        return np.take_along_axis(outcomes, chosen, axis=-1)[..., 0]
    if law.name in ("bernoulli", "binomial"):
        return rng.binomial(arguments[0].astype(int) if arguments[1:] else 1, arguments[-1], shape).astype(
            float
        )
    return np.asarray(getattr(rng, law.name)(*arguments, shape), float)


def starts(model: Model, runs: int, rng: np.random.Generator) -> Array:
    def start(given: Expr | Distribution | None, x: Expr) -> Array:
        assert given is not None
        shape = (runs, *x.shape)
        return (
            np.broadcast_to(model.value(given), shape)
            if isinstance(given, Expr)
            else draw(given, model.value, rng, shape)
        )

    return np.hstack(
        [np.empty((runs, 0)), *(start(s.start, s.symbol).reshape(runs, -1) for s in model.states)]
    )


class _Simulation:
    def __init__(
        self, model: Model, policy: Policy | None, runs: int, seed: int, quiet: bool, glance: bool
    ) -> None:
        self.model, self.runs, self.rng = model, runs, np.random.default_rng(seed)
        self.volume = 0 if quiet else 1
        rest = np.clip(0, *control_bounds(model))
        self.policy = policy or (lambda t, x: np.tile(rest, (runs, 1)))
        self.terms = model.objective.terms if model.objective else ()
        exprs, self.lifted = lift(
            [*(t.value for t in self.terms), *(c.condition for c in model.constraints if c.once)]
        )
        self.values, self.once = exprs[: len(self.terms)], exprs[len(self.terms) :]
        self.always = [relaxed(c.condition, _SLACK) for c in model.constraints if not c.once]
        for constraint in (c for c in model.constraints if not c.once and c.condition.whole):
            raise Unfit(constraint.span, "a constraint compares the path with its own past or future")
        if any(f.body.mentions("auxiliary") for f in self.lifted):
            raise Unfit(self.terms[0].span if self.terms else model.time.span, "one functional holds another")
        for term, value in zip(self.terms, self.values, strict=True):
            if any(f.free for f in functionals(value)):
                raise Unfit(term.span, "it has a family of variances")
        self.sums = {f.symbol: np.zeros((runs, *f.symbol.shape)) for f in self.lifted}
        self.lower, self.upper = (
            flatten(model.value, [getattr(s.set, e) for s in model.states]) for e in ("lower", "upper")
        )
        self.kinds = np.repeat([str(s.boundary) for s in model.states], [x.size for x in model.x])
        self.rates = [state.dynamics[0].rate for state in model.states]
        self.squares = np.zeros((2, size(model.x)))  # of Heun's corrections, and of the moves
        stop = model.stop.condition if model.stop and model.noises and not (quiet or glance) else None
        self.border = None if stop is None or stop.mentions("control") else stop

    def run(self, duration: float, steps: int, splits: float, rate: float) -> Runs:
        model = self.model
        first = float(model.value(model.time.start))
        marks = [float(model.value(f.time)) for f in self.lifted if f.time is not None]
        even = first + (
            np.arange(math.ceil(duration) + 1) if model.time.discrete else np.linspace(0, duration, steps + 1)
        )
        shown = np.union1d(even, [mark for mark in marks if mark <= even[-1]]).astype(float)
        # A discount hides the error of later steps, as long as they stay stable.
        counts = np.ceil(max(splits, 1) * np.exp(-max(rate, 0) * (shown[:-1] - first) / 3).clip(1 / 4))
        parts = (np.linspace(a, b, int(n), False) for a, b, n in zip(shown, shown[1:], counts, strict=False))
        times = np.concatenate([*parts, shown[-1:]])
        x = starts(model, self.runs, self.rng)
        running, kept = np.ones(self.runs, bool), np.ones(self.runs, bool)
        ts: list[float] = []
        xs: list[Array] = []
        us: list[Array] = []
        for t, later in zip(times, [*times[1:], None], strict=True):
            u = us[-1] if later is None and model.time.discrete else self.policy(np.full(self.runs, t), x)
            at = self._at(t, x, u)
            stopping = running & (at(model.stop.condition) != 0) if model.stop else np.zeros(self.runs, bool)
            ending = running if later is None and not model.endless else stopping
            self._take_instants(at, t, t == first, running, ending)
            kept &= ~running | self._allowed(at, x, later is None)
            running &= ~stopping
            if not kept.all() and ((inside := np.clip(x, self.lower, self.upper)) != x).any():
                # Outside their sets the dynamics may blow up, which would say nothing of where paths go.
                at = self._at(t, x := np.where(kept[:, None], x, inside), u)
            if t == shown[len(ts)] or not running.any():
                ts.append(t)
                xs.append(x)
                us.append(u * running[:, None])
            if later is None or not running.any():
                break
            x = np.where(running[:, None], self._step(at, x, u, t, later, running, duration), x)
        return self._summary(np.array(ts), np.array(xs), np.array(us), kept, running)

    def _at(self, t: float, x: Array, u: Array) -> Evaluator:
        model = self.model
        at = model.at({model.time.symbol: t, **unflatten(model.x, x), **unflatten(model.u, u)})
        for noise in model.noises if model.time.discrete else ():
            at.bind(noise.symbol, draw(noise.law, at, self.rng, (self.runs, *noise.symbol.shape)))
        return at

    def _take_instants(self, at: Evaluator, t: float, first: bool, running: Flags, ending: Flags) -> None:
        for f in self.lifted:
            now = first if f.op == "initial" else f.time is not None and self.model.value(f.time) == t
            if (which := ending if f.op == "final" else running & now).any():
                self.sums[f.symbol][which] = at(f.body)[which]

    def _allowed(self, at: Evaluator, x: Array, last: bool) -> Flags:
        slack = _SLACK * (1 + abs(x))
        allowed = ((self.lower - slack <= x) & (x <= self.upper + slack)).all(axis=1)
        for condition in self.always:
            if not (last and condition.mentions("control", "noise")):
                allowed &= at(condition) != 0
        return np.asarray(allowed)

    def _step(
        self, at: Evaluator, x: Array, u: Array, t: float, later: float, running: Flags, duration: float
    ) -> Array:
        """Heun's rule for the drift and the integrals, and Euler's for the noise."""
        model, dt, after = self.model, later - t, at
        moved, caught = flatten(at, self.rates), np.zeros(self.runs, bool)
        if not model.time.discrete:
            shaken = x + self._shake(at, dt)
            trial = self._confined(shaken + dt * moved)
            after = self._at(later, trial, self.policy(np.full(self.runs, later), trial))
            correction = dt * (flatten(after, self.rates) - moved) / 2
            moved = shaken + dt * moved + correction
            self.squares += np.nansum(np.array([correction, moved - x])[:, running] ** 2, axis=1)
            if self.border is not None:
                shakes = [self._shake(self._at(t, x, u), dt)[running] for _ in range(2)]
                caught[running], moved[running] = self._caught(
                    self.border, later, x[running], moved[running], shakes
                )
        for f in (f for f in self.lifted if f.op in ("integral", "total", "average")):
            # The first half of an average is left out, as the start's own transient.
            settled = t - model.value(model.time.start) >= duration / 2
            weight = dt if f.op != "average" else settled * 2 * dt / duration
            # A caught path stopped half-way, on average.
            self.sums[f.symbol][running] += (
                weight * (at(f.body) + np.where(caught, 0, after(f.body).T).T)[running] / 2
            )
        return self._confined(moved)

    def _shake(self, at: Evaluator, dt: float) -> Array:
        """What fresh noise adds to the states over this time."""
        for noise in self.model.noises:
            unit = draw(noise.law, at, self.rng, (self.runs, *noise.symbol.shape))
            at.bind(noise.symbol, self.volume * dt**0.5 * unit)
        shakes = flatten(at, [state.dynamics[0].diffusion for state in self.model.states])
        return np.broadcast_to(shakes, (self.runs, size(self.model.x)))

    def _caught(
        self, border: Expr, t: float, x: Array, moved: Array, shakes: list[Array]
    ) -> tuple[Flags, Array]:
        """Which paths touched the stopping set during a step, and `moved` with those put on its edge.

        Looking only at the ends of steps would delay a stop by the root of the step. In any direction, a
        Brownian bridge reaches as far as the ellipsoid of its move and two more draws of the noise.
        """
        model = self.model

        def stops(points: Array) -> Flags:
            at = model.at({model.time.symbol: t, **unflatten(model.x, self._confined(points))})
            return np.broadcast_to(at(border) != 0, len(points))

        axes = np.array([moved - x, *shakes]) / 2
        spread = np.einsum("kri,krj->irj", axes, axes) / np.linalg.norm(axes, axis=0).T[..., None].clip(
            1e-300
        )
        probes = np.array([moved, *((x + moved) / 2 + spread), *((x + moved) / 2 - spread)])
        hits = stops(probes.reshape(-1, x.shape[1])).reshape(len(probes), -1) & ~stops(x)
        if not (caught := np.asarray(hits.any(axis=0))).any():
            return caught, moved
        free, stopped = x[caught], probes[hits.argmax(axis=0)[caught], caught]
        for _ in range(_BISECTIONS):
            past = stops(middle := (free + stopped) / 2)[:, None]
            free, stopped = np.where(past, free, middle), np.where(past, middle, stopped)
        moved[caught] = stopped
        return caught, moved

    def _confined(self, x: Array) -> Array:
        x = np.where(self.kinds == "periodic", self.lower + (x - self.lower) % (self.upper - self.lower), x)
        turned = np.where(x < self.lower, 2 * self.lower - x, np.where(x > self.upper, 2 * self.upper - x, x))
        return np.where(self.kinds == "reflecting", np.clip(turned, self.lower, self.upper), x)

    def _summary(self, t: Array, x: Array, u: Array, kept: Flags, running: Flags) -> Runs:
        model = self.model
        for condition in self.once:
            kept = kept & (model.at(self.sums)(condition) != 0)
        chosen = kept if kept.any() else ~kept
        at = model.at({s: values[chosen] for s, values in self.sums.items()})
        shares = [np.broadcast_to(_per_path(value, at), chosen.sum()) for value in self.values]
        total = sum(shares, np.zeros(chosen.sum()))
        costs = np.full(self.runs, np.inf)
        costs[kept] = total[kept[chosen]]
        finite = np.where(np.isfinite(x), x, x[:1]).reshape(-1, size(model.x))
        terms: dict[str, Array] = {}
        for term, share in zip(self.terms, shares, strict=True):
            terms[term.label] = terms.get(term.label, 0) + share
        roughness = np.sqrt(np.nan_to_num(self.squares[0] / self.squares[1]).max(initial=0))
        return Runs(
            t=t,
            x=x[:, chosen].mean(axis=1),
            x_sd=x[:, chosen].std(axis=1),
            u=u[:, chosen].mean(axis=1),
            u_sd=u[:, chosen].std(axis=1),
            least=finite.min(axis=0),
            greatest=finite.max(axis=0),
            costs=costs,
            cost=float(total.mean()),
            error=standard_error(total),
            terms={label: float(share.mean()) for label, share in terms.items()},
            term_errors={label: standard_error(share) for label, share in terms.items()},
            violation_fraction=float(1 - kept.mean()),
            running_fraction=float(running.mean()),
            roughness=float(roughness),
        )


def standard_error(values: Array) -> float:
    return float(values.std() / math.sqrt(max(1, len(values) - 1)))


def _per_path(value: Expr, at: Evaluator) -> Array:
    """A variance or a risk becomes each path's share in it, so that the mean and its error come out right."""
    stand_ins = {}
    for k, f in enumerate(functionals(value)):
        costs, stand_ins[f] = at(f.args[-1]), symbol(f"share {id(value)} {k}", "auxiliary")
        if f.op == "variance":
            at.bind(stand_ins[f], (costs - costs.mean()) ** 2)
            continue
        at.bind(stand_ins[f], risk_shares(float(np.ravel(at(f.args[0]))[0]), costs))
    return at(substitute(value, stand_ins))


def risk_shares(theta: float, costs: Array) -> Array:
    """Numbers whose mean is (1/θ) log E exp(θ·cost), and whose spread gives its error."""
    if not theta:
        return costs
    top = (theta * costs).max()
    weights = np.exp(theta * costs - top)
    return np.asarray((top + np.log(weights.mean()) + weights / weights.mean() - 1) / theta)
