"""A linear-quadratic problem in the usual letters: x' = A x + B u + b, and so on."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import sympy as sp

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic.coefficients import Coefficients, system
from ocdsl.derive.symbolic.generator import Covariance
from ocdsl.derive.symbolic.matrices import plus, times, trace, turned
from ocdsl.derive.symbolic.notation import Row
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.programme import Programme
from ocdsl.lowering.held import Sym
from ocdsl.model.arrays import diag, entries
from ocdsl.model.calculus import derivative, partial
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, const, elementwise, get, stack, substitute

_MOST_CHANNELS = 24  # of noise that depends on the state or the control; each has its own matrices


class Quadratic(NamedTuple):
    """xᵀ square x/2 + linearᵀx + constant. Here and below, a matrix that is zero is None."""

    square: Sym
    linear: Sym
    constant: Sym


class Channel(NamedTuple):
    """One noise's gain is C x + D u + s."""

    C: Sym
    D: Sym
    s: Sym


class LinearForm:
    """Making one writes its section on the page."""

    def __init__(self, page: Page) -> None:
        self.page, self.scope, self.model = page, page.scope, page.scope.model
        self.system = system(self.scope)
        self.programme = Programme(self.scope, self.system.cost)
        self.discrete = self.model.time.discrete
        if not self.model.states:
            raise Unfit(self.model.time.span, "there is no state")
        self.named = Coefficients(page)
        page.section("Linear-quadratic form")
        self._read_dynamics()
        self._read_cost()

    def _vector(self, role: str, wish: str, symbols: list[Expr]) -> Sym:
        """All the states, or all the controls, as one column."""
        if len(symbols) == 1 and len(symbols[0].shape) < 2:
            return sp.MatrixSymbol(symbols[0].name, size(symbols), 1)
        name = sp.MatrixSymbol(self.scope.names.fresh(wish, wish.upper(), "z"), size(symbols), 1)
        self.page.equate(
            name, Row(*map(self.scope.lower.array, symbols)), remark=(f"(the {role}, as one column)",)
        )
        return name

    def _read_dynamics(self) -> None:
        named, x, u = self.named, self.model.x, self.model.u
        self.x, self.u = self._vector("states", "x", x), self._vector("controls", "u", u) if u else None
        start = len(self.page.sections[-1].blocks)
        rate = dict(zip(x, self.system.rates, strict=True)).__getitem__
        self.A, self.B = named.jacobian("A", x, rate, x), named.jacobian("B", x, rate, u)
        self.b = named.vector("b", x, rate)
        mean = plus(times(self.A, self.x), times(self.B, self.u), self.b) or sp.S.Zero
        what = f"{'mean ' * bool(self.scope.noises)}{'next state' if self.discrete else 'rate of the state'}"
        self._preface(start, f"The {what} is ", mean, ".")
        self._read_noise()

    def _read_noise(self) -> None:
        x, variances = self.model.x, self.system.variances
        gains = dict(zip(x, self.system.diffusions, strict=True))
        varying = [
            w for w in variances if any(derivative(d, w).mentions("state", "control") for d in gains.values())
        ]
        if size(varying) > _MOST_CHANNELS:
            span = next(
                s.dynamics[0].span for s in self.model.states if varying[0] in gains[s.symbol].symbols
            )
            raise Unfit(span, f"more than {_MOST_CHANNELS} noises depend on the state or the control")
        self.pairs: list[tuple[Sym, Channel, Channel]] = []  # with their covariance
        for w in varying:
            places = itertools.product(*(map(const, range(1, length + 1)) for length in w.shape))
            channels = [self._channel(gains, w, at) for at in places]
            nu = variances[w]
            nu = nu if nu.shape != w.shape or not w.shape else diag(stack(entries(nu), (w.size,)))
            weights = zip(
                map(self.scope.lower, entries(nu)), itertools.product(channels, repeat=2), strict=True
            )
            self.pairs += [(weight, j, k) for weight, (j, k) in weights if weight != 0]
        start = len(self.page.sections[-1].blocks)
        additive = Covariance(x, self.system.diffusions, variances | {w: w * ZERO for w in varying})
        self.N = self.named.matrix("N", x, x, additive.block)
        if self.N is not None:
            per = "" if self.discrete else " per unit time"
            self._preface(start, "Noise of a fixed size adds the covariance ", self.N, f"{per}.")

    def _channel(self, gains: Mapping[Expr, Expr], w: Expr, at: tuple[Expr, ...]) -> Channel:
        named, x = self.named, self.model.x
        start = len(self.page.sections[-1].blocks)

        def gain(state: Expr) -> Expr:
            return elementwise(lambda e: partial(e, w, at), gains[state])

        C, D = named.jacobian("C1", x, gain, x), named.jacobian("D1", x, gain, self.model.u)
        channel = Channel(C, D, named.vector("s1", x, gain))
        whole = plus(times(C, self.x), times(D, self.u), channel.s) or sp.S.Zero
        name = ("A noise of variance 1",) if self.discrete else ("The noise ", self.scope.lower(get(w, *at)))
        if whole != 0:
            self._preface(start, *name, " has the gain ", whole, ".")
        return channel

    def _read_cost(self) -> None:
        named, x, u, running = self.named, self.model.x, self.model.u, self.programme.running
        start = len(self.page.sections[-1].blocks)
        self.stage = self._quadratic(running, "Q", "q")
        self.R = named.jacobian("R", u, lambda s: derivative(running, s), u)
        self.S = named.jacobian("S", u, lambda s: derivative(running, s), x)
        self.r = named.vector("r", u, lambda s: derivative(running, s))
        controlled = trace(turned(self.u), self.R, self.u) / 2 + trace(turned(self.u), self.S, self.x)
        whole = self.value_of(self.stage) + controlled + trace(turned(self.r), self.u)
        self._preface(start, "The running cost is ", whole, ".")
        time = self.model.time
        self.end = self._at_one_time(self.programme.terminal, time.end, "The end cost is ")
        self.waypoints = {
            when: self._at_one_time(
                self.programme.current(part), when, "At ", self.scope.lower(when), " the cost is "
            )
            for when, part in self.system.cost.waypoints.items()
        }

    def _at_one_time(self, cost: Expr, time: Expr, *words: str | Sym) -> Quadratic:
        start = len(self.page.sections[-1].blocks)
        found = self._quadratic(substitute(cost, {self.programme.t: time}), "G", "g")
        if cost is not ZERO:
            self._preface(start, *words, self.value_of(found), ".")
        return found

    def _quadratic(self, cost: Expr, square: str, linear: str) -> Quadratic:
        named, x = self.named, self.model.x
        hessian = named.jacobian(square, x, lambda s: derivative(cost, s), x)
        return Quadratic(hessian, named.vector(linear, x, lambda s: derivative(cost, s)), named.scalar(cost))

    def value_of(self, form: Quadratic) -> Sym:
        square, linear = times(turned(self.x), form.square, self.x), times(turned(form.linear), self.x)
        return trace(square) / 2 + trace(linear) + form.constant

    def _preface(self, position: int, *words: str | Sym) -> None:
        self.page.sections[-1].blocks.insert(position, words)
