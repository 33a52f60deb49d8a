"""A guide as a policy.

A path does not remember which route it was given, so the routes' laws are blended by the chance that a path
at x is following each. For that, the routes' weighted paths are taken to be Gaussians with one covariance.
"""

from collections.abc import Sequence

import numpy as np

from ocdsl.methods.sampling.guide.adaptation import whitener
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.guide.routes import interpolated
from ocdsl.methods.sampling.process import DT, END, MIDDLE
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import (
    INF,
    ZERO,
    apply,
    combine,
    get,
    index,
    indices,
    reduce,
    stack,
    substitute_all,
    symbol,
    tabulate,
    where,
)
from ocdsl.results.formulas import Formula, panel

_MOST_PANELS = 1024


def route_feedback(guide: Guide, controls: Sequence[Expr]) -> Formula:
    """`controls` is a formula in the states and the mean of a step's normals."""
    process, tables = guide.setting.process, _tables(guide)
    named = {name: symbol(f"route {name}", "param", table.shape) for name, table in tables.items()}
    now = panel(process.time, named["edges"])

    def look_up(name: str, *position: Expr | int) -> Expr:
        return get(named[name], now, *position)

    _, routes, seen = tables["centres"].shape
    flat = [entry for x in process.states for entry in entries(x)][:seen]
    periods = [entry for period in process.periods for entry in entries(period)][:seen]

    def away(route: int, name: str) -> Expr:
        gaps = [x - look_up(name, route, i + 1) for i, x in enumerate(flat)]
        turns = (
            ZERO if p is ZERO else p * apply("floor", gap / p + 0.5)
            for gap, p in zip(gaps, periods, strict=True)
        )
        return stack([gap - turn for gap, turn in zip(gaps, turns, strict=True)], (seen,))

    i, j = index(1, seen), index(1, seen)
    odds = [ZERO + 1]
    if routes > 1:
        whitened = (
            reduce("sum", [i], get(away(k + 1, "means"), i) * look_up("metrics", i, j)) for k in range(routes)
        )
        scores = [get(named["priors"], k + 1) - reduce("sum", [j], y**2) / 2 for k, y in enumerate(whitened)]
        odds = [apply("exp", score - combine("max", scores)) for score in scores]
    replacements, offset = {DT: look_up("lengths"), MIDDLE: process.time, END: process.time}, 0
    for z, hint in zip(process.normals, substitute_all(process.hints, replacements), strict=True):
        over = indices(z.shape)
        place = sum(
            ((k - 1) * int(np.prod(z.shape[axis + 1 :])) for axis, k in enumerate(over)), ZERO + offset + 1
        )
        pull = get(hint, *over) if guide.laws.pulls.any() else ZERO
        pull = where(apply("lt", apply("abs", pull), INF), pull, ZERO)
        laws = [
            look_up("offsets", k + 1, place)
            + look_up("pulls", k + 1) * pull
            + reduce("sum", [i], look_up("gains", k + 1, place, i) * get(away(k + 1, "centres"), i))
            for k in range(routes)
        ]
        blend = apply("add", *(a * b for a, b in zip(odds, laws, strict=True))) / apply("add", *odds)
        replacements[z], offset = broadcast(tabulate(over, blend), z.shape), offset + z.size
    assert offset == size(process.normals)
    params = {**guide.setting.params, **{named[name]: table for name, table in tables.items()}}
    return Formula.of(substitute_all(controls, replacements), process.time, process.states, params)


def _tables(guide: Guide) -> dict[str, Array]:
    assert guide.trial is not None
    laws, times, trial = guide.laws, guide.grid.times, guide.trial
    steps = np.unique(np.append(np.arange(0, len(times) - 1, -(-len(times) // _MOST_PANELS)), len(times) - 2))
    lengths, seen = np.diff(times)[steps], laws.centres.shape[2]
    # The routes are told apart in the middle of a step, because at the start they are all in one place.
    middles, unwrapped = times[steps] + lengths / 2, np.zeros(1)
    means, covariances = trial.spread()
    return {
        "edges": np.append(times[steps], times[-1]),
        "lengths": lengths,
        "centres": laws.centres[steps],
        "offsets": laws.drifts[steps] * np.sqrt(lengths)[:, None, None],
        "gains": laws.gains[steps] * np.sqrt(lengths)[:, None, None, None],
        "pulls": laws.pulls[steps],
        "priors": np.log(guide.shares[1:].clip(1e-12)),
        "metrics": whitener(interpolated(covariances, trial.edges, middles, unwrapped)),
        "means": interpolated(laws.centres, times, middles, guide.periods[:seen])
        + interpolated(means, trial.edges, middles, unwrapped),
    }
