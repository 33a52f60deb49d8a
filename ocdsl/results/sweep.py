"""The answers for several values of some params, as a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.errors import suggestion
from ocdsl.model.expr import Array
from ocdsl.results import files
from ocdsl.results.report import Contents, Reported
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".csv", ".json")


@dataclass(frozen=True, eq=False)
class Row:
    params: Mapping[str, Array]
    status: str  # "solved", a SolveError's, or "refused" if these params make a mistake of the problem
    method: str
    solution: Solution | None = None
    message: str = ""  # why there is none

    def to_dict(self) -> dict[str, Any]:
        figures = {"seed": None, "objective": None, "error": None}
        empty: dict[str, Any] = figures | {
            key: {} for key in ("terms", "variables", "control", "control_error")
        }
        found = {key: getattr(self.solution, key, nothing) for key, nothing in empty.items()}
        named = {"params": self.params, "status": self.status, "method": self.method}
        content: dict[str, Any] = files.plain(named | found | {"message": self.message})
        return content

    def figures(self) -> dict[str, Any]:
        """By their columns' names. An enum's is its label."""
        if (solution := self.solution) is None:
            return {}
        found = {"objective": solution.objective, "error": solution.error}
        own = {
            f"error of {label}": error for label, error in solution.diagnostics.get("terms_error", {}).items()
        }
        for group in (solution.terms, solution.variables, solution.control, own if len(own) > 1 else {}):
            for name, value in scalars(group).items():
                found[f"({name})" if name in (*found, "status", "method", "message") else name] = value
        return found


def scalars(group: Mapping[str, Any]) -> dict[str, Any]:
    parts = (files.elements(name, np.asarray(value)[None]) for name, value in group.items())
    return {
        name: (str if value.dtype.kind == "U" else float)(value[0]) for part in parts for name, value in part
    }


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Reported):
    """`sweep["objective"]` is a column, with NaN for a row that failed."""

    rows: Sequence[Row]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Array:
        columns = self.columns()
        if name not in columns:
            fix = suggestion(name, columns, f"it has {list(columns)}")
            raise KeyError(f"this sweep has no column '{name}'; {fix}")
        return np.array(columns[name])

    def __repr__(self) -> str:
        return f"<Sweep: {sum(row.solution is not None for row in self)} of {len(self)} rows solved>"

    def __str__(self) -> str:
        from ocdsl.results.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ocdsl.results.notebook import display

        return display(self)

    @property
    def solved(self) -> bool:
        """Whether every row is."""
        return all(row.solution is not None for row in self)

    def columns(self) -> dict[str, list[Any]]:
        """The params, the status, the objective, its terms, the variables and the first control."""
        words = {key: [getattr(row, key) for row in self] for key in ("status", "method", "message")}
        figures = _aligned([{"objective": math.nan, "error": math.nan} | row.figures() for row in self])
        params = _aligned([scalars(row.params) for row in self])
        params = {f"param {name}" if name in words | figures else name: v for name, v in params.items()}
        return params | {"status": words["status"], "method": words["method"]} | figures | words

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl sweep --json` prints."""
        status = next((row.status for row in self if row.solution is None), "solved")
        return {"status": status, "over": list(self.rows[0].params), "rows": [row.to_dict() for row in self]}

    def save(self, path: str | PathLike[str]) -> None:
        """Write `.csv` or `.json`."""
        target = files.destination(path, SUFFIXES)
        files.write_atomically(
            target, self._write_csv if target.suffix.lower() == ".csv" else self._write_json
        )

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Draw each figure against the last param, and write it to `path` if one is given."""
        from ocdsl.results.plots.sweeps import plot

        return plot(self, path)

    def contents(self) -> Contents:
        """What its report shows."""
        own, first = super().contents(), next((row.solution for row in self if row.solution), None)
        remarks = [f"Row {k} has no answer: {row.message}" for k, row in enumerate(self, 1) if row.message]
        remarks.append(
            f"The problem below has one value of {', '.join(self.rows[0].params)}; the rows have their own."
        )
        own = own._replace(summary=replace(own.summary, remarks=remarks))
        return own._replace(origin=first.origin, seed=first.seed) if first else own

    def _write_json(self, file: IO[bytes]) -> None:
        files.write_json(self.to_dict(), file)

    def _write_csv(self, file: IO[bytes]) -> None:
        columns = self.columns()
        lines = [list(columns), *zip(*columns.values(), strict=True)]
        files.write_table(file, [[_inert(cell) for cell in line] for line in lines])


def _aligned(rows: Sequence[Mapping[str, float]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, math.nan) for row in rows] for name in names}


def _inert(cell: str | float) -> str | float:
    """A spreadsheet would run a term such as `-final(x)` as a formula."""
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return "" if math.isnan(cell) else cell
