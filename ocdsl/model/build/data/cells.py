"""What one cell of a sheet holds: a number, a word, or a number that is missing or spoilt."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ocdsl.model.expr import Array

SPREADSHEET_ERROR = r"#(N/A|NV|[A-Z/0¡¿]+[!?])"
_GAP = re.compile(rf"[+-]?nan|n/?a|n\.a\.|null|none|missing|tbd|{SPREADSHEET_ERROR}", re.IGNORECASE)
_WORDY = re.compile(r"[^\W\d_]|^([%$€£°]|\[[-1]\]|\(-\))$")  # a letter, or a unit that has none
_GROUPED = r"[+-]?[1-9]\d{{0,2}}[{}]\d{{3}}"
_MARKED = r"[+-]?\d*[{}]\d+([eE][+-]?\d+)?"


def number(cell: str) -> float:
    """NaN if it is none."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def numbers(cells: Sequence[str]) -> Array:
    return np.fromiter(map(number, cells), float, len(cells))


def is_number(cell: str) -> bool:
    return not math.isnan(number(cell))


def is_word(cell: str) -> bool:
    return bool(_WORDY.search(cell)) and not is_number(cell) and not _GAP.fullmatch(cell.strip())


def is_unit(cell: str) -> bool:
    """'m/s^2' and '1/s' are, but 'about 3' and '3 kg' are spoilt numbers."""
    return is_word(cell) and not any(map(is_number, cell.split()))


def doubtful_mark(wanted: Sequence[str], everything: str, usual: str) -> int | None:
    """The first wanted cell whose comma or point may group thousands, given all cells, one a line."""

    def occurs(mark: str, *, proven: bool = False) -> bool:
        ungrouped = rf"(?!{_GROUPED.format(mark)} *$)" * proven
        return mark in everything and bool(
            re.search(rf"(?m)^{ungrouped}{_MARKED.format(mark)} *$", everything)
        )

    unusual = "," if usual == "." else "."
    for mark, other in ((unusual, usual), (usual, unusual)):
        if not occurs(mark) or (mark == usual and not occurs(other)):
            continue
        if not occurs(mark, proven=True) or occurs(other, proven=True):
            grouped = re.compile(rf"{_GROUPED.format(mark)} *")
            for position, cell in enumerate(wanted):
                if grouped.fullmatch(cell):
                    return position
    return None
