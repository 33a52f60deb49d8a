"""A problem with unknowns as one without: what is believed about them becomes further states."""

from functools import lru_cache

from ocdsl.derive.belief import counts, gaussian, hypotheses, odds
from ocdsl.derive.belief.evidence import countable
from ocdsl.derive.belief.rewriting import Belief, mentions
from ocdsl.derive.structure import Feature, Unfit, admit
from ocdsl.model.expr import Expr
from ocdsl.model.model import SEPARATE_LAWS, Model

__all__ = ["Belief", "believing", "countable", "informed"]

_REFUSED = (
    *(Feature.NO_OBJECTIVE, Feature.OBSERVATIONS, Feature.KL, Feature.PHASES),
    *(Feature.VARIANCE, Feature.RISK, Feature.NOT_ADDITIVE),
)


@lru_cache(maxsize=8)
def believing(model: Model) -> Belief:
    """Raises Unfit unless a few numbers hold all that can be learned."""
    admit(model, *(feature for feature in Feature if feature not in _REFUSED))
    _refuse_other_places(model)
    belief = Belief(model)
    if counts.betas_of(model):
        belief = counts.rewritten(belief)
    if any(u.law.name == "normal" for u in model.unknowns):
        return gaussian.rewritten(belief)
    if belief.model.unknowns:
        return hypotheses.rewritten(belief) if countable(model) else odds.rewritten(belief)
    return belief


def informed(model: Model) -> Model:
    """The model whose states a policy takes: with the beliefs last, if it has unknowns."""
    return believing(model).model if model.unknowns else model


def _refuse_other_places(model: Model) -> None:
    for unknown in model.unknowns:
        name, own = unknown.symbol.name, [unknown.symbol]
        for state in model.states:
            start = state.start
            parts = [start] if isinstance(start, Expr) else start.arguments if start else []
            if mentions(own, *parts):
                raise Unfit(state.span, f"the start of '{state.name}' depends on the unknown '{name}'")
            if mentions(own, state.dynamics[0].diffusion):
                raise Unfit(state.dynamics[0].span, f"the size of the noise shows '{name}' at once")
        for noise in model.noises:
            if noise.law.name == "wiener" and mentions(own, *noise.law.arguments):
                raise Unfit(noise.span, f"the size of the noise shows '{name}' at once")
        if model.stop and mentions(own, model.stop.condition):
            raise Unfit(model.stop.span, f"the stop depends on the unknown '{name}'; let a state record it")
        for constraint in model.constraints:
            exact = countable(model) and unknown.law.name in SEPARATE_LAWS and not constraint.once
            if mentions(own, constraint.condition) and not exact:
                raise Unfit(constraint.span, f"this constraint depends on the unknown '{name}'")
