"""The `kl` terms of an objective: whose law is chosen, and at what price."""

from dataclasses import dataclass

from ocdsl.derive.structure import Feature, Unfit, cost, features
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import substitute, symbol
from ocdsl.model.model import Model, Random
from ocdsl_grammar.diagnostics import Span

NOT_CHOSEN = "no `kl` term lets a noise's law be chosen"


@dataclass(frozen=True)
class Divergence:
    """Several chosen noises have one joint law."""

    terms: tuple[Expr, ...]  # each `kl(w)`
    noises: tuple[Random, ...]
    price: Expr  # of the params, the time and the states
    span: Span


def divergence(model: Model) -> Divergence:
    """Raises Unfit unless each step's cost is a sum of `kl` terms, with one price, and of a rest."""
    if Feature.KL not in features(model):
        raise Unfit((model.objective or model.time).span, NOT_CHOSEN)
    span, parts = features(model)[Feature.KL][0], cost(model)
    if functionals(parts.rest):
        raise Unfit(span, Feature.NOT_ADDITIVE.value)
    return priced(model, parts.running + parts.average)


def priced(model: Model, charge: Expr) -> Divergence:
    """Of one step's cost."""
    span = features(model)[Feature.KL][0]
    terms = {f: symbol(f"kl {f.args[0].name}", "auxiliary") for f in functionals(charge)}
    plain = substitute(charge, terms)
    price, *others = (partial(plain, term) for term in terms.values())
    if degree(plain, terms.values()) != 1 or price.mentions("control", "noise"):
        raise Unfit(span, "'kl' must be multiplied by a price that holds no control, noise or other 'kl'")
    for other in others:
        if other is not price and not (other.constant and price.constant and not model.value(other - price)):
            raise Unfit(span, "the 'kl' terms have different prices")
    if price.constant and model.value(price) < 0:
        raise Unfit(span, "'kl' is a reward, where it must be a cost")
    chosen = {f.args[0] for f in terms}
    return Divergence(tuple(terms), tuple(n for n in model.noises if n.symbol in chosen), price, span)
