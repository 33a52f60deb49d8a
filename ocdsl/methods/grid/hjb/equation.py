"""A model as the parts of its HJB equation, in one scalar symbol for each state and control."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.derive.structure import Feature, Unfit, active_noises, admit, cost, features, risk
from ocdsl.methods.grid.hjb.requirements import Requirement, requirements
from ocdsl.model.arrays import entries
from ocdsl.model.calculus import degree, derivative, partial
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ZERO, apply, const, stack, substitute, symbol, where
from ocdsl.model.model import Model, Quantity
from ocdsl.model.rewrites import settled

_HONOURED = (
    Feature.CONTINUOUS_TIME,
    Feature.NOISE,
    Feature.NO_CONTROL,
    Feature.BOUNDED_CONTROL,
    Feature.FINITE_CONTROL,
    Feature.BOUNDED_STATE,
    Feature.PERIODIC,
    Feature.REFLECTING,
    Feature.RANDOM_START,
    Feature.ENDLESS,
    Feature.AVERAGE,
    Feature.STOP,
    Feature.PATH_CONSTRAINT,
)
_MOST_CHOICES = 4096


@dataclass(frozen=True)
class Control:
    """One real control."""

    symbol: Expr
    lower: Expr
    upper: Expr
    of: Quantity
    floors: tuple[Expr, ...] = ()  # further bounds, which move with the state or the time
    ceilings: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Equation:
    """discount·J - J_t = min over u of [running + drift·J_x + tr(covariance·(J_xx + theta·J_x J_xᵀ))/2]."""

    model: Model
    states: Sequence[Expr]
    controls: Sequence[Expr]
    real: Sequence[Control]
    finite: Sequence[Expr]  # the other controls
    choices: Sequence[Sequence[float]]  # every way to set those
    drift: Sequence[Expr]
    covariance: Sequence[Sequence[Expr]]
    running: Expr
    terminal: Expr
    stop: Expr
    theta: Expr
    discount: float
    average: bool
    forbidding: Sequence[Requirement]  # those that no real control can meet at once
    limiting: Sequence[Requirement]  # the others
    coupling: Sequence[Requirement]  # those of them that are no floor or ceiling

    @property
    def correlated(self) -> bool:
        return any(entry is not ZERO for i, row in enumerate(self.covariance) for entry in row[:i])

    def at(self, points: Array, others: Mapping[Expr, ArrayLike]) -> Evaluator:
        """An evaluator at these states, one to a row."""
        return self.model.at({**dict(zip(self.states, points.T, strict=True)), **others})


def _scalars(whole: Expr) -> list[Expr]:
    return [symbol(f"{whole.name} #{k}", whole.data.kind) for k in range(whole.size)]


@lru_cache(maxsize=8)
def equation(model: Model) -> Equation:
    """Raises Unfit for whatever the scheme cannot honour."""
    sensitive = None if model.endless else risk(model)
    plain = sensitive.model if sensitive else model
    admit(plain, *_HONOURED)
    parts = {s: _scalars(s) for s in (*model.x, *model.u)}
    joined = {s: stack(scalars, s.shape) if s.shape else scalars[0] for s, scalars in parts.items()}

    def scalar(expr: Expr) -> Expr:
        return substitute(settled(model, expr), joined)

    running, terminal, discount = _costs(plain)
    separate = [control for control in model.controls if not control.set.real]
    real = [
        Control(*own, c)
        for c in model.controls
        if c.set.real
        for own in zip(parts[c.symbol], entries(c.set.lower), entries(c.set.upper), strict=True)
    ]
    symbols = [control.symbol for control in real]
    required = requirements(model, scalar, symbols)
    for each in required:
        if model.endless and model.time.symbol in each.test.symbols:
            raise Unfit(each.span, "the horizon is infinite and a constraint depends on time")
    limiting = [each for each in required if not each.test.symbols.isdisjoint(symbols)]
    real, coupling = _narrowed(model, real, limiting)
    return Equation(
        model=model,
        states=[x for s in model.x for x in parts[s]],
        controls=[u for s in model.u for u in parts[s]],
        real=real,
        finite=[u for control in separate for u in parts[control.symbol]],
        choices=_choices(model, separate),
        drift=[scalar(rate) for state in model.states for rate in entries(state.dynamics[0].rate)],
        covariance=[[scalar(entry) for entry in row] for row in _covariance(model)],
        running=scalar(running),
        terminal=scalar(terminal),
        stop=scalar(_stop(model)),
        theta=sensitive.exact if sensitive else ZERO,
        discount=discount,
        average=Feature.AVERAGE in features(model),
        forbidding=[each for each in required if each not in limiting],
        limiting=limiting,
        coupling=coupling,
    )


def _narrowed(
    model: Model, real: Sequence[Control], limiting: Sequence[Requirement]
) -> tuple[list[Control], list[Requirement]]:
    """The controls, with the requirements that are linear in just one as its bounds. Then the rest."""
    controls, rest = {control.symbol: control for control in real}, []
    for each in limiting:
        u, *others = each.test.symbols.intersection(controls)
        if others or each.test.op not in ("le", "lt") or degree(gap := each.gaps[0], [u]) != 1:
            rest.append(each)
            continue
        slope, control = partial(gap, u), controls[u]
        edge = -substitute(gap, {u: ZERO}) / slope
        if not slope.constant or model.value(slope) > 0:
            ceiling = where(apply("lt", ZERO, slope), edge, const(math.inf))
            control = replace(control, ceilings=(*control.ceilings, ceiling))
        if not slope.constant or model.value(slope) < 0:
            floor = where(apply("lt", slope, ZERO), edge, const(-math.inf))
            control = replace(control, floors=(*control.floors, floor))
        controls[u] = control
    return list(controls.values()), rest


def _costs(model: Model) -> tuple[Expr, Expr, float]:
    """The running and terminal costs and the discount rate. An endless problem's are free of time."""
    assert model.objective is not None
    parts, span, t = cost(model), model.objective.span, model.time.symbol
    if not set(model.u).isdisjoint(parts.terminal.symbols | parts.initial.symbols):
        raise Unfit(span, "the cost at an end of the path depends on a control")
    if parts.average is not ZERO and (not model.endless or model.stop or parts.running is not ZERO):
        raise Unfit(span, "an average must be the only running cost, on an infinite horizon with no stop")
    if not model.endless:
        return parts.running, parts.terminal, 0.0
    for state in model.states:
        if t in settled(model, state.dynamics[0].rate).symbols | state.dynamics[0].diffusion.symbols:
            raise Unfit(state.dynamics[0].span, "the horizon is infinite and the dynamics depend on time")
    if parts.terminal is not ZERO and not model.stop:
        raise Unfit(span, "the objective has a final term, and the process never ends")
    found = [discounted(model, e) or (ZERO, e) for e in (parts.running + parts.average, parts.terminal)]
    rates = [float(model.value(rate)) for rate, rest in found if rest is not ZERO] or [0.0]
    if any(t in rest.symbols for _, rest in found) or not np.allclose(rates, rates[0]) or rates[0] < 0:
        raise Unfit(span, "the horizon is infinite and the cost depends on time, other than by one discount")
    if rates[0] and parts.average is not ZERO:
        raise Unfit(span, "the average is discounted")
    if not (rates[0] or model.stop or parts.average is not ZERO):
        raise Unfit(span, "the cost runs for ever, with no discount, average or `stop when`")
    return found[0][1], found[1][1], rates[0]


