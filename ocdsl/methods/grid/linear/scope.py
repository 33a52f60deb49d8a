"""Which problems have a linear Bellman equation that a grid can solve."""

from dataclasses import dataclass
from functools import lru_cache

from ocdsl.derive.structure import Feature, Unfit, admit, features, risk
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.grid.linear.diffusion import Diffusion
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, const
from ocdsl.model.model import Model

SHARED = (
    Feature.CONTINUOUS_TIME,
    Feature.NOISE,
    Feature.STOP,
    Feature.BOUNDED_STATE,
    Feature.PERIODIC,
    Feature.REFLECTING,
    Feature.RANDOM_START,
    Feature.PATH_CONSTRAINT,
    Feature.ONCE_CONSTRAINT,
    Feature.WAYPOINT_COST,
)
_NEARLY_NEUTRAL = 1e-4  # below this share of 1/λ, rounding would swamp log ψ


@dataclass(frozen=True)
class LinearProblem:
    """The cost-to-go is a mixture of those of these diffusions: one, unless 1/λ − θ is almost zero."""

    model: Model  # without `risk_sensitive`
    mixture: list[tuple[float, Diffusion]]


@lru_cache(maxsize=8)
def linear_problem(model: Model) -> LinearProblem:
    attitude = risk(model)
    plain = attitude.model if attitude else model
    neutral = 1 / linearly_solvable(plain).temperature
    admit(plain, *SHARED, Feature.ENDLESS, Feature.AVERAGE)
    coldness, least = neutral - (attitude.theta if attitude else 0), _NEARLY_NEUTRAL * neutral
    shares = {coldness: 1.0}
    if abs(coldness) < least:
        shares = {sign * least: (1 + sign * coldness / least) / 2 for sign in (1, -1)}
    mixture = [(share, passive_diffusion(plain, value)) for value, share in shares.items()]
    diffusion, found = mixture[0][1], features(plain)
    diffusion.admit()
    if attitude:
        hard = [Feature.BOUNDED_STATE, Feature.PATH_CONSTRAINT, Feature.ONCE_CONSTRAINT]
        if coldness < least and found.keys() & hard:
            raise Unfit(attitude.span, "with θ at or above 1/λ, no control keeps a constraint at finite cost")
        if coldness < least and size(plain.x) > 1:
            raise Unfit(attitude.span, "with θ at or above 1/λ, this grid takes one state")
        for feature in found.keys() & {Feature.RANDOM_START, Feature.ENDLESS}:
            raise Unfit(attitude.span, f"risk is weighed, and {feature.value.format(found[feature][1])}")
        if diffusion.targets:
            raise Unfit(attitude.span, "risk is weighed, and a target is exact; give it a width")
    if plain.endless:
        _admit_endless(diffusion)
    elif Feature.AVERAGE in found:
        raise Unfit(
            found[Feature.AVERAGE][0], "the average is over a finite horizon; write it as an integral"
        )
    return LinearProblem(plain, mixture)


def _admit_endless(diffusion: Diffusion) -> None:
    model = diffusion.model
    if not diffusion.steady or diffusion.switches or diffusion.penalties:
        raise Unfit(model.time.span, "the horizon is infinite, and the problem depends on time")
    if (Feature.AVERAGE in features(model)) == bool(model.stop):
        raise Unfit(model.time.span, "an infinite horizon needs either `average` or `stop when`")


def passive_diffusion(model: Model, coldness: float) -> Diffusion:
    """The process under the control that costs least now, weighted by the costs and requirements."""
    problem, required = linearly_solvable(model), Requirements(model)
    cost, time = problem.cost, model.time
    if model.stop and (cost.waypoints or required.waypoints or required.terminal is not ZERO):
        raise Unfit(model.stop.span, "the process can stop early, and something is asked at a set time")
    timed: list[tuple[Expr, Expr]] = [(t, const(coldness) * part) for t, part in cost.waypoints.items()]
    timed += [*required.waypoints.items(), (time.end, required.terminal), (time.start, required.initial)]
    penalties: dict[float, Expr] = {}
    for when, penalty in timed:
        if penalty is not ZERO:
            t = float(model.value(when))
            penalties[t] = penalties.get(t, ZERO) + penalty
    running = cost.running if cost.average is ZERO else cost.average
    return Diffusion(
        model, problem.drifts, None, coldness, running, cost.terminal, penalties, required.targets
    )
