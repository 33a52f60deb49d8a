"""Which statement defines each name, which names are unknown, and the order in which to define them."""

import dataclasses
import graphlib
from collections.abc import Iterator, Sequence

from ocdsl.model.build.context import Context, Mistake
from ocdsl.model.build.functions import BUILT_IN
from ocdsl.model.errors import suggestion
from ocdsl_grammar import tree

CONSTANTS = ("pi", "π", "inf")
_HINTS = {
    "e": "write exp(1) for Euler's number",
    "t": "declare it: time t in [0, 1]",
    "dt": "in discrete time it is an ordinary name: param dt = 0.1",
    "ln": "write log",
    "sqr": "write x^2, or sqrt",
    "pow": "write a^b",
    "arcsin": "write asin",
    "arccos": "write acos",
    "arctan": "write atan",
    "arctan2": "write atan2",
    "E": "an objective is averaged already; leave it out",
    "true": "write 1",
    "false": "write 0",
}


def declare(context: Context, statements: Sequence[tree.Statement]) -> None:
    """Fill `context.declared`. A name has one statement, or several that each give some elements."""
    for statement in statements:
        for name in _defined_by(statement):
            earlier = context.declared.setdefault(name.id, [])
            if not earlier or (
                _is_piece(statement) and _is_piece(earlier[0]) and type(statement) is type(earlier[0])
            ):
                earlier.append(statement)
                continue
            message = f"'{name.id}' is already defined on line {earlier[0].span.line}"
            context.report(Mistake(name, message, "remove one, or rename it"))
    for statement in statements:
        if isinstance(statement, tree.Broken) and statement.keyword in _DECLARING:
            for word in statement.names:
                context.declared.setdefault(word, [statement])


_DECLARING = ("param", "let", "enum", "time", "state", "control", "variable", "noise", "unknown", "phase")


def _defined_by(statement: tree.Statement) -> tuple[tree.Name, ...]:
    match statement:
        case tree.Enum():
            return (statement.name, *statement.labels)
        case tree.Param() | tree.Function() | tree.Time() | tree.Declaration() | tree.Assignment(kind="let"):
            return (statement.name,)
    return ()


def _is_piece(statement: tree.Statement) -> bool:
    if isinstance(statement, tree.Assignment):
        return bool(statement.indices or statement.clause.phases)
    return isinstance(statement, tree.Declaration) and bool(statement.clause.loops)


def referent(context: Context, name: str) -> str | None:
    """The declared name that a word stands on: itself, or the `W` of `dW`. A built-in one gives ""."""
    if name in context.declared:
        return name
    if name in CONSTANTS:
        return ""
    if not context.discrete and (name == "dt" or (name[0] == "d" and context.keyword(name[1:]) == "time")):
        return ""
    if not context.discrete and name[0] == "d" and context.keyword(name[1:]) in ("noise", "state"):
        return name[1:]
    return None


def report_unknown(context: Context, statements: Sequence[tree.Statement]) -> None:
    for statement in statements:
        seen = set()
        for name, called in _uses(statement):
            built_in = called and name.id in BUILT_IN
            if not built_in and referent(context, name.id) is None and name.id not in seen:
                seen.add(name.id)
                context.report(_unknown(context, name, called))
            if len(context.diagnostics) > 100:
                return


def _unknown(context: Context, name: tree.Name, called: bool) -> Mistake:
    if called:
        known = [*BUILT_IN, *(word for word in context.declared if context.keyword(word) == "let")]
        fix = suggestion(name.id, known, f"define it: let {name.id}(a) = …")
        return Mistake(name, f"unknown function '{name.id}'", _HINTS.get(name.id, fix))
    if name.id in BUILT_IN:
        return Mistake(name, f"'{name.id}' is a function", f"call it: {name.id}(…)")
    declaration = f"declare it: param {name.id} = …"
    if not context.discrete and name.id[:2] in ("dW", "dB", "dw"):
        declaration = f"declare it: noise {name.id[1:]}"
    hint = _HINTS.get(name.id) if name.id != "E" else None
    return Mistake(
        name, f"unknown name '{name.id}'", hint or suggestion(name.id, context.declared, declaration)
    )


