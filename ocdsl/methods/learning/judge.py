"""What a learned policy is worth, exactly. The learner is never told."""

import numpy as np

from ocdsl.methods.discrete import criteria
from ocdsl.methods.discrete.answer import Plan, best_start
from ocdsl.methods.discrete.criteria import Answer, Iteration
from ocdsl.methods.discrete.iteration import criterion, term_values
from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.learning.world import World
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array

_EXACT, _MOST_ITERATIONS = 1e-10, 5000
_SAME = 1e-7  # relative; a value this close to the optimum is optimal


class Judge:
    def __init__(self, world: World, run: Run) -> None:
        self._world = world
        self._criterion = criterion(world.stage) if world.stage.model.endless else criteria.total
        self._how = Iteration(
            True,
            lambda values: _EXACT * _size(values),
            _MOST_ITERATIONS,
            lambda count: run.progress("evaluating policies", 0, None),
        )
        self._known: dict[bytes, Answer] = {}
        self._best = self._criterion(world.mdp, self._how)
        self.optimum = self.objective(self._best.values)

    def __call__(self, policy: Integers) -> Answer:
        if (key := policy.tobytes()) not in self._known:
            self._known[key] = self._criterion(
                self._world.mdp.only(policy[policy >= 0].astype(np.int64)), self._how
            )
        return self._known[key]

    def objective(self, values: Array) -> float:
        return best_start(self._world.stage, values)[2] + self._world.constant

    def gaps(self, policy: Integers) -> tuple[float, float]:
        """How far it is from optimal: from the start, and summed over the states. 0 if within rounding."""
        found, best = self(policy), self._best
        room, finite = found.error + best.error, np.isfinite(best.values)
        gap, gaps = self.objective(found.values) - self.optimum, found.values[finite] - best.values[finite]
        room = room if room < np.inf else 0
        return (
            gap if gap > room + _SAME * abs(self.optimum - self._world.constant) else 0.0,
            float(gaps[gaps > room + _SAME * _size(best.values)].sum()),
        )

    def plan(self, policy: Integers, tabulator: Tabulator) -> Plan:
        world, found = self._world, self(policy)
        shape, endless = (len(world.times), -1), world.stage.model.endless
        controls = world.mdp.controls(policy).reshape(shape)[: max(1, len(world.times) - 1)]
        return Plan(
            controls=controls,
            values=self.by_time(found.values),
            ties=np.ones_like(controls),
            objectives=found.values[: world.stage.states.size],
            error=found.error + world.stage.rounding * len(world.times) * _size(found.values),
            terms=term_values(tabulator, controls[0], found.values) if endless else None,
        )

    def by_time(self, values: Array) -> Array:
        """A row a time, in the money of that time."""
        times = np.array(self._world.times, float)
        return np.asarray(values.reshape(len(times), -1) / self._world.stage.money(times)[:, None])


def _size(values: Array) -> float:
    return float(abs(values[np.isfinite(values)]).max(initial=0))
