"""Seeded random points at which to test structure that differentiation alone does not show."""

import numpy as np

from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.model import Model, Quantity

_MOST = 256
_BUDGET = 200_000  # entries over all points, so that a large model gets few of them


@np.errstate(over="ignore", invalid="ignore")
def probes(model: Model) -> dict[Expr, Array]:
    """A batch of times, states, controls and variables, within their bounds and of many sizes."""
    rng = np.random.default_rng(0)
    quantities = (*model.states, *model.controls, *model.variables)
    count = int(np.clip(_BUDGET // max(1, size([q.symbol for q in quantities])) ** 1.5, 3, _MOST))
    scales = 10 ** rng.uniform(-2, 3, count)
    scales[: count // 2 + 1] = 10 ** rng.uniform(-1, 0.5, count // 2 + 1)
    point = {q.symbol: _within(model, q, rng, scales) for q in quantities}
    for state in model.states:  # some points stay near the start, where the model is sure to be defined
        if isinstance(state.start, Expr) and state.start.constant and not model.bounded(state):
            near = point[state.symbol][::2]
            near[...] = model.value(state.start) * (1 + near / 10) + near / 100
    at = model.at(point)
    start, end = at(model.time.start), at(model.time.end)
    t = start + rng.random(count) * np.where(np.isfinite(end), end - start, scales)
    return point | {model.time.symbol: np.floor(t) if model.time.discrete else t}


def _within(model: Model, quantity: Quantity, rng: np.random.Generator, scales: Array) -> Array:
    shape = (len(scales), *quantity.shape)
    lower, upper = model.value(quantity.set.lower), model.value(quantity.set.upper)
    spread = (rng.standard_normal(shape).T * scales).T
    return np.select(
        [np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower), np.isfinite(upper)],
        [lower + rng.random(shape) * (upper - lower), lower + abs(spread), upper - abs(spread)],
        spread,
    )
