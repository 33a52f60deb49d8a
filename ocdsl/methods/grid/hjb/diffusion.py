"""The second-order term of correlated noise at one point of the lattice, as kernel IR.

Neighbours across a diagonal make it monotone while each axis has more noise than it shares with the others.
Elsewhere it is filtered against a wide stencil along the noise's own directions, which always is.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from ocdsl.methods.grid.hjb.stencil import Axis
from ocdsl_codegen import I32, Argument, Value, clamp, maths, select

_ROUNDING = 1e-9

Covariance = Mapping[tuple[int, int], Value]  # in cells; every pair of the noisy axes


def filtered(
    narrow: Value, covariance: Covariance, values: Argument, point: Value, axes: Sequence[Axis], clear: Value
) -> Value:
    """`narrow`, kept within O(√h) of the wide stencil wherever that is `clear` of edges and exits."""
    noisy = sorted({i for i, _ in covariance})
    zero = narrow.like(0)
    shared = {i: sum((abs(covariance[i, j]) for j in noisy if j != i), zero) for i in noisy}
    negative = reduce(Value.__or__, (shared[i] > covariance[i, i] * (1 + _ROUNDING) for i in noisy))
    wide, allowed = zero, sum((covariance[i, i] * axes[i].bend_filter for i in noisy), zero)
    for column in _columns(covariance, noisy):
        # The longest stride that no axis's reach is short of.
        pace = reduce(maths.maximum, (abs(entry) / axes[i].reach for i, entry in column.items()))
        shifts = {i: select(pace > 0, entry / pace, 0) for i, entry in column.items()}
        ends = (_between(values, point, [(axes[i], s * side) for i, s in shifts.items()]) for side in (-1, 1))
        wide += (sum(ends, zero) - 2 * values[point]) * pace * pace / 2
    return select(negative & clear, wide + clamp(narrow - wide, -allowed, allowed), narrow)


def _columns(covariance: Covariance, noisy: Sequence[int]) -> Iterator[dict[int, Value]]:
    """Of the Cholesky factor. Those of a degenerate noise's missing directions are zero."""
    rest = dict(covariance)
    for place, j in enumerate(noisy):
        scale = select(rest[j, j] > _ROUNDING * covariance[j, j], 1 / maths.sqrt(rest[j, j]), 0)
        column = {i: rest[i, j] * scale for i in noisy[place:]}
        for a, b in itertools.product(column, repeat=2):
            rest[a, b] -= column[a] * column[b]
        yield column


def _between(values: Argument, point: Value, shifts: Sequence[tuple[Axis, Value]]) -> Value:
    """The value this many cells away, linear along each axis."""
    if not shifts:
        return values[point]
    (axis, shift), whole = shifts[0], maths.floor(shifts[0][1])
    low, high = (_between(values, point + axis.leap(whole.astype(I32) + k), shifts[1:]) for k in (0, 1))
    return low + (shift - whole) * (high - low)
