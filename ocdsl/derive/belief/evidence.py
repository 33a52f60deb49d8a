"""What one step shows of the unknowns: the noises whose laws hold them, and the states that they move.

In these expressions an unknown is the hypothesis that is tested, and `drawn(unknown)` is the truth.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ocdsl.derive.belief.rewriting import drawn, mentions
from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import broadcast, entries, inner, matmul, reduce_all, row
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, ZERO, apply, between, combine, const, stack, substitute, where
from ocdsl.model.model import SEPARATE_LAWS, Distribution, Model, Random, State
from ocdsl_grammar.diagnostics import Span

_MOST_HIDDEN, _MOST_WATCHED = 4096, 16  # outcomes that are summed over; elements with Gaussian noise
_ONE_TO_ONE = ("add", "neg", "mul", "div", "exp", "log", "sqrt", "tanh", "atan", "sinh")


@dataclass(frozen=True)
class Reading:
    """Under a true hypothesis, the surprise is normal about 0, and independent of the other readings.

    In continuous time it is the true drift less the supposed one, and `noise` comes on top of it.
    """

    surprise: Expr
    variance: Expr
    noise: Expr = ZERO

    def weighed(self, value: Expr) -> Expr:
        """Over the variance. Where there is none, nothing was seen."""
        plain = value / self.variance
        return plain if self.variance.constant else where(apply("lt", 0, self.variance), plain, ZERO)


@dataclass(frozen=True)
class Evidence:
    """Its likelihood is the product of the chances and of the readings' densities."""

    chances: list[Expr] = field(default_factory=list)  # up to factors that hold no unknown
    readings: list[Reading] = field(default_factory=list)


def countable(model: Model) -> bool:
    """Whether each state has only a list of successors, so that those that can be reached are a list too."""
    laws = [*(noise.law for noise in model.noises), *(state.start for state in model.states)]
    return (
        model.time.discrete
        and not any(control.set.real for control in model.controls)
        and all(law.name in SEPARATE_LAWS for law in laws if isinstance(law, Distribution))
        and all(unknown.law.name != "normal" for unknown in model.unknowns)
    )


def elements(random: Random) -> list[tuple[Expr, Distribution]]:
    """Each element, with its own law."""
    law, places = random.law, itertools.product(*(range(1, n + 1) for n in random.symbol.shape))
    return [
        (row(random.symbol, *at), replace(law, arguments=tuple(row(a, *at) for a in law.arguments)))
        for at in places
    ]


def listed(model: Model, law: Distribution) -> tuple[list[Expr], list[Expr]]:
    """The values of one element, and their chances."""
    first, last = law.arguments[0], law.arguments[-1]
    if law.name == "choice":
        return entries(first), entries(last)
    if law.name == "bernoulli":
        return [ZERO, ONE], [1 - last, last]
    if law.name == "binomial" and first.constant and (n := int(model.value(first))) < _MOST_HIDDEN:
        ks = range(n + 1)
        return [const(k) for k in ks], [math.comb(n, k) * last**k * (1 - last) ** (n - k) for k in ks]
    raise Unfit(law.span, f"Bayes' rule needs a list of the values of this '{law.name}'; use `choice`")


def seen_noises(model: Model, unknowns: Collection[Expr]) -> list[Random]:
    """Those whose laws hold one of the unknowns, each after those that it depends on."""
    pending, seen = [n for n in model.noises if mentions(unknowns, *n.law.arguments)], list[Random]()
    while pending:
        unseen = {*model.w} - {noise.symbol for noise in seen}
        ready = [noise for noise in pending if not mentions(unseen, *noise.law.arguments)]
        if not ready:
            name = pending[0].symbol.name
            raise Unfit(
                pending[0].span, f"the law of '{name}' holds an unknown, and a noise that is not seen"
            )
        seen, pending = seen + ready, [noise for noise in pending if noise not in ready]
    return seen


