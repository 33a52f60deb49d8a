"""Where paths leave: the edge of the stopping set between the points of a lattice, and walls."""

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.structure import Unfit
from ocdsl.methods.grid.domain import limits
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.model.expr import Array

_BISECTIONS = 20
_PROBES = 64
_SILENT = 1e-24  # a variance that is only rounding


def must_stop(equation: Equation, points: Array) -> NDArray[np.bool_]:
    """Whatever the controls."""
    stops = np.ones(len(points), bool)
    for choice in equation.choices if equation.stop.mentions("control") else equation.choices[:1]:
        stops &= equation.at(points, dict(zip(equation.finite, choice, strict=True)))(equation.stop) > 0
    return stops


def cuts(equation: Equation, lattice: Lattice) -> Array:
    """By axis, side and point: the cell's width over the distance to the set, if the neighbour is in it."""
    if not equation.stop.mentions("state"):
        return np.zeros((len(equation.states), 2, 1))
    points = lattice.points
    stopped = must_stop(equation, points).reshape(lattice.counts)
    found = np.zeros((stopped.ndim, 2, stopped.size))
    for axis, upper in np.ndindex(found.shape[:2]):
        side = 2 * upper - 1
        beside = np.roll(stopped, -side, axis) & ~stopped
        if lattice.ends[axis][upper] != "periodic":
            np.moveaxis(beside, axis, 0)[-upper] = False
        near = np.flatnonzero(beside)
        share = np.ones(len(near))
        for halving in range(1, _BISECTIONS + 1):
            trial = points[near]
            trial[:, axis] += side * (share - 0.5**halving) * lattice.spacing[axis]
            share -= 0.5**halving * must_stop(equation, trial)
        found[axis, upper, near] = 1 / share
    return found


def continue_controls(equation: Equation, lattice: Lattice, controls: Array) -> None:
    """Gives the stopping set the real controls of the nearest points outside, so that a policy which
    interpolates still steers into it."""
    if not (equation.real and equation.stop.mentions("state")):
        return
    from scipy.ndimage import distance_transform_edt

    stopped = must_stop(equation, lattice.points).reshape(lattice.counts)
    nearest = distance_transform_edt(stopped, return_distances=False, return_indices=True)
    for control in equation.real:
        table = controls[..., equation.controls.index(control.symbol)]
        table[:] = table[(slice(None), *nearest)]


def refuse_noisy_walls(equation: Equation) -> None:
    """Noise across a state's bound would break it, unless the process stops there."""
    model, random = equation.model, np.random.default_rng(0)
    bounds = limits(model)
    spread = random.standard_normal((_PROBES, len(equation.states))) * np.logspace(-1, 2, _PROBES)[:, None]
    owners = [state for state in model.states for _ in range(state.symbol.size)]
    for side, axis in np.argwhere(np.isfinite(bounds)):
        points = np.clip(spread, bounds[0], bounds[1])
        points[:, axis] = bounds[side, axis]
        others = {symbol: random.uniform(size=_PROBES) for symbol in (*equation.controls, model.time.symbol)}
        noisy = equation.at(points, others)(equation.covariance[axis][axis]) > _SILENT
        if not (state := owners[axis]).boundary and (noisy & ~must_stop(equation, points)).any():
            reason = f"noise carries '{state.name}' across its bound; make it `reflecting`, or stop there"
            raise Unfit(state.set.span, reason)
