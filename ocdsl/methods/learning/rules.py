"""The loop of experience, and each method's update. It allocates nothing, and can stop and go on at any step.

All compiled code is in this file, as the cache watches no other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numba import njit

from ocdsl_codegen.compiler import compile_function

Function = TypeVar("Function", bound=Callable[..., Any])
Records = Any  # an array of one of the types below, or one of its elements

MONTE_CARLO, SARSA, ACTOR_CRITIC, Q_LEARNING, SWEEPING = range(5)
FAINT = 1e-4  # a trace below this is dropped, and no control's chance under an actor falls far below it
_SETTLED = 1e-9  # relative; a smaller change is not passed on
_EXPLORING = 3  # steps from exploring starts for each from the problem's own
_LEAN = {"_nrt": False, "no_cfunc_wrapper": True}


def _record(reals: str, integers: str = "", width: str = "i4") -> np.dtype[np.void]:
    fields = [(name, "f8") for name in reals.split()] + [(name, width) for name in integers.split()]
    return np.dtype(fields, align=True)


# `below` adds up the chances of a pair's outcomes, or of the starts.
OUTCOME = _record("below cost", "next pair")
PAIR = _record("q updates visits trace weight", "state")
# `value` is the critic's, or the last that sweeping has passed on. `arrival` begins a list of LINKs.
STATE = _record("value updates visits square priority", "place arrival")
LINK = _record("count", "further")  # the learned model: how often an outcome has been seen
BIN = _record("episodes steps cost")
CLOCK = _record(
    "rate spent money",  # the learned average; the episode's cost so far, and its discount
    "seed steps backups episodes own_steps bin age state pair strayed listed",
    "i8",
)


class Simulator(NamedTuple):
    """As in an Mdp, with one more state in which every episode ends. Its one pair is worth 0."""

    first: Records
    begin: Records
    outcomes: Records
    starts: Records


class Mind(NamedTuple):
    pairs: Records
    states: Records
    links: Records
    listed: Records  # the episode's outcomes, the pairs with a trace or a model, or a heap of states
    bins: Records
    clock: Records


class Rule(NamedTuple):
    kind: int
    steps: int
    episodes: int  # 0 if only the steps count
    length: int
    exploring: int  # the length of an episode from an exploring start; 0 for none
    planning: int
    discount: float
    true_discount: float
    alpha: float
    slowing: float  # the step size is alpha/(1 + slowing·updates)
    epsilon: float
    cools: bool  # whether epsilon falls to 0 over the run
    fading: float  # of a trace, in a step
    beta: float
    averaging: float  # the share of each change that goes to the learned average


def _compiled(function: Function) -> Function:
    flags = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, njit(function, **flags, **_LEAN))


@_compiled
def _uniform(clock: Records) -> float:
    """SplitMix64 (Steele, Lea and Flood)."""
    z = np.uint64(clock.seed) + np.uint64(0x9E3779B97F4A7C15)
    clock.seed = z
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@_compiled
def _drawn(outcomes: Records, low: int, high: int, clock: Records) -> int:
    """From low to high, both included."""
    chance = _uniform(clock) if low < high else 0.0
    while low < high:
        middle = (low + high) >> 1
        if chance < outcomes[middle].below:
            high = middle
        else:
            low = middle + 1
    return low


@_compiled
def _least(first: Records, pairs: Records, state: int) -> float:
    least = math.inf
    for pair in range(np.uint64(first[state]), np.uint64(first[state + 1])):
        least = pairs[pair].q if pairs[pair].q < least else least
    return least


@_compiled
def _chosen(first: Records, pairs: Records, state: int, rule: Rule, clock: Records) -> int:
    """Ties are broken at random."""
    low, high = first[state], first[state + 1]
    epsilon = rule.epsilon
    if rule.cools:
        epsilon *= (1 - max(clock.steps / rule.steps, clock.episodes / (rule.episodes or math.inf))) ** 2
    clock.strayed = _uniform(clock) < epsilon
    if clock.strayed:
        return int(low + int(_uniform(clock) * (high - low)))
    if rule.kind == ACTOR_CRITIC:
        chance = _uniform(clock) - pairs[low].weight
        while chance >= 0 and low < high - 1:
            low += 1
            chance -= pairs[low].weight
        return int(low)
    least, best, ties = _least(first, pairs, state), low, 0
    for pair in range(low, high):
        best, ties = (pair, ties + 1) if pairs[np.uint64(pair)].q == least else (best, ties)
    if ties > 1:
        for _ in range(int(_uniform(clock) * ties)):
            best -= 1
            while pairs[best].q != least:
                best -= 1
    return int(best)


@_compiled
def _step_size(updates: float, rule: Rule) -> float:
    return rule.alpha / (1 + rule.slowing * updates)


@_compiled
def _move(pair: Records, target: float, rule: Rule, clock: Records) -> None:
    change = _step_size(pair.updates, rule) * (target - clock.rate - pair.q)
    pair.q += change
    pair.updates += 1
    clock.backups += 1
    if rule.averaging:
        clock.rate += rule.averaging * change


@_compiled
def _returns(outcomes: Records, mind: Mind, ahead: float, rule: Rule, clock: Records) -> None:
    """A pair learns from its first visit. An episode that was cut off ends on the estimate `ahead`."""
    for step in range(clock.age - 1, -1, -1):
        outcome = outcomes[mind.listed[step]]
        ahead = outcome.cost + rule.discount * ahead
        mind.pairs[outcome.pair].visits -= 1
        if not mind.pairs[outcome.pair].visits:
            _move(mind.pairs[outcome.pair], ahead, rule, clock)


@_compiled
def _traces(mind: Mind, taken: int, target: float, fading: float, rule: Rule, clock: Records) -> None:
    """They accumulate, but no step goes beyond its target."""
    pairs, listed, kept = mind.pairs, mind.listed, 0
    error = target - clock.rate - pairs[taken].q
    if not pairs[taken].trace:
        listed[clock.listed] = taken
        clock.listed += 1
    pairs[taken].trace += 1
    pairs[taken].weight = _step_size(pairs[taken].updates, rule)
    pairs[taken].updates += 1
    total = 0.0
    for place in range(clock.listed):
        pair = pairs[listed[place]]
        change = min(pair.weight * pair.trace, 1.0) * error
        pair.q += change
        total += change
        pair.trace = pair.trace * fading if pair.trace * fading > FAINT else 0.0
        listed[kept] = listed[place]
        kept += pair.trace > 0
    clock.rate += rule.averaging * total
    clock.backups += clock.listed
    clock.listed = kept


@_compiled
def _criticise(first: Records, mind: Mind, outcome: Records, rule: Rule, clock: Records) -> None:
    """The critic learns only from the actor's own choices. The actor measures errors by their usual size."""
    pairs, taken = mind.pairs, mind.pairs[outcome.pair]
    state = mind.states[taken.state]
    error = outcome.cost - clock.rate + rule.discount * mind.states[outcome.next].value - state.value
    state.square += max(_step_size(state.visits, rule), 1 / (state.visits + 1)) * (error**2 - state.square)
    state.visits += 1
    clock.backups += 1
    if not clock.strayed or taken.weight > 1 - FAINT:
        change = _step_size(state.updates, rule) * error
        state.value += change
        state.updates += 1
        clock.rate += rule.averaging * change
    if state.square > 0:
        push = -rule.beta * (1 - taken.weight) * error / math.sqrt(state.square)
        weight = taken.weight * math.exp(min(push, 20.0))
        scale = 1 / (1 + weight - taken.weight)
        taken.weight, total = weight, 0.0
        for pair in range(first[taken.state], first[taken.state + 1]):
            pairs[pair].weight = max(pairs[pair].weight * scale, FAINT)
            total += pairs[pair].weight
        for pair in range(first[taken.state], first[taken.state + 1]):
            pairs[pair].weight /= total


