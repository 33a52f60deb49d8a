"""Whether the HJB equation is linear in exp(-J/λ).

With dx = (f + B u) dt + G dW, E[dW dWᵀ] = ν dt and a running cost V + rᵀu + uᵀR u/2, it is when
G ν Gᵀ = λ B R⁻¹ Bᵀ everywhere, for one λ > 0. That form does not depend on where the user put the gains.
Both sides are applied to random vectors at random points, so that no large matrix is formed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Feature, Unfit, active_noises, cost, features, limit_degree
from ocdsl.model.arrays import broadcast, entries, inner, matmul, solve
from ocdsl.model.calculus import along_all, derivative
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import Jacobian, element_name, flatten, size, unflatten
from ocdsl.model.functionals import Cost, functionals
from ocdsl.model.graph import ONE, ZERO, apply, stack, substitute, substitute_all, symbol
from ocdsl.model.model import Model, State
from ocdsl_grammar.diagnostics import Span

_TOLERANCE = 1e-9
_MOST_COUPLED = 2000  # controls whose cost is not diagonal need a dense R


@dataclass(frozen=True)
class LinearlySolvable:
    """The problem around its passive control: the one that costs least now, usually zero."""

    temperature: float  # λ
    witness: int  # the position of a state element that noise and control both drive
    weights: list[Expr] | None  # R's diagonal for each control, if that is all of R
    passive: Mapping[Expr, Expr]  # -R⁻¹r, by control symbol
    drifts: tuple[Expr, ...]  # of each state under the passive control
    cost: Cost  # to be minimised; its running part is the state cost under the passive control


@lru_cache(maxsize=8)
def linearly_solvable(model: Model) -> LinearlySolvable:
    """Raises Unfit with the exact reason if the problem has no λ."""
    where = _admit(model)
    rates = [
        limit_degree(model, d.rate, model.u, 1, d.span, "makes the drift nonlinear in the control")
        for d in (state.dynamics[0] for state in model.states)
    ]
    parts = cost(model)
    running = parts.running if parts.average is ZERO else parts.average
    running = limit_degree(model, running, model.u, 2, where, "makes the cost not quadratic in the control")
    test = _Test(model, rates, running, where)
    temperature, witness = test.temperature()
    weights = test.row_sums if test.diagonal else None
    passive = _passive(model, test.slope, weights, where)
    state_cost = substitute(running, passive)
    parts = (
        replace(parts, running=state_cost) if parts.average is ZERO else replace(parts, average=state_cost)
    )
    drifts = tuple(substitute_all(rates, passive))
    return LinearlySolvable(temperature, witness, weights, passive, drifts, parts)


_RULE_OUT = (
    Feature.DISCRETE_TIME,
    Feature.NO_OBJECTIVE,
    Feature.NO_CONTROL,
    Feature.UNKNOWN,
    Feature.FINITE_STATE,
    Feature.FINITE_CONTROL,
    Feature.FINITE_VARIABLE,
    Feature.VARIABLE,
    Feature.PHASES,
    Feature.BOUNDED_CONTROL,
    Feature.VARIANCE,
    Feature.RISK,
    Feature.NOT_ADDITIVE,
)


def _admit(model: Model) -> Span:
    """The objective's place, if nothing rules out a λ before the gains are looked at."""
    found = features(model)
    if not active_noises(model) and not model.time.discrete:
        raise Unfit(
            model.states[0].dynamics[0].span if model.states else model.time.span, "there is no noise"
        )
    for feature in _RULE_OUT:
        if feature in found:
            span, name = found[feature]
            raise Unfit(span, feature.value.format(name))
    assert model.objective is not None
    uses = [(c.condition, c.span, "a constraint") for c in model.constraints]
    uses += [(model.stop.condition, model.stop.span, "stopping")] if model.stop else []
    uses += [(s.dynamics[0].diffusion, s.dynamics[0].span, "the noise") for s in model.states]
    uses += [(noise.law.arguments[0], noise.span, "the noise") for noise in model.noises]
    instants = [f for f in functionals(model.objective.value) if f.op in ("initial", "final", "at")]
    uses += [(f, model.objective.span, "a cost at one time") for f in instants]
    for expr, span, what in uses:
        if controls := sorted(s.name for s in expr.symbols if s.data.kind == "control"):
            raise Unfit(span, f"{what} depends on the control '{controls[0]}'")
    return model.objective.span


