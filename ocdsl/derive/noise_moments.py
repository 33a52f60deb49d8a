"""Discrete-time noises by their means and deviations, which is all that a quadratic cost can see of them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ocdsl.derive.structure import Unfit, active_noises, limit_degree
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr, Shape
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    combine,
    const,
    elementwise,
    get,
    indices,
    opened,
    rebuild,
    reduce,
    stack,
    substitute,
    symbol,
    tabulate,
)
from ocdsl.model.model import Distribution, Model, Random
from ocdsl.model.rewrites import settled
from ocdsl_grammar.diagnostics import Span

MOST_OUTCOMES = 64

Use = tuple[Expr, int, Span]  # an expression, the degree that it may have, and its statement


@dataclass(frozen=True)
class _Outcome:
    """Some noises take one of their values; each of the others is its mean plus its sd times a unit noise."""

    probability: Expr
    values: dict[Expr, Expr]
    units: tuple[Expr, ...]
    indicator: Expr  # the unit noise that carries this outcome's distance from the mean of all

    def of(self, expr: Expr) -> Expr:
        for _ in self.values:  # a law may mention other noises
            if not expr.symbols.isdisjoint(self.values):
                expr = substitute(expr, self.values)
        return expr

    def centre(self, expr: Expr) -> Expr:
        return substitute(expr, {unit: tabulate(indices(unit.shape), ZERO) for unit in self.units})

    def mean(self, expr: Expr) -> Expr:
        """Of a quadratic in the unit noises."""
        expr = self.of(expr)
        bends = self._summed(expr, lambda e, unit, at: partial(partial(e, unit, at), unit, at))
        return self.centre(expr + bends / 2)

    def deviation(self, expr: Expr) -> Expr:
        """Of an affine function of the unit noises."""
        return self._summed(self.of(expr), lambda e, unit, at: partial(e, unit, at) * get(unit, *at))

    def _summed(self, expr: Expr, term: Callable[[Expr, Expr, Sequence[Expr]], Expr]) -> Expr:
        def entry(e: Expr) -> Expr:
            over = {unit: indices(unit.shape) for unit in self.units if unit in e.symbols}
            return apply("add", ZERO, *(reduce("sum", at, term(e, unit, at)) for unit, at in over.items()))

        return elementwise(entry, expr)


@dataclass(frozen=True)
class Draws:
    """One step's noises."""

    outcomes: tuple[_Outcome, ...]

    @property
    def sources(self) -> list[Expr]:
        """Uncorrelated, of mean 0 and variance 1."""
        return [source for outcome in self.outcomes for source in (outcome.indicator, *outcome.units)]

    def mean(self, expr: Expr) -> Expr:
        if not expr.mentions("noise"):
            return expr
        return apply("add", *(outcome.probability * outcome.mean(expr) for outcome in self.outcomes))

    def deviation(self, expr: Expr) -> Expr:
        """A linear function of the sources, with the covariances of `expr`."""
        if len(self.outcomes) == 1:
            return self.outcomes[0].deviation(expr)
        mean = self.mean(expr)
        spreads = (
            apply("sqrt", o.probability) * (o.deviation(expr) + (o.mean(expr) - mean) * o.indicator)
            for o in self.outcomes
        )
        return apply("add", *spreads)


def draws(model: Model, uses: Sequence[Use]) -> Draws:
    """Raises Unfit unless each use keeps its degree in the states and controls under these laws."""
    noises = active_noises(model)
    for noise in noises:
        _check_law(model, noise)
    listed = _needing_outcomes(model, noises, uses)
    others = [noise for noise in noises if noise not in listed]
    fault = "is too far from linear in a noise that has more than a few outcomes"
    for expr, limit, span in uses if others else ():
        limit_degree(model, expr, [noise.symbol for noise in others], limit, span, fault)
    result = Draws(tuple(_outcomes(model, listed, others)))
    for noise in noises:
        if any(argument.mentions("state", "control", "noise") for argument in noise.law.arguments):
            _check_dependence(model, result, noise, uses)
    return result


def mean_and_sd(law: Distribution) -> tuple[Expr, Expr]:
    """Each has the quantity's shape. The sd may be negative, which changes no moment that matters."""
    a, b = law.arguments[0], law.arguments[-1]
    if law.name == "normal":
        return a, elementwise(_without_abs, b)
    if law.name == "uniform":
        return (a + b) / 2, (b - a) / apply("sqrt", 12)
    if law.name == "choice":
        *at, k = indices(a.shape)
        mean = tabulate(at, reduce("sum", [k], get(b, *at, k) * get(a, *at, k)))
        variance = tabulate(at, reduce("sum", [k], get(b, *at, k) * (get(a, *at, k) - get(mean, *at)) ** 2))
    else:
        mean, variance = _MOMENTS[law.name](*law.arguments)
    return mean, apply("sqrt", variance)


