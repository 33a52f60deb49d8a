"""States, controls, costates and gains over time, with what the problem rules out."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import elements
from ocdsl.results.plots.canvas import MOST_LINES, MOST_PANELS, Panel, legend, whole_numbers
from ocdsl.results.policies import AffineFeedback
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKED = 40  # steps that are drawn as points
_MOST_BANDS = 4


def over_time(solution: Solution) -> list[Panel]:
    # The mean of an enum's numbers says nothing.
    names = [name for name in solution.trajectory if not (solution.sd and name in solution.labels)]
    panels: list[Panel] = [partial(_quantity, solution, name) for name in names]
    if _has_gains(solution):
        panels.append(partial(_gains, solution))
    return panels[:MOST_PANELS] if len(solution.t) else []


def costates(solution: Solution) -> list[Panel]:
    names = list(solution.costate) if len(solution.t) and len(solution.costate) <= MOST_PANELS / 3 else []
    return [partial(_costate, solution, name) for name in names]


def bounds(solution: Solution, name: str) -> Array:
    """The lower ends and the upper ends, each flat."""
    known = solution.origin.get("sets", {}).get(name, {}).get("bounds", [-np.inf, np.inf])
    count = solution.trajectory[name][0].size
    return np.broadcast_to(np.reshape(known, (2, -1)), (2, count))


def is_a(solution: Solution, name: str, kind: str) -> bool:
    """Whether its set is "real" or "periodic"."""
    return bool(solution.origin.get("sets", {}).get(name, {}).get(kind, kind == "real"))


def enum_labels(solution: Solution, element: str) -> Sequence[str]:
    return solution.labels.get(element.partition("[")[0], ())


def held_at(solution: Solution, time: float | None, values: Mapping[str, float]) -> str:
    """The title of a cut through the states."""
    items = [] if time is None else [f"t = {time:g}"]
    for element, value in values.items():
        names = enum_labels(solution, element)
        items.append(f"{element} = {names[round(value) - 1] if names else format(value, '.3g')}")
    return ", ".join([*items[:4], "…"] if len(items) > 4 else items)


def unwrapped(solution: Solution, name: str, values: Array) -> Array:
    """With a gap where a periodic state leaves by one end and enters by the other."""
    if not is_a(solution, name, "periodic"):
        return values
    jumps = (
        abs(np.diff(values, axis=0, prepend=values[:1])) > np.ptp(bounds(solution, name), axis=0).min() / 2
    )
    return np.where(jumps, np.nan, values)


def _lines(
    axes: "Axes", solution: Solution, t: Array, named: Mapping[str, Array], colour: str, **style: Any
) -> dict[str, Any]:
    labels = list(named)[:: math.ceil(len(named) / MOST_LINES) or 1]
    marker = "." if solution.discrete and len(t) <= _MOST_MARKED else ""
    style = {"color": colour if len(named) == 1 else None, "marker": marker} | style
    drawn = {label: axes.plot(t, named[label], label=label, **style)[0] for label in labels}
    legend(axes, list(drawn.values()))
    for switch in solution.diagnostics.get("switch_times", ())[:MOST_LINES]:
        axes.axvline(switch, color="0.55", linestyle=":", linewidth=0.9, label="switch")
    if solution.discrete:
        whole_numbers(axes.xaxis)
    axes.margins(x=0.01)
    return drawn


def _level_if_flat(axes: "Axes") -> None:
    """The rounding in a constant is not to fill the panel."""
    low, high = axes.get_ylim()
    if high - low < 1e-5 * max(abs(low), abs(high)):
        axes.set_ylim(low - 0.1 * abs(low), high + 0.1 * abs(high))


def _quantity(solution: Solution, name: str, axes: "Axes") -> None:
    t, is_state = solution.t, name in solution.states
    fanned = name in solution.sketch.get("paths", ())
    if fanned:
        _fan(axes, solution, name)
    means = dict(elements(name, unwrapped(solution, name, solution.trajectory[name])))
    steps = "steps-post" if solution.discrete and not is_state else "default"
    drawn = _lines(
        axes, solution, t, means, "crimson" if fanned else "C0" if is_state else "C3", drawstyle=steps
    )
    spread = name in solution.sd and solution.sd[name].any() and not fanned and len(means) <= _MOST_BANDS
    for label, sd in elements(name, solution.sd[name]) if spread else ():
        band = means[label] - sd, means[label] + sd
        axes.fill_between(t, *band, color=drawn[label].get_color(), alpha=0.18, linewidth=0)
    for seen in solution.origin.get("readings", ()):
        if seen["name"] == name:
            axes.plot(seen["t"], seen["values"], "o", color="k", mfc="white", markersize=5, label="reading")
    _level_if_flat(axes)
    if is_a(solution, name, "real"):
        _limits(axes, solution, name)
    elif not (solution.trajectory[name] % 1 > 0).any():
        whole_numbers(axes.yaxis, solution.labels.get(name, ()))
    noisy = not fanned and any(sd.any() for sd in solution.sd.values())
    axes.set_ylabel(f"{name}\n(mean ± sd)" if spread else f"{name}\n(mean)" if noisy else name)


def _fan(axes: "Axes", solution: Solution, name: str) -> None:
    """Sampled paths in the colours of their weights, the heavier on top. One with no weight is grey."""
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection

    t, actions = solution.sketch["t"], solution.sketch["actions"]
    order, least = np.argsort(-actions), actions.min()
    weights = np.ma.array(np.exp((least if least < np.inf else 0) - actions), mask=np.isinf(actions))
    paths = unwrapped(solution, name, solution.sketch["paths"][name])
    fan = LineCollection(
        [np.column_stack([t, paths[:, k]]) for k in order],
        array=weights[order],
        cmap=colormaps["viridis_r"].with_extremes(bad="0.8"),
        clim=(0, 1),
        linewidths=0.6,
        alpha=0.8,
        label="sampled paths",
    )
    axes.add_collection(fan, autolim=False)
    counted = paths[:, np.isfinite(actions)]
    if len(counted := counted[np.isfinite(counted)]):
        axes.update_datalim([(t[0], end) for end in np.quantile(counted, (0.001, 0.999))])
    if name == next(iter(solution.sketch["paths"])):
        axes.figure.colorbar(fan, ax=axes, label="path weight", aspect=25)


def _limits(axes: "Axes", solution: Solution, name: str) -> None:
    """Bounds that the path comes near, and the values that a constraint rules out."""
    walls = [wall for wall in solution.origin.get("walls", ()) if wall["name"] == name]
    low, high = axes.get_ylim()
    ends = np.unique(bounds(solution, name))
    near = ends[abs(ends - (low + high) / 2) < high - low]
    for end in near if len(near) <= 4 and not is_a(solution, name, "periodic") else ():
        axes.axhline(end, color="0.35", linestyle="--", linewidth=0.8, zorder=1, label="bound")
        low, high = min(low, end - 0.06 * (high - low)), max(high, end + 0.06 * (high - low))
    for wall in walls:
        values = np.where(wall["barred"], wall["values"], np.nan)
        if wall["time"] is None:
            axes.fill_betweenx(
                values, *solution.t[[0, -1]], color="0.88", linewidth=0, zorder=0, label="barred"
            )
        else:
            style: dict[str, Any] = {"color": "0.15", "linewidth": 3.5, "solid_capstyle": "butt"}
            axes.plot(np.full(len(values), wall["time"]), values, label="wall", **style)
            edges = wall["values"][1:][np.diff(wall["barred"])]
            low, high = (
                min(low, edges.min() - 0.1 * (high - low)),
                max(high, edges.max() + 0.1 * (high - low)),
            )
    axes.set_ylim(low, high)


def _costate(solution: Solution, name: str, axes: "Axes") -> None:
    values = solution.costate[name]
    # One that moves the objective by less than rounding is zero, and its noise is not to fill the panel.
    if 0 < abs(values).max() * abs(solution.trajectory[name]).max() < 1e-14 * abs(solution.objective):
        values = np.zeros_like(values)
    _lines(axes, solution, solution.t, dict(elements(name, values)), "C2")
    _level_if_flat(axes)
    axes.set_ylabel(f"costate of {name}" if len(name) < 5 else f"costate of\n{name}")


def flat(solution: Solution, *, states: bool) -> dict[str, Array]:
    """Each element of the states, or of the controls, along the path."""
    chosen = [name for name in solution.trajectory if (name in solution.states) == states]
    return dict(part for name in chosen for part in elements(name, solution.trajectory[name]))


def _has_gains(solution: Solution) -> bool:
    if not isinstance(solution.feedback, AffineFeedback):
        return False
    count = len(flat(solution, states=True)) * len(flat(solution, states=False))
    return 0 < count <= MOST_LINES and len(solution.t) > 1


def _gains(solution: Solution, axes: "Axes") -> None:
    states, controls = (list(flat(solution, states=wanted)) for wanted in (True, False))
    t = solution.t[:-1] if solution.discrete else solution.t
    u = solution.policy(t[:, None], np.eye(len(states) + 1, len(states)))
    gains = {
        f"∂{control}/∂{state}": u[:, i, j] - u[:, -1, j]
        for j, control in enumerate(controls)
        for i, state in enumerate(states)
    }
    _lines(axes, solution, t, gains, "C4")
    _level_if_flat(axes)
    axes.set_ylabel("gain" if len(gains) > 1 else f"gain {next(iter(gains))}")


def variables(solution: Solution) -> list[Panel]:
    """Those that are arrays, such as a schedule; or all, if there is no path to show."""
    shown = [
        name for name, value in solution.variables.items() if np.size(value) > 1 or not solution.trajectory
    ]
    return [partial(_entries, name, np.atleast_1d(solution.variables[name])) for name in shown[:_MOST_BANDS]]


def _entries(name: str, values: Array, axes: "Axes") -> None:
    """Along its longest axis."""
    lines = np.moveaxis(values, int(np.argmax(values.shape)), 0).reshape(max(values.shape), -1)
    marker = "o" if len(lines) <= _MOST_MARKED else ""
    axes.plot(
        np.arange(len(lines)) + 1, lines[:, :MOST_LINES], drawstyle="steps-mid", marker=marker, markersize=3
    )
    whole_numbers(axes.xaxis)
    axes.set(xlabel="entry", ylabel=name)


def in_the_plane(solution: Solution) -> list[Panel]:
    """The rows of the first state, if they are points in a plane; or else the first two elements."""
    if (
        not solution.states
        or len(solution.t) < 3
        or not all(is_a(solution, x, "real") for x in solution.states)
    ):
        return []
    paths = solution.sketch.get("run", solution.trajectory)
    title = "one run" if "run" in solution.sketch else "the mean" if solution.sd else ""
    first = paths[solution.states[0]]
    if first.ndim == 3 and first.shape[2] in (2, 3):
        return [partial(_rows, solution.states[0], first, title)]
    lines = [
        (label, line)
        for name in solution.states
        for label, line in elements(name, unwrapped(solution, name, paths[name]))
    ]
    return [partial(_portrait, dict(lines[:2]), title)] if 2 <= len(lines) <= 6 else []


def _rows(name: str, places: Array, title: str, axes: "Axes") -> None:
    for path in places.swapaxes(0, 1)[:MOST_LINES]:
        _from_start_to_end(axes, path[:, 0], path[:, 1], linewidth=1)
    axes.set(xlabel=f"{name}[·, 1]", ylabel=f"{name}[·, 2]", title=title)
    axes.set_aspect("equal", adjustable="datalim")


def _portrait(lines: Mapping[str, Array], title: str, axes: "Axes") -> None:
    _from_start_to_end(axes, *lines.values(), linewidth=1.5)
    axes.set(**dict(zip(("xlabel", "ylabel"), lines, strict=True)), title=title)
    axes.locator_params(nbins=6)


def _from_start_to_end(axes: "Axes", x: Array, y: Array, *, linewidth: float) -> None:
    colour = axes.plot(x, y, linewidth=linewidth)[0].get_color()
    (start,) = axes.plot(x[0], y[0], "o", color=colour, mfc="white", label="start")
    (end,) = axes.plot(x[-1], y[-1], "o", color=colour, label="end")
    if not axes.get_legend():
        legend(axes, [start, end])