def _gradient(scalar: Expr, symbols: Sequence[Expr]) -> list[Expr]:
    return [derivative(scalar, s) for s in symbols]


def _passive(model: Model, gradient: list[Expr], weights: list[Expr] | None, where: Span) -> dict[Expr, Expr]:
    zero = {u: broadcast(ZERO, u.shape) for u in model.u}
    slopes = substitute_all(gradient, zero)
    if all(s.constant and not s.symbols and not model.value(s).any() for s in slopes):
        return zero
    if weights is not None:
        return {u: -r / weight for u, r, weight in zip(model.u, slopes, weights, strict=True)}
    count = size(model.u)
    if count > 30:
        raise Unfit(where, "more than 30 controls have both a linear cost and costs that couple them")
    flat = [entry for g in gradient for entry in entries(g)]
    weight = stack(
        [entry for g in flat for u in model.u for entry in entries(derivative(g, u))], (count, count)
    )
    best = iter(entries(solve(weight, -stack([entry for r in slopes for entry in entries(r)], (count,)))))
    return {u: stack([next(best) for _ in range(u.size)], u.shape) for u in model.u}


class _Test:
    """G ν Gᵀ p against B R⁻¹ Bᵀ p. A vector of controls or of increments is passed as those symbols."""

    def __init__(self, model: Model, rates: list[Expr], running: Expr, where: Span) -> None:
        self.model, self.rates, self.where = model, rates, where
        self.point = probes(model)
        self.count = len(self.point[model.time.symbol])
        self.rng = np.random.default_rng(1)
        self.p = [symbol(f"p {x.name}", "auxiliary", x.shape) for x in model.x]
        self.point |= unflatten(self.p, self.rng.uniform(1, 2, (self.count, size(self.p))))
        self.slope = _gradient(running, model.u)
        ones, zeros = ({u: broadcast(value, u.shape) for u in model.u} for value in (ONE, ZERO))
        self.row_sums = substitute_all(along_all(self.slope, ones), zeros)  # of R
        self.weights = self._values(self.row_sums)
        self.diagonal = self._is_diagonal()

    def temperature(self) -> tuple[float, int]:
        model = self.model
        with np.errstate(all="ignore"):
            noise, control = self._noise_side(), self._control_side()
            defined = np.isfinite(noise).all(axis=1) & np.isfinite(control).all(axis=1)
            noise, control = noise[defined], control[defined]
            ratio = noise / control
        if not defined.any():
            raise Unfit(self.where, "the gains or the control cost are undefined wherever they were tried")
        noisy, steered = np.count_nonzero(noise, axis=0) > 0, np.count_nonzero(control, axis=0) > 0
        for k in np.flatnonzero(noisy != steered).tolist():
            state, name = self._state(k)
            movers = ", ".join(f"'{u.name}'" for u in model.u if u in state.dynamics[0].rate.symbols)
            reason = f"noise drives '{name}' but no control does"
            raise Unfit(
                state.dynamics[0].span, reason if noisy[k] else f"{movers} drives '{name}' but no noise does"
            )
        if not noisy.any():
            raise Unfit(self.where, "neither noise nor control drives any state")
        witness = int(np.argmax(noisy))
        clear = np.maximum(abs(noise), abs(control)) > 1e-280  # below this, rounding is not relative
        value = float(np.median(ratio[clear[:, witness], witness]))
        # A component whose terms happen to cancel is judged against their usual size.
        usual = 1e-4 * np.quantile(abs(noise), 0.25, axis=0)
        with np.errstate(all="ignore"):
            wrong = clear & ~(abs(noise - value * control) <= _TOLERANCE * (abs(noise) + usual))
        if not 0 < value < np.inf or wrong.any():
            raise self._mismatch(ratio, clear, witness, int(np.argmax(wrong.any(axis=0))))
        return value, witness

    def _mismatch(self, ratio: Array, clear: np.typing.NDArray[np.bool_], witness: int, k: int) -> Unfit:
        state, name = self._state(k)
        values = ratio[clear[:, k], k]
        if np.allclose(values, values[0], rtol=1e-6, atol=0):
            first = f"{np.median(ratio[clear[:, witness], witness]):.10g} for '{self._state(witness)[1]}'"
            reason = f"R·ν is {first} but {values[0]:.10g} for '{name}', and one λ must fit both"
        else:
            gains = [derivative(state.dynamics[0].rate, u) for u in self.model.u] + [
                state.dynamics[0].diffusion
            ]
            gains += self.row_sums
            gains += [noise.law.arguments[0] for noise in self.model.noises]
            varying = [
                s.name for s in (self.model.time.symbol, *self.model.x) if any(s in g.symbols for g in gains)
            ]
            cause = f"R·ν changes with '{varying[0]}' for '{name}'" if varying else ""
            reason = cause or f"noise and control couple '{name}' to the other states in different ways"
            reason += ", so R·ν is not λ times the identity"
        return Unfit(state.dynamics[0].span, reason)

    def _state(self, position: int) -> tuple[State, str]:
        ends = np.cumsum([x.size for x in self.model.x])
        return self.model.states[np.searchsorted(ends, position, "right")], element_name(
            self.model.x, position
        )

    def _values(
        self, exprs: Sequence[Expr], symbols: Sequence[Expr] = (), flat: Array | None = None
    ) -> Array:
        given = {} if flat is None else unflatten(symbols, flat)
        return flatten(self.model.at(self.point | given), exprs)

    def _transposed(self, exprs: Sequence[Expr], symbols: Sequence[Expr]) -> list[Expr]:
        """The Jacobian's transpose times p."""
        return _gradient(apply("add", ZERO, *map(inner, self.p, exprs)), symbols)

    def _noise_side(self) -> Array:
        model = self.model
        diffusions = [state.dynamics[0].diffusion for state in model.states]
        scaled = [
            covariance_times(noise.law.arguments[0], pulled)
            for noise, pulled in zip(model.noises, self._transposed(diffusions, model.w), strict=True)
        ]
        return self._values(diffusions, model.w, self._values(scaled))

    def _control_side(self) -> Array:
        u = self.model.u
        pulled = self._values(self._transposed(self.rates, u))
        if self.diagonal:
            for k in np.flatnonzero((self.weights < 0).any(axis=0) | ~(self.weights > 0).any(axis=0)):
                raise Unfit(self.where, f"'{element_name(u, k)}' has no positive quadratic cost")
            best = pulled / self.weights
        else:
            best = self._solve_dense(pulled)
        return self._times_jacobian(self.rates, best)

    def _is_diagonal(self) -> bool:
        v = self.rng.uniform(1, 2, self.weights.shape)
        return np.allclose(self._times_jacobian(self.slope, v), self.weights * v, 1e-12, 0, equal_nan=True)

    def _times_jacobian(self, exprs: Sequence[Expr], controls: Array) -> Array:
        u = self.model.u
        return self._values(along_all(exprs, {s: s for s in u}), u, controls)

    def _solve_dense(self, right: Array) -> Array:
        u = self.model.u
        if size(u) > _MOST_COUPLED:
            raise Unfit(self.where, f"the cost couples more than {_MOST_COUPLED} controls")
        weight = Jacobian(self.slope, u)(self.model.at(self.point))
        defined = np.isfinite(weight).all(axis=(1, 2))
        try:
            np.linalg.cholesky(weight[defined])
        except np.linalg.LinAlgError:
            raise Unfit(self.where, "the control cost is not positive definite") from None
        best = np.full_like(right, np.nan)
        best[defined] = np.linalg.solve(weight[defined], right[defined, :, None])[..., 0]
        return best


def covariance_times(nu: Expr, vector: Expr) -> Expr:
    """ν·v, for the argument of `wiener`: variances or a covariance matrix."""
    return nu * vector if nu.shape == vector.shape else matmul(nu, vector)
