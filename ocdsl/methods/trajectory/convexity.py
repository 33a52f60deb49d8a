"""Proving a problem convex by composition rules, as in the disciplined convex programming of Grant and Boyd.

Whatever no rule covers counts as not convex.
"""

from collections.abc import Iterable
from enum import Flag, auto

import numpy as np

from ocdsl.model.calculus import degree, derivative
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import Jacobian
from ocdsl.model.functionals import lift
from ocdsl.model.graph import combine, gathered, substitute_all
from ocdsl.model.model import Model


class Fact(Flag):
    """What holds for every element of an expression, everywhere within the bounds."""

    NONE = 0
    CONVEX = auto()
    CONCAVE = auto()
    POSITIVE = auto()  # or zero
    NEGATIVE = auto()  # or zero
    AFFINE = CONVEX | CONCAVE
    SIGNS = POSITIVE | NEGATIVE


_OPPOSITES = {
    Fact.CONVEX: Fact.CONCAVE,
    Fact.CONCAVE: Fact.CONVEX,
    Fact.POSITIVE: Fact.NEGATIVE,
    Fact.NEGATIVE: Fact.POSITIVE,
}
_SUMS = ("add", "sum", "stack", "tabulate")


def is_convex(model: Model) -> bool:
    """Whether times are fixed, dynamics and equations affine, and the cost and the inequalities convex."""
    assert model.objective is not None
    quantities = (*model.states, *model.controls, *model.variables)
    symbols = {quantity.symbol for quantity in quantities}
    times = [model.time.start, model.time.end, *(phase.end for phase in model.phases)]
    if model.stop or not all(time.constant for time in times) or not all(q.set.real for q in quantities):
        return False
    laws = [dynamics.rate for state in model.states for dynamics in state.dynamics]
    laws += [state.start for state in model.states if isinstance(state.start, Expr)]
    laws += [value for phase in model.phases for value in phase.jumps.values()]
    if any(law.whole or degree(law, symbols) > 1 for law in laws):
        return False

    needs = [(model.objective.value, Fact.CONCAVE if model.objective.maximize else Fact.CONVEX)]
    for relation in (r for constraint in model.constraints for r in relations(constraint.condition)):
        if relation.test.constant:
            continue
        if (
            relation.test.op not in ("lt", "le", "eq")
            or relation.guard.whole
            or relation.guard.symbols & symbols
        ):
            return False
        needs.append((relation.residual, Fact.AFFINE if relation.test.op == "eq" else Fact.CONVEX))
    plain, lifted = lift([expr for expr, _ in needs])
    alike = {(f.op, f.body, f.time): f.symbol for f in lifted}  # each use of a vector is lifted by itself
    plain = substitute_all(plain, {f.symbol: alike[f.op, f.body, f.time] for f in lifted})
    prover = _Prover(model)
    for functional in lifted:
        if functional.time is not None and not functional.time.constant:
            return False
        prover.declare(functional.symbol, prover.facts(functional.body))
    return all(need in prover.facts(expr) for expr, (_, need) in zip(plain, needs, strict=True))


