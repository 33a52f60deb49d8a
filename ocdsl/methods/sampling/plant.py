"""The model itself as a process: its own noise, and whatever controls it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, active_noises, admit
from ocdsl.methods.sampling.laws import drawn, normals_for, roots
from ocdsl.methods.sampling.ledger import Ledger
from ocdsl.methods.sampling.process import DT, TEMPERATURE, Process, Updates
from ocdsl.methods.sampling.requirements import Target, at_one_time
from ocdsl.methods.sampling.walls import Stages, Step, angles, averaged, periods
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import Cost, functionals, split
from ocdsl.model.graph import ZERO, apply, substitute, substitute_all, where
from ocdsl.model.model import Model

_BEYOND = (Feature.PHASES, Feature.UNKNOWN, Feature.KL)
_OF_MANY = {"variance": Feature.VARIANCE, "risk_sensitive": Feature.RISK, "average": Feature.AVERAGE}


@dataclass(frozen=True, eq=False)
class Plant:
    """The process's outcomes are the quantities, and then whether the path is live.

    Its action is their sum over TEMPERATURE, and inf if a requirement is broken. It observes the states,
    then the cosine and sine of each periodic one. Its integrands are the controls.
    """

    model: Model
    process: Process
    step: Step
    ledger: Ledger  # in which controls and discrete noises are still symbols
    given: Mapping[Expr, Expr]  # what those stand for
    costs: Sequence[Cost]  # of each quantity

    @cached_property
    def params(self) -> dict[Expr, Array]:
        return params(self.model)

    @cached_property
    def constants(self) -> Array:
        """Of each quantity; they are kept out of the paths."""
        return flatten(self.model.value, [cost.constant for cost in self.costs])

    @property
    def waypoints(self) -> Sequence[Expr]:
        """The times at which a step must end."""
        return list(self.ledger.waypoints)

    @property
    def targets(self) -> Sequence[Target]:
        return self.ledger.required.targets

    @property
    def rough(self) -> bool:
        return self.ledger.rough


def params(model: Model) -> dict[Expr, Array]:
    """For the plant of this model, or of one that differs only in its params. The temperature is 1."""
    return {**model.param_values, **roots(model), TEMPERATURE: np.array(1.0)}


def plant(
    model: Model,
    controls: Mapping[Expr, Expr] | None = None,
    *,
    quantities: Sequence[Expr] | None = None,
    quiet: bool = False,
    slack: float = 0,
    lasting: bool = False,
    stages: Stages = (),
) -> Plant:
    """`quantities` are scalars of one whole path; by default, the objective's terms, with the file's sign.

    A control is held through each step, and stays a symbol if it is not given. Its set, the start and any
    observations are the caller's to honour. `quiet` sets the normals to zero, and `slack` is how far a path
    may stray over a wall. A `lasting` path goes on after it has broken one. `stages` replace Euler's rule.
    Raises Unfit for whatever else it cannot run.
    """
    admit(model, *(feature for feature in Feature if feature not in _BEYOND))
    if quantities is None:
        quantities = [term.value for term in model.objective.terms] if model.objective else []
    costs = [split(_of_one_path(model, quantity)) for quantity in quantities]
    noisy = [] if quiet else active_noises(model)
    normals = {noise.symbol: normals_for(noise.symbol, noise.law) for noise in model.noises}
    draws = {noise.symbol: drawn(model, noise.law, normals[noise.symbol]) for noise in model.noises}
    still = {
        normals[n.symbol]: broadcast(ZERO, normals[n.symbol].shape) for n in model.noises if n not in noisy
    }
    draws = {w: substitute(draw, still) for w, draw in draws.items()}
    step = plant_step(model, draws, [normals[noise.symbol] for noise in noisy], stages)
    path = Ledger(
        step, costs, slack, [c for c in model.constraints if c.once and not at_one_time(c)], lasting
    )
    controls = controls or {}
    given = {**controls, **_closed(draws if model.time.discrete else {}, controls)}
    outcomes = substitute_all([path.action(), *path.totals(), path.live], given)
    process = Process(
        discrete=model.time.discrete,
        time=model.time.symbol,
        states=model.x,
        periods=periods(model),
        normals=step.normals,
        start=_closed(path.start(), given),
        step=_closed(path.updates(), given),
        events=[(substitute(test, given), _closed(updates, given)) for test, updates in path.events()],
        live=path.live,
        action=outcomes[0],
        kick=[],
        outcomes=outcomes[1:],
        observed=[*model.x, *angles(model)],
        integrands=[where(path.live, controls.get(u, u) * DT, ZERO) for u in model.u],
    )
    closed = replace(step, moves=_closed(step.moves, given), jumps=step.jumps and _closed(step.jumps, given))
    return Plant(model, process, closed, path, given, costs)


def plant_step(model: Model, draws: Mapping[Expr, Expr], normals: Sequence[Expr], stages: Stages) -> Step:
    equations = {state.symbol: state.dynamics[0] for state in model.states}
    if model.time.discrete:
        jumps = {x: equation.rate for x, equation in equations.items()}
        return Step(model, {x: after - x for x, after in jumps.items()}, normals, jumps)
    increments = {w: draw * apply("sqrt", DT) for w, draw in draws.items()}
    moves = {
        x: averaged(e.rate, stages) * DT + substitute(e.diffusion, increments) for x, e in equations.items()
    }
    return Step(model, moves, normals, stages=stages)


def _closed(updates: Updates, given: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    return dict(zip(updates, substitute_all(list(updates.values()), given), strict=True))


def _of_one_path(model: Model, quantity: Expr) -> Expr:
    for f in (f for f in functionals(quantity) if f.op in _OF_MANY):
        raise Unfit(model.locate(f, (model.objective or model.time).span), _OF_MANY[f.op].value)
    return quantity


def summed(model: Model, rate: Expr) -> Expr:
    """Over the path's time."""
    return apply("total" if model.time.discrete else "integral", rate)
