"""Smooth stand-ins for `abs`, `max` and `min`, wherever the optimiser presses them onto the kink.

A `max` that is better when smaller becomes a slack that is at least each of its branches. A kink at a fixed
value of a control splits that control in two, so that the kink is a bound, on which the mesh finds switches.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.common import helper, mapped, with_dynamics, with_terms
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model.arrays import entries
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import REDUCTIONS, Expr, node, postorder
from ocdsl.model.flat import element_name
from ocdsl.model.functionals import INSTANTS, bare
from ocdsl.model.graph import (
    NAN,
    ONE,
    ZERO,
    apply,
    combine,
    const,
    instances,
    opened,
    rebuild,
    stack,
    substitute,
    where,
)
from ocdsl.model.model import Constraint, Model, Quantity

_BENDS = {"abs": 1, "max": 1, "greatest": 1, "min": -1, "least": -1}  # 1 is convex
_SUMS = ("add", "sum")
_MOST_BRANCHES = 64  # of a constraint; beyond that, slacks are fewer


class Kinked:
    """Contains every expression that holds a kink whose place depends on what is chosen."""

    def __init__(self) -> None:
        self._known: dict[Expr, bool] = {}

    def __contains__(self, expr: Expr) -> bool:
        for e in postorder(expr, children=lambda e: () if e in self._known or e.constant else e.args):
            if e not in self._known:
                self._known[e] = not e.constant and bool(_bend(e) or any(self._known[a] for a in e.args))
        return self._known[expr]


def _bend(e: Expr) -> int:
    """1 for a convex kink, -1 for a concave one, and 0 for anything else."""
    if e.op == "sqrt":
        return int(_is_thrust(e))
    return _BENDS.get(e.op, 0) if e.whole or e.mentions("state", "control", "variable") else 0


def _is_thrust(e: Expr) -> bool:
    """Whether it is the 2-norm of controls, which has a kink where they all vanish."""
    squares = postorder(e.args[0], children=lambda p: p.args if p.op in _SUMS else ())
    square = all(
        p.op in _SUMS
        or (p.op == "pow" and p.args[1] is const(2))
        or (p.op == "mul" and p.args[0] is p.args[1])
        for p in map(opened, squares)
    )
    return square and e.mentions("control") and not e.whole and not e.mentions("state", "time")


@dataclass(frozen=True)
class Split:
    """An element of a control, as `level + above - below`."""

    level: float
    above: Quantity
    below: Quantity


class Relaxation:
    """`model` is the smooth problem. With `in_dynamics`, its answer counts only if the `gaps` close."""

    def __init__(self, model: Model, *, in_dynamics: bool) -> None:
        assert model.objective is not None
        self._original, self._ranges = model, Ranges(model)
        self._kinked = Kinked()
        self._done: dict[tuple[Expr, int, Expr | None], Expr] = {}
        self._span = model.objective.span
        self._splits: dict[Expr, Split] = {}
        self._limits: list[Constraint] = []
        self.helpers: list[Quantity] = []
        self.meanings: dict[Expr, Expr] = {}  # of each helper control, in the user's quantities
        self.controls: dict[Quantity, Expr] = {}  # each control that was split, in the helpers
        self.gaps: list[tuple[Expr, Expr]] = []  # a kink in the dynamics, and its stand-in

        smooth = with_terms(model, lambda term: self._bound(term, 1, None))
        constraints = [new for old in model.constraints for new in self._constraints(old)]
        if in_dynamics:
            smooth = with_dynamics(smooth, self._rate)
        self.changed = bool(self.helpers) or constraints != list(model.constraints)
        self.model = self._assembled(replace(smooth, constraints=(*constraints, *self._limits)))

    def _bound(self, e: Expr, sign: int, instant: Expr | None) -> Expr:
        """No less than `e` if the sign is 1, no more if it is -1, and equal to it for the best slacks."""
        if not sign or e not in self._kinked:
            return e
        if (e, sign, instant) not in self._done:
            self._done[e, sign, instant] = self._smooth(e, sign, instant)
        return self._done[e, sign, instant]

    def _smooth(self, e: Expr, sign: int, instant: Expr | None) -> Expr:
        if _bend(e) == sign and e.op == "sqrt":
            return self._length(e) if instant is None else e
        if _bend(e) == sign:
            return sign * self._greatest(e, [sign * branch for branch in self._branches(e)], instant)
        e = self._unrolled(e)
        within = e if e.op in INSTANTS else None if e.op in ("integral", "total") else instant
        trends = self._ranges.trends(e)
        return rebuild(e, [self._bound(a, sign * k, within) for a, k in zip(e.args, trends, strict=True)])

    def _unrolled(self, e: Expr) -> Expr:
        """With its outermost family written out, since each kink needs a slack of its own."""
        plain = opened(e)
        if plain.op in REDUCTIONS:
            plain = combine(REDUCTIONS[plain.op][0], instances(plain.bound, plain.args[0]))
        return plain

    def _branches(self, kink: Expr) -> list[Expr]:
        """What it is the greatest of, or the least."""
        if kink.op == "abs":
            return [kink.args[0], -kink.args[0]]

        def parts(e: Expr) -> list[Expr]:
            if _BENDS.get(e.op) != _BENDS[kink.op]:
                return []
            return (
                self._branches(e)
                if e.op == "abs"
                else instances(e.bound, e.args[0])
                if e.bound
                else [*e.args]
            )

        return [e for e in postorder(kink, children=parts) if _BENDS.get(e.op) != _BENDS[kink.op]]

    def _greatest(self, kink: Expr, branches: list[Expr], instant: Expr | None) -> Expr:
        *others, base = sorted(branches, key=lambda branch: branch.constant)
        if len(others) == 1 and instant is None and (hinge := self._hinge(others[0] - base)) is not None:
            return self._bound(base, 1, None) + hinge
        span = self._original.locate(kink, self._span)
        moving = any(s.data.kind in ("state", "control", "time") for s in bare(kink))
        on_path = moving and instant is None
        label = self._original.source.excerpt(span)
        slack = helper(label, "control" if on_path else "variable", span, ZERO)
        self.helpers.append(slack)
        if on_path:
            self.meanings[slack.symbol] = combine("max", branches) - base
        ceiling = self._bound(base, 1, instant) + slack.symbol
        for branch in others:
            excess = self._bound(branch, 1, instant) - ceiling
            if moving and instant is not None:
                excess = node(instant.op, (*instant.args[:-1], excess))
            self._limits.append(Constraint(apply("le", excess, 0), not on_path, None, span))
        return ceiling

    def _length(self, norm: Expr) -> Expr:
        span = self._original.locate(norm, self._span)
        slack = helper(self._original.source.excerpt(span), "control", span, ZERO)
        self.helpers.append(slack)
        self.meanings[slack.symbol] = norm
        self._limits.append(Constraint(apply("le", norm.args[0], slack.symbol**2), False, None, span))
        return slack.symbol

    def _hinge(self, line: Expr) -> Expr | None:
        """`max(0, line)`, if the line is straight in one element of one control and holds nothing else."""
        model = self._original
        moving = [s for s in line.symbols if not s.constant]
        if line.whole or len(moving) != 1 or moving[0] not in model.u or line in self._kinked:
            return None
        control = model.controls[model.u.index(moving[0])]
        if degree(line, moving) != 1:
            return None
        slopes = model.value(derivative(line, control.symbol)).ravel()
        if np.count_nonzero(slopes) != 1:
            return None
        k = int(np.flatnonzero(slopes)[0])
        slope = float(slopes[k])
        level = -float(model.at({control.symbol: np.zeros(control.shape)})(line)) / slope
        low, high = (float(model.value(end).flat[k]) for end in (control.set.lower, control.set.upper))
        if not low < level < high:
            return line if (level <= low) == (slope > 0) else ZERO
        element = entries(control.symbol)[k]
        if element not in self._splits:
            above = self._part(control, k, ZERO, const(high - level), apply("max", element - level, 0))
            below = self._part(control, k, ZERO, const(level - low), apply("max", level - element, 0))
            self._splits[element] = Split(level, above, below)
        split = self._splits[element]
        return (
            abs(slope) * (split.above if slope > 0 else split.below).symbol if split.level == level else None
        )

    def _part(self, control: Quantity, k: int, lower: Expr, upper: Expr, meaning: Expr) -> Quantity:
        part = helper(element_name([control.symbol], k), "control", control.set.span, lower, upper)
        self.helpers.append(part)
        self.meanings[part.symbol] = meaning
        return part

    def _constraints(self, constraint: Constraint) -> list[Constraint]:
        if constraint.condition not in self._kinked:
            return [constraint]
        self._span = constraint.span
        parts = [part for relation in relations(constraint.condition) for part in self._relation(relation)]
        found = [replace(constraint, condition=part) for part in parts]
        if (
            self._original.time.discrete
            and not constraint.once
            and not constraint.condition.mentions("control")
        ):
            # Slacks are controls, of which the last step has none.
            last = len(self._original.phases) - 1
            if any(part.mentions("control") for part in parts) and last in (constraint.phases or [last]):
                found += self._at_end(constraint)
        return found

    def _at_end(self, constraint: Constraint) -> list[Constraint]:
        t, end = self._original.time.symbol, self._original.time.end
        values = {x: stack([node("final", (e,)) for e in entries(x)], x.shape) for x in self._original.x}
        condition = substitute(constraint.condition, {**values, t: end})
        return self._constraints(Constraint(condition, True, None, constraint.span))

    def _relation(self, relation: Relation) -> list[Expr]:
        found = []
        guards, tests = (instances(relation.over, e) for e in (relation.guard, relation.test))
        for guard, test in zip(guards, tests, strict=True):
            if guard is ZERO or test.op not in ("lt", "le"):
                found.append(where(guard, test, ONE))
                continue
            excess = test.args[0] - test.args[1]
            if (
                test.args[1].constant and opened(test.args[0]).op == "sqrt"
            ):  # the limit is smooth when squared
                excess = opened(test.args[0]).args[0] - test.args[1] * apply("abs", test.args[1])
            cases = self._cases(excess, 1) or [excess]
            found += [where(guard, apply("le", self._bound(case, 1, None), 0), ONE) for case in cases]
        return found

    def _cases(self, e: Expr, sign: int) -> list[Expr]:
        """What `e` is the greatest of (the least, for -1), as far as sums show it; none if too many."""
        if e not in self._kinked or not sign:
            return [e]
        if _BENDS.get(e.op) == sign:
            branches = self._branches(e)
            return [case for branch in branches for case in self._cases(branch, sign) or [branch]]
        e = self._unrolled(e)
        scaled = e.op in ("mul", "div") and e.args[1] not in self._kinked
        scaled |= e.op == "mul" and e.args[0] not in self._kinked
        if not scaled and e.op not in ("add", "neg", "initial", "final", "at"):
            return [e]
        parts = [self._cases(a, sign * k) for a, k in zip(e.args, self._ranges.trends(e), strict=True)]
        if math.prod(map(len, parts)) > _MOST_BRANCHES:
            return []
        cases = [rebuild(e, args) for args in itertools.product(*parts)]
        return cases

    def _rate(self, rate: Expr) -> Expr:
        """Kinks of controls alone are relaxed, in the hope that nothing is gained by it."""

        def relaxed(e: Expr) -> Expr:
            if e not in self._kinked:
                return e
            costly = (e, _bend(e), None) in self._done
            if (
                _bend(e)
                and (costly or e.op in ("abs", "sqrt"))
                and e.mentions("control")
                and not e.mentions("state")
            ):
                self.gaps.append((e, self._bound(e, _bend(e), None)))
                return self.gaps[-1][1]
            e = self._unrolled(e)
            return e if e.op == "get" else rebuild(e, [relaxed(arg) for arg in e.args])

        if rate not in self._kinked:
            return rate
        elements = entries(rate) if rate.shape else [rate]
        return stack(map(relaxed, elements), rate.shape)

    def _assembled(self, model: Model) -> Model:
        for control in model.controls:
            if not self._splits.keys().isdisjoint(entries(control.symbol)):
                self.controls[control] = stack(self._elements(control), control.shape)
        new = {control.symbol: value for control, value in self.controls.items()}
        guessed = {s: model.guesses.get(s, s * 0 + NAN) for s in (*model.x, *model.u)}
        guesses = {
            s: substitute(e, guessed) for s, e in self.meanings.items() if e.symbols & model.guesses.keys()
        }
        kept = [control for control in model.controls if control not in self.controls]
        return replace(
            mapped(model, lambda e: substitute(e, new)),
            controls=(*kept, *(q for q in self.helpers if q.symbol.data.kind == "control")),
            variables=(*model.variables, *(q for q in self.helpers if q.symbol.data.kind == "variable")),
            guesses={**model.guesses, **{s: e for s, e in guesses.items() if not e.whole}},
        )

    def _elements(self, control: Quantity) -> list[Expr]:
        found = []
        bounds = zip(entries(control.set.lower), entries(control.set.upper), strict=True)
        for k, (element, (lower, upper)) in enumerate(zip(entries(control.symbol), bounds, strict=True)):
            if split := self._splits.get(element):
                found.append(split.level + split.above.symbol - split.below.symbol)
            else:
                found.append(self._part(control, k, lower, upper, element).symbol)
        return found
