"""Solving a problem for each value of some params."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.methods import driver
from ocdsl.methods.method import Method, Progress, Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe, as_numbers
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.sweep import Row, Sweep
from ocdsl_grammar import parse_expression, tree, unparse

_MOST_ROWS = 100_000
Params = Mapping[str, Array]
Done = tuple[list[Row], Solution | None, ProblemError | None]  # the rows, the next start, the first refusal
_one_at_a_time = threading.Lock()  # CasADi's expressions are not safe across a worker's threads


def sweep(
    recipe: Recipe,
    over: Mapping[str, Any],
    name: str | None,
    options: Mapping[str, Any],
    seed: Any,
    start: Solution | None,
    progress: Progress | None,
    *,
    independent: bool = False,
    client: Any = None,
) -> Sweep:
    """The last param moves fastest. If no row can even be tried, the first one's ProblemError is raised."""
    if not isinstance(over, Mapping) or not over:
        raise ProblemError("a sweep needs a param and its values, such as {'mu': [1, 3, 10]}")
    axes = [_values(recipe, param, values) for param, values in over.items()]
    if (total := math.prod(map(len, axes))) > _MOST_ROWS:
        raise ProblemError(f"this sweep has {total} rows; the limit is {_MOST_ROWS}")
    table = [dict(zip(over, values, strict=True)) for values in itertools.product(*axes)]
    solver = _Solver(recipe, tuple(over), name, options, seed)
    chained = not independent and solver.warm_starts(table[0])
    report = progress or Run().progress
    if client is None:
        counter = itertools.count()

        def tick() -> None:
            report(f"solving row {(k := next(counter)) + 1} of {total}", k, total)

        def run(rows: Sequence[Params], before: Done) -> Done:
            return solver.rows(rows, before, chained, tick)

        parts = list(_parts(table, len(axes[-1]) if chained else total, chained, run, ([], start, None)))
    else:
        from ocdsl.methods.cluster import slots

        def submit(rows: Sequence[Params], before: Any) -> Any:
            return client.submit(partial(_on_a_worker, solver, rows, chained), before, pure=False)

        length = len(axes[-1]) if chained else math.ceil(total / (8 * slots(client)))
        futures, parts = list(_parts(table, length, chained, submit, ([], start, None))), []
        for future in futures:
            report("solving rows on the cluster", sum(len(part[0]) for part in parts), total)
            parts.append(future.result())
    rows = [row for part in parts for row in part[0]]
    if all(row.status == "refused" for row in rows):
        raise next(part[2] for part in parts if part[2])
    return Sweep(tuple(rows))


def _parts(
    table: Sequence[Params],
    length: int,
    chained: bool,
    run: Callable[[Sequence[Params], Any], Any],
    before: Any,
) -> Iterator[Any]:
    """Line by line. In a chain, the nearest row to a line's first is the first of the line above."""
    for first in range(0, len(table), length):
        line = table[first : first + length]
        if chained:
            yield (before := run(line[:1], before))
        yield run(line[chained:], before)


def _on_a_worker(solver: "_Solver", rows: Sequence[Params], chained: bool, before: Done) -> Done:
    with _one_at_a_time:
        return solver.rows(rows, before, chained, lambda: None)


class _Solver:
    """Each method keeps its work. With one seed for all, rows differ by their params, not by luck."""

    def __init__(
        self, recipe: Recipe, varied: tuple[str, ...], name: str | None, options: Mapping[str, Any], seed: Any
    ) -> None:
        self._recipe, self._varied, self._name, self._options, self._seed = (
            recipe,
            varied,
            name,
            options,
            seed,
        )
        self._picked = driver.chosen_seed(None, random=True)
        self._kept: dict[str, Method[Any]] = {}

    def warm_starts(self, params: Params) -> bool:
        try:
            return driver.choose(self._recipe.with_params(params).model(), self._name)[0].warm_starts
        except ProblemError:
            return True

    def rows(self, table: Sequence[Params], before: Done, chained: bool, tick: Callable[[], None]) -> Done:
        rows, start, refusal = list[Row](), before[1], None
        for params in table:
            tick()
            try:
                solution = self._solved(self._recipe.with_params(params).model(), start)
                rows.append(Row(params, "solved", solution.method, solution))
                start = solution if chained else start
            except SolveError as error:
                rows.append(Row(params, error.status, error.method, message=str(error)))
            except ProblemError as error:
                refusal = refusal or error
                rows.append(Row(params, "refused", self._name or "", message=str(error)))
        return rows, start, refusal

    def _solved(self, model: Model, start: Solution | None) -> Solution:
        method, reason = driver.choose(model, self._name)
        settings, seed = driver.configured(model, method, self._options, self._seed, self._picked)
        if method.name not in self._kept:
            solve = method.sweeper(self._varied) if method.sweeper else method.solve
            self._kept[method.name] = replace(method, solve=solve)
        run = Run(seed, start=start if method.warm_starts else None)
        return driver.answer(model, self._kept[method.name], reason, settings, run)


def _values(recipe: Recipe, name: str, values: Any) -> list[Array]:
    """Along the first axis. Text is read as the param's own expression would be."""
    recipe.with_params({name: 0})  # for its check of the name
    if isinstance(values, str):
        values = _evaluated(recipe, name, values)
    elif hasattr(values, "shape"):  # by rows, though pandas would iterate over a table's headings
        values = as_numbers(values)
    try:
        found = [as_numbers(value) for value in values]
    except TypeError:
        found = []
    if not found or any(value is None for value in found):
        raise ProblemError(
            f"'{name}' needs a list of values to sweep, such as [1, 3, 10], 1..4 or linspace(0, 1, 5)"
        )
    return [value[()] for value in found if value is not None]


def _evaluated(recipe: Recipe, name: str, text: str) -> Array:
    """The text as one more param of the file, so that it may use the others."""
    source, expression, mistakes = parse_expression(text, f"the values of {name}")
    if expression is None:
        raise ProblemError.at(source, *mistakes)
    extra, own = f"values_of_{name}", recipe.parsed.source
    written = unparse(expression)
    if isinstance(expression, tree.Range):
        written = f"[{extra}_ for {extra}_ in {written}]"
    lines = "\n".join([*own.lines, f"param {extra} = {written}"])
    longer = replace(
        Recipe.from_text(lines, own.name, Path()), files=recipe.files, overrides=recipe.overrides
    )
    try:
        return np.atleast_1d(next(p.value for p in longer.model().params if p.symbol.name == extra))
    except ProblemError as error:
        reason = error.diagnostics[0].message
        raise ProblemError(f"cannot sweep '{name}' over '{text}': {reason}") from None
