"""The files that `load` reads."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from ocdsl.model.errors import suggestion
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import table

_Row = tuple[int, list[str]]
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class BadData(Exception):
    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.message, self.fix = message, fix


class DataFiles:
    """Each file is read once, so that a problem does not change when it is given other params."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._loaded: dict[tuple[str, str | None], Expr] = {}

    def __getstate__(self) -> tuple[Path, dict[tuple[str, str | None], Array]]:
        return self._folder, {key: Evaluator({})(loaded) for key, loaded in self._loaded.items()}

    def __setstate__(self, state: tuple[Path, dict[tuple[str, str | None], Array]]) -> None:
        self._folder, self._loaded = state[0], {key: table(values) for key, values in state[1].items()}

    def load(self, name: str, column: str | None) -> Expr:
        if (name, column) not in self._loaded:
            path = self._folder / name
            try:
                if not path.is_file():
                    raise BadData(f"there is no file '{name}'", "put it beside the problem file")
                values = _npy(path, column) if path.suffix.lower() == ".npy" else _csv(path, column)
            except (OSError, ValueError, TypeError, EOFError, csv.Error) as error:
                fix = "save it as CSV in UTF-8, or with numpy.save"
                raise BadData(f"cannot read '{name}': {error}", fix) from None
            if not values.size or np.isnan(values).any():
                raise BadData(f"'{name}' is empty or holds NaN", "give every entry a number")
            self._loaded[name, column] = table(values)
        return self._loaded[name, column]


def _npy(path: Path, column: str | None) -> Array:
    stored = np.lib.format.open_memmap(path, mode="r")
    if column is not None and column not in (stored.dtype.names or ()):
        raise _no_column(path, column, list(stored.dtype.names or ()))
    chosen = stored if column is None else stored[column]
    if chosen.size > 10**8:
        raise BadData(
            f"'{path.name}' has more than 10^8 entries, the limit for an array", "load a part of it"
        )
    return np.asarray(chosen).astype(float, casting="same_kind")


def _csv(path: Path, column: str | None) -> Array:
    lines = path.read_text(encoding="utf-8-sig").replace("−", "-").splitlines()
    last = next((line for line in reversed(lines) if re.search(r"\d", line) and line[0] != "#"), "")
    delimiter = next((d for d in ";\t," if d in last), " " if len(last.split()) > 1 else ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    rows = [(line, cells) for line, cells in rows if any(cells)]
    headings = [cells for _, cells in rows[: _first_data_row(rows)]]
    rows = [row for row in rows[len(headings) :] if not row[1][0].startswith("#")]
    width = max((k + 1 for _, cells in rows for k, cell in enumerate(cells) if cell), default=0)
    if headings and len(headings[-1]) < width and (column or delimiter == ","):
        message = f"'{path.name}' has {width} columns under {len(headings[-1])} headings"
        raise BadData(message, "name each column; with decimal commas, separate columns by ';'")
    wanted = range(width) if column is None else [_position(path, column, headings)]
    cells = [(line, row[k] if k < len(row) else "") for line, row in rows for k in wanted]
    values = np.array([_number(path, line, cell) for line, cell in cells])
    _refuse_thousands(path, rows, delimiter)
    return values if column is not None else values.reshape(len(rows), width)


def _first_data_row(rows: list[_Row]) -> int:
    numeric = (k for k, (_, cells) in enumerate(rows) if any(map(_NUMBER.fullmatch, cells)))
    return next((k for k in numeric if not rows[k][1][0].startswith("#")), len(rows))


def _position(path: Path, column: str, headings: list[list[str]]) -> int:
    """The names are in the last row above the numbers that has this one: a row of units may follow."""
    rows = [[heading.lstrip("# ") for heading in row] for row in headings] or [[]]
    names = next((row for row in rows[::-1] if column.casefold() in map(str.casefold, row)), rows[-1])
    found = [k for k, name in enumerate(names) if name == column]
    found = found or [k for k, name in enumerate(names) if name.casefold() == column.casefold()]
    if len(found) > 1:
        raise BadData(f"'{path.name}' has {len(found)} columns named '{column}'", "rename all but one")
    if not found:
        raise _no_column(path, column, names)
    return found[0]


def _no_column(path: Path, column: str, names: list[str]) -> BadData:
    listing = f"its columns are {', '.join(names)}" if names else "its columns have no names"
    return BadData(f"'{path.name}' has no column '{column}'", suggestion(column, names, listing))


def _number(path: Path, line: int, cell: str) -> float:
    value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
    if math.isnan(value):
        found = f"'{cell[:30]}' is not a number" if cell else "a cell is empty"
        raise BadData(f"{path.name}, line {line}: {found}", "give every cell a plain number")
    return value


def _refuse_thousands(path: Path, rows: list[_Row], delimiter: str) -> None:
    """A comma or a point is a decimal mark, unless any column suggests that it groups thousands."""
    cells = [(line, cell) for line, row in rows for cell in row if _NUMBER.fullmatch(cell)]
    commas, points = ([(line, cell) for line, cell in cells if mark in cell] for mark in ",.")
    unusual = points if delimiter == ";" else commas
    if (commas and points) or (unusual and all(_GROUPED.fullmatch(cell) for _, cell in unusual)):
        line, cell = unusual[0]
        message = f"{path.name}, line {line}: the mark in '{cell}' may be a decimal mark or group thousands"
        raise BadData(message, "save the numbers with a decimal point and no grouping, separated by commas")
