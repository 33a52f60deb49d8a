"""The objective with each constraint joined to it by a multiplier, as the minimum principle needs it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.structure import Feature, Unfit
from ocdsl.derive.symbolic.minimizer import plain_bound
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.model.arrays import inner
from ocdsl.model.calculus import derivative
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import REDUCTIONS, Expr, postorder
from ocdsl.model.functionals import INSTANTS, functionals, lift
from ocdsl.model.graph import (
    ONE,
    SMALL,
    ZERO,
    apply,
    combine,
    get,
    indices,
    instances,
    reduce,
    substitute,
    where,
)
from ocdsl.model.model import Constraint, State
from ocdsl.model.rewrites import minimizing
from ocdsl_grammar.diagnostics import Span


@dataclass(frozen=True)
class Multiplier:
    """It belongs to `left <= right` or `left == right`, at each value of the relation's indices."""

    symbol: Expr  # its element at those indices
    relation: Relation
    phases: tuple[int, ...] | None

    @property
    def residual(self) -> Expr:
        left, right = self.relation.test.args
        return left - right

    @property
    def term(self) -> Expr:
        return reduce(
            "sum", self.relation.over, where(self.relation.guard, self.symbol * self.residual, ZERO)
        )


@dataclass(frozen=True)
class Accumulated:
    """An integral or a total, and its weight in H."""

    symbol: Expr
    body: Expr
    weight: Expr
    meaning: Expr | None  # of a weight that is not known until the problem is solved


class Lagrangian:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        model = scope.model
        objective = minimizing(model).objective
        assert objective is not None
        self.end = scope.new("stop", lambda: scope.names.fresh("t_stop")) if model.stop else model.time.end
        self.moments: dict[Expr, dict[Expr, Expr]] = {}  # by time: the substitution that takes things there
        self.along = list(self._along_path())
        self.once: list[Multiplier] = []
        self.integrals: list[Accumulated] = []
        self.value = self._join(objective.value, objective.span)  # G: of the states at moments, and integrals

    def at(self, time: Expr) -> dict[Expr, Expr]:
        if time not in self.moments:
            self.moments[time] = self.scope.frozen(time, self.scope.lower(time))
        return self.moments[time]

    def _along_path(self) -> Iterator[Multiplier]:
        scope = self.scope
        head = scope.letter("path multiplier", "μ", "η", "κ")
        bounds = [Constraint(c, False, None, s.span) for s in scope.model.states for c in _bounds(scope, s)]
        found = []
        for constraint in (*scope.model.constraints, *bounds):
            if not constraint.once:
                if constraint.condition.whole:
                    raise Unfit(
                        constraint.span, "a constraint along the path depends on another time as well"
                    )
                found += [(r, constraint) for r in _comparisons(constraint) if not _is_fixed_bound(r)]
        for k, (relation, constraint) in enumerate(found):
            yield self._multiplier(head, k, relation, constraint.phases)

    def _multiplier(
        self, head: Expr, k: int, relation: Relation, phases: tuple[int, ...] | None
    ) -> Multiplier:
        shifts = {i: max(0, 1 - i.data.first) for i in relation.over}
        symbol = self.scope.member(
            head, str(k + 1), tuple(i.data.last + shift for i, shift in shifts.items())
        )
        return Multiplier(get(symbol, *(i + shift for i, shift in shifts.items())), relation, phases)

    def _join(self, objective: Expr, where_: Span) -> Expr:
        scope, model = self.scope, self.scope.model
        once = [c for c in model.constraints if c.once]
        for expr, span in [(objective, where_), *((c.condition, c.span) for c in once)]:
            _admit_functionals(scope, expr, span)
        (value, *conditions), lifted = lift([_unrolled(e) for e in (objective, *(c.condition for c in once))])
        places: dict[Expr, Expr] = {}
        for f in lifted:
            if f.op in INSTANTS:
                time = f.time or (self.end if f.op == "final" else model.time.start)
                places[f.symbol] = substitute(f.body, self.at(time))
            else:
                places[f.symbol] = scope.new(f.body, lambda: scope.names.fresh("I1"), f.body.shape)
        found = [
            relation
            for c, condition in zip(once, conditions, strict=True)
            for relation in _comparisons(Constraint(substitute(condition, places), True, None, c.span))
        ]
        head = scope.letter("end multiplier", "ν", "η", "κ", "ω")
        self.once = [self._multiplier(head, k, r, None) for k, r in enumerate([*found, *self._at_end()])]
        value = apply("add", substitute(value, places), *(m.term for m in self.once))
        bodies = {places[f.symbol]: f.body for f in lifted if f.op not in INSTANTS}
        self.integrals = [self._accumulated(value, symbol, body) for symbol, body in bodies.items()]
        return value

    def _at_end(self) -> Iterator[Relation]:
        """What must hold at the end besides the user's own end constraints."""
        model = self.scope.model
        if model.stop:
            test = model.stop.condition
            if model.time.discrete or test.op not in ("lt", "le", "eq") or test.mentions("control"):
                raise Unfit(model.stop.span, "stopping is not the reaching of one surface in continuous time")
            if (
                model.phases
                or not model.time.end.constant
                or self.moments.keys() - {self.end, model.time.start}
            ):
                raise Unfit(model.stop.span, "the process may stop before a waypoint, a phase or a free end")
            yield Relation((), ONE, substitute(apply("eq", *test.args), self.at(self.end)))
        if model.time.discrete and not model.endless:
            for relation in (m.relation for m in self.along if not m.residual.mentions("control")):
                guard, test = (substitute(e, self.at(self.end)) for e in (relation.guard, relation.test))
                yield Relation(relation.over, guard, test)

    def _accumulated(self, value: Expr, symbol: Expr, body: Expr) -> Accumulated:
        weight = derivative(value, symbol)
        multipliers = {s for m in self.once for s in m.symbol.symbols}
        if all(s.constant or s in multipliers for s in weight.symbols):
            return Accumulated(symbol, body, weight, None)
        head = self.scope.letter("weight", "w", "κ")
        return Accumulated(symbol, body, self.scope.member(head, symbol.name, symbol.shape), weight)

    @property
    def running(self) -> Expr:
        return apply("add", ZERO, *(inner(each.weight, each.body) for each in self.integrals))


