"""A cost with its jumps rounded off. Quadrature nodes feel no slope from a jump, so a search needs this."""

from collections.abc import Callable

from ocdsl.derive.expectation.terms import inside, random
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import apply, rebuild, reduce, where

_WIDTH = 0.15  # in standard deviations of what is compared
_PARTIAL = ("sqrt", "log", "asin", "acos")


def softened(expr: Expr, variance: Callable[[Expr], Expr]) -> Expr:
    def sign(gap: Expr) -> Expr:
        return apply("tanh", gap / (_WIDTH * apply("sqrt", apply("abs", variance(gap)) + 1e-200)))

    done: dict[Expr, Expr] = {}
    for e in postorder(expr, children=inside):
        args = [done.get(arg, arg) for arg in e.args]
        match e.op if random(e) else "", *args:
            case "lt" | "le", _, _:
                done[e] = (1 + sign(e.args[1] - e.args[0])) / 2
            case "sign", _:
                done[e] = sign(e.args[0])
            case "not", a:
                done[e] = 1 - a
            case "and", a, b:
                done[e] = a * b
            case "or", a, b:
                done[e] = a + b - a * b
            case "all", a:
                done[e] = reduce("product", e.bound, a)
            case "any", a:
                done[e] = 1 - reduce("product", e.bound, 1 - a)
            case "where", test, a, b if random(e.args[0]):
                done[e] = b + test * (a - b) if _defined_everywhere(a - b) else where(e.args[0], a, b)
            case _:
                done[e] = rebuild(e, args)
    return done[expr]


def _defined_everywhere(expr: Expr) -> bool:
    for e in filter(random, postorder(expr, children=inside)):
        whole_power = e.op == "pow" and isinstance(e.args[1].data, int) and e.args[1].data > 0
        if e.op in _PARTIAL or (e.op == "div" and random(e.args[1])) or (e.op == "pow" and not whole_power):
            return False
    return True
