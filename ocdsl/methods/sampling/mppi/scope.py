"""Which problems `mppi` takes, and the process that it samples over a window of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, active_noises, admit, cost
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.sampling.plant import Plant, plant
from ocdsl.methods.sampling.process import DT, END
from ocdsl.methods.sampling.walls import inside_bounds
from ocdsl.model.arrays import broadcast
from ocdsl.model.calculus import along
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import INF, ONE, ZERO, apply, elementwise, get, substitute, symbol, table
from ocdsl.model.model import Constraint, Model, Param, Quantity

# A window's ends are params, so that it moves with no compiling.
OPENS, CLOSES = symbol("window opens", "param"), symbol("window closes", "param")
# The limits on the states do not bind on a plan's first GRACE steps. NUMBER is part of the clock.
GRACE, NUMBER = symbol("steps of grace", "param"), symbol("step number", "time")

_HONOURED = (
    Feature.CONTINUOUS_TIME,
    Feature.DISCRETE_TIME,
    Feature.NOISE,
    Feature.FINITE_STATE,
    Feature.FINITE_CONTROL,
    Feature.STOP,
    Feature.BOUNDED_CONTROL,
    Feature.BOUNDED_STATE,
    Feature.PERIODIC,
    Feature.REFLECTING,
    Feature.RANDOM_START,
    Feature.PATH_CONSTRAINT,
    Feature.ONCE_CONSTRAINT,
    Feature.WAYPOINT_COST,
    Feature.AVERAGE,
)
_EARLY = 1e-6  # of a step, so that rounding does not put a waypoint off to the next


def fit_whole(model: Model) -> None:
    admit(model, *_HONOURED)
    fit_window(model)


def fit_window(model: Model) -> None:
    admit(model, *_HONOURED, Feature.FREE_START)
    for quantity in (*model.states, *model.controls):
        members = quantity.set.members
        if members is not None and (quantity in model.states or len(members.shape) > 1):
            raise Unfit(quantity.set.span, f"'{quantity.name}' is one of a list; number its entries instead")
    whole = {q.symbol for q in (*model.states, *model.controls) if not q.set.real}
    for constraint in _ahead(model):
        if len({(f.op, *f.args[:-1]) for f in functionals(constraint.condition)}) > 1 or any(
            f.op not in ("final", "at") for f in functionals(constraint.condition)
        ):
            raise Unfit(constraint.span, "a constraint needs the path's past; keep what it needs in a state")
        for test in (relation.test for relation in relations(constraint.condition)):
            if test.op == "eq" and test.symbols & ({*model.x, *model.u} - whole):
                raise Unfit(constraint.span, "no sampled path meets an equality; give it a width or a cost")
    for target in plant(summed_costs(replace(model, constraints=_ahead(model)))).targets:
        raise Unfit(target.span, "no sampled path meets an equality; give it a width or a cost")


def _ahead(model: Model) -> tuple[Constraint, ...]:
    """Without those on the start alone, which the measured state replaces."""
    return tuple(c for c in model.constraints if {f.op for f in functionals(c.condition)} != {"initial"})


@dataclass(frozen=True)
class Natural:
    """With a λ, the model's own noise is the one to explore with: √(λ / (R dt)) on each control."""

    temperature: float
    weights: Array  # R's diagonal


@dataclass(frozen=True, eq=False)
class Task:
    """A plan holds one real *lever* for each control. A control from a finite set is its lever, rounded."""

    model: Model  # over the window
    plant: Plant
    levers: Sequence[Expr]
    controls: Mapping[Expr, Expr]  # in terms of the levers
    low: Array  # of each lever
    high: Array
    whole: Array  # 1 where a lever is rounded
    natural: Natural | None
    settled: frozenset[Expr]  # the params whose values went into all this

    def timing(self) -> dict[Expr, Expr]:
        """Steps move with the window, so a waypoint counts at the end of the step that passes it."""
        starts, ends = (time + _EARLY * DT for time in (self.model.time.symbol, END))
        tests = {}
        for time in self.plant.waypoints:
            tests[apply("eq", END, time)] = apply("and", apply("lt", starts, time), apply("le", time, ends))
            tests[apply("eq", time, OPENS)] = ZERO
        return tests


