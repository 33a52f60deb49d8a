"""The law and the value, inferred afresh at each time and joint state."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from ocdsl.methods.agents.factored.planner import Planner
from ocdsl.methods.agents.factored.team import team
from ocdsl.methods.agents.inferred import Inferred
from ocdsl.methods.discrete import KlOptions
from ocdsl.model.expr import Array


class Factored(Inferred):
    kind: ClassVar[str] = "factored"

    def __call__(self, t: Array, x: Array) -> Array:
        planner = self.planner
        plans = map(planner.settled, t, x)
        if self.is_value:
            price = planner.inference.temperature
            return np.array([-price * plan.beliefs.log_z if plan else np.nan for plan in plans])
        laws = np.full((len(t), len(planner.walkers), planner.outcomes), np.nan)
        for law, plan in zip(laws, plans, strict=True):
            if plan and len(plan.reaches[0]) > 1:
                law[:] = planner.openings(planner.courses(plan, plan.beliefs.marginals))
        return laws

    @cached_property
    def planner(self) -> Planner:
        return Planner.of(team(self.model), KlOptions(**self.options))
