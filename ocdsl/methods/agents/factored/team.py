"""A KL problem as independent parts, and a factor graph on their end states."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.divergence import divergence, priced
from ocdsl.derive.factors import EndCost, FactorGraph
from ocdsl.derive.parts import Parts, independent_parts
from ocdsl.derive.structure import Feature, Unfit, active_noises, admit
from ocdsl.methods.discrete.stage import Stage, refuse_the_whole_path, stage
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.model.expr import Array
from ocdsl.model.functionals import Cost, functionals, split
from ocdsl.model.graph import ZERO, substitute
from ocdsl.model.model import Model
from ocdsl.model.rewrites import with_terms

_MOST_MOVES = 10**8  # over all parts, times, states and outcomes
_HONOURED = (
    *(Feature.DISCRETE_TIME, Feature.KL, Feature.NO_CONTROL, Feature.NOISE, Feature.FINITE_STATE),
    *(Feature.PATH_CONSTRAINT, Feature.ONCE_CONSTRAINT, Feature.WAYPOINT_COST),
)


@dataclass(frozen=True, eq=False)
class Member:
    model: Model  # of this part alone
    stage: Stage  # with no costs; alike parts share it, and differ by their models' params
    states: Array  # by number


@dataclass(frozen=True, eq=False)
class Team:
    model: Model
    parts: Parts
    members: list[Member]
    price: float
    terms: list[Cost]  # of the objective, without their `kl`
    shares: Array  # of each term in the price of the divergence

    @cached_property
    def graph(self) -> FactorGraph:
        """Its terms are the objective's, and then the end requirements."""
        ends = [*(term.terminal for term in self.terms), Requirements(self.model).terminal]
        coupling = EndCost(self.model, ends, [part.states for part in self.parts.each])
        return coupling.graph(self.model, [member.states for member in self.members])

    @property
    def times(self) -> range:
        """With the end."""
        return range(
            int(self.model.value(self.model.time.start)), int(self.model.value(self.model.time.end)) + 1
        )


@lru_cache(maxsize=4)
def team(model: Model) -> Team:
    """Raises Unfit unless the best law of the paths is the declared one, reweighted by their cost."""
    chosen = divergence(model)
    for control in model.controls:
        raise Unfit(control.span, f"'{control.name}' is an ordinary control")
    admit(model, *_HONOURED)
    refuse_the_whole_path(model)
    for noise in (noise for noise in active_noises(model) if noise not in chosen.noises):
        raise Unfit(noise.span, f"the law of '{noise.symbol.name}' is not chosen")
    assert model.objective is not None
    terms = [split(term.value) for term in model.objective.terms]
    charged = [priced(model, term.running) if functionals(term.running) else None for term in terms]
    if not all(c.price.constant for c in charged if c) or not 0 < model.value(chosen.price) < np.inf:
        raise Unfit(chosen.span, "the price of 'kl' is not a constant above 0")
    shares = np.array([len(c.terms) * float(model.value(c.price)) if c else 0 for c in charged])
    free = dict.fromkeys(chosen.terms, ZERO)
    terms = [replace(term, running=substitute(term.running, free)) for term in terms]
    parts = independent_parts(model)
    built = Team(
        model, parts, _members(parts), float(model.value(chosen.price)), terms, shares / shares.sum()
    )
    assert built.graph
    return built


def _members(parts: Parts) -> list[Member]:
    whole, found, moves = parts.whole, dict[int, Member](), 0.0
    steps = max(float(whole.value(whole.time.end - whole.time.start)), 1)
    for kind in parts.kinds:
        sizes = [e for s in kind.model.states for e in (s.set.lower, s.set.upper)]
        sizes += [w.law.arguments[0] for w in kind.model.noises if w.law.name in ("binomial", "poisson")]
        alike, shared = all(kind.varying.keys().isdisjoint(e.symbols) for e in sizes), None
        for place, number in enumerate(kind.members.tolist()):
            model = kind.of(place)
            built = shared.stage if shared else stage(with_terms(model, lambda term: ZERO))
            if (moves := moves + steps * built.states.size * built.outcomes.size) > _MOST_MOVES:
                reason = f"the parts have {moves:.3g} moves or more, and the limit is {_MOST_MOVES:.0e}"
                raise Unfit(whole.states[0].span, reason)
            states = shared.states if shared else built.states.values(np.arange(built.states.size))
            found[number] = Member(model, built, states)
            shared = found[number] if alike else None
    return [found[number] for number in range(len(parts))]
