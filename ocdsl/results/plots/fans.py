"""A simulation as a picture."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from ocdsl.results.files import elements
from ocdsl.results.plots.canvas import MOST_LINES, MOST_PANELS, Group, Target, legend, side_by_side
from ocdsl.results.simulation import Simulation
from ocdsl.results.text import measured

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot(found: Simulation, path: Target) -> "Figure":
    """One panel a state or control, and one for the cost."""
    fans = [partial(_fan, found, name) for name in list(found.trajectory)[:MOST_PANELS]]
    costs = [partial(_costs, found)] if found.quantiles and found.runs > 1 else []
    title = [f"cost {measured(found.cost, found.error)}"] * bool(found.terms)
    title += [f"{100 * found.violation_fraction:.3g}% break a constraint"] * bool(found.violation_fraction)
    title += [f"median, 25–75% and 5–95% of {found.runs:,} runs"] * (found.runs > 1)
    return side_by_side(Group(fans, "time"), Group(costs)).made("; ".join(title), path)


def _costs(found: Simulation, axes: "Axes") -> None:
    axes.stairs(*found.histogram, fill=True, color="0.65")
    axes.axvline(found.cost, color="k", linewidth=1)
    axes.set(xlabel="a run's cost; the line is the objective", ylabel="runs")


def _fan(found: Simulation, name: str, axes: "Axes") -> None:
    count, is_state = found.trajectory[name][0].size, name in found.states
    fans, examples = (v[name].reshape(*v[name].shape[:2], count) for v in (found.fan, found.examples))
    labels = [label for label, _ in elements(name, found.trajectory[name])]
    stepped = found.discrete and not is_state
    style = "steps-post" if stepped else "default"
    medians = []
    for k in range(0, count, math.ceil(count / MOST_LINES) or 1):
        colour: Any = None if count > 1 else "C0" if is_state else "C3"
        (median,) = axes.plot(found.t, fans[:, 2, k], color=colour, label=labels[k], drawstyle=style)
        medians.append(median)
        colour = median.get_color()
        for low, high in ((0, 4), (1, 3)):
            band = (found.t, fans[:, low, k], fans[:, high, k])
            axes.fill_between(*band, color=colour, alpha=0.16, linewidth=0, step="post" if stepped else None)
        if count == 1 and found.runs > 1:  # they do not set the scale
            axes.autoscale_view()
            axes.set_ylim(axes.get_ylim())
            axes.plot(found.t, examples[:, :3, k], color="0.3", alpha=0.5, linewidth=0.5, drawstyle=style)
    axes.set_ylabel(name)
    axes.margins(x=0.01)
    legend(axes, medians)
