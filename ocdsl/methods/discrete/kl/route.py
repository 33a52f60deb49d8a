"""Whether a KL problem is solved on its joint states, or part by part."""

from contextlib import suppress

from ocdsl.derive.divergence import divergence
from ocdsl.derive.structure import Unfit
from ocdsl.methods.agents.factored.team import Team, team
from ocdsl.methods.discrete.kl.choice import Choice, choice
from ocdsl.model.flat import size
from ocdsl.model.model import Model

_TINY = 10**5  # pairs of a joint state and a joint outcome


def route(model: Model) -> Choice | Team:
    """Raises Unfit. A tiny problem stays whole, since that gives the joint law and a table of it."""
    divergence(model)
    try:
        whole = choice(model)
    except Unfit as jointly:
        try:
            return team(model)
        except Unfit as apart:
            if size(model.x) < 2 or apart.reason == jointly.reason:
                raise jointly from None
            raise Unfit(apart.span, f"{jointly.reason}; and part by part, {apart.reason}") from None
    if whole.picked.states.size * whole.picked.controls.size > _TINY:
        with suppress(Unfit):
            return team(model)
    return whole