def task(model: Model, *, own_noise: bool, nominal: bool) -> Task:
    """`own_noise` is whether the model's noise may stand in for that of the search."""
    window = _windowed(summed_costs(model))
    natural = _natural(summed_costs(model)) if own_noise and not nominal else None
    levers, controls, lows, highs = zip(*(_lever(model, control) for control in model.controls), strict=True)
    given = dict(zip(model.u, controls, strict=True))
    return Task(
        model=window,
        plant=plant(window, given, quiet=nominal or natural is not None),
        levers=levers,
        controls=given,
        low=np.concatenate(lows),
        high=np.concatenate(highs),
        whole=np.concatenate([np.full(c.symbol.size, float(not c.set.real)) for c in model.controls]),
        natural=natural,
        settled=_settled(summed_costs(model)),
    )


def summed_costs(model: Model) -> Model:
    """With each long-run average taken over the plan."""
    assert model.objective is not None
    op, length = "total" if model.time.discrete else "integral", model.time.end - model.time.start
    averages = [f for f in functionals(model.objective.value) if f.op == "average"]
    sums = {f: apply(op, f.args[0] / length) for f in averages}
    terms = tuple(replace(term, value=substitute(term.value, sums)) for term in model.objective.terms)
    objective = replace(model.objective, value=substitute(model.objective.value, sums), terms=terms)
    return replace(model, objective=objective)


def _windowed(model: Model) -> Model:
    added = {OPENS: model.time.start, CLOSES: model.time.end, GRACE: ZERO}
    states, constraints = [], list(_ahead(model))
    for state in model.states:
        if (inside := inside_bounds(model, state)) is not ONE:
            constraints.append(Constraint(inside, False, None, state.set.span))
            everywhere = replace(
                state.set, lower=broadcast(-INF, state.shape), upper=broadcast(INF, state.shape)
            )
            state = replace(state, set=everywhere)
        states.append(state)

    def forgiving(c: Constraint) -> Constraint:
        strict = c.once or c.condition.mentions("control")
        return c if strict else replace(c, condition=apply("or", apply("lt", NUMBER, GRACE), c.condition))

    return replace(
        model,
        params=(*model.params, *(Param(s, model.value(e), e, model.time.span) for s, e in added.items())),
        time=replace(model.time, start=OPENS, end=CLOSES),
        states=tuple(states),
        constraints=tuple(map(forgiving, constraints)),
    )


def _lever(model: Model, control: Quantity) -> tuple[Expr, Expr, Array, Array]:
    """The lever, the control that it gives, and its ends."""
    low, high = (model.value(end).ravel() for end in (control.set.lower, control.set.upper))
    if control.set.real:
        return control.symbol, control.symbol, low, high
    lever = symbol(f"lever {control.name}", "control", control.shape)
    rounded = apply("floor", lever + 0.5)
    if control.set.members is None:
        return lever, rounded, low, high
    members = table(np.unique(model.value(control.set.members)))
    chosen = elementwise(lambda place: get(members, place), rounded)
    return lever, chosen, np.ones(lever.size), np.full(lever.size, float(members.size))


def _natural(model: Model) -> Natural | None:
    try:
        solvable = linearly_solvable(model)
    except Unfit:
        return None
    if solvable.weights is None or not all(w.constant for w in solvable.weights):
        return None
    return Natural(solvable.temperature, flatten(model.value, solvable.weights))


def _settled(model: Model) -> frozenset[Expr]:
    """Those in the controls' sets, in the noise, and in what decides λ."""
    parts = [e for c in model.controls for e in (c.set.lower, c.set.upper, c.set.members or ZERO)]
    parts += [argument for noise in model.noises for argument in noise.law.arguments]
    if len(active_noises(model)) < len(model.noises):
        parts += [e for e in model.expressions if e.mentions("increment", "noise")]
    if model.noises and not model.time.discrete and not any(map(model.bounded, model.controls)):
        equations = [state.dynamics[0] for state in model.states]
        ways = {u: symbol(f"along {u.name}", "auxiliary", u.shape) for u in model.u}
        parts += [e for d in equations for e in (d.diffusion, along(d.rate, ways))]
        parts.append(along(along(cost(model).running, ways), ways))
    return frozenset(s for part in parts for s in part.symbols if s.constant)
