"""Taking apart expressions of whole paths.

A functional's last argument is what it is taken of. `at` has its time first, and `risk_sensitive` its
theta. `kl` has the noise's symbol, and stands inside `total`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import FUNCTIONALS, Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, gathered, get, rebuild, substitute, symbol
from ocdsl.model.model import Model

INSTANTS = frozenset({"initial", "final", "at"})


def functionals(*exprs: Expr) -> list[Expr]:
    """Inner ones first."""
    return [e for e in postorder(*exprs, children=lambda e: e.args if e.whole else ()) if e.op in FUNCTIONALS]


def bare(expr: Expr) -> list[Expr]:
    """The symbols that stand outside every functional."""
    reached = postorder(expr, children=lambda e: () if e.op in FUNCTIONALS else e.args)
    return [e for e in reached if e.op == "symbol"]


@dataclass(frozen=True)
class Lifted:
    """`symbol` stands for the functional `op` of `body`, which has the symbol's shape."""

    symbol: Expr
    op: str
    body: Expr  # it may hold the symbols of earlier functionals
    time: Expr | None  # of `at`


def lift(exprs: Sequence[Expr]) -> tuple[list[Expr], list[Lifted]]:
    """The expressions with a symbol for each functional of one path, and what those stand for."""
    done: dict[Expr, Expr] = {}
    found: list[Lifted] = []
    for e in postorder(*exprs, children=lambda e: e.args if e.whole else ()):
        args = [done[arg] for arg in e.args] if e.whole else list(e.args)
        if e.op in INSTANTS or e.op in ("integral", "total", "average"):
            body = gathered(e.free, args[-1])
            stand_in = symbol(f"{e.op} {len(found)}", "auxiliary", body.shape)
            found.append(Lifted(stand_in, e.op, body, args[0] if e.op == "at" else None))
            done[e] = get(stand_in, *(i + (1 - i.data.first) for i in e.free))
        else:
            done[e] = rebuild(e, args)
    return [done[e] for e in exprs], found


@dataclass(frozen=True)
class Cost:
    """An objective as a sum of the usual parts, each with its functional taken off. Absent parts are ZERO."""

    running: Expr  # of `integral` or `total`
    average: Expr
    initial: Expr
    terminal: Expr
    waypoints: Mapping[Expr, Expr]  # by time
    constant: Expr  # of params and variables
    rest: Expr  # what is none of these, functionals and all: a variance, a product of integrals


_Key = tuple[str, Expr | None]
_CONSTANT: _Key = ("constant", None)
_REST: _Key = ("rest", None)


def split(value: Expr) -> Cost:
    """However the user has grouped the terms, and wherever they have put constant factors."""
    parts: dict[Expr, dict[_Key, Expr]] = {}
    for e in postorder(value, children=_linear_arguments):
        if linear := _linear_arguments(e):
            keys = {key: None for arg in linear for key in parts[arg]}
            parts[e] = {
                key: rebuild(e, [parts[a].get(key, ZERO) if a in linear else a for a in e.args])
                for key in keys
            }
        else:
            parts[e] = dict([_part(e)])
    found = parts[value]
    return Cost(
        running=found.get(("integral", None), found.get(("total", None), ZERO)),
        average=found.get(("average", None), ZERO),
        initial=found.get(("initial", None), ZERO),
        terminal=found.get(("final", None), ZERO),
        waypoints={time: part for (_, time), part in found.items() if time is not None},
        constant=found.get(_CONSTANT, ZERO),
        rest=found.get(_REST, ZERO),
    )


def _linear_arguments(e: Expr) -> Sequence[Expr]:
    """The arguments that `e` is jointly linear in, if all its functionals are within them."""
    if not e.whole:
        return ()
    if e.op in ("add", "neg", "sum", "stack"):
        return e.args
    if e.op == "where" and not e.args[0].whole and e.args[0] not in e.args[1:]:
        return e.args[1:]
    whole = [arg for arg in e.args if arg.whole]
    if len(whole) == 1 and (e.op == "mul" or (e.op in ("div", "get") and e.args[0].whole)):
        return whole
    return ()


def _part(e: Expr) -> tuple[_Key, Expr]:
    if not e.whole:
        return _CONSTANT, e
    found = [f for f in functionals(e) if f.op != "kl"]
    keys = {(f.op, f.args[0] if f.op == "at" else None) for f in found}
    nested = any(inner.op != "kl" for f in found for inner in functionals(f.args[-1]))
    if len(keys) == 1 and not nested:
        (key,) = keys
        if key[0] in INSTANTS or (e.op in ("integral", "total", "average")):
            return key, substitute(e, {f: f.args[-1] for f in found})
    return _REST, e


def discounted(model: Model, cost: Expr) -> tuple[Expr, Expr] | None:
    """`(rho, plain)` such that `cost` is `exp(-rho*t) * plain`, if it has a factor of that kind."""
    t = model.time.symbol
    found: dict[Expr, tuple[Expr, Expr]] = {}

    def children(e: Expr) -> Sequence[Expr]:
        return e.args if t in e.symbols and e.op in _CARRY_FACTORS else ()

    for e in postorder(cost, children=children):
        if children(e):
            found[e] = _CARRY_FACTORS[e.op](model, e, [found[arg] for arg in e.args]) or (ZERO, e)
        else:
            found[e] = _decay(e, t) or (ZERO, e)
    rate, plain = found[cost]
    return (rate, plain) if rate is not ZERO and not rate.free else None


def _decay(e: Expr, t: Expr) -> tuple[Expr, Expr] | None:
    if t not in e.symbols or e.op not in ("exp", "pow") or degree(e.args[-1], [t]) != 1:
        return None
    slope = partial(e.args[-1], t) * (ONE if e.op == "exp" else apply("log", e.args[0]))
    return (-slope, substitute(e, {t: ZERO})) if slope.constant and not slope.free else None


_Factored = list[tuple[Expr, Expr]]


def _shared_factor(model: Model, e: Expr, args: _Factored) -> tuple[Expr, Expr] | None:
    """Of a sum or a choice: the one discount that every part has."""
    fixed = {"where": slice(0, 1), "get": slice(1, None)}.get(e.op, slice(0))
    new = [plain for _, plain in args]
    new[fixed] = e.args[fixed]
    parts = list(args)
    del parts[fixed]
    rates = [rate for rate, plain in parts if plain is not ZERO]
    if not rates or not np.allclose([model.value(r) for r in rates], model.value(rates[0]), 1e-14, 0):
        return None
    return rates[0], rebuild(e, new)


def _multiplied_factor(model: Model, e: Expr, args: _Factored) -> tuple[Expr, Expr]:
    (a, left), (b, right) = args
    return (a + b if e.op == "mul" else a - b), rebuild(e, [left, right])


_CARRY_FACTORS: dict[str, Callable[[Model, Expr, _Factored], tuple[Expr, Expr] | None]] = {
    **dict.fromkeys(("add", "neg", "sum", "where", "get", "stack", "tabulate"), _shared_factor),
    **dict.fromkeys(("mul", "div"), _multiplied_factor),
}
