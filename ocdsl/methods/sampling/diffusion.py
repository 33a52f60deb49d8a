"""A problem with a λ, as the process whose weighted paths solve it.

Having a λ means that the file's noise has the law of B·√(λR⁻¹)·dξ, with one standard Brownian motion ξ for
each control. So the paths are those of the drift under the control `passive + kick`, where the kick is
√(λR⁻¹)·dξ/dt. However the file arranges its gains and covariances, the optimal control is then `passive`
plus the weighted mean of the kick.

A risk θ changes the temperature of the weights to 1/(1/λ - θ), and scales that mean by their ratio.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, admit, features, risk
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.sampling.guide.terrain import Terrain, downhill, terrain
from ocdsl.methods.sampling.kicks import shaped_noise
from ocdsl.methods.sampling.ledger import Ledger
from ocdsl.methods.sampling.process import DT, MOST_FED_BACK, TEMPERATURE, Process
from ocdsl.methods.sampling.requirements import Target
from ocdsl.methods.sampling.walls import Step, angles, periods
from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.flat import flatten, size
from ocdsl.model.functionals import split
from ocdsl.model.graph import (
    ZERO,
    apply,
    substitute,
    symbol,
    where,
)
from ocdsl.model.model import Model
from ocdsl_grammar import Span

_HONOURED = (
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

NOISINESS = symbol("the lambda", "param")
NEARLY_NEUTRAL = 1e-4  # of 1/λ; a smaller 1/λ - θ would leave the weights equal but for rounding


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The process's outcomes are the cost of each term of the objective, and then whether the path is live.

    It observes the states, then the cosine and sine of each periodic one. Its integrands are the controls.
    """

    model: Model  # without `risk_sensitive`
    process: Process
    step: Step
    noisiness: float  # λ
    temperature: float  # of the weights; below 0 if the risk is above 1/λ
    shares: Sequence[float] | None  # of each term in a risk
    params: Mapping[Expr, Array]  # the model's, and those that the process adds
    passive: Sequence[Expr]
    controls: Sequence[Expr]  # for the normals' optimal mean
    constants: Array  # of each term; they are kept out of the paths
    waypoints: Sequence[Expr]  # times
    targets: Sequence[Target]
    rough: bool  # whether the bias of some wall may be of order √dt
    scales: tuple[float, float]  # the least and the most that `tol` may be relative to

    @property
    def edged(self) -> bool:
        """Whether it has a wall, or a cost that may jump."""
        assert self.model.objective is not None
        return bool(self.terrain.scales) or has_tests(self.model.objective.value)

    def noisier(self, factor: float) -> dict[Expr, Array]:
        """The params that change if the noise has this many times the variance."""
        return {name: self.params[name] * factor for name in (NOISINESS, TEMPERATURE)}

    @cached_property
    def terrain(self) -> Terrain:
        assert self.model.objective is not None
        value = substitute(self.model.objective.value, dict(zip(self.model.u, self.passive, strict=True)))
        return terrain(self.step, split(value), dict(zip(self.model.u, self.controls, strict=True)))


@lru_cache(maxsize=8)
def diffusion(model: Model) -> Diffusion:
    """Raises Unfit for whatever it cannot honour."""
    attitude = risk(model)
    model = attitude.model if attitude else model
    solvable = linearly_solvable(model)
    admit(model, *_HONOURED, *([Feature.ENDLESS] if model.stop else []))
    assert model.objective is not None
    normals = [symbol(f"normal {u.name}", "auxiliary", u.shape) for u in model.u]
    shaped, factors = shaped_noise(model, normals)
    kicks = [noise * apply("sqrt", NOISINESS / DT) for noise in shaped]
    controls = {u: solvable.passive[u] + kick for u, kick in zip(model.u, kicks, strict=True)}
    moves = {s.symbol: substitute(s.dynamics[0].rate, controls) * DT for s in model.states}
    terms = [split(substitute(term.value, solvable.passive)) for term in model.objective.terms]
    path = Ledger(Step(model, moves, normals), terms)
    temperature = solvable.temperature
    if attitude:
        coldness = 1 / temperature - attitude.theta
        _admit_risk(path, coldness, attitude.span)
        temperature = 1 / (
            coldness if abs(coldness * temperature) > NEARLY_NEUTRAL else NEARLY_NEUTRAL / temperature
        )
        kicks = [kick * (TEMPERATURE / NOISINESS) for kick in kicks]
    optimal = [solvable.passive[u] + kick for u, kick in zip(model.u, kicks, strict=True)]
    process = Process(
        time=model.time.symbol,
        states=model.x,
        periods=periods(model),
        normals=normals,
        hints=downhill(path.step, solvable.cost),
        start=path.start(),
        step=path.updates(),
        events=path.events(),
        live=path.live,
        action=path.action(),
        kick=kicks,
        outcomes=[*path.totals(), path.live],
        observed=[*model.x, *angles(model)],
        integrands=[where(path.live, control * DT, ZERO) for control in optimal],
    )
    return Diffusion(
        model=model,
        process=process,
        step=path.step,
        noisiness=solvable.temperature,
        temperature=temperature,
        shares=attitude.shares if attitude else None,
        params={**model.param_values, **factors}
        | {NOISINESS: np.array(solvable.temperature), TEMPERATURE: np.array(temperature)},
        passive=[solvable.passive[u] for u in model.u],
        controls=optimal,
        constants=flatten(model.value, [term.constant for term in terms]),
        waypoints=list(path.waypoints),
        targets=path.required.targets,
        scales=(0, np.inf),
        rough=path.rough,
    )


def has_tests(cost: Expr) -> bool:
    return any(e.op in COMPARISONS and (e.whole or e.mentions("state")) for e in postorder(cost))


def with_routes(model: Model) -> Diffusion:
    """If its least actions from the start can be found."""
    built = diffusion(model)
    admit(built.model, *(feature for feature in Feature if feature is not Feature.RANDOM_START))
    if size([*model.x, *model.u]) > MOST_FED_BACK:
        raise Unfit(model.states[0].span, f"there are more than {MOST_FED_BACK} states and controls together")
    return built


def _admit_risk(path: Ledger, coldness: float, span: Span) -> None:
    found = features(path.model)
    if Feature.RANDOM_START in found:
        raise Unfit(span, f"risk is weighed, and the start of '{found[Feature.RANDOM_START][1]}' is random")
    if path.required.targets:
        raise Unfit(span, "risk is weighed, and a target is exact; give it a width")
    if coldness <= 0 and (path.walls or Feature.ONCE_CONSTRAINT in found):
        raise Unfit(span, "with θ at or above 1/λ, no control keeps a constraint at finite cost")
