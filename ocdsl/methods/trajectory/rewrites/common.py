"""What the rewrites share: helper quantities, the way back, and choosing among several answers."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, Kind, node
from ocdsl.model.graph import INF, symbol
from ocdsl.model.model import Model, Quantity, Set
from ocdsl.results.solution import Solution, SolveError
from ocdsl_grammar.diagnostics import Span

Solve = Callable[[Model, Solution | None], Solution]  # of a model, from an earlier solution if there is one
Outcome = Solution | SolveError

_TAG = re.compile(r"⟨\d+⟩")
_serials = itertools.count()


def helper(label: str, kind: Kind, span: Span, lower: Expr = -INF, upper: Expr = INF) -> Quantity:
    """A new control or variable in the shape of its bounds. Messages call it `label`."""
    return Quantity(symbol(f"{label}⟨{next(_serials)}⟩", kind, lower.shape), Set(lower, upper, span), span)


def without(solution: Solution, helpers: Iterable[Quantity]) -> Solution:
    """With no trace of these, and so with no policy: that was made for the problem that had them."""
    names = {quantity.name for quantity in helpers}

    def kept(values: Mapping[str, Array]) -> dict[str, Array]:
        return {name: value for name, value in values.items() if name not in names}

    return replace(
        solution,
        trajectory=kept(solution.trajectory),
        control=kept(solution.control),
        control_error=kept(solution.control_error),
        variables=kept(solution.variables),
        feedback=None,
        cost_to_go=None,
    )


def attempt(
    solve: Solve, model: Model, start: Solution | None, back: Callable[[Solution], Solution] = lambda s: s
) -> Outcome:
    """The answer or the failure, either of them taken back to the terms of the problem before the rewrite."""
    try:
        return back(solve(model, start))
    except SolveError as error:
        message = re.sub(
            r"(the bounds of '[^']*' \(line \d+\))( together with \1)+", r"\1", _TAG.sub("", str(error))
        )
        return SolveError(error.status, message, error.solution and back(error.solution))


def answered(outcome: Outcome) -> Solution:
    if isinstance(outcome, SolveError):
        raise outcome
    return outcome


def cost_of(outcome: Outcome) -> float:
    if isinstance(outcome, SolveError):
        return -math.inf if outcome.status == "unbounded" else math.inf
    return outcome.objective


def best(outcomes: Iterable[Outcome]) -> Solution:
    """The least of several cases, which between them cover a problem."""
    cases = list(outcomes)
    doubts = [c for c in cases if isinstance(c, SolveError) and c.status not in ("infeasible", "infinite")]
    winner = answered(min([*doubts, *cases], key=cost_of))
    notes = [f"Another case might be better, but it was not solved: {doubt}." for doubt in doubts[:1]]
    solved = [case for case in cases if isinstance(case, Solution)]
    floor = min(case.objective - case.error for case in solved)
    shared = [note for note in winner.notes if not doubts and all(note in case.notes for case in solved)]
    return replace(winner, error=max(winner.error, winner.objective - floor), notes=(*shared, *notes))


def local(solution: Solution) -> Solution:
    """With no claim to a global optimum, since a part of the problem was not searched."""
    return replace(solution, notes=tuple(note for note in solution.notes if "global" not in note))


def describes(solution: Solution, model: Model) -> bool:
    """Whether it has each of the model's quantities, in its shape."""
    shapes = {name: values.shape[1:] for name, values in solution.trajectory.items()}
    shapes |= {name: np.shape(value) for name, value in solution.variables.items()}
    return all(shapes.get(q.name) == q.shape for q in (*model.states, *model.controls, *model.variables))


def along(model: Model, solution: Solution) -> Evaluator:
    """Evaluates at each of the solution's times."""
    named = {**solution.trajectory, **solution.variables}
    quantities = (*model.states, *model.controls, *model.variables)
    return model.at({model.time.symbol: solution.t} | {q.symbol: named[q.name] for q in quantities})


def at_start(model: Model) -> Evaluator:
    """Evaluates at the first instant; whatever is still to be chosen there is NaN."""
    quantities = (*model.states, *model.controls, *model.variables)
    point = {q.symbol: np.full(q.shape, np.nan) for q in quantities}
    unknown = model.at(point)
    point |= {s.symbol: unknown(s.start) for s in model.states if isinstance(s.start, Expr)}
    return model.at({**point, model.time.symbol: unknown(model.time.start)})


def final(expr: Expr) -> Expr:
    return expr if expr.constant else node("final", (expr,))


def ending(model: Model, end: Expr) -> Model:
    phases = (*model.phases[:-1], *(replace(last, end=end) for last in model.phases[-1:]))
    return replace(model, time=replace(model.time, end=end), phases=phases)
