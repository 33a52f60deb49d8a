"""The events that cut the horizon into stages: its ends, phases' ends, waypoints and breaks in time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.branches import time_breaks
from ocdsl.methods.trajectory.fit import has_fixed_times
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import const
from ocdsl.model.model import Model


@dataclass(frozen=True)
class Timeline:
    """The events keep this order, whatever the optimiser does to their times."""

    events: list[Expr]
    guess: Array  # a first time for each
    phases: Integers  # of each stage
    waypoints: dict[Expr, int]  # the event at each waypoint's time

    @property
    def fixed(self) -> list[bool]:
        return [event.constant for event in self.events]

    @property
    def phase_ends(self) -> Integers:
        """The events between two phases."""
        return 1 + np.flatnonzero(np.diff(self.phases))


def first_variables(model: Model) -> Array:
    """The user's guess; else 1, which is seldom singular, or failing that a value well within the bounds."""
    lower = flatten(model.value, [variable.set.lower for variable in model.variables])
    upper = flatten(model.value, [variable.set.upper for variable in model.variables])
    with np.errstate(invalid="ignore"):
        inside = np.where(lower >= 1, np.minimum(2 * lower, (lower + upper) / 2), (lower + upper) / 2)
    inside = np.where(np.isfinite(inside), inside, upper - 1 - abs(upper))
    values = np.where((lower < 1) & (upper > 1), 1.0, inside)
    symbols = [variable.symbol for variable in model.variables]
    parts = unflatten(symbols, values)  # views of `values`
    for _ in range(2):  # one variable's guess may hold another
        for symbol in symbols:
            if symbol in model.guesses:
                guess = model.at({**parts, model.time.symbol: 0.0})(model.guesses[symbol])
                np.copyto(parts[symbol], guess, where=np.isfinite(guess))
    return np.clip(values, lower, upper)


def timeline(model: Model, waypoints: Sequence[Expr], along_path: Sequence[Expr]) -> Timeline:
    at = model.at(unflatten([variable.symbol for variable in model.variables], first_variables(model)))
    ends = [model.time.start, *(phase.end for phase in model.phases[:-1]), model.time.end]
    if has_fixed_times(model) and not model.time.discrete:
        waypoints = [*waypoints, *map(const, time_breaks(model, along_path))]
    others = np.array([float(at(time)) for time in waypoints])
    end_times = _increasing(ends, np.array([float(at(time)) for time in ends]), others)

    # Each event is (time, rank, expression); the rank keeps the horizon's ends outermost.
    ranks = [-1, *[0] * (len(ends) - 2), 1]
    events = list(zip(end_times.tolist(), ranks, ends, strict=True))
    close = 1e-12 * (end_times[-1] - end_times[0])
    same: dict[Expr, tuple[float, int, Expr]] = {}
    for time, value in zip(waypoints, others.tolist(), strict=True):
        twins = (
            e
            for e in events
            if e[2] is time or (time.constant and e[2].constant and abs(e[0] - value) <= close)
        )
        same[time] = next(twins, None) or (float(np.clip(value, end_times[0], end_times[-1])), 0, time)
        if same[time] not in events:
            events.append(same[time])
    order = sorted(range(len(events)), key=lambda k: events[k][:2])
    ordered = [events[k] for k in order]
    times = [event[2] for event in ordered]
    guess = _increasing(times, np.array([event[0] for event in ordered]), np.zeros(0))
    phases = np.cumsum(np.array(order[:-1]) < len(ends)) - 1
    return Timeline(times, guess, phases, {time: ordered.index(event) for time, event in same.items()})


def _increasing(events: Sequence[Expr], times: Array, within: Array) -> Array:
    """Move the free ones among these times so that they increase, and so that their ends enclose `within`."""
    times = times.copy()
    latest = np.append(times[:-1], within).max()
    if not events[-1].constant and times[-1] <= latest:
        times[-1] = latest + ((latest - times[0]) / 2 or 1)
    earliest = np.append(times[1:], within).min()
    if not events[0].constant and times[0] >= earliest:
        times[0] = earliest - ((times[-1] - earliest) / 2 or 1)
    firm = [0, *(k for k in range(1, len(times) - 1) if events[k].constant), len(times) - 1]
    kept = [0]
    for k in range(1, len(times)):
        if k in firm or times[kept[-1]] < times[k] < times[next(j for j in firm if j > k)]:
            kept.append(k)
    return np.interp(np.arange(len(times)), kept, times[kept])
