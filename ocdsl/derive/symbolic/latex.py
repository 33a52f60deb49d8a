"""Expressions as LaTeX. A user's name never becomes a command, unless it spells a Greek letter."""

import re
from collections.abc import Sequence
from typing import ClassVar

import sympy as sp

from ocdsl.derive.symbolic.names import GREEK, Names, Slope
from ocdsl.derive.symbolic.notation import Notation
from ocdsl.derive.symbolic.text import ATOM, CHOICE, POWER, PRODUCT, Text, Typeset
from ocdsl.lowering.held import Extreme, Sym, Where
from ocdsl.lowering.sympy import Range

_COMMANDS = {c: f"\\{word} " for c, word in GREEK.items()} | {"_": r"\_", "ℋ": r"\mathcal{H}"}


class Latex(Text):
    marks: ClassVar[dict[str, str]] = Text.marks | {
        "group": r"\left({}\right)",
        "operand": r"\left[{}\right]",
        "times": r" \, ",
        "transpose": r"{{{}}}^{{\mathsf{{T}}}}",
        "inverse": "{{{}}}^{{-1}}",
        "and": r" \text{ and } ",
        "or": r" \text{ or } ",
        "not": r"\text{{not }} {}",
        "inf": r"\infty",
        "pi": r"\pi",
        "exponent": r"{} \times 10^{{{}}}",
        "range": r"{} = {}, \dots, {}",
        "<=": r"\le",
        ">=": r"\ge",
        "==": "=",
        "!=": r"\ne",
    }
    _BUILT_IN = frozenset("sin cos tan sinh cosh tanh exp log min max".split())
    _FENCED: ClassVar[dict[str, str]] = {
        "sqrt": r"\sqrt{{{}}}",
        "abs": r"{{\left|{}\right|}}",
        "floor": r"{{\left\lfloor {}\right\rfloor}}",
        "ceil": r"{{\left\lceil {}\right\rceil}}",
        "δ": r"\delta_{{{}}}",
    }

    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self._plain = Text(names)
        self._owners: dict[str, tuple[str, ...]] = {}

    def _template(self, e: Notation) -> str:
        return e.latex

    def _word(self, name: str) -> str:
        return rf"\mathrm{{{_escaped(name)}}}"

    def _element(self, name: str, at: Sequence[str]) -> str:
        meaning = self.names.meanings.get(name)
        if isinstance(meaning, Slope):
            own = len(at) - sum(axes for _, axes in meaning.variables)
            left = iter(at[own:])
            variables = [self._element(v, [next(left) for _ in range(axes)]) for v, axes in meaning.variables]
            return self._derivative(self._element(meaning.name, at[:own]), variables)
        text = subscripted(name, at)
        if self._owners.setdefault(text, (name, *at)) == (name, *at):
            return text
        # Two names, such as x1 and x_1, must not look alike.
        return rf"\mathtt{{{_escaped(name)}}}" + (f"_{{{','.join(at)}}}" if at else "")

    def _call(self, name: str, args: Sequence[Sym]) -> str:
        inside = ", ".join(map(self, args))
        if name in self._FENCED:
            return self._FENCED[name].format(inside)
        head = f"\\{name}" if name in self._BUILT_IN else rf"\operatorname{{{_escaped(name)}}}"
        return rf"{head}\left({inside}\right)"

    def _factors(self, factors: Sequence[Sym]) -> str:
        # A sum sign would take in the factors after it.
        *others, last = factors
        closed = [self(f, ATOM if isinstance(f, sp.Sum | sp.Product | Extreme) else PRODUCT) for f in others]
        return self.marks["times"].join([*closed, self(last, PRODUCT)])

    def _fraction(self, above: Sequence[Sym], below: Sequence[Sym]) -> Typeset:
        if not below:
            return self._factors(above), PRODUCT
        inside, beside = sp.sift(above, lambda factor: self._place(factor) < 6, binary=True)
        top, bottom = (self(f[0]) if len(f) == 1 else self._factors(f) for f in (inside or [sp.S.One], below))
        return rf"\frac{{{top}}}{{{bottom}}}" + (f" {self._factors(beside)}" if beside else ""), PRODUCT

    def _power(self, e: Sym) -> Typeset:
        if e.exp is sp.S.Half:
            return self._call("sqrt", [e.base]), ATOM
        base = self(e.base, ATOM)
        base = self.marks["group"].format(base) if base.startswith(r"\frac") else base
        return f"{{{base}}}^{{{self(e.exp)}}}", POWER

    def _matrix(self, rows: list[list[str]]) -> str:
        body = r" \\ ".join(" & ".join(row) for row in rows)
        return body if len(rows) == len(rows[0]) == 1 else rf"{{\begin{{bmatrix}} {body} \end{{bmatrix}}}}"

    def _where(self, e: Sym) -> Typeset:
        lines = []
        while isinstance(e, Where):
            lines.append(rf"{self(e.args[1])} & \text{{if }} {self(e.args[0])} \\ ")
            e = e.args[2]
        return rf"{{\begin{{cases}} {''.join(lines)}{self(e)} & \text{{otherwise}} \end{{cases}}}}", CHOICE

    def _derivative(self, top: str, variables: list[str]) -> str:
        if len(variables) == 1:
            return rf"\frac{{\partial {top}}}{{\partial {variables[0]}}}"
        a, b = variables
        below = rf"\partial {{{a}}}^{{2}}" if a == b else rf"\partial {a} \, \partial {b}"
        return rf"\frac{{\partial^{{2}} {top}}}{{{below}}}"

    def _reduction(self, name: str, term: Sym, limits: Sequence[Range], test: Sym | None) -> Typeset:
        below = [f"{self(k)}={first}" for k, first, _ in limits]
        below[-1] = below[-1] if test is None else rf"\substack{{{below[-1]} \\ {self(test)}}}"
        signs = " ".join(
            rf"\{name}_{{{low}}}^{{{last}}}" for low, (_, _, last) in zip(below, limits, strict=True)
        )
        return f"{signs} {self(term, PRODUCT)}", PRODUCT


def subscripted(name: str, at: Sequence[str]) -> str:
    """`theta`, `x1` and `p_x` as a book sets them; any other name as one upright word."""
    parts = re.fullmatch(r"([^\W\d_]+)(?:(\d+)|_([^\W_]+(?:_[^\W_]+)?))", name)
    head, below = (parts[1], [subscripted(parts[2] or parts[3], ())]) if parts else (name, [])
    return _letters(head) + (f"_{{{','.join([*below, *at])}}}" if below or at else "")


def _letters(word: str) -> str:
    if word in GREEK.values():
        return f"\\{word}"
    return _escaped(word).strip() if len(word) == 1 or word.isdigit() else rf"\mathrm{{{_escaped(word)}}}"


def _escaped(word: str) -> str:
    return "".join(_COMMANDS.get(c, c) for c in word)
