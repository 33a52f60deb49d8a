"""Arrays as an ordinary problem: a short text, whose params are the arrays in sparse form."""

from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.methods.discrete.mdp import firsts
from ocdsl.methods.exchange.pairs import Pairs, checked, numbers, room
from ocdsl.model.errors import ProblemError
from ocdsl.model.recipe import Recipe

_MOST_PADDED = 2**22  # states × actions; past this, numbers that few states use are not worth a table
_TEXT = """\
param beta = {beta!r}{scalars}
param {tables}
time t in 0..{end}
state s in 0..{last_state} {start}
control {a} in 0..{last_action}
let i = s + 1, j = {a} + 1
noise k ~ choice([n for n in 1..{width}], [chance[first[i, j] + n]*(n <= count[i, j]) for n in 1..{width}])
next(s) = successor[first[i, j] + k]
{statements}
"""


def recipe(
    name: str,
    R: Any,
    Q: Any,
    beta: Any,
    s_indices: Any = None,
    a_indices: Any = None,
    *,
    start: Any = None,
    horizon: Any = None,
    terminal: Any = None,
    average: bool = False,
    minimize: bool = False,
    offset: Any = 0,
) -> Recipe:
    """See `ocdsl.from_arrays`."""
    beta, offset = _scalar("beta", beta, 0, 1), _scalar("offset", offset, -1e300, 1e300)
    if average and (beta != 1 or horizon is not None):
        raise ProblemError("an average needs beta = 1 and no horizon")
    if terminal is not None and horizon is None:
        raise ProblemError("terminal values need a horizon")
    if beta == 0:
        horizon, terminal = 1, None  # only the first step counts
    pairs = checked(R, Q, s_indices, a_indices, np.inf if minimize else -np.inf)
    tables, control, statements = _tables(pairs)
    scalars = {} if horizon is None else {"horizon": _whole("horizon", horizon, 1, 2**31)}
    objective = "average(R[i, j])" if average else f"total({'beta^t*' * (beta > 0)}R[i, j])"
    if terminal is not None:
        tables["terminal"] = _by_state("terminal", terminal, pairs.size)
        objective += " + final(beta^t*terminal[i])"
    if beta == 1 and horizon is None and not average and (ends := _absorbing(pairs)).any():
        tables["absorbing"] = ends
        statements.append("stop when absorbing[i] == 1")
    if drawn := numbers("start", 0 if start is None else start).ndim > 0:
        tables |= _drawn(start, pairs.size)
    else:
        scalars["start"] = _whole("start", 0 if start is None else start, 0, pairs.size - 1)
    statements.append(f"{'min' if minimize else 'max'}imize {objective}" + f" + {offset!r}" * bool(offset))
    text = _TEXT.format(
        beta=beta,
        scalars="".join(f", {key} = {value}" for key, value in scalars.items()),
        tables=", ".join(f"{key} = 0" for key in tables),
        end="inf" if horizon is None else "horizon",
        last_state=pairs.size - 1,
        start="~ choice(starts, start_chance)" if drawn else "= start",
        a=control,
        last_action=tables["R"].shape[1] - 1,
        width=int(tables["count"].max()),
        statements="\n".join(statements),
    )
    return Recipe.from_text(text, name, Path()).with_params(tables)


def _tables(pairs: Pairs) -> tuple[dict[str, Any], str, list[str]]:
    """By state and action; with the control's name, and the statements that they need."""
    moves, column = pairs.moves, pairs.action
    if ranked := pairs.size * (int(column.max()) + 1) > max(_MOST_PADDED, 8 * len(column)):
        column = np.arange(len(column)) - firsts(pairs.state, pairs.size)[pairs.state]
    shape, counts = (pairs.size, int(column.max()) + 1), np.diff(moves.indptr)
    if shape[0] * shape[1] > 10**8:
        raise ProblemError(f"{shape[0]:,} states with up to {shape[1]:,} actions are more than 10^8 pairs")

    def table(values: Any, elsewhere: int) -> Any:
        filled = np.full(shape, float(elsewhere))
        filled[pairs.state, column] = values
        return filled

    # A pair that is not allowed still needs a law, and gets the first entry of the padding.
    tables = {
        "R": table(pairs.payoff, 0),
        "first": table(moves.indptr[:-1], moves.nnz),
        "count": table(counts, 1),
        "successor": np.pad(moves.indices, (0, counts.max())),
        "chance": np.pad(moves.data, (0, counts.max()), constant_values=1),
    }
    statements = []
    if len(column) < shape[0] * shape[1]:
        tables["allowed"] = table(1, 0)
        statements.append("require allowed[i, j] == 1")
    if ranked:
        tables["action"] = table(pairs.action, -1)
        statements.append("let a = action[i, j]")
    return tables, "rank" if ranked else "a", statements


def _absorbing(pairs: Pairs) -> Any:
    """The states that no action leaves, and at which none pays."""
    begin = pairs.moves.indptr
    stays = (np.diff(begin) == 1) & (pairs.moves.indices[begin[:-1]] == pairs.state) & (pairs.payoff == 0)
    return np.bincount(pairs.state[~stays], minlength=pairs.size) == 0


def _drawn(start: Any, size: int) -> dict[str, Any]:
    chances = _by_state("start", start, size)
    if chances.min() < 0 or abs(chances.sum() - 1) > room(start):
        raise ProblemError("start must be a state's number, or probabilities that add up to 1")
    return {"starts": np.flatnonzero(chances), "start_chance": chances[chances > 0] / chances.sum()}


def _by_state(name: str, given: Any, size: int) -> Any:
    if (values := numbers(name, given)).shape != (size,) or not np.isfinite(values).all():
        raise ProblemError(f"{name} must have a finite number for each of the {size:,} states")
    return values


def _scalar(name: str, given: Any, least: float, most: float, kind: str = "number") -> float:
    value = numbers(name, given)
    if value.shape or not least <= value <= most or (kind != "number" and value % 1):
        raise ProblemError(f"{name} cannot be {given}; give a {kind} from {least} to {most}")
    return float(value)


def _whole(name: str, given: Any, least: int, most: int) -> int:
    return int(_scalar(name, given, least, most, "whole number"))
