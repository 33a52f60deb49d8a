"""A finite prior on a grid. The states θ are half the log-odds of each later value against the first.

With two values, the second has the probability (1 + tanh θ)/2, as in Kappen's lectures.
"""

from dataclasses import replace

from ocdsl.derive.belief.evidence import Evidence, evidence, listed
from ocdsl.derive.belief.hypotheses import as_choices, joined
from ocdsl.derive.belief.rewriting import Belief, averaged, drawn, new_state, new_symbol, replaced
from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply, combine, stack, substitute, where
from ocdsl.model.model import Distribution, Random
from ocdsl.model.rewrites import with_dynamics

_MOST = 32
_REACH = (4, 6)  # of a grid in θ, with two values and with more
_FLOOR = 16  # a value that was ruled out keeps e^-16 of the likeliest one's probability, and θ stays finite


def rewritten(belief: Belief) -> Belief:
    model = joined(as_choices(belief.model))
    (unknown,), name = model.unknowns, model.unknowns[0].symbol
    cases = [case for case in zip(*listed(model, unknown.law), strict=True) if model.value(case[1]) > 0]
    values, prior = map(list, zip(*sorted(cases, key=lambda case: float(model.value(case[0]))), strict=True))
    if len(values) == 1:
        return belief.extended(replaced(model, {name: values[0]}), {})
    if len(values) > _MOST:
        raise Unfit(unknown.span, f"a belief in {len(values)} values is too many real states")
    seen, shape = evidence(model), (len(values) - 1,) * (len(values) > 2)
    learns, theta = bool(seen.chances or seen.readings), new_symbol(model, "theta", shape)
    weights = _probabilities(entries(theta)) if learns else prior

    def mean(expr: Expr) -> Expr:
        if name not in expr.symbols:
            return expr
        each = [substitute(expr, {name: value}) for value in values]
        if learns and not shape:
            return (each[0] + each[1]) / 2 + apply("tanh", theta) * ((each[1] - each[0]) / 2)
        return apply("add", *(weight * value for weight, value in zip(weights, each, strict=True)))

    if model.time.discrete:
        rates, noises = _stepped(entries(theta), seen, name, values), [ZERO] * theta.size
        law = Distribution("choice", tuple(stack(e, (len(e),)) for e in (values, weights)), unknown.law.span)
        model = averaged(model, mean, lambda cost: cost)
        model = replace(model, noises=(Random(drawn(name), law, unknown.span), *model.noises))
    else:
        model, rates, noises = with_dynamics(averaged(model, mean, mean), mean), [], []
        gains = [substitute(r.surprise, {drawn(name): name, name: values[0]}) for r in seen.readings]
        for value in values[1:]:
            pairs = [
                (r, substitute(g, {name: value}), mean(g)) for r, g in zip(seen.readings, gains, strict=True)
            ]
            rates.append(apply("add", ZERO, *(r.weighed(g / 2 * (m - g / 2)) for r, g, m in pairs)))
            noises.append(apply("add", ZERO, *(r.weighed(g / 2) * r.noise for r, g, _ in pairs)))
    start = stack([apply("log", chance / prior[0]) / 2 for chance in prior[1:]], shape)
    state = new_state(theta, unknown, start, stack(rates, shape), stack(noises, shape))
    # Paths go much further, but the value levels off once a belief is nearly certain.
    reach = _REACH[bool(shape)]
    box = (apply("min", start, 0) - reach, apply("max", start, 0) + reach)
    model = replace(model, domains={**model.domains, theta: box}) if learns else model
    which = "each larger value of {} against the least" if shape else "the larger value of {}"
    states = {state: "is half the log-odds of " + which.format(name.name)} if learns else {}
    return belief.extended(replaced(model, {name: drawn(name)}), states)


def _probabilities(theta: list[Expr]) -> list[Expr]:
    if len(theta) == 1:
        return [(1 + sign * apply("tanh", theta[0])) / 2 for sign in (-1, 1)]
    top = combine("max", [ZERO, *theta])
    weights = [apply("exp", 2 * (own - top)) for own in (ZERO, *theta)]
    return [weight / apply("add", *weights) for weight in weights]


def _stepped(theta: list[Expr], seen: Evidence, name: Expr, values: list[Expr]) -> list[Expr]:
    """Bayes' rule."""
    parts = [apply("log", chance) for chance in seen.chances]
    for reading in seen.readings:
        parts.append(-reading.weighed(reading.surprise**2 / 2))
        if name in (variance := reading.variance).symbols:
            parts.append(where(apply("lt", 0, variance), -apply("log", variance) / 2, ZERO))
    fits = [substitute(apply("add", ZERO, *parts), {name: value}) for value in values]
    if not seen.chances:
        return [own + (fit - fits[0]) / 2 for own, fit in zip(theta, fits[1:], strict=True)]
    logs = [2 * own + fit for own, fit in zip((ZERO, *theta), fits, strict=True)]
    first, *rest = (apply("max", own, combine("max", logs) - _FLOOR) for own in logs)
    return [(own - first) / 2 for own in rest]