@_compiled
def _replay(world: Simulator, mind: Mind, seen: int, rule: Rule, clock: Records) -> None:
    """Dyna: pairs that have been tried, with outcomes as frequent as they have been."""
    pairs, links, taken = mind.pairs, mind.links, world.outcomes[seen].pair
    if not pairs[taken].visits:
        mind.listed[clock.listed] = taken
        clock.listed += 1
    pairs[taken].visits += 1
    links[seen].count += 1
    for _ in range(rule.planning):
        pair = mind.listed[int(_uniform(clock) * clock.listed)]
        entry = world.begin[pair]
        if entry + 1 < world.begin[pair + 1]:
            left = _uniform(clock) * pairs[pair].visits - links[entry].count
            while left >= 0:
                entry += 1
                left -= links[entry].count
        outcome = world.outcomes[entry]
        _move(
            pairs[pair], outcome.cost + rule.discount * _least(world.first, pairs, outcome.next), rule, clock
        )


@_compiled
def _queue(first: Records, mind: Mind, number: int, clock: Records) -> None:
    """Raises a state in the heap, by the change in its value that has not been passed on."""
    states, heap, state = mind.states, mind.listed, mind.states[number]
    priority = abs(_least(first, mind.pairs, number) - state.value)
    if priority > max(state.priority, _SETTLED * abs(state.value)):
        place = state.place if state.priority else clock.listed
        clock.listed += state.priority == 0
        while place and states[heap[(place - 1) >> 1]].priority < priority:
            heap[place] = heap[(place - 1) >> 1]
            states[heap[place]].place = place
            place = (place - 1) >> 1
        heap[place], state.place, state.priority = number, place, priority