def _bounds(scope: Scope, state: State) -> Iterator[Expr]:
    """A state's finite bounds, as conditions."""
    if state.boundary:
        return
    for side, end in enumerate((state.set.lower, state.set.upper)):
        if np.isfinite(values := scope.model.value(end)).any():
            over = indices(state.shape)
            x, limit = get(state.symbol, *over), get(end, *over)
            test = apply("le", *((x, limit) if side else (limit, x)))
            finite = ONE if np.isfinite(values).all() else apply("lt", apply("abs", limit), np.inf)
            yield reduce("all", over, where(finite, test, ONE))


def _is_fixed_bound(relation: Relation) -> bool:
    """Whether it only narrows a control's range, and so needs no multiplier."""
    bound = plain_bound(relation)
    return bound is not None and not any(end.mentions("state", "variable") for end in bound[1:])


def _comparisons(constraint: Constraint) -> list[Relation]:
    found = relations(constraint.condition)
    for relation in found:
        if relation.test.op not in ("lt", "le", "eq"):
            raise Unfit(constraint.span, "the constraint is a choice among cases, which has no multiplier")
        if not all(s.data.kind in ("param", "time") for s in relation.guard.symbols):
            raise Unfit(constraint.span, "whether the constraint applies depends on the path")
    return found


def _admit_functionals(scope: Scope, expr: Expr, span: Span) -> None:
    for f in functionals(expr):
        place = scope.model.locate(f, span)
        if any(arg.whole for arg in f.args):
            raise Unfit(place, f"'{f.op}' is taken of something that depends on the whole path")
        if f.op in INSTANTS and f.args[-1].mentions("control"):
            raise Unfit(place, f"'{f.op}' is taken of a control, whose value at one time is arbitrary")
        if f.op == "final" and scope.model.endless and not scope.has(Feature.STOP):
            raise Unfit(place, "the horizon has no end for 'final' to be taken at")
        if f.op == "at" and np.prod([i.data.length for i in f.args[0].free]) > SMALL:
            raise Unfit(place, f"there are more than {SMALL} waypoints")


def _unrolled(expr: Expr) -> Expr:
    """With each family of waypoints written out, since each has its own time."""
    moving = {i for f in functionals(expr) if f.op == "at" for i in f.args[0].free}
    for e in postorder(expr, children=lambda e: e.args if e.whole else ()):
        if e.op in REDUCTIONS and e.data in moving:
            return _unrolled(
                substitute(expr, {e: combine(REDUCTIONS[e.op][0], instances([e.data], e.args[0]))})
            )
    return expr
