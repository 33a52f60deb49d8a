"""A guide as a policy.

A path does not remember which route it was given, so the routes' laws are blended by the chance that a path
at x is following each. For that, the routes' weighted paths are taken to be Gaussians with one covariance.
"""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from ocdsl.methods.sampling.guide.adaptation import whitener
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.guide.routes import MOST_ROUTES, interpolated
from ocdsl.methods.sampling.process import DT, END, MIDDLE
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import (
    INF,
    ZERO,
    apply,
    get,
    index,
    indices,
    reduce,
    stack,
    substitute_all,
    tabulate,
    where,
)
from ocdsl.results.formulas import Formula, as_params, panel, position

_PANELS, _SMALL = 256, 32  # the latter in gains


def route_feedback(guide: Guide, controls: Sequence[Expr]) -> Formula:
    """`controls` is a formula in the states and the mean of a step's normals."""
    process = guide.setting.process
    named, tables = as_params("route", **_tables(guide))
    now = panel(process.time, named["edges"])
    _, routes, seen = named["centres"].shape
    k, i, j = index(1, routes), index(1, seen), index(1, seen)
    flat = stack([entry for x in process.states for entry in entries(x)] if seen else [], (seen,))

    def at(name: str, *place: Expr) -> Expr:
        return get(named[name], now, *place)

    def away(name: str) -> Expr:
        gap, period = get(flat, i) - at(name, k, i), get(named["periods"], i)
        turns = where(apply("lt", 0, period), period * apply("floor", gap / period + 0.5), ZERO)
        return gap - turns if guide.periods.any() else gap

    def over_routes(op: str, term: Expr) -> Expr:
        return reduce(
            op, [k], where(apply("lt", 0, get(named["shares"], k)), term, ZERO if op == "sum" else -INF)
        )

    whitened = reduce("sum", [i], away("means") * at("metrics", i, j))
    score = apply("log", get(named["shares"], k)) - reduce("sum", [j], whitened**2) / 2
    odds = apply("exp", score - over_routes("greatest", score))
    replacements, offset = {DT: at("lengths"), MIDDLE: process.time, END: process.time}, 0
    for z, hint in zip_longest(process.normals, substitute_all(process.hints, replacements)):
        over = indices(z.shape)
        place, pull = position(over, offset), get(hint, *over) if hint else ZERO
        law = at("offsets", k, place) + reduce("sum", [i], at("gains", k, place, i) * away("centres"))
        law += at("pulls", k) * where(apply("lt", apply("abs", pull), INF), pull, ZERO)
        replacements[z] = tabulate(over, over_routes("sum", odds * law) / over_routes("sum", odds))
        offset += z.size
    outputs = substitute_all(controls, replacements)
    return Formula.of(outputs, process.time, process.states, {**guide.setting.params, **tables})


def _tables(guide: Guide) -> dict[str, Array]:
    """A small problem's have one shape whatever the steps and routes, so that one kernel runs them all."""
    assert guide.trial is not None
    laws, times, trial, count = guide.laws, guide.grid.times, guide.trial, guide.grid.steps
    small = laws.gains[0, 0].size <= _SMALL
    # The last steps are kept, since gains grow towards a target. Panels that repeat a step are empty.
    even = np.arange(_PANELS - 8) * count // (_PANELS - 8)
    steps = (
        np.sort(np.append(even, count - np.arange(1, 9)).clip(0))
        if small or count > _PANELS
        else np.arange(count)
    )
    routes = np.arange(MOST_ROUTES + 1 if small else trial.count)
    real, routes = routes < trial.count, routes.clip(max=trial.count - 1)
    roots, seen = np.sqrt(np.diff(times))[steps], laws.centres.shape[2]
    # The routes are told apart in the middle of a step, because at the start they are all in one place.
    middles, unwrapped, chosen = times[steps] + roots**2 / 2, np.zeros(1), np.ix_(steps, routes)
    means, covariances = trial.spread()
    means = interpolated(means, trial.edges, middles, unwrapped)
    return {
        "edges": np.append(times[steps], times[-1]),
        "lengths": roots**2,
        "periods": guide.periods[:seen],
        "shares": guide.shares[1:][routes].clip(1e-12) * real,
        "centres": laws.centres[chosen],
        "offsets": laws.drifts[chosen] * roots[:, None, None],
        "gains": laws.gains[chosen] * roots[:, None, None, None],
        "pulls": laws.pulls[chosen],
        "metrics": whitener(interpolated(covariances, trial.edges, middles, unwrapped)),
        "means": (interpolated(laws.centres, times, middles, guide.periods[:seen]) + means)[:, routes],
    }
