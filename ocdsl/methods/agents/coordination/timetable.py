"""Time steps that end wherever a coefficient of some agent jumps, has a kink or peaks."""

from functools import lru_cache

import numpy as np

from ocdsl.derive.parts.summands import moving
from ocdsl.derive.structure import cost
from ocdsl.methods.riccati.breaks import breaks
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, postorder
from ocdsl.model.model import Model


class _Coefficients:
    instants = ()

    def __init__(self, model: Model, start: float) -> None:
        self.model, self.start = model, start
        along = [cost(model).running, *(state.dynamics[0].rate for state in model.states)]
        reached = postorder(*along, children=lambda e: e.args if moving(e) else ())
        self.varying = self.coefficients = [e for e in reached if e.mentions("time") and not moving(e)]

    def at(self, times: Array) -> Evaluator:
        return self.model.at({self.model.time.symbol: times})


@lru_cache(maxsize=8)
def _breaks(model: Model, start: float, end: float) -> Array:
    return breaks(_Coefficients(model, start), end)


def edges(model: Model, start: float, end: float, steps: int) -> Array:
    """About so many steps, and a quarter of that at least between two breaks."""
    found = _breaks(model, min(start, float(model.value(model.time.start))), end)
    found = np.append(start, found[found > start])
    counts = np.ceil(steps * np.maximum(np.diff(found) / (end - start), 1 / 4)).astype(int)
    parts = (np.linspace(*ends, endpoint=False) for ends in zip(found, found[1:], counts, strict=False))
    return np.concatenate([*parts, [end]])
