"""Saying why there is no answer, and which line is at fault."""

from collections.abc import Iterator, Sequence

import numpy as np

from ocdsl.methods.trajectory.answer import last_iterate
from ocdsl.methods.trajectory.branches import crossings, selectors
from ocdsl.methods.trajectory.fit import path_statements
from ocdsl.methods.trajectory.formulation import PHASE
from ocdsl.methods.trajectory.nlp import Element, at_rows
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.transcription import Attempt
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import element_name, unflatten
from ocdsl.model.functionals import INSTANTS, functionals
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError
from ocdsl_grammar.diagnostics import Span

_RUNAWAY = 1e8  # times the first scale
_REASONS = {
    "Maximum_Iterations_Exceeded": "it used all its iterations",
    "Diverging_Iterates": "its steps grew without limit",
}


def failure(attempt: Attempt) -> SolveError:
    """For an attempt that did not converge."""
    path, status = attempt.path, attempt.result.status
    if status == "Invalid_Number_Detected" or not np.isfinite(attempt.result.violations).all():
        return undefined(path)
    if _runs_away(attempt):
        return unbounded(attempt)
    if status == "Infeasible_Problem_Detected" or (
        status == "Restoration_Failed" and attempt.result.violations.max() > 1e-4
    ):
        return _infeasible(attempt)
    reason = _REASONS.get(status, "it could make no progress")
    if attempt.result.violations.max() > 1e-4 and (span := _most_broken(attempt)):
        reason += f", and left {_quoted(path.problem.model, span)} unmet"
    return unconverged(path, f"IPOPT did not converge: {reason}")


def verdict(errors: Sequence[SolveError], *, feasible: bool) -> SolveError:
    """From the failures of all the starts, and whether any of them met the constraints.

    One local search that finds no feasible path proves little, so that takes two, and none against.
    """
    statuses = [error.status for error in errors]
    needed = {
        "unbounded": 1,
        "infeasible": np.inf if feasible else 2,
        "undefined": len(errors) / 2,
        "not converged": 1,
    }
    status = next(
        (status for status, count in needed.items() if statuses.count(status) >= count), "undefined"
    )
    return errors[statuses.index(status) if status in statuses else 0]


def unconverged(path: Path, message: str) -> SolveError:
    problem = path.problem
    model, moving = problem.model, {*problem.symbols}
    assert model.objective is not None
    statements = [*_parts(model), *((term.value, term.span) for term in model.objective.terms)]
    kinks = [
        model.locate(e, span)
        for expr, span in statements
        for e in selectors([expr], kinks=True)
        if e.symbols & moving
    ]
    hint = "a `guess` may help, or a larger `tol`"
    if kinks:
        hint = f"{_quoted(model, kinks[0])} is not smooth, which may be why"
    return SolveError("not converged", f"{message}; {hint}", last_iterate(path))


def unresolved(path: Path, interval: int) -> SolveError:
    check_continuity(path)
    near = f"{path.problem.model.time.symbol.name} = {path.time(path.mesh.edges)[interval]:.4g}"
    return unconverged(path, f"refining the mesh did not reach the tolerance, above all near {near}")


def check_optimality(path: Path, promise: float, allowed: float) -> None:
    """Raise if a path that has converged is known to be no optimum all the same."""
    check_continuity(path)
    line = path.problem.timeline
    for event in np.flatnonzero(np.diff(path.times)[1:-1] < 1e-7 * path.duration) + 1:
        if not {event, event + 1} <= set(line.phase_ends) and not all(line.fixed[event : event + 2]):
            message = (
                f"a waypoint has run into another event at {path.problem.model.time.symbol.name} = "
                f"{path.times[event]:.4g}; events keep the order of their `guess`, so guess the other order"
            )
            raise SolveError("not optimal", message, last_iterate(path))
    if promise > allowed:
        message = (
            "the path is stationary but not optimal: other controls have a lower Hamiltonian, and no optimum "
            "was found from them; a `guess` may help, or bounds on the controls"
        )
        raise SolveError("not optimal", message, last_iterate(path))


