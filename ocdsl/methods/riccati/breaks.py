"""The times at which a coefficient jumps, has a kink or peaks. A step that ends there cannot miss them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.calculus import degree, partial
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.graph import apply
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError

MOST_BREAKS = 100_000
_Branch = Callable[[Evaluator], Array]  # constant between breaks


class System(Protocol):
    """Coefficients that are expressions of params and time."""

    @property
    def model(self) -> Model: ...
    @property
    def start(self) -> float: ...
    @property
    def instants(self) -> Iterable[float]: ...
    @property
    def coefficients(self) -> Iterable[Expr]: ...
    @property
    def varying(self) -> object: ...
    def at(self, times: Array, /) -> Evaluator: ...


def resolution(start: float, end: float) -> float:
    """How well a break is located."""
    return 4 * float(np.spacing(max(abs(start), abs(end))))


def breaks(system: System, end: float) -> Array:
    """From the start to this end, both included, with the times of single costs."""
    fixed = np.array(sorted({system.start, end, *(time for time in system.instants if time < end)}))
    if not system.varying:
        return fixed
    found, close = np.empty(0), resolution(system.start, end)
    # The samples are uneven, so that no period fits them.
    count = np.arange(1, 1024)
    samples = system.start + (end - system.start) * (count + np.sin(count**2.0) / 3) / 1024
    for branch in _branches(system):  # inner ones first: a narrow window lies around one of their breaks
        found = np.union1d(found, _changes(system, branch, np.unique([*fixed, *samples, *found]), close))
    found = found[np.diff(found, prepend=-np.inf) > 16 * close]
    after = np.searchsorted(fixed, found).clip(1, len(fixed) - 1)
    return np.union1d(fixed, found[np.minimum(fixed[after] - found, found - fixed[after - 1]) > 16 * close])


def last_event(system: System) -> float:
    """On a horizon without end: a time past every break, leaving out those that recur for ever."""
    times = system.start + np.append(0, np.logspace(-3, 9, 241))
    last = system.start
    for branch in _branches(system):
        changed = np.flatnonzero(_differs(system, branch, times))
        if len(changed) and changed[-1] < len(times) - 40:
            last = max(last, times[changed[-1] + 1])
    return last


def _changes(system: System, branch: _Branch, times: Array, close: float) -> Array:
    changed = _differs(system, branch, times)
    left, right = times[:-1][changed], times[1:][changed]
    while len(left) and (right - left).max() > close / 4:
        if len(left) > MOST_BREAKS:
            raise SolveError("too large", f"the coefficients change their form more than {MOST_BREAKS} times")
        grid = np.linspace(left, right, 17 if len(left) < 1000 else 3, axis=1)
        changed = np.append(_differs(system, branch, grid.ravel()), False).reshape(grid.shape)[:, :-1]
        left, right = grid[:, :-1][changed], grid[:, 1:][changed]
    # Of the two neighbours, the one with fewer digits is likely the number in the file.
    return np.where([len(repr(a)) < len(repr(b)) for a, b in zip(left, right, strict=True)], left, right)


def _differs(system: System, branch: _Branch, times: Array) -> NDArray[np.bool_]:
    """Whether the branch changes from each time to the next."""
    values = np.nan_to_num(branch(system.at(times)), nan=0.5).reshape(len(times), -1)
    differs: NDArray[np.bool_] = (values[1:] != values[:-1]).any(axis=1)
    return differs


def _branches(system: System) -> Iterator[_Branch]:
    t, seen = system.model.time.symbol, set()
    for e in postorder(*system.coefficients, children=lambda e: e.args if t in e.symbols else ()):
        if t not in e.symbols:
            continue
        if e.op == "interp":
            rank = len(e.data)
            for point, axis in zip(e.args[:rank], e.args[rank:-1], strict=True):
                yield _cell(point, axis)
        for test in _tests(e, t):
            if t in test.symbols and test not in seen:
                seen.add(test)
                yield _value(test)


def _tests(e: Expr, t: Expr) -> list[Expr]:
    """Expressions that change where `e` stops being smooth, or might change quickly."""

    def turns(inner: Expr) -> list[Expr]:
        return [apply("lt", 0, partial(inner, t))] if degree(inner, [t]) > 1 else []

    if e.op in ("floor", "ceil", "mod"):
        return [apply("floor", e.args[0] / e.args[1]) if e.op == "mod" else e]
    if e.op in ("least", "greatest"):
        return [apply("eq", e.args[0], e)]
    if e.op == "div":
        return turns(e.args[1])
    if e.op in COMPARISONS or e.op in ("min", "max"):
        inner = e.args[0] - e.args[1]
    elif e.op in ("abs", "sign", "atan2", "exp", "tanh", "atan", "cosh"):
        inner = e.args[0]
    else:
        return []
    return [*turns(inner), apply("sign", inner)]


def _value(test: Expr) -> _Branch:
    return lambda at: at(test)


def _cell(point: Expr, axis: Expr) -> _Branch:
    def cell(at: Evaluator) -> Array:
        knots = at(axis)[0].reshape(-1, axis.size)
        return np.stack([np.searchsorted(row, at(point), side="right") for row in knots], axis=-1).astype(
            float
        )

    return cell
