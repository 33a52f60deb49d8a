"""Whether the dynamics are linear and the cost quadratic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ocdsl.derive.noise_moments import Draws, draws
from ocdsl.derive.structure import Feature, Risk, Unfit, active_noises, admit, cost, limit_degree
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import Cost, split
from ocdsl.model.graph import ONE
from ocdsl.model.model import Distribution, Model
from ocdsl.model.rewrites import minimizing, settled


@dataclass(frozen=True)
class LinearQuadratic:
    """Polynomials in the states and controls, whose coefficients may depend on time and on the noises."""

    rates: tuple[Expr, ...]  # affine
    diffusions: tuple[Expr, ...]  # affine
    cost: Cost  # quadratic, to be minimised


@dataclass(frozen=True)
class Averaged:
    """The same problem by its first two moments, which look alike in both kinds of time."""

    rates: tuple[Expr, ...]  # means
    deviations: tuple[Expr, ...]  # from those means: linear in the sources
    sources: dict[Expr, Expr]  # independent noises of mean zero, with their variances or covariance matrix
    terms: tuple[Cost, ...]  # the mean of each term of the objective


@lru_cache(maxsize=8)
def linear_quadratic(model: Model) -> LinearQuadratic:
    """Raises Unfit, naming the term at fault, if the problem is not of this class."""
    admit(
        model,
        Feature.CONTINUOUS_TIME,
        Feature.DISCRETE_TIME,
        Feature.NO_CONTROL,
        Feature.NOISE,
        Feature.ENDLESS,
        Feature.RANDOM_START,
        Feature.AVERAGE,
        Feature.WAYPOINT_COST,
    )
    assert model.objective is not None
    symbols, where = [*model.x, *model.u], model.objective.span
    dynamics = [state.dynamics[0] for state in model.states]
    problem = LinearQuadratic(
        tuple(
            limit_degree(model, d.rate, symbols, 1, d.span, "makes the dynamics nonlinear") for d in dynamics
        ),
        tuple(
            limit_degree(model, d.diffusion, symbols, 1, d.span, "makes the noise nonlinear")
            for d in dynamics
        ),
        _mapped(
            cost(model), lambda e: limit_degree(model, e, symbols, 2, where, "makes the cost not quadratic")
        ),
    )
    if model.time.discrete:
        _draws(model, problem.rates, tuple(parts(problem.cost)))
    else:
        _check_variances(model, symbols)
    return problem


@lru_cache(maxsize=8)
def averaged(model: Model) -> Averaged:
    problem, objective = linear_quadratic(model), minimizing(model).objective
    assert objective is not None
    terms = [_mapped(split(term.value), lambda e: settled(model, e)) for term in objective.terms]
    if not model.time.discrete:
        sources = {noise.symbol: settled(model, noise.law.arguments[0]) for noise in active_noises(model)}
        return Averaged(problem.rates, problem.diffusions, sources, tuple(terms))
    noise = _draws(model, problem.rates, tuple(parts(problem.cost)))
    return Averaged(
        tuple(map(noise.mean, problem.rates)),
        tuple(map(noise.deviation, problem.rates)),
        dict.fromkeys(noise.sources, ONE),
        tuple(_mapped(term, noise.mean) for term in terms),
    )


def exponential_quadratic(risk: Risk) -> LinearQuadratic:
    """Under risk the value stays quadratic only if all that is random is normal and additive."""
    model, problem = risk.model, linear_quadratic(risk.model)
    if not risk.theta:
        return problem
    laws = [(noise.law, f"'{noise.symbol.name}'") for noise in active_noises(model)]
    laws += [(s.start, f"the start of '{s.name}'") for s in model.states if isinstance(s.start, Distribution)]
    for law, what in laws:
        if law.name not in ("normal", "wiener"):
            raise Unfit(law.span, f"the objective is risk-sensitive, and {what} is not normal")
    for state, deviation in zip(model.states, averaged(model).deviations, strict=True):
        if settled(model, deviation).mentions("state", "control"):
            reason = f"the objective is risk-sensitive, and the noise of '{state.name}' depends on the path"
            raise Unfit(state.dynamics[0].span, reason)
    if any(part.mentions("noise") for part in parts(problem.cost)):
        raise Unfit(risk.span, "the risk-sensitive cost holds a noise")
    return problem


def parts(cost: Cost) -> list[Expr]:
    """Those that depend on the path."""
    return [cost.running, cost.average, cost.initial, cost.terminal, *cost.waypoints.values()]


def _mapped(cost: Cost, function: Callable[[Expr], Expr]) -> Cost:
    return replace(
        cost,
        running=function(cost.running),
        average=function(cost.average),
        initial=function(cost.initial),
        terminal=function(cost.terminal),
        waypoints={time: function(part) for time, part in cost.waypoints.items()},
    )


@lru_cache(maxsize=8)
def _draws(model: Model, rates: tuple[Expr, ...], costs: tuple[Expr, ...]) -> Draws:
    assert model.objective is not None
    uses = [(rate, 1, state.dynamics[0].span) for rate, state in zip(rates, model.states, strict=True)]
    return draws(model, uses + [(part, 2, model.objective.span) for part in costs])


def _check_variances(model: Model, symbols: Sequence[Expr]) -> None:
    for noise in active_noises(model):
        if not settled(model, noise.law.arguments[0]).symbols.isdisjoint(symbols):
            reason = f"the variance of '{noise.symbol.name}' depends on the path"
            raise Unfit(noise.law.span, reason)
