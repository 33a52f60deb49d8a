"""The result of `derive`: sections to read, and sympy objects to compute with."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic import layout
from ocdsl.derive.symbolic.algebra import unrolled
from ocdsl.derive.symbolic.latex import Latex
from ocdsl.derive.symbolic.notation import Partial, equation
from ocdsl.derive.symbolic.page import Formula, Section
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym, standard


class Derivation:
    """Each result is an attribute, such as `hamiltonian` or `costate_equations`; `results` lists them."""

    def __init__(
        self,
        scope: Scope,
        sections: Sequence[Section],
        results: Mapping[str, Any],
        forms: Sequence[str],
        refused: Mapping[str, Unfit],
    ) -> None:
        self._scope, self._sections, self._results = scope, sections, results
        self._usable: dict[str, Any] = {}
        self.forms = tuple(forms)
        self.results = tuple(results)
        self.refused = {form: f"line {why.span.line}: {why.reason}" for form, why in refused.items()}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._results:
            known = ", ".join(self.__dict__.get("results", ()))
            raise AttributeError(f"this derivation has no '{name}'; its results are: {known}")
        if name not in self._usable:
            self._usable[name] = _mapped(self._results[name], self._exported)
        return self._usable[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.results]

    def _exported(self, expr: Sym) -> Sym:
        if isinstance(expr, sp.Eq):
            return equation(*map(self._exported, expr.args))
        return standard(self._scope.lower.written_out(expr))

    @cached_property
    def symbols(self) -> dict[str, Sym]:
        """By name: the user's symbols, and those that the derivation introduces."""
        return {name: self._scope.lower.array(symbol) for name, symbol in self._scope.symbols.items()}

    @cached_property
    def values(self) -> dict[Sym, float]:
        """For `subs`: each param, or each element of one, and the entries of tables."""
        scope, found = self._scope, {}
        for name in (*self.symbols.values(), *scope.lower.data):
            if isinstance(name, sp.Basic) and (numbers := scope.numbers(name)) is not None:
                for at, value in np.ndenumerate(numbers):
                    found[name[tuple(k + 1 for k in at)] if at else name] = float(value)
        return found

    @cached_property
    def definitions(self) -> dict[Sym, Sym]:
        """What each name stands for, earlier ones first. Results keep only names that stand for very much."""
        return {
            name[tuple(k for k, _, _ in known.ranges)] if known.ranges else name: standard(known.value)
            for name, known in self._scope.lower.definitions.items()
        }

    def insert(self, expr: Sym, /, **functions: Sym) -> Sym:
        """Put in a formula for each of these symbols and for its derivatives, as in `insert(hjb, J=x**2)`.

        An equation becomes its left side minus its right, which is zero if the formulas solve it.
        """
        expr = unrolled(expr.lhs - expr.rhs if isinstance(expr, sp.Eq) else expr)
        given = {self.symbols[name]: unrolled(sp.S(formula)) for name, formula in functions.items()}
        for atom in expr.atoms(sp.Symbol, sp.Indexed):
            name = atom.base if atom.is_Indexed else atom
            function, by = self._scope.derivatives.get(name.name, (None, ()))
            if function and function.name in functions and name == self.symbols[name.name]:
                at = iter(getattr(atom, "indices", ()))
                places = [(self.symbols[v.name], tuple(next(at) for _ in v.shape)) for v in by]
                variables = [base[place] if place else base for base, place in places]
                given[atom] = _derivative(given[self.symbols[function.name]], *variables)
        return expr.xreplace(given).replace(Partial, _derivative)

    def text(self) -> str:
        return layout.text(self._sections, self._scope.text)

    def latex(self) -> str:
        """A fragment for a document that uses amsmath and amssymb."""
        return layout.latex(self._sections, Latex(self._scope.names))

    def markdown(self) -> str:
        return layout.markdown(self._sections, Latex(self._scope.names))

    def html(self) -> str:
        """A fragment, with MathML."""
        return layout.html(self._sections, Latex(self._scope.names))

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl derive --json` prints."""
        text, latex = self._scope.text, Latex(self._scope.names)
        sections = [
            {
                "title": section.title,
                "blocks": [
                    {
                        "kind": "formula" if isinstance(block, Formula) else "text",
                        **layout.both(block, text, latex),
                    }
                    for block in section.blocks
                ],
            }
            for section in self._sections
        ]
        results = {name: _mapped(value, text.statement) for name, value in self._results.items()}
        return {"forms": list(self.forms), "refused": self.refused, "sections": sections, "results": results}

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text()

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def _repr_latex_(self) -> str:
        return layout.gathered(self._sections, Latex(self._scope.names))


def _mapped(value: Any, change: Callable[[Sym], Any]) -> Any:
    if isinstance(value, dict):
        return {key if isinstance(key, str) else change(key): _mapped(v, change) for key, v in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def _derivative(expr: Sym, *variables: Sym) -> Sym:
    """By real variables, so that `Abs` has the derivative `sign`."""
    real = {s: sp.Dummy(real=True) for s in expr.atoms(sp.Symbol, sp.Indexed) | set(variables)}
    return expr.xreplace(real).diff(*(real[v] for v in variables)).xreplace({d: s for s, d in real.items()})
