"""Where to start: the user's guess where there is one, and otherwise straight lines between the targets."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.mesh import USUAL_DEGREE, Flags, Mesh
from ocdsl.methods.trajectory.nlp import at_rows
from ocdsl.methods.trajectory.path import Duals, Path, node_places, tap_places
from ocdsl.methods.trajectory.scaling import Scales, first_sizes, measured
from ocdsl.methods.trajectory.simulation import driven
from ocdsl.methods.trajectory.timeline import first_variables
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import NAN
from ocdsl.results.solution import Solution

_DRAWS = 30  # at most, to find a start at which everything is defined
_TIMES_AN_INTERVAL, _MOST_INTERVALS = 6, 200  # of a mesh made from an earlier solution


class _Start(NamedTuple):
    finer: int  # how much finer its mesh is
    longer: float  # and how much longer a free horizon
    shake: float  # relative to the scales
    simulated: bool


_LADDER = (
    _Start(1, 1, 0, False),
    _Start(2, 1, 0, True),
    _Start(2, 10, 0.3, False),
    _Start(4, 1, 1, False),
    _Start(2, 0.1, 1, True),
    _Start(4, 100, 0.3, False),
)


def starts(problem: Formulation, steps: int) -> Iterator[tuple[Path, Scales]]:
    """The likeliest start, and then others for when it leads nowhere. They are the same in every run."""
    rng = np.random.default_rng(0)
    for finer, longer, shake, simulated in _LADDER:
        plain, guessed = _straight(problem, _first_mesh(problem, steps * finer), longer)
        scale = first_sizes(plain, at_rest=simulated)
        step = _nudge(plain, scale, rng) * ~guessed + shake * scale * rng.uniform(-1, 1, len(scale))
        others = (scale * 1.3**draw * rng.uniform(-0.3, 0.3, len(scale)) for draw in range(_DRAWS))
        candidates = (_shifted(plain, by) for by in itertools.chain([step], others))
        defined, again = itertools.tee(filter(is_defined, candidates))
        path = next(itertools.chain(filter(_has_slopes, defined), again), None) or _shifted(plain, step)
        if simulated and is_defined(other := _consistent(driven(path))):
            path = other
        yield path, measured(path, scale, scale)


def detour(guess: Path, solution: Path, scales: Scales) -> Path | None:
    """If the guess ran into an obstacle, and was not the user's, a start that passes it on the other side."""
    problem = guess.problem
    walls = ~problem.mixed & ~problem.path_rows.equal
    inside = guess.constraints > 1e-6 * scales.path
    hit = walls & inside.any(axis=0) & ~inside[0] & ~inside[-1]
    if not hit.any() or any(x in problem.model.guesses for x in problem.model.x):
        return None
    along = guess.mesh.point_positions / guess.mesh.edges[-1]
    swerve = solution.x - guess.x
    swerve -= np.outer(along, swerve[-1]) + np.outer(1 - along, swerve[0])
    widest = swerve[np.linalg.norm(swerve / scales.z[problem.x], axis=1).argmax()]
    x = guess.x - np.outer(np.sin(np.pi * along), widest)
    other = replace(guess, x=np.clip(x, problem.lower[problem.x], problem.upper[problem.x]))
    return other if is_defined(other) else None


def resumed(problem: Formulation, steps: int, earlier: Solution) -> tuple[Path, Scales] | None:
    """An earlier solution, stretched over this horizon, and the usual guess for whatever it lacks.

    None if the problem is undefined there, or if it is so large that anything would pass for converged.
    """
    model = problem.model
    known = {**earlier.lets, **earlier.trajectory}
    variables = [variable.symbol for variable in model.variables]
    if not any(s.name in known for s in model.x + model.u) and not any(
        s.name in earlier.variables for s in variables
    ):
        names = ", ".join([*earlier.trajectory, *earlier.variables])
        raise ProblemError(f"the solution to start from shares no quantity with this problem: it has {names}")

    path, guessed = _straight(problem, _first_mesh(problem, steps), 1)
    usual = first_sizes(path)
    path = _shifted(path, _nudge(path, usual, np.random.default_rng(0)) * ~guessed)
    values = _matched(problem.constants, {name: v[None] for name, v in earlier.variables.items()}, 1)[0]
    constants = np.where(np.isfinite(values), values, path.constants)
    path = _timed(
        replace(path, constants=np.clip(constants, problem.lower[problem.c], problem.upper[problem.c]))
    )
    path = _consistent(_following(path, earlier, known))
    scale = first_sizes(path)
    return (path, measured(path, scale, scale)) if is_defined(path) and (scale < 1e6 * usual).all() else None


