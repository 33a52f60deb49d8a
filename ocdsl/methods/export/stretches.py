"""The grid of `sampling/grid.py`, worked out when a routine runs, since its times may be params."""

import math
from collections.abc import Sequence
from typing import Any

from ocdsl.lowering.kernel import Window
from ocdsl.methods.export.plain import Plain
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.expr import COMPARISONS, Expr, postorder
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, gathered, substitute
from ocdsl.model.model import Model
from ocdsl_codegen import F64, I32, Value, clamp, select
from ocdsl_codegen.targets.standalone.routine import Routine


def switches(model: Model) -> list[Expr]:
    """The times at which a test such as `t < 1` changes."""
    time, found = model.time.symbol, []
    for e in postorder(*model.expressions, children=lambda e: e.args if time in e.symbols else ()):
        if e.op in COMPARISONS and not e.whole and {s for s in e.symbols if not s.constant} == {time}:
            gap = e.args[1] - e.args[0]
            if degree(gap, [time]) == 1:
                root = -substitute(gap, {time: ZERO}) / derivative(gap, time)
                found.append(gathered(root.free, root))
    return found


def stretches(
    r: Routine, scope: Plain, corners: Sequence[Expr], marks: Sequence[Expr], steps: Value
) -> dict[str, Any]:
    """The arguments of `Paths`. The spans between corners get equal steps, and one ends on each mark."""
    most = size([*corners, *marks])
    times, breaks, counts = r.local("times", most), r.local("breaks", most), r.local("counts", most, I32)
    scope.put(Window(times), [*corners, *marks])
    last, count = times[len(corners) - 1], r.carried("stretches", 0, I32)
    r.require((times[0] < last) & (last < math.inf), "the horizon must have a positive, finite length")
    breaks[0] = times[0]
    with r.loop(most - 1) as k:
        following = r.carried("following", last)
        with r.loop(most) as n:
            following.value = select(
                (breaks[k] < times[n]) & (times[n] < following.value), times[n], following.value
            )
        breaks[k + 1], count.value = following.value, k + 1
        r.exit_if(following.value.eq(last))

    pairs, wishes = ((steps >> 1) + steps - 2 * (steps >> 1)).astype(F64), r.local("wishes", most)
    total = r.carried("total", 0)
    with r.loop(count.value) as k:
        share = r.carried("share", 0)
        for span in r.each(len(corners) - 1):
            low, high = times[span], times[span + 1]
            share.value += (clamp(breaks[k + 1], low, high) - clamp(breaks[k], low, high)) / (high - low)
        total.value += r.library("max", share.value / (len(corners) - 1) * pairs - 1, r.value(1e-9, F64))
        wishes[k] = total.value
    spare = r.library("max", pairs - count.value.astype(F64), r.value(0, F64))
    before = r.carried("before", 0)
    with r.loop(count.value) as k:
        reached = r.library("rint", wishes[k] / total.value * spare)
        counts[k], before.value = (2 * (1 + reached - before.value)).astype(I32), reached
    return {"breaks": breaks, "counts": counts, "stretches": count.value}
