"""A policy as an expression graph. NumPy evaluates it, kernels inline it, and it is saved as plain data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import REDUCTIONS, Array, Expr, node, postorder
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, const, get, index, substitute_all, symbol, where
from ocdsl.results.solution import StateFunction

_BATCH = 2**22  # entries of the widest expression, over the points that are evaluated together


@dataclass(frozen=True, eq=False)
class Formula(StateFunction):
    """Each node is [op, arguments, data, shape], and refers to earlier nodes by their positions."""

    kind: ClassVar[str] = "formula"
    nodes: Sequence[Sequence[Any]]
    inputs: Sequence[int]  # the time, and then each state
    outputs: Sequence[int]  # joined, they are the flat result
    values: Sequence[Array]  # of the params and tables, which hold their position here as their data
    scalar: bool = False  # whether the result is one number a point, as a value is

    @classmethod
    def of(
        cls,
        outputs: Sequence[Expr],
        time: Expr,
        states: Sequence[Expr],
        params: Mapping[Expr, Array],
        *,
        scalar: bool = False,
    ) -> Self:
        """`params` has a value for every other symbol in the outputs."""
        inputs = [time, *states]
        nodes: list[list[Any]] = []
        values: list[Array] = []
        places: dict[Expr, int] = {}
        for e in postorder(*inputs, *outputs, children=lambda e: (*e.bound, *e.args)):
            data: Any = None
            if e.op == "table" or (e.op == "symbol" and e not in inputs):
                data = len(values)
                values.append(np.asarray(e.data.values if e.op == "table" else params[e], float))
            elif e.op == "const":
                data = e.data.hex() if isinstance(e.data, float) else str(e.data)
            elif e.op in ("index", "interp"):
                data = list(e.data[2:] if e.op == "index" else e.data)
            elif e.bound:
                data = [places[i] for i in e.bound]
            places[e] = len(nodes)
            nodes.append([e.op, [places[arg] for arg in e.args], data, list(e.shape)])
        return cls(nodes, [places[e] for e in inputs], [places[e] for e in outputs], values, scalar)

    def __call__(self, t: Array, x: Array) -> Array:
        (time, *states), outputs, params = self._graph
        widest = max(
            e.size * np.prod([i.data.length for i in e.free])
            for e in postorder(time, *outputs)
            if not e.constant or e in outputs
        )
        parts = np.array_split(np.arange(len(t)), 1 + int(len(t) * widest) // _BATCH)
        points = (
            {**params, time: t[rows], **unflatten(states, x[rows])}
            for rows in parts
            if len(rows) or not len(t)
        )
        result = np.concatenate([flatten(Evaluator(point), outputs) for point in points])
        return result[:, 0] if self.scalar else result

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
        inputs, outputs, params = self._graph
        return substitute_all(outputs, dict(zip(inputs, [time, *states], strict=True))), params

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.nodes, self.inputs, self.outputs, self.values, self.scalar)

    @cached_property
    def _graph(self) -> tuple[list[Expr], list[Expr], dict[Expr, Array]]:
        built, places = _built(json.dumps(self.nodes), self.inputs[0])
        params = {name: self.values[place] for name, place in places.items()}
        return [built[k] for k in self.inputs], [built[k] for k in self.outputs], params


@lru_cache(maxsize=8)  # formulas of one shape share a graph, and so the kernels that were built from it
def _built(nodes: str, time: int) -> tuple[list[Expr], dict[Expr, int]]:
    """Each node, and where the value of each param is. A table becomes a param too."""
    built: list[Expr] = []
    places: dict[Expr, int] = {}
    for op, args, data, lengths in json.loads(nodes):
        shape = tuple(lengths)
        if op in ("symbol", "table"):
            kind: Any = "param" if data is not None else "time" if len(built) == time else "state"
            built.append(symbol(f"policy {len(built)}", kind, shape))
            places |= {} if data is None else {built[-1]: data}
        elif op == "const":
            built.append(const(float.fromhex(data) if "x" in data or "n" in data else Fraction(data)))
        elif op == "index":
            built.append(index(*data))
        else:
            if op == "tabulate" or op in REDUCTIONS:
                data = tuple(built[i] for i in data) if op == "tabulate" else built[data[0]]
            data = shape if op == "stack" else tuple(data) if op == "interp" else data
            built.append(node(op, tuple(built[arg] for arg in args), data, shape))
    return built, places


def panel(time: Expr, edges: Expr) -> Expr:
    """Which interval between rising edges holds the time, from 1. The outer two reach on outwards."""
    count, found = edges.size - 1, ONE
    for bit in reversed(range(max(count - 1, 0).bit_length())):
        k = apply("min", found + 2**bit, count)
        # Times that are sums of steps miss an edge by rounding.
        slack = 1e-9 * apply("min", get(edges, k + 1) - get(edges, k), 1)
        found = where(apply("le", get(edges, k) - slack, time), k, found)
    return found


def position(over: Sequence[Expr], offset: int) -> Expr:
    """In a flat vector, of the element at these indices of an array that comes after `offset` entries."""
    before = ZERO
    for i in over:
        before = before * i.data.length + (i - 1)
    return before + (offset + 1)


def as_params(prefix: str, **arrays: Array) -> tuple[dict[str, Expr], dict[Expr, Array]]:
    """A symbol for each array, by name, and the symbols' values."""
    named = {name: symbol(f"{prefix} {name}", "param", np.shape(array)) for name, array in arrays.items()}
    return named, {named[name]: np.asarray(array, float) for name, array in arrays.items()}