def _stop(model: Model) -> Expr:
    if not model.stop:
        return ZERO
    condition, span = model.stop.condition, model.stop.span
    if model.time.symbol in condition.symbols:
        raise Unfit(span, "the condition for stopping depends on time")
    if any(control.set.real and control.symbol in condition.symbols for control in model.controls):
        raise Unfit(span, "the condition for stopping depends on a real control; use one in {0, 1}")
    if any(e.op == "eq" and e.mentions("state") for e in postorder(condition)):
        raise Unfit(span, "a grid cannot see a stopping set with no width; use <= or >=")
    return condition


def _covariance(model: Model) -> list[list[Expr]]:
    """Of the states' increments, for each unit of time."""
    diffusions = [entry for state in model.states for entry in entries(state.dynamics[0].diffusion)]
    total = [[ZERO for _ in diffusions] for _ in diffusions]
    for noise in active_noises(model):
        gains = [entries(derivative(diffusion, noise.symbol)) for diffusion in diffusions]
        law, count = noise.law.arguments[0], noise.symbol.size
        places = range(count)
        pairs = zip(places, places, strict=True) if law.size == count else itertools.product(places, places)
        for (a, b), variance in zip(pairs, entries(law), strict=True):
            for i, j in itertools.product(range(len(gains)), repeat=2):
                if gains[i][a] is not ZERO and gains[j][b] is not ZERO:
                    total[i][j] = apply("add", total[i][j], gains[i][a] * gains[j][b] * variance)
    return total


def _choices(model: Model, controls: Sequence[Quantity]) -> list[list[float]]:
    factors: list[list[list[float]]] = []
    for control in controls:
        allowed, size = control.set, control.symbol.size
        if allowed.members is None:
            bounds = (model.value(end).ravel() for end in (allowed.lower, allowed.upper))
            for low, high in zip(*bounds, strict=True):
                count = min(np.floor(high) - np.ceil(low), _MOST_CHOICES) + 1
                factors.append([[np.ceil(low) + k] for k in range(int(count))])
        elif (members := model.value(allowed.members)).ndim == 1:
            factors += [members[:, None].tolist()] * size
        else:
            factors.append(members.reshape(-1, size).tolist())
        if math.prod(map(len, factors)) > _MOST_CHOICES:
            raise Unfit(allowed.span, f"the controls can be set in more than {_MOST_CHOICES} separate ways")
    return [[value for part in choice for value in part] for choice in itertools.product(*factors)]


def nearest_zero(control: Control) -> Expr:
    """The value that a control takes where it makes no difference."""
    return clipped(const(0), control)


def clipped(value: Expr, control: Control) -> Expr:
    low, high = ends(control)
    return apply("min", apply("max", value, low), high)


def ends(control: Control) -> tuple[Expr, Expr]:
    """Where it may lie now. Its own set prevails if the requirements leave nothing of it."""
    low, high = control.lower, control.upper
    for floor in control.floors:
        low = apply("max", low, apply("min", floor, control.upper))
    for ceiling in control.ceilings:
        high = apply("min", high, apply("max", ceiling, control.lower))
    return low, high
