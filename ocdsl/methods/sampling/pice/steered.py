"""A diffusion under a controller. Its normals are shifted, and its action pays for that (Girsanov)."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

from ocdsl.derive.structure import cost
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.process import DT, LUCK, TEMPERATURE, Process
from ocdsl.model.arrays import inner
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Expr
from ocdsl.model.graph import INF, ZERO, apply, substitute_all, symbol, where
from ocdsl.model.rewrites import settled

NOISINESS = symbol("steered lambda", "param")
_PAID, _LED = (symbol(f"path {name}", "auxiliary") for name in ("payment", "led"))
_UNLED = Fraction(1, 16)


def dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return apply("add", *map(inner, left, right))


def shifts(built: Diffusion, controls: Sequence[Expr]) -> list[Expr]:
    """The mean of the normals that stands for these controls."""
    return substitute_all(_shifts(built), dict(zip(built.model.u, controls, strict=True)))


@lru_cache(maxsize=8)
def _shifts(built: Diffusion) -> list[Expr]:
    """K⁻¹(u - passive) for a kick K·z. K Kᵀ is a multiple of R⁻¹, and R(u - passive) is the cost's slope."""
    model = built.model
    slopes = [derivative(settled(model, cost(model).running), u) for u in model.u]
    work = dot(slopes, built.controls) * (DT * NOISINESS / TEMPERATURE**2)
    return [derivative(work, z) for z in built.process.normals]


def score(built: Diffusion, departures: Sequence[Expr]) -> list[Expr]:
    """The derivative by each control of a step's log density, for normals this far from their mean."""
    stand_ins = [symbol(f"departure {z.name}", "auxiliary", z.shape) for z in built.process.normals]
    slopes = [derivative(dot(_shifts(built), stand_ins), u) for u in built.model.u]
    zero = {u: 0 * u for u in built.model.u}
    return substitute_all(slopes, zero | dict(zip(stand_ins, departures, strict=True)))


def steered(built: Diffusion, controls: Sequence[Expr], *, weighted: bool = True) -> Process:
    """If not `weighted`, the action is only the path's cost over the temperature."""
    process, means = built.process, shifts(built, controls)
    payment = dot(means, means) / 2 + (dot(means, process.normals) if weighted else ZERO)
    return replace(_pushed(process, means, payment), action=process.action + _PAID)


def guarded(built: Diffusion, controls: Sequence[Expr]) -> Process:
    """A share of the paths is not steered, so a route that the controller has dropped is still found."""
    process, means = built.process, shifts(built, controls)
    led = apply("lt", 0, _LED)
    pushes = [where(led, mean, ZERO) for mean in means]
    payment = dot(means, process.normals) + dot(means, means) * (_LED - Fraction(1, 2))
    pushed = _pushed(process, pushes, payment)
    # A controller that is undefined on a path could not have led to it.
    ratio = where(apply("lt", -INF, _PAID), _PAID, -INF)
    top = apply("max", ratio, 0)
    mixture = _UNLED * apply("exp", -top) + (1 - _UNLED) * apply("exp", ratio - top)
    # The low digits of a path's luck are as good as independent of it.
    lot = LUCK * 4096 - apply("floor", LUCK * 4096)
    return replace(
        pushed,
        start={**pushed.start, _LED: apply("le", _UNLED, lot)},
        action=process.action + top + apply("log", mixture),
    )


def _pushed(process: Process, means: Sequence[Expr], payment: Expr) -> Process:
    moved = {z: z + mean for z, mean in zip(process.normals, means, strict=True)}
    process = process.rewritten(moved)
    return replace(
        process,
        start={**process.start, _PAID: ZERO},
        step={**process.step, _PAID: where(process.live, _PAID + payment, _PAID)},
        kick=substitute_all(process.kick, moved),
        integrands=substitute_all(process.integrands, moved),
    )
