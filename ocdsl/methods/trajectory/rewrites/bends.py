"""Recognising kinks."""

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import const, instances, opened

_BENDS = {"abs": 1, "max": 1, "greatest": 1, "min": -1, "least": -1}


class Kinked:
    """Contains every expression that holds a kink whose place depends on what is chosen."""

    def __init__(self) -> None:
        self._known: dict[Expr, bool] = {}

    def __contains__(self, expr: Expr) -> bool:
        for e in postorder(expr, children=lambda e: () if e in self._known or e.constant else e.args):
            if e not in self._known:
                self._known[e] = not e.constant and bool(bend(e) or any(self._known[a] for a in e.args))
        return self._known[expr]


def bend(e: Expr) -> int:
    """1 for a convex kink, -1 for a concave one, and 0 for anything else."""
    if e.op == "sqrt":
        return int(
            e.mentions("control") and not e.whole and not e.mentions("state", "time") and bool(components(e))
        )
    return _BENDS.get(e.op, 0) if e.whole or e.mentions("state", "control", "variable") else 0


def branches(kink: Expr) -> list[Expr]:
    """What it is the greatest of, or the least."""

    def alike(e: Expr) -> bool:
        return _BENDS.get(e.op) == _BENDS[kink.op]

    def parts(e: Expr) -> list[Expr]:
        return [] if not alike(e) else [e.args[0], -e.args[0]] if e.op == "abs" else _operands(e)

    return [e for e in postorder(kink, children=parts) if not alike(e)]


def components(root: Expr) -> list[Expr]:
    """Of the vector whose 2-norm this square root is; none if it is no norm."""
    found, pending = [], [root.args[0]]
    while pending:
        e = opened(pending.pop())
        if e.op in ("add", "sum"):
            pending += _operands(e)
        elif (e.op == "pow" and e.args[1] is const(2)) or (e.op == "mul" and e.args[0] is e.args[1]):
            found.append(e.args[0])
        else:
            return []
    return found


def _operands(e: Expr) -> list[Expr]:
    return instances(e.bound, e.args[0]) if e.bound else list(e.args)
