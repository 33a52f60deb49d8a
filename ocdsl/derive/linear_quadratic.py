"""Whether the dynamics are linear and the cost quadratic."""

from dataclasses import dataclass, replace
from functools import lru_cache

from ocdsl.derive.structure import Feature, admit, cost, limit_degree
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import Cost
from ocdsl.model.model import Model


@dataclass(frozen=True)
class LinearQuadratic:
    """Polynomials in the states and controls, whose coefficients may depend on time."""

    rates: tuple[Expr, ...]  # affine
    diffusions: tuple[Expr, ...]  # affine
    cost: Cost  # quadratic, to be minimised


@lru_cache(maxsize=8)
def linear_quadratic(model: Model) -> LinearQuadratic:
    """Raises Unfit, naming the term at fault, if the problem is not of this class."""
    admit(
        model,
        Feature.CONTINUOUS_TIME,
        Feature.DISCRETE_TIME,
        Feature.NOISE,
        Feature.ENDLESS,
        Feature.RANDOM_START,
        Feature.AVERAGE,
        Feature.WAYPOINT_COST,
    )
    assert model.objective is not None
    symbols, where = [*model.x, *model.u], model.objective.span
    dynamics = [state.dynamics[0] for state in model.states]

    def quadratic(expr: Expr) -> Expr:
        return limit_degree(model, expr, symbols, 2, where, "makes the cost not quadratic")

    rates = [
        limit_degree(model, d.rate, symbols, 1, d.span, "makes the dynamics nonlinear") for d in dynamics
    ]
    noise = [
        limit_degree(model, d.diffusion, symbols, 1, d.span, "makes the noise nonlinear") for d in dynamics
    ]
    parts = cost(model)
    parts = replace(
        parts,
        running=quadratic(parts.running),
        average=quadratic(parts.average),
        initial=quadratic(parts.initial),
        terminal=quadratic(parts.terminal),
        waypoints={time: quadratic(part) for time, part in parts.waypoints.items()},
    )
    return LinearQuadratic(tuple(rates), tuple(noise), parts)
