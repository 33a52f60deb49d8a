"""What a textbook writes and sympy does not. Each has a template for its arguments, in text and in LaTeX."""

import sympy as sp

from ocdsl.lowering.held import Held, Sym


class Notation(Held):
    """A template's `{0}` is the first argument, and `{rest}` is the others with commas between them."""

    text: str
    latex: str


class Rate(Notation):
    """The derivative of the first argument by time, the second."""

    text, latex = "{0}'", r"\frac{{d{0}}}{{d{1}}}"


class Optimal(Notation):
    text, latex = "{0}*", "{{{0}}}^{{*}}"


class Applied(Notation):
    """A function, and where it is taken."""

    text, latex = "{0}({rest})", r"{0}\left({rest}\right)"


class Before(Notation):
    text, latex = "{0}⁻", "{{{0}}}^{{-}}"


class After(Notation):
    text, latex = "{0}⁺", "{{{0}}}^{{+}}"


class Minimum(Notation):
    text, latex = "min_{{{rest}}} [{0}]", r"\min_{{{rest}}} \Bigl[{0}\Bigr]"


class ArgMin(Notation):
    text, latex = "argmin_{{{rest}}} [{0}]", r"\operatorname*{{arg\,min}}_{{{rest}}} \Bigl[{0}\Bigr]"


class Expectation(Notation):
    text, latex = "E_{{{rest}}} [{0}]", r"\mathbb{{E}}_{{{rest}}} \Bigl[{0}\Bigr]"


class Limit(Notation):
    """As time, the second argument, grows."""

    text, latex = "lim_{{{1}→∞}} [{0}]", r"\lim_{{{1} \to \infty}} \Bigl[{0}\Bigr]"


class Integral(Notation):
    """(term, time, start, end)"""

    text, latex = "integral({0} for {1} in [{2}, {3}])", r"\int_{{{2}}}^{{{3}}} \Bigl[{0}\Bigr] \, d{1}"


class Total(Notation):
    """(term, time, first, last)"""

    text, latex = "total({0} for {1} in {2}..{3})", r"\sum_{{{1}={2}}}^{{{3}}} \Bigl[{0}\Bigr]"


class Member(Notation):
    text, latex = "{0} in {1}", r"{0} \in {1}"


class Drawn(Notation):
    text, latex = "{0} ~ {1}", r"{0} \sim {1}"


class Interval(Notation):
    text, latex = "[{0}, {1}]", r"\left[{0}, {1}\right]"


class Integers(Notation):
    text, latex = "{0}..{1}", r"\{{{0}, \dots, {1}\}}"


class Choice(Notation):
    text, latex = "{{{all}}}", r"\left\{{{all}\right\}}"


class Root(Notation):
    text, latex = "sqrt({0})", r"\sqrt{{{0}}}"

    def standard(self, *args: Sym) -> Sym:
        return sp.sqrt(*args)


class Wrap(Notation):
    """An angle, within half a turn of zero."""

    text, latex = "wrap({0})", r"\operatorname{{wrap}}\left({0}\right)"

    def standard(self, *args: Sym) -> Sym:
        return sp.Mod(args[0] + sp.pi, 2 * sp.pi, evaluate=False) - sp.pi


class Row(Notation):
    text, latex = "[{all}]", r"\left({all}\right)"


class Partial(Held):
    """An unevaluated derivative: (term, *variables)."""


class Word(sp.Symbol):  # type: ignore[misc]
    """A name that is set upright and as it is: a distribution, a phase, a label of an enum."""


def equation(left: Sym, right: Sym) -> Sym:
    """Never evaluated. The right side may be an equation too, for `a = b = c`."""
    return sp.Basic.__new__(sp.Eq, sp.S(left), sp.S(right))