def in_order(context: Context, phases: Sequence[tree.Phase]) -> list[str]:
    """Each name after those that its definition uses. Cycles are reported, and left out."""
    needs = {name: _needs(context, statements, phases) for name, statements in context.declared.items()}
    while len(context.diagnostics) <= 100:
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1][:0:-1]
            last = max(range(len(cycle)), key=lambda k: context.declared[cycle[k]][0].span)
            cycle = cycle[last:] + cycle[:last]
            route = " → ".join([*cycle[:8], *["…"][: len(cycle) > 8], cycle[0]])
            message = f"'{cycle[0]}' is defined in terms of itself: {route}"
            fix = "define one of them without the others" if cycle[1:] else "give the new value a new name"
            context.report(Mistake(context.declared[cycle[0]][0], message, fix))
            context.declared[cycle[0]] = [
                tree.Broken(context.keyword(cycle[0]), (), span=context.declared[cycle[0]][0].span)
            ]
            needs[cycle[0]] = []
    return []


def _needs(context: Context, statements: Sequence[tree.Statement], phases: Sequence[tree.Phase]) -> list[str]:
    needed: list[str | None] = []
    for statement in statements:
        if isinstance(
            statement, tree.Declaration
        ):  # real bounds and starts wait: they may mention each other
            waits = isinstance(statement.set, tree.Array)
            law = None if statement.keyword == "state" else statement.law
            statement = dataclasses.replace(
                statement, value=None, law=law, set=None if waits else statement.set
            )
        phased = isinstance(statement, tree.Assignment) and bool(statement.clause.phases)
        uses = [use for part in (statement, *(phases if phased else ())) for use in _uses(part)]
        needed += [referent(context, name.id) for name, _ in uses]
        if phased or any(called and name.id in ("at", "final", "average") for name, called in uses):
            needed += [name for name in context.declared if context.keyword(name) == "time"]
    return [name for name in dict.fromkeys(needed) if name]


def _uses(node: tree.Node) -> Iterator[tuple[tree.Name, bool]]:
    """Each free name, and whether it is called."""
    pending: list[tuple[tree.Node, frozenset[str]]] = [(node, frozenset())]
    while pending:
        item, bound = pending.pop()
        if isinstance(item, tree.Name):
            if item.id not in bound:
                yield item, False
            continue
        if isinstance(item, tree.Call) and item.function.id not in bound:
            yield item.function, True
        loops, parts = _parts(item)
        inner = []
        for loop in loops:
            inner.append((loop.over, bound))
            bound |= {loop.name.id}
        if isinstance(item, tree.Function):
            bound |= {parameter.id for parameter in item.parameters}
        inner += [(part, bound) for part in parts if part is not None and not isinstance(part, tree.Number)]
        pending += reversed(inner)


def _parts(node: tree.Node) -> tuple[Sequence[tree.Loop], Sequence[tree.Expression | None]]:
    """A node's loops, and the expressions that it evaluates."""
    match node:
        case tree.Chain(operands=parts) | tree.Comparison(operands=parts) | tree.Call(arguments=parts):
            return (), parts
        case tree.Array(items=parts) | tree.Set(items=parts):
            return (), parts
        case (
            tree.Unary(operand=part)
            | tree.Time(over=part)
            | tree.Phase(until=part)
            | tree.Stop(condition=part)
        ):
            return (), (part,)
        case tree.Param(value=part) | tree.Function(value=part) | tree.Objective(value=part):
            return (), (part,)
        case tree.Power(a, b) | tree.Range(a, b):
            return (), (a, b)
        case tree.Conditional(then, condition, otherwise):
            return (), (then, condition, otherwise)
        case tree.Subscript(array, indices):
            return (), (array, *indices)
        case tree.Comprehension(term, loops, condition):
            return loops, (term, condition)
        case tree.Declaration():
            start = None if is_free(node.value) else node.value
            return node.clause.loops, (*node.shape, node.set, start, *_law(node.law), node.clause.condition)
        case tree.Assignment():
            return node.clause.loops, (*node.indices, node.value, node.clause.condition)
        case tree.Require():
            return node.clause.loops, (node.condition, node.clause.condition)
        case tree.Jump():
            return (), (*node.indices, node.value)
        case tree.Observe():
            return (), (node.data, *_law(node.law), node.times)
        case tree.SolveWith():
            return (), [value for _, value in node.options if not isinstance(value, tree.Name)]
    return (), ()


def _law(law: tree.Expression | None) -> Sequence[tree.Expression]:
    """A distribution's name is known by its position, so a param may share it."""
    return law.arguments if isinstance(law, tree.Call) else ()


def is_free(start: tree.Expression | None) -> bool:
    return isinstance(start, tree.Name) and start.id == "free"
