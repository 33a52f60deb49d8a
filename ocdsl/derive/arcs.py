"""What holds along an arc on which a constraint is active, or a switching function stays at zero.

Both come from differentiating in time until a control appears. Terms that hold a control often cancel, so
whether one has appeared is judged by value, at random points.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.probes import probes
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.calculus import along, degree, derivative, partial
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, rebuild, stack, substitute, symbol
from ocdsl.model.model import Model

MOST_DERIVATIVES = 6
_MOST_NODES = 3000  # a larger graph is not differentiated again: each derivative is several times the last
_ROUNDING = 1e-12  # of the terms that cancel in a number


@dataclass(frozen=True)
class Boundary:
    """An arc on which `g <= 0` is active: g and its derivatives, up to the first that holds a control."""

    derivatives: tuple[Expr, ...]
    controls: tuple[Expr, ...]  # the symbols that the last one depends on

    @property
    def order(self) -> int:
        """Zero for a mixed constraint."""
        return len(self.derivatives) - 1


@dataclass(frozen=True)
class Singular:
    """An arc on which σ = ∂H/∂u stays at zero. The next derivative after `surface` is `drift + gain*u`."""

    surface: tuple[Expr, ...]  # σ, σ', …: all free of u, and all zero on the arc
    drift: Expr
    gain: Expr
    held: tuple[Expr, ...]  # other controls in the surface, which were taken to be constant

    @property
    def order(self) -> int:
        return len(self.surface) // 2

    @property
    def control(self) -> Expr:
        return -self.drift / self.gain

    @property
    def convexity(self) -> Expr:
        """Not negative on an optimal arc: the generalised Legendre-Clebsch condition."""
        return -self.gain if self.order % 2 else self.gain


class Flow:
    """Time derivatives along a path with these rates, which are given by symbol. Controls are held."""

    def __init__(self, model: Model, rates: Mapping[Expr, Expr]) -> None:
        self.model, self.rates = model, rates

    def with_costates(
        self, hamiltonian: Expr, costates: Mapping[Expr, Expr], discount: Expr = ZERO
    ) -> "Flow":
        """Also along p' = discount*p - ∂H/∂x. The costates are given by state."""
        adjoint = {p: discount * p - derivative(hamiltonian, x) for x, p in costates.items()}
        return Flow(self.model, {**self.rates, **adjoint})

    def rate(self, expr: Expr) -> Expr:
        moving = {**self.rates, self.model.time.symbol: ONE}
        return along(expr, {s: rate for s, rate in moving.items() if s in expr.symbols})

    def boundary(self, residual: Expr) -> Boundary | None:
        """None if no control appears within the limits."""
        found = [residual]
        while not (controls := self.controls_in(found[-1])):
            found[-1] = self._without_controls(found[-1])
            if len(found) > MOST_DERIVATIVES or found[-1].constant or is_large(found[-1]):
                return None
            found.append(self.rate(found[-1]))
        return Boundary(tuple(found), controls)

    def singular(self, switching: Expr, control: Expr) -> Singular | None:
        """For a scalar control, or `get(u, k)`, in which H is linear. None if it never appears again."""
        surface = [zeroed(switching, control)]
        while len(surface) <= MOST_DERIVATIVES and not is_large(surface[-1]):
            change = self.rate(surface[-1])
            gain = zeroed(slope(change, control), control)
            if not self.vanishes(gain):
                held = {u: None for e in surface for u in self.controls_in(e)}
                return Singular(tuple(surface), zeroed(change, control), gain, tuple(held))
            surface.append(zeroed(change, control))
        return None

    def controls_in(self, expr: Expr) -> tuple[Expr, ...]:
        """The symbols of the controls that change its value."""
        present = (u for u in self.model.u if u in expr.symbols)
        return tuple(u for u in present if not self.vanishes(along(expr, {u: self._direction(u)})))

    def vanishes(self, expr: Expr) -> bool:
        """Whether it is zero everywhere, at the params' values. Costates and the like take any values."""
        if expr is ZERO:
            return True
        value, scale = self.sampled(expr), self.sampled(_uncancelled(expr))
        defined = np.isfinite(value) & np.isfinite(scale) & ((scale == 0) | (scale > 1e-280))
        return bool(defined.any() and (abs(value[defined]) <= _ROUNDING * scale[defined]).all())

    def sampled(self, expr: Expr) -> Array:
        """Its values at the random points, which are the same in every call."""
        at, bound = self._at
        for s in sorted(expr.symbols - bound, key=lambda s: s.name):
            rng = np.random.default_rng(list(s.name.encode()))
            at.bind(s, rng.standard_normal((*at.batch, *s.shape)))
            bound.add(s)
        return at(expr)

    @cached_property
    def _at(self) -> tuple[Evaluator, set[Expr]]:
        point = _probes(self.model)
        return self.model.at(point), {*point, *self.model.param_values}

    @staticmethod
    def _direction(u: Expr) -> Expr:
        return symbol(f"change of {u.name}", "auxiliary", u.shape)

    def _without_controls(self, expr: Expr) -> Expr:
        """For controls that cancel. Zero drops their terms, but a quotient may be undefined there."""
        value = ZERO if degree(expr, self.model.u) < np.inf else ONE
        return substitute(expr, {u: broadcast(value, u.shape) for u in self.model.u if u in expr.symbols})


_probes = lru_cache(maxsize=2)(probes)


def slope(expr: Expr, element: Expr) -> Expr:
    """The derivative by a scalar symbol, or by one element of an array."""
    return partial(expr, element.args[0], element.args[1:]) if element.args else partial(expr, element)


def placed(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """With values for scalar symbols, or for single elements of arrays."""
    wholes = {s for element in values for s in element.symbols}
    return substitute(expr, {s: stack((values.get(e, e) for e in entries(s)), s.shape) for s in wholes})


def zeroed(expr: Expr, element: Expr) -> Expr:
    return placed(expr, {element: ZERO})


def is_large(expr: Expr) -> bool:
    return sum(1 for _ in postorder(expr)) > _MOST_NODES


def _uncancelled(expr: Expr) -> Expr:
    """Its size if no terms cancelled, which is what its rounding error is proportional to."""

    def open_parts(e: Expr) -> tuple[Expr, ...]:
        if e.op in ("add", "neg", "mul", "sum", "stack", "tabulate"):
            return e.args
        raised = e.op == "pow" and e.args[1].op == "const" and e.args[1].data > 0
        return e.args[1:] if e.op == "where" else e.args[:1] if raised or e.op in ("div", "get") else ()

    sizes: dict[Expr, Expr] = {}
    for e in postorder(expr, children=open_parts):
        parts = [sizes[part] for part in open_parts(e)]
        if not parts:
            sizes[e] = apply("abs", e)
        elif e.op == "neg":
            sizes[e] = parts[0]
        elif e.op == "div":
            sizes[e] = parts[0] / apply("abs", e.args[1])
        else:
            sizes[e] = rebuild(e, [e.args[0], *parts] if e.op == "where" else [*parts, *e.args[len(parts) :]])
    return sizes[expr]
