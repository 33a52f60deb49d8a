"""From the options to a Rule: what is left out is chosen from the problem's size and horizon."""

import math
from collections.abc import Iterator

import numpy as np

from ocdsl.methods.discrete.structure import Graph
from ocdsl.methods.learning import LearningOptions, rules
from ocdsl.methods.learning.rules import Rule
from ocdsl.methods.learning.world import World
from ocdsl.model.errors import ProblemError

_KINDS = {
    "monte_carlo": rules.MONTE_CARLO,
    "td": rules.SARSA,
    "actor_critic": rules.ACTOR_CRITIC,
    "q_learning": rules.Q_LEARNING,
    "dyna": rules.Q_LEARNING,
    "prioritized_sweeping": rules.SWEEPING,
}
_MOST = dict.fromkeys(("alpha", "epsilon", "lambda_", "discount"), 1)
_MOST |= {"steps": 10**15, "episodes": 10**15, "length": 10**8, "planning": 10**6}
_MOST |= {"runs": 10**4, "checkpoints": 10**4, "beta": 10}
UNLIMITED = 2**62
_IMPATIENCE = 0.99  # the discount that tells a loop that costs nothing from a way forward
_BRIEF = 10  # steps from an exploring start
_WORK_A_PAIR, _LEAST_WORK, _PREDICTING_WORK, _MOST_WORK, _GROWTH = 300, 200_000, 2 * 10**6, 10**7, 6


def check(options: LearningOptions) -> None:
    for name, value in vars(options).items():
        if name in _MOST and value is not None and value > _MOST[name]:
            raise ProblemError(
                f"the option '{name.rstrip('_')}' cannot be {value:g}; give at most {_MOST[name]:g}"
            )


def attempts(name: str, world: World, options: LearningOptions) -> Iterator[Rule]:
    """With no budget given, longer and longer ones."""
    rule = _rule(name, world, options)
    if options.steps or options.episodes:
        yield rule
        return
    traces = min(_BRIEF, math.log(rules.FAINT) / math.log(min(rule.fading, 0.99))) if rule.fading else 0
    effort = 1 + rule.planning * (1 if rule.kind == rules.SWEEPING else 0.5) + traces / 4
    work = max(_WORK_A_PAIR * len(world.mdp.cost), _LEAST_WORK if has_choice(world) else _PREDICTING_WORK)
    while 2 * work < _MOST_WORK:
        yield rule._replace(steps=math.ceil(work / effort))
        work *= _GROWTH
    yield rule._replace(steps=math.ceil(_MOST_WORK / effort))


def has_choice(world: World) -> bool:
    return bool(np.diff(world.mdp.first).max() > 1)


def _rule(name: str, world: World, options: LearningOptions) -> Rule:
    kind, given, mdp = _KINDS[name], vars(options), world.mdp
    exploration = options.exploration or ("epsilon_greedy" if options.episodes else "exploring_starts")
    exploring, discount = exploration == "exploring_starts", options.discount or _discount(world)
    if options.discount and world.averages:
        raise ProblemError("an average is learned with no discount; leave the option 'discount' out")
    horizon, length = _horizon(world, discount), options.length or _length(world, discount, exploring)
    certain, returns = np.diff(mdp.begin).max() <= 1, kind == rules.MONTE_CARLO
    # Returns do not lean on other estimates, so only a changing policy is a reason to forget them.
    memory = horizon if certain or not returns else 3 if has_choice(world) else 1
    epsilon = {
        "exploring_starts": 0 if returns else 0.3,
        "optimistic": 0 if certain else 0.1,
        "epsilon_greedy": 0.1,
    }[exploration]
    return Rule(
        kind=kind,
        steps=options.steps or UNLIMITED,
        episodes=options.episodes or 0,
        length=length,
        exploring=exploring * min(length, math.ceil(2 * horizon) if returns else _BRIEF),
        planning=given.get("planning", 0),
        discount=float(discount),
        true_discount=world.discount,
        alpha=float(given.get("alpha") or 1),
        slowing=1 / (given.get("decay") or (math.inf if given.get("alpha") else memory)),
        epsilon=float(epsilon if options.epsilon is None else options.epsilon),
        cools=options.epsilon is None and kind in (rules.MONTE_CARLO, rules.SARSA),
        fading=float(discount * given.get("lambda_", 0)),
        beta=float(given.get("beta", 0)),
        averaging=world.averages / (mdp.size if kind == rules.ACTOR_CRITIC else len(mdp.cost)),
    )


def _discount(world: World) -> float:
    mdp, total = world.mdp, world.stage.model.endless and world.discount == 1 and not world.averages
    idles = total and has_choice(world) and Graph(mdp).lasting((mdp.cost == 0) & ~mdp.stops).any()
    return _IMPATIENCE if idles else world.discount


def _horizon(world: World, discount: float) -> float:
    """Roughly how many steps ahead matter."""
    if not world.stage.model.endless:
        return len(world.times)
    return 1 / (1 - discount) if discount < 1 else min(max(world.mdp.size, 10), 100)


def _length(world: World, discount: float, exploring: bool) -> int:
    if not world.stage.model.endless:
        return len(world.times)
    if world.mdp.stops.any() and not exploring:
        return min(max(1000 * world.mdp.size, 10**5), 10**7)
    return min(math.ceil(5 * _horizon(world, discount)), 10**6)