def _following(path: Path, earlier: Solution, known: Mapping[str, Array]) -> Path:
    """With the earlier states, controls and costates, each at the same fraction of its horizon."""
    problem, model, t = path.problem, path.problem.model, earlier.t
    if not (len(t) and np.isfinite(t).all()):
        return path
    t = path.times[0] + path.duration * (t - t[0]) / (t[-1] - t[0] or 1)
    if not problem.discrete and len(t) > 2 and np.ptp(np.diff(t)) > 1e-3 * np.diff(t).mean():
        # Uneven times show where the earlier solution needed a fine mesh.
        count = np.clip(len(t) // _TIMES_AN_INTERVAL, len(path.mesh), _MOST_INTERVALS)
        edges = np.interp(np.linspace(0, len(t) - 1, count + 1), np.arange(len(t)), t)
        path = path.on(path.mesh.with_edges(np.interp(edges, path.times, np.arange(len(path.times)))))
    mesh = path.mesh

    def read(symbols: list[Expr], source: Mapping[str, Array], times: Array, otherwise: Array) -> Array:
        columns = [np.interp(times, t, column) for column in _matched(symbols, source, len(t)).T]
        values = np.reshape(columns, otherwise.shape[::-1]).T
        return np.where(np.isfinite(values), values, otherwise)

    points = np.empty(len(path.x))  # just inside their stages, so on the right side of a jump
    points[mesh.start_points] = mesh.inner_position(np.arange(len(mesh)), np.zeros(len(mesh)))
    points[mesh.node_points] = mesh.inner_position(mesh.intervals, mesh.tau)
    times = path.time(points)
    x = np.clip(read(model.x, known, times, path.x), problem.lower[problem.x], problem.upper[problem.x])
    u = np.clip(
        read(model.u, known, path.z[:, -2], path.u), problem.lower[problem.u], problem.upper[problem.u]
    )
    none = np.zeros((len(u), problem.nx))
    costates = read(model.x, earlier.costate, times[mesh.node_points], none)
    duals = Duals(costates, np.zeros((len(u), len(problem.mixed))), none, np.eye(1, len(path.ends))[0])
    return replace(path, x=x, u=u, duals=duals if costates.any() else None)


def _matched(symbols: list[Expr], source: Mapping[str, Array], count: int) -> Array:
    """Flat rows of the symbols' values, with NaN for one that is missing or has another shape."""
    parts = [
        source[s.name].reshape(count, s.size)
        if np.shape(source.get(s.name, 0.0)) == (count, *s.shape)
        else np.full((count, s.size), np.nan)
        for s in symbols
    ]
    return np.hstack([np.zeros((count, 0)), *parts])


def _nudge(path: Path, scale: Array, rng: np.random.Generator) -> Array:
    """A control of exactly zero is often a stationary point, or the axis of a symmetry, so it moves a little.

    A state that would stay at zero then goes where its rate takes it, within its scale.
    """
    problem, step = path.problem, np.zeros(len(scale))
    step[problem.u] = scale[problem.u] * rng.uniform(0.05, 0.15, problem.nu)
    drift = path.quadrature @ np.nan_to_num(_shifted(path, step).outputs[:, problem.x])
    step[problem.x] = np.clip(drift, -scale[problem.x] / 2, scale[problem.x] / 2) * ~path.x.any(axis=0)
    return step


def is_defined(path: Path) -> bool:
    return bool(np.isfinite(path.outputs).all() and np.isfinite(path.ends).all())


def _has_slopes(path: Path) -> bool:
    return bool(np.isfinite(at_rows(path.problem.point.jacobian, path.z)[0]).all())


def _first_mesh(problem: Formulation, steps: int) -> Mesh:
    line = problem.timeline
    durations = np.diff(line.guess)
    if problem.discrete:
        return Mesh.even(np.round(durations).astype(np.intp), line.phases, 1, problem.nu)
    least = 1 if all(line.fixed) else min(steps, 3)
    counts = np.maximum(least, np.ceil(steps * durations / (durations.sum() or 1) - 1e-9)).astype(np.intp)
    return Mesh.even(counts, line.phases, USUAL_DEGREE, problem.nu)


def _straight(problem: Formulation, mesh: Mesh, longer: float) -> tuple[Path, Flags]:
    """The path, and which entries of `z` the user has guessed."""
    model, line = problem.model, problem.timeline
    times = line.guess
    if not any(line.fixed[1:]):
        times = times[0] + longer * (times - times[0])
    lower, upper = problem.lower, problem.upper
    middle = np.where(upper - lower < 1e9, (lower + upper) / 2, np.clip(0, lower, upper))
    neutral = np.where((lower < 0) & (upper > 0), 0, middle)
    variables = first_variables(model)
    constants = np.pad(variables, (0, len(neutral[problem.c]) - len(variables)))
    x = np.tile(
        np.where(np.isfinite(problem.start), problem.start, neutral[problem.x]),
        (len(mesh.point_positions), 1),
    )
    path = Path(problem, mesh, times, x, np.tile(neutral[problem.u], (len(mesh.intervals), 1)), constants)
    path, guessed = _with_guesses(_timed(_towards_targets(_with_guesses(path)[0])))
    return _consistent(path), guessed


def _timed(path: Path) -> Path:
    """With the events where its variables put them, if that keeps their order."""
    problem = path.problem
    times = flatten(problem.model.at(unflatten(problem.constants, path.constants)), problem.timeline.events)
    return replace(path, times=times) if (np.diff(times) > 0).all() else path


def _with_guesses(path: Path) -> tuple[Path, Flags]:
    problem, mesh, model = path.problem, path.mesh, path.problem.model
    constants = unflatten(problem.constants, path.constants)

    def guesses(symbols: list[Expr], positions: Array) -> Array:
        t = path.time(positions)
        at = model.at({**constants, model.time.symbol: np.round(t) if problem.discrete else t})
        return flatten(at, [model.guesses.get(symbol, symbol * 0 + NAN) for symbol in symbols])

    x = guesses(model.x, mesh.point_positions)
    u = guesses(model.u, mesh.position(mesh.intervals, node_places(problem, mesh)[1]))
    guessed = np.concatenate(
        [np.isfinite(x).any(axis=0), np.isfinite(u).any(axis=0), np.ones(len(path.constants), bool)]
    )
    return replace(
        path, x=np.where(np.isfinite(x), x, path.x), u=np.where(np.isfinite(u), u, path.u)
    ), guessed


def _towards_targets(path: Path) -> Path:
    """Meet the constraints at the taps, and join the states that they touch by straight lines."""
    problem, lower, upper = path.problem, path.problem.lower, path.problem.upper
    points, _ = tap_places(problem, path.mesh)
    movable = np.zeros((len(points), problem.u.stop), bool)
    movable[:, problem.x] = (points > 0)[:, None] | np.isnan(problem.start)
    free = np.concatenate(
        [movable.ravel(), np.ones(len(path.constants), bool), np.zeros(len(path.times), bool)]
    )
    inputs, touched = _projected(problem, path.end_inputs, free)

    values, known = (
        inputs[: movable.size].reshape(movable.shape),
        touched[: movable.size].reshape(movable.shape),
    )
    t, x = path.time(path.mesh.point_positions), path.x.copy()
    for state in np.flatnonzero(known[:, problem.x].any(axis=0)):
        targets = {0: problem.start[state]} if np.isfinite(problem.start[state]) else {}
        targets |= dict(zip(points[known[:, state]], values[known[:, state], state], strict=True))
        x[:, state] = np.interp(t, t[sorted(targets)], [targets[point] for point in sorted(targets)])
    constants = np.clip(inputs[movable.size : -len(path.times)], lower[problem.c], upper[problem.c])
    return replace(path, x=np.clip(x, lower[problem.x], upper[problem.x]), constants=constants)


def _projected(problem: Formulation, inputs: Array, free: Flags) -> tuple[Array, Flags]:
    """The nearest inputs of the ends that meet the user's constraints there, and which ones that involves."""
    rows, columns = problem.ends.entries
    usable = np.count_nonzero(problem.integral_weights, axis=1) == 0
    usable[: problem.held_rows.stop] = usable[problem.first_link :] = False
    inputs, touched = inputs.copy(), np.zeros(len(free), bool)
    for _ in range(10):
        residuals = problem.ends(inputs[None])[0]
        chosen = (usable & (problem.end_rows.equal | (residuals > 0)))[rows] & free[columns]
        (used_rows, i), (used, j) = (np.unique(a[chosen], return_inverse=True) for a in (rows, columns))
        matrix = np.zeros((len(used_rows), len(used)))
        matrix[i, j] = at_rows(problem.ends.jacobian, inputs[None])[0][0, chosen]
        if not (matrix.size and np.isfinite(matrix).all() and np.isfinite(residuals[used_rows]).all()):
            break
        step = np.linalg.lstsq(matrix, residuals[used_rows])[0]
        inputs[used] -= step
        touched[used] = True
        if (abs(step) <= 1e-6 * abs(inputs[used])).all():
            break
    return inputs, touched


def _shifted(path: Path, step: Array) -> Path:
    """Moved by `step`, to strictly within the bounds. A state moves gradually from a given start."""
    problem = path.problem
    ramp = np.where(np.isnan(problem.start), 1, (path.mesh.point_positions / path.mesh.edges[-1])[:, None])

    def moved(values: Array, by: Array, part: slice) -> Array:
        lower, upper = problem.lower[part], problem.upper[part]
        values = np.clip(values, lower, upper)
        return np.clip(values + by, values + 0.9 * (lower - values), values + 0.9 * (upper - values))

    x, u = moved(path.x, ramp * step[problem.x], problem.x), moved(path.u, step[problem.u], problem.u)
    return _consistent(replace(path, x=x, u=u, constants=moved(path.constants, step[problem.c], problem.c)))


def _consistent(path: Path) -> Path:
    """With each functional that is an unknown at the value that the path gives it."""
    rows = path.problem.held_rows
    for _ in range(2 if rows.stop > rows.start else 0):  # one functional may hold another
        errors = np.nan_to_num(path.ends[rows], posinf=0, neginf=0)
        path = replace(
            path, constants=path.constants - np.pad(errors, (len(path.constants) - len(errors), 0))
        )
    return path
