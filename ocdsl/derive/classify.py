"""A problem's class, in words."""

from collections.abc import Callable

from ocdsl.derive.linear_quadratic import linear_quadratic
from ocdsl.derive.mean_variance import mean_variance
from ocdsl.derive.parts import independent_parts
from ocdsl.derive.parts.targets import agents
from ocdsl.derive.structure import Feature, Unfit, cost, features, risk
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.model.calculus import degree
from ocdsl.model.flat import size
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing, settled

_MARKS = {
    Feature.BOUNDED_CONTROL: "bounded controls",
    Feature.FINITE_CONTROL: "a finite choice of controls",
    Feature.FINITE_STATE: "integer or listed states",
    Feature.BOUNDED_STATE: "constraints",
    Feature.PATH_CONSTRAINT: "constraints",
    Feature.ONCE_CONSTRAINT: "constraints",
    Feature.PHASES: "phases",
    Feature.STOP: "a stopping rule",
    Feature.UNKNOWN: "unknowns to learn",
    Feature.OBSERVATIONS: "observations",
    Feature.KL: "a KL cost",
    Feature.VARIANCE: "a variance in the objective",
    Feature.RISK: "a risk-sensitive objective",
    Feature.NO_OBJECTIVE: "no objective",
}


def problem_class(model: Model) -> str:
    """Such as "deterministic, linear, continuous time, finite horizon; 2 states, 1 control; …"."""
    model = minimizing(model)
    found = features(model)
    plain = _plain(model)
    random = not found.keys().isdisjoint((Feature.NOISE, Feature.RANDOM_START, Feature.UNKNOWN))
    kind = [
        "stochastic" if random else "deterministic",
        _form(plain),
        "discrete time" if model.time.discrete else "continuous time",
        _horizon(plain),
    ]
    counts = {
        "state": size(model.x),
        "control": size(model.u),
        "variable": size([v.symbol for v in model.variables]),
    }
    sizes = [
        f"{count} {noun}{'s'[: count != 1]}" for noun, count in counts.items() if count or noun != "variable"
    ]
    marks = list(dict.fromkeys(mark for feature, mark in _MARKS.items() if feature in found))
    if Feature.NOISE in found and Feature.VARIANCE not in found and _holds(linearly_solvable, plain):
        marks.append(f"linearly solvable with λ = {linearly_solvable(plain).temperature:.6g}")
    if Feature.NOISE in found and kind[1] != "linear-quadratic":
        marks += _parts(model)
    return "; ".join(", ".join(group) for group in (kind, sizes, marks) if group)


def _parts(model: Model) -> list[str]:
    if _holds(agents, model):
        most = max(int(team.allowed.sum(axis=1).max()) for team in agents(model).teams)
        return [
            f"{len(agents(model).parts)} independent agents with up to {most} target{'s'[: most != 1]} each"
        ]
    ends = cost(model).terminal is not ZERO or Feature.ONCE_CONSTRAINT in features(model)
    if ends and _holds(independent_parts, model):
        return [f"{len(independent_parts(model))} parts that are independent until the end"]
    return []


def _plain(model: Model) -> Model:
    """Without its attitude to risk, if that comes off."""
    if sensitive := risk(model):
        return sensitive.model
    embedded = mean_variance(model) if _holds(mean_variance, model) else None
    return embedded.steered if embedded else model


def _holds(recognise: Callable[[Model], object], model: Model) -> bool:
    try:
        recognise(model)
    except Unfit:
        return False
    return True


def _form(model: Model) -> str:
    if _holds(linear_quadratic, model):
        return "linear-quadratic"
    changes = [settled(model, e) for s in model.states for d in s.dynamics for e in (d.rate, d.diffusion)]
    if all(degree(change, [*model.x, *model.u]) <= 1 for change in changes):
        return "linear dynamics" if changes else "no dynamics"
    return "control-affine" if model.u and all(degree(c, model.u) <= 1 for c in changes) else "nonlinear"


def _horizon(model: Model) -> str:
    if not model.endless:
        return "finite horizon" if (model.time.end - model.time.start).constant else "free horizon"
    if Feature.AVERAGE in features(model):
        return "average cost"
    return "discounted infinite horizon" if discounted(model, cost(model).running) else "infinite horizon"
