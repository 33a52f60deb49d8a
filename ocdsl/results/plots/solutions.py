"""The default picture of a solution."""

from typing import TYPE_CHECKING

from ocdsl.results.plots.canvas import Group, Target, side_by_side
from ocdsl.results.plots.finite import over_finite_states
from ocdsl.results.plots.learning import learning_curves
from ocdsl.results.plots.maps import over_real_states
from ocdsl.results.plots.paths import costates, in_the_plane, over_time, variables
from ocdsl.results.plots.scenes import scene_of
from ocdsl.results.solution import Solution
from ocdsl.results.text import measured

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(solution: Solution, path: Target) -> "Figure":
    """A scene of the joints or agents if there is one; else the path, beside any maps and learning."""
    status = "" if solution.status == "solved" else f" ({solution.status})"
    title = f"{solution.method}: objective {measured(solution.objective, solution.error)}{status}"
    if scene := scene_of(solution):
        return scene.made(title, path)
    strips = [Group(panels(solution), "time") for panels in (over_time, costates)]
    curves = learning_curves(solution)
    maps = over_finite_states(solution) or over_real_states(solution) or variables(solution)
    if not maps and not curves and sum(group.columns for group in strips) <= 2:
        maps = in_the_plane(solution)
    return side_by_side(*strips, Group(maps), Group(curves)).made(title, path)
