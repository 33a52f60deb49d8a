"""Smooth stand-ins for `abs`, `max` and `min`, wherever the optimiser presses them onto the kink.

A `max` that is better when smaller becomes a slack that is at least each of its branches. A kink at a fixed
value of a control splits that control in two, so that the kink is a bound, on which the mesh finds switches.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.bends import Kinked, bend, branches, components
from ocdsl.methods.trajectory.rewrites.common import helper
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model.arrays import entries
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import REDUCTIONS, Expr, node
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
from ocdsl.model.rewrites import mapped, with_dynamics, with_terms

_MOST_BRANCHES = 64  # of a constraint; beyond that, slacks are fewer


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

        # The dynamics have the first claim on a control's split: only that ties their slacks together.
        smooth = with_dynamics(model, self._rate) if in_dynamics else model
        smooth = with_terms(smooth, lambda term: self._bound(term, 1, None))
        constraints = [new for old in model.constraints for new in self._constraints(old)]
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
        if bend(e) == sign and e.op == "sqrt":
            return self._length(e) if instant is None else e
        if bend(e) == sign:
            return sign * self._greatest(e, [sign * branch for branch in branches(e)], instant)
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

    def _greatest(self, kink: Expr, choices: list[Expr], instant: Expr | None) -> Expr:
        *others, base = sorted(choices, key=lambda branch: branch.constant)
        if len(others) == 1 and instant is None and (hinge := self._hinge(others[0] - base)) is not None:
            return self._bound(base, 1, None) + hinge
        span = self._original.locate(kink, self._span)
        moving = any(s.data.kind in ("state", "control", "time") for s in bare(kink))
        on_path = moving and instant is None
        label = self._original.source.excerpt(span)
        slack = helper(label, "control" if on_path else "variable", span, ZERO)
        self.helpers.append(slack)
        if on_path:
            self.meanings[slack.symbol] = combine("max", choices) - base
        ceiling = self._bound(base, 1, instant) + slack.symbol
        for branch in others:
            excess = self._bound(branch, 1, instant) - ceiling
            if moving and instant is not None:
                excess = node(instant.op, (*instant.args[:-1], excess))
            self._limits.append(Constraint(apply("le", excess, 0), not on_path, None, span))
        return ceiling

    def _length(self, norm: Expr) -> Expr:
        """A vector as a length times a direction. The cone `u @ u <= s^2` has no slope at its tip."""
        span, vector = self._original.locate(norm, self._span), components(norm)
        label = self._original.source.excerpt(span)
        length, direction = (
            helper(label, "control", span, ZERO),
            [helper(label, "control", span) for _ in vector],
        )
        self.helpers += [length, *direction]
        self.meanings[length.symbol] = norm
        tests = [apply("le", combine("add", [d.symbol**2 for d in direction]), 1)]
        for d, component in zip(direction, vector, strict=True):
            self.meanings[d.symbol] = where(apply("lt", 0, norm), component / norm, 0)
            tests.append(apply("eq", component, length.symbol * d.symbol))
        self._limits += [Constraint(test, False, None, span) for test in tests]
        return length.symbol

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
            size, limit = opened(test.args[0]), test.args[1]
            if size.op == "sqrt" and limit.constant and (size, 1, None) not in self._done:
                excess = size.args[0] - limit * apply("abs", limit)  # squared, it needs no slack
            cases = self._cases(excess, 1) or [excess]
            found += [where(guard, apply("le", self._bound(case, 1, None), 0), ONE) for case in cases]
        return found

    def _cases(self, e: Expr, sign: int) -> list[Expr]:
        """What `e` is the greatest of (the least, for -1), as far as sums show it; none if too many."""
        if e not in self._kinked or not sign:
            return [e]
        if bend(e) == sign and e.op != "sqrt":
            return [case for branch in branches(e) for case in self._cases(branch, sign) or [branch]]
        e = self._unrolled(e)
        scaled = e.op in ("mul", "div") and e.args[1] not in self._kinked
        scaled |= e.op == "mul" and e.args[0] not in self._kinked
        if not scaled and e.op not in ("add", "neg", "initial", "final", "at"):
            return [e]
        parts = [self._cases(a, sign * k) for a, k in zip(e.args, self._ranges.trends(e), strict=True)]
        if math.prod(map(len, parts)) > _MOST_BRANCHES:
            return []
        return [rebuild(e, args) for args in itertools.product(*parts)]

    def _rate(self, rate: Expr) -> Expr:
        """Kinks of controls alone are relaxed, in the hope that nothing is gained by it."""

        def relaxed(e: Expr) -> Expr:
            if e not in self._kinked:
                return e
            if bend(e) and e.mentions("control") and not e.mentions("state"):
                self.gaps.append((e, self._bound(e, bend(e), None)))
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
