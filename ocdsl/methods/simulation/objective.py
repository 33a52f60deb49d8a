"""Each path's share in an objective's terms: the mean is the term, and the spread gives its error."""

import numpy as np

from ocdsl.methods.closed_loop import risk_shares
from ocdsl.model.arrays import entries
from ocdsl.model.calculus import along
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size, unflatten
from ocdsl.model.functionals import functionals, lift
from ocdsl.model.graph import ZERO, apply, gathered, get, substitute, symbol
from ocdsl.model.model import Model

_OF_MANY = ("variance", "risk_sensitive")


class Terms:
    """`quantities` are what each path has to measure."""

    def __init__(self, model: Model) -> None:
        terms = model.objective.terms if model.objective else ()
        self._model, self.labels = model, list(dict.fromkeys(term.label for term in terms))
        values = [apply("add", *(t.value for t in terms if t.label == label)) for label in self.labels]
        pooled = [value for value in values if any(f.op in _OF_MANY for f in functionals(value))]
        formulas, lifted = lift(pooled)
        plain = {v: symbol(f"plain {k}", "auxiliary") for k, v in enumerate(values) if v not in pooled}
        self._formulas = [(plain | dict(zip(pooled, formulas, strict=True)))[value] for value in values]
        self._symbols = [*plain.values(), *(f.symbol for f in lifted)]
        meanings: dict[Expr, Expr] = {}
        for f in lifted:
            meanings[f.symbol] = apply(f.op, *([f.time] if f.time else []), substitute(f.body, meanings))
        self.quantities = [*plain, *(entry for whole in meanings.values() for entry in entries(whole))]
        assert len(self.quantities) == size(self._symbols)

    def shares(self, measured: Array) -> Array:
        """By path and term, from the quantities of each path."""
        shares = np.empty((len(measured), len(self.labels)))
        for k, formula in enumerate(self._formulas):
            shares[:, k] = self._share(formula, measured)
        return shares

    def costs(self, measured: Array) -> Array:
        """What each path costs by itself: a risk is that of its own cost, and a variance is nothing."""
        total = apply("add", ZERO, *self._formulas)
        own = {f: ZERO if f.op == "variance" else f.args[-1] for f in functionals(total) if f.op in _OF_MANY}
        at = self._model.at(unflatten(self._symbols, measured))
        return np.broadcast_to(at(substitute(total, own)), len(measured))

    def _share(self, formula: Expr, measured: Array) -> Array:
        """A figure of all the paths gets its value, and each path's pull on it counts to first order."""
        at, figures, pulls = self._model.at(unflatten(self._symbols, measured)), {}, {}
        for k, f in enumerate(f for f in functionals(formula) if f.op in _OF_MANY):
            costs = at(gathered(f.free, f.args[-1]))
            if f.op == "variance":
                parts = (costs - costs.mean(axis=0)) ** 2 * (len(costs) / max(len(costs) - 1, 1))
            else:
                thetas = at(gathered(f.free, f.args[0])).reshape(len(costs), -1)[0]
                columns = zip(thetas, costs.reshape(len(costs), -1).T, strict=True)
                parts = np.column_stack([risk_shares(*column) for column in columns]).reshape(costs.shape)
            figure, pull = (
                symbol(f"{name} {k}", "auxiliary", costs.shape[1:]) for name in ("figure", "pull")
            )
            at.bind(figure, parts.mean(axis=0))
            at.bind(pull, parts - parts.mean(axis=0))
            figures[f], pulls[figure] = get(figure, *(i + (1 - i.data.first) for i in f.free)), pull
        if not figures:
            return at(formula)
        formula = substitute(formula, figures)
        change = np.nan_to_num(at(along(formula, pulls)))
        return np.asarray(at(formula) + change - change.mean())
