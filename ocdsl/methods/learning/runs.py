"""Independent runs of a learner, on threads. Each depends on the seed and its own number alone."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Event

import numpy as np

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.learning import rules
from ocdsl.methods.learning.rules import Mind, Records, Rule, Simulator
from ocdsl.methods.learning.settings import UNLIMITED
from ocdsl.methods.learning.world import World
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl_codegen.launch import available_threads

_BY_EPISODE, _BY_STEP = 1000, 100  # the most points of a curve
_SLICE = 2**22  # backups between two looks at whether to stop


@dataclass(frozen=True)
class Learned:
    """What one run has to show."""

    policies: Sequence[Integers]  # at each checkpoint
    clocks: Records  # likewise
    estimates: Array  # by state, at the end
    bins: Records


class Trainer:
    def __init__(self, world: World, *, optimistic: bool) -> None:
        self._world, self._optimistic, self._simulator = world, optimistic, _simulator(world)

    def train(self, rule: Rule, runs: int, checkpoints: int, threads: int | None, run: Run) -> list[Learned]:
        seeds, stop = np.random.SeedSequence(run.seed).generate_state(runs, np.uint64).view(np.int64), Event()
        with ThreadPoolExecutor(min(runs, threads or available_threads())) as pool:
            futures = [pool.submit(self._run, rule, seed, checkpoints, stop) for seed in seeds]
            try:
                while left := wait(futures, 0.1).not_done:
                    run.progress("learning", runs - len(left), runs)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]

    def _run(self, rule: Rule, seed: int, checkpoints: int, stop: Event) -> Learned:
        mdp, mind, policies, clocks = self._world.mdp, self._mind(rule, seed), [], []
        clock, acts, stride = mind.clock[0], rule.kind == rules.ACTOR_CRITIC, _SLICE // (1 + rule.planning)
        for mark in marks(rule, checkpoints):
            step, episode = (rule.steps, mark) if rule.episodes else (mark, UNLIMITED)
            while clock["steps"] < step and clock["episodes"] < episode and not stop.is_set():
                rules.learn(self._simulator, mind, rule, min(step, int(clock["steps"]) + stride), episode)
            least, policy = mdp.least(-mind.pairs["weight"][:-1] if acts else mind.pairs["q"][:-1])
            policies.append(policy.astype(np.int32))
            clocks.append(mind.clock.copy())
        estimates = mind.states["value"][:-1] if acts else least
        estimates = np.where(np.diff(mdp.first), clock["rate"] if rule.averaging else estimates, np.inf)
        return Learned(policies, np.concatenate(clocks), estimates, mind.bins)

    def _mind(self, rule: Rule, seed: int) -> Mind:
        mdp, modelled = self._world.mdp, rule.planning > 0
        listed = rule.length if rule.kind == rules.MONTE_CARLO else max(len(mdp.cost), mdp.size)
        mind = Mind(
            np.zeros(len(mdp.cost) + 1, rules.PAIR),
            np.zeros(mdp.size + 1, rules.STATE),
            np.zeros(len(self._simulator.outcomes) * modelled, rules.LINK),
            np.zeros(listed + 1, np.int32),
            np.zeros(len(bins(rule)), rules.BIN),
            np.zeros(1, rules.CLOCK),
        )
        mind.pairs["state"][:-1], mind.pairs["weight"][:-1] = mdp.state, 1 / np.diff(mdp.first)[mdp.state]
        mind.states["arrival"], mind.clock["seed"] = -1, seed
        if self._optimistic and rule.averaging:
            mind.clock["rate"] = mdp.cost.min()
        elif self._optimistic:
            mind.pairs["q"][:-1] = mind.states["value"][:-1] = self._hope(rule)
        return mind

    def _hope(self, rule: Rule) -> float:
        """The cost if every step were as good as the best, and so were the last."""
        world, outcomes = self._world, self._simulator.outcomes
        ends = outcomes["next"] == world.mdp.size
        most = world.mdp.size if world.stage.model.endless else len(world.times)
        steps = 1 / (1 - rule.discount) if rule.discount < 1 else most
        return float(steps * outcomes["cost"][~ends].min(initial=0) + outcomes["cost"][ends].min(initial=0))


def marks(rule: Rule, count: int) -> list[int]:
    """Evenly spaced episodes, or steps, up to the last."""
    total = rule.episodes or rule.steps
    count = min(count, total)
    return [-(-total * k // count) for k in range(1, count + 1)]


def bins(rule: Rule) -> list[int]:
    """Where each point of a learning curve ends."""
    return marks(rule, _BY_EPISODE if rule.episodes else _BY_STEP)


def _simulator(world: World) -> Simulator:
    """A step into a state that can only stop pays that state's cost too, and ends the episode."""
    mdp = world.mdp
    counts = np.maximum(np.diff(mdp.begin), 1)
    begin, pair = np.append(0, counts.cumsum()), np.repeat(np.arange(len(counts)), counts)
    moves, outcomes = ~mdp.stops[pair], np.zeros(len(pair), rules.OUTCOME)
    outcomes["pair"], outcomes["cost"], outcomes["next"] = pair, mdp.cost[pair], mdp.size
    only = mdp.first[mdp.next]
    final = (np.diff(mdp.first)[mdp.next] == 1) & mdp.stops[only]
    outcomes["cost"][moves] += world.luck + np.where(final, world.discount * mdp.cost[only], 0)
    outcomes["next"][moves] = np.where(final, mdp.size, mdp.next)
    # Taking 1 off after each pair keeps the running sum small, and so exact enough.
    steps = np.ones(len(pair))
    steps[moves] = mdp.chance
    own = steps[begin[:-1]]
    steps[begin[1:-1]] -= 1
    below = steps.cumsum()
    outcomes["below"] = below - (below[begin[:-1]] - own)[pair]
    states, chances, costs = world.starts
    starts = np.zeros(len(states), rules.OUTCOME)
    starts["next"], starts["below"], starts["cost"] = states, chances.cumsum(), costs * (not world.averages)
    return Simulator(np.append(mdp.first, mdp.first[-1] + 1).astype(np.int64), begin, outcomes, starts)
