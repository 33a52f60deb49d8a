"""States, controls and variables, with their sets and starts."""

from dataclasses import dataclass, field, replace

import numpy as np

from ocdsl.model.arrays import broadcast, reduce_all
from ocdsl.model.build.context import Mistake, shape_words
from ocdsl.model.build.definitions import Definitions
from ocdsl.model.build.laws import read_law
from ocdsl.model.build.names import is_free
from ocdsl.model.build.operators import contains
from ocdsl.model.expr import Expr, Kind
from ocdsl.model.flat import element_name
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import INF, apply, between
from ocdsl.model.model import Constraint, Distribution, Dynamics, Quantity, Set, State
from ocdsl_grammar import tree

_MOVING: tuple[Kind, ...] = ("time", "state", "control", "variable")


@dataclass
class Quantities:
    definitions: Definitions
    moving_bounds: list[Constraint] = field(default_factory=list)  # bounds that are not constant

    def __post_init__(self) -> None:
        self.read, self.context = self.definitions.read, self.definitions.read.context

    def chosen(self, declaration: tree.Declaration) -> Quantity:
        """A control or a variable."""
        name = declaration.name.id
        for part in (declaration.value, declaration.law):
            if part is not None:
                fix = f"write 'guess {name} = …' for a starting point, or 'param' for a constant"
                raise Mistake(
                    part, f"a {declaration.keyword} is chosen by the optimiser, so it takes no value", fix
                )
        if declaration.boundary:
            raise Mistake(declaration, f"only a state can be {declaration.boundary}", "leave the word out")
        symbol = self.context.lookup(name)
        return Quantity(symbol, self._set(declaration, symbol), declaration.span)

    def state(self, declaration: tree.Declaration, dynamics: tuple[Dynamics, ...]) -> State:
        symbol = self.context.lookup(declaration.name.id)
        values, boundary = self._set(declaration, symbol), declaration.boundary
        finite = [np.isfinite(self.context.value(end)) for end in (values.lower, values.upper)]
        if boundary and not (
            values.members is None and (np.minimum if boundary == "periodic" else np.maximum)(*finite).all()
        ):
            fix = f"write {symbol.name} in [-pi, pi] {boundary}"
            raise Mistake(declaration, f"a {boundary} state needs an interval with fixed ends", fix)
        if not values.real and not self.context.discrete:
            raise Mistake(
                values.span, "in continuous time a state takes real values", "write an interval: [a, b]"
            )
        start = self._start(declaration, symbol)
        if isinstance(start, Expr) and start.constant and declaration.value is not None:
            self._check_start(declaration.value, symbol, start, values, boundary == "periodic")
        return State(symbol, values, declaration.span, start, boundary, dynamics)

    def check_free_start(self, declaration: tree.Declaration, constraints: list[Constraint]) -> None:
        """A start may be left out only if a constraint speaks of it."""
        if declaration.value is None and declaration.law is None:
            name = declaration.name.id
            starts = [f for f in functionals(*(c.condition for c in constraints)) if f.op == "initial"]
            if not any(self.context.lookup(name) in f.symbols for f in starts):
                raise Mistake(
                    declaration,
                    f"state '{name}' has no start",
                    f"write {name} = 0, {name} = free or {name} ~ normal(0, 1)",
                )

    def _set(self, declaration: tree.Declaration, symbol: Expr) -> Set:
        written, unbounded = declaration.set, [broadcast(end, symbol.shape) for end in (-INF, INF)]
        if written is None:
            return Set(unbounded[0], unbounded[1], declaration.span)
        values = self.definitions.finite_sets.get(symbol.name) or self.read.set(written, symbol.shape)
        ends = [values.lower, values.upper]
        once = declaration.keyword == "variable"
        for side, end in enumerate(ends):
            if not end.constant:
                self.context.restrict(end, written, "this bound", *(("variable",) if once else _MOVING))
                test = apply("le", symbol, end) if side else apply("le", end, symbol)
                self.moving_bounds.append(Constraint(reduce_all("all", test), once, None, written.span))
                ends[side] = unbounded[side]
        lower, upper = (self.context.value(end).ravel() for end in ends)
        for k in np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))[:1]:
            message = f"the set of '{element_name([symbol], k)}' is empty: from {lower[k]:g} to {upper[k]:g}"
            raise Mistake(written, message, "write the lower end first")
        return replace(values, lower=ends[0], upper=ends[1])

    def _start(self, declaration: tree.Declaration, symbol: Expr) -> Expr | Distribution | None:
        if declaration.law is not None:
            return read_law(self.read, declaration.law, symbol.shape, ("variable",), wiener=False)
        written = declaration.value
        if written is None or (is_free(written) and "free" not in self.context.declared):
            return None
        fix = f"write {symbol.name} = free, and require initial({symbol.name}) == …"
        start = self.context.restrict(self.read(written), written, "a start", "variable", "unknown", fix=fix)
        if start.shape not in ((), symbol.shape):
            fix = f"declare it as {symbol.name}[{', '.join(map(str, start.shape))}]"
            raise Mistake(
                written,
                f"'{symbol.name}' is {shape_words(symbol.shape)}, but this is {shape_words(start.shape)}",
                fix,
            )
        return broadcast(start, symbol.shape)

    def _check_start(self, written: tree.Node, symbol: Expr, start: Expr, values: Set, wraps: bool) -> None:
        numbers = self.context.value(start)
        inside = np.isfinite(numbers)
        if values.real:
            slack = 1e-14 * apply("abs", start)  # a start that is on a bound, up to rounding
            inside &= (
                wraps or self.context.value(between(start, values.lower - slack, values.upper + slack)) != 0
            )
        else:
            inside &= self.context.value(contains(self.context, written, values, start)) != 0
        for k in np.flatnonzero(~inside)[:1]:
            message = f"'{element_name([symbol], k)}' starts at {numbers.flat[k]:g}, outside its set"
            raise Mistake(written, message, "change the start, or widen the set")
