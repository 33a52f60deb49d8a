"""Figures: their style, their layout in columns of panels, and their files."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import destination, write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
MOST_PANELS, MOST_LINES, MOST_LABELS = 24, 50, 8
Panel = Callable[["Axes"], None]
Target = str | PathLike[str] | None

_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "font.size": 9,
    "legend.fontsize": "small",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    # A label is a file's text, in which `$` starts no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
_COLUMN, _STRIP, _SQUARE, _TALLEST = 4.2, 1.3, 2.8, 4  # inches


class Picture(NamedTuple):
    size: tuple[float, float]
    draw: Callable[["Figure"], None]

    def made(self, title: str, path: Target) -> "Figure":
        """Written to `path`. Without one it is to be shown, and so it is pyplot's."""
        import matplotlib.figure

        target = None if path is None else destination(path, SUFFIXES)
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            if target is None:
                from matplotlib import pyplot

                figure = pyplot.figure(figsize=self.size, layout="constrained")
            else:
                figure = matplotlib.figure.Figure(figsize=self.size, layout="constrained")
            self.draw(figure)
            if title:
                figure.suptitle(title)
            if target is not None:
                write_atomically(target, partial(figure.savefig, format=target.suffix[1:].lower(), dpi=150))
        return figure


class Group(NamedTuple):
    """Panels that belong together. Those with a shared axis are low strips, and the others are squares."""

    panels: Sequence[Panel]
    shared: str = ""  # the label of that axis

    @property
    def columns(self) -> int:
        most = 6 if self.shared else 3 if len(self.panels) == 3 else 2
        return min(3, math.ceil(len(self.panels) / most))

    @property
    def rows(self) -> int:
        return math.ceil(len(self.panels) / self.columns)

    @property
    def height(self) -> float:
        return self.rows * _STRIP + 0.7 if self.shared else self.rows * (2 if self.rows > 2 else _SQUARE)


def side_by_side(*groups: Group) -> Picture:
    shown = [group for group in groups if group.panels]
    widths = [group.columns for group in shown]

    def draw(figure: "Figure") -> None:
        layout = figure.add_gridspec(1, len(shown) or 1, width_ratios=widths or None)
        for k, group in enumerate(shown):
            _fill(figure.add_subfigure(layout[k]), group, height)

    height = max([_TALLEST, *(group.height for group in shown)])
    return Picture((max(6, _COLUMN * sum(widths)), height), draw)


def _fill(part: Any, group: Group, height: float) -> None:
    if (spare := height - group.rows * _TALLEST) > 1:
        part = part.add_subfigure(part.add_gridspec(3, height_ratios=[spare, 2 * (height - spare), spare])[1])
    layout, first = part.add_gridspec(group.rows, group.columns), None
    for k, panel in enumerate(group.panels):
        column, row = divmod(k, group.rows)
        axes = part.add_subplot(layout[row, column], sharex=first if group.shared else None)
        first = first or axes
        panel(axes)
        if row == group.rows - 1 or k == len(group.panels) - 1:
            axes.set_xlabel(group.shared or axes.get_xlabel())
        elif group.shared:
            axes.tick_params(labelbottom=False)
    part.align_ylabels()


def legend(axes: "Axes", lines: Sequence[Any]) -> None:
    """For a few lines. They are listed, since matplotlib would leave out a name that starts with `_`."""
    if 1 < len(lines) <= MOST_LABELS:
        axes.legend(lines, [line.get_label() for line in lines], ncols=min(4, len(lines)), columnspacing=1)


def whole_numbers(axis: Any, labels: Sequence[str] = ()) -> None:
    """Ticks at whole numbers, or an enum's labels at 1, 2, …"""
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    axis.set_major_locator(
        MaxNLocator(12 if labels else "auto", steps=[1, 2, 5], integer=True, min_n_ticks=1)
    )
    if labels:
        names = dict(enumerate(labels, 1))
        axis.set_major_formatter(FuncFormatter(lambda value, _: names.get(value, "")))


def usual_range(values: Array) -> tuple[float, float]:
    """Of the finite values, without the few that would flatten the rest."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0, 1
    low, high = np.quantile(values, (0.05, 0.95))
    usual = values[abs(values - (low + high) / 2) <= 2 * (high - low)] if high > low else values
    return float(usual.min()), float(usual.max())


def heat(axes: "Axes", x: Array, y: Array, values: Array, label: str, *, signed: bool = False) -> None:
    """`values` are by x and y. A signed quantity that takes both signs is white at zero."""
    (low, high), colours = usual_range(values), "viridis"
    if signed and low < 0 < high:
        low, high, colours = -max(-low, high), max(-low, high), "RdBu_r"
    known = np.ma.masked_invalid(values.T)
    mesh = axes.pcolormesh(x, y, known, shading="nearest", cmap=colours, vmin=low, vmax=high, rasterized=True)
    beyond = ("neither", "min", "max", "both")[bool((known < low).any()) + 2 * bool((known > high).any())]
    axes.figure.colorbar(mesh, ax=axes, label=label, extend=beyond)


def choices(axes: "Axes", x: Array, y: Array, values: Array, label: str, names: Sequence[str] = ()) -> None:
    """A map of a control that may take only a few values, each in a colour of its own."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    values = np.round(values, 12 - math.ceil(math.log10(np.abs(usual_range(values)).max() or 1))) + 0.0
    taken = np.unique(values[np.isfinite(values)])
    if not 0 < len(taken) <= (20 if names else MOST_LABELS):
        heat(axes, x, y, values, label, signed=True)
        return
    palette = colormaps["Set2" if len(taken) <= MOST_LABELS else "tab20"](np.arange(len(taken)))
    numbers = np.ma.array(np.searchsorted(taken, values), mask=~np.isfinite(values)).T
    limits: dict[str, Any] = {"vmin": -0.5, "vmax": len(taken) - 0.5, "cmap": ListedColormap(palette)}
    mesh = axes.pcolormesh(x, y, numbers, shading="nearest", rasterized=True, **limits)
    shown = [names[int(value) - 1] if names else f"{value:.4g}" for value in taken]
    axes.figure.colorbar(mesh, ax=axes, label=label).set_ticks(range(len(taken)), labels=shown)


def trail(axes: "Axes", x: Array, y: Array) -> None:
    """The path over a map, in any colours. It does not widen the map."""
    from matplotlib.patheffects import withStroke

    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    style: dict[str, Any] = {"color": "white", "path_effects": [withStroke(linewidth=2.6, foreground="0.1")]}
    axes.plot(x, y, linewidth=1.3, label="path", **style)
    axes.plot(x[:1], y[:1], "o", markersize=4.5, label="start", **style)
