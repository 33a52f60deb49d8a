"""The Riccati equations: J = xᵀP x/2 + aᵀx + c and u = -K x - k, in either kind of time."""

import itertools
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import sympy as sp

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic.algebra import inverse, tidy
from ocdsl.derive.symbolic.coefficients import Coefficients, system
from ocdsl.derive.symbolic.generator import Covariance
from ocdsl.derive.symbolic.notation import After, Applied, Before, Optimal, Rate, Row, equation
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.programme import Programme
from ocdsl.lowering.sympy import Sym
from ocdsl.model.arrays import diag, entries
from ocdsl.model.calculus import derivative, partial
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, apply, const, elementwise, get, stack, substitute

_MOST_CHANNELS = 24  # of noise that depends on the state or the control; each has its own matrices
_MOST_ENTRYWISE = 2  # states, for the equations to be shown entry by entry too
_MINUS, _HALF = sp.S.NegativeOne, sp.S.Half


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


def _times(*factors: Sym) -> Sym:
    if any(factor is None for factor in factors):
        return None
    flat = [f for factor in factors for f in (factor.args if isinstance(factor, sp.MatMul) else [factor])]
    scalar, matrices = sp.Mul(*(f for f in flat if not f.is_Matrix)), [f for f in flat if f.is_Matrix]
    return (
        matrices[0] if scalar == 1 and len(matrices) == 1 else sp.MatMul(*[scalar] * (scalar != 1), *matrices)
    )


def _plus(*terms: Sym) -> Sym:
    flat = [
        t
        for term in terms
        if term is not None
        for t in (term.args if isinstance(term, sp.MatAdd) else [term])
    ]
    return sp.MatAdd(*flat) if len(flat) > 1 else next(iter(flat), None)


def _t(matrix: Sym) -> Sym:
    return None if matrix is None else sp.Transpose(matrix)


def _trace(product: Sym) -> Sym:
    return sp.S.Zero if product is None else sp.Trace(product)


