"""The graph as sympy expressions.

Symbols are plain, with no assumptions; an array is an `IndexedBase` that counts from 1. A large shared part
is given a name, so that a result is never much larger than its graph.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import sympy as sp
from sympy.utilities.lambdify import implemented_function

from ocdsl.lowering.held import Clip, Extreme, Greatest, Least, Magnitude, Modulo, Sym, Where
from ocdsl.model.expr import COMPARISONS, REDUCTIONS, UNARY, Array, Expr, Number, node, postorder
from ocdsl.model.graph import const, index, opened, shifted_index, substitute, symbol
from ocdsl.model.model import Model

Range = tuple[Sym, int, int]

FEW = 3  # a family of up to this many elements is written out
_SHARED = 40  # a larger part that is used twice gets a name
_DEEPEST = 24  # sympy recurses, so a deeper part gets a name
_WRITTEN_OUT = 3000  # a name that stands for more stays a name
_EXACT_BITS = 512


@dataclass(frozen=True)
class Definition:
    """What a name stands for."""

    ranges: tuple[Range, ...]  # of its indices
    value: Sym
    size: int  # with every name in it written out
    source: Expr


@dataclass(frozen=True)
class Datum:
    """Numbers that have no formula: a table, a look-up in one, an inverse or a determinant."""

    source: Expr
    parts: tuple[Sym, ...]  # the arrays that it is made from


def cases(i: Expr, *exprs: Expr) -> list[Expr]:
    """Numbers and narrower indices that cover the range of `i`, such that one formula holds on each."""
    first, last = i.data.first, i.data.last
    cuts = {first, last + 1}
    for e in postorder(*exprs, children=lambda e: _parts(e) if i in e.free else ()):
        if i in e.picks:
            return [const(at) for at in range(first, last + 1)]
        if e.op in COMPARISONS and e.free == (i,):
            cuts.update(at for at in _changes(e) if first < at <= last)
    found: list[Expr] = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        if stop - start == 1 or i.data.length <= FEW:
            found += map(const, range(start, stop))
        else:
            found.append(i if stop - start == i.data.length else index(start, stop - 1, i.name))
    return found


def _parts(e: Expr) -> Sequence[Expr]:
    return (opened(e),) if e.op == "get" and e.args[0].op == "tabulate" else e.args


def _changes(test: Expr) -> Iterator[int]:
    """The values of its index at which a comparison with a number may differ from the one before."""
    for side, (a, b) in enumerate((test.args, test.args[::-1])):
        if (shifted := shifted_index(a)) and isinstance(b.data, int):
            at = b.data - shifted[1]
            if test.op in ("eq", "ne"):
                yield from (at, at + 1)
            else:
                yield at + ((test.op == "le") == (side == 0))


class Lowering:
    """Call it on a scalar. `fresh` returns an unused name: one of those that it is given, if it can."""

    def __init__(self, model: Model, fresh: Callable[..., str]) -> None:
        self.model, self.fresh = model, fresh
        self.definitions: dict[
            Sym, Definition
        ] = {}  # by Symbol or IndexedBase; each after those that it uses
        self.data: dict[Sym, Datum] = {}
        self.symmetric: set[Sym] = set()  # matrices, by IndexedBase
        self.diagonal: set[Sym] = set()
        self._wanted: dict[Expr, tuple[Callable[[], Sym], int]] = {}
        self._done: dict[Expr, Sym] = {}
        self._sizes: dict[Expr, tuple[int, int, int]] = {}  # as it is, its depth, and written out
        self._rewritten: dict[Expr, list[Expr]] = {}
        self._pieces: dict[Expr, list[Expr]] = {}
        self._ranges: dict[Sym, tuple[int, int]] = {}
        self._data: dict[object, Sym] = {}
        self._free: list[Sym] = []
        self._bound: list[Sym] = []

    def name(self, expr: Expr, make: Callable[[], Sym], smallest: int = 2) -> None:
        """Show a scalar by the symbol that `make` returns, if it is needed and has at least this size."""
        self._wanted.setdefault(expr, (make, smallest))

    def indices(self, over: Sequence[Expr]) -> list[Range]:
        """The letters for these free indices, with their ranges."""
        self._free += [sp.Symbol(self.fresh(*"ijrs")) for _ in over[len(self._free) :]]
        return [(letter, i.data.first, i.data.last) for letter, i in zip(self._free, over, strict=False)]

    def __call__(self, expr: Expr, over: Sequence[Expr] = ()) -> Sym:
        """`over` holds the free indices, in the order that they take their letters."""
        order = list(postorder(expr, children=self._needs))
        uses = Counter(arg for e in order for arg in self._needs(e))
        for e in order:
            if e not in self._done:
                self._visit(e)
            size, depth, _ = self._sizes[e]
            if e is not expr and (depth > _DEEPEST or (uses[e] > 1 and size > _SHARED)):
                self._abbreviate(e, self._unnamed(e))
        return self._lettered(self._done[expr], over)

    def array(self, array: Expr, wish: str = "data1") -> Sym:
        """The name of a symbol, or of an array or a determinant that has no formula."""
        if array.op == "symbol":
            return sp.IndexedBase(array.name) if array.shape else sp.Symbol(array.name)
        if array not in self._data:
            parts = tuple(map(self.array, array.args)) if array.op in ("inv", "det") else ()
            name = self.fresh(f"{array.op}_{parts[0]}" if parts else wish)
            self._data[array] = (sp.IndexedBase if array.shape else sp.Symbol)(name)
            self.data[self._data[array]] = Datum(array, parts)
        return self._data[array]

    def summed(self, term: Sym, ranges: Sequence[Range]) -> Sym:
        """The sum over these indices, with common factors outside and Kronecker deltas used up."""
        self._ranges |= {k: (first, last) for k, first, last in ranges}
        for k, first, last in reversed(ranges):
            term = self._distributed(term, k, first, last)
        return term

    def _distributed(self, term: Sym, k: Sym, first: int, last: int) -> Sym:
        total = []
        for part in sp.Add.make_args(term):
            inside, outside = sp.sift(sp.Mul.make_args(part), lambda f: k in f.free_symbols, binary=True)
            total.append(sp.Mul(*outside, self._sum(sp.Mul(*inside), k, first, last)))
        return sp.Add(*total)

    def definition(self, use: Sym) -> Definition | None:
        return self.definitions.get(use) or (self.definitions.get(use.base) if use.is_Indexed else None)

    def written_out(self, expr: Sym, only: Callable[[Expr], bool] = lambda _: True) -> Sym:
        """With names replaced by what they stand for, except those that stand for too much."""
        while True:
            found = {}
            for use in expr.atoms(sp.Symbol, sp.Indexed):
                known = self.definition(use)
                if known and known.size <= _WRITTEN_OUT and only(known.source):
                    at = zip(known.ranges, getattr(use, "indices", ()), strict=False)
                    found[use] = self.moved(known.value, {letter: to for (letter, _, _), to in at})
            if not found:
                return expr
            expr = expr.xreplace(found)

    def moved(self, expr: Sym, to: Mapping[Sym, Sym]) -> Sym:
        """With other values for free indices, which no inner sum captures."""
        incoming = {s for new in to.values() for s in new.free_symbols}
        clashes = (expr.atoms(sp.Symbol) & incoming).intersection(self._bound).difference(to)
        for k in sorted(clashes, key=str):
            expr = expr.xreplace({k: self._letter(expr, *incoming)})
        return expr.xreplace(dict(to))

    def _lettered(self, value: Sym, over: Sequence[Expr]) -> Sym:
        letters = self.indices(over)
        return value.xreplace({self._index(i): at[0] for i, at in zip(over, letters, strict=True)})

    def _needs(self, e: Expr) -> Sequence[Expr]:
        if e in self._done:
            return ()
        if e not in self._rewritten:
            self._rewritten[e] = list(self._operands(e))
        return self._rewritten[e]

    def _operands(self, e: Expr) -> Sequence[Expr]:
        if e.op in REDUCTIONS:
            self._pieces[e] = cases(e.data, e.args[0])
            return [substitute(e.args[0], {e.data: at}) for at in self._pieces[e]]
        if e.op == "get" and e.args[0].op == "tabulate":
            return (opened(e),)
        if e.op == "get":
            return (*e.args[1:], *e.args[0].args) if e.args[0].op == "stack" else e.args[1:]
        return e.args[: len(e.data)] if e.op == "interp" else () if e.op == "det" else e.args

    def _visit(self, e: Expr) -> None:
        operands = self._needs(e)
        self._done[e] = value = self._compute(e, [self._done[arg] for arg in operands])
        sizes = [self._sizes[arg] for arg in operands if not value.is_Atom]
        # Written out, a choice inside a condition is multiplied through.
        growth = 8 if e.op in COMPARISONS and any(self._is_choice(arg) for arg in operands) else 1
        self._sizes[e] = (
            1 + sum(size for size, _, _ in sizes),
            1 + max((depth for _, depth, _ in sizes), default=0),
            growth * (1 + sum(self._sizes[arg][2] for arg in operands)),
        )
        make, smallest = self._wanted.get(e, (None, 0))
        if make and self._sizes[e][0] >= smallest and not (value.is_Atom or value.is_Indexed):
            self._abbreviate(e, make())

    def _is_choice(self, e: Expr) -> bool:
        return any(part.op == "where" for part in postorder(e))

    def _unnamed(self, e: Expr) -> Sym:
        return (sp.IndexedBase if e.free else sp.Symbol)(self.fresh("z1"))

    def _abbreviate(self, e: Expr, name: Sym) -> None:
        size = self._sizes[e][2]
        value = self._lettered(self._done[e], e.free)
        self.definitions[name] = Definition(tuple(self.indices(e.free)), value, size, e)
        self._done[e] = name[tuple(map(self._index, e.free))] if e.free else name
        self._sizes[e] = (1, 1, size)

    def _index(self, i: Expr) -> Sym:
        if i not in self._data:
            self._data[i] = sp.Dummy(i.name)
            self._ranges[self._data[i]] = (i.data.first, i.data.last)
        return self._data[i]

    def _compute(self, e: Expr, args: list[Sym]) -> Sym:
        if e.op in _OPERATIONS:
            return _OPERATIONS[e.op](*args)
        if e.op in REDUCTIONS:
            return self._reduction(e, args)
        if e.op == "get":
            return self._get(e, args)
        if e.op == "interp":
            return self._lookup(e)(*args)
        return number(e.data) if e.op == "const" else self._index(e) if e.op == "index" else self.array(e)

    def _get(self, e: Expr, args: list[Sym]) -> Sym:
        array, *position = e.args
        if array.op == "tabulate":
            return args[0]
        at, entries = args[: len(position)], args[len(position) :]
        if array.op == "stack":
            return _chosen(at, entries, array.shape)
        base = self.array(array)
        if (base in self.symmetric or base in self.diagonal) and _age(position[1]) < _age(position[0]):
            at.reverse()
        return sp.KroneckerDelta(*at) * base[at[0], at[0]] if base in self.diagonal else base[tuple(at)]

    def _lookup(self, e: Expr) -> Sym:
        """A function that knows its values, so that `evalf` and `lambdify` work."""
        rank = len(e.data)
        key = (e.args[rank:], e.data)
        if key not in self._data:
            point = [symbol(f"axis {axis}", "auxiliary") for axis in range(rank)]
            lookup = node("interp", (*point, *e.args[rank:]), e.data)

            def values(*at: Array) -> Array:
                full = np.broadcast_arrays(*(np.asarray(a, dtype=float) for a in at))
                flat = self.model.at({s: a.ravel() for s, a in zip(point, full, strict=True)})(lookup)
                result: Array = flat.reshape(full[0].shape)[()]
                return result

            axes = "".join(str(axis + 1) * order for axis, order in enumerate(e.data))
            stem = f"interp_{self.array(e.args[-1])}"
            self._data[key] = implemented_function(self.fresh(f"{stem}_d{axes}" if axes else stem), values)
            self.data[self._data[key]] = Datum(e, tuple(map(self.array, e.args[rank:])))
        return self._data[key]

    def _reduction(self, e: Expr, terms: list[Sym]) -> Sym:
        parts = []
        for at, term in zip(self._pieces[e], terms, strict=True):
            if at.op == "index":
                k, first, last = self._index(at), at.data.first, at.data.last
                if e.op == "sum":
                    term = self._distributed(term, k, first, last)
                else:
                    letter = self._letter(term)
                    term, limits = term.xreplace({k: letter}), sp.Tuple(letter, first, last)
                    sense = -1 if e.op in ("least", "all") else 1
                    term = (
                        sp.Product(term, limits) if e.op == "product" else Extreme(sp.S(sense), term, limits)
                    )
            parts.append(term)
        return functools.reduce(_OPERATIONS[REDUCTIONS[e.op][0]], parts)

    def _sum(self, term: Sym, k: Sym, first: int, last: int) -> Sym:
        if k not in term.free_symbols:
            return term * (last - first + 1)
        for factor in sp.Mul.make_args(term):
            if isinstance(factor, sp.KroneckerDelta):
                gap = factor.args[0] - factor.args[1]
                at = k - gap * gap.coeff(k)
                offset, other = at.as_coeff_Add()
                low, high = (0, 0) if other == 0 else self._ranges.get(other, (-sp.oo, sp.oo))
                if other != k and first <= low + offset and high + offset <= last:
                    return self.moved(term, {k: at})
        if term.is_Add:
            return self._distributed(term, k, first, last)
        letter = self._letter(term)
        swapped = {
            a: a.base[a.indices[::-1]]
            for a in term.atoms(sp.Indexed)
            if a.base in self.symmetric and a.indices[0] == k and a.indices[1] not in self._bound
        }
        return sp.Sum(term.xreplace(swapped).xreplace({k: letter}), (letter, first, last))

    def _letter(self, term: Sym, *taken: Sym) -> Sym:
        """For an index that binds over `term`."""
        used = term.atoms(sp.Symbol).union(taken)
        if used.issuperset(self._bound):
            self._bound.append(sp.Symbol(self.fresh(*"klmnrs")))
        return next(letter for letter in self._bound if letter not in used)


def number(value: Number) -> Sym:
    """Exact unless it is large, since sympy would work out `2^value` in full."""
    if isinstance(value, float) or not -(10**7) <= value <= 10**7:
        return sp.Float(float(value))
    return sp.Rational(*Fraction(value).as_integer_ratio())


def _age(position: Expr) -> tuple[int, float]:
    if position.op == "const":
        return 1, position.data
    return 0, position.free[0].data.serial if position.free else -1


def _chosen(at: Sequence[Sym], entries: Sequence[Sym], shape: Sequence[int]) -> Sym:
    """One entry of an array that is written out, at a position that is not known yet."""
    places = itertools.product(*(range(1, length + 1) for length in shape))
    deltas = (sp.Mul(*map(sp.KroneckerDelta, at, place)) for place in places)
    return sp.Add(*(delta * entry for delta, entry in zip(deltas, entries, strict=True)))


def _delta(test: Sym) -> Sym | None:
    """An equality of indices as a factor."""
    parts = sp.And.make_args(test)
    if all(isinstance(p, sp.Eq) and all(s.is_Dummy for s in p.free_symbols) for p in parts):
        return sp.Mul(*(sp.KroneckerDelta(*p.args) for p in parts))
    return None


def _where(test: Sym, then: Sym, otherwise: Sym) -> Sym:
    factor, rest = then.as_coeff_Mul(rational=True) if otherwise == 0 else (1, then)
    delta = _delta(truth(test)) if otherwise == 0 and not then.has(sp.oo, -sp.oo, sp.nan) else None
    return factor * Where(truth(test), rest, otherwise) if delta is None else delta * then


def _product(*factors: Sym) -> Sym:
    """sympy turns `2*(x - 1)` into `2*x - 2`; beside another factor the 2 comes out again."""
    splits = (factor.primitive() if factor.is_Add else (sp.S.One, factor) for factor in factors)
    parts = (
        split if split[0].is_Integer else (factor,) for factor, split in zip(factors, splits, strict=True)
    )
    return sp.Mul(*itertools.chain.from_iterable(parts))


def truth(value: Sym) -> Sym:
    """A condition, which is lowered to 0 or 1, as a relation."""
    if isinstance(value, Where) and value.args[1:] == (1, 0):
        return value.args[0]
    return sp.S(value != 0) if value.is_Number else sp.Ne(value, 0, evaluate=False)


def _indicator(make: Callable[..., Sym]) -> Callable[..., Sym]:
    return lambda *args: Where(make(*args), sp.S.One, sp.S.Zero)


def _power(base: Sym, exponent: Sym) -> Sym:
    factor = base.as_coeff_Mul()[0]
    if exponent.is_Rational and factor.is_Rational:
        bits = (abs(factor.p) * factor.q).bit_length() - 1
        if bits * abs(exponent) > _EXACT_BITS:
            exponent = sp.Float(exponent)
    return base**exponent


def _exp(a: Sym) -> Sym:
    """`exp(t*log(gamma))` is `gamma^t`."""
    logs = [factor for factor in sp.Mul.make_args(a) if isinstance(factor, sp.log)]
    return _power(logs[0].args[0], a / logs[0]) if len(logs) == 1 else sp.exp(a)


def _least(a: Sym, b: Sym) -> Sym:
    if isinstance(a, Greatest) and len(a.args) == 2 and a.args[1].is_Number and b.is_Number:
        return Clip(*a.args, b)
    return Least(*(a.args if isinstance(a, Least) else (a,)), b)


_RELATIONS = {"lt": sp.Lt, "le": sp.Le, "eq": sp.Eq, "ne": sp.Ne}
_OPERATIONS: dict[str, Callable[..., Sym]] = {
    **{name: getattr(sp, name) for name in (UNARY | {"atan2"}) - {"abs", "ceil"}},
    **{op: _indicator(functools.partial(kind, evaluate=False)) for op, kind in _RELATIONS.items()},
    "pi": lambda: sp.pi,
    "add": sp.Add,
    "neg": lambda a: -a,
    "mul": _product,
    "div": lambda a, b: _product(a, 1 / b),
    "pow": _power,
    "exp": _exp,
    "abs": Magnitude,
    "ceil": sp.ceiling,
    "mod": Modulo,
    "min": _least,
    "max": lambda a, b: Greatest(*(a.args if isinstance(a, Greatest) else (a,)), b),
    "and": _indicator(lambda a, b: sp.And(truth(a), truth(b))),
    "or": _indicator(lambda a, b: sp.Or(truth(a), truth(b))),
    "not": _indicator(lambda a: sp.Not(truth(a))),
    "where": _where,
}
