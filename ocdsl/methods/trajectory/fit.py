"""Which problems are smooth enough, and certain enough, to be one nonlinear program."""

from ocdsl.derive.structure import Feature, Unfit, admit
from ocdsl.methods.trajectory.rewrites import choices, stopping, walls
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import INSTANTS, bare, functionals
from ocdsl.model.model import Constraint, Model
from ocdsl_grammar.diagnostics import Span

_HONOURED = (
    Feature.CONTINUOUS_TIME,
    Feature.DISCRETE_TIME,
    Feature.NO_CONTROL,
    Feature.VARIABLE,
    Feature.PHASES,
    Feature.BOUNDED_CONTROL,
    Feature.BOUNDED_STATE,
    Feature.FREE_START,
    Feature.PATH_CONSTRAINT,
    Feature.ONCE_CONSTRAINT,
    Feature.WAYPOINT_COST,
    Feature.NOT_ADDITIVE,
)


_REWRITTEN = (Feature.ENDLESS, Feature.STOP, Feature.PERIODIC, Feature.REFLECTING)


def fit(model: Model) -> None:
    """What `rewrites` can turn into problems that `fit_plain` admits."""
    admit(model, *_HONOURED, *_REWRITTEN)
    if model.stop:
        stopping.ways(model)
    for case in choices.cases(walls.constrained(model) if walls.applies(model) else model):
        _fit_statements(case)


def fit_plain(model: Model) -> None:
    admit(model, *_HONOURED)
    _fit_statements(model)


def _fit_statements(model: Model) -> None:
    if model.time.discrete and not has_fixed_times(model):
        raise Unfit(model.time.span, "a step's number is to be optimised")
    for constraint in model.constraints:
        _fit_constraint(model, constraint)
    for expr, span in path_statements(model):
        for functional in functionals(expr):
            if functional.op in INSTANTS and _takes_control(model, functional):
                place = model.locate(functional, span)
                raise Unfit(place, f"'{model.source.excerpt(place)}' takes a control at a single instant")
            if functional.op == "at" and (functional.args[0].free or functional.args[0].whole):
                raise Unfit(model.locate(functional, span), "the time of a waypoint is not a single number")


def path_statements(model: Model) -> list[tuple[Expr, Span]]:
    """Whatever may hold a functional, with its place."""
    terms = [(term.value, term.span) for term in model.objective.terms] if model.objective else []
    return terms + [(constraint.condition, constraint.span) for constraint in model.constraints]


def has_fixed_times(model: Model) -> bool:
    """Whether the ends of the horizon and of its phases, and the waypoints' times, are all constants."""
    found = functionals(*(expr for expr, _ in path_statements(model)))
    times = [model.time.start, model.time.end, *(phase.end for phase in model.phases)]
    return all(time.constant for time in times + [f.args[0] for f in found if f.op == "at"])


def _takes_control(model: Model, instant: Expr) -> bool:
    """One instant of a control is no part of its path, except at a step that chooses one."""
    if model.time.discrete and instant.op != "final":
        at_end = instant.op == "at" and (model.value(instant.args[0]) == model.value(model.time.end)).any()
        if not at_end:
            return False
    return any(symbol.data.kind == "control" for symbol in bare(instant.args[-1]))


def _fit_constraint(model: Model, constraint: Constraint) -> None:
    for relation in relations(constraint.condition):
        if relation.test.op not in ("lt", "le", "eq") and not relation.test.constant:
            raise Unfit(constraint.span, "a constraint offers a choice; it is not made of =, ≤ and ≥ alone")
        guard = relation.guard
        if guard.whole or guard.mentions("state", "control", "variable"):
            raise Unfit(constraint.span, "whether a constraint applies depends on the path")
        if guard.mentions("time") and not has_fixed_times(model):
            raise Unfit(constraint.span, "a constraint starts or ends within a free horizon; use a `phase`")
