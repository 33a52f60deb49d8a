"""What the rewrites of all priors share."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ocdsl.derive.structure import Unfit
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr, Shape, postorder
from ocdsl.model.functionals import split
from ocdsl.model.graph import INF, ZERO, apply, get, stack, substitute, symbol
from ocdsl.model.model import Constraint, Distribution, Dynamics, Model, Random, Set, State
from ocdsl.model.rewrites import mapped, with_terms

_MOST_DEGREE, _MOST_MIXED = 12, 6  # the latter in elements of one polynomial


@dataclass(frozen=True)
class Sunk:
    """A part of a term that no choice changes: a weight, times a function of the unknowns alone."""

    label: str
    weight: Expr  # of the params, and of the time if it is charged at every step
    running: bool
    value: Expr


@dataclass(frozen=True, eq=False)
class Belief:
    model: Model  # the beliefs are its last states
    meanings: Mapping[Expr, str] = field(default_factory=dict)  # of each new state; each completes its name
    # By unknown, where its elements stay independent: the states whose leading axes are its own.
    held: Mapping[Expr, tuple[Expr, ...]] = field(default_factory=dict)
    sunk: tuple[Sunk, ...] = ()  # what the model's objective leaves out
    premises: tuple[Constraint, ...] = ()  # the rewrite is exact for each step that meets them

    def extended(self, model: Model, states: Mapping[State, str], held: Sequence[Random] = ()) -> "Belief":
        """With this model, and these states after its own. Each of `held` has an equal share of them."""
        names, share = [state.symbol for state in states], len(states) // max(len(held), 1)
        return replace(
            self,
            model=replace(model, states=(*model.states, *states)),
            meanings={**self.meanings, **{state.symbol: meaning for state, meaning in states.items()}},
            held={**self.held, **{u.symbol: tuple(names[k * share :][:share]) for k, u in enumerate(held)}},
        )


def mentions(symbols: Collection[Expr], *exprs: Expr) -> bool:
    return any(not e.symbols.isdisjoint(symbols) for e in exprs)


def free_name(model: Model, wish: str) -> str:
    own = [*model.param_values, model.time.symbol, *model.x, *model.u, *model.w]
    own += [u.symbol for u in model.unknowns] + [v.symbol for v in model.variables]
    taken = {s.name for s in own} | {*model.lets}
    while wish in taken:
        wish += "_"
    return wish


def new_symbol(model: Model, wish: str, shape: Shape = ()) -> Expr:
    return symbol(free_name(model, wish), "state", shape)


def new_state(name: Expr, of: Random, start: Expr, rate: Expr, diffusion: Expr = ZERO) -> State:
    anywhere = Set(broadcast(-INF, name.shape), broadcast(INF, name.shape), of.span)
    dynamics = Dynamics(rate, broadcast(diffusion, name.shape), of.span)
    return State(name, anywhere, of.span, broadcast(start, name.shape), None, (dynamics,))


def drawn(unknown: Expr) -> Expr:
    """The noise that stands for an unknown during one step."""
    return symbol(unknown.name, "noise", unknown.shape)


def replaced(model: Model, values: Mapping[Expr, Expr]) -> Model:
    """Without these unknowns, and with their values wherever they stood."""

    def change(expr: Expr) -> Expr:
        return substitute(expr, values)

    return replace(
        mapped(model, change),
        noises=tuple(replace(n, law=with_arguments(n.law, change)) for n in model.noises),
        unknowns=tuple(u for u in model.unknowns if u.symbol not in values),
        lets={name: let for name, let in model.lets.items() if not mentions(values.keys(), let)},
    )


def with_arguments(law: Distribution, change: Callable[[Expr], Expr]) -> Distribution:
    return replace(law, arguments=tuple(map(change, law.arguments)))


def averaged(model: Model, now: Callable[[Expr], Expr], step: Callable[[Expr], Expr]) -> Model:
    """`now` takes the unknowns out of a cost at one time, and `step` out of a running cost."""

    def term(value: Expr) -> Expr:
        if not value.mentions("unknown"):
            return value
        cost = split(value)
        opening, constant = cost.initial, cost.constant
        if constant.mentions("unknown"):
            opening, constant = opening + constant, ZERO
        parts: list[tuple[str, *tuple[Expr, ...]]] = [
            ("total" if model.time.discrete else "integral", step(cost.running)),
            ("average", step(cost.average)),
            ("initial", now(opening)),
            ("final", now(cost.terminal)),
            *(("at", time, now(charge)) for time, charge in cost.waypoints.items()),
        ]
        return apply("add", constant, *(apply(*part) for part in parts if part[-1] is not ZERO))

    return with_terms(model, term)


def only_use(expr: Expr, unknowns: Collection[Expr]) -> Expr | None:
    """The one element of an unknown that it looks at, such as `p[arm]`, if there is just one."""

    def children(e: Expr) -> Sequence[Expr]:
        return e.args[1:] if e.op == "get" and e.args[0] in unknowns else e.args

    uses = [e for e in postorder(expr, children=children) if (e.args[0] if e.op == "get" else e) in unknowns]
    if len(uses) != 1 or uses[0].shape or uses[0].free:
        return None
    return uses[0]


def polynomial_mean(model: Model, expr: Expr, unknown: Random, moment: Callable[[int], Expr]) -> Expr:
    """Over an unknown with independent elements, from the mean of each of its powers."""
    name, order = unknown.symbol, degree(expr, [unknown.symbol])
    if order <= 1:
        return substitute(expr, {name: moment(1)})
    use = only_use(expr, [name])
    if order > _MOST_DEGREE or (use is None and name.size > _MOST_MIXED):
        assert model.objective is not None
        reason = f"the cost is not a polynomial of low degree in '{name.name}'; give it a prior by `choice`"
        raise Unfit(model.objective.span, reason)
    scalars = [symbol(f"element {k}", "auxiliary") for k in range(1 if use else name.size)]
    expr = substitute(expr, {use: scalars[0]} if use else {name: stack(scalars, name.shape)})
    for k, scalar in enumerate(scalars):
        terms, slope = [substitute(expr, {scalar: ZERO})], expr
        for power in range(1, int(degree(expr, [scalar])) + 1):
            slope = partial(slope, scalar)
            mean = get(moment(power), *use.args[1:]) if use else entries(moment(power))[k]
            terms.append(substitute(slope, {scalar: ZERO}) * mean / math.factorial(power))
        expr = apply("add", *terms)
    return expr
