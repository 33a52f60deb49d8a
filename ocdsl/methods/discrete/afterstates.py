"""What a step's noise sees of the state and the control. Pairs that agree on that share their transitions.

In an inventory it is the stock after ordering, so the work falls by the number of controls.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ocdsl.methods.discrete.stage import Stage
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, gathered, rebuild, substitute_all, where

_LEAST_OUTCOMES, _MOST_KEYS = 6, 24  # with fewer outcomes, a look-up costs as much as it saves


@dataclass(frozen=True, eq=False)
class Halves:
    before: list[
        Expr
    ]  # of PAIR: the cost that is sure, inf if the pair is not allowed; whether it stops; the keys
    after: Stage  # with only the costs that depend on the noise


@lru_cache(maxsize=8)
def halves(stage: Stage) -> Halves | None:
    model = stage.model
    if stage.outcomes.size < _LEAST_OUTCOMES or stage.controls.size == 1:
        return None
    parts = [(_parted(term.running), _parted(term.average)) for term in stage.terms]
    terms = [replace(t, running=a[1], average=b[1]) for t, (a, b) in zip(stage.terms, parts, strict=True)]
    seen = [
        *(state.dynamics[0].rate for state in model.states),
        *(argument for noise in model.noises for argument in noise.law.arguments),
        *(test for test in stage.acts if test.mentions("noise")),
        *(part for term in terms for part in (term.running, term.average)),
    ]
    frontier = list(_frontier(seen))
    if any(e.free and e.shape for e in frontier):
        return None
    keys = [gathered(e.free, e) for e in frontier]
    if sum(key.size for key in keys) > _MOST_KEYS:
        return None
    allowed = combine("and", [ONE, *(test for test in stage.acts if not test.mentions("noise"))])
    going = where(allowed, apply("add", ZERO, *(part[0] for pair in parts for part in pair)), INF)
    ending = apply("add", stage.required.terminal, *(term.terminal for term in stage.terms))
    stops = model.stop.condition if model.stop else ZERO
    cost = where(apply("eq", stage.entry, 0), where(stops, ending, going), INF)
    columns = [cost, stops, *(entry + 0.0 for key in keys for entry in entries(key))]
    return Halves(substitute_all(columns, stage.point), replace(stage, terms=terms))


def _moves(expr: Expr) -> bool:
    return expr.mentions("state", "control")


def _parted(cost: Expr) -> tuple[Expr, Expr]:
    """What is sure and what is not, through sums and fixed factors."""

    def linear(e: Expr) -> list[Expr]:
        varying = [arg for arg in e.args if _moves(arg) or arg.mentions("noise")]
        scaled = len(varying) == 1 and (e.op == "mul" or (e.op == "div" and varying[0] is e.args[0]))
        return (
            []
            if not e.mentions("noise")
            else list(e.args)
            if e.op in ("add", "neg", "sum")
            else varying * scaled
        )

    parts: dict[Expr, tuple[Expr, ...]] = {}
    for e in postorder(cost, children=linear):
        if inner := linear(e):
            parts[e] = tuple(rebuild(e, [parts[a][k] if a in inner else a for a in e.args]) for k in (0, 1))
        else:
            parts[e] = (ZERO, e) if e.mentions("noise") else (e, ZERO)
    return parts[cost][0], parts[cost][1]


def _frontier(exprs: list[Expr]) -> Iterator[Expr]:
    """The largest parts that hold a state or a control, and no noise. Those of one sum count together."""

    def below(e: Expr) -> list[Expr]:
        if not e.mentions("noise"):
            return []
        if e.op != "add":
            return list(e.args)
        sure, noisy, pending = [], [], [(e, ONE)]
        while pending:
            term, sign = pending.pop()
            if not term.mentions("noise"):
                sure += [sign * term] * _moves(term)
            elif term.op in ("add", "neg"):
                pending += [(arg, -sign if term.op == "neg" else sign) for arg in term.args]
            else:
                noisy.append(term)
        return [apply("add", ZERO, *sure), *noisy]

    return (e for e in postorder(*exprs, children=below) if _moves(e) and not e.mentions("noise"))
