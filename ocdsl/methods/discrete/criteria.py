"""Discounted, total and average cost with no end of time. Each bound holds at every state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.discrete.bellman import backed_up, solver, swept
from ocdsl.methods.discrete.loops import Flags
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.methods.discrete.structure import Graph
from ocdsl.model.expr import Array

_ROUNDING = 4e-16
_NEARLY_ONE = 1 - 1e-8  # a discount that keeps a policy's equations regular, whatever its recurrent classes
_CHECKED_EVERY, _STALLS = 8, 1000  # sweeps; solves that gain nothing


@dataclass(frozen=True)
class Iteration:
    evaluates: bool  # policy iteration, or else value iteration
    goal: Callable[[Array], float]  # the error that will do, for these values
    most: int
    report: Callable[[int], None]


@dataclass(frozen=True)
class Answer:
    values: Array  # inf where no policy has a finite cost, and -inf where there is no least one
    policy: Integers
    error: float
    iterations: int
    relative: Array | None = None  # under an average, the values that tell the controls apart

    def within(self, pairs: Integers) -> "Answer":
        """For the Mdp of which this one had only these pairs."""
        return replace(self, policy=np.append(pairs, -1)[self.policy])


def discounted(mdp: Mdp, discount: float, how: Iteration) -> Answer:
    """If a backup moves every value by between a and b, the optimum is between a and b over 1 - γ away."""
    pairs = np.flatnonzero(Graph(mdp).lasting(np.ones(len(mdp.cost), bool)))
    mdp = mdp.only(pairs)
    alive, policy, stops = np.diff(mdp.first) > 0, np.full(mdp.size, -1, np.int64), bool(mdp.stops.any())
    # Sweeps in place spread good news fastest, so they start from the worst.
    worst = max(mdp.cost[~mdp.stops].max(initial=0) / (1 - discount), mdp.cost.max(initial=0))
    values, least = alive * worst * stops, _Record()
    for count in range(1, how.most + 1):
        how.report(count)
        if stops:
            values = swept(mdp, discount, values, policy, 0, _CHECKED_EVERY)
        after = backed_up(mdp, discount, values, policy, 0)
        change = (after - values)[alive]
        low, high = (
            end(change, initial=0) if stops or not len(change) else end(change) for end in (np.min, np.max)
        )
        values = after + alive * (not stops) * discount / (1 - discount) * (low + high) / 2
        noise = 4 * _ROUNDING * abs(values).max(initial=0) / (1 - discount)
        error = discount / (1 - discount) * (max(high, -low) if stops else (high - low) / 2) + noise
        if error <= max(how.goal(np.where(alive, values, np.inf)), 3 * noise) or least.stalls(error, how):
            break
        if how.evaluates:
            right = np.where(alive, mdp.chosen(policy, values, discount) - values, 0)
            values = values + solver(mdp, discount, policy)(right, 1e-2)
    return Answer(np.where(alive, values, np.inf), policy, error, count).within(pairs)


def total(mdp: Mdp, how: Iteration) -> Answer:
    """A path that can go on for ever at no cost may do so; one that goes on at any other cost never pays."""
    idle = np.flatnonzero(Graph(mdp).lasting((mdp.cost == 0) & ~mdp.stops))
    idle = idle[np.unique(mdp.state[idle], return_index=True)[1]]
    longer, origin = mdp.with_stops(mdp.state[idle], np.zeros(len(idle)), idle)
    return _until_stopped(longer, how).within(origin)


def _until_stopped(whole: Mdp, how: Iteration) -> Answer:
    """The best policy that surely stops. An error in one step counts as often as paths take steps."""
    pairs = np.flatnonzero(Graph(whole).stopping())
    mdp = whole.only(pairs)
    graph, alive, ones = Graph(mdp), np.diff(mdp.first) > 0, np.ones(len(mdp.cost), bool)
    policy, values, least = graph.towards(mdp.stops, ones), np.zeros(mdp.size), _Record()
    cheapest, ending = mdp.cost[~mdp.stops].min(initial=np.inf), mdp.cost[mdp.stops].min(initial=0)
    for count in range(1, how.most + 1):
        how.report(count)
        solve, safe = solver(mdp, 1, policy), policy.copy()
        for _ in range(2):
            values = values + solve(np.where(alive, mdp.chosen(policy, values, 1) - values, 0), 1e-7)
        unsolved = abs(np.where(alive, mdp.chosen(policy, values, 1) - values, 0)).max(initial=0)
        noise = unsolved + 4 * _ROUNDING * abs(values).max(initial=0)
        gain = (values - backed_up(mdp, 1, values, policy, 16 * noise)).max(initial=0)
        settled = np.array_equal(policy, safe)
        # Steps that all cost something are limited in number. Others give a bound only once nothing improves.
        steps = 1 + (values.max(initial=0) - ending) / cheapest if cheapest > 0 else np.inf
        steps = (
            solve(alive.astype(float), 1e-3).max(initial=0) * 1.01 if settled and steps == np.inf else steps
        )
        error = (gain + noise) * steps if gain + noise else 0.0
        if (
            settled
            or error <= how.goal(np.where(alive, values, np.inf))
            or least.stalls(float(values.sum()), how)
        ):
            break
        values = swept(mdp, 1, values, policy, 16 * noise, _CHECKED_EVERY * (1 if how.evaluates else count))
        chosen = np.zeros(len(ones), bool)
        chosen[policy[alive]] = True
        if (looping := alive & (graph.towards(mdp.stops, chosen) < 0)).any():
            if gain > 1e6 * noise and _gains(mdp, policy[looping], how):
                return _without_loops(whole, Graph(whole), looping, how)
            policy[looping] = safe[looping]
    return Answer(np.where(alive, values, np.inf), safe, error, count).within(pairs)


def _gains(mdp: Mdp, pairs: Integers, how: Iteration) -> bool:
    """Whether paths that keep to these pairs can gain without end."""
    found = average(mdp.only(pairs), replace(how, evaluates=True, goal=lambda values: 0))
    return bool((found.values + found.error < 0).any())


def _without_loops(mdp: Mdp, graph: Graph, looping: Flags, how: Iteration) -> Answer:
    lost = graph.towards(looping[mdp.state], np.ones(len(mdp.cost), bool)) >= 0
    pairs = np.flatnonzero(~lost[mdp.state])
    rest = _until_stopped(mdp.only(pairs), how).within(pairs)
    return replace(rest, values=np.where(lost, -np.inf, rest.values))


def average(mdp: Mdp, how: Iteration) -> Answer:
    """Each end component has one best average, between the least and the most that a backup adds in it.

    Which to end in is then a problem of stopping (Ashok, Chatterjee, Daca, Křetínský and Meggendorfer 2017).
    """
    inner, labels = Graph(mdp).end_components()
    pairs, members = np.flatnonzero(inner), np.unique(mdp.state[inner])
    closed, group = mdp.only(pairs), np.unique(labels[members], return_inverse=True)[1]
    order = members[np.argsort(group, kind="stable")]
    edges = np.flatnonzero(np.diff(np.sort(group), prepend=-1))
    relative, policy, gains, least = (
        np.zeros(mdp.size),
        np.full(mdp.size, -1, np.int64),
        np.full(mdp.size, np.inf),
        _Record(),
    )
    if not len(members):
        return Answer(gains, policy, 0, 0)
    for count in range(1, how.most + 1):
        how.report(count)
        noise = 4 * _ROUNDING * (abs(relative).max() + abs(closed.cost).max())
        change = backed_up(closed, 1, relative, policy, noise) - relative
        low, high = (end.reduceat(change[order], edges) for end in (np.minimum, np.maximum))
        gains[members], error = (low + high)[group] / 2, float((high - low).max() / 2 + noise)
        if error <= max(how.goal(gains) / 2, 4 * noise) or least.stalls(error, how):
            break
        # Half a step is a chain that may stay where it is, which has no period.
        change[members] -= change[order[edges]][group]
        relative += solver(closed, _NEARLY_ONE, policy)(change, 1e-6) if how.evaluates else change / 2
        relative[members] -= relative[order[edges]][group]
    staying = Answer(gains, policy, error, count, relative).within(pairs)
    if len(members) == mdp.size and len(edges) == 1:
        return staying
    free, origin = replace(mdp, cost=0 * mdp.cost).with_stops(
        members, gains[members], staying.policy[members]
    )
    found = _until_stopped(free, replace(how, evaluates=True)).within(origin)
    stays = abs(found.values - np.where(gains < np.inf, gains, np.nan)) <= found.error
    stays[members] = np.logical_and.reduceat(stays[order], edges)[group]
    return Answer(found.values, np.where(stays, staying.policy, found.policy), error + found.error, count)


class _Record:
    """Policy iteration may wander before it settles, but not for ever."""

    def __init__(self) -> None:
        self._least, self._since = np.inf, 0

    def stalls(self, figure: float, how: Iteration) -> bool:
        self._since = 0 if figure < self._least else self._since + 1
        self._least = min(self._least, figure)
        return how.evaluates and self._since > _STALLS
