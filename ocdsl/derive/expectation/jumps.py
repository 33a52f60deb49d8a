"""A cost with its jumps rounded off. Quadrature nodes feel no slope from a jump, so a search needs this."""

from collections.abc import Callable

from ocdsl.derive.expectation.terms import inside, random
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import apply, rebuild, reduce, where

_WIDTH = 0.15  # in standard deviations of what is compared
_PARTIAL = ("sqrt", "log", "asin", "acos")
_LOGIC: dict[str, Callable[..., Expr]] = {
    "not": lambda _, a: 1 - a,
    "and": lambda _, a, b: a * b,
    "or": lambda _, a, b: a + b - a * b,
    "all": lambda over, a: reduce("product", over, a),
    "any": lambda over, a: 1 - reduce("product", over, 1 - a),
}


def softened(expr: Expr, variance: Callable[[Expr], Expr]) -> Expr:
    def sign(gap: Expr) -> Expr:
        return apply("tanh", gap / (_WIDTH * apply("sqrt", apply("abs", variance(gap)) + 1e-200)))

    done: dict[Expr, Expr] = {}
    for e in postorder(expr, children=inside):
        args, op = [done.get(arg, arg) for arg in e.args], e.op if random(e) else ""
        if op in ("lt", "le"):
            done[e] = (1 + sign(e.args[1] - e.args[0])) / 2
        elif op == "sign":
            done[e] = sign(e.args[0])
        elif op in _LOGIC:
            done[e] = _LOGIC[op](e.bound, *args)
        elif op == "where" and random(e.args[0]):
            test, a, b = args
            done[e] = b + test * (a - b) if _defined_everywhere(a - b) else where(e.args[0], a, b)
        else:
            done[e] = rebuild(e, args)
    return done[expr]


def _defined_everywhere(expr: Expr) -> bool:
    for e in filter(random, postorder(expr, children=inside)):
        whole_power = e.op == "pow" and isinstance(e.args[1].data, int) and e.args[1].data > 0
        if e.op in _PARTIAL or (e.op == "div" and random(e.args[1])) or (e.op == "pow" and not whole_power):
            return False
    return True
