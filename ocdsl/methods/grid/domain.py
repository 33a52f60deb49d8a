"""Where a grid should look: the user's `domain`, the states' bounds, and otherwise where the paths go."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ocdsl.derive.probes import probes
from ocdsl.derive.structure import cost, risk
from ocdsl.methods.closed_loop import Policy, Runs, control_bounds, simulate, starts
from ocdsl.methods.grid.lattice import End, Lattice
from ocdsl.methods.scouting import best_constant
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import NAN
from ocdsl.model.model import Model

_MARGIN = 0.25  # of the paths' range, on each side
_PROBES = 256
_SHELLS = (1, 4, 16, 64, 256)  # in half-widths of the box that the paths have found
_SAMPLES = 20_000  # in each shell
_WILD = 50  # a pilot path that goes this many times further than its start and first steps is unstable


def limits(model: Model) -> Array:
    """The states' lower bounds and their upper ones, as two rows."""
    return np.array(
        [flatten(model.value, [getattr(s.set, end) for s in model.states]) for end in ("lower", "upper")]
    )


def given_domain(model: Model) -> Array:
    """Likewise, with NaN for a state that has no `domain`."""
    ends = {x: (broadcast(NAN, x.shape),) * 2 for x in model.x} | dict(model.domains)
    return np.array([flatten(model.value, [ends[x][k] for x in model.x]) for k in (0, 1)])


def lattice_for(model: Model, points: int, policy: Policy | None = None) -> Lattice:
    """With about this many points an axis, round the paths under the policy, or with no control."""
    return lattice_over(model, points, reach(model, policy))


def reach(model: Model, policy: Policy | None) -> Array:
    """A box that holds the paths with room to spare, as two rows."""
    runs = simulate(model, policy, 400, 100, seed=0, glance=True)
    first = starts(model, 400, np.random.default_rng(0))
    early = min(len(runs.t) - 1, 5)
    sane = _WILD * (abs(first).max(axis=0) + abs(runs.x[early] - runs.x[0]) + runs.x_sd[early])
    box = np.array([runs.least, runs.greatest])
    box = box if policy else np.clip(box, -np.nan_to_num(sane), np.nan_to_num(sane))
    width = box[1] - box[0]
    idle = np.where(box[0] != 0, abs(box[0]), 1)  # of a state that has not moved
    margin = np.where(width > 1e-9 * abs(box).max(axis=0), _MARGIN * width, idle)
    return np.asarray(box + np.outer([-1, 1], margin))


def around(runs: Runs) -> Array:
    room = _MARGIN * (runs.greatest - runs.least)
    return np.array([runs.least - room, runs.greatest + room])


def hull(*boxes: Array) -> Array:
    return np.array([np.min([box[0] for box in boxes], axis=0), np.max([box[1] for box in boxes], axis=0)])


def far_places(model: Model) -> Array:
    """A box round the start and what a coarse policy might never find: a reward, or where to stop."""
    first = starts(model, 400, np.random.default_rng(0))
    box = np.array([first.min(axis=0), first.max(axis=0)])
    if model.endless and model.stop:
        rng, start = np.random.default_rng(0), first.mean(axis=0)
        offsets = rng.standard_normal((20_000, len(start))) * 10 ** rng.uniform(-2, 3, (20_000, 1))
        others = {s: values[0] for s, values in probes(model).items() if s not in model.x}
        stops = model.at(others | unflatten(model.x, start + offsets))(model.stop.condition) != 0
        if model.stop.condition.mentions("control") or not stops.any():
            return reach(model, None)
        distance = np.linalg.norm(offsets[stops], axis=1).min()
        return hull(box, start + np.outer([-1.5, 1.5], np.full(len(start), distance)))
    if not model.endless and (policy := best_constant(model)) is not None:
        return hull(box, around(simulate(model, policy, 16, 50, seed=0, glance=True)))
    return box


def far_boxes(model: Model, held: Array) -> Iterator[Array]:
    """Where a better route could lie: all round the box, and out to each far well in the costs."""
    centre, half = held.mean(axis=0), (held[1] - held[0]) / 2
    widest = lattice_over(model, 3, centre + np.outer([-1, 1], _SHELLS[-1] * half))
    room = np.array([widest.lower, widest.upper])
    if (abs(room - held) < half / 8).all():
        return
    rng = np.random.default_rng(0)
    speeds, costs = _landscape(model, centre + half * rng.uniform(-1, 1, (_SAMPLES, len(half))))
    lowest, rise, speed = costs.min(axis=0), _rise(costs), speeds.max(axis=0)
    for inner, outer in pairwise(_SHELLS):
        x = np.clip(centre + outer * half * rng.uniform(-1, 1, (_SAMPLES, len(half))), *room)
        speeds, costs = _landscape(model, x)
        distances = (abs(x - centre) / half).max(axis=1)
        # A grid's time step would collapse where the dynamics or the costs far outgrow linear and quadratic.
        tame = (speeds.max(axis=0) <= 16 * outer * speed).all() and (
            _rise(costs) <= 256 * outer**2 * rise
        ).all()
        if tame and outer <= _SHELLS[2]:
            yield np.array([x.min(axis=0), x.max(axis=0)])
        for k, row in enumerate(costs.argmin(axis=0)):
            # At the shell's outer edge a cost may only be sloping away; the next shell will tell.
            if costs[row, k] < lowest[k] and inner < distances[row] < 0.95 * outer:
                yield hull(held, x[row] + np.outer([-1, 1], np.maximum(half, _MARGIN * abs(x[row] - centre))))
        lowest = np.minimum(lowest, costs[distances < 0.95 * outer].min(axis=0, initial=np.inf))


