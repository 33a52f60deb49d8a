"""Joints and agents on the move."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ocdsl.derive.structure import cost
from ocdsl.model.expr import Array
from ocdsl.model.flat import unflatten
from ocdsl.model.model import Model
from ocdsl.results.plots.canvas import Picture
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BANDS, _MOST_JOINTS, _MOST_LINES, _MOST_CELLS = 12, 40, 100, 2500
_TARGET: dict[str, Any] = {
    "marker": "*",
    "markersize": 15,
    "color": "crimson",
    "mec": "white",
    "ls": "",
    "zorder": 5,
}


def scene_of(solution: Solution) -> Picture | None:
    figures = solution.diagnostics
    if "chains" in figures:
        return Picture((10.5, 5), partial(_arms, solution))
    cast = _cast(solution)
    if cast is None or cast.places.shape[1] > 3:
        return None
    if cast.places.shape[1] == 1:
        return Picture((7, 4.5), partial(_line, solution, cast))
    gridded = "end_values" in figures and cast.places.shape[1] == 2
    return (
        Picture((7.4, 6.8), partial(_grid, solution, cast))
        if gridded
        else Picture((7, 5.5), partial(_space, solution, cast))
    )


class _Cast(NamedTuple):
    """The coordinates that say where each agent is."""

    places: np.typing.NDArray[np.intp]  # at (agent, coordinate), a position in the flat state
    labels: list[str]

    def of(self, by_state: Mapping[str, Array], solution: Solution) -> Array:
        """At (row, agent, coordinate)."""
        return _flat(by_state, solution)[:, self.places]


def _flat(by_state: Mapping[str, Array], solution: Solution) -> Array:
    rows = len(next(iter(by_state.values())))
    shapes = {name: (rows, solution.trajectory[name][0].size) for name in solution.states}
    return np.hstack(
        [np.reshape(by_state[n], s) if n in by_state else np.full(s, np.nan) for n, s in shapes.items()]
    )


def _cast(solution: Solution) -> _Cast | None:
    """Those that have targets, or all of a finite part's. None if the agents have unlike numbers of them."""
    figures, states = solution.diagnostics, solution.states
    ends = figures.get("targets") or figures.get("end_values")
    if not isinstance(ends, Mapping) or not states:
        return None
    shapes = [solution.trajectory[name].shape[1:] for name in states]
    if "part_of" in figures:
        owner = np.concatenate([np.ravel(figures["part_of"][name]) for name in states])
    else:
        owner = np.concatenate([np.indices(s)[0].ravel() if s else [-1 - k] for k, s in enumerate(shapes)])
    shown = np.flatnonzero(np.isfinite(_flat(ends, solution)).any(axis=0))
    counts = np.unique(owner[shown], return_counts=True)[1]
    if len(set(counts)) != 1:
        return None
    places = shown[np.argsort(owner[shown], kind="stable")].reshape(len(counts), -1)
    names = np.repeat(states, [np.prod(shape, dtype=int) for shape in shapes])[places[0]].tolist()
    labels = [f"{n}[·, {names[: k + 1].count(n)}]" if names.count(n) > 1 else n for k, n in enumerate(names)]
    return _Cast(places, labels)


