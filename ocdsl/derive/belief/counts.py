"""A chance with a beta prior: its trials and successes so far are all that there is to know."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ocdsl.derive.belief.evidence import elements, seen_noises
from ocdsl.derive.belief.rewriting import (
    Belief,
    Sunk,
    averaged,
    mentions,
    new_state,
    new_symbol,
    only_use,
    polynomial_mean,
    replaced,
)
from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import broadcast, entries, inner, reduce_all
from ocdsl.model.calculus import degree, derivative, partial
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.functionals import split
from ocdsl.model.graph import ONE, ZERO, apply, combine, indices, stack, substitute, symbol, tabulate, where
from ocdsl.model.model import Constraint, Distribution, Model, Random

BETA_BINOMIAL = "beta_binomial"  # (n, a, b, q): binomial with a beta(a, b) chance; with q itself if a is 0
NOT_A_TRIAL = "the chance is not an unknown with a beta prior, or 1 minus one; give it a prior by `choice`"

_Counts = Mapping[Expr, tuple[Expr, Expr]]  # by unknown: its trials and its successes


def betas_of(model: Model) -> list[Random]:
    return [u for u in model.unknowns if u.law.name in ("beta", "uniform")]


def rewritten(belief: Belief) -> Belief:
    model, betas = belief.model, betas_of(belief.model)
    names = [u.symbol for u in betas]
    for state in model.states:
        for unknown in (u for u in betas if u.symbol in state.dynamics[0].rate.symbols):
            reason = f"'{unknown.symbol.name}' is seen through '{state.name}'; give it a prior by `choice`"
            raise Unfit(state.dynamics[0].span, reason)
    if not model.time.discrete:
        raise Unfit(betas[0].span, "in continuous time a prior must be finite or normal")
    before = {
        p: (new_symbol(model, f"{p.name}_trials", p.shape), new_symbol(model, f"{p.name}_successes", p.shape))
        for p in names
    }
    learner, seen = _Learner(model, betas, before), seen_noises(model, names)
    noises = {noise.symbol: learner.predicted(noise) for noise in seen}
    model, sunk = without_sunk(model)
    model = averaged(
        model,
        learner.mean(before),
        lambda cost: learner.mean(learner.counts if mentions(noises.keys(), cost) else before)(cost),
    )
    model = replace(model, noises=tuple(noises.get(noise.symbol, noise) for noise in model.noises))
    states = {
        new_state(name, unknown, ZERO, after): meaning.format(unknown.symbol.name)
        for unknown in betas
        for name, after, meaning in zip(
            before[unknown.symbol],
            learner.counts[unknown.symbol],
            ("counts the trials of {} so far", "counts the successes among them"),
            strict=True,
        )
    }
    belief = replace(belief, sunk=sunk, premises=tuple(learner.premises))
    return belief.extended(replaced(model, {p: p for p in names}), states, betas)


def prior(model: Model, unknown: Random) -> tuple[Expr, Expr]:
    """The two arguments of its beta law."""
    first, second = unknown.law.arguments
    if unknown.law.name == "beta":
        return first, second
    if model.value(first).any() or (model.value(second) != 1).any():
        raise Unfit(unknown.law.span, "of uniform priors only uniform(0, 1) can be learned; use `choice`")
    return broadcast(ONE, first.shape), broadcast(ONE, first.shape)


class _Learner:
    """Takes one draw after another, so that the chance of each knows of those before it."""

    def __init__(self, model: Model, betas: Sequence[Random], counts: _Counts) -> None:
        self._model, self._betas, self.counts = model, betas, dict(counts)
        self._priors = {u.symbol: prior(model, u) for u in betas}
        self.premises: list[Constraint] = []

    def _posterior(self, name: Expr, counts: _Counts) -> tuple[Expr, Expr]:
        """The first argument of the beta law, and the sum of the two."""
        (a, b), (trials, successes) = self._priors[name], counts[name]
        return a + successes, a + b + trials

    def mean(self, counts: _Counts) -> Callable[[Expr], Expr]:
        def mean(expr: Expr) -> Expr:
            for unknown in self._betas:
                expr = polynomial_mean(self._model, expr, unknown, moments(unknown.symbol))
            return expr

        def moments(name: Expr) -> Callable[[int], Expr]:
            a, total = self._posterior(name, counts)
            return lambda power: combine("mul", [(a + k) / (total + k) for k in range(power)])

        return mean

    def predicted(self, noise: Random) -> Random:
        """With the law that it has for one who knows only the counts."""
        laws = [self._learned(value, law) for value, law in elements(noise)]
        columns = zip(*(law.arguments for law in laws), strict=True)
        shape = noise.symbol.shape
        arguments = [stack([e for a in c for e in entries(a)], shape + c[0].shape) for c in columns]
        return replace(noise, law=replace(laws[0], arguments=tuple(arguments)))

    def _learned(self, value: Expr, law: Distribution) -> Distribution:
        names, (*others, chance) = list(self.counts), law.arguments
        tries, wins = others[0] if law.name == "binomial" else ONE, value
        if law.name == "choice" and chance.size == 2:
            chance, wins = entries(chance)[0], apply("eq", value, entries(others[0])[0])
            self.premises.append(Constraint(apply("ne", *entries(others[0])), False, None, law.span))
        elif law.name not in ("bernoulli", "binomial"):
            raise Unfit(law.span, NOT_A_TRIAL)
        unknowns = {s for s in chance.symbols if s.data.kind == "unknown"}
        if degree(chance, names) > 1 or unknowns - {*names} or any(e.mentions("unknown") for e in others):
            raise Unfit(law.span, NOT_A_TRIAL)
        expected, signs = self.mean(self.counts), self._signs(chance, law)
        if law.name == "binomial":
            shares = [[inner(_size(signs[p]), e) for e in self._posterior(p, self.counts)] for p in signs]
            first, total = (apply("add", *column) for column in zip(*shares, strict=True))
            first = where(_turned(signs), total - first, first)
            arguments = (tries, first, total - first, expected(chance))
            predicted = Distribution(BETA_BINOMIAL, arguments, law.span)
        else:
            predicted = replace(law, arguments=(*others, expected(law.arguments[-1])))
        wins = where(_turned(signs), tries - wins, wins)
        for name, sign in signs.items():
            trials, successes = self.counts[name]
            self.counts[name] = trials + _size(sign) * tries, successes + _size(sign) * wins
        return predicted

    def _signs(self, chance: Expr, law: Distribution) -> dict[Expr, Expr]:
        """Of each element: 1 where the chance is that element, -1 where it is 1 minus that, and else 0."""
        names = [name for name in self.counts if name in chance.symbols] or [*self.counts][:1]
        if only_use(chance, names) is chance:
            over = indices(names[0].shape)
            tests = [apply("eq", i, k) for i, k in zip(over, chance.args[1:], strict=True)]
            return {names[0]: tabulate(over, combine("and", [ONE, *tests]))}
        signs = {name: derivative(chance, name) for name in names}
        count = apply("add", *(reduce_all("sum", apply("ne", sign, 0)) for sign in signs.values()))
        total = apply("add", *(reduce_all("sum", sign) for sign in signs.values()))
        rest = substitute(chance, {name: broadcast(ZERO, name.shape) for name in names})
        single = [
            apply("eq", count, 1),
            apply("eq", apply("abs", total), 1),
            apply("eq", total + 2 * rest, 1),
        ]
        premise = apply("or", apply("eq", count, 0), combine("and", single))
        if not premise.constant:
            self.premises.append(Constraint(premise, False, None, law.span))
        elif not self._model.value(premise):
            raise Unfit(law.span, NOT_A_TRIAL)
        return signs


def _is_indicator(sign: Expr) -> bool:
    return all(e.op in ("eq", "and") or e in (ZERO, ONE) for e in entries(sign))


def _size(sign: Expr) -> Expr:
    return sign if _is_indicator(sign) else apply("abs", sign)


def _turned(signs: Mapping[Expr, Expr]) -> Expr:
    """Whether the noise counts failures."""
    tests = [reduce_all("any", apply("lt", sign, 0)) for sign in signs.values() if not _is_indicator(sign)]
    return combine("or", [ZERO, *tests])


def without_sunk(model: Model) -> tuple[Model, tuple[Sunk, ...]]:
    """Such as the `max(p)` of a regret, whose mean under the counts has no formula."""
    assert model.objective is not None
    names = [u.symbol for u in betas_of(model)]

    def alone(e: Expr) -> bool:
        return not (e.whole or e.free or e.shape) and all(s in names or s.constant for s in e.symbols)

    def found(value: Expr) -> list[Expr]:
        parts = postorder(value, children=lambda e: () if alone(e) else e.args)
        return [e for e in parts if alone(e) and degree(e, names) == math.inf]

    sunk, terms, stand_in = [], [], symbol("sunk", "auxiliary")
    for term in model.objective.terms:
        value = term.value
        for part in found(value):
            cost = split(substitute(value, {part: stand_in}))
            charges = [cost.running, cost.terminal, cost.constant]
            weights = [partial(charge, stand_in) for charge in charges]
            if (
                mentions([stand_in], cost.average, cost.initial, *cost.waypoints.values())
                or any(degree(charge, [stand_in]) > 1 for charge in charges)
                or not all(s.constant or s is model.time.symbol for s in weights[0].symbols)
                or not (weights[1].constant and weights[2].constant)
                or (model.stop and weights[:2] != [ZERO, ZERO])
            ):
                continue
            sunk += [Sunk(term.label, w, k == 0, part) for k, w in enumerate(weights) if w is not ZERO]
            value = substitute(value, {part: ZERO})
        terms.append(replace(term, value=value))
    value = apply("add", ZERO, *(term.value for term in terms))
    return replace(model, objective=replace(model.objective, value=value, terms=tuple(terms))), tuple(sunk)
