"""A lowering's tables, kept in place from call to call. Only the entries that a change reaches are redone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ocdsl.lowering.kernel import Lowering
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Expr

_Entry = tuple[Expr, NDArray[Any], str]  # with its place, and its table


class Tables:
    def __init__(self, lowering: Lowering, rows: int) -> None:
        self._values: dict[Expr, ArrayLike] = {}
        self._entries: list[_Entry] = []
        self._reached: dict[tuple[Expr, ...], list[_Entry]] = {}
        self.arguments: dict[str, Any] = {"rows": rows}
        self.editions = {"constants": 0, "schedule": 0}  # by which a GPU knows that its copy is out of date
        for table, columns in ((lowering.constants, 1), (lowering.schedule, rows)):
            array = self.arguments[table.array.name] = np.zeros((table.size, columns), lowering.real)
            ends = [*table.offsets.values(), table.size][1:]
            spans = zip(table.offsets.items(), ends, strict=True)
            self._entries += [(expr, array[first:end].T, table.array.name) for (expr, first), end in spans]
        self.symbols = frozenset(s for expr, *_ in self._entries for s in expr.symbols)

    def set(self, values: Mapping[Expr, ArrayLike]) -> None:
        """The first call must give every symbol. Those of the clock have one value a row."""
        names = tuple(values)
        if names not in self._reached:
            first = not self._values
            self._reached[names] = [e for e in self._entries if first or not e[0].symbols.isdisjoint(names)]
        self._values.update(values)
        at = None
        for expr, place, table in self._reached[names]:
            self.editions[table] += 1
            if expr.op == "symbol":
                place[...] = np.reshape(self._values[expr], (len(place), -1))
                continue
            at = at or Evaluator({s: self._values[s] for e, *_ in self._reached[names] for s in e.symbols})
            with np.errstate(over="ignore"):
                place[...] = at(expr).reshape(-1, place.shape[1])[: len(place)]
