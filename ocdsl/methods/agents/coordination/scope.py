"""Which problems `coordination` takes."""

from functools import lru_cache

from ocdsl.derive.parts.targets import agents
from ocdsl.derive.structure import Unfit
from ocdsl.methods.agents.coordination.motion import Motion
from ocdsl.model.expr import CONDITIONS, postorder
from ocdsl.model.model import Model

_MOST_PAIRS = 1024  # of a nonlinear agent and a target
_JUMPS = CONDITIONS | {"sign", "floor", "ceil"}


@lru_cache(maxsize=8)
def fit(model: Model) -> list[Motion]:
    """Of each team."""
    found = agents(model)
    motions = [Motion(team, found.temperature) for team in found.teams]
    if (pairs := nonlinear_pairs(motions)) > _MOST_PAIRS:
        raise Unfit(
            next(motion for motion in motions if not motion.linear).model.states[0].dynamics[0].span,
            f"there are {pairs:,} pairs of a nonlinear agent and a target; the most is {_MOST_PAIRS:,}",
        )
    for motion in (motion for motion in motions if not motion.linear):
        for expr in motion.expressions:
            if any(e.op in _JUMPS and not e.constant for e in postorder(expr)):
                costs = expr in (motion.potential, motion.end_cost) and model.objective
                raise Unfit(
                    (costs or motion.model.states[0].dynamics[0]).span,
                    "this has a test or a jump, and a nonlinear agent's routes are found by slopes",
                )
    _ = found.graph
    return motions


def nonlinear_pairs(motions: list[Motion]) -> int:
    return sum(int(motion.team.allowed.sum()) for motion in motions if not motion.linear)
