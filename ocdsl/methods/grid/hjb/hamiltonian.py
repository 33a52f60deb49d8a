"""The upwind Hamiltonian at one point of the lattice, minimised over the controls, as kernel IR."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ocdsl.lowering.kernel import Lowering, Scope
from ocdsl.methods.grid.hjb.barrier import depth, towards
from ocdsl.methods.grid.hjb.diffusion import filtered
from ocdsl.methods.grid.hjb.equation import Control, Equation, clipped, ends
from ocdsl.methods.grid.hjb.minimiser import minimiser
from ocdsl.methods.grid.hjb.stencil import Axis, differences, mixed
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO
from ocdsl_codegen import BOOL, F64, I32, Argument, Value, any_lane, clamp, maths, select

_SCANNED = {1: 33, 2: 13, 3: 7}  # levels of each control, by the number of controls
_HALVINGS = 14
_MOST_MIXED = 9
_PROJECTIONS, _LAST_RESORT = 4, 1e100
_SLACK = 1e-6  # by which a control may miss a requirement, as a share of its size
_FARTHEST = 1e6  # of a searched control that has no bound


class Jumps(NamedTuple):
    """The rates at which the scheme's Markov chain moves to the neighbours on one axis."""

    down: Value
    up: Value


class Hamiltonian:
    def __init__(
        self, equation: Equation, lowering: Lowering, values: Argument, point: Value, axes: Sequence[Axis]
    ) -> None:
        self._equation, self._lowering, self._axes, self._point = equation, lowering, axes, point
        self._k = k = lowering.kernel
        self._place = {x: axis.coordinate for x, axis in zip(equation.states, axes, strict=True)}
        self._place[equation.model.time.symbol] = k.scalar("time", F64)
        self._value, self._size = values[point], values.size
        self._cuts, self._choices = k.input("cuts", F64), k.input("choices", F64)
        self._toll, self._deepest = k.scalar("trespass", F64), k.scalar("deepest", F64)
        self._grace, self._clear = k.scalar("grace", F64), k.input("clear", F64)
        self._count = k.scalar("count of choices", I32)
        tolled = bool(equation.model.constraints)
        self._found = [differences(values, point, axis, i, self._cut, tolled) for i, axis in enumerate(axes)]
        self._second = {(i, i): d.curvature for i, d in enumerate(self._found)}
        self._values, self._lean = values, {}
        for i, j in itertools.combinations(range(len(axes)), 2):
            self._second[i, j], self._lean[i, j] = mixed(values, point, axes[i], axes[j])
            self._second[j, i] = self._second[i, j]
        self._central = [(d.behind + d.ahead) / 2 for d in self._found]
        self.terminal = self._at({})(equation.terminal)

    def _at(self, bindings: Mapping[Expr, Value]) -> Scope:
        return self._lowering.scope({**self._place, **bindings})

    def _cut(self, number: int, side: int, plain: Value) -> tuple[Value, Value]:
        """The value is known where the stopping set begins, and is continued in a line from there."""
        equation, axis = self._equation, self._axes[number]
        if equation.states[number] not in equation.stop.symbols:
            return plain, plain.like(0)
        cut = self._cuts[self._size * (2 * number + (side > 0)) + self._point]
        crossing = {equation.states[number]: axis.coordinate + axis.spacing * side / maths.maximum(cut, 1)}
        return select(cut > 0, (self._at(crossing)(equation.terminal) - self._value) * cut, plain), cut

    def worth(self, controls: Mapping[Expr, Value]) -> Value:
        equation, at = self._equation, self._at(controls)
        total = at(equation.running)
        if inside := {
            x: a.off_wall() for x, a in zip(equation.states, self._axes, strict=True) if "wall" in a.ends
        }:
            total = select(abs(total) < math.inf, total, self._at({**controls, **inside})(equation.running))
        for rate, found in zip(equation.drift, self._found, strict=True):
            total += at(rate) * select(at(rate) > 0, found.ahead, found.behind)
        total = self._with_spread(total, at)
        if equation.theta is not ZERO:
            for (i, p), (j, q) in itertools.product(enumerate(self._central), repeat=2):
                if equation.covariance[i][j] is not ZERO:
                    total += at(equation.covariance[i][j]) * at(equation.theta) * p * q / 2
        return total + self._trespass(at, controls) if equation.forbidding or equation.limiting else total

    def _with_spread(self, rest: Value, at: Scope) -> Value:
        covariance, axes = self._equation.covariance, self._axes
        noisy = [i for i, row in enumerate(covariance) if row[i] is not ZERO]
        terms = [at(covariance[i][i]) * 0.5 * self._second[i, i] for i in noisy]
        if not self._equation.correlated:
            return sum(terms, rest)
        total = sum(terms[1:], terms[0])
        for (i, j), lean in self._lean.items():
            if covariance[i][j] is not ZERO:
                total += at(covariance[i][j]) * self._second[i, j] + abs(at(covariance[i][j])) * lean
        cells = {
            (i, j): at(covariance[i][j]) * axes[i].inverse * axes[j].inverse for i in noisy for j in noisy
        }
        return rest + filtered(total, cells, self._values, self._point, axes, self._clear[self._point] > 0)

    def _trespass(self, at: Scope, controls: Mapping[Expr, Value]) -> Value:
        """The toll for breaking requirements. Past a few cells it is flat, to keep the value gentle."""
        equation, total = self._equation, self._value.like(0)
        cells = {x: axis.spacing for x, axis in zip(equation.states, self._axes, strict=True)}
        for each in equation.forbidding:
            deep = clamp(depth(each.test, at, cells) - self._grace, 0, self._deepest)
            if each.test.mentions("control"):  # a finite one, which can keep to it at once
                deep = select(deep > 0, self._deepest, 0)
            total += deep * self._toll
        if equation.limiting:
            total += select(self._excess(controls) > 1, self._deepest * self._toll, 0)
        return total

    def _excess(self, controls: Mapping[Expr, Value]) -> Value:
        """How far the real controls are from their requirements, in units of the slack."""
        equation, at = self._equation, self._at(controls)
        sizes = {c.symbol: (1 + abs(controls[c.symbol])) * _SLACK for c in equation.real}
        return sum((depth(each.test, at, sizes) for each in equation.limiting), self._value.like(0))

    def jumps(self, controls: Mapping[Expr, Value]) -> list[Jumps]:
        equation, at, found = self._equation, self._at(controls), []
        for i, axis in enumerate(self._axes):
            speed = at(equation.drift[i]) * axis.inverse
            spread = at(equation.covariance[i][i]) * (axis.inverse * axis.inverse / 2)
            if equation.theta is not ZERO:
                push = sum(at(a) * p for a, p in zip(equation.covariance[i], self._central, strict=True))
                spread += abs(at(equation.theta) * push) * (axis.inverse / 2)
            rates = (select(axis.on_wall(s), 0, spread + maths.maximum(speed * s, 0)) for s in (-1, 1))
            found.append(Jumps(*rates))
        return found

    def stiffness(self, jumps: Sequence[Jumps]) -> Value:
        """The rate of leaving the point, with the shorter way to the stopping set."""
        total = self._value.like(0)
        for pair, found in zip(jumps, self._found, strict=True):
            for rate, cut in zip(pair, found.cuts, strict=True):
                total += rate * maths.maximum(cut, 1)
        return total

    def minimum(self) -> tuple[Value, dict[Expr, Value], Value]:
        """Over the controls that do not stop: the least value (or inf) and where. Then a choice that stops
        (or -1)."""
        equation, k = self._equation, self._k
        best = _Best(k.value(0, F64), equation.controls)
        stopping = k.variable(k.value(-1, I32))
        with k.loop(self._count if equation.finite else 1) as row:
            chosen = self.choice(row)
            stops = self._at(chosen)(equation.stop, BOOL)
            stopping.value = select(stops, row, stopping.value)
            symbols = [control.symbol for control in equation.real]
            candidates = [chosen | dict(zip(symbols, real, strict=True)) for real in self._candidates(chosen)]
            for controls in itertools.chain(candidates, self._sliding(candidates)):
                best.offer(select(stops, math.inf, self.worth(controls)), controls)
        return best.least.value, best.where(), stopping.value

    def _sliding(self, candidates: Sequence[dict[Expr, Value]]) -> Iterator[dict[Expr, Value]]:
        """Mixes of two candidates that hold one state still. Walls need them, in a branch that only they
        take. So does policy iteration, which would otherwise cycle round a minimum."""
        everywhere = self._equation.model.endless and len(candidates) <= _MOST_MIXED
        real = [control.symbol for control in self._equation.real]
        for axis, rate in zip(self._axes, self._equation.drift, strict=True):
            if (everywhere or "wall" in axis.ends) and not rate.symbols.isdisjoint(real):
                walled = any_lane(axis.on_wall(-1) | axis.on_wall(1))
                with nullcontext() if everywhere else self._k.when(walled):
                    for a, b in itertools.combinations(candidates, 2):
                        first, second = self._at(a)(rate), self._at(b)(rate)
                        share = clamp(first / (first - second), 0, 1)
                        yield a | {u: a[u] + share * (b[u] - a[u]) for u in real}

    def choice(self, row: Value) -> dict[Expr, Value]:
        finite = self._equation.finite
        return {u: self._choices[row * len(finite) + place] for place, u in enumerate(finite)}

    def _candidates(self, chosen: dict[Expr, Value]) -> list[list[Value]]:
        """The formula's controls for the central slopes, and for each way to take them from one side: at a
        kink, that gives the viscosity solution."""
        formula = minimiser(self._equation)
        if formula.candidates is None:
            return [self._searched(chosen)]
        used = {s for candidate in formula.candidates for u in candidate for s in u.symbols}
        sides = [
            (d.behind, d.ahead) if p in used else (central,)
            for p, d, central in zip(formula.slopes, self._found, self._central, strict=True)
        ]
        known = chosen | {formula.curvatures[i][j]: second for (i, j), second in self._second.items()}
        found = []
        for slopes in dict.fromkeys([tuple(self._central), *itertools.product(*sides)]):
            at = self._at(known | dict(zip(formula.slopes, slopes, strict=True)))
            found += [[at(u) for u in candidate] for candidate in formula.candidates]
        return found

    def _searched(self, chosen: dict[Expr, Value]) -> list[Value]:
        """Scans the whole set, as shares of each control's range, then closes in on the best."""
        k, real = self._k, self._equation.real
        levels, symbols = _SCANNED[len(real)], [control.symbol for control in real]
        best = _Best(k.value(0.5, F64), symbols)

        def attempt(shares: dict[Expr, Value]) -> None:
            worth = self.worth(controls := self._placed(chosen, shares))
            if self._equation.coupling:  # no gain makes up for breaking one
                worth = select((excess := self._excess(controls)) > 1, excess * _LAST_RESORT, worth)
            best.offer(worth, shares)

        attempt(best.where())
        with k.loop(levels ** len(real)) as number:
            digits = [maths.floor((number.astype(F64) + 0.5) / levels**j) for j in range(len(real) + 1)]
            attempt({u: (digits[j] - digits[j + 1] * levels) / (levels - 1) for j, u in enumerate(symbols)})
        step = k.variable(k.value(0.5 / (levels - 1), F64), varying=False)
        with k.loop(_HALVINGS):
            # Coupled controls need several rounds at each length, to follow a valley.
            with k.loop(2 * len(real) - 1):
                for u, side in itertools.product(symbols, (-1, 1)):
                    shares = best.where()
                    attempt(shares | {u: clamp(shares[u] + step.value * side, 0, 1)})
            step.value /= 2
        found = self._placed(chosen, best.where())
        return [found[u] for u in symbols]

    def _placed(self, chosen: dict[Expr, Value], shares: Mapping[Expr, Value]) -> dict[Expr, Value]:
        """The controls at these shares, brought to the edge of any requirement that they break."""
        real, symbols = self._equation.real, list(shares)
        found = chosen | {c.symbol: self._stretched(c, shares[c.symbol], self._at(chosen)) for c in real}
        for each in list(self._equation.coupling) * _PROJECTIONS:
            steps = towards(each.test, self._at(found), symbols)
            at = self._at(found | {u: found[u] + step for u, step in zip(symbols, steps, strict=True)})
            found |= {c.symbol: at(clipped(c.symbol, c)) for c in real}
        return found

    def _stretched(self, control: Control, share: Value, at: Scope) -> Value:
        low, high = (at(end) for end in ends(control))
        rising, falling = share / (1 + 1 / _FARTHEST - share), (1 - share) / (share + 1 / _FARTHEST)
        bounded_below = select(high < math.inf, low * (1 - share) + high * share, low + rising)
        return select(
            low > -math.inf, bounded_below, select(high < math.inf, high - falling, (rising - falling) / 2)
        )


class _Best:
    """The least of the values offered, and what came with it. The first wins a tie, and NaN never does."""

    def __init__(self, start: Value, symbols: Sequence[Expr]) -> None:
        self.least = start.kernel.variable(start.like(math.inf))
        self._kept = {u: start.kernel.variable(start) for u in symbols}

    def offer(self, worth: Value, at: Mapping[Expr, Value]) -> None:
        better = worth < self.least.value
        self.least.value = select(better, worth, self.least.value)
        for u, kept in self._kept.items():
            kept.value = select(better, at[u], kept.value)

    def where(self) -> dict[Expr, Value]:
        return {u: kept.value for u, kept in self._kept.items()}
