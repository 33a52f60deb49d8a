"""A count that looks at one part's own state, such as the crowd where it stands, taken case by case."""

import numpy as np

from ocdsl.derive.factors.summands import Summand, summands
from ocdsl.derive.factors.tabulation import Tabulation
from ocdsl.model.expr import REDUCTIONS, Expr, postorder
from ocdsl.model.graph import apply, combine, get, index, reduce, substitute, table

_MOST_CASES = 10**4


def by_cases(item: Summand, tabulation: Tabulation) -> list[Summand]:
    """One summand for each value of that state; nothing if no sum over parts looks at one."""
    owners = tabulation.owners

    def state(e: Expr) -> bool:
        return (e.args[0] if e.op == "get" else e) in owners.symbols

    def below(*roots: Expr) -> list[Expr]:
        return list(postorder(*roots, children=lambda e: () if e.constant or state(e) else e.args))

    sums = [e for e in below(item.body) if e.op in REDUCTIONS and not owners.local(e.args[0])]
    anchors = [e for e in below(*sums) if state(e) and set(e.free) <= set(item.over)]
    if not anchors or not owners.local(apply("add", *anchors)):
        return []
    cases = np.unique(np.stack([tabulation.values(e, item.over).ravel() for e in anchors], axis=1), axis=0)
    if len(cases) > _MOST_CASES:
        return []
    k = index(1, len(cases))
    values = {e: get(table(column), k) for e, column in zip(anchors, cases.T, strict=True)}
    here = combine("and", [apply("eq", e, value) for e, value in values.items()])
    return summands(reduce("sum", [k, *item.over], item.scale * here * substitute(item.body, values)), owners)
