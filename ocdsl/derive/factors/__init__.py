"""The factor graph of a cost that couples parts, each of which takes one of finitely many values."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ocdsl.derive.factors.cases import by_cases
from ocdsl.derive.factors.counts import counted
from ocdsl.derive.factors.extremes import by_levels, quantified
from ocdsl.derive.factors.graph import Counts, FactorGraph, Integers, Tables, Unfactored, joined
from ocdsl.derive.factors.ownership import Ownership, inlined
from ocdsl.derive.factors.summands import Summand, multiplied_out, summands
from ocdsl.derive.factors.tables import tabled
from ocdsl.derive.factors.tabulation import Tabulation
from ocdsl.derive.structure import Unfit
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import substitute
from ocdsl.model.model import Model

__all__ = ["Counts", "EndCost", "FactorGraph", "Tables", "own_costs"]


class EndCost:
    """`costs` are the terms of the end cost, of the states, the params and the time; inf forbids.

    `parts` has each part's positions in the flat state. Every position belongs to one.
    """

    def __init__(
        self, model: Model, costs: Sequence[Expr], parts: Sequence[Sequence[int] | Integers]
    ) -> None:
        end = {model.time.symbol: model.time.end}
        self._costs = [quantified(inlined(substitute(cost, end))) for cost in costs]
        self._parts = [np.asarray(part, np.intp) for part in parts]
        self._params = [p.symbol for p in model.params if any(p.symbol in c.symbols for c in self._costs)]
        self._last: tuple[list[bytes], FactorGraph] | None = None

    def graph(self, model: Model, values: Sequence[Array]) -> FactorGraph:
        """`values` has, for each part, one row for each of its end values. Raises Unfit.

        It gives the last graph again while the values and the params in the cost stay the same.
        """
        key = [np.asarray(a).tobytes() for a in (*values, *(model.param_values[p] for p in self._params))]
        if self._last is None or self._last[0] != key:
            tabulation = Tabulation(Ownership(model.value, model.x, self._parts), model.param_values, values)
            try:
                with np.errstate(invalid="ignore"):
                    found = [
                        [f for s in summands(cost, tabulation.owners) for f in _factors(s, tabulation)]
                        for cost in self._costs
                    ]
                    self._last = key, joined(tabulation.valid, found)
            except Unfactored as fault:
                raise Unfit((model.objective or model.time).span, f"the end cost {fault}") from None
        return self._last[1]


def own_costs(
    model: Model,
    costs: Sequence[Expr],
    symbols: Sequence[Expr],
    parts: Sequence[Integers],
    values: Sequence[Array],
) -> Array:
    """Of costs that tie no parts together, by cost, part and value. The first part pays the constants."""
    owners, span = Ownership(model.value, symbols, parts), (model.objective or model.time).span
    tabulation = Tabulation(owners, model.param_values, values)
    try:
        terms = [summands(inlined(cost), owners) for cost in costs]
        if not all(owners.local(summand.body) for term in terms for summand in term):
            raise Unfactored("ties the parts together")
        with np.errstate(invalid="ignore"):
            return np.concatenate([tabulation.by_part(term, ()) for term in terms])
    except Unfactored as fault:
        raise Unfit(span, f"a cost before the end {fault}") from None


def _factors(summand: Summand, tabulation: Tabulation) -> list[Tables | Counts]:
    """In the cheapest form that the summand has."""
    if tabulation.owners.local(summand.body):
        own = tabulation.by_part([summand], ())[0]
        return [Tables(np.arange(len(own))[:, None], own[None])]
    with suppress(Unfactored):
        return tabled(summand, tabulation, pairs_only=True)
    with suppress(Unfactored):
        return [counted(summand, tabulation)]
    if products := multiplied_out(summand, tabulation.owners):
        return [factor for product in products for factor in _factors(product, tabulation)]
    try:
        return tabled(summand, tabulation)
    except Unfactored:
        if not (simpler := by_levels(summand, tabulation) or by_cases(summand, tabulation)):
            raise
    return [factor for piece in simpler for factor in _factors(piece, tabulation)]
