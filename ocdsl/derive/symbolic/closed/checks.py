"""Testing a formula by its values, at the params' values and made-up ones for whatever else it holds."""

import math
from collections.abc import Mapping

import numpy as np
import sympy as sp

from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym


def agree(scope: Scope, pairs: list[tuple[Sym, Sym]], fixed: Mapping[Sym, float] | None = None) -> bool:
    """Whether the two sides of each pair are finite and equal."""
    sides = [scope.lower.written_out(sp.S(side)) for pair in pairs for side in pair]
    atoms = {atom for side in sides for atom in side.atoms(sp.Symbol, sp.Indexed)}
    atoms -= {atom.base.label for atom in atoms if atom.is_Indexed}
    rng = np.random.default_rng(0)
    point = {
        a: rng.uniform(0.5, 1) for a in sorted(atoms, key=str) if scope.numbers(getattr(a, "base", a)) is None
    }
    values = [scope.value(side, point | dict(fixed or {})) for side in sides]
    scale = max(map(abs, values), default=0)
    close = (
        math.isclose(a, b, rel_tol=1e-7, abs_tol=1e-10 * scale)
        for a, b in zip(values[::2], values[1::2], strict=True)
    )
    return all(map(math.isfinite, values)) and all(close)


def solves(scope: Scope, solution: Mapping[Sym, Sym], rates: Mapping[Sym, Sym], time: Sym, at: float) -> bool:
    """Whether these functions of time have these rates, which may hold the functions' symbols."""
    pairs = [(solution[name].diff(time), rates[name].xreplace(solution)) for name in solution]
    return agree(scope, pairs, {time: at})
