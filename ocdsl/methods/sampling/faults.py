"""Naming the part of a file at which a path was lost."""

import numpy as np

from ocdsl.methods.sampling.launches import Rollouts, Setting
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size, unflatten
from ocdsl.model.functionals import split
from ocdsl.model.model import Model
from ocdsl_grammar.diagnostics import Span

_MOST_REPLAYED = 2**17  # numbers


def why_undefined(model: Model, setting: Setting, rollouts: Rollouts) -> str:
    """Replays one path that came to NaN, to find the first expression that did."""
    assert rollouts.undefined is not None
    number, start = rollouts.undefined
    records = max(1, _MOST_REPLAYED // size([*model.x, *model.u]))
    replay = Rollouts(
        setting.process,
        setting.params,
        rollouts.grid,
        setting.real,
        records=records,
        mixture=rollouts.mixture,
        device=setting.device,
    )
    states = np.vstack([start, replay.paths(start, number, 1, setting.run.seed)[0, :, : len(start)]])
    finite = np.isfinite(states).all(axis=1)
    point = {model.time.symbol: replay.times[finite], **unflatten(model.x, states[finite])}
    point |= {s: np.ones((finite.sum(), *s.shape)) for s in (*model.u, *model.w)}
    at, faults = model.at(point), []
    for expr, span, time in statements(model):
        rows = np.isnan(at(expr)).reshape(finite.sum(), -1).any(axis=1)
        if time is not None:
            rows &= np.flatnonzero(finite) == min(
                np.searchsorted(replay.times, model.value(time)), len(states) - 1
            )
        faults += [(int(np.argmax(rows)), expr, span)] if rows.any() else []
    if not faults:
        return "the state or the cost overflows"
    row, expr, statement = min(faults, key=lambda fault: fault[0])
    span = model.locate(
        source_of_nan(expr, model.at({s: value[row] for s, value in point.items()})), statement
    )
    return f"'{model.source.excerpt(span)}' (line {span.line}) is undefined"


def statements(model: Model) -> list[tuple[Expr, Span, Expr | None]]:
    """What a path evaluates, with its place, and its time if it has only one."""
    found: list[tuple[Expr, Span, Expr | None]] = []
    for dynamics in (state.dynamics[0] for state in model.states):
        found += [(e, dynamics.span, None) for e in (dynamics.rate, dynamics.diffusion)]
    for term in model.objective.terms if model.objective else ():
        parts = split(term.value)
        timed = [(None, parts.running), (model.time.start, parts.initial), (model.time.end, parts.terminal)]
        found += [(e, term.span, time) for time, e in (*timed, *parts.waypoints.items())]
    return found


def source_of_nan(expr: Expr, at: Evaluator) -> Expr:
    """The part of a NaN whose own arguments are numbers."""
    while True:
        args = expr.args
        if expr.op == "where" and not expr.free:
            args = (args[1] if at(args[0]) else args[2],)
        deeper = next((arg for arg in args if np.isnan(at(arg)).any()), None)
        if deeper is None:
            return expr
        expr = deeper