@_compiled
def _most_urgent(states: Records, heap: Records, clock: Records) -> int:
    clock.listed -= 1
    top, last, place, child = heap[0], heap[clock.listed], 0, 1
    while child < clock.listed:
        child += child + 1 < clock.listed and states[heap[child + 1]].priority > states[heap[child]].priority
        if states[heap[child]].priority <= states[last].priority:
            break
        heap[place] = heap[child]
        states[heap[place]].place = place
        place, child = child, 2 * child + 1
    heap[place], states[last].place, states[top].priority = last, place, 0.0
    return int(top)


@_compiled
def _sweep(world: Simulator, mind: Mind, seen: int, rule: Rule, clock: Records) -> None:
    """Each q stays the learned model's exact backup of the values that have been passed on."""
    pairs, states, links, outcome = mind.pairs, mind.states, mind.links, world.outcomes[seen]
    if not links[seen].count:
        links[seen].further, states[outcome.next].arrival = states[outcome.next].arrival, seen
    links[seen].count += 1
    pair = pairs[outcome.pair]
    pair.visits += 1
    pair.q += (outcome.cost + rule.discount * states[outcome.next].value - pair.q) / pair.visits
    clock.backups += 1
    _queue(world.first, mind, pair.state, clock)
    enough = clock.backups + rule.planning
    while clock.listed and clock.backups < enough:
        number = _most_urgent(states, mind.listed, clock)
        value, entry = _least(world.first, pairs, number), states[number].arrival
        change, states[number].value = rule.discount * (value - states[number].value), value
        while entry >= 0:
            pair = pairs[world.outcomes[entry].pair]
            pair.q += change * links[entry].count / pair.visits
            clock.backups += 1
            _queue(world.first, mind, pair.state, clock)
            entry = links[entry].further


@_compiled
def _begin(starts: Records, mind: Mind, rule: Rule, clock: Records) -> None:
    if rule.exploring and clock.steps < (_EXPLORING + 1) * clock.own_steps:
        clock.pair, clock.strayed, clock.bin = int(_uniform(clock) * (len(mind.pairs) - 1)), 1, -1
        return
    start = starts[_drawn(starts, 0, len(starts) - 1, clock)]
    done = (clock.episodes + 0.5) / rule.episodes if rule.episodes else (clock.steps + 0.5) / rule.steps
    clock.state, clock.pair, clock.bin = start.next, -1, int(done * len(mind.bins))
    clock.spent, clock.money = start.cost, 1.0


def _learn(world: Simulator, mind: Mind, rule: Rule, last_step: int, last_episode: int) -> None:
    first, pairs, clock, end = world.first, mind.pairs, mind.clock[0], len(mind.states) - 1
    while clock.steps < last_step and clock.episodes < last_episode:
        if not clock.age:
            _begin(world.starts, mind, rule, clock)
        taken = _chosen(first, pairs, clock.state, rule, clock) if clock.pair < 0 else clock.pair
        seen = _drawn(world.outcomes, world.begin[taken], world.begin[taken + 1] - 1, clock)
        outcome = world.outcomes[seen]
        clock.state, clock.pair = outcome.next, -1
        clock.steps += 1
        clock.age += 1
        clock.spent += clock.money * outcome.cost
        clock.money = clock.money * rule.true_discount if clock.money > 1e-100 else 0.0  # no subnormals
        over = outcome.next == end or clock.age >= (rule.exploring if clock.bin < 0 else rule.length)
        if rule.kind == Q_LEARNING:
            _move(
                pairs[taken], outcome.cost + rule.discount * _least(first, pairs, outcome.next), rule, clock
            )
            if rule.planning:
                _replay(world, mind, seen, rule, clock)
        elif rule.kind == SWEEPING:
            _sweep(world, mind, seen, rule, clock)
        elif rule.kind == ACTOR_CRITIC:
            _criticise(first, mind, outcome, rule, clock)
        else:
            clock.pair = _chosen(first, pairs, outcome.next, rule, clock)
            ahead = pairs[clock.pair].q
            if rule.kind == SARSA:
                _traces(
                    mind, taken, outcome.cost + rule.discount * ahead, rule.fading * (not over), rule, clock
                )
            else:
                mind.listed[clock.age - 1] = seen
                pairs[taken].visits += 1
                if over or clock.steps == rule.steps:
                    _returns(world.outcomes, mind, ahead, rule, clock)
        if over:
            if clock.bin >= 0:
                logged = mind.bins[clock.bin]
                logged.episodes += 1
                logged.steps += clock.age
                logged.cost += clock.spent
                clock.own_steps += clock.age
                clock.episodes += 1
            clock.age = 0


learn = compile_function(_learn, **_LEAN)