def evidence(model: Model) -> Evidence:
    unknowns, found = [u.symbol for u in model.unknowns], Evidence()
    seen = seen_noises(model, unknowns)
    for value, law in (element for noise in seen for element in elements(noise)):
        if law.name == "normal":
            found.readings.append(Reading(value - law.arguments[0], law.arguments[1] ** 2))
        elif mentions(unknowns, *law.arguments):
            found.chances.append(_chance(law, value))
    states, hidden = _telling(model, [noise for noise in model.noises if noise not in seen])
    for noise in hidden:
        if mentions([other.symbol for other in hidden], *noise.law.arguments):
            raise Unfit(noise.span, f"the law of '{noise.symbol.name}' holds another noise that is not seen")
    if not states:
        return found
    if not model.time.discrete:
        found.readings.extend(_diffusing(model, states, hidden))
    elif (hidden or any(u.law.name == "normal" for u in model.unknowns)) and all(
        noise.law.name == "normal" for noise in hidden
    ):
        found.readings.extend(_stepping(model, states, hidden))
    else:
        found.chances.append(_arrival_chance(model, states, hidden))
    return found


def _truth(model: Model, expr: Expr) -> Expr:
    return substitute(expr, {u.symbol: drawn(u.symbol) for u in model.unknowns})


def _chance(law: Distribution, value: Expr) -> Expr:
    first, last = law.arguments[0], law.arguments[-1]
    if law.name == "bernoulli":
        return where(apply("eq", value, 1), last, 1 - last)
    if law.name == "choice":
        return reduce_all("sum", apply("eq", first, value) * last)
    if law.name == "uniform":
        return between(value, first, last) / (last - first)
    if law.name == "poisson":  # over the same at a rate of the count itself, which keeps it in range
        return apply("exp", value - last) * (last / apply("max", value, 1)) ** value
    if law.name == "binomial" and not first.mentions("unknown"):
        return last**value * (1 - last) ** (first - value)
    raise Unfit(law.span, f"an unknown cannot be learned from this argument of '{law.name}'")


def _telling(model: Model, unseen: Sequence[Random]) -> tuple[list[State], list[Random]]:
    """The states that an unknown moves, those that share a hidden noise with them, and those noises."""
    states, hidden = list[State](), list[Random]()
    while True:
        causes = [random.symbol for random in (*model.unknowns, *hidden)]
        moved = [s for s in model.states if mentions(causes, s.dynamics[0].rate, s.dynamics[0].diffusion)]
        if len(moved) == len(states):
            return states, hidden
        states, changes = moved, [e for s in moved for e in (s.dynamics[0].rate, s.dynamics[0].diffusion)]
        hidden = [noise for noise in unseen if mentions([noise.symbol], *changes)]


def _arrival_chance(model: Model, states: Sequence[State], hidden: Sequence[Random]) -> Expr:
    """Summed over the values of the hidden noises that would lead to the same states."""
    lists = [list(zip(*listed(model, law), strict=True)) for noise in hidden for _, law in elements(noise)]
    if (count := math.prod(map(len, lists))) > _MOST_HIDDEN:
        raise Unfit(hidden[0].span, f"an unknown is seen through noises with {count:,} outcomes")
    terms = []
    for outcome in itertools.product(*lists):
        values = iter(value for value, _ in outcome)
        put = {n.symbol: stack(itertools.islice(values, n.symbol.size), n.symbol.shape) for n in hidden}
        same = combine(
            "and", [_alike(model, state, substitute(state.dynamics[0].rate, put)) for state in states]
        )
        terms.append(combine("mul", [ONE, *(chance for _, chance in outcome), same]))
    return apply("add", *terms)


def _alike(model: Model, state: State, supposed: Expr) -> Expr:
    true, ends = _truth(model, state.dynamics[0].rate), state.set
    if state.boundary == "periodic" and ends.integer:
        return reduce_all("all", apply("eq", apply("mod", supposed - true, ends.upper - ends.lower + 1), 0))
    _refuse_a_boundary(state)
    if ends.integer:
        return reduce_all("all", apply("eq", supposed, true))
    return reduce_all("all", apply("le", apply("abs", supposed - true), 1e-12 * (1 + apply("abs", true))))


