"""The differences of the value round one point of the lattice, as kernel IR."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocdsl_codegen import F64, I32, Argument, Kernel, Value, clamp, maths, select

INSET = 0.25  # of a cell: where a cost that is infinite on a wall, such as log(wealth), is taken instead

# For an axis and a side (-1 or 1): the difference to the neighbour there, from the plain one, and the
# inverse of the share of a cell that it spans. That is 0 unless the stopping set begins within the cell.
Cut = Callable[[int, int, Value], tuple[Value, Value]]


class Axis:
    """Where a point stands on one axis, and where its neighbours are."""

    def __init__(self, k: Kernel, number: int, ends: Sequence[str], position: Value, count: Value) -> None:
        self.ends, self.position, self.last = ends, position, count - 1
        self.stride = k.input(f"stride {number}", I32)[0]
        table = k.input(f"axis {number}", F64)
        lower, spacing, self.filter, self.toll, self.floor = (table[place] for place in range(5))
        self.bend_filter, self.reach = table[5], table[6]
        self.spacing, self.inverse = spacing, 1 / spacing
        self.coordinate = lower + position.astype(F64) * spacing

    def offset(self, shift: int) -> Value:
        """To a neighbour: round a periodic end, mirrored in a reflecting one, and no further than others."""
        to, end = self.position + shift, self.ends[shift > 0]
        edge = self.last if shift > 0 else to.like(0)
        beyond = {"periodic": to - (self.last + 1) * (1 if shift > 0 else -1), "reflecting": edge * 2 - to}
        landing = select(to > edge if shift > 0 else to < edge, beyond.get(end, edge), to)
        return (landing - self.position) * self.stride

    def leap(self, shift: Value) -> Value:
        """To a point less than the grid's width away, round a periodic end."""
        if self.ends[0] == "periodic":
            to, count = self.position + shift, self.last + 1
            shift = select(to < 0, shift + count, select(to >= count, shift - count, shift))
        return shift * self.stride

    def off_wall(self) -> Value:
        """The coordinate, a little inside if it is on a wall."""
        inward = self.on_wall(-1).astype(F64) - self.on_wall(1).astype(F64)
        return self.coordinate + inward * self.spacing * INSET

    def on_wall(self, side: int) -> Value:
        return self.near_edge(side) if self.ends[side > 0] == "wall" else self.position < 0

    def near_edge(self, side: int, depth: int = 0) -> Value:
        """Whether the point is this close to an end past which the value is extrapolated."""
        if self.ends[side > 0] in ("periodic", "reflecting"):
            return self.position < 0
        return self.position >= self.last - depth if side > 0 else self.position <= depth


def locate(k: Kernel, point: Value, ends: Sequence[Sequence[str]]) -> list[Axis]:
    axes, rest = [], point
    for number in reversed(range(len(ends))):
        count = k.scalar(f"count {number}", I32)
        above = ((rest.astype(F64) + 0.5) * (1 / count.astype(F64))).astype(I32) if number else rest.like(0)
        axes.append(Axis(k, number, ends[number], rest - above * count, count))
        rest = above
    return axes[::-1]


@dataclass(frozen=True)
class Differences:
    behind: Value  # the slope that a negative drift meets
    ahead: Value
    curvature: Value
    cuts: tuple[Value, Value]


def differences(
    values: Argument, point: Value, axis: Axis, number: int, cut: Cut, tolled: bool
) -> Differences:
    v = {shift: values[point + axis.offset(shift) if shift else point] for shift in range(-2, 3)}
    (down, cut_below), (up, cut_above) = (cut(number, side, v[side] - v[0]) for side in (-1, 1))
    below, above = v[-2] - 2 * v[-1] + v[0], v[2] - 2 * v[1] + v[0]
    first, last = axis.near_edge(-1), axis.near_edge(1)
    curvature = select(first, above, select(last, below, up + down))
    # Slopes carry only a convex bend past an edge: a concave one would reward leaving without limit.
    bend = select(first | last, maths.maximum(curvature, 0), curvature)
    deepest = maths.minimum(axis.floor - v[0], 0)
    beyond = maths.maximum(bend - select(first, up, down), deepest)
    down, up = select(first, beyond, down), select(last, beyond, up)
    below = select(axis.near_edge(-1, 1), maths.maximum(bend, 0), below)
    above = select(axis.near_edge(1, 1), maths.maximum(bend, 0), above)
    behind = select(cut_below > 0, 0, _correction(bend, below, axis.filter, tolled)) - down
    ahead = up - select(cut_above > 0, 0, _correction(bend, above, axis.filter, tolled))
    scale = axis.inverse
    behind = select(axis.on_wall(-1), -axis.toll, behind * scale)
    ahead = select(axis.on_wall(1), axis.toll, ahead * scale)
    return Differences(behind, ahead, curvature * (scale * scale), (cut_below, cut_above))


def _correction(here: Value, there: Value, most: Value, tolled: bool) -> Value:
    """What makes a one-sided difference third order: limited as by Koren (1993), then filtered.

    A toll's cliff would make it overshoot into a false valley, so with one it is held to second order.
    """
    room = maths.minimum(abs(here), abs(there))
    room = maths.minimum(room / 2 if tolled else room, most)
    return select(here * there > 0, clamp(here * (1 / 3) + there * (1 / 6), -room, room), 0)


def mixed(values: Argument, point: Value, a: Axis, b: Axis) -> tuple[Value, Value]:
    """The second derivative across two axes; and what to add for the stencil along the rising diagonal, or
    to take away for the falling one."""
    v = [
        [values[point + i + j] for j in (b.offset(-1), 0, b.offset(1))]
        for i in (a.offset(-1), 0, a.offset(1))
    ]
    twist = (v[2][2] - v[2][0]) - (v[0][2] - v[0][0])
    bends = [row[0] - 2 * row[1] + row[2] for row in v]
    lean = bends[0] - 2 * bends[1] + bends[2]
    for axis in (a, b):
        edge = axis.near_edge(-1) | axis.near_edge(1)
        twist *= select(edge, axis.inverse, axis.inverse / 2)
        lean *= select(edge, 0, axis.inverse / 2)
    return twist, lean
