"""The cheapest policy that ends in the fitted law. It is affine, and its cost is exactly the bound."""

import math
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.agents.variational.bound import Bound, unfolded
from ocdsl.methods.agents.variational.motion import Motion, times, turned
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, apply, get, index, indices, reduce, substitute_all, tabulate, where
from ocdsl.results import formulas

_STEPS, _MOST_STEPS, _MOST_ENTRIES = 200, 4000, 4 * 10**6


@dataclass(frozen=True, eq=False)
class Bridge:
    """Arrays are at (time, part). The costate is `costates + gains @ (x - means)`."""

    t: Array
    means: Array
    roots: Array  # of the covariances
    costates: Array
    gains: Array


def bridge(bound: Bound, motion: Motion, shape: Array, start: float, end: float) -> Bridge:
    temperature, width, plain = bound.temperature, bound.scope.width, unfolded(shape)
    parts, size = bound.state.shape
    precision = np.linalg.inv(plain[..., 1:] @ turned(plain[..., 1:]))
    t = _moments(motion, start, end, float(precision.max()), parts * size**2)
    leaps = motion.across(t[:-1], t[1:])

    # The quadratic end cost whose weight turns the passive law into the fitted one.
    values, inverse = np.zeros((len(t), parts, size, size)), bound.passive.inverse
    bend = values[-1, :, :width, :width] = temperature * inverse @ (precision - np.eye(width)) @ inverse
    slope = bound.end_costate(shape[..., 0]) - times(bend, bound.moments(shape)[..., 0])
    values[-1, :, :width, -1] = values[-1, :, -1, :width] = slope
    steps = []
    for k in reversed(range(len(t) - 1)):
        leap = leaps[k][motion.kind]
        pull = np.linalg.inv(np.eye(size) + leap.spread @ values[k + 1])
        steps.append((pull @ leap.map, temperature * pull @ leap.spread))
        values[k] = leap.cost + turned(leap.map) @ values[k + 1] @ steps[-1][0]

    means, covariances = np.empty(values.shape[:-1]), np.zeros_like(values)
    means[0] = bound.state
    for k, (step, noise) in enumerate(reversed(steps)):
        means[k + 1], covariances[k + 1] = times(step, means[k]), step @ covariances[k] @ turned(step) + noise
    variances, axes = np.linalg.eigh(covariances[..., :-1, :-1])
    roots = axes * np.sqrt(np.maximum(variances, 0))[..., None, :]
    return Bridge(t, means[..., :-1], roots, times(values, means)[..., :-1], values[..., :-1, :-1])


def _moments(motion: Motion, start: float, end: float, sharpness: float, entries: int) -> Array:
    """Times that crowd towards the end, where the gains rise."""
    turns = (end - start) * motion.fastest_rate(start, end)
    growth = math.log1p(min(max(sharpness, turns, 4), 1e10))
    most = min(_MOST_STEPS, max(_MOST_ENTRIES // entries, _STEPS // 4))
    steps = min(max(_STEPS, math.ceil(30 * growth), math.ceil(8 * growth * turns)), most)
    t = end - (end - start) * np.expm1(np.linspace(growth, 0, steps + 1)) / math.expm1(growth)
    t[0] = start
    return np.unique(t)


def policy(motion: Motion, path: Bridge) -> formulas.Formula:
    scope, model = motion.scope, motion.scope.model
    time, count = model.time.symbol, len(scope.periods)
    slots = path.means.shape[-1]
    partners = np.broadcast_to(scope.cells.T[:, :, None], (slots, *scope.cells.shape))
    named, tables = formulas.as_params(
        "bridge",
        t=path.t,
        means=scope.flat(path.means),
        costates=scope.flat(path.costates),
        gains=scope.flat(np.moveaxis(path.gains, -1, 1)),
        partners=scope.flat(partners.astype(float)).clip(max=count - 1) + 1,
        periods=scope.periods,
    )
    panel = formulas.panel(time, named["t"])
    left, right = get(named["t"], panel), get(named["t"], panel + 1)
    share = apply("min", apply("max", (time - left) / (right - left), 0), 1)

    def now(name: str, *at: Expr) -> Expr:
        return (1 - share) * get(named[name], panel, *at) + share * get(named[name], panel + 1, *at)

    def departure(at: Expr) -> Expr:
        away, period = _element(model.x, at) - now("means", at), get(named["periods"], at)
        if not scope.periods.any():
            return away
        return where(apply("lt", 0, period), apply("mod", away + period / 2, period) - period / 2, away)

    costates, offset = {}, 0
    for p in motion.costates:
        over, slot = indices(p.shape), index(1, slots)
        at = formulas.position(over, offset)
        partner = get(named["partners"], slot, at) if slots > 1 else at
        feedback = reduce("sum", [slot], now("gains", slot, at) * departure(partner))
        costates[p], offset = tabulate(over, now("costates", at) + feedback), offset + p.size
    controls = substitute_all(motion.controls, costates)
    return formulas.Formula.of(controls, time, model.x, {**model.param_values, **tables})


def _element(states: list[Expr], at: Expr) -> Expr:
    """Of the flat state, from 1."""
    found, offset = ZERO, 0
    for x in states:
        rest, position = at - (offset + 1), list[Expr]()
        for length in reversed(x.shape[1:]):
            position.insert(0, apply("mod", rest, length) + 1)
            rest = apply("floor", rest / length)
        element = get(x, rest + 1, *position) if x.shape else x
        found = where(apply("lt", offset, at), element, found) if offset else element
        offset += x.size
    return found
