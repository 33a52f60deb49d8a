"""Which elements meet in an expression, with the zeros and switches among the params taken into account.

A node with free indices stands for many instances. They are followed all at once, as arrays of index values.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.parts.summands import moving
from ocdsl.model.expr import REDUCTIONS, Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, combine, get, reduce, stack, tabulate, where
from ocdsl.model.model import Model

Ints = NDArray[np.intp]
Rows = Mapping[Expr, Ints]  # the value of each index, for each of some instances
BUDGET = 10_000_000  # instances of one expression


class TooLarge(Exception):
    """More instances than may be followed."""


class Tracer:
    """Elements are numbered through the states, then the controls, then the noises."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.symbols = [*model.x, *model.u, *model.w]
        *starts, self.size = itertools.accumulate((s.size for s in self.symbols), initial=0)
        self.offsets = dict(zip(self.symbols, starts, strict=True))
        self._gates: dict[Expr, Expr] = {}
        self._numbers = np.arange(self.size)

    def value(self, constant: Expr, rows: Rows, count: int) -> NDArray[np.float64]:
        chosen = self.model.value(constant)[tuple(rows[i] - i.data.first for i in constant.free)]
        return np.broadcast_to(chosen, (count,))

    def alive(self, e: Expr, rows: Rows, count: int) -> NDArray[np.bool_]:
        """False where the params make a scalar zero."""
        if e not in self._gates:
            for n in postorder(e, children=lambda n: () if n.constant or n in self._gates else n.args):
                if n not in self._gates:
                    self._gates[n] = self._gate(n)
        gate = self._gates[e]
        return np.ones(count, dtype=bool) if gate is ONE else self.value(gate, rows, count) != 0

    def position(self, e: Expr, rows: Rows, count: int) -> Ints | None:
        """The flat position that a `get` reads, if params and indices decide it."""
        array, *at = e.args
        if not all(p.constant for p in at):
            return None
        axes = [
            np.nan_to_num(self.value(p, rows, count), nan=1).clip(1, n)
            for p, n in zip(at, array.shape, strict=True)
        ]
        return np.asarray(np.ravel_multi_index([axis.astype(np.intp) - 1 for axis in axes], array.shape))

    def instances(self, over: Sequence[Expr]) -> tuple[Rows, int]:
        count = self._spend(math.prod(i.data.length for i in over))
        return _rows(over, np.arange(count)), count

    def trace(self, over: Sequence[Expr], root: Expr, labels: Ints | None = None) -> tuple[Ints, Ints]:
        """For each instance, the last element that it depends on, or -1; and pairs of elements that meet.

        With `labels`, each element goes by its label instead of its number.
        """
        labels = self._numbers if labels is None else labels
        rows, count = self.instances(over)
        if not moving(root):
            return np.full(count, -1), np.empty((2, 0), dtype=np.intp)
        order = list(postorder(root, children=lambda e: filter(moving, e.args)))
        first = _keys(root, rows, np.zeros(count, dtype=np.intp))
        asked: defaultdict[Expr, list[Ints]] = defaultdict(list, {root: [first]})
        keys: dict[Expr, Ints] = {}
        edges: defaultdict[Expr, list[tuple[Ints, Expr, Ints]]] = defaultdict(list)
        for e in reversed(order):
            if e in asked:
                keys[e] = _distinct(np.concatenate(asked.pop(e)))
                for parents, child, wanted in self._reads(e, keys[e]):
                    edges[e].append((parents, child, wanted))
                    asked[child].append(wanted)
        found: dict[Expr, Ints] = {}
        pairs = [np.empty((2, 0), dtype=np.intp)]
        for e in filter(keys.__contains__, order):
            own = found[e] = (
                labels[keys[e] + self.offsets[e]] if e in self.offsets else np.full(len(keys[e]), -1)
            )
            below = [(p, found[child][np.searchsorted(keys[child], k)]) for p, child, k in edges[e]]
            for parents, elements in below:
                np.maximum.at(own, parents, elements)
            for parents, elements in below:
                met = (elements >= 0) & (elements != own[parents])
                pairs.append(np.stack([own[parents[met]], elements[met]]))
        return found[root][np.searchsorted(keys[root], first)], np.concatenate(pairs, axis=1)

    def _spend(self, count: int) -> int:
        if count > BUDGET:
            raise TooLarge
        return count

    def _reads(self, e: Expr, keys: Ints) -> Iterator[tuple[Ints, Expr, Ints]]:
        """Which of these instances read which of an argument."""
        count, place = len(keys), keys % max(1, e.size)
        rows = {**_rows(e.free, keys // max(1, e.size)), **(_rows(e.bound, place) if e.shape else {})}
        live = np.arange(count) if e.shape else np.flatnonzero(self.alive(e, rows, count))
        for k, argument in enumerate(e.args):
            if not moving(argument):
                continue
            parents, at, further = live, None, {}
            if e.op == "stack":
                parents = live[place == k]
            elif e.op == "where" and k and e.args[0].constant:
                parents = live[(self.value(e.args[0], rows, count)[live] != 0) == (k == 1)]
            elif e.op == "get" and k == 0 and (position := self.position(e, rows, count)) is not None:
                at = position[live]
            elif argument.shape or e.op in REDUCTIONS:
                length = argument.size if argument.shape else e.data.data.length
                self._spend(len(live) * length)
                parents, each = np.repeat(live, length), np.tile(np.arange(length), len(live))
                at, further = (each, {}) if argument.shape else (None, {e.data: each + e.data.data.first})
            if len(parents):
                inner = {i: values[parents] for i, values in rows.items()} | further
                yield parents, argument, _keys(argument, inner, np.zeros_like(parents) if at is None else at)

    def _gate(self, e: Expr) -> Expr:
        """A condition on params and indices that fails only where `e` is zero."""
        if e.constant:
            return apply("ne", e, ZERO)
        gates = [self._gates[argument] for argument in e.args]
        if e.op in ("mul", "and", "add", "or"):
            return combine("and" if e.op in ("mul", "and") else "or", gates) if len(gates) <= 64 else ONE
        if e.op in _KEEP_ZERO or (e.op == "pow" and e.args[1].op == "const" and e.args[1].data > 0):
            return gates[0]
        if e.op == "where":
            test = e.args[0] if e.args[0].constant else None
            return where(test, *gates[1:]) if test else apply("or", apply("and", *gates[:2]), gates[2])
        if e.op in ("sum", "any"):
            return reduce("any", e.bound, gates[0])
        if e.op in ("stack", "tabulate") and any(gate is not ONE for gate in gates):
            return stack(gates, e.shape) if e.op == "stack" else tabulate(e.bound, gates[0])
        if e.op == "get" and gates[0].shape and all(p.constant for p in e.args[1:]):
            return get(gates[0], *e.args[1:])
        return ONE


_KEEP_ZERO = frozenset({"neg", "div", "sqrt", "abs", "sin", "tanh"})


def _rows(over: Sequence[Expr], flat: Ints) -> dict[Expr, Ints]:
    places = (
        np.unravel_index(flat, [i.data.length for i in over]) if over and len(flat) else [flat] * len(over)
    )
    return {i: place + i.data.first for i, place in zip(over, places, strict=True)}


def _keys(e: Expr, rows: Rows, position: Ints) -> Ints:
    """One number for each instance: its free indices, then its position in the array."""
    key = np.zeros_like(position)
    for i in e.free:
        key = key * i.data.length + (rows[i] - i.data.first)
    return key * max(1, e.size) + position


def _distinct(keys: Ints) -> Ints:
    ordered = np.sort(keys)
    return np.asarray(ordered[np.diff(ordered, prepend=-1) != 0])


def components(size: int, pairs: Ints) -> Ints:
    """For each element, the least one that it is joined to."""
    label = np.arange(size)
    while (apart := label[pairs[0]] != label[pairs[1]]).any():
        pairs = label[pairs[:, apart]]
        np.minimum.at(label, pairs.max(axis=0), pairs.min(axis=0))
        while (label != (shorter := label[label])).any():
            label = shorter
    return label