_MOMENTS: dict[str, Callable[..., tuple[Expr, Expr]]] = {
    "bernoulli": lambda p: (p, p * (1 - p)),
    "binomial": lambda n, p: (n * p, n * p * (1 - p)),
    "poisson": lambda rate: (rate, rate),
    "beta": lambda a, b: (a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))),
}


def _without_abs(factor: Expr) -> Expr:
    factor = opened(factor)
    if factor.op in ("mul", "div"):
        return rebuild(factor, [_without_abs(arg) for arg in factor.args])
    return factor.args[0] if factor.op == "abs" else factor


def _check_law(model: Model, noise: Random) -> None:
    """Only an argument that may take any value can follow states and controls that have no bounds."""
    free = {"normal": 2, "uniform": 2, "choice": 1}.get(noise.law.name, 0)
    if any(settled(model, argument).mentions("state", "control") for argument in noise.law.arguments[free:]):
        raise Unfit(noise.law.span, f"the probabilities of '{noise.symbol.name}' depend on the path")


def _check_dependence(model: Model, result: Draws, noise: Random, uses: Sequence[Use]) -> None:
    for outcome, (expr, limit, _) in itertools.product(result.outcomes, uses):
        if noise.symbol in expr.symbols:
            drawn = settled(model, outcome.of(expr))
            beyond = max(degree(drawn, [*model.x, *model.u]), degree(drawn, outcome.units)) > limit
            if beyond or outcome.probability.mentions("noise"):
                what = "dynamics nonlinear" if limit == 1 else "cost not quadratic"
                raise Unfit(noise.law.span, f"the law of '{noise.symbol.name}' makes the {what}")


def _needing_outcomes(model: Model, noises: Sequence[Random], uses: Sequence[Use]) -> list[Random]:
    """The noises whose mean and sd are not enough, and whose values can be listed instead."""

    def linear(group: Sequence[Random]) -> bool:
        return all(degree(expr, [noise.symbol for noise in group]) <= limit for expr, limit, _ in uses)

    def entangled(noise: Random) -> bool:
        """Whether its spread is no affine function of the path, or it shapes another's law."""
        moving = noise.law.name == "choice" and noise.law.arguments[0].mentions("state", "control")
        return moving or any(noise.symbol in a.symbols for other in noises for a in other.law.arguments[1:])

    if linear(noises) and not any(map(entangled, noises)):
        return []
    counts = {noise: _count(model, noise) for noise in noises}
    finite = [noise for noise in noises if counts[noise] <= MOST_OUTCOMES]
    listed = [noise for noise in finite if entangled(noise) or not linear([noise])]
    if not linear([noise for noise in noises if noise not in listed]):
        listed = finite
    if math.prod(counts[noise] for noise in listed) > MOST_OUTCOMES:
        reason = f"the noises that enter nonlinearly have more than {MOST_OUTCOMES} outcomes together"
        raise Unfit(listed[-1].span, reason)
    return listed


def _count(model: Model, noise: Random) -> float:
    """Its outcomes, counted until there are too many."""
    name, first = noise.law.name, noise.law.arguments[0]
    if name == "binomial" and first.constant:
        each = int(model.value(first).max()) + 1
    elif name in ("bernoulli", "choice"):
        each = 2 if name == "bernoulli" else first.shape[-1]
    else:
        return math.inf
    return math.pow(min(each, MOST_OUTCOMES + 1), min(noise.symbol.size, MOST_OUTCOMES))


def _outcomes(model: Model, listed: Sequence[Random], others: Sequence[Random]) -> Iterator[_Outcome]:
    supports = [_support(model, noise.law, at) for noise in listed for at in _positions(noise.symbol.shape)]
    moments = {noise.symbol: mean_and_sd(noise.law) for noise in others}
    for k, drawn in enumerate(itertools.product(*supports)):
        entries = (value for value, _ in drawn)
        values = {n.symbol: stack(itertools.islice(entries, n.symbol.size), n.symbol.shape) for n in listed}
        units = {w: symbol(f"{w.name} {k}", "auxiliary", w.shape) for w in moments}
        values |= {w: mean + sd * units[w] for w, (mean, sd) in moments.items()}
        probability = combine("mul", [ONE, *(chance for _, chance in drawn)])
        indicator = symbol(f"(outcome) {k}", "auxiliary")
        known = {noise.symbol: values[noise.symbol] for noise in listed}
        yield _Outcome(substitute(probability, known), values, tuple(units.values()), indicator)


def _positions(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(1, length + 1) for length in shape))


def _support(model: Model, law: Distribution, at: tuple[int, ...]) -> list[tuple[Expr, Expr]]:
    """One element's values, each with its probability."""
    first, chance = law.arguments[0], law.arguments[-1]
    if law.name == "choice":
        return [(get(first, *at, k), get(chance, *at, k)) for k in range(1, first.shape[-1] + 1)]
    n, p = 1 if law.name == "bernoulli" else int(model.value(get(first, *at))), get(chance, *at)
    return [(const(k), math.comb(n, k) * p**k * (1 - p) ** (n - k)) for k in range(n + 1)]
