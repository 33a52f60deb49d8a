"""The Model: everything that a problem file says, checked, with nothing left to look up."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, Shape
from ocdsl_grammar.diagnostics import Source, Span


@dataclass(frozen=True, eq=False)
class Param:
    symbol: Expr
    value: Array
    definition: Expr  # in terms of other params
    span: Span


@dataclass(frozen=True)
class Horizon:
    symbol: Expr
    discrete: bool
    start: Expr  # of params and variables
    end: Expr
    span: Span


@dataclass(frozen=True)
class Set:
    """Where a quantity lies. The ends have its shape, hold only params, and may be infinite."""

    lower: Expr
    upper: Expr
    span: Span
    integer: bool = False
    members: Expr | None = None  # a vector that each element is chosen from, or a matrix of whole rows
    labels: tuple[str, ...] = ()  # of an enum

    @property
    def real(self) -> bool:
        return not self.integer and self.members is None


SEPARATE_LAWS, REAL_LAWS = ("choice", "bernoulli", "binomial", "poisson"), ("normal", "uniform", "beta")


@dataclass(frozen=True)
class Distribution:
    """Each argument has the quantity's shape; those of `choice` have a further axis, one entry an outcome.

    The argument of `wiener` is the variances, or the covariance matrix of a vector.
    """

    name: str
    arguments: tuple[Expr, ...]
    span: Span


@dataclass(frozen=True)
class Quantity:
    """A control or a variable. A `require` that is a plain constant bound has been moved into its set."""

    symbol: Expr
    set: Set
    span: Span

    @property
    def name(self) -> str:
        return self.symbol.name

    @property
    def shape(self) -> Shape:
        return self.symbol.shape


@dataclass(frozen=True)
class Dynamics:
    """`dx = rate*dt + diffusion`, or `next(x) = rate`. Both have the state's shape."""

    rate: Expr
    diffusion: Expr  # linear in the noises' increments; zero for an ODE or a step
    span: Span


@dataclass(frozen=True)
class State(Quantity):
    start: Expr | Distribution | None  # an Expr may hold variables; None is a free start
    boundary: Literal["periodic", "reflecting"] | None
    dynamics: tuple[Dynamics, ...]  # one for each phase, or just one


@dataclass(frozen=True)
class Random:
    """A noise or an unknown. The symbol of a Wiener noise `W` is named `W` and stands for `dW`."""

    symbol: Expr
    law: Distribution
    span: Span


@dataclass(frozen=True)
class Phase:
    name: str
    end: Expr
    jumps: Mapping[Expr, Expr]  # a state's symbol, and its value just after this phase
    span: Span


@dataclass(frozen=True)
class Constraint:
    """A scalar condition, which `conditions.relations` takes apart."""

    condition: Expr
    once: bool  # it holds only functionals and variables; otherwise it binds at every time
    phases: tuple[int, ...] | None  # positions in `Model.phases`; None is always
    span: Span


@dataclass(frozen=True)
class Stop:
    condition: Expr
    span: Span


@dataclass(frozen=True)
class Observation:
    data: Expr  # one row a time
    law: Distribution  # of one row
    times: Expr
    span: Span


@dataclass(frozen=True)
class Term:
    """One summand of the objective, with its sign."""

    label: str
    value: Expr
    span: Span


@dataclass(frozen=True)
class Objective:
    maximize: bool
    value: Expr  # the sum of the terms: of functionals, params and variables
    terms: tuple[Term, ...]
    span: Span


@dataclass(frozen=True)
class Preference:
    """`solve with`. An option is a number, a bare word, or an Expr that depends on the path."""

    method: str
    options: Mapping[str, Any]
    span: Span
    option_spans: Mapping[str, Span]


@dataclass(frozen=True, eq=False)
class Model:
    """Quantities are in the order of the file. A flat vector joins them in that order, row by row."""

    source: Source
    params: tuple[Param, ...]
    time: Horizon
    states: tuple[State, ...]
    controls: tuple[Quantity, ...]
    variables: tuple[Quantity, ...]
    noises: tuple[Random, ...]
    unknowns: tuple[Random, ...]
    lets: Mapping[str, Expr]
    phases: tuple[Phase, ...]
    constraints: tuple[Constraint, ...]
    stop: Stop | None
    observations: tuple[Observation, ...]
    objective: Objective | None
    guesses: Mapping[Expr, Expr]  # by symbol: of time, params and variables; NaN for an element with none
    domains: Mapping[Expr, tuple[Expr, Expr]]  # by symbol; NaN likewise
    preference: Preference | None
    places: Mapping[Expr, tuple[Span, ...]]  # where each expression was written
    loaded: Mapping[tuple[str, str | None], Array]  # what `load` has read, by file and column

    @cached_property
    def param_values(self) -> Mapping[Expr, Array]:
        return MappingProxyType({param.symbol: param.value for param in self.params})

    @cached_property
    def value(self) -> Evaluator:
        """Call it on an expression of params."""
        return Evaluator(self.param_values)

    def at(self, point: Mapping[Expr, ArrayLike]) -> Evaluator:
        """An evaluator with the params and these further values."""
        return Evaluator({**self.param_values, **point})

    @cached_property
    def x(self) -> list[Expr]:
        """The states' symbols."""
        return [state.symbol for state in self.states]

    @cached_property
    def u(self) -> list[Expr]:
        """The controls' symbols."""
        return [control.symbol for control in self.controls]

    @cached_property
    def w(self) -> list[Expr]:
        """The noises' symbols."""
        return [noise.symbol for noise in self.noises]

    @property
    def expressions(self) -> list[Expr]:
        """All that is computed along a path: dynamics, laws, conditions and the objective."""
        found = [e for state in self.states for d in state.dynamics for e in (d.rate, d.diffusion)]
        found += [value for phase in self.phases for value in phase.jumps.values()]
        laws = [noise.law for noise in self.noises] + [observed.law for observed in self.observations]
        found += [argument for law in laws for argument in law.arguments]
        found += [part.condition for part in (*self.constraints, self.stop) if part]
        return found + ([self.objective.value] if self.objective else [])

    @property
    def endless(self) -> bool:
        return self.time.end.constant and bool(np.isinf(self.value(self.time.end)))

    def bounded(self, quantity: Quantity) -> bool:
        """Whether its set rules out any real value."""
        ends = (self.value(quantity.set.lower), self.value(quantity.set.upper))
        return not quantity.set.real or any(np.isfinite(end).any() for end in ends)

    def locate(self, expr: Expr, statement: Span) -> Span:
        """Where `expr` stands in this statement, or in a `let`; failing that, the statement."""
        places = self.places.get(expr, ())
        return next((p for p in places if statement.covers(p)), places[0] if places else statement)
