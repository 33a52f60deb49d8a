"""What many runs of a closed loop come to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import destination, elements, plain, write_atomically, write_json, write_table
from ocdsl.results.report import Reported

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)  # of the quantiles
_BINS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Reported):
    """Figures are in the user's sign, and over the runs that keep to the constraints, if any do.

    Mappings are by the user's names. Arrays along the path have time first and the quantity's shape last.
    """

    cost: float  # the objective; NaN if there is none
    error: float  # one standard error and the time step's bias together
    terms: Mapping[str, float]
    term_errors: Mapping[str, float]
    costs: Array  # of each run; infinite for one that is left out
    violation_fraction: float
    misses: Mapping[str, float]  # the root mean square distance to each exact target, by its text
    t: Array
    trajectory: Mapping[str, Array]  # means; a stopped run stays where it is, with no control
    sd: Mapping[str, Array]
    fan: Mapping[str, Array]  # by time and by each of LEVELS, from the first few thousand runs
    examples: Mapping[str, Array]  # by time and run
    runs: int
    states: tuple[str, ...]
    discrete: bool
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    control: str = ""  # what closed the loop
    seed: int | None = None

    def __repr__(self) -> str:
        return f"<Simulation of {self.runs} runs: cost {self.cost:.9g} ± {self.error:.2g}>"

    def __str__(self) -> str:
        from ocdsl.results.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ocdsl.results.notebook import display

        return display(self)

    @property
    def figures(self) -> dict[str, float]:
        """For the diagnostics of the solution whose policy this ran."""
        figures = {"policy_cost": self.cost, "policy_cost_error": self.error}
        missed = {"target_miss": math.hypot(*self.misses.values())} if self.misses else {}
        return figures | {"violation_fraction": self.violation_fraction} | missed

    @property
    def quantiles(self) -> dict[float, float]:
        """Of the runs' costs, at each of LEVELS."""
        costs = self.costs[np.isfinite(self.costs)]
        return dict(zip(LEVELS, np.quantile(costs, LEVELS).tolist(), strict=True)) if len(costs) else {}

    @property
    def histogram(self) -> tuple[Array, Array]:
        """Of the runs' costs: the counts, and the edges of their bins."""
        costs = self.costs[np.isfinite(self.costs)]
        bins = min(_BINS, math.ceil(math.sqrt(len(costs) or 1)))
        least, greatest = (costs.min(), costs.max()) if len(costs) else (0, 0)
        room = 1e-9 * (abs(greatest) or 1)
        return np.histogram(costs, bins, (least - room, greatest + room))

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl simulate --json` prints."""
        keys = "control seed runs cost error terms term_errors violation_fraction misses quantiles t"
        content = {"status": "simulated"} | {key: getattr(self, key) for key in keys.split()}
        content |= {"histogram": dict(zip(("counts", "edges"), self.histogram, strict=True))}
        result: dict[str, Any] = plain(
            content | {key: getattr(self, key) for key in ("trajectory", "sd", "fan", "diagnostics", "notes")}
        )
        return result

    def save(self, path: str | PathLike[str]) -> None:
        """Write `.json`, `.csv` (the paths' means, sds and quantiles), or `.npz` (each run's cost too)."""
        writers = {".json": self._write_json, ".csv": self._write_csv, ".npz": self._write_npz}
        target = destination(path, writers)
        write_atomically(target, writers[target.suffix.lower()])

    def _write_json(self, file: IO[bytes]) -> None:
        write_json(self.to_dict(), file)

    def _write_csv(self, file: IO[bytes]) -> None:
        columns = [("t", self.t)]
        for name, mean in self.trajectory.items():
            groups = {"{}": mean, "sd({})": self.sd[name]}
            groups |= {f"q{100 * level:02.0f}({{}})": self.fan[name][:, k] for k, level in enumerate(LEVELS)}
            columns += [(p.format(label), c) for p, v in groups.items() for label, c in elements(name, v)]
        labels, values = zip(*columns, strict=True)
        write_table(file, [labels, *np.column_stack(values).tolist()])

    def _write_npz(self, file: IO[bytes]) -> None:
        keys = ("cost", "error", "violation_fraction", "costs", "t")
        arrays = {key: getattr(self, key) for key in keys} | {"levels": LEVELS}
        for group in ("trajectory", "sd", "fan", "examples"):
            arrays |= {f"{group}/{name}": values for name, values in getattr(self, group).items()}
        np.savez_compressed(file, allow_pickle=False, **arrays)

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw a fan for each state and control, and the cost's histogram."""
        from ocdsl.results.plots.fans import plot

        return plot(self, path)
