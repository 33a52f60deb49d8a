"""How large everything is, so that the answer does not depend on the user's units."""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.trajectory.nlp import at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_STEP = 0.1  # of a probe, relative to the scales


@dataclass(frozen=True)
class Scales:
    z: Array  # of the states, the controls and the constants
    time: float
    path: Array  # of the path constraints
    ends: Array  # of the objective and the constraints that bind once

    @property
    def objective(self) -> float:
        return float(self.ends[0])


def first_scales(guess: Path) -> Scales:
    """From what the guess and the bounds show, passed on through the dynamics to whatever shows nothing."""
    problem = guess.problem
    width = problem.upper - problem.lower
    z = _extents(guess)
    # A guess of a control says little about its range, and bounds that are far apart may stand for none.
    believed = np.isfinite(width) & ((z == 0) | (width < 1e3 * z)) & (width < 1e9)
    z[problem.u] = np.where(believed, width / 2, z)[problem.u]
    z = np.minimum(_propagated(guess, z), np.where(width > 0, width, np.inf))
    return _measured(guess, z)


def rescaled(solution: Path, previous: Scales, first: Scales) -> Scales:
    """From a solution. The objective's scale is now the size that the tolerance is relative to."""
    extents = _extents(solution)
    scales = _measured(solution, np.where(extents > 1e-7 * first.z, extents, previous.z))
    ends = scales.ends.copy()
    ends[0] = _objective_size(solution, scales)
    return replace(scales, ends=ends)


def _extents(path: Path) -> Array:
    states = np.maximum(np.ptp(path.x, axis=0), abs(path.x).max(axis=0) / 100)
    states = np.where(np.ptp(path.x, axis=0) > 0, states, abs(path.x[0]))
    return np.nan_to_num(np.concatenate([states, abs(path.u).max(axis=0), abs(path.constants)]), posinf=0)


def _propagated(guess: Path, z: Array) -> Array:
    """Fill in the zeros: a state moves as far as its rate takes it, and a cause is as large as its effect."""
    problem = guess.problem
    rows, columns = problem.point.entries
    inside = (rows < problem.nx) & (columns < problem.c.stop) & (rows != columns)
    rows, columns = rows[inside], columns[inside]
    duration = guess.duration or 1.0
    slopes = duration * _typical(at_rows(problem.point.jacobian, guess.z)[0][:, inside])
    drift = np.pad(duration * _typical(guess.outputs[:, problem.x]), (0, len(z) - problem.nx))
    for _ in range(8):
        if z.all():
            break
        needed = np.zeros(len(z))
        np.maximum.at(needed, columns, np.divide(z[rows], slopes, out=np.zeros(len(rows)), where=slopes > 0))
        reached = drift + np.bincount(rows, slopes * z[columns], len(z))
        found = np.where((needed > 0) & (reached > 0), np.sqrt(needed * reached), needed + reached)
        z = np.where(z > 0, z, found)
    return np.where(z > 0, z, 1.0)


def _typical(values: Array) -> Array:
    """The mean size in each column, of what is finite."""
    return np.asarray(np.nan_to_num(abs(values), posinf=0).mean(axis=0))


def _measured(path: Path, z: Array) -> Scales:
    """A row's scale is how much it changes when everything moves by its own scale."""
    problem, rng = path.problem, np.random.default_rng(0)
    time = path.duration or 1.0
    changes = []
    for _ in range(3):
        step = _STEP * z * rng.uniform(0.5, 1.5, len(z)) * rng.choice([-1, 1], len(z))
        pair = [_moved(path, sign * step) for sign in (1, -1)]
        both = [
            np.append(_typical(p.constraints - path.constraints), _typical((p.ends - path.ends)[None]))
            for p in pair
        ]
        changes.append(np.maximum(*both) / _STEP)
    change = np.sort(changes, axis=0)[1]
    level = np.append(_typical(path.constraints), _typical(path.ends[None]))
    scale = np.where(change > 1e-12 * level, change, np.where(level > 0, level, 1.0))
    count = path.constraints.shape[1]
    return Scales(z, time, scale[:count], scale[count:])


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
    rows, columns = problem.ends.entries
    taps = np.tile(scales.z[: problem.u.stop], len(problem.taps))
    inputs = np.concatenate([taps, scales.z[problem.c], np.full(len(path.times), scales.time)])
    slopes = _typical(at_rows(problem.ends.jacobian, path.end_inputs[None])[0])
    linear = (slopes * inputs[columns])[rows == 0].sum()
    return float(max(abs(path.terms).sum(), running, 1e-2 * linear, 1e-8 * scales.objective))
