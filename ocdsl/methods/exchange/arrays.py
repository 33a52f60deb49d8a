"""A finite problem as the arrays that QuantEcon's `DiscreteDP` takes, and their `.npz` file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

import numpy as np
from scipy.sparse import csr_array, load_npz

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.results.files import destination, opened_npz, write_atomically

_OPTIONAL = ("s_indices", "a_indices", "start", "horizon", "terminal", "average", "offset")


@dataclass(frozen=True, eq=False, repr=False)
class Arrays:
    """Row k of `R` and `Q` is the state `s_indices[k]` with the action `a_indices[k]`. Both count from 0."""

    R: Array  # rewards, even where the file has costs
    Q: csr_array
    beta: float
    s_indices: Integers
    a_indices: Integers
    states: Mapping[str, Array]  # by name, the value at each state
    actions: Mapping[str, Array]
    absorbing: int | None  # the state that is added for paths that have stopped
    start: Array | None  # each state's chance; None unless the start is given, and allowed
    horizon: int | None
    terminal: Array | None  # the rewards at the horizon
    average: bool
    sign: int  # -1 if the file minimises
    offset: float  # the objective is `sign * (start @ values) + offset`

    def __repr__(self) -> str:
        sizes = f"{self.Q.shape[1]:,} states, {len(self.R):,} pairs, {self.Q.nnz:,} transitions"
        return f"<Arrays: {sizes}, beta {self.beta:g}>"

    @property
    def arguments(self) -> tuple[Array, csr_array, float, Integers, Integers]:
        """For `DiscreteDP(*arrays.arguments)`, or `ocdsl.from_arrays`."""
        return self.R, self.Q, self.beta, self.s_indices, self.a_indices

    def save(self, path: str | PathLike[str]) -> None:
        """As `.npz`. `scipy.sparse.load_npz` reads `Q` from it, and `numpy.load` the rest."""
        entries = {field.name: getattr(self, field.name) for field in fields(self)}
        for group in ("states", "actions"):
            entries |= {f"{group}.{name}": values for name, values in entries.pop(group).items()}
        matrix = entries.pop("Q")
        entries |= {part: getattr(matrix, part) for part in ("format", "shape", "data", "indices", "indptr")}
        present = {name: value for name, value in entries.items() if value is not None}
        write_atomically(destination(path, [".npz"]), lambda file: np.savez(file, **present))


def stored_arguments(path: str | PathLike[str]) -> dict[str, Any]:
    """What a file holds, as the keywords of `from_arrays`."""
    with opened_npz(path, "a NumPy archive of numbers", free=2**30) as file:  # a dense Q is mostly zeros
        if missing := [n for n in ("R", "Q", "beta") if n not in file and (n != "Q" or "data" not in file)]:
            raise ProblemError(f"'{path}' has no array '{missing[0]}'; a problem needs R, Q and beta")
        found = {name: file[name][()] for name in ("R", "beta", *_OPTIONAL) if name in file}
        found["Q"] = file["Q"] if "Q" in file else load_npz(path)
        if file.get("sign", 1) < 0:
            found |= {name: -found[name] for name in ("R", "terminal") if name in found}
            found["minimize"] = True
        return found
