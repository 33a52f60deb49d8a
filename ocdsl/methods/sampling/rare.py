"""The mean of an objective that is mostly zero, such as the chance of a rare event.

If the objective F is never negative, E F is the mean weight of paths that are weighted by F. So the guide
that serves `path_integral` finds the likeliest ways to the event, and adapts to it by cross entropy.
"""

import math
from dataclasses import replace
from functools import lru_cache

from ocdsl.derive.structure import Unfit
from ocdsl.methods.sampling.evidence import Evidence, evidence
from ocdsl.methods.sampling.requirements import at_one_time
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Expr, node
from ocdsl.model.functionals import INSTANTS, functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, is_condition, substitute, symbol, where
from ocdsl.model.model import Constraint, Dynamics, Model, Set, State
from ocdsl.results.solution import Solution


@lru_cache(maxsize=8)
def weighted_by_objective(model: Model) -> tuple[Evidence, float] | None:
    """And the objective's sign. None unless it is a product of tests, positive parts and exponentials."""
    assert model.objective is not None
    walled = model.constraints or any(model.bounded(s) and not s.boundary for s in model.states)
    if walled or len(model.objective.terms) > 1:
        return None
    kinds = {f.op for f in functionals(model.objective.value)}
    if model.endless and not {"final"} <= kinds <= INSTANTS:
        return None
    model = _with_sums_as_states(model)
    assert model.objective is not None
    if (factors := _factors(model, model.objective.value)) is None:
        return None
    sign, tests, logs = factors
    span, cost = model.objective.span, -apply("add", ZERO, *logs)
    event = Constraint(combine("and", [ONE, *tests]), True, None, span)
    if split(cost).rest is not ZERO or not at_one_time(event):
        return None
    term = replace(model.objective.terms[0], value=cost)
    objective = replace(model.objective, value=cost, terms=(term,))
    try:
        built = evidence(replace(model, constraints=(event,) if tests else (), objective=objective), (1, 1))
    except Unfit:
        return None
    if model.endless:  # a path that never stops has no `final`, and so adds nothing
        action = where(built.process.live, INF, built.process.action)
        built = replace(built, process=replace(built.process, action=action))
    # An exact value has a density, but no probability.
    return None if built.targets else (built, sign)


def _factors(model: Model, product: Expr) -> tuple[float, list[Expr], list[Expr]] | None:
    """The sign, the tests that must hold, and the logarithms of the other factors."""
    sign, tests, logs = 1.0, list[Expr](), list[Expr]()
    pending: list[tuple[Expr, Expr | None]] = [(product, None)]  # each with the instant that it stands in
    while pending:
        e, instant = pending.pop()
        test, log, parts = ONE, ZERO, list[Expr]()
        if e.constant and not e.shape:
            sign *= math.copysign(1, model.value(e))
            logs.append(apply("log", apply("abs", e)))
        elif is_condition(e):
            test = e
        elif e.op in INSTANTS and not e.args[-1].whole:
            parts, instant = [e.args[-1]], e
        elif e.op in ("mul", "neg") or (e.op == "div" and e.args[1].constant):
            parts = {"mul": [*e.args], "neg": [-ONE, *e.args], "div": [e.args[0], 1 / e.args[-1]]}[e.op]
        elif e.op == "where" and ZERO in e.args[1:]:
            parts = [*e.args[:2]] if e.args[2] is ZERO else [apply("not", e.args[0]), e.args[2]]
        elif e.op == "max" and ZERO in e.args:
            positive = e.args[e.args[0] is ZERO]
            test = apply("lt", 0, positive)
            log = where(test, apply("log", positive), ZERO)
        elif e.op == "exp":
            log = e.args[0]
        else:
            return None
        pending += [(part, instant) for part in parts]
        for found, value, nothing in ((tests, test, ONE), (logs, log, ZERO)):
            if value is not nothing:
                found.append(node(instant.op, (*instant.args[:-1], value)) if instant else value)
    return sign, tests, logs


def as_mean(solution: Solution, sign: float) -> Solution:
    """From minus the logarithm of the mean."""
    mean = math.exp(-solution.objective)
    figures = {name: mean * solution.diagnostics[name] for name in ("standard_error", "step_bias")}
    return replace(
        solution,
        objective=sign * mean,
        error=mean * math.expm1(solution.error),
        terms=dict.fromkeys(solution.terms, sign * mean),
        diagnostics={**solution.diagnostics, **figures, "log_objective": -solution.objective},
        notes=(
            *solution.notes,
            "The path is the mean of those that make up the objective, not of all paths.",
        ),
    )


def _with_sums_as_states(model: Model) -> Model:
    """Then a test of an integral is a test of the end state."""
    assert model.objective is not None
    span, states, ends = model.objective.span, list(model.states), dict[Expr, Expr]()
    for f in functionals(model.objective.value):
        if f.op in ("integral", "total") and not f.free and not f.args[0].whole:
            total = symbol(f"sum {len(ends)}", "state")
            rate = total + f.args[0] if model.time.discrete else f.args[0]
            dynamics = Dynamics(rate, broadcast(ZERO, ()), span)
            states.append(State(total, Set(-INF, INF, span), span, ZERO, None, (dynamics,)))
            ends[f] = node("final", (total,))
    objective = replace(model.objective, value=substitute(model.objective.value, ends))
    return replace(model, states=tuple(states), objective=objective)
