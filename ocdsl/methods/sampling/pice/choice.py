"""The controller that the options ask for."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.methods.sampling.pice import Options
from ocdsl.methods.sampling.pice.form import Form
from ocdsl.model.arrays import entries
from ocdsl.model.build import build
from ocdsl.model.build.data import DataFiles
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ONE, apply, const
from ocdsl.model.model import Model
from ocdsl_grammar import parse, parse_expression, tree, unparse

_OWN_OPTIONS = {"network": ("layers", "width"), "table": ("points",), "basis": ("basis",)}
_INTERVALS, _CELLS, _MOST_POINTS = 32, 900, 48
_MOST_INPUTS, _MOST_SUMS = 64, 2**22


def chosen(model: Model, options: Options) -> Form:
    given = {
        name: [option for option in own if getattr(options, option) is not None]
        for name, own in _OWN_OPTIONS.items()
    }
    implied = next((name for name in given if given[name]), "basis")
    name = options.controller or implied
    for other, used in given.items():
        if used and other != name and (name, other) != ("network", "basis"):
            raise ProblemError(f"the option '{used[0]}' is not for a {name}; leave it out")
    form = {"basis": _linear, "table": _table, "network": _network}[name](model, options)
    if sum(math.prod(w.shape[:2]) * sum(w.shape[1:]) for w in form.weights) > _MOST_SUMS:
        raise ProblemError(f"this {name} has too many weights to learn; make it smaller")
    return form


def _linear(model: Model, options: Options) -> Form:
    if options.basis is not None:
        basis = _basis(model, options.basis)
    else:
        basis = [ONE, *_states(model)] if size(model.x) < _MOST_INPUTS else [ONE]
    return Form(model, "basis", basis, options.intervals or (1 if model.endless else _INTERVALS))


def _table(model: Model, options: Options) -> Form:
    points = options.points or int(np.clip(round(_CELLS ** (1 / size(model.x))), 4, _MOST_POINTS))
    return Form(model, "table", [ONE], options.intervals or 1, points=points)


def _network(model: Model, options: Options) -> Form:
    if (options.intervals or 1) > 1:
        raise ProblemError("a network has the time as an input; leave out 'intervals', or give 1 for no time")
    inputs = _states(model) + ([] if options.intervals or model.endless else [model.time.symbol])
    if options.basis is not None:
        inputs = [entry for entry in _basis(model, options.basis) if not entry.constant] or inputs
    return Form(model, "network", [ONE, *inputs], hidden=(options.width or 50,) * (options.layers or 2))


def _states(model: Model) -> list[Expr]:
    """A periodic one counts as its cosine and sine."""
    found = []
    for s in model.states:
        turn = (s.symbol - s.set.lower) * (2 * math.pi) / (s.set.upper - s.set.lower)
        found += [apply("cos", turn), apply("sin", turn)] if s.boundary == "periodic" else [s.symbol]
    return [entry for part in found for entry in entries(part)]


def _basis(model: Model, given: Any) -> list[Expr]:
    basis = [entry for part in _parts(model, given) for entry in entries(part)]
    if not basis:
        raise ProblemError("the basis is empty; give functions such as [1, x]")
    allowed = {model.time.symbol, *model.x}
    for entry in basis:
        strangers = sorted(s.name for s in entry.symbols if not s.constant and s not in allowed)
        if strangers or entry.whole:
            fault = f"'{strangers[0]}'" if strangers else "the whole path"
            raise ProblemError(f"the basis depends on {fault}; use only the time, states and params")
    return basis


def _parts(model: Model, given: Any) -> Iterator[Expr]:
    if isinstance(given, Expr):
        yield given
    elif isinstance(given, numbers.Real):
        yield const(float(given))
    elif isinstance(given, str):
        yield from _read(model, given)
    elif isinstance(given, list | tuple):
        yield from (part for item in given for part in _parts(model, item))
    else:
        raise ProblemError(f"the option 'basis' cannot be {given!r}; give text such as '[1, x]'")


def _read(model: Model, text: str) -> list[Expr]:
    """As further `let`s of the file, so that its params and functions can be used."""
    source, value, mistakes = parse_expression(text, "the basis")
    if value is None:
        raise ProblemError.at(source, *mistakes)
    stem = "basis"
    while stem in model.source.text + text:
        stem += "_"
    items = value.items if isinstance(value, tree.Array) else (value,)
    lets = {f"{stem}{n}": unparse(item) for n, item in enumerate(items)}
    lines = [model.source.text, *(f"let {name} = {body}" for name, body in lets.items())]
    files = DataFiles(Path(model.source.name).parent, model.loaded)
    params = {p.symbol.name: p.value for p in model.params}
    try:
        longer = build(parse("\n".join(lines), model.source.name), files, params)
    except ProblemError as error:
        raise ProblemError.at(source, *(replace(d, span=value.span) for d in error.diagnostics)) from None
    return [longer.lets[name] for name in lets]
