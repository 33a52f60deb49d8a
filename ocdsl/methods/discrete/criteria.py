"""Discounted, total and average cost with no end of time. Each bound holds at every state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.discrete.bellman import backed_up, swept
from ocdsl.methods.discrete.evaluation import Evaluation, Tactics
from ocdsl.methods.discrete.loops import Flags
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.methods.discrete.structure import Graph
from ocdsl.model.expr import Array

ROUNDING = 4e-16
_PULL = 1e-9
_SWEEPS, _STALLS = 8, 1000  # between two checks; solves that gain nothing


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
    among: Flags | None = None  # and the pairs that keep the best average

    def within(self, pairs: Integers) -> "Answer":
        """For the Mdp of which this one had only these pairs."""
        return replace(self, policy=np.append(pairs, -1)[self.policy])

    def pair_values(self, mdp: Mdp, discount: float, first: int = 0) -> Array:
        """Those that tell a state's pairs apart, for the pairs from the `first` on."""
        found = mdp.pair_values(self.values if self.relative is None else self.relative, discount)
        return found if self.among is None else np.where(self.among[first:][: len(found)], found, np.inf)


def discounted(mdp: Mdp, discount: float, how: Iteration) -> Answer:
    """If a backup moves every value by between a and b, the optimum is between a and b over 1 - γ away."""
    pairs = np.flatnonzero(Graph(mdp).lasting(np.ones(len(mdp.cost), bool)))
    mdp = mdp.only(pairs)
    alive, policy, stops = np.diff(mdp.first) > 0, np.full(mdp.size, -1, np.int64), bool(mdp.stops.any())
    # Sweeps in place spread good news fastest, so they start from the worst.
    worst = max(mdp.cost[~mdp.stops].max(initial=0) / (1 - discount), mdp.cost.max(initial=0))
    values, least, tactics = alive * worst * stops, _Record(), Tactics()
    for count in range(1, how.most + 1):
        how.report(count)
        if stops:
            values = swept(mdp, discount, values, policy, 0, _SWEEPS // (1 + how.evaluates))
        after = backed_up(mdp, discount, values, policy, 0)
        change = (after - values)[alive]
        low, high = (
            end(change, initial=0) if stops or not len(change) else end(change) for end in (np.min, np.max)
        )
        before, values = values, after + alive * (not stops) * discount / (1 - discount) * (low + high) / 2
        noise = 4 * ROUNDING * abs(values).max(initial=0) / (1 - discount)
        error = discount / (1 - discount) * (max(high, -low) if stops else (high - low) / 2) + noise
        if error <= (goal := max(how.goal(np.where(alive, values, np.inf)), 3 * noise)) or least.stalls(
            error, how
        ):
            break
        if how.evaluates:
            rough = least.since < 5  # a policy that will soon be replaced is not worth more
            evaluation = Evaluation(mdp, discount, policy, after, tactics)
            values = before + evaluation.solve(
                after - before, max(0.02, 0.2 * goal / error) if rough else 1e-5, rough=rough
            )
    return Answer(np.where(alive, values, np.inf), policy, error, count).within(pairs)


def total(mdp: Mdp, how: Iteration) -> Answer:
    """A path that can go on for ever at no cost may do so; one that goes on at any other cost never pays."""
    longer, origin = with_rests(mdp, mdp)
    return until_stopped(longer, how).within(origin)


def with_rests(mdp: Mdp, like: Mdp) -> tuple[Mdp, Integers]:
    """With a free stop wherever `like`, which has the same pairs, can go on for ever at no cost."""
    idle = np.flatnonzero(Graph(like).lasting((like.cost == 0) & ~like.stops))
    idle = idle[np.unique(mdp.state[idle], return_index=True)[1]]
    return mdp.with_stops(mdp.state[idle], np.zeros(len(idle)), idle)


def until_stopped(whole: Mdp, how: Iteration) -> Answer:
    """The best policy that surely stops. An error in one step counts as often as paths take steps."""
    pairs = np.flatnonzero(Graph(whole).stopping())
    mdp = whole.only(pairs)
    graph, alive, ones = Graph(mdp), np.diff(mdp.first) > 0, np.ones(len(mdp.cost), bool)
    policy, values, least = graph.towards(mdp.stops, ones), np.zeros(mdp.size), _Record()
    tactics = Tactics()
    cheapest, ending = mdp.cost[~mdp.stops].min(initial=np.inf), mdp.cost[mdp.stops].min(initial=0)
    for count in range(1, how.most + 1):
        how.report(count)
        solve, safe = Evaluation(mdp, 1, policy, values, tactics).solve, policy.copy()
        for _ in range(2):
            values = values + solve(np.where(alive, mdp.chosen(policy, values, 1) - values, 0), 1e-7)
        unsolved = abs(np.where(alive, mdp.chosen(policy, values, 1) - values, 0)).max(initial=0)
        noise = unsolved + 4 * ROUNDING * abs(values).max(initial=0)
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
        values = swept(mdp, 1, values, policy, 16 * noise, _SWEEPS * (1 if how.evaluates else count))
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
    rest = until_stopped(mdp.only(pairs), how).within(pairs)
    return replace(rest, values=np.where(lost, -np.inf, rest.values))


def average(
    mdp: Mdp,
    how: Iteration,
    tilted: Callable[[Mdp, Array], Mdp] = lambda mdp, relative: mdp,
    stopped: Callable[[Mdp, Iteration], Answer] = until_stopped,
) -> Answer:
    """Each end component has one best average. Which to end in is then a problem of stopping (Ashok,
    Chatterjee, Daca, Křetínský and Meggendorfer 2017), and so is the cheapest way there.

    KL control gives the last two arguments.
    """
    inner, labels = Graph(mdp).end_components()
    pairs, parts = np.flatnonzero(inner), _Components(np.unique(mdp.state[inner]), labels)
    own, members = _recurrent(mdp.only(pairs), parts, how, tilted).within(pairs), parts.members
    assert own.relative is not None
    if not len(members) or (len(members) == mdp.size and parts.count == 1):
        return replace(own, among=inner)
    exactly = replace(how, evaluates=True, goal=lambda values: 0)
    free = replace(mdp, cost=0 * mdp.cost).with_stops(members, own.values[members], own.policy[members])[0]
    best = until_stopped(free, exactly)
    gains, stays = best.values, np.zeros(mdp.size, bool)
    room = 2 * best.error + 16 * ROUNDING * abs(gains[gains < np.inf]).max()
    stays[members] = parts.reduced(np.minimum, own.values - np.nan_to_num(gains))[parts.part] <= room
    ahead = replace(mdp, cost=0 * mdp.cost).pair_values(gains)
    among = np.where(stays[mdp.state], inner, (ahead < np.inf) & (ahead <= gains[mdp.state] + room))
    ends = np.flatnonzero(stays)
    kept = np.union1d(np.flatnonzero(among & ~stays[mdp.state]), own.policy[ends])
    way = mdp.only(kept)
    way = replace(way, cost=way.cost - gains[way.state]).stopping_at(stays, own.relative)
    found = stopped(way, exactly).within(kept)
    return Answer(gains, found.policy, own.error + best.error, own.iterations, found.values, among)


class _Components:
    def __init__(self, members: Integers, labels: Integers) -> None:
        self.members, self.part = members, np.unique(labels[members], return_inverse=True)[1]
        self._order = members[np.argsort(self.part, kind="stable")]
        self._edges = np.flatnonzero(np.diff(np.sort(self.part), prepend=-1))
        self.count = len(self._edges)

    def reduced(self, operation: np.ufunc, values: Array) -> Array:
        return operation.reduceat(values[self._order], self._edges)

    def anchor(self, values: Array) -> None:
        """Makes them 0 at the first state of each."""
        values[self.members] -= values[self._order[self._edges]][self.part]


def _recurrent(
    closed: Mdp, parts: _Components, how: Iteration, tilted: Callable[[Mdp, Array], Mdp]
) -> Answer:
    """A component's best average is between the least and the most that a backup adds in it."""
    relative, gains = np.zeros(closed.size), np.full(closed.size, np.inf)
    policy, least, error, count = np.full(closed.size, -1, np.int64), _Record(), 0.0, 0
    dearest, centre, tactics = abs(closed.cost).max(initial=0), np.zeros(closed.size), Tactics()
    while parts.count and count < how.most:
        how.report(count := count + 1)
        mdp, noise = tilted(closed, relative), 4 * ROUNDING * (abs(relative).max() + dearest)
        change = backed_up(mdp, 1, relative, policy, noise) - relative
        low, high = parts.reduced(np.minimum, change), parts.reduced(np.maximum, change)
        gains[parts.members], error = (low + high)[parts.part] / 2, float((high - low).max() / 2 + noise)
        if error <= max(how.goal(gains) / 2, 4 * noise) or least.stalls(error, how):
            break
        parts.anchor(change)
        if how.evaluates:
            # A slight pull towards a centre makes this a discounted problem, on which policy iteration cannot
            # cycle, whatever the recurrent classes. The centre moves once that problem is solved.
            residual = change - _PULL * (relative - centre)
            if (
                error > 1e4 * dearest
            ):  # the last policy had two classes, and its values would swamp the next's
                relative, residual = centre.copy(), mdp.chosen(policy, centre, 1) - centre
                parts.anchor(residual)
            elif abs(residual).max() < abs(change).max() / 10:
                centre, residual = relative.copy(), change
            evaluation = Evaluation(mdp, 1 / (1 + _PULL), policy, relative, tactics)
            relative += evaluation.solve(residual / (1 + _PULL), 1e-6)
        else:
            relative += change / 2  # a chain that may stay where it is has no period
        parts.anchor(relative)
    return Answer(gains, policy, error, count, relative)


class _Record:
    """Policy iteration may wander before it settles, but not for ever."""

    def __init__(self) -> None:
        self._least, self.since = np.inf, 0

    def stalls(self, figure: float, how: Iteration) -> bool:
        self.since = 0 if figure < self._least else self.since + 1
        self._least = min(self._least, figure)
        return how.evaluates and self.since > _STALLS
