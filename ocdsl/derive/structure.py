"""What a problem has in it, so that a method can refuse whatever it does not honour."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

from ocdsl.model.calculus import degree, exceeding, partial
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import Cost, functionals, split
from ocdsl.model.graph import ZERO, substitute, symbol
from ocdsl.model.model import Distribution, Model, Random
from ocdsl.model.rewrites import minimizing, settled
from ocdsl_grammar.diagnostics import Span


class Unfit(Exception):
    """Why a problem is not of some class, and the place in the file that shows it."""

    def __init__(self, span: Span, reason: str) -> None:
        super().__init__(reason)
        self.span, self.reason = span, reason


class Feature(Enum):
    """Each value completes a refusal; `{}` is the name of the quantity at fault."""

    CONTINUOUS_TIME = "time is continuous"
    DISCRETE_TIME = "time is discrete"
    NO_OBJECTIVE = "there is no objective"
    NO_CONTROL = "there is no control"
    UNKNOWN = "'{}' is an unknown, to be learned"
    OBSERVATIONS = "there are observations"
    KL = "the law of a noise is chosen"
    NOISE = "'{}' is a noise"
    FINITE_STATE = "state '{}' takes separate values, not real ones"
    FINITE_CONTROL = "control '{}' takes separate values, not real ones"
    FINITE_VARIABLE = "variable '{}' takes separate values, not real ones"
    VARIABLE = "'{}' is a variable to be optimised"
    PHASES = "the horizon has phases"
    ENDLESS = "the horizon is infinite"
    STOP = "the process can stop early"
    BOUNDED_CONTROL = "control '{}' is bounded"
    BOUNDED_STATE = "state '{}' is bounded"
    PERIODIC = "state '{}' is periodic"
    REFLECTING = "state '{}' is reflecting"
    FREE_START = "the start of '{}' is free"
    RANDOM_START = "the start of '{}' is random"
    PATH_CONSTRAINT = "there is a constraint along the path"
    ONCE_CONSTRAINT = "there is a constraint on the path as a whole, or on a point of it"
    WAYPOINT_COST = "the objective has a term at a time between the ends"
    AVERAGE = "the objective is a long-run average"
    VARIANCE = "the objective has a variance"
    RISK = "the objective is risk-sensitive"
    NOT_ADDITIVE = "the objective is not a sum of running and end costs"


def admit(model: Model, *honoured: Feature) -> None:
    """Raise Unfit for the first feature of the problem that is not among these."""
    for feature, (span, name) in features(model).items():
        if feature not in honoured:
            raise Unfit(span, feature.value.format(name))


@lru_cache(maxsize=8)
def features(model: Model) -> dict[Feature, tuple[Span, str]]:
    """The features that are present, weightiest first, each with its first place and name."""
    found: dict[Feature, tuple[Span, str]] = {}
    for feature, span, name in (*_of_quantities(model), *_of_statements(model), *_of_objective(model)):
        found.setdefault(feature, (span, name))
    return {feature: found[feature] for feature in Feature if feature in found}


def cost(model: Model) -> Cost:
    """The parts of what is minimised: the objective, or minus a reward."""
    objective = minimizing(model).objective
    return split(ZERO if objective is None else objective.value)


@dataclass(frozen=True)
class Risk:
    """What is minimised is (1/θ) log E exp(θ C), where C is the objective of `model`. θ = 0 gives E C."""

    theta: float
    model: Model  # minimising, with every factor and constant taken into C
    exact: Expr  # θ, in terms of params
    shares: tuple[float, ...]  # of each term in what is not constant; they add up to 1
    span: Span


@lru_cache(maxsize=8)
def risk(model: Model) -> Risk | None:
    """If the objective is one `risk_sensitive`, up to a constant factor and an added constant."""
    if Feature.RISK not in features(model):
        return None
    objective = minimizing(model).objective
    assert objective is not None
    whole = next(f for f in functionals(objective.value) if f.op == "risk_sensitive")
    if whole.free or whole.shape:
        return None
    stand_in = symbol("risk", "auxiliary", ())
    outside = settled(model, substitute(objective.value, {whole: stand_in}))
    if outside.whole or degree(outside, [stand_in]) != 1:
        return None
    exact = whole.args[0] / partial(outside, stand_in)
    if not exact.constant or not math.isfinite(theta := float(model.value(exact))):
        return None
    slopes = [partial(substitute(term.value, {whole: stand_in}), stand_in) for term in objective.terms]
    if not all(slope.constant for slope in slopes):
        return None
    shares = tuple(float(model.value(slope / sum(slopes, ZERO))) for slope in slopes)
    plain = {whole: whole.args[1]}
    terms = tuple(replace(term, value=substitute(term.value, plain)) for term in objective.terms)
    objective = replace(objective, value=substitute(objective.value, plain), terms=terms)
    return Risk(theta, replace(model, objective=objective), exact, shares, features(model)[Feature.RISK][0])


def active_noises(model: Model) -> list[Random]:
    """Those that have an effect: a variance or a gain of zero makes a problem deterministic."""
    noisy = [e for e in model.expressions if e.mentions("increment", "noise")]
    used = {symbol for e in noisy for symbol in settled(model, e).symbols}

    def silent(law: Distribution) -> bool:
        variances = settled(model, law.arguments[0])
        return law.name == "wiener" and variances.constant and not model.value(variances).any()

    return [noise for noise in model.noises if noise.symbol in used and not silent(noise.law)]


def limit_degree(model: Model, expr: Expr, symbols: Sequence[Expr], limit: int, at: Span, fault: str) -> Expr:
    """The settled expression if its degree is within the limit; else Unfit, naming the part to blame."""
    plain = settled(model, expr)
    if (culprit := exceeding(plain, symbols, limit)) is not None:
        span = model.locate(culprit, at)
        raise Unfit(span, f"'{model.source.excerpt(span)}' {fault}")
    return plain


_Found = Iterator[tuple[Feature, Span, str]]


def _of_quantities(model: Model) -> _Found:
    for state in model.states:
        if not state.set.real:
            yield Feature.FINITE_STATE, state.set.span, state.name
        elif state.boundary:
            yield Feature[state.boundary.upper()], state.span, state.name
        elif model.bounded(state):
            yield Feature.BOUNDED_STATE, state.set.span, state.name
        if not isinstance(state.start, Expr):
            yield Feature.FREE_START if state.start is None else Feature.RANDOM_START, state.span, state.name
    for control in model.controls:
        if model.bounded(control):
            feature = Feature.BOUNDED_CONTROL if control.set.real else Feature.FINITE_CONTROL
            yield feature, control.set.span, control.name
    for variable in model.variables:
        yield Feature.VARIABLE if variable.set.real else Feature.FINITE_VARIABLE, variable.span, variable.name
    for noise in active_noises(model):
        yield Feature.NOISE, noise.span, noise.symbol.name
    for unknown in model.unknowns:
        yield Feature.UNKNOWN, unknown.span, unknown.symbol.name


def _of_statements(model: Model) -> _Found:
    time = model.time
    yield Feature.DISCRETE_TIME if time.discrete else Feature.CONTINUOUS_TIME, time.span, ""
    if model.endless:
        yield Feature.ENDLESS, time.span, ""
    if not model.controls:
        yield Feature.NO_CONTROL, (model.objective or time).span, ""
    if model.phases:
        yield Feature.PHASES, model.phases[0].span, ""
    if model.stop:
        yield Feature.STOP, model.stop.span, ""
    if model.observations:
        yield Feature.OBSERVATIONS, model.observations[0].span, ""
    for constraint in model.constraints:
        yield Feature.ONCE_CONSTRAINT if constraint.once else Feature.PATH_CONSTRAINT, constraint.span, ""


_BY_FUNCTIONAL = {
    "at": Feature.WAYPOINT_COST,
    "average": Feature.AVERAGE,
    "variance": Feature.VARIANCE,
    "risk_sensitive": Feature.RISK,
    "kl": Feature.KL,
}


def _of_objective(model: Model) -> _Found:
    if model.objective is None:
        yield Feature.NO_OBJECTIVE, (model.observations[0] if model.observations else model.time).span, ""
        return
    for term in model.objective.terms:
        for functional in functionals(term.value):
            if functional.op in _BY_FUNCTIONAL:
                yield _BY_FUNCTIONAL[functional.op], model.locate(functional, term.span), ""
        if split(term.value).rest is not ZERO:
            yield Feature.NOT_ADDITIVE, term.span, ""
