"""CSV files as people save them. What could be read in two ways is refused, with its line."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from ocdsl.model.build.data.cells import (
    SPREADSHEET_ERROR,
    doubtful_mark,
    is_number,
    is_unit,
    is_word,
    numbers,
)
from ocdsl.model.build.data.errors import BadData, no_column
from ocdsl.model.expr import Array

Row = Sequence[str]
_COMMENT = rf"(?!{SPREADSHEET_ERROR})#|```"
_IGNORED = re.compile(rf'[\s,;]*$|\s*({_COMMENT})|""([,;\t]"")+$')
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\W*", re.IGNORECASE)
_MOST_HEADINGS = 1000  # lines above the numbers


def read_sheet(path: Path, column: str | None) -> Array:
    sheet = _Sheet(path.name, path.read_text(encoding="utf-8-sig").replace("−", "-").split("\n"))
    if not sheet.used:
        return np.empty(0)
    return sheet.matrix() if column is None else sheet.column(column)


class _Sheet:
    """Lines are known by their positions, from 0."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self.name, self.lines = name, lines
        self.used = [k for k, line in enumerate(lines) if line[:1].isdigit() or not _IGNORED.match(line)]
        last = next((lines[k] for k in reversed(self.used) if re.search(r"\d", lines[k])), "")
        unquoted = re.sub(r'"[^"]*"', "0", last).strip()
        self.delimiter = next((d for d in ";\t, " if d in unquoted), ",")

    def matrix(self) -> Array:
        top = [self._cells(k) for k in self.used[:_MOST_HEADINGS]]
        start = next((n for n, row in enumerate(top) if all(map(is_number, _trimmed(row) or row))), None)
        if start is None:
            start = next((n for n, row in enumerate(top) if any(map(is_number, row))), len(top) - 1)
        while start and not _heads(top[start - 1], top[start], top[start - 2] if start > 1 else ()):
            start -= 1
        row, body, names = top[start], self.used[start:], top[start - 1] if start else ()
        width = len(_trimmed(row))
        if len(names) == len(row):
            width = max(width, len(_trimmed(names)))
        cut_at_commas = self.delimiter == "," and len(names) < width <= 2 * len(names)
        if cut_at_commas and not any("." in self.lines[k] for k in body):
            raise self._misfit(body[0], width, len(names))
        return self._numbers(body, range(max(width, 1)), None)

    def column(self, name: str) -> Array:
        line, names, position = self._heading(name)
        body = [k for k in self.used if k > line]
        if len(body) > 1 and _gives_units(self._cells(body[0]), self._cells(body[1])):
            del body[0]
        return self._numbers(body, range(position, position + 1), len(names))[:, 0]

    def _heading(self, name: str) -> tuple[int, Row, int]:
        """The last line above the numbers that has this name, since a title may have it too."""
        used = set(self.used[:_MOST_HEADINGS])
        found: list[tuple[int, Row, int]] = []
        others: list[Row] = [()]
        for k in range(min(len(self.lines), _MOST_HEADINGS)):
            row = [cell.strip() for cell in self._cells(k)]
            numeric = any(map(is_number, row))
            if found and numeric and k in used:
                break
            places = [n for n, cell in enumerate(row) if cell == name]
            places = places or [n for n, cell in enumerate(row) if cell.casefold() == name.casefold()]
            if places and (k == self.used[0] or any(map(is_word, row))):
                found += [(k, row, place) for place in places]
            elif not numeric:
                others.append(_trimmed(row))
        if not found:
            raise no_column(self.name, name, max(others, key=len))
        line, names, place = ([entry for entry in found if entry[0] in used] or found)[-1]
        # Among comments, nothing tells a title from the names.
        rivals = {n for k, row, n in found if k == line or (line not in used and len(row) == len(names))}
        if len(rivals) > 1:
            raise BadData(f"'{self.name}' has {len(rivals)} columns named '{name}'", "rename all but one")
        return line, names, place

    def _numbers(self, body: list[int], wanted: range, headings: int | None) -> Array:
        if not body:
            return np.empty((0, 1))
        width = headings or len(wanted)
        if (plain := self._plain(body)) is not None and plain.shape[1] == width:
            return plain[:, wanted]
        lines, rows = self._rows(body)
        for line, row in zip(lines, rows, strict=True):
            # Between spaces an empty cell leaves no trace, so those after it would shift.
            if len(row) != width and (self.delimiter == " " or len(_trimmed(row)) > width):
                raise self._misfit(line, len(_trimmed(row)), width)
        cells = [row[n] if n < len(row) else "" for row in rows for n in wanted]
        values = numbers(cells)
        for n in np.flatnonzero(np.isnan(values))[:1]:
            found = f"{cells[n].strip()[:30]!r} is not a number" if cells[n].strip() else "a cell is empty"
            raise self._at(
                lines[n // len(wanted)], found, "give every cell a plain number, or start the line with '#'"
            )
        usual = "," if self.delimiter == ";" else "."
        if (doubt := doubtful_mark(cells, "\n".join(chain.from_iterable(rows)), usual)) is not None:
            raise self._at(
                lines[doubt // len(wanted)],
                f"the mark in '{cells[doubt]}' may be a decimal mark or group thousands",
                "save the numbers with a decimal point and no grouping, separated by commas",
            )
        if len(rows) > 1 and (label := _total(rows[-1])) and not _total(rows[-2]):
            fix = "remove it or, if it is data, give it another label"
            raise self._at(lines[-1], f"the row '{label}' seems to sum up the others", fix)
        return values.reshape(len(rows), -1)

    def _plain(self, body: list[int]) -> Array | None:
        """A quick way with what programs write: nothing but numbers, with decimal points."""
        with suppress(ValueError):
            if self.delimiter != ";":
                lines, delimiter = [self.lines[k] for k in body], self.delimiter.strip(" ") or None
                values = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
                return None if np.isnan(values).any() else values
        return None

    def _rows(self, body: list[int]) -> tuple[list[int], list[Row]]:
        """A cell in quotes may hold line ends, so a row has the line on which it ends."""
        lines = (self.lines[k].strip(" ") for k in body)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        ends: list[int] = []
        rows: list[Row] = []
        try:
            for row in reader:
                ends.append(body[reader.line_num - 1])
                rows.append(tuple(row))  # the garbage collector skips tuples of text
        except csv.Error as error:
            raise self._at(body[reader.line_num - 1], str(error), "look for a stray quote") from None
        return ends, rows

    def _cells(self, line: int) -> Row:
        """Names may stand in a comment, as `numpy.savetxt` writes them."""
        text = re.sub(rf"^ *({_COMMENT})+", "", self.lines[line]).strip(" ")
        return next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))

    def _misfit(self, line: int, count: int, expected: int) -> BadData:
        fix = "give each column a name and a cell in every row; with decimal commas, separate columns by ';'"
        return self._at(line, f"there are {count} columns here, and {expected} above", fix)

    def _at(self, line: int, message: str, fix: str) -> BadData:
        return BadData(f"{self.name}, line {line + 1}: {message}", fix)


def _trimmed(row: Row) -> Row:
    return row[: max((n + 1 for n, cell in enumerate(row) if cell.strip()), default=0)]


def _heads(row: Row, below: Row, above: Row) -> bool:
    """Whether it is a title, or has names or units, rather than numbers that are missing or spoilt."""
    if len(_trimmed(row)) != len(_trimmed(below)) and (len(_trimmed(row)) == 1 or len(row) != len(below)):
        return any(map(is_word, row)) and not is_number(row[0])
    if len(row) == 1 and len(above) == 1:
        return is_unit(row[0])
    return any(map(is_word, row)) and not any(map(is_number, row))


def _gives_units(row: Row, below: Row) -> bool:
    over_numbers = [cell for cell, under in zip(row, below, strict=False) if is_number(under)]
    return any(map(is_unit, over_numbers)) and not any(map(is_number, row))


def _total(row: Row) -> str | None:
    return next((cell for cell in row if _TOTAL.fullmatch(cell)), None)
