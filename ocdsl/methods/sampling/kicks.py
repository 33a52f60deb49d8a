"""Noise in the space of the controls, with the inverse of their weight R as its covariance."""

import numpy as np

from ocdsl.derive.structure import Unfit, cost
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.model.arrays import broadcast, entries, inner, row
from ocdsl.model.calculus import along, derivative
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import Jacobian, size, unflatten
from ocdsl.model.graph import (
    ZERO,
    apply,
    indices,
    stack,
    substitute,
    symbol,
    tabulate,
)
from ocdsl.model.model import Model
from ocdsl.model.rewrites import settled

_MOST_COUPLED = 30  # controls whose coupling changes along the path, so that each step factorises it


def shaped_noise(model: Model, normals: list[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
    """Noise of covariance R⁻¹ for each control, and the params that this takes."""
    if (weights := linearly_solvable(model).weights) is not None:
        return [z / apply("sqrt", weight) for z, weight in zip(normals, weights, strict=True)], {}
    gradient = [derivative(settled(model, cost(model).running), u) for u in model.u]
    zero = {u: broadcast(ZERO, u.shape) for u in model.u}
    product = [substitute(along(g, dict(zip(model.u, normals, strict=True))), zero) for g in gradient]
    if any(e.mentions("time", "state") for e in product):
        return _factorised(model, product, normals), {}
    weight = Jacobian(product, normals)(model.value)
    root = np.linalg.inv(np.linalg.cholesky(weight)).T
    factors: dict[Expr, Array] = {}
    shaped = []
    for u, rows in unflatten(model.u, root.T).items():
        blocks = unflatten(normals, np.moveaxis(rows, 0, -1))
        named = {z: symbol(f"root {u.name} {z.name}", "param", block.shape) for z, block in blocks.items()}
        factors |= {named[z]: block for z, block in blocks.items()}
        over = indices(u.shape)
        shaped.append(tabulate(over, apply("add", *(inner(row(b, *over), z) for z, b in named.items()))))
    return shaped, factors


def _factorised(model: Model, product: list[Expr], normals: list[Expr]) -> list[Expr]:
    """L⁻ᵀz, where `product` is R z and R = L Lᵀ, by Cholesky's method written out."""
    count = size(normals)
    if count > _MOST_COUPLED:
        assert model.objective is not None
        reason = f"the cost couples more than {_MOST_COUPLED} controls in a way that changes along the path"
        raise Unfit(model.objective.span, reason)
    rows = [entry for block in product for entry in entries(block)]
    lower = [[entry for z in normals for entry in entries(derivative(r, z))] for r in rows]
    for i in range(count):
        for j in range(i + 1):
            rest = apply("add", lower[i][j], *(-lower[i][k] * lower[j][k] for k in range(j)))
            lower[i][j] = apply("sqrt", rest) if i == j else rest / lower[j][j]
    noise = [entry for z in normals for entry in entries(z)]
    for i in reversed(range(count)):
        noise[i] = (
            apply("add", noise[i], *(-lower[k][i] * noise[k] for k in range(i + 1, count))) / lower[i][i]
        )
    flat = iter(noise)
    return [stack([next(flat) for _ in range(z.size)], z.shape) for z in normals]
