"""Choices, extremes and the like as sympy nodes that stay as they are written."""

from typing import Any

import sympy as sp
from sympy.logic.boolalg import BooleanAtom

Sym = Any  # a sympy object; sympy has no type annotations


class Held(sp.Expr):  # type: ignore[misc]
    """An operation that sympy leaves alone. Its own versions can take exponential time to build."""

    is_commutative = True
    is_number = False

    def __new__(cls, *args: Sym) -> Sym:
        held = super().__new__(cls, *map(sp.S, args))
        decided = isinstance(held.args[0], BooleanAtom) or all(arg.is_Number for arg in held.args)
        return held.standard(*held.args).doit() if decided and cls.standard is not Held.standard else held

    def standard(self, *args: Sym) -> Sym:
        """The same in sympy's own terms."""
        return self.func(*args)


class Where(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Piecewise((args[1], args[0]), (args[2], True), evaluate=isinstance(args[0], BooleanAtom))


class Least(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Min(*args, evaluate=False)


class Greatest(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Max(*args, evaluate=False)


class Clip(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Min(sp.Max(*args[:2], evaluate=False), args[2], evaluate=False)


class Magnitude(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Abs(*args, evaluate=False)


class Modulo(Held):
    def standard(self, *args: Sym) -> Sym:
        return sp.Mod(*args, evaluate=False)


class Extreme(Held):
    """The least (-1) or greatest (1) of a term over a range: (sense, term, (index, first, last))."""

    @property
    def free_symbols(self) -> set[Sym]:
        return {s for s in self.args[1].free_symbols if not s.has(self.args[2][0])}

    def standard(self, *args: Sym) -> Sym:
        sense, term, (k, first, last) = args
        terms = [term.xreplace({k: sp.Integer(at)}) for at in range(first, last + 1)]
        return (sp.Min if sense < 0 else sp.Max)(*terms, evaluate=False)


def standard(expr: Sym) -> Sym:
    """With nothing held: fit for `subs`, `diff` and `lambdify`."""
    if not expr.has(Held):
        return expr
    args = [standard(arg) for arg in expr.args]
    return expr.standard(*args) if isinstance(expr, Held) else expr.func(*args)
