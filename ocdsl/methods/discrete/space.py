"""Numbering the joint values of finite quantities, from 0, with the last element moving fastest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import entries, reduce_all, row
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import by_name, flatten, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, combine, get, index, reduce, stack, symbol, where
from ocdsl.model.model import Model, Quantity

_MOST_AXES = 62
_NEAR = 1e-9  # relative; sums of listed values such as 0.1 are not exact
_NUMBER = symbol("point number", "auxiliary")


def digits(number: Expr, counts: Sequence[int]) -> Iterator[Expr]:
    """Each from 0. The half keeps a quotient clear of rounding."""
    for axis, count in enumerate(counts):
        above = apply("floor", (number + 0.5) / math.prod(counts[axis + 1 :]))
        yield above - count * apply("floor", (above + 0.5) / count) if axis else above


@dataclass(frozen=True)
class _Axis:
    """One element of a quantity, or a whole vector that is chosen among rows."""

    count: int
    first: Expr = ZERO  # of a range of whole numbers
    members: Expr | None = None

    def value(self, digit: Expr) -> Expr:
        return self.first + digit if self.members is None else row(self.members, digit + 1)

    def digit(self, value: Expr) -> tuple[Expr, Expr]:
        """And whether the value is on the axis at all."""
        if self.members is None:
            digit = apply("floor", value - self.first + 0.5)
            whole = apply("le", apply("abs", value - self.first - digit), _NEAR)
            return digit, combine("and", [whole, apply("le", 0, digit), apply("lt", digit, self.count)])
        k, room = index(1, self.count), _NEAR * reduce_all("greatest", apply("abs", self.members))
        same = reduce_all("all", apply("le", apply("abs", row(self.members, k) - value), room))
        found = reduce("least", [k], where(same, k - 1, self.count))
        return found, apply("lt", found, self.count)


class Space:
    def __init__(self, model: Model, quantities: Sequence[Quantity]) -> None:
        """Raises Unfit unless each has finitely many values."""
        self.model, self.quantities, self.symbols = model, quantities, [q.symbol for q in quantities]
        self._axes = [self._axes_of(quantity) for quantity in quantities]
        self.counts = [axis.count for axes in self._axes for axis in axes]
        self.size = math.prod(self.counts)

    def _axes_of(self, quantity: Quantity) -> list[_Axis]:
        values, members = quantity.set, quantity.set.members
        if values.real:
            raise Unfit(quantity.span, f"'{quantity.name}' takes real values")
        if members is not None and len(members.shape) == 2:
            return [_Axis(members.shape[0], members=members)]
        if quantity.symbol.size > _MOST_AXES:
            raise Unfit(
                quantity.span,
                f"the {quantity.symbol.size} elements of '{quantity.name}' have too many values",
            )
        if members is not None:
            return [_Axis(members.size, members=members)] * quantity.symbol.size
        counts = np.floor(self.model.value(values.upper)) - np.ceil(self.model.value(values.lower)) + 1
        if not np.isfinite(counts).all():
            raise Unfit(values.span, f"'{quantity.name}' has no end to its values")
        lows = (apply("ceil", low) for low in entries(values.lower))
        return [_Axis(int(count), low) for count, low in zip(counts.ravel(), lows, strict=True)]

    def decode(self, number: Expr) -> dict[Expr, Expr]:
        """Each quantity at the point with this number."""
        places, point = digits(number, self.counts), {}
        for name, axes in zip(self.symbols, self._axes, strict=True):
            values = [axis.value(next(places)) for axis in axes]
            point[name] = values[0] if values[0].shape else stack(values, name.shape)
        return point

    def encode(self, point: Mapping[Expr, Expr]) -> tuple[Expr, Expr]:
        """The point's number, and whether it has one."""
        number, inside = ZERO, ONE
        for name, axes in zip(self.symbols, self._axes, strict=True):
            whole = axes[0].members is not None and len(axes[0].members.shape) == 2
            for axis, value in zip(axes, [point[name]] if whole else entries(point[name]), strict=True):
                digit, on_axis = axis.digit(value)
                number, inside = number * axis.count + digit, apply("and", inside, on_axis)
        return number, inside

    def values(self, numbers: ArrayLike) -> Array:
        """The flat point for each number of a vector."""
        return flatten(self.model.at({_NUMBER: numbers}), self._decoded)

    @cached_property
    def _decoded(self) -> list[Expr]:
        return list(self.decode(_NUMBER).values())

    def numbers(self, flat: Array) -> Array:
        """Of each row; -1 for one that is no point."""
        number, inside = self.encode({name: name for name in self.symbols})
        return np.broadcast_to(
            self.model.at(unflatten(self.symbols, flat))(where(inside, number, -1)), len(flat)
        )

    def named(self, flat: Array) -> dict[str, Array]:
        """By name, with labels in place of an enum's numbers."""
        found = by_name(self.symbols, flat)
        for q in (q for q in self.quantities if q.set.labels):
            found[q.name] = np.array(["", *q.set.labels])[np.nan_to_num(found[q.name]).astype(int)]
        return found

    def shown(self, number: float) -> str:
        """For a message."""
        point = self.named(self.values([number])[0])
        return ", ".join(f"{name} = {_plain(value)}" for name, value in point.items())


def _plain(value: Array) -> str:
    text = [f"{v:g}" if isinstance(v, float) else v for v in np.ravel(value).tolist()]
    return f"[{', '.join(text)}]" if np.ndim(value) else text[0]


def looked_up(table: Expr, *position: Expr) -> Expr:
    """At positions that count from 0."""
    return get(table, *(place + 1 for place in position))
