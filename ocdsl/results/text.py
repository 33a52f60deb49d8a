"""What to show of each kind of result: a few facts, and its path or its rows at a glance."""

import itertools
import math
import numbers
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.results.density import KINDS, Density
from ocdsl.results.files import elements
from ocdsl.results.simulation import Simulation
from ocdsl.results.solution import Solution
from ocdsl.results.summary import Summary, Table
from ocdsl.results.sweep import Sweep

Result = Solution | Simulation | Sweep | Density
_ROWS, _COLUMNS, _ENTRIES, _STATES = 9, 7, 6, 12
_SPREADS, _SWEEP_COLUMNS, _DENSITY_ROWS = 4, 12, 11
_BARS = " ▁▂▃▄▅▆▇█"


def describe(result: Result) -> str:
    """For the terminal."""
    return str(summarize(result))


def summarize(result: Result) -> Summary:
    match result:
        case Solution():
            return Summary(_solution_facts(result), [*_path(result), *_by_state(result)])
        case Simulation():
            return Summary(_simulation_facts(result), [_spreads(result)])
        case Sweep():
            return Summary(tables=[_swept(result)])
        case Density():
            return Summary(_density_facts(result), [_moments(result)])


def _solution_facts(solution: Solution) -> list[tuple[str, str]]:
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
    return rows + [("note", note) for note in solution.notes]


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


def _path(solution: Solution) -> Iterator[Table]:
    """The path at a few of its times, with the controls kept in view."""
    t = solution.t
    if not len(t) or not solution.trajectory:
        return
    # The mean of an enum's numbers says nothing.
    known = [name for name in solution.trajectory if not (solution.sd and name in solution.labels)]
    if not known:
        return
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
    hidden = sum(values[0].size for values in solution.trajectory.values()) - len(shown)
    yield Table(cells, _more(hidden))


def _by_state(solution: Solution) -> Iterator[Table]:
    """The policy and the value at the first time."""
    if not solution.table or not solution.states:
        return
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
    yield Table(cells, _more(len(rows) - _STATES, " states", "--out NAME.table.csv"))


def _more(count: int, what: str = "", flag: str = "--out") -> str:
    return f"{count:,} more{what}; {flag} writes them all" if count > 0 else ""


def _column(values: ArrayLike, error: float) -> list[str]:
    """Rounded to four digits of the largest entry, or to two of the error."""
    largest = np.max(np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
    place = 3 - math.floor(math.log10(largest or 1))
    place = min(place, 1 - math.floor(math.log10(error))) if 0 < error < math.inf else place
    return ["" if math.isnan(x) else f"{round(x, place) + 0.0:.6g}" for x in np.ravel(values).tolist()]


def _simulation_facts(found: Simulation) -> list[tuple[str, str]]:
    rows = [
        ("control", found.control),
        ("runs", f"{found.runs:,}, from t = {found.t[0]:g} to {found.t[-1]:g}"),
    ]
    if found.terms:
        rows.append(("cost", measured(found.cost, found.error)))
    for k, (label, value) in enumerate(list(found.terms.items())[:_ROWS] if len(found.terms) > 1 else ()):
        rows.append(("" if k else "terms", f"{label} = {measured(value, found.term_errors[label])}"))
    if found.quantiles and found.runs > 1:
        counts, edges = found.histogram
        bars = "".join(_BARS[math.ceil(8 * count / counts.max())] for count in counts)
        rows.append(("quantiles", ", ".join(f"{level:.0%}: {q:.4g}" for level, q in found.quantiles.items())))
        rows.append(("histogram", f"{edges[0]:.4g} {bars} {edges[-1]:.4g}"))
    if found.violation_fraction:
        rows.append(("violations", f"{100 * found.violation_fraction:.3g}% of the runs break a constraint"))
    rows += [("miss", f"{miss:.3g} from '{target}'") for target, miss in found.misses.items()]
    figures = (
        f"{name}={value:{'d' if isinstance(value, int) else '.3g'}}"
        for name, value in found.diagnostics.items()
    )
    rows += [("details", ", ".join(figures)), ("seed", str(found.seed or ""))]
    return rows + [("note", note) for note in found.notes]


def _spreads(found: Simulation) -> Table:
    """A few states and controls, at a few times."""
    rows = _evenly(len(found.t), _ROWS)
    columns = [["t", *(f"{t:.4g}" for t in found.t[rows])]]
    for wanted, most in ((True, _SPREADS - 1), (False, _SPREADS)):
        names = [name for name in found.trajectory if (name in found.states) == wanted]
        means, sds = (
            [e for n in names for e in elements(n, v[n][rows])] for v in (found.trajectory, found.sd)
        )
        for (label, mean), (_, sd) in itertools.islice(zip(means, sds, strict=True), most + 1 - len(columns)):
            cells = (f"{m:.4g}" + (f" ({s:.2g})" if sd.any() else "") for m, s in zip(mean, sd, strict=True))
            columns.append([f"{label} (sd)" if sd.any() else label, *cells])
    hidden = sum(values[0].size for values in found.trajectory.values()) + 1 - len(columns)
    return Table(columns, _more(hidden))


def _evenly(length: int, count: int) -> list[int]:
    return sorted({round(row) for row in np.linspace(0, length - 1, count).tolist()})


def _swept(sweep: Sweep) -> Table:
    def cell(name: str, value: str | float) -> str:
        if isinstance(value, str):
            return value
        return "" if math.isnan(value) else f"{value + 0.0:.{2 if name == 'error' else 7}g}"

    columns = [item for item in sweep.columns().items() if item[0] != "message"]
    cells = [[name, *(cell(name, value) for value in values)] for name, values in columns[:_SWEEP_COLUMNS]]
    return Table(cells, _more(len(columns) - _SWEEP_COLUMNS, " columns"), narrowest=0)


def _density_facts(density: Density) -> list[tuple[str, str]]:
    box = ", ".join(f"{name} from {axis[0]:.4g} to {axis[-1]:.4g}" for name, axis in density.axes.items())
    return [
        ("values", KINDS[density.kind]),
        ("grid", f"{' × '.join(map(str, density.values.shape[1:]))} points; {box}"),
        ("error", f"{density.error:.2g} of the whole, at t = {density.t[0 if density.backward else -1]:g}"),
    ]


def _moments(density: Density) -> Table:
    t = density.t
    columns = {"t": t} if density.mass is None else {"t": t, "mass": density.mass}
    extent = min(np.ptp(axis) for axis in density.axes.values())
    for label, figures in (("mean", density.mean), ("sd", density.sd), ("peak at", density.mode)):
        if figures is not None:
            rounded = np.round(figures.T, 6 - math.ceil(math.log10(extent))) + 0.0
            columns |= {f"{label} {name}": row for name, row in zip(density.axes, rounded, strict=True)}
    columns["peak"] = density.values.reshape(len(t), -1).max(axis=1)
    rows = _evenly(len(t), _DENSITY_ROWS)
    return Table([[name, *(f"{x:.4g}" for x in column[rows])] for name, column in columns.items()])
