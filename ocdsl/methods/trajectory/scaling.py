"""How large everything is, so that the answer does not depend on the user's units."""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.trajectory.fences import angles
from ocdsl.methods.trajectory.nlp import at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_STEP = 0.1  # of a probe, relative to the scales
_FAR = 2e3


@dataclass(frozen=True)
class Scales:
    z: Array  # of the states, the controls and the constants
    first: Array  # the same, as the first guess showed them
    time: float
    path: Array  # of the path constraints
    ends: Array  # of the objective and the constraints that bind once

    @property
    def objective(self) -> float:
        return float(self.ends[0])

    @property
    def reach(self) -> Array:
        """How far each may have to move, even if it has hardly moved so far."""
        return np.maximum(self.z, self.first)


def first_sizes(guess: Path, *, at_rest: bool = False) -> Array:
    """From what the guess and the bounds show, passed on through the dynamics to whatever shows nothing.

    With `at_rest` the dynamics are read at the first state alone, in case the guess crosses a singularity.
    """
    problem = guess.problem
    width = problem.upper - problem.lower
    z = _extents(guess)
    if at_rest:
        guess = replace(guess, x=np.broadcast_to(guess.x[0], guess.x.shape))
    # A guess of a control says little about its range, but bounds that are far apart may stand for none.
    believed = width < _FAR * _propagated(guess, z)
    z[problem.u] = np.where(believed, width / 2, z)[problem.u]
    return np.minimum(_propagated(guess, z), np.where(width > 0, width, np.inf))


def rescaled(solution: Path, previous: Scales) -> Scales:
    """From a solution. The objective's scale is now the size that the tolerance is relative to."""
    extents, first = _extents(solution), previous.first
    z = np.where(extents > 1e-9 * first, np.maximum(extents, 1e-5 * first), previous.z)  # less is only noise
    scales = measured(solution, z, first)
    return replace(scales, ends=np.append(_objective_size(solution, scales), scales.ends[1:]))


def _extents(path: Path) -> Array:
    states = np.maximum(np.ptp(path.x, axis=0), abs(path.x).max(axis=0) / 100)
    states = np.where(np.ptp(path.x, axis=0) > 0, states, abs(path.x[0]))
    extents: Array = np.concatenate([states, abs(path.u).max(axis=0), abs(path.constants)])
    return np.nan_to_num(extents, posinf=0)


def _propagated(guess: Path, z: Array) -> Array:
    """Fill in the zeros: a state moves as far as its rate takes it, and a cause is as large as its effect."""
    problem = guess.problem
    rows, columns = problem.point.entries
    slopes = _typical(at_rows(problem.point.jacobian, guess.z)[0])
    of_rate = (rows < problem.nx) & (columns < problem.c.stop)
    own, other = of_rate & (rows == columns), of_rate & (rows != columns)
    # A state feels its causes over the horizon, or over its own time constant if that is shorter.
    memory = 1 / np.maximum(1 / (guess.duration or 1.0), np.bincount(rows[own], slopes[own], len(z)))
    rows, columns, slopes = rows[other], columns[other], memory[rows[other]] * slopes[other]
    drift = memory * np.pad(_typical(guess.outputs[:, problem.x]), (0, len(z) - problem.nx))
    most = np.where(angles(problem), 1.0, np.inf)  # a sine's effect does not grow as its slope promises
    for _ in range(8):
        if z.all():
            break
        needed = np.zeros(len(z))
        np.maximum.at(needed, columns, np.divide(z[rows], slopes, out=np.zeros(len(rows)), where=slopes > 0))
        reached = drift + np.bincount(rows, slopes * z[columns], len(z))
        found = np.where((needed > 0) & (reached > 0), np.sqrt(needed * reached), needed + reached)
        z = np.where(z > 0, z, np.minimum(found, most))
    return np.where(z > 0, z, 1.0)


def _typical(values: Array) -> Array:
    """The mean size in each column, of what is finite."""
    return np.asarray(np.nan_to_num(abs(values), posinf=0).mean(axis=0))


def measured(path: Path, z: Array, first: Array) -> Scales:
    """A row's scale is how much it changes when everything moves by its own scale."""
    rng = np.random.default_rng(0)
    steps = _STEP * z * rng.uniform(0.5, 1.5, (3, len(z))) * rng.choice([-1, 1], (3, len(z)))
    changes = [np.maximum(_change(path, step), _change(path, -step)) / _STEP for step in steps]
    count = path.constraints.shape[1]
    change = np.maximum(np.sort(changes, axis=0)[1], np.pad(_end_slopes(path, z), (count, 0)))
    level = np.append(_typical(path.constraints), _typical(path.ends[None]))
    scale = np.where(change > 1e-12 * level, change, np.where(level > 0, level, 1.0))
    return Scales(z, first, path.duration or 1.0, scale[:count], scale[count:])


def _change(path: Path, step: Array) -> Array:
    """In the size of each path constraint, and then of each row of the ends."""
    problem, moved = path.problem, _moved(path, step)
    integrals = len(path.u) * _typical((moved.integrands - path.integrands) * path.quadrature[:, None])
    ends = _typical(problem.ends(moved.end_inputs[None]) - problem.ends(path.end_inputs[None]))
    return np.append(
        _typical(moved.constraints - path.constraints), ends + abs(problem.integral_weights) @ integrals
    )


def _end_slopes(path: Path, z: Array) -> Array:
    """The first-order change in each row of the ends, with nothing cancelling."""
    problem = path.problem
    rows, columns = problem.ends.entries
    times = np.where(problem.timeline.fixed, 0, path.duration)
    inputs = np.concatenate([np.tile(z[: problem.u.stop], len(problem.taps)), z[problem.c], times])
    slopes = _typical(at_rows(problem.ends.jacobian, path.end_inputs[None])[0])
    return np.bincount(rows, slopes * inputs[columns], len(path.ends)).astype(float)


def _moved(path: Path, step: Array) -> Path:
    problem = path.problem
    x, u, constants = (
        np.clip(values + step[part], problem.lower[part], problem.upper[part])
        for values, part in ((path.x, problem.x), (path.u, problem.u), (path.constants, problem.c))
    )
    return replace(path, x=x, u=u, constants=constants)


def _objective_size(path: Path, scales: Scales) -> float:
    """The size of its terms. Where those vanish, a small part of how much it could change."""
    problem = path.problem
    running = path.quadrature @ abs(path.integrands) @ abs(problem.integral_weights[0])
    linear = _end_slopes(path, scales.z)[0]
    return float(max(abs(path.terms).sum(), running, 1e-2 * linear, 1e-8 * scales.objective))
