"""Bounds that the user did not write, to keep a first search from running wild. No answer rests on them."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array, Expr, postorder


def fenced(path: Path, reach: Array) -> Formulation:
    """The problem with nothing further than `reach` from the path, or across a singular zero from it."""
    least, greatest = _extremes(path)
    signed, reach = singular_at_zero(path.problem), np.minimum(reach, _turn(path.problem))
    lower = np.where(signed & (least >= 0), np.maximum(least - reach, 0), least - reach)
    upper = np.where(
        signed & (least < 0) & (greatest <= 0), np.minimum(greatest + reach, 0), greatest + reach
    )
    return _bounded(path.problem, lower, upper)


def steered(path: Path) -> Formulation:
    """The problem with each steering angle within a turn of the path's. Free, one can spin a thousand."""
    turn = _turn(path.problem)
    if np.isinf(turn).all():
        return path.problem
    least, greatest = _extremes(path)
    return _bounded(path.problem, least - turn, greatest + turn)


def presses(path: Path, fence: Formulation) -> bool:
    """Whether the path has come up to a fence, other than one at zero."""
    free, (least, greatest) = path.problem, _extremes(path)
    lower, upper, near = fence.lower, fence.upper, 1e-3 * (fence.upper - fence.lower)
    below, above = (lower > free.lower) & (lower != 0), (upper < free.upper) & (upper != 0)
    return bool(((below & (least < lower + near)) | (above & (greatest > upper - near))).any())


def hides_a_bound(fence: Formulation, free: Formulation) -> bool:
    """Whether one of the user's own bounds lies beyond a fence."""
    bounds = np.array([free.lower, free.upper])
    return bool((np.isfinite(bounds) & (bounds != [fence.lower, fence.upper])).any())


def leaps_a_pole(path: Path) -> bool:
    """Whether a state that is divided by changes its sign, as a rocket's mass can between two nodes."""
    crosses = (path.x.min(axis=0) < 0) & (path.x.max(axis=0) > 0)
    return bool(crosses.any() and (crosses & singular_at_zero(path.problem)[path.problem.x]).any())


def singular_at_zero(problem: Formulation) -> Flags:
    """The quantities that are factors of a divisor, or of what a root or a logarithm is taken of."""

    def factors(e: Expr) -> tuple[Expr, ...]:
        return e.args if e.op in ("mul", "div", "neg") else e.args[:1] if e.op in ("pow", "sqrt") else ()

    delicate = [
        e.args[e.op == "div"]
        for e in postorder(*problem.flows, children=lambda e: () if e.constant else e.args)
        if e.op in ("div", "sqrt", "log")
        or (e.op == "pow" and not (isinstance(e.args[1].data, int) and e.args[1].data >= 0))
    ]
    return _among(problem, postorder(*delicate, children=factors))


def angles(problem: Formulation) -> Flags:
    """The quantities that a sine or a cosine is taken of, by themselves or in a sum."""
    waves = [e.args[0] for e in postorder(*problem.flows) if e.op in ("sin", "cos")]
    return _among(problem, postorder(*waves, children=lambda e: e.args if e.op in ("add", "neg") else ()))


def _turn(problem: Formulation) -> Array:
    """A whole turn for each control that is an angle with no bounds, and inf for all else."""
    turn = np.full(problem.c.stop, np.inf)
    free = np.isinf(problem.lower) & np.isinf(problem.upper) & angles(problem)
    turn[problem.u] = np.where(free, 2 * np.pi, np.inf)[problem.u]
    return turn


def _among(problem: Formulation, exprs: Iterable[Expr]) -> Flags:
    found = set(exprs)
    return np.repeat(np.array([s in found for s in problem.symbols], bool), [s.size for s in problem.symbols])


def _extremes(path: Path) -> tuple[Array, Array]:
    parts = (path.x, path.u, path.constants[None])
    return np.concatenate([p.min(axis=0) for p in parts]), np.concatenate([p.max(axis=0) for p in parts])


def _bounded(problem: Formulation, lower: Array, upper: Array) -> Formulation:
    fence = copy(problem)
    fence.lower, fence.upper = np.maximum(problem.lower, lower), np.minimum(problem.upper, upper)
    return fence
