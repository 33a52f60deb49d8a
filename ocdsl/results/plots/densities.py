"""A density, or a solution of the backward equation."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.density import KINDS, Density
from ocdsl.results.plots.canvas import Group, Target, heat, legend, side_by_side

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot(density: Density, path: Target) -> "Figure":
    values, order = density.values, np.arange(len(density.t))[:: -1 if density.backward else 1]
    for axis in list(density.axes.values())[:1:-1]:
        values = np.asarray(values[..., len(axis) // 2] if density.backward else np.trapezoid(values, axis))
    rows = order[np.linspace(0, len(order) - 1, 5).round().astype(int)[1:]]  # the first may be a spike
    shown = [(f"t = {density.t[row]:g}", values[row]) for row in rows]
    if len(density.axes) == 1:
        groups = [Group([partial(_history, density)]), Group([partial(_curves, density, shown)])]
    else:
        groups = [Group([partial(_snapshot, density, *shown[k]) for k in (0, 2, 1, 3)])]
    return side_by_side(*groups).made(KINDS[density.kind], path)


def _history(density: Density, axes: "Axes") -> None:
    ((name, x),) = density.axes.items()
    heat(axes, density.t, x, density.values, "")
    axes.set(xlabel="time", ylabel=name)


def _curves(density: Density, shown: list[tuple[str, Array]], axes: "Axes") -> None:
    ((name, x),) = density.axes.items()
    legend(axes, [axes.plot(x, values, label=label)[0] for label, values in shown])
    axes.set_xlabel(name)
    axes.margins(x=0, y=0.15)


def _snapshot(density: Density, label: str, values: Array, axes: "Axes") -> None:
    (across, x), (up, y), *_ = density.axes.items()
    axes.pcolormesh(x, y, values.T, rasterized=True)
    axes.set(title=label, xlabel=across, ylabel=up)