def undefined(path: Path) -> SolveError:
    """Name the smallest part that is NaN or infinite, or whose slope is."""
    problem, model = path.problem, path.problem.model
    columns = unflatten([*problem.symbols, model.time.symbol, PHASE], path.z)
    at, advice = model.at(columns), "give a `guess` at which it is defined, or bounds that keep it so"
    for expr, span in _parts(model):
        if not expr.symbols <= {*columns, *model.param_values}:
            continue
        if not np.isfinite(at(expr)).all():
            culprit = expr
            while bad := [a for a in culprit.args if not a.constant and not np.isfinite(at(a)).all()]:
                culprit = bad[0]
            message = (
                f"{_quoted(model, model.locate(culprit, span))} is not a finite number on any path tried"
            )
            return SolveError("undefined", f"{message}; {advice}", last_iterate(path))
    slopes = at_rows(problem.point.jacobian, path.z)[0]
    rows = problem.point.entries[0][~np.isfinite(slopes).all(axis=0)]
    assert model.objective is not None
    spans = [state.dynamics[0].span for state in model.states for _ in range(state.symbol.size)]
    spans += [model.objective.span] * problem.nq + problem.path_rows.spans
    ends = [problem.end_rows.spans[row] for row in np.flatnonzero(~np.isfinite(path.ends)) if row]
    span = spans[rows[0]] if len(rows) else ends[0] if ends else model.objective.span
    message = f"{_quoted(model, span)} has no finite value or slope where the search reached; {advice}"
    return SolveError("undefined", message, last_iterate(path))


def check_continuity(path: Path) -> None:
    """Refuse a path that crosses a jump in the dynamics or the running cost.

    The costates jump there too. The program's derivatives cannot see that, so its optimum is a false one.
    """
    problem, model, mesh = path.problem, path.problem.model, path.mesh
    if problem.discrete:
        return
    within = np.flatnonzero(np.diff(mesh.phases[mesh.intervals]) == 0)
    harmless = {"param", "time"} if all(problem.timeline.fixed) else {"param"}
    count = problem.nx + problem.nq
    for part, selector in selectors(problem.flows).items():
        if part.symbols == {PHASE} or {symbol.data.kind for symbol in part.symbols} <= harmless:
            continue
        select = Element(problem.z, problem.lowering(selector))
        values = select(path.z)
        changes = within[(values[within] != values[within + 1]).any(axis=1)]
        if not len(changes):
            continue
        before, after = path.z[changes], path.z[changes + 1]
        if not part.mentions("time"):  # so that a break in time is not taken for this part's jump
            after[:, -2] = before[:, -2]
        before, after = crossings(select, before, after)
        jumps = abs(problem.point(after) - problem.point(before))[:, :count]
        found = (jumps > 1e-6 * abs(path.outputs[:, :count]).max(axis=0)).any(axis=1)
        if found.any():
            message = (
                f"{_quoted(model, _place(model, part))} makes a rate or a cost jump near "
                f"{model.time.symbol.name} = {before[found][0, -2]:.4g}, and collocation cannot move such a "
                "jump; smooth it, or end a `phase` there"
            )
            raise SolveError("discontinuous", message, last_iterate(path))


def _parts(model: Model) -> Iterator[tuple[Expr, Span]]:
    """What is evaluated along the path, with its statement."""
    for state in model.states:
        yield from ((dynamics.rate, dynamics.span) for dynamics in state.dynamics)
    for expr, span in path_statements(model):
        yield from ((f.args[-1], span) for f in functionals(expr) if f.op not in INSTANTS and not f.free)
    for constraint in model.constraints:
        if not constraint.once:
            sides = (e.args for e in postorder(constraint.condition) if e.op in ("lt", "le", "eq"))
            yield from ((side, constraint.span) for pair in sides for side in pair if not side.constant)


