"""Terms that are functions of sums over the parts.

Each sum must move in whole steps of some unit. Several sums, and the values of single parts beside them,
become the digits of one count.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.factors.graph import Counts, Unfactored, limit
from ocdsl.derive.factors.summands import Summand, summands
from ocdsl.derive.factors.tabulation import Skeleton, Tabulation, times
from ocdsl.model.expr import REDUCTIONS, Array, Expr
from ocdsl.model.graph import ONE, apply, combine, instances, reduce

_MOST_SUMS = 10**5  # values of one count
_WRITTEN_OUT = 8  # the longest reduction, other than a sum over parts


@dataclass(frozen=True)
class _Digit:
    weights: NDArray[np.int32]  # by factor, part and value
    meanings: Array  # by factor and sum of the weights


def counted(summand: Summand, tabulation: Tabulation) -> Counts:
    owners, over = tabulation.owners, summand.over
    tests: set[Expr] = set()  # sums of which only 0 or more than 0 matters

    def leaf(e: Expr) -> bool:
        adds = e.op == "sum" or (e.op == "add" and sum(not arg.constant for arg in e.args) > 1)
        return owners.local(e) or (adds and all(owners.local(s.body) for s in summands(e, owners)))

    def as_sum(e: Expr) -> Expr:
        if e.op in ("any", "all"):
            tests.add(
                found := reduce("sum", e.bound, e.args[0] if e.op == "any" else apply("not", e.args[0]))
            )
            return apply("lt" if e.op == "any" else "eq", 0, found)
        if e.op in REDUCTIONS and e.data.data.length > _WRITTEN_OUT:
            raise Unfactored("is not a function of counts")
        return combine(REDUCTIONS[e.op][0], instances(e.bound, e.args[0])) if e.op in REDUCTIONS else e

    skeleton = Skeleton(summand.body, leaf, as_sum)
    scales, size = tabulation.constants(summand.scale, over), 1
    kept = slice(None) if scales.all() else scales != 0
    strides: list[tuple[_Digit, int]] = []
    read: dict[Expr, tuple[Array, int]] = {}
    for name, e in skeleton.leaves.items():
        if owners.local(e):
            digit = _listed(
                tabulation.by_part([Summand((), ONE, e)], over)[kept], owners.owner(e, over).ravel()[kept]
            )
        else:
            digit = _stepped(tabulation.by_part(summands(e, owners), over)[kept], upwards=e in tests)
        stride = next((s for other, s in strides if np.array_equal(other.weights, digit.weights)), None)
        if stride is None:
            strides.append((digit, stride := size))
            size *= digit.meanings.shape[1]
        if size > _MOST_SUMS:
            raise Unfactored("has a count with too many values")
        read[name] = digit.meanings, stride
    limit(size * len(scales[kept]), "has counts with")
    point = {name: tabulation.constants(e, over)[kept, None] for name, e in skeleton.constants.items()}
    point |= {name: means[:, np.arange(size) // s % means.shape[1]] for name, (means, s) in read.items()}
    weights = np.asarray(sum(digit.weights * stride for digit, stride in strides), np.int32)
    costs = times(scales[kept, None], skeleton(tabulation.known, point))
    for factor in np.flatnonzero(~(costs > -np.inf).all(axis=1)):
        costs[factor, ~_reached(weights[factor], size)] = np.inf
    return Counts(weights, costs[None])


def _listed(values: Array, holders: NDArray[np.intp]) -> _Digit:
    """One part's values, numbered."""
    weights, meanings = np.zeros(values.shape, np.int32), []
    for factor, part in enumerate(holders.clip(0)):
        distinct, weights[factor, part] = np.unique(values[factor, part], return_inverse=True)
        meanings.append(distinct)
    most = max(map(len, meanings), default=1)
    return _Digit(weights, np.array([np.resize(row, most) for row in meanings]).reshape(-1, most))


def _stepped(values: Array, *, upwards: bool) -> _Digit:
    """Counted from the top if nearly all values lie there, so that most weights are 0."""
    low, high = values.min(axis=2, keepdims=True), values.max(axis=2, keepdims=True)
    if not np.isfinite(high - low).all():
        raise Unfactored("has a sum that is not finite")
    base = low if upwards or values.sum() <= (low + 3 * high).sum() / 4 * values.shape[2] else high
    distances = high - values if base is high else values - low
    units = np.array([_unit(row[row > 0]) for row in distances]).reshape(-1, 1)
    weights = np.rint(distances / units[..., None]).astype(np.int32)
    most = int(weights.max(axis=2).sum(axis=1).max(initial=0))
    if most > _MOST_SUMS:
        raise Unfactored("has a count with too many values")
    return _Digit(weights, base.sum(axis=1) + (-units if base is high else units) * np.arange(most + 1))


def _unit(distances: Array) -> float:
    """Their greatest common divisor, up to rounding."""
    if not len(distances) or distances.min() == distances.max():
        return float(distances.max(initial=0)) or 1
    longest, steps = float(distances.max()), 1
    for ratio in np.unique(distances / longest).tolist():
        near = Fraction(ratio).limit_denominator(_MOST_SUMS)
        steps = math.lcm(steps, near.denominator)
        if steps > _MOST_SUMS or abs(near - ratio) > 1e-14:
            raise Unfactored("has a sum that does not move in whole steps")
    return longest / steps


def _reached(weights: NDArray[np.int32], size: int) -> NDArray[np.bool_]:
    """A cost need not be defined at a sum that cannot occur."""
    reached = np.arange(size) == 0
    for row in weights:
        reached = np.any([np.roll(reached, weight) for weight in np.unique(row)], axis=0)
    return np.asarray(reached)
