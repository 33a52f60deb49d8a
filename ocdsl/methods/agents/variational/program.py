"""Expressions of one array as a fixed list of NumPy calls, with gradients by reverse accumulation.

A gradient then costs a small multiple of its function, whatever the sums in it, and nothing is compiled.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ocdsl.derive.expectation.terms import extent, scalarised
from ocdsl.model.calculus import partial
from ocdsl.model.evaluate import UFUNCS, Evaluator, is_contraction
from ocdsl.model.expr import CONDITIONS, REDUCTIONS, Array, Expr, node, postorder
from ocdsl.model.graph import ONE, ZERO, apply, rebuild, reduce, substitute, symbol, where
from ocdsl.model.lookup import expanded

_Step = tuple[Callable[..., Any], tuple[int, ...], int]  # a function, and the slots that it reads and fills


class Program:
    """After `bind`, call it on the array for the scalars' values and the gradients of the first `sloped`."""

    def __init__(self, array: Expr, scalars: Sequence[Expr], sloped: int = 0) -> None:
        self._array = array
        self._slots, self._places = {array: 0}, dict[Expr, int]()
        self._values: list[Any] = [None]
        self._varying, self._constants = {0}, dict[int, Expr]()
        self._steps: list[_Step] = []
        self._once: list[_Step] = []
        scalars = [self._plain(scalar) for scalar in scalars]
        self._outputs = [self._compiled(scalar) for scalar in scalars]
        self._forward = len(self._steps)
        self._shares = [
            (k, self._step(_spreader(e), self._place(e), self._aligned(adjoint, e.free)), self._place(e))
            for k, scalar in enumerate(scalars[:sloped])
            for e, adjoint in self._adjoints(scalar).items()
        ]
        self._sloped, self._careful = sloped, False

    def bind(self, params: Mapping[Expr, Array]) -> None:
        at, values = Evaluator(params), self._values
        for slot, e in self._constants.items():
            if e.symbols or values[slot] is None:
                values[slot] = np.array(at(e), order="C")
        with np.errstate(all="ignore"):
            for function, reads, slot in self._once:
                values[slot] = function(*[values[k] for k in reads])

    def __call__(self, array: Array) -> tuple[Array, Array]:
        values = self._values.copy()
        values[0] = array
        with np.errstate(all="ignore"):
            for function, reads, slot in self._steps[: self._forward] if self._careful else self._steps:
                values[slot] = function(*[values[k] for k in reads])
            # A branch that is not chosen may hold NaN, which its share of zero must not let out.
            for function, reads, slot in self._steps[self._forward :] if self._careful else ():
                values[slot] = function(*[_finite(values[k]) for k in reads])
        outputs = np.array([values[slot] for slot in self._outputs])
        gradients = np.zeros((self._sloped, array.size))
        for k, share, place in self._shares:
            gradients[k] += np.bincount(values[place].ravel(), values[share], array.size)
        if not self._careful and not math.isfinite(gradients.sum()) and math.isfinite(outputs[0]):
            self._careful = True
            return self(array)
        return outputs, gradients.reshape(-1, *array.shape)

    def _varies(self, e: Expr) -> bool:
        return self._array in e.symbols

    def _inside(self, e: Expr) -> Sequence[Expr]:
        return [arg for arg in e.args if self._varies(arg)]

    def _plain(self, expr: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for e in postorder(expr, children=self._inside):
            new = rebuild(e, [done.get(arg, arg) for arg in e.args])
            done[e] = scalarised(expanded(new), self._varies) if new.op == "interp" else new
        return done[expr]

    def _adjoints(self, scalar: Expr) -> dict[Expr, Expr]:
        """The derivative by each look-up in the array. It has no index that the look-up lacks."""
        shares: dict[Expr, list[Expr]] = {scalar: [ONE]}
        found: dict[Expr, Expr] = {}
        for e in reversed(list(postorder(scalar, children=self._inside))):
            if (adjoint := apply("add", ZERO, *shares.get(e, ()))) is ZERO or not self._varies(e):
                continue
            if e.op == "get":
                found |= {e: adjoint} if e.args[0] is self._array else {}
                continue
            for k, arg in enumerate(e.args):
                if self._varies(arg):
                    lost = [i for i in e.free if i not in arg.free]
                    shares.setdefault(arg, []).append(reduce("sum", lost, _share(e, k, adjoint)))
        return found

    def _compiled(self, expr: Expr) -> int:
        def needs(e: Expr) -> Sequence[Expr]:
            if e in self._slots or not self._varies(e):
                return ()
            return e.args[0].args if is_contraction(e) else e.args

        for e in postorder(expr, children=needs):
            if e not in self._slots:
                self._slots[e] = self._operation(e) if self._varies(e) else self._constant(e)
        return self._slots[expr]

    def _constant(self, e: Expr) -> int:
        self._constants[len(self._values)] = e
        self._values.append(None)
        return len(self._values) - 1

    def _operation(self, e: Expr) -> int:
        if e.op == "get":
            return self._step(
                lambda array, at: array.take(at, mode="clip"), self._slots[e.args[0]], self._place(e)
            )
        if is_contraction(e):
            return self._step(_contraction(e), *(self._slots[factor] for factor in e.args[0].args))
        if e.op in REDUCTIONS:
            repeated = UFUNCS[REDUCTIONS[e.op][0]].reduce
            function = functools.partial(repeated, axis=e.args[0].free.index(e.data))
            result = self._step(function, self._slots[e.args[0]])
        else:
            args = [self._aligned(arg, e.free) for arg in e.args]
            if e.op == "add":  # the smaller arrays first
                sizes = {slot: extent(arg.free) for slot, arg in zip(args, e.args, strict=True)}
                return functools.reduce(
                    lambda a, b: self._step(np.add, a, b), sorted(args, key=sizes.__getitem__)
                )
            result = self._step(UFUNCS[e.op], *args)
        return self._step(np.float64, result) if e.op in CONDITIONS else result

    def _place(self, e: Expr) -> int:
        """Of a look-up, in its flattened array."""
        if e not in self._places:
            flat = ZERO
            for p, length in zip(e.args[1:], e.args[0].shape, strict=True):
                flat = flat * length + (apply("min", apply("max", p, 1), length) - 1)
            shape = tuple(i.data.length for i in e.free)
            whole = self._aligned(flat, e.free)
            self._places[e] = self._step(
                lambda at: np.broadcast_to(at, shape).astype(np.intp, order="C"), whole
            )
        return self._places[e]

    def _aligned(self, e: Expr, axes: Sequence[Expr]) -> int:
        """So that it broadcasts along these indices."""
        slot = self._compiled(e)
        if e.free == tuple(axes[len(axes) - len(e.free) :]):
            return slot
        view = tuple(slice(None) if i in e.free else None for i in axes)
        return self._step(lambda value: value[view], slot)

    def _step(self, function: Callable[..., Any], *reads: int) -> int:
        slot = len(self._values)
        self._values.append(None)
        if varies := not self._varying.isdisjoint(reads):
            self._varying.add(slot)
        (self._steps if varies else self._once).append((function, reads, slot))
        return slot


def _finite(value: Any) -> Any:
    return value if np.isfinite(value).all() else np.nan_to_num(value, posinf=1e150, neginf=-1e150)


def _spreader(e: Expr) -> Callable[[Any, Any], Any]:
    shape = tuple(i.data.length for i in e.free)
    return lambda _, share: (share if share.shape == shape else np.broadcast_to(share, shape)).ravel()


def _share(e: Expr, k: int, adjoint: Expr) -> Expr:
    """Of the adjoint of `e`, what its argument `k` gets."""
    if e.op in CONDITIONS or (e.op == "where" and k == 0):
        return ZERO
    if e.op in ("add", "sum"):
        return adjoint
    if e.op == "where":
        return where(e.args[0], *((adjoint, ZERO) if k == 1 else (ZERO, adjoint)))
    if e.op in REDUCTIONS:
        term = e.args[0]
        return adjoint * e / term if e.op == "product" else where(apply("eq", term, e), adjoint, ZERO)
    names = [symbol(f"argument {j}", "auxiliary") for j in range(len(e.args))]
    slope = partial(node(e.op, tuple(names)), names[k])
    return adjoint * substitute(slope, dict(zip(names, e.args, strict=True)))


def _contraction(e: Expr) -> Callable[..., Any]:
    """A sum of products, without the array of all the products."""
    term = e.args[0]
    a, b = (factor.free for factor in term.args)
    if a[-1:] == b == e.bound or (a[-1:] == b[:1] == e.bound and len(b) < 3 and a[:-1] + b[1:] == e.free):
        return np.dot
    left, right, result = ("".join(chr(97 + term.free.index(i)) for i in axes) for axes in (a, b, e.free))
    large = extent(term.free) > max(20_000, extent(a), extent(b))
    return functools.partial(np.einsum, f"{left},{right}->{result}", optimize=large)
