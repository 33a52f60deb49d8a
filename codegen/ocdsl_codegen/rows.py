"""An output in which each task leaves a row of weighted sums, and the kernel that adds such rows up."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ocdsl_codegen import maths
from ocdsl_codegen.kernel import Kernel
from ocdsl_codegen.values import F64, I32, lane_min, lane_sum, select

_MOST_ENTRIES = 2**25


@dataclass(frozen=True)
class Rows:
    """The tasks form `groups` runs of one length, and the rows of a group may be merged.

    A row begins with one least action for each row of `rates`, and its sums are relative to those. Where the
    least falls by x, an entry is carried over by the factor exp(-rate·x).
    """

    name: str
    groups: int
    rates: NDArray[np.float64]  # by least action, of which there may be none, and by entry

    @property
    def width(self) -> int:
        return int(self.rates.shape[1])

    @property
    def most(self) -> int:
        """The tasks a group whose rows are not too much to hold."""
        return max(1, _MOST_ENTRIES // (self.groups * max(self.width, 1)))


def merging(levels: int, lanes: int) -> Kernel:
    """A task gives one entry of one group's row, and its lanes share out the group's `each` rows."""
    k = Kernel("merge", lanes)
    rows, rates, merged = k.input("rows", F64), k.input("rates", F64), k.output("merged", F64)
    each, width = k.scalar("each", I32), k.scalar("width", I32)
    group = ((k.task.astype(F64) + 0.5) / width.astype(F64)).astype(I32)
    column, blocks = k.task - group * width, (each + (lanes - 1)) >> int(math.log2(lanes))
    lows = [k.variable(k.value(math.inf, F64)) for _ in range(levels)]
    with k.loop(blocks) as block:
        number = block * lanes + k.lane
        row = (group * each + select(number < each, number, 0)) * width
        for level, low in enumerate(lows):
            low.value = maths.minimum(low.value, rows[row + level])
    leasts, total = [lane_min(low.value) for low in lows], k.variable(k.value(0, F64))
    with k.loop(blocks) as block:
        number = block * lanes + k.lane
        row = (group * each + number) * width
        shifts = [rates[n * width + column] * (least - rows[row + n]) for n, least in enumerate(leasts)]
        term = rows[row + column] * maths.exp(sum(shifts[1:], shifts[0])) if shifts else rows[row + column]
        total.value += select(number < each, term, 0)
    result = lane_sum(total.value)
    for level, least in enumerate(leasts):
        result = select(column.eq(level), least, result)
    merged[k.task] = result
    return k
