"""Quantities as the vector of numbers that an agent sees or gives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.discrete.space import Space
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, apply, combine, stack
from ocdsl.model.model import Model, Quantity


def is_finite(model: Model, quantity: Quantity) -> bool:
    values = quantity.set
    return not values.real and bool(np.isfinite(model.value(values.upper - values.lower)).all())


class Positions:
    """Finite quantities, by each element's position in its set, from 0; or `joined`, by one for them all."""

    def __init__(self, model: Model, quantities: Sequence[Quantity], joined: bool = False) -> None:
        self.quantities = quantities
        for quantity in (q for q in quantities if not is_finite(model, q)):
            raise Unfit(quantity.span, f"'{quantity.name}' has no finite set, so it cannot be numbered")
        elements = [element for quantity in quantities for element in _elements(quantity)]
        groups = [elements] if joined or not elements else [[element] for element in elements]
        self._spaces = [Space(model, group) for group in groups]
        self.counts = [space.size for space in self._spaces]
        if max(self.counts) > 2**52:
            raise Unfit(quantities[0].span, "there are more than 2^52 points to number")

    def encoded(self) -> tuple[list[Expr], Expr]:
        """The positions, and whether the quantities are in their sets."""
        found = [space.encode({element: element for element in space.symbols}) for space in self._spaces]
        return [number for number, _ in found], combine("and", [ONE, *(inside for _, inside in found)])

    def decoded(self, positions: Sequence[Expr]) -> dict[Expr, Expr]:
        """Each quantity's value."""
        point = {e: v for s, at in zip(self._spaces, positions, strict=True) for e, v in s.decode(at).items()}
        return {
            q.symbol: point[q.symbol]
            if q.symbol in point
            else stack(map(point.__getitem__, entries(q.symbol)), q.shape)
            for q in self.quantities
        }


class Values:
    """Quantities by their own values, held within their bounds. It has the methods of `Positions`."""

    def __init__(self, quantities: Sequence[Quantity]) -> None:
        self.quantities = quantities

    def encoded(self) -> tuple[list[Expr], Expr]:
        return [apply("min", apply("max", q.symbol, q.set.lower), q.set.upper) for q in self.quantities], ONE

    def decoded(self, values: Sequence[Expr]) -> dict[Expr, Expr]:
        rest = iter(values)
        point = {q: stack([next(rest) for _ in range(q.symbol.size)], q.shape) for q in self.quantities}
        return {q.symbol: apply("floor", v + 0.5) if q.set.integer else v for q, v in point.items()}


def coding(model: Model, quantities: Sequence[Quantity], joined: bool) -> Positions | Values:
    finite = joined or all(is_finite(model, quantity) for quantity in quantities)
    return Positions(model, quantities, joined) if finite else Values(quantities)


def _elements(quantity: Quantity) -> list[Quantity]:
    """A vector that is chosen among rows is one element."""
    values = quantity.set
    if values.members is not None and len(values.members.shape) == 2:
        return [quantity]
    return [
        Quantity(element, replace(values, lower=lower, upper=upper), quantity.span)
        for element, lower, upper in zip(
            *map(entries, (quantity.symbol, values.lower, values.upper)), strict=True
        )
    ]
