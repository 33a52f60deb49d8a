"""The value of one real control that minimises H, from the form of ∂H/∂u."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy as sp

from ocdsl.derive.symbolic.algebra import combination, neat, size, tidy
from ocdsl.derive.symbolic.notation import Wrap
from ocdsl.derive.symbolic.page import Words
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Clip, Greatest, Least, Magnitude, Sym, Where

_ONE = sp.S.One


@dataclass(frozen=True)
class Element:
    """One element of a control, with the others held fixed. An absent bound is infinite."""

    u: Sym
    slope: Sym  # ∂H/∂u
    low: Sym
    high: Sym

    @property
    def boxed(self) -> bool:
        return bool(self.low != -sp.oo and self.high != sp.oo)

    def clipped(self, value: Sym) -> Sym:
        if self.boxed:
            return Clip(value, self.low, self.high)
        if self.low != -sp.oo:
            return Greatest(value, self.low)
        return value if self.high == sp.oo else Least(value, self.high)

    def end(self, switch: Sym) -> Sym:
        """The bound at which `switch*u` is least."""
        if self.low == -self.high:
            return -self.high * sp.sign(switch)
        return Where(sp.Lt(switch, 0, evaluate=False), self.high, self.low)


@dataclass(frozen=True)
class Law:
    value: Sym
    remark: Words = ()
    gain: Sym | None = None  # H there, minus H at u = 0
    least: Sym | None = None  # the least value of the terms of H that hold u
    switch: Sym | None = None  # of a bang-bang control
    shown: Sym | None = None  # where that reads better than the value
    convex: bool = True


def law(scope: Scope, element: Element) -> Law | None:
    if element.low == element.high:
        return Law(element.low, ("(it has no other value)",))
    parts = combination(element.slope, [element.u])
    # A weight that is zero at the params' values changes the kind of law.
    absent = [c for part, c in parts.items() if part != 1 and scope.value(c) == 0]
    parts = {part: c for part, c in parts.items() if part == 1 or c not in absent}
    found = next((made for rule in _RULES if (made := rule(scope, element, parts))), None)
    if found and absent:
        return replace(found, remark=(*found.remark, " since ", sp.Eq(absent[0], 0, evaluate=False)))
    return found


def _linear(scope: Scope, e: Element, parts: dict[Sym, Sym]) -> Law | None:
    if parts.keys() != {_ONE} or not e.boxed:
        return None
    switch = tidy(parts[_ONE])
    gain = (e.high + e.low) / 2 * switch - (e.high - e.low) / 2 * Magnitude(switch)
    return Law(e.end(switch), gain=gain, switch=switch)


def _quadratic(scope: Scope, e: Element, parts: dict[Sym, Sym]) -> Law | None:
    if not {e.u} <= parts.keys() <= {e.u, _ONE}:
        return None
    a, b = tidy(parts[e.u]), parts.get(_ONE, sp.S.Zero)
    sign, vertex = scope.sign(a), neat(-b / a)
    value = e.clipped(vertex)
    if sign != 1 and e.boxed:
        end = e.end(tidy(b + a * (e.low + e.high) / 2))
        return Law(end if sign == -1 else Where(_positive(a), value, end), convex=False)
    if sign == -1:
        return None
    gain = -(b**2) / (2 * a) if value is vertex else a * value**2 / 2 + b * value
    return Law(value, _proviso(scope, a), gain)


def _sparse(scope: Scope, e: Element, parts: dict[Sym, Sym]) -> Law | None:
    """A cost `c*abs(u)` leaves the control at zero until its worth passes c."""
    kink = sp.sign(e.u)
    if not {kink} <= parts.keys() <= {kink, e.u, _ONE}:
        return None
    a, b, c = (parts.get(part, sp.S.Zero) for part in (e.u, _ONE, kink))
    weights = [c] if a == 0 else [c, a]
    if any(scope.sign(weight) == -1 for weight in weights) or (a == 0 and not e.boxed):
        return None
    if a == 0:
        idle = e.clipped(sp.S.Zero) if not scope.value(e.low) <= 0 <= scope.value(e.high) else sp.S.Zero
        value = Where(sp.Lt(b, -c, evaluate=False), e.high, Where(sp.Gt(b, c, evaluate=False), e.low, idle))
    else:
        value = e.clipped(-sp.sign(b) * Greatest(Magnitude(b) - c, 0) / a)
    return Law(value, _proviso(scope, *weights), a * value**2 / 2 + b * value + c * Magnitude(value))


def _heading(scope: Scope, e: Element, parts: dict[Sym, Sym]) -> Law | None:
    """H is `s*sin(angle) + c*cos(angle)`, so the best angle points against (c, s)."""
    angles = {part.args[0] if isinstance(part, sp.sin | sp.cos) else None for part in parts}
    if len(angles) != 1 or (angle := angles.pop()) is None:
        return None
    terms = combination(angle, [e.u])
    turn, shift = terms.pop(e.u, 0), terms.pop(_ONE, sp.S.Zero)
    if terms or turn not in (1, -1):
        return None
    s, c = turn * parts.get(sp.cos(angle), sp.S.Zero), -turn * parts.get(sp.sin(angle), sp.S.Zero)
    # Measured from the middle of the range, the nearer end is also the nearer one around the circle.
    ends = [end + side * sp.pi for end, side in ((e.low, 1), (e.high, -1)) if not end.is_infinite]
    middle = sp.Add(*ends) / max(1, len(ends))
    centre = turn * middle + shift if ends else sp.S.Zero
    if (2 * centre / sp.pi).is_Integer:
        cos, sin = sp.cos(centre), sp.sin(centre)
        away = sp.atan2(c * sin - s * cos, -c * cos - s * sin)
    else:
        away = Wrap(sp.atan2(neat(-s), neat(-c)) - centre)
    best = turn * (centre + away - shift)
    if e.boxed and not scope.value(e.high - e.low) >= 2 * math.pi:
        return Law(e.clipped(best), convex=False)
    return Law(best, least=-sp.sqrt(s**2 + c**2), convex=False)


def _invertible(scope: Scope, e: Element, parts: dict[Sym, Sym]) -> Law | None:
    """∂H/∂u is `a*F(u) + b`, where F can be undone step by step: a power, an exponential, a logarithm."""
    shapes = [part for part in parts if part != 1]
    if len(shapes) != 1 or size(shapes[0]) > 30:
        return None
    left, weight = shapes[0], parts[shapes[0]]
    right, positive, rooted = -parts.get(_ONE, sp.S.Zero) / weight, [], False
    while left != e.u:
        if (step := _undone(scope, left, right, e.u)) is None:
            return None
        rooted = left.is_Pow and step.positive is right  # the last step decides
        left, right, weight = step.left, tidy(step.right), weight * step.direction
        positive.append(step.positive)
    if scope.sign(weight) in (0, -1):  # H is not convex
        return None
    doubtful = [need for need in (weight, *positive) if scope.sign(need) != 1]
    stays_positive = e.low == 0 and rooted
    return Law((replace(e, low=-sp.oo) if stays_positive else e).clipped(right), _proviso(scope, *doubtful))


class _Step(NamedTuple):
    """An equation with one operation undone."""

    left: Sym
    right: Sym
    direction: Sym  # it has the sign of that operation's slope
    positive: Sym = _ONE  # what must be so for the step to be possible


def _undone(scope: Scope, left: Sym, right: Sym, u: Sym) -> _Step | None:
    if isinstance(left, sp.exp):
        return _Step(left.args[0], sp.log(right), _ONE, right)
    if isinstance(left, sp.log):
        return _Step(left.args[0], sp.exp(right), _ONE)
    if left.is_Pow and not left.exp.has(u):
        n = scope.value(left.exp)
        if left.exp.is_Integer and n > 0 and n % 2:
            return _Step(left.base, sp.sign(right) * Magnitude(right) ** (1 / left.exp), _ONE)
        # A whole power has another branch, unless the base is positive or came from a logarithm.
        if math.isnan(n) or n == 0 or (n % 1 == 0 and n != -1 and not _never_negative(scope, left.base)):
            return None
        return _Step(left.base, right ** (1 / left.exp), sp.S(1 if n > 0 else -1), right)
    if not (square := (u / left) ** 2 - u**2).has(u):  # the slope of an arc length, sqrt(square + u^2)
        return _Step(u, right * sp.sqrt(square) / sp.sqrt(1 - right**2), _ONE, 1 - right**2)
    terms = combination(left, [u])
    offset = terms.pop(_ONE, sp.S.Zero)
    if len(terms) != 1 or left in terms:
        return None
    ((inner, factor),) = terms.items()
    return _Step(inner, (right - offset) / factor, factor)


def _never_negative(scope: Scope, e: Sym) -> bool:
    return scope.sign(e + sp.Dummy(positive=True)) == 1


def _positive(weight: Sym) -> Sym:
    number, rest = weight.as_coeff_Mul()
    return (sp.Gt if number > 0 else sp.Lt)(rest, 0, evaluate=False)


def _proviso(scope: Scope, *weights: Sym) -> Words:
    """What a law needs to be positive: known to be so from the params' values, or not."""
    needs = [weight for weight in weights if not weight.is_number]
    known = all(scope.sign(need) == 1 for need in needs)
    return ("since " if known else "where ", sp.And(*map(_positive, needs))) if needs else ()


_RULES: tuple[Callable[[Scope, Element, dict[Sym, Sym]], Law | None], ...] = (
    _linear,
    _quadratic,
    _sparse,
    _heading,
    _invertible,
)
