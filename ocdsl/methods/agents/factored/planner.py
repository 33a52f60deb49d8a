"""The best laws from any time and joint state: each part's weights, and then inference over the ends."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.factored import tables
from ocdsl.methods.agents.factored.team import Team
from ocdsl.methods.agents.factored.walker import Course, Walker
from ocdsl.methods.agents.inference import AFFORDABLE, MOST_WORK, Beliefs, Inference
from ocdsl.methods.discrete import KlOptions
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError


@dataclass(frozen=True)
class Plan:
    reaches: list[Array]
    weights: Array  # by part and end state
    beliefs: Beliefs


@dataclass(frozen=True, eq=False)
class Planner:
    walkers: list[Walker]
    places: list[Integers]  # of each part in the flat state
    inference: Inference
    first: int
    iterations: int

    @classmethod
    def of(cls, team: Team, options: KlOptions) -> Self:
        listable = math.prod(len(member.states) for member in team.members) <= MOST_WORK
        inference = Inference(
            team.graph, team.price, options.inference, MOST_WORK if listable else AFFORDABLE
        )
        places = [part.states for part in team.parts.each]
        return cls(tables.walkers(team), places, inference, team.times[0], options.iterations or 2000)

    @property
    def outcomes(self) -> int:
        """The most that a part has."""
        return max((w.moves[0].onward.shape[1] for w in self.walkers if w.moves), default=1)

    def plan(self, time: float, x: Array) -> Plan | None:
        """None at a time or a state that the problem does not have."""
        step = time - self.first
        starts = [walker.number(x[place]) for walker, place in zip(self.walkers, self.places, strict=True)]
        if step not in range(len(self.walkers[0].dues)) or -1 in starts:
            return None
        reaches = [walker.reach(int(step), start) for walker, start in zip(self.walkers, starts, strict=True)]
        weights = np.full(self.inference.graph.valid.shape, -np.inf)
        for row, reach in zip(weights, reaches, strict=True):
            row[: reach.shape[1]] = reach[-1]
        return Plan(reaches, weights, self.inference.searched(weights, iterations=self.iterations))

    def courses(self, plan: Plan, ends: Array) -> list[Course]:
        return [w.course(reach, end) for w, reach, end in zip(self.walkers, plan.reaches, ends, strict=True)]

    def openings(self, courses: list[Course]) -> Array:
        """By part and outcome."""
        return np.array([np.pad(c.opening, (0, self.outcomes - len(c.opening))) for c in courses])

    def settled(self, time: float, x: Array) -> Plan | None:
        plan = self.plan(time, x)
        if plan and not plan.beliefs.converged:
            raise SolveError("not converged", f"'{self.inference.kind}' did not settle at t = {time:g}")
        return plan
