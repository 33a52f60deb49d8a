"""A solution as a few lines for the terminal."""

import itertools
import math
import numbers
import textwrap

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.results.files import elements
from ocdsl.results.solution import Solution

_STATES = 12
_ROWS, _COLUMNS, _ENTRIES, _WIDTH = 9, 7, 6, 100


def describe(solution: Solution) -> str:
    rows = [
        ("class", solution.problem_class),
        ("method", f"{solution.method}: {solution.reason}"),
        (
            "objective",
            measured(solution.objective, solution.error),
        ),
    ]
    if len(solution.terms) > 1:
        own = solution.diagnostics.get("terms_error", {})
        terms = [
            f"{label} = {measured(value, own.get(label, solution.error), label in own)}"
            for label, value in solution.terms.items()
        ]
        rows += zip(itertools.chain(["terms"], itertools.repeat("")), terms[:_ROWS], strict=False)
    starts = [
        f"{name} = {measured(value, solution.control_error.get(name, 0))}"
        for name, value in solution.control.items()
    ]
    rows.append(("control", ", ".join(starts[:_ENTRIES]) + (" at the start" if starts else "")))
    rows.append(
        ("variables", ", ".join(f"{name} = {_listed(value)}" for name, value in solution.variables.items()))
    )
    figures = {name: value for name, value in solution.diagnostics.items() if _is_brief(value)}
    rows.append(
        (
            "details",
            ", ".join(
                f"{name}={_listed(value, 3 if np.ndim(value) == 0 else 7)}" for name, value in figures.items()
            ),
        )
    )
    rows.append(("ties", "; ".join(solution.diagnostics.get("ties", ())[:_ENTRIES])))
    rows.append(("seed", str(solution.seed) if solution.seed else ""))
    rows += [("note", note) for note in solution.notes]
    lines = [
        textwrap.fill(
            text, _WIDTH, initial_indent=f"{label:<11}", subsequent_indent=" " * 11, break_on_hyphens=False
        )
        for label, text in rows
        if text
    ]
    return "\n\n".join(filter(None, ["\n".join(lines), _table(solution), _by_state(solution)])).rstrip()


def measured(value: ArrayLike, error: ArrayLike, with_error: bool = True) -> str:
    """A figure with the digits that its error supports."""
    if np.asarray(value).dtype.kind == "U":
        return _listed(value)
    worst, largest = (float(np.max(np.abs(x), initial=0)) for x in (error, value))
    if not (0 < worst < math.inf and largest < math.inf):
        return _listed(value, 10)
    place = max(math.floor(math.log10(worst)) - 1, math.floor(math.log10(largest or worst)) - 11)
    rounded = np.vectorize(lambda x: round(float(x), -place) + 0.0)(value)
    return _listed(rounded, 12) + (f" ± {worst:.2g}" if with_error else "")


def _listed(value: ArrayLike, digits: int = 8) -> str:
    if isinstance(value, str | numbers.Integral):
        return str(value)
    flat = np.ravel(value)
    shown = ", ".join(
        [x if isinstance(x, str) else f"{x:.{digits}g}" for x in flat[:_ENTRIES]]
        + ["…"] * (flat.size > _ENTRIES)
    )
    return f"[{shown}]" if np.ndim(value) else shown


def _is_brief(value: object) -> bool:
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(value) == 1:
        return 0 < len(value) <= 2 * _ENTRIES and isinstance(value[0], numbers.Real)
    return isinstance(value, str | numbers.Real)


def _table(solution: Solution) -> str:
    """The path at a few of its times, with the controls kept in view."""
    t = solution.t
    if not len(t) or not solution.trajectory:
        return ""
    # The mean of an enum's numbers says nothing.
    known = [name for name in solution.trajectory if not (solution.sd and name in solution.labels)]
    if not known:
        return ""
    groups = [[name for name in known if (name in solution.states) == wanted] for wanted in (True, False)]
    states, controls = (
        list(itertools.islice((e for n in names for e in elements(n, solution.trajectory[n])), _COLUMNS))
        for names in groups
    )
    shown = states[: _COLUMNS - min(len(controls), 2)]
    shown += controls[: _COLUMNS - len(shown)]
    rows = np.unique([np.argmin(abs(t - time)) for time in np.linspace(t[0], t[-1], _ROWS)])
    columns = [(name, values[rows]) for name, values in [("t", t), *shown]]
    own = solution.diagnostics.get("trajectory_error", {})
    errors = {e: float(v[0]) for name in own for e, v in elements(name, np.asarray(own[name])[None])}
    cells = [[name, *_column(values, errors.get(name, 0))] for name, values in columns]
    for column in cells if not solution.sd else ():
        names = dict(enumerate(solution.labels.get(column[0].partition("[")[0], ()), 1))
        column[1:] = [names.get(int(cell), cell) if cell.isdigit() else cell for cell in column[1:]]
    if errors:
        cells = [[*column, f"± {errors[column[0]]:.2g}" if k else ""] for k, column in enumerate(cells)]
    widths = [max(9, *map(len, column)) + 2 for column in cells]
    lines = ["".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]
    hidden = sum(values[0].size for values in solution.trajectory.values()) - len(shown)
    return "\n".join(lines) + (f"\n  and {hidden} more; --out writes them all" if hidden else "")


def _by_state(solution: Solution) -> str:
    """The policy and the value at the first time."""
    if not solution.table or not solution.states:
        return ""
    first, *rest = solution.table
    timed = first not in solution.trajectory
    rows = np.flatnonzero(
        solution.table[first] == solution.t[0] if timed else np.ones(len(solution.table[first]))
    )
    rows = rows[np.isfinite(solution.table["(value)"][rows])]
    names = [
        name
        for name in (rest if timed else [first, *rest])
        if name != "(ties)" or solution.table[name][rows].max() > 1
    ]
    cells = [
        [
            label.strip("()"),
            *("" if v != v else v if isinstance(v, str) else f"{v:.7g}" for v in column.tolist()),
        ]
        for name in names
        for label, column in elements(name, solution.table[name][rows[:_STATES]])
    ]
    widths = [max(9, *map(len, column)) + 2 for column in cells]
    lines = ["".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]
    more = (
        f"\n  and {len(rows) - _STATES:,} more states; --out NAME.table.csv writes them all"
        if len(rows) > _STATES
        else ""
    )
    return "\n".join(lines) + more


def _column(values: ArrayLike, error: float) -> list[str]:
    """Rounded to four digits of the largest entry, or to two of the error."""
    largest = np.max(np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
    place = 3 - math.floor(math.log10(largest or 1))
    place = min(place, 1 - math.floor(math.log10(error))) if 0 < error < math.inf else place
    return ["" if math.isnan(x) else f"{round(x, place) + 0.0:.6g}" for x in np.ravel(values).tolist()]