class _Prover:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._moving: set[Expr] = set()
        time = model.time
        self._known = {time.symbol: Fact.AFFINE | _signs(model.value(time.start), model.value(time.end))}
        for q in (*model.states, *model.controls, *model.variables):
            self.declare(q.symbol, Fact.AFFINE | _signs(model.value(q.set.lower), model.value(q.set.upper)))

    def declare(self, symbol: Expr, facts: Fact) -> None:
        self._moving.add(symbol)
        self._known[symbol] = facts

    def facts(self, root: Expr) -> Fact:
        known = self._known
        for e in postorder(root, children=lambda e: () if e.constant or e in known else e.args):
            if e.constant:
                known[e] = Fact.AFFINE | _signs(*[self._values(e)] * 2)
            elif e not in known:
                known[e] = self._composed(e) if self._moves(e) else self._composed(e) | Fact.AFFINE
                if not known[e] & Fact.AFFINE and e.op in ("add", "sum"):
                    known[e] |= self._with_cross_terms(e)
        return known[root]

    def _moves(self, e: Expr) -> bool:
        return not self._moving.isdisjoint(e.symbols)

    def _values(self, constant: Expr) -> Array:
        return self._model.value(gathered(constant.free, constant) if not constant.shape else constant)

    def _composed(self, e: Expr) -> Fact:
        of = [self._known[arg] for arg in e.args]
        match e.op:
            case op if op in _SUMS:
                return _common(of)
            case "get" if not any(map(self._moves, e.args[1:])):
                return of[0]
            case "where" if not self._moves(e.args[0]):
                return _common(of[1:])
            case "neg":
                return _negated(of[0])
            case "mul" if e.args[0] is e.args[1]:
                return _even(of[0])
            case "mul":
                return self._product(e, *of)
            case "div":
                return self._product(e, of[0], _power(of[1], np.array(-1.0)) | of[1] & Fact.SIGNS)
            case "pow" if e.args[1].constant:
                return _power(of[0], self._values(e.args[1]))
            case "pow" if e.args[0].constant and Fact.POSITIVE in of[0]:
                return Fact.POSITIVE | (Fact.CONVEX if Fact.AFFINE in of[1] else Fact.NONE)
            case "abs" | "cosh":
                return _even(of[0])
            case "exp":
                return Fact.POSITIVE | of[0] & Fact.CONVEX
            case "log":
                return of[0] & Fact.CONCAVE
            case "sqrt":
                return Fact.POSITIVE | (Fact.CONVEX if self._is_squares(e.args[0]) else of[0] & Fact.CONCAVE)
            case "max" | "greatest":
                return _common(of) & ~Fact.CONCAVE | ~_common(~fact for fact in of) & Fact.POSITIVE
            case "min" | "least":
                return _common(of) & ~Fact.CONVEX | ~_common(~fact for fact in of) & Fact.NEGATIVE
        return Fact.NONE

    def _product(self, e: Expr, left: Fact, right: Fact) -> Fact:
        if all(map(self._moves, e.args)):
            return _scaled(left, right) & Fact.SIGNS
        return _scaled(left, right) if self._moves(e.args[0]) else _scaled(right, left)

    def _is_squares(self, e: Expr) -> bool:
        """Whether it is a sum of squares of affine parts, so that its root is a norm."""
        if not self._moves(e):
            return Fact.POSITIVE in self._known[e]
        if e.op in ("add", "sum"):
            return all(map(self._is_squares, e.args))
        squared = e.op == "pow" and e.args[1].constant and bool((self._values(e.args[1]) == 2).all())
        return (squared or (e.op == "mul" and e.args[0] is e.args[1])) and Fact.AFFINE in self._known[
            e.args[0]
        ]

    def _with_cross_terms(self, e: Expr) -> Fact:
        """The curvature of a sum whose quadratic terms have one only when taken together."""
        if e.free:
            return Fact.NONE
        terms = e.args if e.op == "add" else (e,)
        quadratic = [term for term in terms if self._is_quadratic(term)]
        rest = _common(self._known[term] for term in terms if term not in quadratic)
        return rest & self._definiteness(combine("add", quadratic)) if quadratic and rest else Fact.NONE

    def _is_quadratic(self, e: Expr) -> bool:
        symbols = e.symbols & self._moving
        return all(Fact.AFFINE in self._known[s] for s in symbols) and degree(e, symbols) == 2

    def _definiteness(self, quadratic: Expr) -> Fact:
        symbols = list(quadratic.symbols & self._moving)
        second = Jacobian([derivative(quadratic, s) for s in symbols], symbols)
        if not all(block.constant for _, _, block in second.blocks):
            return Fact.NONE
        matrix = second(self._model.value)
        sizes = np.sqrt(abs(np.diag(matrix)))
        if not np.isfinite(matrix).all() or matrix[sizes == 0].any():
            return Fact.NONE
        sizes[sizes == 0] = 1  # a unit diagonal keeps the verdict free of the user's units
        values = np.linalg.eigvalsh(matrix / np.outer(sizes, sizes))
        rounding = 1e-14 * len(values)
        return _when(Fact.CONVEX, values[0] >= -rounding) | _when(Fact.CONCAVE, values[-1] <= rounding)


def _when(fact: Fact, holds: object) -> Fact:
    return fact if holds else Fact.NONE


def _signs(lower: Array, upper: Array) -> Fact:
    return _when(Fact.POSITIVE, (lower >= 0).all()) | _when(Fact.NEGATIVE, (upper <= 0).all())


def _common(facts: Iterable[Fact]) -> Fact:
    common = ~Fact.NONE
    for fact in facts:
        common &= fact
    return common


def _negated(facts: Fact) -> Fact:
    return Fact(sum(_OPPOSITES[fact].value for fact in facts))


def _scaled(facts: Fact, factor: Fact) -> Fact:
    """Times a factor that does not move."""
    by_sign = _when(facts, Fact.POSITIVE in factor) | _when(_negated(facts), Fact.NEGATIVE in factor)
    return by_sign | _when(Fact.AFFINE, Fact.AFFINE in facts)


def _even(facts: Fact) -> Fact:
    """Of a convex function that is least at zero."""
    enough = (Fact.AFFINE, Fact.CONVEX | Fact.POSITIVE, Fact.CONCAVE | Fact.NEGATIVE)
    return Fact.POSITIVE | _when(Fact.CONVEX, any(needed in facts for needed in enough))


def _power(base: Fact, exponents: Array) -> Fact:
    if ((exponents > 0) & (exponents % 2 == 0)).all():
        return _even(base)
    if ((exponents > 0) & (exponents < 1)).all():
        return Fact.POSITIVE | base & Fact.CONCAVE
    if Fact.POSITIVE not in base:
        return Fact.NONE
    rising, falling = (exponents >= 1).all(), (exponents < 0).all()
    convex = (rising and Fact.CONVEX in base) or (falling and Fact.CONCAVE in base)
    return Fact.POSITIVE | _when(Fact.CONVEX, convex)
