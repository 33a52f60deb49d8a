"""The ways to break a constraint that no toll would show."""

import itertools

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.closed_loop import starts
from ocdsl.methods.grid.domain import limits
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.exits import must_stop
from ocdsl.methods.grid.hjb.requirements import Requirement
from ocdsl.methods.grid.linear import LINEAR_BELLMAN
from ocdsl.model.calculus import partial
from ocdsl.model.expr import Array, Expr
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_PROBES, _NEWTON_STEPS = 256, 40
_SILENT = 1e-12  # a share of the variance that is only rounding
_NUDGE = 1e-9  # a share of a state that is only rounding
_SAMPLES = 20_000  # of a path


def refuse_noisy_walls(equation: Equation) -> None:
    """Noise across a state's bound or a requirement's edge would break it, unless the process stops there."""
    model, bounds = equation.model, limits(equation.model)
    owners = [state for state in model.states for _ in range(state.symbol.size)]
    for side, axis in np.argwhere(np.isfinite(bounds)):
        gap, state = equation.states[axis] - float(bounds[side, axis]), owners[axis]
        if not state.boundary and _crossed(equation, gap, None):
            reason = f"noise carries '{state.name}' across its bound; make it `reflecting`, or stop there"
            raise Unfit(state.set.span, reason + _alternative(model))
    for each in _on_states(equation):
        if any(_crossed(equation, gap, each.test) for gap in each.gaps):
            reason = "noise carries the state across this constraint; make it a cost, or stop there"
            raise Unfit(each.span, reason + _alternative(model))


def _on_states(equation: Equation) -> list[Requirement]:
    return [each for each in equation.forbidding if not each.test.mentions("control")]


def _alternative(model: Model) -> str:
    try:
        LINEAR_BELLMAN.fit(model)
    except Unfit:
        return ""
    return ", or use linear_bellman"


def _crossed(equation: Equation, gap: Expr, test: Expr | None) -> bool:
    """Whether there is noise along the normal, at random points that are brought to where the gap is zero."""
    model, random = equation.model, np.random.default_rng(0)
    spread = random.standard_normal((_PROBES, len(equation.states))) * np.logspace(-1, 2, _PROBES)[:, None]
    first, last = (float(model.value(time)) for time in (model.time.start, model.time.end))
    others = {symbol: random.uniform(size=_PROBES) for symbol in equation.controls}
    others[model.time.symbol] = random.uniform(first, first if model.endless else last, _PROBES)
    points, gradient, bounds = spread, [partial(gap, x) for x in equation.states], limits(model)
    with np.errstate(all="ignore"):
        for _ in range(_NEWTON_STEPS):
            at = equation.at(points := points.clip(*bounds), others)
            normal = np.array([at(slope) for slope in gradient])
            step = (at(gap) * normal / (normal**2).sum(axis=0)).T
            points = points - step
        on_edge = (abs(step) <= _NUDGE * (1 + abs(points))).all(axis=1)
        covariance = np.array([[at(entry) for entry in row] for row in equation.covariance])
        terms = normal[:, None] * covariance * normal
        noisy = terms.sum((0, 1)) > _SILENT * (abs(terms).sum((0, 1)) + _SILENT)
        past = points + _NUDGE * (1 + abs(points)) * np.sign(normal.T)
        stopped = must_stop(equation, points) | must_stop(equation, past)
        binding = True if test is None else equation.at(past, others)(test) == 0
        return bool((on_edge & noisy & binding & ~stopped).any())


def check_start(equation: Equation) -> None:
    model = equation.model
    first = starts(model, _PROBES, np.random.default_rng(0))
    now = {model.time.symbol: model.value(model.time.start)}
    nearby = first + np.random.default_rng(0).normal(size=(_PROBES, *first.shape)) * _NUDGE * (1 + abs(first))
    for each in _on_states(equation):
        kept = equation.at(np.vstack([first, *nearby]), now)(each.test).reshape(-1, _PROBES)
        if not kept.any(axis=0).all():
            raise SolveError("infeasible", f"the start breaks '{model.source.excerpt(each.span)}'")


def check_seen(equation: Equation, solution: Solution) -> None:
    """An obstacle that lies wholly between the points of the grid takes no toll."""
    model, found = equation.model, solution.diagnostics
    if not (required := _on_states(equation)):
        return
    lower, counts = np.asarray(found["lower"]), np.array(found["points"])
    wraps = np.repeat([state.boundary == "periodic" for state in model.states], [x.size for x in model.x])
    spacing = (found["upper"] - lower) / (counts - ~wraps)
    times = np.linspace(solution.t[0], solution.t[-1], _SAMPLES)
    nodes = np.hstack([solution.trajectory[x.name].reshape(len(solution.t), -1) for x in model.x])
    path: Array = np.column_stack([np.interp(times, solution.t, column) for column in nodes.T])
    for each in required:
        unseen = equation.at(path, {model.time.symbol: times})(each.test) == 0
        for corner in itertools.product((-1, 0, 1, 2), repeat=len(counts)):
            if unseen.any():
                near = lower + (np.floor((path[unseen] - lower) / spacing) + corner) * spacing
                unseen[unseen] = equation.at(near, {model.time.symbol: times[unseen]})(each.test) != 0
        if unseen.any():
            reason = f"the path crosses '{model.source.excerpt(each.span)}' between the points of the grid"
            raise SolveError("not converged", f"{reason}; give more `points` or a `domain`", solution)
