"""What is asked of the paths: constraints, stopping, observations and the objective."""

from dataclasses import dataclass

from ocdsl.model.arrays import from_rows, reduce_all
from ocdsl.model.build.context import Extent, Mistake, Scope, shape_words
from ocdsl.model.build.dynamics import Equations
from ocdsl.model.build.laws import read_law
from ocdsl.model.build.operators import is_test, truth
from ocdsl.model.expr import CONDITIONS, Expr, postorder
from ocdsl.model.functionals import INSTANTS, bare, functionals
from ocdsl.model.graph import ONE, apply, combine, get, indices, rebuild, reduce, substitute, where
from ocdsl.model.model import Constraint, Objective, Observation, Stop, Term
from ocdsl_grammar import tree, unparse


@dataclass
class Goals:
    equations: Equations

    def __post_init__(self) -> None:
        self.read, self.context, self.phasing = (
            self.equations.read,
            self.equations.context,
            self.equations.phasing,
        )

    def constraints(self, statement: tree.Require) -> list[Constraint]:
        context, clause = self.context, statement.clause
        families = self.read.families(
            clause.loops, clause.condition, Scope(), lambda scope: self._test(statement.condition, scope)
        )
        parts = [reduce("all", f.over, where(f.guard, reduce_all("all", f.item), ONE)) for f in families]
        condition = combine("and", [ONE, *parts])
        instants = (f for f in functionals(condition) if f.op in INSTANTS and f.args[-1].op in CONDITIONS)
        condition = substitute(condition, {f: _compared_outside(f) for f in instants})
        context.forbid(
            condition, statement, "a constraint cannot hold {}", "leave out '{}'", *context.along_path
        )
        for functional in functionals(condition):
            if functional.op in ("variance", "risk_sensitive", "kl"):
                message = f"a constraint binds each path, so it cannot hold '{functional.op}(…)'"
                raise Mistake(statement, message, "put it in the objective, with a weight")
        phases = self.phasing.numbers(clause)
        if condition.constant:
            if not context.value(condition):
                raise Mistake(
                    statement, "this can never hold", "it is false with these params, whatever the path"
                )
            return []
        once = all(s.data.kind in ("param", "variable", "unknown") for s in bare(condition))
        if once and phases:
            raise Mistake(
                clause.phases[0], "this binds the path once, not during a phase", "leave out 'during'"
            )
        condition = self.equations.resolved(condition)
        numbers = phases or range(len(self.phasing.names))
        each = {k: self.phasing.within(k, condition) for k in numbers} if not condition.whole else {}
        if all(part is condition for part in each.values()):
            return [Constraint(condition, once, phases, statement.span)]
        return [Constraint(part, False, (k,), statement.span) for k, part in each.items() if part is not ONE]

    def _test(self, node: tree.Expression, scope: Scope) -> Expr:
        """A condition. A plain number here is a comparison that has lost its right side."""
        value = self.read(node, scope)
        flags = all(s.constant or self.context.extents.get(s) == Extent(0, 1) for s in value.symbols)
        if not is_test(get(value, *indices(value.shape))) and not flags and not _is_look_up(value):
            raise Mistake(
                node, f"'{self.context.quote(node)}' is a number, not a condition", "compare it: … == 0"
            )
        return truth(value)

    def stop(self, statement: tree.Stop) -> Stop:
        context = self.context
        condition = self._test(statement.condition, Scope())
        context.restrict(
            condition, statement, "'stop when'", "time", "state", "control", "variable", "unknown"
        )
        if condition.size != 1:
            raise Mistake(statement, "this is one condition for each element", "write any(…) or all(…)")
        return Stop(reduce_all("all", condition), statement.span)

    def observation(self, statement: tree.Observe) -> Observation:
        context = self.context
        data = context.restrict(self.read(statement.data), statement.data, "the data")
        times = context.restrict(self.read(statement.times), statement.times, "the times")
        if not times.shape:
            data, times = from_rows([data]), from_rows([times])
        if len(times.shape) != 1 or data.shape[:1] != times.shape:
            message = f"the data are {shape_words(data.shape)}, but the times are {shape_words(times.shape)}"
            raise Mistake(statement, message, "give one entry, or one row, for each time")
        context.check_times(times, statement.times)
        kinds = ("time", "state", "control", "variable", "unknown")
        law = read_law(self.read, statement.law, data.shape[1:], kinds, wiener=False)  # type: ignore[arg-type]
        return Observation(data, law, times, statement.span)

    def objective(self, statement: tree.Objective) -> Objective:
        written = statement.value
        summands = [("+", written)]
        if isinstance(written, tree.Chain) and written.operators[0] in "+-":
            summands = list(zip(("+", *written.operators), written.operands, strict=True))
        terms: dict[str, Term] = {}
        for sign, node in summands:
            with self.context.reporting():
                value = self._term(node)
                label = unparse(tree.Unary("-", node, span=node.span) if sign == "-" else node)
                value = -value if sign == "-" else value
                terms[label] = Term(label, terms[label].value + value if label in terms else value, node.span)
        total = apply("add", 0, *(term.value for term in terms.values()))
        return Objective(statement.sense == "maximize", total, tuple(terms.values()), statement.span)

    def _term(self, node: tree.Expression) -> Expr:
        context, value = self.context, self.read(node)
        over_time = "total" if context.discrete else "integral"
        fix = f"put it inside {over_time}(…) for a running cost, or final(…) for an end cost"
        context.forbid(value, node, "the objective holds {} at no set time", fix, "variable", "unknown")
        if value.shape:
            raise Mistake(
                node,
                f"the objective must be one number, and this is {shape_words(value.shape)}",
                "add it up with sum(…)",
            )
        outside_sums = postorder(value, children=lambda e: () if e.op in ("total", "average") else e.args)
        if any(e.op == "kl" for e in outside_sums):
            raise Mistake(node, "kl(…) is a cost at each step", "put it inside total(…)")
        return self.equations.resolved(value)


def _is_look_up(value: Expr) -> bool:
    """Such as `wall[row, col]`, in a table of zeros and ones."""
    value = value.args[1] if value.op == "where" else value
    return value.op == "get" and value.args[0].constant


def _compared_outside(instant: Expr) -> Expr:
    """`at(1, x >= 0)` as `at(1, x) >= 0`, which is the form that methods take apart."""
    done: dict[Expr, Expr] = {}
    for e in postorder(instant.args[-1], children=lambda e: e.args if e.op in CONDITIONS else ()):
        if e.op in CONDITIONS:
            done[e] = rebuild(e, [done[arg] for arg in e.args])
        else:
            done[e] = e if e.constant else apply(instant.op, *instant.args[:-1], e)
    return done[instant.args[-1]]
