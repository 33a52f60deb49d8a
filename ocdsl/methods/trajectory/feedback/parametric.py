"""One Formulation for many values of some params, each of which becomes a variable that its bounds fix."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from ocdsl.methods.trajectory.branches import selectors
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import substitute, symbol
from ocdsl.model.model import Model, Quantity, Set
from ocdsl.results.solution import Solution

_MOST_ENTRIES = 500  # of a param that becomes a variable


class Revaluable(Formulation):
    def revalued(self, model: Model) -> Self:
        """For a model that differs only in the values of params that stand in bounds and starts."""
        other = copy(self)
        other.model = model
        other._set_bounds()
        return other


class Parametric:
    """Formulates anew only when a param changes that decides a size, an index, a time or a branch."""

    def __init__(self) -> None:
        self._key: Hashable = None

    def opened(self, model: Model, varied: Collection[str]) -> tuple[Model, bool]:
        """With those params, and those that follow them, as variables; and whether its form is new."""
        changing = _following(model, varied)
        used = {s for e in _formulas(model) for s in e.symbols}
        deciding = set(_deciding(model))
        values = model.param_values
        free = [
            p.symbol
            for p in model.params
            if p.symbol in (changing & used) - deciding
            and p.value.size <= _MOST_ENTRIES
            and np.isfinite(p.value).all()
        ]
        built_in = sorted((s.name, values[s].tobytes()) for s in (used | deciding) - {*free} if s in values)
        key = (tuple(free), tuple(built_in), _form(model))
        if new := key != self._key:
            self._key, self._template, self._names = key, _with_variables(model, free), {s.name for s in free}
        return replace(self._template, params=model.params), new

    def closed(self, solution: Solution) -> Solution:
        """Without those variables."""
        return replace(
            solution, variables={k: v for k, v in solution.variables.items() if k not in self._names}
        )


def _following(model: Model, varied: Collection[str]) -> set[Expr]:
    found = {p.symbol for p in model.params if p.symbol.name in varied}
    while more := {p.symbol for p in model.params if p.definition.symbols & found} - found:
        found |= more
    return found


def _formulas(model: Model) -> list[Expr]:
    """All that a Formulation compiles."""
    starts = [s.start for s in model.states if isinstance(s.start, Expr) and not s.start.constant]
    return [*model.expressions, *starts]


def _times(model: Model) -> list[Expr]:
    return [model.time.start, model.time.end, *(phase.end for phase in model.phases)]


def _deciding(model: Model) -> Iterator[Expr]:
    """The symbols whose values shape the program, beyond the numbers in it."""
    parts = _times(model)
    for e in postorder(*_formulas(model)):
        if e.op in ("inv", "det"):
            parts.append(e)
        elif e.op == "interp":
            parts += e.args[len(e.data) :]
        elif e.op in ("get", "pow"):
            parts += [arg for arg in e.args[1:] if e.op == "get" or arg.constant]
        elif e.op in ("at", "where"):
            parts += [arg for arg in e.args[:1] if e.op == "at" or arg.constant]
        elif e.op in ("lt", "le", "eq", "ne") and e.constant:
            parts.append(e)
    parts += [
        e for e in selectors(_formulas(model), kinks=True) if not e.mentions("state", "control", "variable")
    ]
    return (s for part in parts for s in part.symbols)


def _form(model: Model) -> Hashable:
    """Equal for two builds of a file unless a param has set a size or an index, which leaves no symbol."""
    quantities = (*model.states, *model.controls, *model.variables)
    roots = [*_formulas(model), *_times(model), *(q.symbol for q in quantities)]
    roots += [end for q in quantities for end in (q.set.lower, q.set.upper)]
    roots += [state.start for state in model.states if isinstance(state.start, Expr)]
    number: dict[Expr, int] = {}
    nodes = []
    for e in postorder(*roots, children=lambda e: (*e.bound, *e.args)):
        number[e] = len(number)
        nodes.append((e.op, _content(e), e.shape, *(number[a] for a in (*e.bound, *e.args))))
    return tuple(nodes), tuple(number[root] for root in roots)


def _content(e: Expr) -> Hashable:
    """Without the serial numbers of indices and of slacks."""
    if e.op == "symbol":
        return e.name.partition("⟨")[0], e.data.kind
    if e.op == "table":
        return bytes(e.data.values.tobytes())
    content: Hashable = e.data[1:] if e.op == "index" else None if e.bound else e.data
    return content


def _with_variables(model: Model, params: list[Expr]) -> Model:
    new: Mapping[Expr, Expr] = {s: symbol(s.name, "variable", s.shape) for s in params}
    assert model.objective is not None

    def put(e: Expr) -> Expr:
        return substitute(e, new) if e.symbols & new.keys() else e

    states = tuple(
        replace(
            state,
            dynamics=tuple(replace(d, rate=put(d.rate)) for d in state.dynamics),
            start=put(state.start)
            if isinstance(state.start, Expr) and not state.start.constant
            else state.start,
        )
        for state in model.states
    )
    spans = {p.symbol: p.span for p in model.params}
    terms = tuple(replace(term, value=put(term.value)) for term in model.objective.terms)
    return replace(
        model,
        states=states,
        variables=(*model.variables, *(Quantity(new[s], Set(s, s, spans[s]), spans[s]) for s in params)),
        phases=tuple(replace(p, jumps={x: put(e) for x, e in p.jumps.items()}) for p in model.phases),
        constraints=tuple(replace(c, condition=put(c.condition)) for c in model.constraints),
        objective=replace(model.objective, value=put(model.objective.value), terms=terms),
    )
