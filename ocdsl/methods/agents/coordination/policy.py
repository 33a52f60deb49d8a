"""The policy and the value, inferred afresh at each state."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from ocdsl.methods.agents.coordination import Options
from ocdsl.methods.agents.coordination.fleet import Fleet
from ocdsl.methods.agents.inferred import Inferred
from ocdsl.methods.method import Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array

_SETTLED, _SWEEPS = 1e-9, 2000


class Coordinated(Inferred):
    kind: ClassVar[str] = "coordinated"

    def __call__(self, t: Array, x: Array) -> Array:
        fleet, end = self._fleet, float(self.model.value(self.model.time.end))
        if (t >= end).any():
            raise ProblemError(f"the agents are on their targets at t = {end:g}; give an earlier time")
        found: list[Array | float] = []
        for now, state in zip(t.tolist(), x, strict=True):
            fleet.reset()
            choice = fleet.choice(
                fleet.weights(state, now, end), _SETTLED, self.options["iterations"] or _SWEEPS
            )
            found.append(fleet.value(choice.beliefs, now, end) if self.is_value else choice.control)
        return np.array(found)

    @cached_property
    def _fleet(self) -> Fleet:
        options = Options(**self.options)
        return Fleet(self.model, options, options.samples or 0, Run())
