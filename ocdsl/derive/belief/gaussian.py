"""A normal prior on a gain that enters linearly: its mean and variance follow Kalman's filter."""

from dataclasses import replace

from ocdsl.derive.belief.evidence import evidence
from ocdsl.derive.belief.rewriting import (
    Belief,
    averaged,
    drawn,
    new_state,
    new_symbol,
    polynomial_mean,
    replaced,
)
from ocdsl.derive.structure import Unfit
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, ZERO, apply, substitute
from ocdsl.model.model import Distribution, Random
from ocdsl.model.rewrites import with_dynamics


def rewritten(belief: Belief) -> Belief:
    model = belief.model
    unknown = next(u for u in model.unknowns if u.law.name == "normal")
    name = unknown.symbol
    if name.shape or len(model.unknowns) > 1:
        raise Unfit(unknown.span, "an unknown with a normal prior must be a scalar, and the only one")
    seen = evidence(model)
    if seen.chances or any(
        degree(r.surprise, [name]) > 1 or name in r.variance.symbols for r in seen.readings
    ):
        reason = f"to be learned, '{name.name}' must be seen linearly, through Gaussian noise; use `choice`"
        raise Unfit(unknown.span, reason)
    centre, variance = (new_symbol(model, f"{name.name}_{what}") for what in ("mean", "variance"))
    spread = apply("max", variance, ZERO)  # a grid may reach below 0

    def moment(power: int) -> Expr:
        if power < 2:
            return centre if power else ONE
        return centre * moment(power - 1) + (power - 1) * variance * moment(power - 2)

    def mean(expr: Expr) -> Expr:
        return polynomial_mean(model, expr, unknown, moment)

    gains = [(reading, -partial(reading.surprise, name)) for reading in seen.readings]
    information = apply("add", ZERO, *(reading.weighed(gain**2) for reading, gain in gains))
    if model.time.discrete:
        news = apply("add", ZERO, *(r.weighed(g * substitute(r.surprise, {name: centre})) for r, g in gains))
        narrower = variance / (1 + spread * information)
        changes = [(centre + narrower * news, ZERO), (narrower, ZERO)]
        law = Distribution("normal", (centre, apply("sqrt", spread)), unknown.law.span)
        known = averaged(model, mean, lambda cost: cost)
        known = replace(known, noises=(Random(drawn(name), law, unknown.span), *model.noises))
    else:
        news = apply("add", ZERO, *(r.weighed(g) * r.noise for r, g in gains))
        changes = [(ZERO, variance * news), (-(variance**2) * information, ZERO)]
        known = with_dynamics(averaged(model, mean, mean), mean)
    first, sd = unknown.law.arguments
    states = {
        new_state(
            centre, unknown, first, *changes[0]
        ): f"is the mean of {name.name}, given all that was seen",
        new_state(variance, unknown, sd**2, *changes[1]): "is its variance",
    }
    known = replace(known, domains={**known.domains, variance: (ZERO, sd**2)})
    return belief.extended(replaced(known, {name: drawn(name)}), states)
