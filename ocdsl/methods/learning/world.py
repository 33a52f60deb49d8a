"""A finite problem as one Mdp that a learner can wander in. Under a finite horizon a state holds the time."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods.discrete import induction
from ocdsl.methods.discrete.loops import Flags
from ocdsl.methods.discrete.mdp import Integers, Mdp, firsts
from ocdsl.methods.discrete.stage import OUTCOME, PAIR, Stage, stage, steady
from ocdsl.methods.discrete.structure import Graph
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten
from ocdsl.model.graph import ZERO, apply
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution

_MOST_ENTRIES, _BATCH = 5 * 10**7, 2**20


def fit(model: Model, *, averages: bool = True) -> Stage:
    built = stage(model)
    (steady if model.endless else induction.fit)(model)
    if not averages and (found := features(model).get(Feature.AVERAGE)):
        raise Unfit(found[0], "it learns totals, and this is an average")
    entries = built.states.size * built.controls.size * built.outcomes.size * len(times_of(model))
    if entries > _MOST_ENTRIES:
        reason = f"its simulator would have {entries:.3g} transitions, and {_MOST_ENTRIES:.0e} is the most"
        raise Unfit((model.states or model.controls or [model.time])[0].span, reason)
    return built


@dataclass(frozen=True, eq=False)
class World:
    """No pair can lead to a state that has none."""

    stage: Stage
    mdp: Mdp
    luck: Array  # of each entry: what its outcome costs beyond the mean of its pair

    @classmethod
    def of(cls, tabulator: Tabulator) -> "World":
        built, times = tabulator.stage, times_of(tabulator.stage.model)
        layers = [_layer(tabulator, times[0])]
        if built.model.endless:
            return layers[0].only(np.ones(len(layers[0].mdp.cost), bool))
        for step, time in enumerate(times[1:-1], 1):
            same = built.discount
            layers.append(_layer(tabulator, time) if same is None else layers[0].scaled(same**step))
        return _unrolled(tabulator, layers)

    @property
    def times(self) -> range:
        return times_of(self.stage.model)

    @cached_property
    def averages(self) -> bool:
        return Feature.AVERAGE in features(self.stage.model)

    @property
    def discount(self) -> float:
        """A finite horizon has it in the costs."""
        return float(self.stage.discount or 1) if self.stage.model.endless else 1.0

    @cached_property
    def constant(self) -> float:
        return float(flatten(self.stage.model.value, [term.constant for term in self.stage.terms]).sum())

    @cached_property
    def starts(self) -> tuple[Integers, Array, Array]:
        """States, their chances, and what beginning there costs. A free start is any that is allowed."""
        built = self.stage
        states, chances = built.starts[:, 0].astype(int).ravel(), built.starts[:, 1].ravel()
        opening = apply("add", built.required.initial, *(term.initial for term in built.terms))
        costs = built.at_states(opening, self.times[0], states.clip(0)) + self.constant
        kept = (states >= 0) & (chances > 0) & (np.diff(self.mdp.first)[states] > 0) & (costs < np.inf)
        return states[kept], chances[kept] / (chances[kept].sum() or 1), costs[kept]

    def scaled(self, factor: float) -> "World":
        return World(self.stage, self.mdp.scaled(factor), factor * self.luck)

    def only(self, pairs: Flags) -> "World":
        """With the flagged pairs, less those that then risk a dead end."""
        kept = Graph(self.mdp).lasting(pairs)
        luck = self.luck[np.repeat(kept, np.diff(self.mdp.begin))]
        return World(self.stage, self.mdp.only(np.flatnonzero(kept)), luck)

    def following(self, given: Solution) -> "World":
        """With no choice but that of this solution's policy."""
        step, state = np.divmod(np.arange(self.mdp.size), self.stage.states.size)
        acting = np.isin(np.arange(self.mdp.size), self.mdp.state[self.mdp.control >= 0])
        controls = given.policy(self.times[0] + step[acting], self.stage.states.values(state[acting]))
        chosen = np.full(self.mdp.size, -1.0)
        if controls.shape[1] == self.stage.controls.values([0]).shape[1]:
            chosen[acting] = self.stage.controls.numbers(controls)
        return self.only(self.mdp.control == chosen[self.mdp.state])


def times_of(model: Model) -> range:
    """With no end, the first stands for all."""
    first = int(model.value(model.time.start))
    return range(first, 1 + (first if model.endless else int(model.value(model.time.end))))


def _layer(tabulator: Tabulator, time: int) -> World:
    built, mdp = tabulator.stage, tabulator.mdp(time)
    charge = apply("add", ZERO, *built.charges)
    if OUTCOME not in charge.symbols or not len(mdp.cost):
        return World(built, mdp, np.zeros(len(mdp.next)))
    numbers, parts = mdp.state * np.int64(built.controls.size) + mdp.control.clip(0), []
    for batch in np.array_split(np.arange(len(numbers)), 1 + len(numbers) * built.outcomes.size // _BATCH):
        rows = tabulator.rows(numbers[batch], time)
        some = rows.chance > 0
        pair, outcome = np.nonzero(some)
        at = built.model.at({PAIR: numbers[batch][pair], OUTCOME: outcome, built.model.time.symbol: time})
        parts.append(
            (some.sum(axis=1), rows.next[some], rows.chance[some], at(charge) - mdp.cost[batch][pair])
        )
    counts, later, chance, luck = map(np.concatenate, zip(*parts, strict=True))
    return World(built, replace(mdp, begin=np.append(0, counts.cumsum()), next=later, chance=chance), luck)


def _unrolled(tabulator: Tabulator, layers: list[World]) -> World:
    built = tabulator.stage
    size, times = built.states.size, times_of(built.model)
    ending = Mdp(
        np.arange(size + 1),
        np.full(size, -1, np.int32),
        np.zeros(size),
        np.zeros(size + 1, np.int64),
        np.zeros(0, np.int32),
        np.zeros(0),
    )
    parts = []
    for step, layer in enumerate([*layers, World(built, ending, np.zeros(0))]):
        mdp = layer.mdp
        tabulator.progress("building the simulator", step, len(times))
        parts.append(
            (
                mdp.state + step * size,
                mdp.control,
                mdp.cost + induction.due(built, times[step])[mdp.state],
                np.diff(mdp.begin),
                mdp.next + (step + 1) * size,
                mdp.chance,
                layer.luck,
            )
        )
    state, control, cost, counts, later, chance, luck = map(np.concatenate, zip(*parts, strict=True))
    whole = Mdp(firsts(state, size * len(times)), control, cost, np.append(0, counts.cumsum()), later, chance)
    return World(built, whole, luck).only(cost < np.inf)