def _refuse_a_boundary(state: State) -> None:
    if state.boundary:
        raise Unfit(state.span, f"an unknown is seen through '{state.name}', which is {state.boundary}")


def _stepping(model: Model, states: Sequence[State], hidden: Sequence[Random]) -> list[Reading]:
    noises = [noise.symbol for noise in hidden]
    causes, watched = [*noises, *(u.symbol for u in model.unknowns)], []
    for state in states:
        _refuse_a_boundary(state)
        for step in entries(state.dynamics[0].rate):
            shown = ONE
            # To see a one-to-one function of something is to see that, unless it was multiplied by 0.
            while degree(step, noises) > 1:
                inside = [arg for arg in step.args if mentions(causes, arg)]
                if step.op not in _ONE_TO_ONE or len(inside) > 1:
                    reason = f"an unknown is seen through '{state.name}', which is not linear in the noise"
                    raise Unfit(state.dynamics[0].span, reason)
                for factor in (a for a in step.args if step.op in ("mul", "div") and a is not inside[0]):
                    shown = apply("and", shown, apply("ne", factor, 0))
                step = inside[0]
            watched += [where(shown, step, ZERO)] * mentions(causes, step)
    means = {noise.symbol: noise.law.arguments[0] for noise in hidden}
    surprises = [_truth(model, step) - substitute(step, means) for step in watched]
    variances = {noise.symbol: noise.law.arguments[1] ** 2 for noise in hidden}
    return _independent(
        model, watched, variances, surprises, [ZERO] * len(watched), states[0].dynamics[0].span
    )


def _diffusing(model: Model, states: Sequence[State], hidden: Sequence[Random]) -> list[Reading]:
    drifts = [e for state in states for e in entries(state.dynamics[0].rate)]
    noises = [e for s in states for e in entries(broadcast(s.dynamics[0].diffusion, s.shape))]
    surprises = [_truth(model, f) - f if f.mentions("unknown") else ZERO for f in drifts]
    variances = {noise.symbol: noise.law.arguments[0] for noise in hidden}
    return _independent(model, noises, variances, surprises, noises, states[0].dynamics[0].span)


def _independent(
    model: Model,
    linear: Sequence[Expr],
    variances: dict[Expr, Expr],
    surprises: list[Expr],
    noises: list[Expr],
    span: Span,
) -> list[Reading]:
    """Each element less what the earlier ones predict of it. `linear` gives their noises' gains."""
    if len(linear) > _MOST_WATCHED:
        raise Unfit(span, f"an unknown is seen through {len(linear)} states")

    def covariance(a: Expr, b: Expr) -> Expr:
        gains = ((derivative(a, w), v, derivative(b, w)) for w, v in variances.items())
        return apply(
            "add", ZERO, *(inner(g, v * h if v.shape == h.shape else matmul(v, h)) for g, v, h in gains)
        )

    rows = [
        [covariance(a, b) for b in linear] + [*rest]
        for a, *rest in zip(linear, surprises, noises, strict=True)
    ]
    point, rng = probes(model), np.random.default_rng(0)
    loose = [*model.w, *(s for u in model.unknowns for s in (u.symbol, drawn(u.symbol)))]
    at = model.at(point | {s: rng.uniform(0.1, 3, (len(point[model.time.symbol]), *s.shape)) for s in loose})
    sizes, readings = [(at(own[k]), abs(at(own[-2]))) for k, own in enumerate(rows)], []
    for k, (spread, size) in enumerate(sizes):
        reading = Reading(rows[k][-2], rows[k][k], rows[k][-1])
        if (at(reading.variance) > 1e-10 * spread).any():
            readings.append(reading)
            for later in rows[k + 1 :]:
                share = reading.weighed(later[k])
                later[:] = [a - share * b for a, b in zip(later, rows[k], strict=True)]
        elif (abs(at(reading.surprise)) > 1e-7 * size + 1e-9).any():
            raise Unfit(span, "the states show an unknown with no noise, so it would be learned at once")
    return readings