def _landscape(model: Model, x: Array) -> tuple[Array, Array]:
    """The speeds and the parts of the cost at each state, with controls near 1 and at a random time."""
    parts, first = cost(found.model if (found := risk(model)) else model), model.value(model.time.start)
    last = first if model.endless else model.value(model.time.end)
    t = np.random.default_rng(0).uniform(first, last, len(x))
    u = np.tile(np.clip(1, *control_bounds(model)), (len(x), 1))
    point = {model.time.symbol: t, **unflatten(model.x, x), **unflatten(model.u, u)}
    at = model.at(point | {w: np.zeros(w.shape) for w in model.w})
    speeds = abs(flatten(at, [state.dynamics[0].rate for state in model.states]))
    costs = flatten(at, [parts.running, parts.average, parts.terminal, *parts.waypoints.values()])
    return np.nan_to_num(speeds), np.where(np.isnan(costs), np.inf, costs)


def _rise(costs: Array) -> Array:
    """Of each column, above its median; a well does not count."""
    finite = np.where(np.isfinite(costs), costs, 0)
    return np.asarray(finite.max(axis=0) - np.median(finite, axis=0) + 1e-3 * abs(finite).max(axis=0))


def defined_part(model: Model, box: Array) -> Array:
    """The box, cut off along each axis through the start just before the problem becomes undefined."""
    start = starts(model, 400, np.random.default_rng(0)).mean(axis=0)
    parts = cost(found.model if (found := risk(model)) else model)
    exprs = [e for state in model.states for d in state.dynamics for e in (d.rate, d.diffusion)]
    exprs += [parts.running, parts.average, parts.terminal]
    others = {s: values[0] for s, values in probes(model).items() if s not in model.x}
    others |= {w: np.ones(w.shape) for w in model.w}
    box = box.copy()
    for side, axis in np.ndindex(box.shape):
        x = np.tile(start, (_PROBES + 1, 1))
        x[:, axis] = np.linspace(start[axis], box[side, axis], _PROBES + 1)
        undefined = np.isnan(flatten(model.at(others | unflatten(model.x, x)), exprs)).sum(axis=1) > 0
        if undefined.any() and not undefined[:3].any():
            box[side, axis] = x[undefined.argmax() - 2, axis]
    return box


def lattice_over(model: Model, points: int, box: Array) -> Lattice:
    """A `domain` replaces the box. A bound ends the grid, unless the paths stay far from it."""
    bounds, box = limits(model), box.copy()
    given = given_domain(model)
    first = starts(model, 400, np.random.default_rng(0))
    box = np.where(
        np.isnan(given), box, [np.fmin(given[0], first.min(axis=0)), np.fmax(given[1], first.max(axis=0))]
    )
    box = np.where(np.isnan(given), defined_part(model, box), box)
    kinds = [state.boundary or "wall" for state in model.states for _ in range(state.symbol.size)]
    near = np.array([box[0] - bounds[0], bounds[1] - box[1]]) < np.where(
        np.isnan(given), box[1] - box[0], 1e-300
    )
    near |= np.array(kinds) == "periodic"
    ends: list[tuple[End, End]] = [
        (kind if low else "open", kind if high else "open")
        for kind, low, high in zip(kinds, *near, strict=True)
    ]
    lower, upper = np.where(near, bounds, box)
    # With the start on a point, a kink there is not blurred. Only an open end can move for that.
    start, cells = first.mean(axis=0), points - 1
    below = np.clip(np.round((start - lower) / (upper - lower) * cells), 1, cells - 1)
    movable = ~near & np.isnan(given) & (lower < start) & (start < upper)
    upper = np.where(movable[1], np.minimum(lower + (start - lower) * cells / below, bounds[1]), upper)
    lower = np.where(
        movable[0] & ~movable[1],
        np.maximum(upper - (upper - start) * cells / (cells - below), bounds[0]),
        lower,
    )
    return Lattice(lower, upper, (points,) * len(kinds), tuple(ends)).with_cells(points - 1)
