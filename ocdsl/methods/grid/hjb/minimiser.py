"""The real controls that minimise the Hamiltonian, as formulas, where it is quadratic in them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.grid.hjb.equation import Control, Equation, clipped, ends, nearest_zero
from ocdsl.model.arrays import entries, solve, sum_of_products
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply, stack, substitute, symbol, where

_MOST_SEARCHED = 3
_MOST_FACES = 81


@dataclass(frozen=True)
class Minimiser:
    slopes: Sequence[Expr]  # the symbols of J_x
    curvatures: Sequence[Sequence[Expr]]  # and of J_xx
    candidates: Sequence[Sequence[Expr]] | None  # the best is one of these; None if it must be searched for


@lru_cache(maxsize=8)
def minimiser(equation: Equation) -> Minimiser:
    """Raises Unfit if there is no minimum, or too much to search."""
    axes = range(len(equation.states))
    p = [symbol(f"slope {i}", "auxiliary") for i in axes]
    second = [[symbol(f"curvature {min(i, j)} {max(i, j)}", "auxiliary") for j in axes] for i in axes]
    transport = [f * slope for f, slope in zip(equation.drift, p, strict=True)]
    spread = [
        entry * (second[i][j] + equation.theta * p[i] * p[j]) / 2
        for i in axes
        for j, entry in enumerate(equation.covariance[i])
        if entry is not ZERO
    ]
    hamiltonian = apply("add", equation.running, *transport, *spread)
    for control in equation.real:
        if degree(hamiltonian, [control.symbol]) == 1 and _loose(equation, control):
            reason = f"control '{control.of.name}' is unbounded and enters linearly, so no value is best"
            raise Unfit(control.of.span, reason)
        _refuse_concave(equation, control, hamiltonian)
    candidates = _candidates(equation, hamiltonian)
    if candidates is None and len(equation.real) > _MOST_SEARCHED:
        reason = f"more than {_MOST_SEARCHED} real controls would have to be searched at every point"
        raise Unfit(equation.real[0].of.span, reason)
    return Minimiser(p, second, candidates)


def _refuse_concave(equation: Equation, control: Control, hamiltonian: Expr) -> None:
    if _loose(equation, control):
        bend = partial(partial(hamiltonian, control.symbol), control.symbol)
        if bend.constant and equation.model.value(bend) < 0:
            reason = f"control '{control.of.name}' is unbounded, and the cost falls without limit as it grows"
            raise Unfit(control.of.span, reason)


def unbounded(equation: Equation, control: Control) -> bool:
    return len(finite_ends(equation, control)) < 2


def _loose(equation: Equation, control: Control) -> bool:
    """Unbounded, and in no requirement that might hold it."""
    return unbounded(equation, control) and not any(
        control.symbol in r.test.symbols for r in equation.coupling
    )


def finite_ends(equation: Equation, control: Control) -> list[Expr]:
    return [end for end in ends(control) if not end.constant or np.isfinite(equation.model.value(end))]


def _candidates(equation: Equation, hamiltonian: Expr) -> list[list[Expr]] | None:
    controls = equation.real
    if equation.coupling:
        return None
    order = degree(hamiltonian, [control.symbol for control in controls])
    if order <= 1 and len(controls) <= _MOST_SEARCHED:
        levels = [dict.fromkeys([nearest_zero(c), *finite_ends(equation, c)]) for c in controls]
        return [list(corner) for corner in itertools.product(*levels)]
    if order > 2:
        return None
    best: dict[Expr, Expr] = {}
    for group in _coupled(controls, hamiltonian):
        if np.prod([1.0 + len(finite_ends(equation, control)) for control in group]) > _MOST_FACES:
            return None
        best |= _quadratic_minimum(equation, group, hamiltonian)
    return [[best[control.symbol] for control in controls]]


def _coupled(controls: Sequence[Control], hamiltonian: Expr) -> list[list[Control]]:
    """Groups of controls that can be minimised apart."""
    groups: list[list[Control]] = []
    for control in controls:
        linked = partial(hamiltonian, control.symbol).symbols
        touched = [group for group in groups if any(other.symbol in linked for other in group)]
        groups = [group for group in groups if group not in touched]
        groups.append([*itertools.chain(*touched), control])
    return groups


def _quadratic_minimum(equation: Equation, group: Sequence[Control], hamiltonian: Expr) -> dict[Expr, Expr]:
    """A quadratic is least at a stationary point of some face of the box, whether or not it is convex."""
    zero = {control.symbol: ZERO for control in equation.real}
    gradient = [partial(hamiltonian, control.symbol) for control in group]
    linear = [substitute(entry, zero) for entry in gradient]
    square = [[substitute(partial(entry, control.symbol), zero) for control in group] for entry in gradient]

    def worth(u: Sequence[Expr]) -> Expr:
        rows = zip(u, linear, square, strict=True)
        return apply("add", *(v * (b + sum_of_products(row, u) / 2) for v, b, row in rows))

    best = [nearest_zero(control) for control in group]
    least = worth(best)
    for point in _stationary_points(equation, group, linear, square):
        better = apply("lt", worth(point), least)  # false for the NaN of a singular face
        best = [where(better, new, old) for new, old in zip(point, best, strict=True)]
        least = where(better, worth(point), least)
    return {control.symbol: value for control, value in zip(group, best, strict=True)}


def _stationary_points(
    equation: Equation, group: Sequence[Control], linear: Sequence[Expr], square: Sequence[Sequence[Expr]]
) -> Iterator[list[Expr]]:
    for face in itertools.product(*([None, *finite_ends(equation, control)] for control in group)):
        point = [ZERO if end is None else end for end in face]
        if free := [k for k, end in enumerate(face) if end is None]:
            matrix = stack([square[i][j] for i in free for j in free], (len(free), len(free)))
            right = stack([-linear[i] - sum_of_products(square[i], point) for i in free], (len(free),))
            for k, value in zip(free, entries(solve(matrix, right)), strict=True):
                point[k] = clipped(value, group[k]) if finite_ends(equation, group[k]) else value
        yield point