def landmarks(model: Model, solution: Solution) -> dict[str, Any]:
    """The cells of a grid where the end cost differs for one walker alone, and for two together."""
    ends = solution.diagnostics.get("end_values")
    cast = _cast(solution) if ends else None
    if not ends or cast is None or cast.places.shape[1] != 2 or len(cast.places) < 2:
        return {}
    cells, start = cast.of(ends, solution)[:, 0], _flat(solution.trajectory, solution)[0]
    if len(cells := cells[np.isfinite(cells).all(axis=1)]) > _MOST_CELLS or len(start) > 200:
        return {}

    def paid(visitors: Sequence[int] | slice, elsewhere: Array) -> Array:
        x = np.tile(start, (len(cells), 1))
        x[:, cast.places] = elsewhere
        x[:, cast.places[visitors]] = cells[:, None]
        return model.at({model.time.symbol: solution.t[-1], **unflatten(model.x, x)})(cost(model).terminal)

    with np.errstate(invalid="ignore"):
        plain = int(np.argsort(paid(slice(None), cells[0]))[len(cells) // 2])
        nobody, first, second, both = (paid(list(who), cells[plain]) for who in ((), (0,), (1,), (0, 1)))
        changes = {"alone": first - nobody, "together": both - first - second + nobody}
        marked = {name: abs(change - np.median(change)) > 1e-9 for name, change in changes.items()}
    return {"landmarks": {name: cells[mask] for name, mask in marked.items() if 0 < mask.mean() < 0.5}}


def _stage(figure: "Figure", labels: Sequence[str], place: Any = 111) -> Any:
    axes: Any = figure.add_subplot(place, projection="3d" if len(labels) == 3 else None)
    axes.set(**dict(zip(("xlabel", "ylabel", "zlabel"), labels, strict=False)))
    return axes


def _legend(figure: "Figure") -> None:
    found = {
        label: line
        for axes in figure.axes
        for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(found.values(), found, loc="outside lower center", ncols=5)


def _arms(solution: Solution, figure: "Figure") -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    arms, t = solution.diagnostics["chains"], solution.t
    layout, clock = figure.add_gridspec(2, 5), ScalarMappable(Normalize(t[0], t[-1]), "viridis_r")
    axes = _stage(figure, "xyz"[: arms[0]["tip"].shape[1]], layout[:, :3])
    for arm in arms:
        for pose in arm["draws"]:
            axes.plot(*pose.T, color="0.75", linewidth=0.6, label="draws of the end pose")
        axes.plot(*arm["tip"].T, color="0.3", linestyle=":", linewidth=1, label="path of the tip")
        for time, pose in zip(arm["t"], arm["joints"], strict=True):
            style = {"marker": "o" if len(pose) <= _MOST_JOINTS else "", "markersize": 4, "mfc": "white"}
            axes.plot(*pose.T, color=clock.to_rgba(time), linewidth=2.4 if time == t[-1] else 1.6, **style)
        axes.plot(*arm["joints"][0, :1].T, "ks", markersize=7, label="base")
        if "target" in arm:
            axes.plot(*arm["target"][:, None], label="target", **_TARGET)
    axes.set_aspect("equal", adjustable="datalim")
    figure.colorbar(clock, ax=axes, label="time of the mean pose", shrink=0.7, aspect=30)
    controls = [name for name in solution.trajectory if name not in solution.states]
    for row, name in enumerate((solution.states[0], *controls[:1])):
        side, lines = _stage(figure, ("time", name), layout[row, 3:]), solution[name].reshape(len(t), -1)
        side.plot(t, lines[:, :: 1 + lines.shape[1] // _MOST_LINES], linewidth=1)
        side.margins(x=0)
    _legend(figure)


def _targets(solution: Solution, cast: _Cast) -> Array:
    if "targets" not in solution.diagnostics:
        return np.empty((0, cast.places.shape[1]))
    targets = cast.of(solution.diagnostics["targets"], solution).reshape(-1, cast.places.shape[1])
    return np.unique(targets[np.isfinite(targets).all(axis=1)], axis=0)


def _sampled(solution: Solution, cast: _Cast) -> Array | None:
    path = solution.diagnostics.get("sampled_path")
    return cast.of(path, solution) if path else None


def _line(solution: Solution, cast: _Cast, figure: "Figure") -> None:
    axes, t, sampled = _stage(figure, ("time", *cast.labels)), solution.t, _sampled(solution, cast)
    means = cast.of(solution.trajectory, solution)[..., 0].T
    for k, mean in enumerate(means):
        if sampled is not None:
            axes.plot(t, sampled[:, k, 0], color=f"C{k}", linewidth=0.8, label="one draw")
        if sampled is None and "marginals" in solution.diagnostics and len(means) <= _MOST_BANDS:
            goals = cast.of(solution.diagnostics["targets"], solution)[:, k, 0]
            for goal, chance in zip(goals, solution.diagnostics["marginals"][k], strict=False):
                style = {"color": f"C{k}", "linewidth": 9 * chance, "alpha": 0.25, "solid_capstyle": "butt"}
                axes.plot(t[[0, -1]], [mean[0], goal], label="chance of each target", **style)
        elif solution.sd and len(means) <= _MOST_BANDS:
            sd = cast.of(solution.sd, solution)[:, k, 0]
            axes.fill_between(t, mean - sd, mean + sd, color=f"C{k}", alpha=0.08, linewidth=0, label="± sd")
        axes.plot(t, mean, color=f"C{k}", linewidth=2 if len(means) <= _MOST_BANDS else 0.8, label="mean")
        axes.plot(t[0], mean[0], "o", color=f"C{k}", markersize=5)
    if len(targets := _targets(solution, cast)):
        axes.plot(np.full(len(targets), t[-1]), targets, label="target", **_TARGET)
    _legend(figure)


def _space(solution: Solution, cast: _Cast, figure: "Figure") -> None:
    axes, t, sampled = _stage(figure, cast.labels), solution.t, _sampled(solution, cast)
    marks = abs(t - np.linspace(t[0], t[-1], 9)[1:, None]).argmin(axis=1)
    for k, mean in enumerate(cast.of(solution.trajectory, solution).swapaxes(0, 1)):
        if sampled is not None:
            axes.plot(*sampled[:, k].T, color=f"C{k}", linewidth=0.8, label="one draw")
        axes.plot(*mean.T, color=f"C{k}", linewidth=2, label="mean path")
        axes.plot(*mean[marks].T, "o", color=f"C{k}", mfc="white", markersize=4, label="equal times")
        axes.plot(*mean[:1].T, "s", color=f"C{k}", label="start")
    if len(targets := _targets(solution, cast)):
        axes.plot(*targets.T, label="target", **_TARGET)
    axes.set_aspect("equal", adjustable="datalim")
    _legend(figure)


def _grid(solution: Solution, cast: _Cast, figure: "Figure") -> None:
    from matplotlib.ticker import MaxNLocator

    figures, axes = solution.diagnostics, _stage(figure, cast.labels)
    cells = cast.of(figures["end_values"], solution).swapaxes(0, 1)
    real = np.isfinite(cells).all(axis=2)
    (xs, column), (ys, row) = (np.unique(values, return_inverse=True) for values in cells[real].T)
    expected = np.zeros((len(ys), len(xs)))
    np.add.at(expected, (row, column), np.asarray(figures["end_marginals"])[:, : real.shape[1]][real])
    lines = 0.3 if expected.size <= _MOST_CELLS else 0
    mesh = axes.pcolormesh(
        xs, ys, expected, cmap="Greys", vmin=0, vmax=1.5 * expected.max(), ec="0.88", lw=lines
    )
    figure.colorbar(mesh, ax=axes, label="agents expected at the end", shrink=0.7, aspect=30)
    styles = {
        "alone": ("D", 7, "seagreen", "counts for one alone"),
        "together": ("*", 19, "crimson", "counts for a pair"),
    }
    for name, marked in figures.get("landmarks", {}).items():
        marker, size, colour, label = styles[name]
        axes.plot(*marked.T, marker, markersize=size, color=colour, mec="white", label=label)
    sampled = _sampled(solution, cast)
    paths = (cast.of(solution.trajectory, solution) if sampled is None else sampled).swapaxes(0, 1)
    for k, path in enumerate(paths):
        shifted = path + 0.18 * np.array([np.cos(2.4 * k), np.sin(2.4 * k)])  # so that none hides another
        axes.plot(
            *shifted.T, color=f"C{k}", linewidth=1.6, label="mean path" if sampled is None else "one draw"
        )
        axes.plot(*shifted[0], "o", color=f"C{k}", mfc="white", markersize=6, label="start")
        axes.plot(*shifted[-1], "o", color=f"C{k}", mec="white", markersize=7, label="end")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.set_aspect("equal")
    _legend(figure)
