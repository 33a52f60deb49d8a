"""A finite prior, with the probability of each value as a state."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ocdsl.derive.belief.evidence import elements, evidence, listed, seen_noises
from ocdsl.derive.belief.rewriting import (
    Belief,
    averaged,
    drawn,
    free_name,
    mentions,
    new_state,
    new_symbol,
    only_use,
    replaced,
    with_arguments,
)
from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import entries, row
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import (
    INF,
    ONE,
    ZERO,
    apply,
    combine,
    const,
    get,
    index,
    indices,
    reduce,
    stack,
    substitute,
    symbol,
    tabulate,
    where,
)
from ocdsl.model.model import Distribution, Model, Random

_MOST = 4096  # hypotheses that are weighed together


def rewritten(belief: Belief) -> Belief:
    """The elements keep beliefs of their own while each thing that is seen depends on one of them."""
    model = as_choices(belief.model)
    names = [u.symbol for u in model.unknowns]
    if not all(only_use(chance, names) for chance in evidence(model).chances):
        model = joined(model)
        names = [model.unknowns[0].symbol]
    unknowns, chances, seen = model.unknowns, evidence(model).chances, seen_noises(model, names)
    before = {
        u.symbol: new_symbol(model, f"{u.symbol.name}_belief", u.law.arguments[1].shape) for u in unknowns
    }
    after = {u.symbol: _posterior(u, before[u.symbol], chances) for u in unknowns}
    now = partial(_mean, model, before)
    constraints = [
        replace(c, condition=apply("eq", now(apply("not", c.condition)), 0))
        if mentions(names, c.condition) and not c.condition.mentions("noise")
        else c
        for c in model.constraints
    ]
    acting = [*(s.dynamics[0].rate for s in model.states), *(c.condition for c in constraints)]
    model = replace(model, constraints=tuple(constraints))
    if not mentions(names, *acting) and [(n.law.name, n.symbol.size) for n in seen] == [("bernoulli", 1)]:
        # One draw's chance is its mean, which saves drawing the unknowns first.
        (noise,) = seen
        model = averaged(
            model, now, lambda e: _mean(model, after if noise.symbol in e.symbols else before, e)
        )
        known = replace(noise, law=with_arguments(noise.law, now))
        model = replace(model, noises=tuple(known if n is noise else n for n in model.noises))
    else:
        draws = [
            Random(drawn(u.symbol), replace(u.law, arguments=(u.law.arguments[0], before[u.symbol])), u.span)
            for u in unknowns
        ]
        model = replace(averaged(model, now, lambda e: e), noises=(*draws, *model.noises))
    states = {
        new_state(before[u.symbol], u, u.law.arguments[1], after[u.symbol]): (
            f"holds the probability of each value of {u.symbol.name}"
        )
        for u in unknowns
    }
    return belief.extended(replaced(model, {name: drawn(name) for name in names}), states, unknowns)


def as_choices(model: Model) -> Model:
    """With every prior written as a `choice`."""
    unknowns = []
    for unknown in model.unknowns:
        lists = [listed(model, law) for _, law in elements(unknown)]
        if len({len(values) for values, _ in lists}) > 1:
            raise Unfit(
                unknown.span, f"the elements of '{unknown.symbol.name}' differ in how many values they have"
            )
        shape = (*unknown.symbol.shape, len(lists[0][0]))
        arguments = tuple(stack([e for each in lists for e in each[k]], shape) for k in (0, 1))
        law = Distribution("choice", arguments, unknown.law.span)
        unknowns.append(unknown if unknown.law.name == "choice" else replace(unknown, law=law))
    return replace(model, unknowns=tuple(unknowns))


def joined(model: Model) -> Model:
    """With one scalar unknown, which numbers the joint values. The last element moves fastest."""
    if len(model.unknowns) == 1 and not model.unknowns[0].symbol.shape:
        return model
    first, laws = model.unknowns[0], [law for u in model.unknowns for _, law in elements(u)]
    if (count := math.prod(law.arguments[0].size for law in laws)) > _MOST:
        raise Unfit(first.span, f"the unknowns are learned together, and have {count:.3g} joint values")
    cases = list(itertools.product(*(zip(*listed(model, law), strict=True) for law in laws)))
    case = symbol(free_name(model, "hypothesis"), "unknown")
    columns = iter(get(stack([c[k][0] for c in cases], (count,)), case) for k in range(len(laws)))
    values = {
        u.symbol: stack(itertools.islice(columns, u.symbol.size), u.symbol.shape) for u in model.unknowns
    }
    numbers = stack([const(k + 1) for k in range(count)], (count,))
    prior = stack([combine("mul", [chance for _, chance in c]) for c in cases], (count,))
    law = Distribution("choice", (numbers, prior), first.law.span)
    return replace(replaced(model, values), unknowns=(Random(case, law, first.span),))


def _posterior(unknown: Random, before: Expr, chances: list[Expr]) -> Expr:
    """Bayes' rule."""
    name, values = unknown.symbol, unknown.law.arguments[0]
    *over, j = indices(values.shape)
    weight = get(before, *over, j)
    for chance in (c for c in chances if name in c.symbols):
        use = only_use(chance, [name])
        assert use is not None
        tested = combine("and", [ONE, *(apply("eq", i, k) for i, k in zip(over, use.args[1:], strict=True))])
        weight = weight * where(tested, substitute(chance, {use: get(values, *over, j)}), ONE)
    weights, k = tabulate([*over, j], weight), index(1, values.shape[-1], "k")
    *over, j = indices(values.shape)
    totals = tabulate(over, reduce("sum", [k], get(weights, *over, k)))
    return tabulate([*over, j], get(weights, *over, j) / get(totals, *over))


def _mean(model: Model, beliefs: Mapping[Expr, Expr], expr: Expr) -> Expr:
    if expr.shape:
        return stack([_mean(model, beliefs, entry) for entry in entries(expr)], expr.shape)
    for unknown in (u for u in model.unknowns if u.symbol in expr.symbols):
        name, values = unknown.symbol, unknown.law.arguments[0]
        use = only_use(expr, [name])
        places = [use.args[1:]] if use else [value.args[1:] for value, _ in elements(unknown)]
        if values.shape[-1] ** len(places) > _MOST:
            raise Unfit(unknown.span, f"a mean is over more than {_MOST} joint values of '{name.name}'")
        over = [index(1, values.shape[-1], "j") for _ in places]
        supposed, weights = (
            [get(row(table, *at), j) for at, j in zip(places, over, strict=True)]
            for table in (values, beliefs[name])
        )
        weight = combine("mul", weights)
        term = weight * substitute(expr, {use: supposed[0]} if use else {name: stack(supposed, name.shape)})
        forbids = INF in postorder(expr)
        expr = reduce("sum", over, where(apply("lt", 0, weight), term, ZERO) if forbids else term)
    return expr
