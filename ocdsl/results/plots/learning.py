"""Learning curves: of a controller over its iterations, or of many runs of a tabular learner."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.plots.canvas import Panel, usual_range, whole_numbers
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curves(solution: Solution) -> list[Panel]:
    if not (curves := solution.diagnostics.get("learning")):
        return []
    if "checkpoint" not in curves:
        mean = "mean reward" if solution.maximize else "mean cost"
        return [
            partial(_iterations, curves, {"cost": mean, "objective": "estimated optimum"}),
            partial(_iterations, curves, {"ess_fraction": "effective fraction", "tempering": "tempering β"}),
        ]
    unit, paid = "episode" if "episode" in curves else "step", "reward" if solution.maximize else "cost"
    return [
        partial(_runs, curves, unit, "length", "steps an episode"),
        partial(_runs, curves, unit, "cost", f"{paid} an episode"),
        partial(_judged, curves, solution.diagnostics["optimum"]),
    ]


def _iterations(curves: Mapping[str, Array], labels: Mapping[str, str], axes: "Axes") -> None:
    for name, label in labels.items():
        axes.plot(np.arange(len(curves[name])) + 1, curves[name], label=label, linewidth=1)
    # One batch with a runaway path must not flatten the rest.
    ends = [end for name in labels for end in usual_range(curves[name])]
    margin = 0.05 * np.ptp(ends) or 1
    axes.set(xlabel="iteration", ylim=(min(ends) - margin, max(ends) + margin))
    whole_numbers(axes.xaxis)
    axes.legend()


def _runs(curves: Mapping[str, Array], along: str, name: str, label: str, axes: "Axes") -> None:
    """Means over the runs, in a band that holds 80% of them. A run with no finite figure is left out."""
    values = np.where(np.isfinite(curves[name]), curves[name], np.nan)
    if (some := ~np.isnan(values).all(axis=0)).any():
        x, values = curves[along][some], values[:, some]
        axes.plot(x, np.nanmean(values, axis=0), linewidth=1, marker="." if len(x) <= 20 else "")
        axes.fill_between(x, *np.nanquantile(values, (0.1, 0.9), axis=0), alpha=0.18, linewidth=0)
    axes.set(xlabel="episode" if "episode" in curves else "step", ylabel=label)


def _judged(curves: Mapping[str, Array], optimum: float, axes: "Axes") -> None:
    _runs(curves, "checkpoint", "objective", "policy's exact value", axes)
    axes.axhline(optimum, color="0.4", linestyle=":", label="optimum")
    axes.legend()
