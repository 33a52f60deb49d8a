"""λ as a formula in the params, with a test that new values of them still admit one.

At a point, and for a vector p, λ is pᵀGνGᵀp over pᵀBR⁻¹Bᵀp. That must be the same at a few points, where the
control that the kernel takes for noise must also cost what the kernel assumes.
"""

from dataclasses import dataclass

import numpy as np

from ocdsl.derive.probes import probes
from ocdsl.derive.structure import cost
from ocdsl.derive.temperature import covariance_times, linearly_solvable
from ocdsl.methods.export.subject import LeftOut
from ocdsl.methods.sampling.kicks import shaped_noise
from ocdsl.methods.sampling.laws import cholesky_entries
from ocdsl.model.arrays import entries, inner, inv
from ocdsl.model.calculus import along, derivative
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, apply, combine, get, stack, substitute, substitute_all, symbol, table
from ocdsl.model.model import Model

FAILURE = "with these params the problem has no lambda, or it has another form than the file's"

_POINTS, _TOLERANCE, _MOST_FACTORISED = 3, 1e-7, 30


@dataclass(frozen=True)
class Noisiness:
    value: Expr
    holds: Expr
    definitions: dict[Expr, Expr]  # of the params that `shaped_noise` adds


def noisiness(model: Model) -> Noisiness:
    solvable, parts = linearly_solvable(model), cost(model)
    normals = [symbol(f"normal {u.name}", "auxiliary", u.shape) for u in model.u]
    ways = [symbol(f"way {x.name}", "auxiliary", x.shape) for x in model.x]
    shaped, factors = shaped_noise(model, normals)
    controls = {u: solvable.passive[u] + noise for u, noise in zip(model.u, shaped, strict=True)}
    equations = [state.dynamics[0] for state in model.states]
    steered = apply(
        "add", *(inner(p, substitute(e.rate, controls)) for p, e in zip(ways, equations, strict=True))
    )
    shaken = apply("add", *(inner(p, e.diffusion) for p, e in zip(ways, equations, strict=True)))
    pulls = [(noise.law.arguments[0], derivative(shaken, noise.symbol)) for noise in model.noises]
    ratio = apply("add", *(inner(g, covariance_times(nu, g)) for nu, g in pulls))
    ratio /= _squared([derivative(steered, z) for z in normals])
    running = parts.running + parts.average
    price = along(substitute(running, controls), {z: z for z in normals}) / _squared(normals)

    points, rng = probes(model), np.random.default_rng(0)
    count = len(points[model.time.symbol])
    points |= {s: rng.standard_normal((count, *s.shape)) for s in (*normals, *ways, *model.w)}
    at = model.at(points | factors)
    clear = np.maximum(abs(at(ratio) / solvable.temperature - 1), abs(at(price) - 1)) < _TOLERANCE / 1000
    chosen = [{s: table(value[k]) for s, value in points.items()} for k in np.flatnonzero(clear)[:_POINTS]]
    if not chosen:
        raise LeftOut("λ could not be written as a formula in the params")
    found = [substitute_all([ratio, price], point) for point in chosen]
    value = found[0][0]
    tests = [
        apply("lt", apply("abs", e - 1), _TOLERANCE) for other, own in found for e in (other / value, own)
    ]
    holds = combine("and", [apply("lt", 0, value), apply("lt", value, INF), *tests])
    return Noisiness(value, holds, _roots(model, running, chosen[0], factors))


def _squared(vectors: list[Expr]) -> Expr:
    return apply("add", *(inner(v, v) for v in vectors))


def _roots(
    model: Model, running: Expr, point: dict[Expr, Expr], factors: dict[Expr, Array]
) -> dict[Expr, Expr]:
    """The blocks of L⁻ᵀ, where R = L Lᵀ. A large R stays as it is in the file."""
    count = size(model.u)
    if not factors or count > _MOST_FACTORISED:
        return {name: table(value) for name, value in factors.items()}
    slopes = [entry for u in model.u for entry in entries(derivative(running, u))]
    curvatures = [entry for slope in slopes for u in model.u for entry in entries(derivative(slope, u))]
    inverse = inv(cholesky_entries(stack(substitute_all(curvatures, point), (count, count))))
    ends = np.cumsum([u.size for u in model.u]).tolist()
    spans = [range(end - u.size + 1, end + 1) for u, end in zip(model.u, ends, strict=True)]
    blocks = [[get(inverse, j, i) for i in rows for j in columns] for rows in spans for columns in spans]
    return {name: stack(block, name.shape) for name, block in zip(factors, blocks, strict=True)}
