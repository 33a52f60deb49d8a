"""Variables that are indexed by the time, as controls that are held over intervals and see no state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.structure import Feature, Unfit, admit, features
from ocdsl.methods.sampling.diffusion import Diffusion, diffusion
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Array, Expr, node, postorder
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.functionals import split
from ocdsl.model.graph import INF, ZERO, apply, get, indices, substitute, symbol, table, tabulate, where
from ocdsl.model.model import Model, Quantity, Set, Term

_PROBES, _BISECTIONS = 2**15, 60
# No schedule keeps a constraint on every path, and λ is for controllers that see the state.
_RULED_OUT = (
    Feature.BOUNDED_STATE,
    Feature.PATH_CONSTRAINT,
    Feature.ONCE_CONSTRAINT,
    Feature.ENDLESS,
    Feature.RISK,
    Feature.FINITE_VARIABLE,
    Feature.DISCRETE_TIME,
    Feature.NO_OBJECTIVE,
)


@dataclass(frozen=True, eq=False)
class Schedule:
    """The weights are the controls in each interval, with the shape (intervals, 1, controls)."""

    original: Model
    model: Model  # with a control for each variable
    edges: Array
    entries: NDArray[np.intp]  # of each weight, its place in the flat variables

    @cached_property
    def bounds(self) -> list[Array]:
        sets = [variable.set for variable in self.original.variables]
        ends = [s.lower for s in sets], [s.upper for s in sets]
        return [flatten(self.original.value, end) for end in ends]

    @cached_property
    def guess(self) -> Array:
        model = self.original
        guesses = [model.guesses.get(v.symbol, broadcast(ZERO, v.shape)) for v in model.variables]
        return np.nan_to_num(flatten(model.value, guesses)).clip(*self.bounds)

    def tied(self, values: Array) -> Array:
        """Each weight gets the sum over all that stand for the same entry."""
        return np.asarray(np.bincount(self.entries.ravel(), values.ravel())[self.entries], float)

    def clipped(self, weights: Array) -> Array:
        return weights.clip(*(end[self.entries] for end in self.bounds))

    def free(self, weights: Array, slopes: Array) -> Array:
        """The slopes, but for those that press a weight against a bound."""
        low, high = (end[self.entries] for end in self.bounds)
        room = np.where(self.tied(slopes) > 0, high - weights, weights - low)
        return np.where(room > 1e-3 * abs(weights).max(), slopes, 0)

    def variables(self, weights: Array) -> dict[str, Array]:
        flat = self.guess.copy()
        flat[self.entries] = weights
        return {
            v.name: value for v, value in unflatten([v.symbol for v in self.original.variables], flat).items()
        }


@lru_cache(maxsize=8)
def fitted(model: Model) -> tuple[Diffusion, Schedule | None]:
    """Raises Unfit for whatever `pice` cannot honour."""
    if not model.variables or Feature.NOISE not in features(model):
        return diffusion(model), None
    clocks = {variable.symbol: _clock(model, variable) for variable in model.variables}
    if model.controls:
        control = model.controls[0]
        raise Unfit(control.span, f"'{control.name}' is a feedback control beside an open-loop schedule")
    admit(model, *(feature for feature in Feature if feature not in _RULED_OUT))
    schedule = _lifted(model, clocks)
    return diffusion(schedule.model), schedule


def _uses(variable: Expr, *exprs: Expr) -> list[Expr]:
    """Its look-ups at a position that depends on the time."""
    found = (e for e in postorder(*exprs) if e.op == "get" and e.args[0] is variable)
    return [e for e in found if any(at.mentions("time") for at in e.args[1:])]


def _clock(model: Model, variable: Quantity) -> tuple[int, Expr]:
    """The axis that the time runs along, and the position on it."""
    uses = _uses(variable.symbol, *model.expressions)
    found = {(axis, at) for use in uses for axis, at in enumerate(use.args[1:]) if at.mentions("time")}
    if len(found) == 1:
        ((axis, at),) = found
        if not at.free and {s for s in at.symbols if not s.constant} == {model.time.symbol}:
            return axis, at
    raise _no_schedule(variable)


def _no_schedule(variable: Quantity) -> Unfit:
    reason = (
        "not a schedule that the time alone looks up, so the noise on a control cannot tell its best value"
    )
    return Unfit(variable.span, f"'{variable.name}' is a variable, and {reason}")


def _lifted(model: Model, clocks: Mapping[Expr, tuple[int, Expr]]) -> Schedule:
    assert model.objective is not None
    for variable in model.variables:
        if any(variable.symbol in end.symbols for end in (model.time.start, model.time.end)):
            raise _no_schedule(variable)
    edges, positions = _intervals(model, clocks)
    places = unflatten(list(clocks), np.arange(size(list(clocks))))
    held: dict[Expr, Expr] = {}
    controls, entries, alone = [], [], {}
    for variable, position in zip(model.variables, positions.T, strict=True):
        v, (axis, at) = variable.symbol, clocks[variable.symbol]
        u = symbol(v.name, "control", v.shape[:axis] + v.shape[axis + 1 :])
        unbounded = Set(broadcast(-INF, u.shape), broadcast(INF, u.shape), variable.span)
        controls.append(Quantity(u, unbounded, variable.span))
        entries.append(np.moveaxis(places[v], axis, 0)[position].reshape(len(position), 1, -1))
        held |= {e: get(u, *e.args[1 : axis + 1], *e.args[axis + 2 :]) for e in _uses(v, *model.expressions)}
        over, now = indices(v.shape), apply("min", apply("max", at, 1), v.shape[axis])
        only = where(apply("eq", over[axis], now), get(u, *over[:axis], *over[axis + 1 :]), ZERO)
        durations = np.bincount(position, np.diff(edges), v.shape[axis]).astype(float)
        alone[v] = tabulate(over, only), get(table(durations), at)
    terms = tuple(
        _spread(model, replace(t, value=substitute(t.value, held)), alone) for t in model.objective.terms
    )
    lifted = replace(
        model,
        variables=(),
        controls=tuple(controls),
        states=tuple(
            replace(s, dynamics=tuple(replace(d, rate=substitute(d.rate, held)) for d in s.dynamics))
            for s in model.states
        ),
        objective=replace(model.objective, terms=terms, value=apply("add", *(t.value for t in terms))),
        guesses={},
    )
    starts = [state.start for state in model.states if isinstance(state.start, Expr)]
    for variable in model.variables:
        if any(variable.symbol in e.symbols for e in (*lifted.expressions, *starts)):
            raise _no_schedule(variable)
    return Schedule(model, lifted, edges, np.concatenate(entries, axis=2).astype(np.intp))


def _spread(model: Model, term: Term, alone: Mapping[Expr, tuple[Expr, Expr]]) -> Term:
    """A cost such as `sum(pulses^2)`, as a rate over the time that each pulse lasts.

    `alone` has each variable with only its present entry, and how long that is held.
    """
    parts = split(term.value)
    constant = parts.constant
    others = (parts.running, parts.initial, parts.terminal, parts.rest, *parts.waypoints.values())
    if not constant.mentions("variable") or any(e.mentions("variable") for e in others):
        return term
    zero = {v: broadcast(ZERO, v.shape) for v in alone}
    base = substitute(constant, zero)
    rate = apply(
        "add", *((substitute(constant, zero | {v: one}) - base) / span for v, (one, span) in alone.items())
    )
    point = np.random.default_rng(0).uniform(1, 2, size(list(alone)))
    trials = np.vstack([point, np.diag(point)])
    whole, *each = model.at(unflatten(list(alone), trials))(constant - base)
    if not np.isclose(whole, sum(each), 1e-9, 0):
        raise Unfit(term.span, "the cost ties entries of a schedule together")
    rest = substitute(term.value, zero)
    return replace(term, value=rest + node("integral", (rate,)))


def _intervals(model: Model, clocks: Mapping[Expr, tuple[int, Expr]]) -> tuple[Array, NDArray[np.intp]]:
    """The times at which any position changes, and the positions between them, from 0."""
    lengths = np.array([v.shape[axis] for v, (axis, _) in clocks.items()])

    def positions(times: Array) -> NDArray[np.intp]:
        found = flatten(model.at({model.time.symbol: times}), [at for _, at in clocks.values()])
        return np.asarray(np.nan_to_num(found).clip(1, lengths) - 1, np.intp)

    start, end = (float(model.value(time)) for time in (model.time.start, model.time.end))
    probes = start + (end - start) * (np.arange(_PROBES) + 0.5) / _PROBES
    changes = np.flatnonzero(np.diff(positions(probes), axis=0).any(axis=1))
    before, after = probes[changes], probes[changes + 1]
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        same = (positions(middle) == positions(before)).all(axis=1)
        before, after = np.where(same, middle, before), np.where(same, after, middle)
    edges = np.concatenate([[start], after, [end]])
    return edges, positions((edges[1:] + edges[:-1]) / 2)
