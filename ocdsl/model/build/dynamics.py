"""Each state's equations: ODEs, SDEs, steps and jumps."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ocdsl.model.arrays import broadcast
from ocdsl.model.build.context import DT, AlreadyReported, Context, Mistake, Scope, following
from ocdsl.model.build.expressions import Reader
from ocdsl.model.build.phases import Phasing
from ocdsl.model.build.pieces import Layout, Piece, read_pieces
from ocdsl.model.calculus import exceeding
from ocdsl.model.errors import suggestion
from ocdsl.model.expr import Expr, Shape
from ocdsl.model.graph import ONE, ZERO, substitute
from ocdsl.model.model import Dynamics
from ocdsl_grammar import tree


class Equations:
    """Reads the dynamics of all states, and puts them in for `next(x)` or `dx` wherever those are used."""

    def __init__(self, read: Reader, phasing: Phasing, statements: Sequence[tree.Statement]) -> None:
        self.read, self.phasing, self.context = read, phasing, read.context
        self.dynamics: dict[Expr, tuple[Dynamics, ...]] = {}
        self._changes: dict[Expr, Expr] = {}
        declared = self.context.declared
        differentials = ["dt", *(f"d{name}" for name in declared if self.context.keyword(name) == "noise")]
        self._hidden_differentials = [name for name in differentials if name in declared]
        written, unreadable = self._by_state(statements)
        pieces: dict[Expr, list[Piece]] = {}
        for name, equations in written.items():
            with self.context.reporting():
                state = self.context.lookup(name)
                if not equations and name not in unreadable:
                    raise self._none_for(name, name, "")
                found = self._pieces(state, equations)
                if name not in unreadable:
                    pieces[state] = found
        for state in self._in_order(pieces):
            with self.context.reporting():
                self._assemble(state, pieces[state])

    def resolved(self, expr: Expr) -> Expr:
        pending = [s for s in expr.symbols if s.data.kind == "auxiliary"]
        if any(s not in self._changes for s in pending):
            raise AlreadyReported
        return substitute(expr, {s: self._changes[s] for s in pending}) if pending else expr

    def _by_state(
        self, statements: Sequence[tree.Statement]
    ) -> tuple[dict[str, list[tree.Assignment]], set[str]]:
        context = self.context
        written: dict[str, list[tree.Assignment]] = {
            n: [] for n in context.declared if context.keyword(n) == "state"
        }
        unreadable: set[str] = set()
        for statement in statements:
            if isinstance(statement, tree.Broken) and not statement.keyword:
                unreadable |= {word for name in statement.names for word in (name, name[1:])}
            elif isinstance(statement, tree.Assignment) and statement.kind in ("ode", "sde", "step"):
                name = statement.name.id
                state = name[1:] if statement.kind == "sde" and name[0] == "d" else name
                if state in written and (statement.kind != "sde" or state != name):
                    written[state].append(statement)
                    continue
                unreadable |= {name, suggestion(state, written, "''").split("'")[1]}
                if not isinstance(context.declared.get(state, [None])[0], tree.Broken):
                    context.report(self._not_a_state(statement, state, list(written)))
        return written, unreadable

    def _not_a_state(self, statement: tree.Assignment, state: str, states: list[str]) -> Mistake:
        name, keyword = statement.name.id, self.context.keyword(state)
        if statement.kind == "sde" and (name == state or (not keyword and name in states)):
            if name in states:
                return Mistake(
                    statement.name, f"this sets the state '{name}' itself", f"write {self._form(name)}"
                )
            fix = f"write 'param {name} = …' for a constant, or 'let {name} = …'"
            return Mistake(statement.name, f"'{name} = …' needs a keyword", fix)
        if keyword:
            fix = (
                f"to limit its rate, make '{state}' a state and its rate the control"
                if keyword == "control"
                else ""
            )
            return Mistake(
                statement.name, f"the {keyword} '{state}' has no dynamics", fix or "only a state has"
            )
        return Mistake(
            statement.name,
            f"unknown state '{state}'",
            suggestion(state, states, f"declare it: state {state} = 0"),
        )

    def _form(self, name: str) -> str:
        return f"next({name}) = …" if self.context.discrete else f"{name}' = … or d{name} = …"

    def _none_for(self, name: str, element: str, when: str) -> Mistake:
        declaration = self.context.declared[name][0]
        return Mistake(declaration, f"state '{element}' has no dynamics{when}", f"add {self._form(element)}")

    def _pieces(self, state: Expr, equations: Sequence[tree.Assignment]) -> list[Piece]:
        """Each piece's value is the state's change: `dx`, or `next(x)`."""
        context = self.context
        pieces: list[Piece] = []
        complete = 0
        for equation in equations:

            def change(scope: Scope, _: Shape, equation: tree.Assignment = equation) -> list[Expr]:
                value = self.read(equation.value, scope)
                if equation.kind == "sde":
                    kinds = (*context.along_path, "increment", "dt", "auxiliary")
                    return [context.restrict(value, equation.value, "an SDE", *kinds)]
                fix = f"write an SDE: d{state.name} = …*dt + …*dW"
                context.restrict(
                    value,
                    equation.value,
                    "an ODE" if equation.kind == "ode" else "a step",
                    *context.along_path,
                    fix=fix,
                )
                return [value * DT if equation.kind == "ode" else value]

            with context.reporting():
                if (equation.kind == "step") != context.discrete:
                    message = f"time is {context.time_kind}, and this equation is not"
                    other = "time t in [0, T]" if context.discrete else "time t in 0..T"
                    raise Mistake(equation, message, f"write {self._form(state.name)}, or {other}")
                for name in self._hidden_differentials if equation.kind == "sde" else ():
                    line = context.declared[name][0].span.line
                    message = f"in an SDE, '{name}' is a differential, but line {line} defines it"
                    raise Mistake(equation, message, "rename or remove that; methods choose their own steps")
                pieces += read_pieces(self.read, equation, state.shape, change, Scope(every_step=True))
                complete += 1
        if complete < len(equations):
            raise AlreadyReported
        return pieces

    def _in_order(self, pieces: Mapping[Expr, list[Piece]]) -> list[Expr]:
        stand_ins = {following(state): state for state in pieces}
        needs = {
            state: sorted(
                {stand_ins[s] for p in found for s in p.values[0].symbols if s in stand_ins}, key=repr
            )
            for state, found in pieces.items()
        }
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            names = [
                f"next({s.name})" if self.context.discrete else f"d{s.name}" for s in error.args[1][::-1]
            ]
            message = f"'{names[0]}' is defined in terms of itself: {' → '.join(names)}"
            statement = pieces[error.args[1][0]][0].statement
            self.context.report(Mistake(statement, message, "use the present state on the right"))
            return []

    def _assemble(self, state: Expr, pieces: list[Piece]) -> None:
        pieces = [replace(piece, values=self._split(piece)) for piece in pieces]
        phases, changes = [], []
        for number, chosen in enumerate(self.phasing.pieces(pieces)):
            layout = Layout(self.context, state.name, "dynamics", chosen, state.shape)
            if layout.missing:
                raise self._none_for(state.name, layout.missing, self.phasing.during(number, pieces))
            change, rate, diffusion = (self.phasing.within(number, layout.array(k)) for k in range(3))
            phases.append(Dynamics(rate, diffusion, chosen[0].statement.span))
            changes.append(change)
        self.dynamics[state] = tuple(phases)
        self._changes[following(state)] = self.phasing.by_time(changes)

    def _split(self, piece: Piece) -> tuple[Expr, Expr, Expr]:
        """The change, and its drift and diffusion."""
        change = self.resolved(piece.values[0])
        if self.context.discrete:
            return change, change, ZERO
        increments = {s: broadcast(ZERO, s.shape) for s in change.symbols if s.data.kind == "increment"}
        if (culprit := exceeding(change, [DT, *increments], 1)) is not None:
            span = next(
                (p for p in self.context.places.get(culprit, ()) if piece.statement.span.covers(p)), None
            )
            fix = "write f*dt + g*dW; dW already has the size of sqrt(dt)"
            raise Mistake(
                span or piece.statement, "an SDE must be linear in dt and the noises' differentials", fix
            )
        if substitute(change, {DT: ZERO, **increments}) is not ZERO:
            raise Mistake(piece.statement, "a term of this SDE has no differential", "multiply it by dt")
        return change, substitute(change, {DT: ONE, **increments}), substitute(change, {DT: ZERO})

    def jumps(self, statements: Sequence[tree.Statement]) -> list[dict[Expr, Expr]]:
        """For each phase, the new value of each state that jumps after it."""
        context = self.context
        pieces: dict[tuple[int, Expr], list[Piece]] = {}
        for jump in (s for s in statements if isinstance(s, tree.Jump)):

            def value(scope: Scope, _: Shape, jump: tree.Jump = jump) -> list[Expr]:
                return [
                    context.restrict(
                        self.read(jump.value, scope), jump.value, "a jump", "time", "state", "variable"
                    )
                ]

            with context.reporting():
                state, number = named(context, jump.name, "jump", "state"), self.phasing.number(jump.after)
                if number == len(self.phasing.names) - 1:
                    raise Mistake(jump.after, "nothing comes after the last phase", "name an earlier one")
                pieces.setdefault((number, state), []).extend(
                    read_pieces(self.read, jump, state.shape, value)
                )
        found: list[dict[Expr, Expr]] = [{} for _ in self.phasing.names]
        for (number, state), given in pieces.items():
            with context.reporting():
                found[number][state] = Layout(context, state.name, "a jump", given, state.shape).array(
                    default=state
                )
        return found


def named(context: Context, name: tree.Name, statement: str, *keywords: str) -> Expr:
    """The symbol on the left of a statement, which must be declared by one of these keywords."""
    if context.keyword(name.id) in keywords:
        return context.lookup(name.id)
    wanted = "a " + " or ".join(filter(None, [", ".join(keywords[:-1]), keywords[-1]]))
    known = [word for word in context.declared if context.keyword(word) in keywords]
    raise Mistake(
        name,
        f"'{statement}' is for {wanted}, and '{name.id}' is not one",
        suggestion(name.id, known, f"name {wanted}"),
    )
