"""An objective with variances as a plain one, by Var a = min over c of E (a - c)².

This is the embedding of Zhou and Li (2000), and of Li and Ng (2000) in discrete time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.linear_quadratic import parts
from ocdsl.derive.structure import Feature, Unfit, features, limit_degree
from ocdsl.model.arrays import broadcast
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Array, Expr, Kind
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import ZERO, apply, const, gathered, get, substitute, symbol
from ocdsl.model.model import Dynamics, Model, Param, Set, State
from ocdsl.model.rewrites import minimizing
from ocdsl_grammar.diagnostics import Span


@dataclass(frozen=True)
class MeanVariance:
    model: Model  # minimising
    variances: tuple[Expr, ...]  # the functionals
    bodies: tuple[Expr, ...]  # what each is of: affine in the final state, with an axis for each index
    weights: Array  # of their elements; none is negative
    span: Span

    @cached_property
    def steered(self) -> Model:
        """With the centres c as further states that stay at zero, so that the value is a function of them."""
        states, span = [], self.span
        for centre in _symbols("state", self.bodies):
            zero, far = broadcast(ZERO, centre.shape), broadcast(const(np.inf), centre.shape)
            still = Dynamics(centre if self.model.time.discrete else zero, zero, span)
            states.append(State(centre, Set(-far, far, span), span, zero, None, (still,)))
        return replace(self._about([s.symbol for s in states]), states=(*self.model.states, *states))

    def centred(self, centres: Array) -> Model:
        """With these values for the centres."""
        values = unflatten(_symbols("param", self.bodies), centres)
        params = [Param(centre, value, centre, self.span) for centre, value in values.items()]
        return replace(self._about(list(values)), params=(*self.model.params, *params))

    def _about(self, centres: Sequence[Expr]) -> Model:
        squares = {
            variance: apply("final", (_element(body, variance) - _element(centre, variance)) ** 2)
            for variance, body, centre in zip(self.variances, self.bodies, centres, strict=True)
        }
        objective = self.model.objective
        assert objective is not None
        terms = tuple(replace(term, value=substitute(term.value, squares)) for term in objective.terms)
        objective = replace(objective, value=substitute(objective.value, squares), terms=terms)
        return replace(self.model, objective=objective)


@lru_cache(maxsize=8)
def mean_variance(model: Model) -> MeanVariance | None:
    """None if there is no variance. Raises Unfit for one that cannot be embedded."""
    if Feature.VARIANCE not in features(model):
        return None
    model, span = minimizing(model), features(model)[Feature.VARIANCE][0]
    assert model.objective is not None
    if model.endless:
        raise Unfit(span, "the objective has a variance, and the horizon is infinite")
    variances = tuple(f for f in functionals(model.objective.value) if f.op == "variance")
    bodies = tuple(_body(model, variance, model.locate(variance, span)) for variance in variances)
    stand_ins = _symbols("auxiliary", bodies)
    marks = {v: _element(s, v) for v, s in zip(variances, stand_ins, strict=True)}
    outside = split(substitute(model.objective.value, marks))
    slopes = [derivative(outside.constant, s) for s in stand_ins]
    mixed = any(not part.symbols.isdisjoint(stand_ins) for part in (*parts(outside), outside.rest))
    if mixed or not all(slope.constant for slope in slopes):
        raise Unfit(span, "the objective is not linear in the variance")
    weights = flatten(model.value, slopes)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise Unfit(span, "the objective rewards a variance, or gives it no finite weight")
    return MeanVariance(model, variances, bodies, weights, span)


def _body(model: Model, variance: Expr, span: Span) -> Expr:
    found = split(variance.args[-1])
    others = (found.running, found.average, found.initial, found.rest, *found.waypoints.values())
    if any(part is not ZERO for part in others) or found.terminal.mentions("control", "noise"):
        raise Unfit(span, "the variance is not of the final state")
    body = gathered(variance.free, found.terminal + found.constant)
    return limit_degree(model, body, model.x, 1, span, "makes the variance that of a nonlinear function")


def _symbols(kind: Kind, bodies: Sequence[Expr]) -> list[Expr]:
    return [symbol(f"centre {k}", kind, body.shape) for k, body in enumerate(bodies)]


def _element(array: Expr, variance: Expr) -> Expr:
    """The one that belongs to this variance's indices."""
    return get(array, *(i + (1 - i.data.first) for i in variance.free))