def _place(model: Model, part: Expr) -> Span:
    statements = (span for expr, span in _parts(model) if part in postorder(expr))
    return model.locate(part, next(statements, model.time.span))


def _quoted(model: Model, span: Span) -> str:
    return f"'{model.source.excerpt(span)}' (line {span.line})"


def _growth(attempt: Attempt) -> Array:
    path = attempt.path
    sizes = np.concatenate([abs(path.x).max(axis=0), abs(path.u).max(axis=0), abs(path.constants)])
    return np.asarray(sizes / attempt.program.scales.z)


def _runs_away(attempt: Attempt) -> bool:
    """Whether the objective has fallen without end on a path that is feasible, to rounding."""
    fall = (attempt.program.start.objective - attempt.path.objective) / attempt.program.scales.objective
    growth = _growth(attempt).max(initial=0)
    feasible = attempt.result.violations.max() < 1e-6 + 1e-13 * growth
    return bool(feasible and fall > _RUNAWAY and growth > _RUNAWAY**0.5)


def unbounded(attempt: Attempt) -> SolveError:
    problem, growth = attempt.path.problem, _growth(attempt)
    model = problem.model
    assert model.objective is not None
    chosen = growth[: sum(q.symbol.size for q in (*model.states, *model.controls, *model.variables))]
    chosen[problem.x] /= 1e3  # a control or a variable is the likelier cause
    name = element_name(problem.symbols, int(chosen.argmax()))
    message = (
        f"the objective (line {model.objective.span.line}) improves without limit as '{name}' grows; "
        "bound it, or give it a cost"
    )
    return SolveError("unbounded", message, last_iterate(attempt.path))


def _row_spans(attempt: Attempt) -> dict[int, Span]:
    """The statement behind each row of the program that is a constraint of the user's."""
    program, problem = attempt.program, attempt.path.problem
    spans = dict(zip(program.end_rows[1:].tolist(), problem.end_rows.spans[1:], strict=True))
    return spans | {row: problem.path_rows.spans[which] for row, which in program.constraint_of_row.items()}


def _most_broken(attempt: Attempt) -> Span | None:
    violations, time = attempt.result.violations, attempt.path.problem.model.time.span
    broken = [(violations[row], span) for row, span in _row_spans(attempt).items() if span != time]
    violation, span = max(broken, default=(0, None))
    return span if violation > 1e-4 else None


def _infeasible(attempt: Attempt) -> SolveError:
    """The constraints that are broken, or that press hardest, where the violation is least."""
    program, result, problem = attempt.program, attempt.result, attempt.path.problem
    model, rows, unknowns = problem.model, program.program.rows, program.program.unknowns
    pressure = abs(result.multipliers * rows.scale)
    pressure = pressure / (pressure[1:].max(initial=0) or 1) + (result.violations > 1e-6)
    blame: dict[Span, float] = {}
    for row, span in _row_spans(attempt).items():
        blame[span] = blame.get(span, 0) + pressure[row]
    held = abs(result.bound_multipliers * unknowns.scale) / (
        abs(result.multipliers * rows.scale)[1:].max(initial=0) or 1
    )
    totals = np.concatenate(
        [held[program.x].sum(axis=0), held[program.u].sum(axis=0), held[program.constants]]
    )
    quantities = (*model.states, *model.controls, *model.variables)
    bounds = [
        q
        for q, part in zip(quantities, unflatten(problem.symbols, totals).values(), strict=False)
        if part.sum() > 1e-3 and model.bounded(q)
    ]
    broken = sorted(span for span, weight in blame.items() if weight > 1e-3 and span != model.time.span)
    names = [_quoted(model, span) for span in broken]
    names += [f"the bounds of '{q.name}' (line {q.set.span.line})" for q in bounds]
    listed = " together with ".join(names[:4]) or "the dynamics over the whole horizon"
    message = f"no path was found that meets {listed}; if there is one, a `guess` near it will help"
    return SolveError("infeasible", message, last_iterate(attempt.path))
