"""A problem as CasADi functions, for acados, rockit or a program of one's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import casadi as ca
import numpy as np

from ocdsl.derive.structure import Feature, Unfit, active_noises, admit, cost
from ocdsl.lowering.casadi import Lowering
from ocdsl.model.arrays import broadcast
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import element_name, flatten, size
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ZERO, apply, gathered, substitute, symbol, where
from ocdsl.model.model import Model, Quantity
from ocdsl.model.recipe import Recipe
from ocdsl_grammar import Span

_BEYOND = (
    *(Feature.UNKNOWN, Feature.OBSERVATIONS, Feature.KL, Feature.PHASES, Feature.STOP, Feature.REFLECTING),
    *(Feature.FINITE_STATE, Feature.FINITE_CONTROL, Feature.FINITE_VARIABLE, Feature.RANDOM_START),
    *(Feature.WAYPOINT_COST, Feature.AVERAGE, Feature.VARIANCE, Feature.RISK, Feature.NOT_ADDITIVE),
)


@dataclass(frozen=True, eq=False)
class CasadiModel:
    """Vectors are flat, in the order of the file. Costs are to be minimised: a reward has its sign turned."""

    t: ca.SX
    x: ca.SX
    u: ca.SX
    p: ca.SX  # the params that stay symbols
    v: ca.SX  # the variables
    params: Array  # the values of p
    discrete: bool
    dynamics: ca.Function  # (t, x, u, p, v): the rate, or in discrete time the next state
    noise: ca.Function  # (t, x, u, p, v): the matrix that multiplies independent unit Wiener increments
    running_cost: ca.Function  # (t, x, u, p, v)
    path_constraints: ca.Function  # (t, x, u, p, v): between `path_bounds`
    end_cost: ca.Function  # (x0, xT, p, v)
    end_constraints: ca.Function  # (x0, xT, p, v): between `end_bounds`; the start states are among them
    horizon: ca.Function  # (p, v): the first time and the last
    # Each has two rows: the lower bounds and the upper.
    x_bounds: Array
    u_bounds: Array
    v_bounds: Array
    path_bounds: Array
    end_bounds: Array


def casadi_model(recipe: Recipe, model: Model) -> CasadiModel:
    """Raises Unfit for what these functions could not say."""
    admit(model, *(feature for feature in Feature if feature not in _BEYOND))
    for noise in active_noises(model) if model.time.discrete else ():
        raise Unfit(noise.span, f"'{noise.symbol.name}' is a noise in discrete time")
    time, parts, variables = model.time, cost(model), [v.symbol for v in model.variables]
    free = _free_params(recipe, model)
    first, last = (
        [symbol(f"{end} {x.name}", "auxiliary", x.shape) for x in model.x] for end in ("first", "last")
    )
    at_start, at_end = (
        dict(zip([time.symbol, *model.x], [when, *states], strict=True))
        for when, states in ((time.start, first), (time.end, last))
    )
    columns = {
        "t": [time.symbol],
        "x": model.x,
        "u": model.u,
        "p": free,
        "v": variables,
        "x0": first,
        "xT": last,
    }
    vectors, lower = _symbols(model, columns | {"w": model.w})

    def function(name: str, inputs: str, value: ca.SX) -> ca.Function:
        return ca.Function(name, [vectors[each] for each in inputs.split()], [value], inputs.split(), [name])

    def at_ends(expr: Expr, span: Span) -> Expr:
        found = functionals(expr)
        if expr.mentions("control") or any(f.op not in ("initial", "final") for f in found):
            raise Unfit(span, "it holds an integral, a control at an end, or a time between the ends")
        return substitute(
            expr, {f: substitute(f.args[0], at_start if f.op == "initial" else at_end) for f in found}
        )

    path = [pair for c in model.constraints if not c.once for pair in _residuals(c.condition, c.span)]
    ends = [(x - s.start, 0.0) for x, s in zip(first, model.states, strict=True) if isinstance(s.start, Expr)]
    ends += [
        pair for c in model.constraints if c.once for pair in _residuals(at_ends(c.condition, c.span), c.span)
    ]
    if model.objective and (parts.initial + parts.terminal).mentions("control"):
        raise Unfit(model.objective.span, "a cost at one time holds a control")
    end_cost = substitute(parts.initial, at_start) + substitute(parts.terminal, at_end) + parts.constant
    along, between = "t x u p v", "x0 xT p v"
    quiet = {w: broadcast(ZERO, w.shape) for w in model.w}
    return CasadiModel(
        **{name: vectors[name] for name in along.split()},
        params=flatten(model.value, free),
        discrete=time.discrete,
        dynamics=function(
            "dynamics", along, lower(*(substitute(s.dynamics[0].rate, quiet) for s in model.states))
        ),
        noise=function("noise", along, _noise(model, lower, vectors["w"])),
        running_cost=function("running_cost", along, lower(parts.running)),
        path_constraints=function("path_constraints", along, lower(*(e for e, _ in path))),
        end_cost=function("end_cost", between, lower(end_cost)),
        end_constraints=function("end_constraints", between, lower(*(e for e, _ in ends))),
        horizon=function("horizon", "p v", lower(time.start, time.end)),
        x_bounds=_bounds(model, model.states),
        u_bounds=_bounds(model, model.controls),
        v_bounds=_bounds(model, model.variables),
        path_bounds=_limits(path),
        end_bounds=_limits(ends),
    )


def _free_params(recipe: Recipe, model: Model) -> list[Expr]:
    """Those that no other param defines, and that decide no size, bound, time, table or constant inverse."""
    nodes = postorder(*model.expressions)
    fixed = {
        s for e in nodes if e.op in ("inv", "det", "interp") for a in e.args if a.constant for s in a.symbols
    }
    sets = [q.set for q in (*model.states, *model.controls, *model.variables)]
    fixed |= {s for each in sets for s in each.lower.symbols | each.upper.symbols}
    while more := {s for p in model.params if p.symbol in fixed for s in p.definition.symbols} - fixed:
        fixed |= more
    plain = [p for p in model.params if not p.definition.symbols and p.symbol not in fixed]
    return [p.symbol for p in plain if recipe.revalued(model, {p.symbol.name: p.value})]


def _symbols(model: Model, columns: dict[str, list[Expr]]) -> tuple[dict[str, ca.SX], Lowering]:
    """A column of named symbols for each group, and a lowering in which other params follow the free ones."""
    known = {
        s: ca.vertcat(*(ca.SX.sym(element_name([s], k)) for k in range(s.size)), ca.SX(0, 1))
        for group in columns.values()
        for s in group
    }
    following: list[tuple[Expr, Expr]] = []
    moving = set(columns["p"])
    while more := [p for p in model.params if p.symbol not in moving and p.definition.symbols & moving]:
        moving |= {p.symbol for p in more}
        following += [(p.symbol, p.definition) for p in more]
    lower = Lowering({s: value for s, value in model.param_values.items() if s not in moving}, known)
    bound = set(columns["p"])
    while ready := [pair for pair in following if pair[0] not in bound and pair[1].symbols & moving <= bound]:
        for name, definition in ready:
            lower.bind(name, lower(definition))
            bound.add(name)
    return {
        name: ca.vertcat(ca.SX(0, 1), *(known[s] for s in group)) for name, group in columns.items()
    }, lower


def _noise(model: Model, lower: Lowering, increments: ca.SX) -> ca.SX:
    if not active_noises(model):
        return ca.SX(size(model.x), 0)
    roots = []
    for noise in model.noises:
        spread, count = noise.law.arguments[0], noise.symbol.size
        if spread.shape == noise.symbol.shape:
            roots.append(ca.diag(ca.sqrt(lower(spread))))
        elif spread.constant:
            values, vectors = np.linalg.eigh(model.value(spread))
            roots.append(ca.SX(vectors * np.sqrt(values.clip(min=0))))
        else:
            roots.append(ca.chol(ca.reshape(lower(spread), count, count)).T)
    diffusion = lower(*(state.dynamics[0].diffusion for state in model.states))
    return ca.jacobian(diffusion, increments) @ ca.diagcat(*roots)


def _residuals(condition: Expr, span: Span) -> list[tuple[Expr, float]]:
    """Arrays that must not exceed 0, each with its lower bound."""
    found = []
    for relation in relations(condition):
        if relation.test.op not in ("lt", "le", "eq") or relation.test.whole:
            raise Unfit(span, "it is not a set of comparisons that must all hold")
        idle = ZERO if relation.test.op == "eq" else apply("neg", 1)
        residual = where(relation.guard, relation.test.args[0] - relation.test.args[1], idle)
        found.append((gathered(relation.over, residual), 0.0 if relation.test.op == "eq" else -np.inf))
    return found


def _limits(residuals: Sequence[tuple[Expr, float]]) -> Array:
    lower = (
        np.repeat([low for _, low in residuals], [e.size for e, _ in residuals]) if residuals else np.empty(0)
    )
    return np.array([lower, np.zeros(len(lower))])


def _bounds(model: Model, quantities: Sequence[Quantity]) -> Array:
    """A periodic state is left unwrapped, and so has none."""
    ends = np.array(
        [flatten(model.value, [getattr(q.set, end) for q in quantities]) for end in ("lower", "upper")]
    )
    wrapped = [getattr(q, "boundary", None) is not None for q in quantities for _ in range(q.symbol.size)]
    return np.where(wrapped, [[-np.inf], [np.inf]], ends)
