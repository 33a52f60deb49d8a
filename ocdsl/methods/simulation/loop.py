"""The plant and its policy, joined. All of it is graph, none kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ocdsl.derive.structure import Feature, active_noises, admit
from ocdsl.methods.sampling.laws import drawn, normals_for
from ocdsl.methods.sampling.plant import Plant, plant, summed
from ocdsl.methods.sampling.process import DT
from ocdsl.methods.sampling.walls import Point, Stages, confined
from ocdsl.methods.simulation.objective import Terms
from ocdsl.methods.simulation.scenario import scenario, slack
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    get,
    indices,
    stack,
    substitute,
    substitute_all,
    symbol,
    tabulate,
)
from ocdsl.model.model import Distribution, Model
from ocdsl.model.rewrites import minimizing
from ocdsl.results.formulas import position

_BEYOND = (Feature.VARIABLE, Feature.FINITE_VARIABLE, Feature.FREE_START, Feature.OBSERVATIONS)
_NUDGE = Fraction(1, 10**4)  # of a step: a switch at either end is seen from inside
# The classical Runge-Kutta rule: each stage's weight, how far it follows the last one's rate, and its time.
_RULE = [
    (Fraction(w, 6), Fraction(c, 2), min(max(Fraction(c, 2), _NUDGE), 1 - _NUDGE))
    for w, c in ((1, 0), (2, 1), (2, 1), (1, 2))
]


@dataclass(frozen=True, eq=False)
class Loop:
    """The plant's quantities are those of `terms`, the squared misses of `targets`, and the path's time."""

    plant: Plant
    terms: Terms
    targets: Sequence[str]
    sign: int  # -1 for a reward
    starts: Mapping[Expr, Expr]  # of the states
    start_normals: Sequence[Expr]
    prelude: Sequence[Point]  # computed in turn before each step; the first gives the controls

    @property
    def model(self) -> Model:
        return self.plant.model

    @property
    def random(self) -> bool:
        return bool(self.start_normals or self.plant.process.normals)


def held(model: Model) -> Expr:
    """The flat control, where each launch supplies it."""
    return symbol("held control", "auxiliary", (size(model.u),))


@lru_cache(maxsize=8)
def closed(model: Model, law: tuple[Expr, ...] = ()) -> Loop:
    """`law` joins to the flat control. With none, each is as near zero as it may be. Raises Unfit."""
    sign = -1 if model.objective and model.objective.maximize else 1
    admit(model, *(feature for feature in Feature if feature not in _BEYOND))
    model, targets = scenario(minimizing(model))
    controls, terms = applied_controls(model, law), Terms(model)
    smooth = not (model.time.discrete or active_noises(model))
    stages, prelude = _runge_kutta(model, controls) if smooth else ((), [])
    elapsed = summed(model, ONE) if model.stop else ZERO
    quantities = [*terms.quantities, *targets.values(), elapsed]
    built = plant(model, quantities=quantities, slack=slack(model), lasting=True, stages=stages)
    normals, starts = [], {}
    for state in model.states:
        start = state.start
        if isinstance(start, Distribution):
            normals.append(normals_for(state.symbol, start))
            start = drawn(model, start, normals[-1])
        assert start is not None
        starts[state.symbol] = confined(state, broadcast(start, state.shape))
    return Loop(built, terms, list(targets), sign, starts, normals, [controls, *prelude])


def applied_controls(model: Model, parts: Sequence[Expr]) -> Point:
    """Cut into the controls' shapes, and held within their bounds."""
    if not parts:
        parts = [broadcast(ZERO, u.shape) for u in model.u]
    if [part.shape for part in parts] != [u.shape for u in model.u]:
        flat = (
            parts[0]
            if len(parts) == len(parts[0].shape) == 1
            else stack((e for p in parts for e in entries(p)), (size(parts),))
        )
        offsets = np.cumsum([0, *(u.size for u in model.u)]).tolist()
        parts = [_slice(flat, offset, u) for offset, u in zip(offsets, model.u, strict=False)]
    return {
        u.symbol: apply("min", apply("max", part, u.set.lower), u.set.upper) if model.bounded(u) else part
        for u, part in zip(model.controls, parts, strict=True)
    }


def _slice(flat: Expr, offset: int, like: Expr) -> Expr:
    over = indices(like.shape)
    return tabulate(over, get(flat, position(over, offset)))


def _runge_kutta(model: Model, controls: Point) -> tuple[Stages, list[Point]]:
    time, stages, prelude = model.time.symbol, [], []
    before: Point = {}
    for k, (weight, reach, moment) in enumerate(_RULE):
        point = {q: symbol(f"stage {k} {q.name}", "auxiliary", q.shape) for q in (*model.x, *model.u)}
        point[time] = time + DT * moment
        states = {
            point[s.symbol]: confined(
                s, s.symbol + substitute(s.dynamics[0].rate, before) * (DT * reach), fold=False
            )
            for s in model.states
        }
        laws = substitute_all(list(controls.values()), point)
        prelude += [states, dict(zip((point[u] for u in controls), laws, strict=True))]
        stages.append((weight, before := point))
    return stages, prelude
