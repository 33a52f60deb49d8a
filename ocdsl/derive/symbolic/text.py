"""Expressions as text, in the syntax of a problem file."""

import re
from collections.abc import Sequence
from typing import ClassVar

import mpmath
import sympy as sp

from ocdsl.derive.symbolic.names import Moment, Names, Slope
from ocdsl.derive.symbolic.notation import After, Before, Notation, Optimal, Partial, Word
from ocdsl.lowering.held import Clip, Extreme, Greatest, Least, Magnitude, Modulo, Sym, Where
from ocdsl.lowering.sympy import Range

CHOICE, OR, AND, NOT, RELATION, SUM, PRODUCT, POWER, ATOM = range(9)  # how tightly each binds
Typeset = tuple[str, int]
_FUNCTIONS = {
    Clip: "clip",
    Greatest: "max",
    Least: "min",
    Magnitude: "abs",
    Modulo: "mod",
    sp.ceiling: "ceil",
}


class Text:
    """Call it on an expression. The layout is decided here; `Latex` changes only the marks."""

    marks: ClassVar[dict[str, str]] = {
        "group": "({})",
        "operand": " [{}]",
        "times": "*",
        "matrix times": " ",
        "transpose": "{}ᵀ",
        "inverse": "{}⁻¹",
        "and": " and ",
        "or": " or ",
        "not": "not {}",
        "inf": "inf",
        "pi": "pi",
        "exponent": "{}e{}",
        "range": "{} in {}..{}",
        **{op: op for op in ("<", "<=", ">", ">=", "==", "!=")},
    }

    def __init__(self, names: Names) -> None:
        self.names = names
        self._known: dict[Sym, Typeset] = {}
        self._plain: Text = self  # terms are sorted by their text, so that LaTeX has the same order

    def __call__(self, expr: Sym, at_least: int = CHOICE) -> str:
        if expr not in self._known:
            self._known[expr] = self._set(expr)
        text, binds = self._known[expr]
        return text if binds >= at_least else self.marks["group"].format(text)

    def statement(self, expr: Sym) -> str:
        """An equality that is asserted has one sign, unlike one that is tested."""
        if isinstance(expr, sp.Eq):
            return f"{self(expr.lhs)} = {self.statement(expr.rhs)}"
        return self(expr)

    def ranges(self, ranges: Sequence[Range]) -> str:
        return ", ".join(self.marks["range"].format(self(k), first, last) for k, first, last in ranges)

    def _set(self, e: Sym) -> Typeset:
        if isinstance(e, sp.Symbol | sp.MatrixSymbol | sp.IndexedBase | sp.Indexed):
            return self._named(e), ATOM
        if e.is_Atom:
            return self._number(e)
        if isinstance(e, Notation):
            args = [
                self(arg, ATOM) if isinstance(e, Before | After) else self.statement(arg) for arg in e.args
            ]
            binds = SUM if isinstance(e, Optimal) else ATOM  # its star is no product
            return self._template(e).format(*args, rest=", ".join(args[1:]), all=", ".join(args)), binds
        if isinstance(e, sp.MatrixBase):
            return self._matrix([[self(entry) for entry in row] for row in e.tolist()]), ATOM
        if isinstance(e, sp.MatrixExpr | sp.Trace):
            return self._matrix_algebra(e)
        if isinstance(e, sp.logic.boolalg.Boolean):
            return self._logic(e)
        if e.is_Add:
            return self._joined(self._ordered(e.args))
        if e.is_Mul or (e.is_Pow and e.exp.is_Number and e.exp < 0):
            return self._product(e)
        return self._power(e) if e.is_Pow else self._operation(e)

    def _named(self, e: Sym) -> str:
        if isinstance(e, Word):
            return self._word(e.name)
        name = e.base.name if e.is_Indexed else e.name
        at = [self(i) for i in e.indices] if e.is_Indexed else []
        meaning = self.names.meanings.get(name)
        if isinstance(meaning, Moment):
            return f"{self._element(meaning.name, at)}({self(meaning.time)})"
        return self._element(name, at)

    def _number(self, e: Sym) -> Typeset:
        if e.is_Number and e.is_extended_negative:
            return f"-{self(-e)}", SUM
        if e.is_Float or (e.is_Rational and _is_decimal(e)):
            written = mpmath.nstr(mpmath.mpf(e.evalf(17)), 15, min_fixed=-7, max_fixed=7)
            digits, _, exponent = written.partition("e")
            digits = digits.removesuffix(".0")
            return (
                (self.marks["exponent"].format(digits, int(exponent)), PRODUCT)
                if exponent
                else (digits, ATOM)
            )
        if e.is_Rational:
            return (str(e.p), ATOM) if e.q == 1 else self._fraction([sp.S(e.p)], [sp.S(e.q)])
        if e is sp.E:
            return self._call("exp", [sp.S.One]), ATOM
        word = {sp.oo: "inf", sp.zoo: "inf", sp.pi: "pi"}.get(e)
        return self.marks[word] if word else self._word(str(e).lower()), ATOM

    def _ordered(self, terms: Sequence[Sym]) -> list[Sym]:
        def rank(term: Sym) -> int:
            names = (self.names.meanings.get(s.name, s).name for s in term.atoms(sp.Symbol))
            own = (s.name for s in term.atoms(sp.Symbol))
            return max((self.names.ranks.get(name, 0) for name in (*names, *own)), default=0)

        def kind(term: Sym) -> int:
            if products := term.atoms(sp.MatMul):  # of scalars made from matrices, quadratic ones lead
                return -max(len(product.args) for product in products)
            kinds = (
                self.names.kinds.get(self.names.meanings.get(s.name, s).name, 0)
                for s in term.atoms(sp.Symbol)
            )
            return max(kinds, default=0) or 4 + term.is_number

        ordered = sorted(
            terms, key=lambda t: (rank(t), 0 if rank(t) else kind(t), self._key(t.as_coeff_Mul()[1]))
        )
        leaders = (t for t in ordered if not _is_negative(t) and rank(t) == rank(ordered[0]))
        first = next(leaders, ordered[0])
        return [first, *(term for term in ordered if term is not first)]

    def _key(self, e: Sym) -> list[str]:
        """It puts `x[2]` before `x[10]`."""
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", self._plain(e))]

    def _joined(self, terms: Sequence[Sym]) -> Typeset:
        first, *rest = (self(term, SUM) for term in terms)
        return first + "".join(f" - {t[1:]}" if t[0] == "-" else f" + {t}" for t in rest), SUM

    def _product(self, e: Sym) -> Typeset:
        number, rest = e.as_coeff_Mul(rational=False)
        above, below = [], []
        for factor in sorted(
            sp.Mul.make_args(rest), key=lambda f: (self._place(f), self._key(f.base if f.is_Pow else f))
        ):
            if factor.is_Pow and factor.exp.is_Number and factor.exp < 0:
                below.append(
                    factor.base if factor.exp == -1 else sp.Pow(factor.base, -factor.exp, evaluate=False)
                )
            else:
                above.append(factor)
        size = abs(number)
        top, bottom = (size.p, size.q) if size.is_Rational and not _is_decimal(size) else (size, 1)
        above = [sp.S(top)] * (top != 1 or not above) + above
        text, binds = self._fraction(above, [sp.S(bottom)] * (bottom != 1) + below)
        if number.is_extended_negative:
            return "-" + (text if binds >= PRODUCT else self.marks["group"].format(text)), SUM
        return text, binds

    def _place(self, factor: Sym) -> int:
        """Constants lead a product, then costates; sums and derivatives end it."""
        base = factor.base if factor.is_Pow else factor
        if base.is_number:
            return 0
        if not (base.is_Symbol or base.is_Indexed):
            return 6 if isinstance(base, sp.Sum | sp.Product | Extreme | Partial) else 5 if base.is_Add else 4
        name = base.base.name if base.is_Indexed else base.name
        meaning = self.names.meanings.get(name)
        if isinstance(meaning, Slope):
            return 7
        return 1 if name in self.names.params else 2 if (meaning or base).name in self.names.ranks else 3

    def _factors(self, factors: Sequence[Sym]) -> str:
        return self.marks["times"].join(self(factor, PRODUCT) for factor in factors)

    def _fraction(self, above: Sequence[Sym], below: Sequence[Sym]) -> Typeset:
        if not below:
            return self._factors(above), PRODUCT
        bottom = self(below[0], POWER) if len(below) == 1 else f"({self._factors(below)})"
        return f"{self._factors(above)}/{bottom}", PRODUCT

    def _power(self, e: Sym) -> Typeset:
        if e.exp is sp.S.Half:
            return self._call("sqrt", [e.base]), ATOM
        return f"{self(e.base, ATOM)}^{self(e.exp, ATOM)}", POWER

    def _logic(self, e: Sym) -> Typeset:
        if isinstance(e, sp.Not):
            return self.marks["not"].format(self(e.args[0], RELATION)), NOT
        if isinstance(e, sp.And | sp.Or):
            word, binds = ("and", AND) if isinstance(e, sp.And) else ("or", OR)
            return self.marks[word].join(sorted(self(arg, binds) for arg in e.args)), binds
        if e.lhs.is_number and not e.rhs.is_number:
            e = e.reversed
        return f"{self(e.lhs, SUM)} {self.marks[e.rel_op]} {self(e.rhs, SUM)}", RELATION

    def _matrix_algebra(self, e: Sym) -> Typeset:
        if isinstance(e, sp.MatAdd):
            return self._joined(e.args)
        if isinstance(e, sp.MatMul):
            scalar = sp.Mul(*(arg for arg in e.args if not arg.is_Matrix))
            sign, scalar = ("-", -scalar) if _is_negative(scalar) else ("", scalar)
            factors = [scalar] * (scalar != 1) + [arg for arg in e.args if arg.is_Matrix]
            return sign + self.marks["matrix times"].join(self(f, PRODUCT) for f in factors), PRODUCT
        if isinstance(e, sp.Trace):
            return (self(e.arg), PRODUCT) if e.arg.shape == (1, 1) else (self._call("trace", e.args), ATOM)
        mark = "transpose" if isinstance(e, sp.Transpose) else "inverse"
        return self.marks[mark].format(self(e.arg, ATOM)), POWER

    def _operation(self, e: Sym) -> Typeset:
        if isinstance(e, Where):
            return self._where(e)
        if isinstance(e, Partial) and e.args[0].is_Symbol:
            return self._derivative(self(e.args[0]), [self(v) for v in e.args[1:]]), PRODUCT
        if isinstance(e, Partial):
            operator = self._derivative("", [self(v) for v in e.args[1:]])
            return operator + self.marks["operand"].format(self(e.args[0])), ATOM
        if isinstance(e, Extreme):
            return self._reduction("min" if e.args[0] < 0 else "max", e.args[1], e.args[2:], None)
        if isinstance(e, sp.Sum | sp.Product):
            term, test = e.function, None
            if isinstance(e, sp.Sum) and isinstance(term, Where) and term.args[2] == 0:
                test, term = term.args[:2]
            return self._reduction("sum" if isinstance(e, sp.Sum) else "prod", term, e.limits[::-1], test)
        name = "δ" if isinstance(e, sp.KroneckerDelta) else _FUNCTIONS.get(type(e), type(e).__name__)
        return self._call(name, e.args), ATOM

    def _template(self, e: Notation) -> str:
        return e.text

    def _word(self, name: str) -> str:
        return name

    def _element(self, name: str, at: Sequence[str]) -> str:
        return f"{name}[{', '.join(at)}]" if at else name

    def _call(self, name: str, args: Sequence[Sym]) -> str:
        return f"{name}({', '.join(map(self, args))})"

    def _matrix(self, rows: list[list[str]]) -> str:
        lines = [row[0] if len(row) == 1 else f"[{', '.join(row)}]" for row in rows]
        return lines[0] if len(rows) == len(rows[0]) == 1 else f"[{', '.join(lines)}]"

    def _where(self, e: Sym) -> Typeset:
        test, then, otherwise = e.args
        return f"{self(then, OR)} if {self(test, OR)} else {self(otherwise)}", CHOICE

    def _derivative(self, top: str, variables: list[str]) -> str:
        below = f"{variables[0]}²" if variables[1:] == variables[:1] else "∂".join(variables)
        return f"∂{'²' * (len(variables) - 1)}{top}/∂{below}"

    def _reduction(self, name: str, term: Sym, limits: Sequence[Range], test: Sym | None) -> Typeset:
        only = "" if test is None else f" if {self(test)}"
        return f"{name}({self(term, OR)} for {self.ranges(limits)}{only})", ATOM


def _is_decimal(number: Sym) -> bool:
    """Whether it reads better as 0.3 or 1.2e9 than as a fraction."""
    ends = 10**30 % number.q == 0
    return bool((ends and (number.q % 5 == 0 or number.q > 64)) or abs(number.p) * number.q > 10**9)


def _is_negative(term: Sym) -> bool:
    return bool(term.as_coeff_Mul(rational=False)[0].is_extended_negative)