class Regulator:
    """Writes the Riccati equations on a page, and keeps them for closed forms to be found from."""

    def __init__(self, page: Page) -> None:
        self.page, self.scope, self.model = page, page.scope, page.scope.model
        self.system = system(self.scope)
        self.programme = Programme(self.scope, self.system.cost)
        self.discrete = self.model.time.discrete
        self.n, self.m = size(self.model.x), size(self.model.u)
        if not self.n:
            raise Unfit(self.model.time.span, "there is no state")
        self.named = Coefficients(page)
        self.abbreviations: dict[Sym, Sym] = {}
        page.section("Linear-quadratic form")
        self._read_dynamics()
        self._read_cost()
        page.section("Riccati equations")
        self._write_equations()
        self._write_boundary()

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
        self.x, self.u = self._vector("states", "x", x), self._vector("controls", "u", u)
        start = len(self.page.sections[-1].blocks)
        rate = dict(zip(x, self.system.rates, strict=True)).__getitem__
        self.A, self.B = named.jacobian("A", x, rate, x), named.jacobian("B", x, rate, u)
        self.b = named.vector("b", x, rate)
        mean = _plus(_times(self.A, self.x), _times(self.B, self.u), self.b) or sp.S.Zero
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
            span = next(noise.span for noise in self.model.noises if noise.symbol is varying[0])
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
            self.pairs += [(weight, *pair) for weight, pair in weights if weight != 0]
        start = len(self.page.sections[-1].blocks)
        additive = Covariance(
            x, self.system.diffusions, {w: v for w, v in variances.items() if w not in varying}
        )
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
        whole = _plus(_times(C, self.x), _times(D, self.u), channel.s) or sp.S.Zero
        self._preface(start, "The noise ", self.scope.lower(get(w, *at)), " has the gain ", whole, ".")
        return channel

    def _read_cost(self) -> None:
        named, x, u, running = self.named, self.model.x, self.model.u, self.programme.running
        start = len(self.page.sections[-1].blocks)
        self.stage = self._quadratic(running, "Q", "q")
        self.R = named.jacobian("R", u, lambda s: derivative(running, s), u)
        self.S = named.jacobian("S", u, lambda s: derivative(running, s), x)
        self.r = named.vector("r", u, lambda s: derivative(running, s))
        controlled = _trace(_times(_t(self.u), self.R, self.u)) / 2 + _trace(
            _times(_t(self.u), self.S, self.x)
        )
        whole = self._value(self.stage) + controlled + _trace(_times(_t(self.r), self.u))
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
            self._preface(start, *words, self._value(found), ".")
        return found

    def _quadratic(self, cost: Expr, square: str, linear: str) -> Quadratic:
        named, x = self.named, self.model.x
        hessian = named.jacobian(square, x, lambda s: derivative(cost, s), x)
        return Quadratic(hessian, named.vector(linear, x, lambda s: derivative(cost, s)), named.scalar(cost))

    def _value(self, form: Quadratic) -> Sym:
        square, linear = _times(_t(self.x), form.square, self.x), _times(_t(form.linear), self.x)
        return _trace(square) / 2 + _trace(linear) + form.constant

    def _preface(self, position: int, *words: str | Sym) -> None:
        self.page.sections[-1].blocks.insert(position, words)

    def _unknowns(self) -> tuple[Quadratic, Quadratic]:
        """The cost-to-go's coefficients now, and as the right sides hold them."""
        scope, n = self.scope, self.n
        ends = (self.end, *self.waypoints.values())
        offsets = (
            self.b,
            self.r,
            self.stage.linear,
            *(e.linear for e in ends),
            *(c.s for _, c, _ in self.pairs),
        )
        affine = any(offset is not None for offset in offsets)
        fixed = affine or self.N is not None or any(e.constant != 0 for e in (self.stage, *ends))
        wanted = {"P": True, "a": affine, "c": fixed}
        self.letters = [
            scope.letter(f"riccati {wish}", wish) if used else None for wish, used in wanted.items()
        ]

        def named(letters: list[Expr | None]) -> Quadratic:
            P, a, c = letters
            square, linear = (s and sp.MatrixSymbol(s.name, n, width) for s, width in ((P, n), (a, 1)))
            return Quadratic(square, linear, scope.lower(c) if c else sp.S.Zero)

        stepping = self.discrete and not self.programme.stationary
        return named(self.letters), named(
            [scope.at(s, scope.t + 1) if s and stepping else s for s in self.letters]
        )

    def _noise(self, left: str, right: str) -> Sym:
        P = self.later.square
        return _plus(*(_times(nu, _t(getattr(j, left)), P, getattr(k, right)) for nu, j, k in self.pairs))

    def _abbreviated(self, wish: str, value: Sym) -> Sym:
        if not isinstance(value, sp.MatAdd):
            return value
        name = sp.MatrixSymbol(self.scope.names.fresh(wish), *value.shape)
        self.abbreviations[name] = value
        return name

    def _write_equations(self) -> None:
        self.now, self.later = self._unknowns()
        A, B, b, (P, a, c) = self.A, self.B, self.b, self.later
        step = sp.S.One if self.discrete else None  # terms that only discrete time has
        gamma = self.scope.lower(apply("exp", -self.programme.discount)) if self.discrete else sp.S.One
        slope = _plus(_times(step, P, b), a)  # of the cost-to-go, where x = 0 and u = 0 lead

        def ahead(now: Sym, *later: Sym) -> Sym:
            return _plus(now, _times(gamma, _plus(*later)))

        weight = ahead(self.R, _times(step, _t(B), P, B), self._noise("D", "D"))
        if weight is None:
            raise Unfit(
                self.model.controls[0].span, "the control has no quadratic cost, so there is no minimum"
            )
        self.weight = weight = self._abbreviated("M", weight)
        cross = self._abbreviated(
            "L", ahead(self.S, _times(_t(B), P, *[A] * self.discrete), self._noise("D", "C"))
        )
        offset = self._abbreviated("h", ahead(self.r, _times(_t(B), slope), self._noise("D", "s")))
        self.gain, self.shift = _times(sp.Inverse(weight), cross), _times(sp.Inverse(weight), offset)
        back = _times(P, B) if cross == _times(_t(B), P) else _t(cross)
        flow = [_times(_t(A), P, A)] if self.discrete else [_times(_t(A), P), _times(P, A)]
        carried = [_times(_t(A), slope)] + [_times(P, b)] * (not self.discrete)
        spread = _trace(self._noise("s", "s")) + _trace(_times(P, self.N)) + _trace(_times(step, _t(b), P, b))
        self.rates = Quadratic(
            _plus(ahead(self.stage.square, *flow, self._noise("C", "C")), _times(_MINUS, back, self.gain)),
            _plus(
                ahead(self.stage.linear, *carried, self._noise("C", "s")), _times(_MINUS, back, self.shift)
            ),
            self.stage.constant
            + gamma * (_trace(_times(_t(a), b)) + spread / 2 + (c if self.discrete else 0))
            - _trace(_times(_t(offset), self.shift)) / 2,
        )
        self._show()

    def _show(self) -> None:
        page, programme = self.page, self.programme
        programme.introduce(page)
        self.value = self._value(self.now)
        self.feedback = _plus(_times(_MINUS, self.gain, self.x), _times(_MINUS, self.shift))
        page.equate(programme.applied(programme.cost_to_go().symbol, state=[self.x]), self.value)
        page.equate(
            Optimal(self.u), self.feedback or 0, remark=("while ", self.weight, " is positive definite")
        )
        for name, value in self.abbreviations.items():
            page.append("riccati", page.equate(name, value))
        for k, (unknown, rate) in enumerate(zip(self.now, self.rates, strict=True)):
            if unknown is not None and unknown != 0:
                page.append("riccati", page.equate(*self.sides(unknown, 0 if rate is None else rate, k == 2)))
        if self.n <= _MOST_ENTRYWISE and (rate := self.in_full(self.rates.square)) is not None:
            page.say("With the matrices put in:")
            unknowns = self.in_full(self.now.square)
            for at in itertools.combinations_with_replacement(range(self.n), 2):
                page.append("riccati_entries", page.equate(*self.sides(unknowns[at], tidy(rate[at]), False)))

    def sides(self, unknown: Sym, rate: Sym, constant: bool) -> tuple[Sym, Sym]:
        """Of the equation for one of the unknowns; `constant` says that it is c."""
        programme = self.programme
        mean = programme.mean if programme.average and constant else 0
        if self.discrete:
            return unknown + mean if constant else unknown, rate
        rho = self.scope.lower(programme.discount)
        if programme.stationary:
            return (rho * unknown if rho != 0 else mean), rate
        if rho != 0:
            rate = _plus(rate or None, _times(-rho, unknown)) if unknown.is_Matrix else rate - rho * unknown
        return mean - Rate(unknown, self.scope.t), rate

    def _write_boundary(self) -> None:
        page, lower = self.page, self.scope.lower
        if self.model.endless:
            page.say("The horizon has no end, so ", self.now.square, " is the limit of the solutions for ever longer "
                     "horizons.")  # fmt: skip
        given = [] if self.model.endless else [(lower(self.model.time.end), self.end, False)]
        for time, cost, jump in given + [(lower(t), cost, True) for t, cost in self.waypoints.items()]:
            statements = []
            for letter, value in zip(self.letters, cost, strict=True):
                if letter is not None:
                    name, value = lower(letter), 0 if value is None else value
                    left = (
                        Applied(name, Before(time)) - Applied(name, After(time))
                        if jump
                        else Applied(name, time)
                    )
                    statements.append(equation(left, value))
                    page.append("riccati_boundary", statements[-1])
            page.show(*statements)
        self.programme.write_optimum(page, self.programme.cost_to_go())

    def in_full(self, e: Sym, given: Mapping[Sym, Sym] | None = None) -> Sym | None:
        """With small matrices put in, entry by entry; None if one is large or has no short inverse."""
        known = {**self.named.written, **(given or {})}

        def put(e: Sym) -> Sym:
            if e in known or e in self.abbreviations:
                return known[e] if e in known else put(self.abbreviations[e])
            if isinstance(e, sp.MatrixSymbol):
                return self._entries(e)
            if not e.has(sp.MatrixSymbol, *known):
                return e
            args = [put(arg) for arg in e.args[: 1 if isinstance(e, sp.Inverse) else None]]
            return _IN_FULL.get(type(e), e.func)(*args)

        try:
            return None if e is None else put(e)
        except ZeroDivisionError:
            return None

    def _entries(self, unknown: Sym) -> Sym:
        if unknown not in (*self.now, *self.later):
            raise ZeroDivisionError
        if self.n == 1:
            return sp.Matrix([sp.Symbol(unknown.name)])
        base = sp.IndexedBase(unknown.name)
        return sp.Matrix(
            *unknown.shape,
            lambda i, j: base[i + 1] if unknown.cols == 1 else base[min(i, j) + 1, max(i, j) + 1],
        )


def _inverted(matrix: Sym) -> Sym:
    if (found := inverse(matrix)) is None:
        raise ZeroDivisionError
    return found


_IN_FULL = {
    sp.MatAdd: lambda *terms: reduce(lambda a, b: a + b, terms),
    sp.MatMul: lambda *factors: reduce(lambda a, b: a * b, factors),
    sp.Transpose: lambda matrix: matrix.T,
    sp.Trace: lambda matrix: matrix.trace(),
    sp.Inverse: _inverted,
}
