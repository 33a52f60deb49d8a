"""The files that `load` reads."""

import csv
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ocdsl.model.build.data.errors import BadData, no_column
from ocdsl.model.build.data.sheets import read_sheet
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import table

Loaded = Mapping[tuple[str, str | None], Array]  # by file and column


class DataFiles:
    """Each file is read once, so that a problem does not change when it is given other params.

    With no folder, there is only what is `loaded` already.
    """

    def __init__(self, folder: Path | None, loaded: Loaded | None = None) -> None:
        self._folder = folder and folder.resolve()
        self._tables = {key: table(np.asarray(values)) for key, values in (loaded or {}).items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return DataFiles, (self._folder, self.loaded)

    @property
    def loaded(self) -> Loaded:
        return {key: Evaluator({})(values) for key, values in self._tables.items()}

    def load(self, name: str, column: str | None) -> Expr:
        if (name, column) not in self._tables:
            self._tables[name, column] = table(self._read(name, column))
        return self._tables[name, column]

    def _read(self, name: str, column: str | None) -> Array:
        try:
            if not (self._folder and (path := self._folder / name).is_file()):
                raise BadData(f"there is no file '{name}'", "put it beside the problem file")
            values = _npy(path, column) if path.suffix.lower() == ".npy" else read_sheet(path, column)
        except (OSError, ValueError, TypeError, EOFError, TokenError, csv.Error) as error:
            fix = "save it as CSV in UTF-8, or with numpy.save"
            raise BadData(f"cannot read '{name}': {error}", fix) from None
        if not values.size or np.isnan(values).any():
            raise BadData(f"'{name}' is empty or holds NaN", "give every entry a number")
        return values


def _npy(path: Path, column: str | None) -> Array:
    stored = np.lib.format.open_memmap(path, mode="r")
    if column is not None and column not in (stored.dtype.names or ()):
        raise no_column(path.name, column, stored.dtype.names or ())
    chosen = stored if column is None else stored[column]
    if chosen.size > 10**8:
        raise BadData(
            f"'{path.name}' has more than 10^8 entries, the limit for an array", "load a part of it"
        )
    return np.asarray(chosen).astype(float, casting="same_kind")
