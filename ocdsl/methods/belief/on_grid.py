"""The beliefs as states of a grid."""

from dataclasses import replace
from functools import lru_cache

from ocdsl.derive.belief import believing
from ocdsl.derive.belief.counts import BETA_BINOMIAL, NOT_A_TRIAL
from ocdsl.derive.belief.rewriting import replaced
from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import broadcast
from ocdsl.model.graph import ZERO, apply, const
from ocdsl.model.model import Model, Set


@lru_cache(maxsize=8)
def for_grid(model: Model) -> Model:
    """A grid holds beliefs that cannot be reached too, so counts are kept to those that make sense."""
    belief = believing(model)
    known = belief.model
    if not belief.held:
        return known
    if model.endless:
        raise Unfit(model.time.span, "beside real controls or noises, counts need a finite horizon")
    draws = [noise for noise in known.noises if noise not in model.noises]
    for noise in draws:
        if noise.law.name == BETA_BINOMIAL or noise.symbol.shape:
            raise Unfit(
                noise.span, "beside real controls or noises, a beta is learned from scalar `bernoulli`s"
            )
    for premise in belief.premises:
        at = known.at({q: v if q in _real(known) else v.round() for q, v in probes(known).items()})
        if premise.condition.mentions("noise") or not at(premise.condition).all():
            raise Unfit(premise.span, NOT_A_TRIAL)
    most = const(len(draws) * int(model.value(model.time.end - model.time.start)))
    counts = {name for pair in belief.held.values() for name in pair}
    known = replaced(known, {wins: apply("min", wins, trials) for trials, wins in belief.held.values()})
    states = [
        replace(
            state,
            set=Set(broadcast(ZERO, state.shape), broadcast(most, state.shape), state.span, integer=True),
            dynamics=tuple(replace(d, rate=apply("min", d.rate, most)) for d in state.dynamics),
        )
        if state.symbol in counts
        else state
        for state in known.states
    ]
    return replace(known, states=tuple(states))


def _real(model: Model) -> set[object]:
    return {q.symbol for q in (*model.states, *model.controls) if q.set.real}
