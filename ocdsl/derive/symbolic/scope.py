"""What the forms of one derivation share: the problem, the symbols introduced so far, and the lowering."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import sympy as sp

from ocdsl.derive.belief import informed
from ocdsl.derive.structure import Feature, active_noises, features, risk
from ocdsl.derive.symbolic.algebra import expanded, is_small, size
from ocdsl.derive.symbolic.names import Moment, Names, declared
from ocdsl.derive.symbolic.numeric import evaluated
from ocdsl.derive.symbolic.text import Text
from ocdsl.lowering.held import Sym
from ocdsl.lowering.sympy import FEW, Lowering, Range, cases, truth
from ocdsl.model import calculus
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr, Shape
from ocdsl.model.graph import SMALL, const, get, index, indices, stack, substitute, symbol
from ocdsl.model.model import Model

_LONG_DERIVATIVE = 16  # a longer derivative of a `let` is shown by name


class Row(NamedTuple):
    """Expressions that hold for one element, or for each in these ranges."""

    values: list[Sym]
    ranges: tuple[Range, ...]


class Scope:
    def __init__(self, model: Model) -> None:
        self.maximize = model.objective is not None and model.objective.maximize
        self.written, model = model, informed(model)  # the forms see beliefs in place of unknowns
        sensitive = risk(model)
        self.model = model = sensitive.model if sensitive else model
        random = self.has(Feature.NOISE, Feature.RANDOM_START)
        self.risk = (
            sensitive if sensitive and sensitive.theta and random else None
        )  # None if it changes nothing
        self.names = Names(model)
        self.text = Text(self.names)
        self.lower = Lowering(model, self.names.fresh)
        self.t = self.lower(model.time.symbol)
        self.noises = active_noises(model)
        self.symbols = {symbol.name: symbol for symbol in declared(model)}
        self.derivatives: dict[str, tuple[Expr, tuple[Expr, ...]]] = {}  # by name: of what, and by what
        self._roles: dict[object, Expr] = {}
        self._classify_matrices()
        self._name_lets()

    def has(self, *wanted: Feature) -> bool:
        return any(feature in features(self.model) for feature in wanted)

    def new(self, role: object, name: Callable[[], str], shape: Shape = ()) -> Expr:
        """The one symbol that has this role."""
        if role not in self._roles:
            self._roles[role] = made = symbol(name(), "auxiliary", shape)
            self.symbols[made.name] = made
        return self._roles[role]

    def letter(self, role: str, *wishes: str) -> Expr:
        """A scalar whose name may also head a family, as `J` does `J_x`."""
        return self.new(role, lambda: self.names.stem(*wishes))

    def member(self, head: Expr, tag: str, shape: Shape = ()) -> Expr:
        """A costate or a multiplier: such as `p_x`, for the head `p`."""
        return self.new((head, tag), lambda: self.names.ranked(self.names.fresh(f"{head.name}_{tag}")), shape)

    def slope(self, function: Expr, *by: Expr) -> Expr:
        """The symbol for a partial derivative of an unknown function: such as `J_x` and `J_xx`."""

        def name() -> str:
            tag = ("" if all(len(v.name) == 1 for v in by) else "_").join(v.name for v in by)
            variables = [(v.name, len(v.shape)) for v in by]
            found = self.names.ranked(self.names.slope(f"{function.name}_{tag}", function.name, variables))
            self.derivatives[found] = (function, by)
            if len(by) == 2 and by[0] is by[1] and len(by[0].shape) == 1:
                self.lower.symmetric.add(sp.IndexedBase(found))
            return found

        return self.new((function, by), name, sum((v.shape for v in by), function.shape))

    def at(self, quantity: Expr, time: Sym) -> Expr:
        """The symbol for a quantity at one time: such as `x(T)`."""
        return self.new((quantity, "at", time), partial(self._moment, quantity.name, time), quantity.shape)

    def frozen(self, time: Expr, shown: Sym) -> dict[Expr, Expr]:
        """The substitution that takes an expression of time and state at one time."""
        to = {x: self.at(x, shown) for x in self.model.x} | {self.model.time.symbol: time}
        lets = [
            (name, at, e) for name, at, e in self._lets if e.mentions("state") and not e.mentions("control")
        ]
        for (name, at, _), e in zip(lets, _together(partial(substitute, replacements=to), lets), strict=True):
            self.lower.name(e, partial(_element, partial(self._moment, name, shown), at))
        return to

    def _moment(self, name: str, time: Sym) -> str:
        found = f"{name}({self.text(time)})"
        self.names.meanings[found] = Moment(name, time)
        return found

    def rows(self, over: Sequence[Expr], *exprs: Expr) -> Iterator[Row]:
        """The expressions at each value of the indices, or once for a range over which they look alike."""
        return self._rows(over, exprs, ())

    def _rows(self, over: Sequence[Expr], exprs: Sequence[Expr], free: tuple[Expr, ...]) -> Iterator[Row]:
        if not over:
            yield Row([self.lower(e, free) for e in exprs], tuple(self.lower.indices(free)))
            return
        pieces = []
        for to in cases(over[0], *exprs):
            narrower = [substitute(e, {over[0]: to}) for e in exprs]
            rows = self._rows(over[1:], narrower, (*free, to) if to.op == "index" else free)
            pieces += [(to, row) for row in rows]
        yield from _merged(pieces) if len(over) == 1 and not free else (row for _, row in pieces)

    def condition(self, expr: Expr) -> Sym:
        return truth(self.lower(expr))

    def elements(self, *arrays: Expr) -> Iterator[Row]:
        """`rows` of scalars, or of arrays of one shape."""
        over = indices(arrays[0].shape)
        return self.rows(over, *(get(array, *over) for array in arrays))

    def flat(self, arrays: Sequence[Expr]) -> list[Sym]:
        """Every element, with no name left in it."""
        return [self.lower.written_out(self.lower(entry)) for array in arrays for entry in entries(array)]

    def numbers(self, name: Sym) -> Array | None:
        """The value of a param, or of data that has no formula, by its Symbol or IndexedBase."""
        source = self.lower.data[name].source if name in self.lower.data else self.symbols.get(name.name)
        known = source is not None and source.constant and bool(source.shape) != isinstance(name, sp.Symbol)
        return self.model.value(source) if source is not None and known else None

    def value(self, expr: Sym, point: Mapping[Sym, float] | None = None) -> float:
        """At the params' values and this point; NaN if they do not decide it."""
        return evaluated(self.lower.written_out(sp.S(expr)), point or {}, self.numbers)

    def sign(self, expr: Sym) -> int | None:
        """The sign that it has everywhere, given the params' values and the quantities' sets."""
        if not math.isnan(value := self.value(expr)):
            return int(np.sign(value))
        expr = self.lower.written_out(expr)
        if size(expr) > 200 or not all(is_small(part, 40) for part in expr.atoms(sp.Add)):
            return None
        signed = expr.xreplace({atom: self._signed(atom) for atom in expr.atoms(sp.Symbol, sp.Indexed)})
        return 0 if signed.is_zero else 1 if signed.is_positive else -1 if signed.is_negative else None

    def _signed(self, atom: Sym) -> Sym:
        """A stand-in that sympy knows the sign of."""
        base = atom.base if atom.is_Indexed else atom
        if (numbers := self.numbers(base)) is not None:
            low = high = numbers
            if atom.is_Indexed and all(i.is_Integer for i in atom.indices):
                low = high = low[tuple(int(i) - 1 for i in atom.indices)]
            elif atom.is_Indexed and len(atom.indices) == 2 and len(set(atom.indices)) == 1:
                low = high = np.diagonal(low)
        elif ends := self._ends.get(base):
            low, high = ends
        else:
            return atom if atom.is_Symbol and atom.name not in self.symbols else sp.Dummy(real=True)
        if np.min(low) == np.max(high):
            return sp.Float(np.min(low))
        known = "positive" if np.min(low) > 0 else "negative" if np.max(high) < 0 else "real"
        return sp.Dummy(**{"nonnegative" if np.min(low) == 0 else known: True})

    @cached_property
    def _ends(self) -> dict[Sym, tuple[Array, Array]]:
        model = self.model
        quantities = (*model.states, *model.controls, *model.variables)
        return {
            self.lower.array(q.symbol): (model.value(q.set.lower), model.value(q.set.upper))
            for q in quantities
        }

    def _classify_matrices(self) -> None:
        """A weight or a covariance is taken to be symmetric or diagonal if its value is."""
        model = self.model
        weights = [noise.law.arguments[0] for noise in model.noises]
        weights += [model.objective.value] if model.objective else []
        gains = [e for state in model.states for d in state.dynamics for e in (d.rate, d.diffusion)]
        candidates = {s for e in weights for s in e.symbols}.difference(*(e.symbols for e in gains))
        for param in model.params:
            value = param.value
            if param.symbol in candidates and value.ndim == 2 and 1 < len(value) == len(value.T):
                if np.array_equal(value, np.diag(np.diagonal(value))):
                    self.lower.diagonal.add(self.lower.array(param.symbol))
                elif np.allclose(value, value.T, rtol=1e-14, atol=0):
                    self.lower.symmetric.add(self.lower.array(param.symbol))

    def _name_lets(self) -> None:
        self._lets = [
            (name, at, get(let, *at))
            for name, let in self.model.lets.items()
            if let.size <= (SMALL if let.op == "stack" else FEW) and not let.whole
            for at in itertools.product(*(range(1, length + 1) for length in let.shape))
        ]
        for name, at, e in self._lets:
            self.lower.name(e, partial(_element, partial(str, name), at))
        scalars = [(name, at, e) for name, at, e in self._lets if not at]
        for x in (x for x in self.model.x if not x.shape):
            lets = [let for let in scalars if x in let[2].symbols]
            for (name, _, _), e in zip(
                lets, _together(partial(calculus.partial, symbol=x), lets), strict=True
            ):
                wish = partial(self.names.slope, f"d{name}_d{x.name}", name, [(x.name, 0)])
                self.lower.name(e, partial(_element, wish, ()), _LONG_DERIVATIVE)


