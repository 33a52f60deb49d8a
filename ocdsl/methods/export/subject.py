"""The problem as every routine sees it: one flat vector of params, and what follows from those."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.structure import active_noises
from ocdsl.lowering.kernel import Lowering, Window, laid_out
from ocdsl.methods.export.plain import Plain, PlainLowering
from ocdsl.methods.export.sizes import sizing
from ocdsl.methods.sampling.laws import cholesky_entries, normals_for, root_symbol, roots
from ocdsl.methods.sampling.process import TEMPERATURE, TINY
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.arrays import broadcast, reduce_all
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, NAN, ONE, apply, combine, const, substitute, symbol, table
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution
from ocdsl_codegen import BOOL, Type, Value
from ocdsl_codegen.targets.standalone.routine import Data, Parameter, Routine

Bindings = Mapping[Expr, Value | Window]

_MOST_FACTORISED = 30  # the order of a covariance whose root is written out


class LeftOut(Exception):
    """Why the file cannot have some routine."""


@dataclass(frozen=True)
class Machine:
    real: Type  # of the paths
    lanes: int | None = None  # by default, each kernel's own choice for this processor
    most_tasks: int = 1


class Subject:
    """A `variable` counts as a param, with the solution's value or else the file's guess."""

    def __init__(self, model: Model, solution: Solution | None, machine: Machine) -> None:
        self.model, self.machine = model, machine
        self.sign = -1 if model.objective and model.objective.maximize else 1
        counted = sizing(model)
        self.fixed = [p.symbol for p in model.params if p.symbol.name in counted]
        derived = [
            p for p in model.params if p.symbol not in self.fixed and p.definition.symbols - {*self.fixed}
        ]
        self.derived = [p.symbol for p in derived]
        self.stand_ins = {v.symbol: symbol(v.name, "param", v.shape) for v in model.variables}
        values = {
            s: value for s, value in model.param_values.items() if s not in (*self.fixed, *self.derived)
        }
        values |= {param: _chosen(model, v, solution) for v, param in self.stand_ins.items()}
        self.params = list(values)
        self.defaults = Data("PARAMS", np.concatenate([np.empty(0), *(v.ravel() for v in values.values())]))
        self._definitions = {s: table(model.param_values[s]) for s in self.fixed} | self.stand_ins
        self._definitions |= {TINY: const(float(np.sqrt(np.finfo(machine.real).eps))), TEMPERATURE: ONE}
        self._definitions |= {p.symbol: p.definition for p in derived}
        self._assumed = self._factorise()

    def resolved(self, expr: Expr, definitions: Mapping[Expr, Expr] | None = None) -> Expr:
        """In terms of the vector's params."""
        known = {**self._definitions, **(definitions or {})}
        while pending := expr.symbols & known.keys():
            expr = substitute(expr, {s: known[s] for s in pending})
        return expr

    def entry(self, routine: Routine, definitions: Mapping[Expr, Expr] | None = None) -> "Frame":
        """Adds the argument `params`."""
        return Frame(
            self, routine, routine.given("params", size(self.params), default=self.defaults), definitions
        )

    @property
    def starts(self) -> list[Expr]:
        """NaN where the start is random or free."""
        return [broadcast(s.start if isinstance(s.start, Expr) else NAN, s.shape) for s in self.model.states]

    def unchanged(self, exprs: Iterable[Expr]) -> Expr:
        """Whether these, and all that any kernel's form rests on, are as they were in the file."""
        model, tests = self.model, [ONE]
        for e in dict.fromkeys([*exprs, *self._assumed]):
            if e.constant and not e.free and self.resolved(e).symbols:
                old = table(model.value(e))
                rounding = table(np.asarray(1e-12 * abs(np.nan_to_num(model.value(e), posinf=0, neginf=0))))
                tests.append(apply("or", apply("eq", e, old), apply("le", apply("abs", e - old), rounding)))
        for s, value in model.param_values.items():
            if np.isinf(value).any():  # an infinite limit has been left out, or made a wall
                tests.append(
                    apply("or", apply("lt", apply("abs", table(value)), INF), apply("eq", s, table(value)))
                )
        return combine("and", [reduce_all("all", test) for test in tests])

    def _factorise(self) -> list[Expr]:
        """Defines the roots of the noises' covariances, and gives what the way of drawing depends on."""
        model, found = self.model, roots(self.model)
        assumed: list[Expr] = []
        for noise in model.noises:
            root = root_symbol(normals_for(noise.symbol, noise.law))
            if root in found:
                small = root.shape[0] <= _MOST_FACTORISED
                self._definitions[root] = (
                    cholesky_entries(noise.law.arguments[0]) if small else table(found[root])
                )
            if noise.law.name in ("poisson", "binomial") or (root in found and not small):
                assumed += noise.law.arguments
        if len(active_noises(model)) < len(model.noises):
            parts = [e for e in model.expressions if e.mentions("increment", "noise")]
            parts += [argument for noise in model.noises for argument in noise.law.arguments]
            used = {s for part in parts for s in part.symbols}
            assumed += [s for s, value in model.param_values.items() if s in used and not value.all()]
        return assumed


class Frame:
    """Within one routine."""

    def __init__(
        self, subject: Subject, routine: Routine, params: Parameter, definitions: Mapping[Expr, Expr] | None
    ) -> None:
        self.subject, self.routine, self.params = subject, routine, params
        model = subject.model
        named = {s: s.name for s in (*subject.params, *subject.derived, *model.x, *model.u)}
        named |= {value: name for name, value in model.lets.items() if not value.whole and value.args}
        labels = {subject.resolved(e): name for e, name in named.items() if not e.shape}
        self._lowering = PlainLowering(routine, lambda e: subject.resolved(e, definitions), labels)

    def at(self, *bindings: Bindings) -> Plain:
        """A new scope. What it computes inside a loop or a branch must stay there."""
        known = dict(places(self.params, self.subject.params))
        return self._lowering.at(known | {s: value for more in bindings for s, value in more.items()})

    def require(self, scope: Plain, condition: Expr, failure: str) -> None:
        if condition is not ONE:
            self.routine.require(scope.value(condition, BOOL), failure)

    def start(self, state: Parameter) -> Parameter:
        """Within its periodic and reflecting sets, and in the paths' precision."""
        model = self.subject.model
        start = self.routine.local("start", size(model.x), self.subject.machine.real)
        self.at(places(state, model.x)).put(Window(start), [confined(s, s.symbol) for s in model.states])
        return start

    def constants(self, scope: Plain, lowering: Lowering) -> Parameter:
        """The table that a launch would have had from NumPy."""
        array = self.routine.local("constants", lowering.constants.size, lowering.real)
        scope.put(Window(array), list(lowering.constants.offsets))
        return array


def places(array: Parameter, symbols: Sequence[Expr]) -> Bindings:
    return {s: window for window, s in laid_out(Window(array), symbols)}


def _chosen(model: Model, variable: Expr, solution: Solution | None) -> Array:
    if solution and variable.name in solution.variables:
        return np.broadcast_to(np.asarray(solution.variables[variable.name], float), variable.shape)
    guess = model.guesses.get(variable, NAN)
    return np.broadcast_to(model.value(guess if guess.constant else NAN), variable.shape)
