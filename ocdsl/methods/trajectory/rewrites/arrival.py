"""Whether a path has met the condition for stopping on its way, and what follows if it has at the start."""

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.rewrites.common import (
    at_start,
)
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ZERO, substitute
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

DEPTH = 1e-5  # how far, relative to its range, a path may dip into the condition without having stopped


def crosses(excess: Array, equal: NDArray[np.bool_]) -> Array:
    """Whether every comparison holds at once somewhere on the straight line between each two rows."""
    if equal.sum() > 1:  # a path misses a point by as little as it likes
        return np.zeros(len(excess) - 1, bool)
    last_clear = len(excess) - 1 - (abs(excess[::-1]) > DEPTH).argmax(axis=0)
    approach = np.sign(excess[last_clear, np.arange(len(equal))])  # arriving at an equality is no crossing
    level = -DEPTH * np.where(equal, approach, 1)
    a, b = excess[:-1] - level, excess[1:] - level
    with np.errstate(all="ignore"):
        root = a / (a - b)
    entered = np.where(equal | (a > 0), np.where(a * b < 0, root, np.inf), 0)
    left = np.where(equal | (b > 0), np.where(a * b < 0, root, -np.inf), 1)
    return np.asarray(entered.max(axis=1, initial=0) <= left.min(axis=1, initial=1))


def at_once(model: Model) -> Solution:
    """The condition holds at the start, so nothing happens."""
    assert model.objective is not None and model.stop is not None
    at = at_start(model)

    def value(e: Expr) -> float:
        while found := [f for f in functionals(e) if not f.args[-1].whole]:
            e = substitute(e, {f: ZERO if f.op in ("integral", "total") else f.args[-1] for f in found})
        return float(at(e))

    if model.variables or np.isnan(flatten(at, model.x)).any():
        raise Unfit(model.stop.span, "the process stops at its start, with quantities still to be chosen")
    for constraint in model.constraints:
        if not constraint.condition.mentions("control") and not value(constraint.condition):
            message = (
                f"the process stops at its start, where the constraint on line {constraint.span.line} fails"
            )
            raise SolveError("infeasible", message)
    terms: dict[str, float] = {}
    for term in model.objective.terms:
        terms[term.label] = terms.get(term.label, 0) + value(term.value)
    idle = {u.name: np.clip(0, model.value(u.set.lower), model.value(u.set.upper)) for u in model.controls}
    return Solution(
        objective=sum(terms.values()),
        error=0,
        t=np.array([float(at(model.time.symbol))]),
        trajectory={x.name: np.array(at(x))[None] for x in model.x} | {k: u[None] for k, u in idle.items()},
        control=idle,
        control_error={name: np.zeros_like(u) for name, u in idle.items()},
        terms=terms,
        notes=("The condition for stopping holds at the start, so no control has any effect.",),
    )
