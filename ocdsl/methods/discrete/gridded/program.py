"""Scalar graphs as straight lines of NumPy calls, on arrays that broadcast against each other.

The graph's own evaluator has one batch axis and walks the graph at each call. A backup makes thousands of
small calls, and most of its expressions vary along only one of its axes.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ocdsl.model.evaluate import UFUNCS, Evaluator
from ocdsl.model.expr import CONDITIONS, REDUCTIONS, Array, Expr, postorder
from ocdsl.model.graph import apply, combine, instances, opened, rebuild, stack, symbol, where
from ocdsl.model.lookup import expanded

Values = Mapping[Expr, Any]


def scalars(name: Expr) -> list[Expr]:
    """A symbol for each element."""
    return [symbol(f"{name.name} {k}", name.data.kind) for k in range(name.size)] if name.shape else [name]


def written_out(names: Iterable[Expr]) -> dict[Expr, Expr]:
    return {name: stack(scalars(name), name.shape) for name in names if name.shape}


def listed(name: str) -> Expr:
    """A vector that each call supplies, at any length."""
    return symbol(name, "auxiliary", (2**31 - 1,))


def unrolled(exprs: Sequence[Expr], *, lookups: bool = False) -> list[Expr]:
    """Scalars with no index left in them, but in their constants; with `lookups`, with no `interp` either."""
    plainer = functools.cache(lambda e: expanded(e) if lookups and e.op == "interp" else _plainer(e))

    def children(e: Expr) -> Sequence[Expr]:
        return () if e.shape or e.constant else e.args if plainer(e) is e else (plainer(e),)

    done: dict[Expr, Expr] = {}
    for e in postorder(*exprs, children=children):
        parts = [done[part] for part in children(e)]
        done[e] = e if not parts else rebuild(e, parts) if plainer(e) is e else parts[0]
    return [done[e] for e in exprs]


def _plainer(e: Expr) -> Expr:
    if e.op in REDUCTIONS:
        return combine(REDUCTIONS[e.op][0], instances(e.bound, e.args[0]))
    if e.op != "get" or e.args[0].constant or e.args[0].op == "symbol":
        return e
    array, *at = e.args
    if array.op == "tabulate":
        return opened(e)
    choices = list(array.args)
    for position, length in zip(reversed(at), reversed(array.shape), strict=True):
        rows, choices = [choices[k : k + length] for k in range(0, len(choices), length)], []
        for *others, chosen in rows:
            for k, other in reversed(list(enumerate(others, 2))):
                chosen = where(apply("lt", position, k), other, chosen)
            choices.append(chosen)
    return choices[0]


class Program:
    """Its expressions are scalars, and so are their symbols, except params and those that are `listed`."""

    def __init__(self, exprs: Sequence[Expr]) -> None:
        exprs = unrolled(exprs, lookups=True)
        self._slots: dict[object, int] = {}
        self._steps: list[tuple[Callable[..., Any], list[int], int, list[int]]] = []
        nodes = list(postorder(*exprs, children=lambda e: () if e.constant else e.args))
        self._constants = {e: self._slot(e) for e in nodes if e.constant}
        self._inputs = {e: self._slot(e) for e in nodes if e.op == "symbol" and not e.constant}
        for e in (e for e in nodes if e not in self._slots):
            self._add(e)
        self._outputs = [self._number(e) for e in exprs]
        needed = set(self._outputs)
        for _, args, _, spent in reversed(self._steps):  # freeing early keeps the arrays in the cache
            spent += set(args) - needed
            needed.update(args)

    def __len__(self) -> int:
        return len(self._steps)

    def given(self, params: Evaluator) -> Callable[[Values], list[Array]]:
        """Faults give NaN or inf, and NumPy's warnings of them are left to the caller."""
        start: list[Any] = [None] * len(self._slots)
        for e, slot in self._constants.items():
            start[slot] = params(e)

        def run(inputs: Values) -> list[Array]:
            known = start.copy()
            for name, slot in self._inputs.items():
                known[slot] = inputs[name]
            for function, args, slot, spent in self._steps:
                known[slot] = function(*[known[arg] for arg in args])
                for arg in spent:
                    known[arg] = None
            return [known[slot] for slot in self._outputs]

        return run

    def _slot(self, key: object) -> int:
        return self._slots.setdefault(key, len(self._slots))

    def _step(self, key: object, function: Callable[..., Any], *args: int) -> int:
        if key not in self._slots:
            self._steps.append((function, list(args), self._slot(key), []))
        return self._slots[key]

    def _number(self, e: Expr) -> int:
        flag = e.op in CONDITIONS and not e.constant
        return self._step((e, float), np.float64, self._slots[e]) if flag else self._slots[e]

    def _add(self, e: Expr) -> None:
        if e.op == "get":
            places = (self._step((at, int), _from_zero, self._number(at)) for at in e.args[1:])
            self._step(e, _entry, self._slots[e.args[0]], *places)
            return
        tests = {"and": 2, "or": 2, "not": 1, "where": 1}.get(e.op, 0)
        args = [self._slots[arg] if k < tests else self._number(arg) for k, arg in enumerate(e.args)]
        self._step(e, _sum if e.op == "add" and len(args) > 2 else UFUNCS[e.op], *args)


def _sum(*terms: Array) -> Array:
    return functools.reduce(np.add, terms)


def _from_zero(position: Array) -> Any:
    return np.intp(position) - 1


def _entry(array: Array, *at: Any) -> Any:
    if len(at) == 1:
        return array.take(at[0], mode="clip")
    return array[tuple(np.clip(k, 0, length - 1) for k, length in zip(at, array.shape, strict=True))]