def _merged(pieces: list[tuple[Expr, Row]]) -> list[Row]:
    """A single element joins the range beside it if that range's formulas hold for it too."""
    for step in (1, -1):
        kept: list[tuple[Expr, Row]] = []
        for at, row in pieces[::step]:
            if kept and kept[-1][1].ranges and not row.ranges:
                index, (values, ((k, first, last),)) = kept[-1]
                moved = (value.xreplace({k: sp.Integer(at.data)}) for value in values)
                if all(a == b or expanded(a - b) == 0 for a, b in zip(moved, row.values, strict=True)):
                    kept[-1] = index, Row(values, ((k, min(first, at.data), max(last, at.data)),))
                    continue
            kept.append((at, row))
        pieces = kept[::step]
    return [row for _, row in pieces]


def _element(name: Callable[[], str], at: Sequence[int]) -> Sym:
    return sp.IndexedBase(name())[tuple(at)] if at else sp.Symbol(name())


def _together(change: Callable[[Expr], Expr], lets: Sequence[tuple[str, object, Expr]]) -> list[Expr]:
    """Change many scalars in one pass over their graph: one by one, nested ones would take quadratic time."""
    if not lets:
        return []
    k = index(1, len(lets))
    changed = change(get(stack([e for _, _, e in lets], (len(lets),)), k))
    return [substitute(changed, {k: const(at + 1)}) for at in range(len(lets))]
