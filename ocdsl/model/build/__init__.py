"""From a parsed file to its Model. Every statement is checked, whatever is wrong with the others."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import TypeVar

from ocdsl.model.build import hints, names
from ocdsl.model.build.bounds import absorbed
from ocdsl.model.build.context import Context, Mistake
from ocdsl.model.build.data import DataFiles
from ocdsl.model.build.definitions import Definitions
from ocdsl.model.build.dynamics import Equations
from ocdsl.model.build.expressions import MAX_DEPTH, Reader
from ocdsl.model.build.goals import Goals
from ocdsl.model.build.phases import Phasing
from ocdsl.model.build.quantities import Quantities
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model, Phase
from ocdsl_grammar import Parsed, tree
from ocdsl_grammar.diagnostics import Span

_S = TypeVar("_S", bound=tree.Statement)
_T = TypeVar("_T")
_MOST_REPORTED = 50


def build(parsed: Parsed, files: DataFiles, overrides: Mapping[str, Array]) -> Model:
    """Raises ProblemError with all of the file's mistakes, in the order of its lines."""
    if not parsed.complete:  # statements are missing, so anything more would be a false alarm
        raise ProblemError.at(parsed.source, *parsed.diagnostics)
    statements = parsed.statements
    stops = any(isinstance(s, tree.Stop) or _is_broken(s, "stop") for s in statements)
    context = Context(parsed.source, files, _is_discrete(statements), stops, list(parsed.diagnostics))
    with _room_to_recurse():
        model = _Builder(context, statements, overrides).model()
    if model is None:
        mistakes = sorted(set(context.diagnostics), key=lambda mistake: (mistake.span, mistake.message))
        raise ProblemError.at(parsed.source, *mistakes[:_MOST_REPORTED])
    return absorbed(model)


class _Builder:
    def __init__(
        self, context: Context, statements: Sequence[tree.Statement], overrides: Mapping[str, Array]
    ) -> None:
        self.context, self.statements, self.read = context, statements, Reader(context)
        self.phasing = Phasing(self.read, statements)
        self.definitions = Definitions(self.read, self.phasing, overrides)

    def model(self) -> Model | None:
        context, statements, definitions = self.context, self.statements, self.definitions
        self._define_names()
        equations = Equations(self.read, self.phasing, statements)
        goals, quantities = Goals(equations), Quantities(definitions)
        declared = {
            keyword: [
                s
                for s in self._of(tree.Declaration)
                if s.keyword == keyword and s is context.declared[s.name.id][0]
            ]
            for keyword in ("state", "control", "variable", "noise", "unknown")
        }
        states = self._each(
            declared["state"],
            lambda s: quantities.state(s, equations.dynamics.get(context.lookup(s.name.id), ())),
        )
        controls, variables = (self._each(declared[k], quantities.chosen) for k in ("control", "variable"))
        required = self._each(self._of(tree.Require), goals.constraints)
        constraints = [*quantities.moving_bounds, *(c for group in required for c in group)]
        if len(required) == len(self._of(tree.Require)) and not any(
            _is_broken(s, "require") for s in statements
        ):
            self._each(declared["state"], lambda s: quantities.check_free_start(s, constraints))
        phases = self._phases(equations)
        stop = self._single(tree.Stop, "'stop when'", "join the conditions with 'or'", goals.stop)
        observations = self._each(self._of(tree.Observe), goals.observation)
        objective = self._single(tree.Objective, "an objective", "add the terms up in one", goals.objective)
        preference = self._single(
            tree.SolveWith, "'solve with'", "keep one", lambda s: hints.preference(self.read, s)
        )
        guesses, domains = (
            hints.guesses(self.read, self.phasing, statements),
            hints.domains(self.read, statements),
        )
        if context.diagnostics:
            return None
        noises, unknowns = (
            tuple(definitions.randoms[s.name.id] for s in declared[k]) for k in ("noise", "unknown")
        )
        return Model(
            source=context.source,
            params=tuple(definitions.params[param.name.id] for param in self._of(tree.Param)),
            time=context.time,
            states=states,
            controls=controls,
            variables=variables,
            noises=noises,
            unknowns=unknowns,
            lets=MappingProxyType(
                {
                    n: equations.resolved(definitions.lets[n])
                    for n in context.declared
                    if n in definitions.lets
                }
            ),
            phases=phases,
            constraints=tuple(constraints),
            stop=stop,
            observations=observations,
            objective=objective,
            guesses=MappingProxyType(guesses),
            domains=MappingProxyType(domains),
            preference=preference,
            places=MappingProxyType({expr: tuple(spans) for expr, spans in context.places.items()}),
            loaded=context.files.loaded,
        )

    def _define_names(self) -> None:
        context = self.context
        names.declare(context, self.statements)
        self._single(tree.Time, "a 'time'", "keep one", lambda time: time)
        if not self._of(tree.Time) and not context.diagnostics:
            fix = "add 'time t in [0, T]' for continuous time, or 'time t in 0..T' for discrete"
            context.report(Mistake(Span(1, 1, 1, 2), "the problem has no 'time' statement", fix))
        names.report_unknown(context, self.statements)
        for name in names.in_order(context, self.phasing.statements):
            with context.reporting():
                self.definitions.define(name)

    def _phases(self, equations: Equations) -> tuple[Phase, ...]:
        phasing, jumps = self.phasing, equations.jumps(self.statements)
        with self.context.reporting():
            if phasing.names and any(s.keyword == "noise" for s in self._of(tree.Declaration)):
                raise Mistake(
                    phasing.statements[0],
                    "phases are for problems without noise",
                    "use 'if' on the time instead",
                )
            return tuple(
                Phase(phase.name.id, phasing.ends[k], MappingProxyType(jumps[k]), phase.span)
                for k, phase in enumerate(phasing.statements)
            )
        return ()

    def _of(self, kind: type[_S]) -> list[_S]:
        return [statement for statement in self.statements if isinstance(statement, kind)]

    def _each(self, statements: Iterable[_S], build: Callable[[_S], _T]) -> tuple[_T, ...]:
        built = []
        for statement in statements:
            with self.context.reporting():
                built.append(build(statement))
        return tuple(built)

    def _single(self, kind: type[_S], what: str, fix: str, build: Callable[[_S], _T]) -> _T | None:
        statements = self._of(kind)
        for repeat in statements[1:]:
            self.context.report(
                Mistake(repeat, f"there is already {what}, on line {statements[0].span.line}", fix)
            )
        return next(iter(self._each(statements, build)), None)


def _is_broken(statement: tree.Statement, keyword: str) -> bool:
    return isinstance(statement, tree.Broken) and statement.keyword == keyword


def _is_discrete(statements: Sequence[tree.Statement]) -> bool:
    """By the horizon or, so that a mistake there brings no others after it, by the dynamics."""
    for statement in statements:
        if isinstance(statement, tree.Time) and isinstance(statement.over, tree.Range | tree.Array):
            return isinstance(statement.over, tree.Range)
    return any(isinstance(s, tree.Assignment) and s.kind == "step" for s in statements)


@contextmanager
def _room_to_recurse() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 12 * MAX_DEPTH)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
