"""Solving a problem for each value of some params."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.methods import driver
from ocdsl.methods.method import Method, Progress, Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.sweep import Row, Sweep
from ocdsl_grammar import parse_expression, tree, unparse

_MOST_ROWS = 100_000


def sweep(
    recipe: Recipe,
    over: Mapping[str, Any],
    name: str | None,
    options: Mapping[str, Any],
    seed: Any,
    start: Solution | None,
    progress: Progress | None,
) -> Sweep:
    """The last param moves fastest. If no row can even be tried, the first one's ProblemError is raised."""
    if not isinstance(over, Mapping) or not over:
        raise ProblemError("a sweep needs a param and its values, such as {'mu': [1, 3, 10]}")
    axes = [_values(recipe, param, values) for param, values in over.items()]
    if (total := math.prod(map(len, axes))) > _MOST_ROWS:
        raise ProblemError(f"this sweep has {total} rows; the limit is {_MOST_ROWS}")
    solver = _Solver(tuple(over), name, options, seed)
    rows: list[Row] = []
    refusals: list[ProblemError] = []
    for k, values in enumerate(itertools.product(*axes)):
        params = dict(zip(over, values, strict=True))
        if progress:
            progress(f"solving row {k + 1} of {total}", k, total)
        if k and k % len(axes[-1]) == 0:  # the nearest row is the start of the line above
            start = rows[k - len(axes[-1])].solution or start
        try:
            start = solver(recipe.with_params(params).model(), start)
            rows.append(Row(params, "solved", start.method, start))
        except SolveError as error:
            rows.append(Row(params, error.status, error.method, message=str(error)))
        except ProblemError as error:
            refusals.append(error)
            rows.append(Row(params, "refused", name or "", message=str(error)))
    if len(refusals) == total:
        raise refusals[0]
    return Sweep(tuple(rows))


class _Solver:
    """Each method keeps its work, and its seed: with common random numbers, rows differ by their params."""

    def __init__(
        self, varied: tuple[str, ...], name: str | None, options: Mapping[str, Any], seed: Any
    ) -> None:
        self._varied, self._name, self._options, self._seed = varied, name, options, seed
        self._kept: dict[str, tuple[Method[Any], int]] = {}

    def __call__(self, model: Model, start: Solution | None) -> Solution:
        method, reason = driver.choose(model, self._name)
        settings, seed = driver.configured(model, method, self._options, self._seed)
        if method.name not in self._kept:
            solve = method.sweeper(self._varied) if method.sweeper else method.solve
            self._kept[method.name] = replace(method, solve=solve), seed
        method, seed = self._kept[method.name]
        return driver.answer(
            model, method, reason, settings, Run(seed, start=start if method.warm_starts else None)
        )


def _values(recipe: Recipe, name: str, values: Any) -> list[Array]:
    """Along the first axis. Text is read as the param's own expression would be."""
    recipe.with_params({name: 0})  # for its check of the name
    if isinstance(values, str):
        values = _evaluated(recipe, name, values)
    try:
        found = [np.asarray(value).astype(float, casting="same_kind")[()] for value in values]
    except (TypeError, ValueError):
        found = []
    if not found:
        raise ProblemError(
            f"'{name}' needs a list of values to sweep, such as [1, 3, 10], 1..4 or linspace(0, 1, 5)"
        )
    return found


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
