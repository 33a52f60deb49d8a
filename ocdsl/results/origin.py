"""What a result keeps of its problem, as plain data: enough to draw it and report on it once it is saved."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np

from ocdsl.derive.belief import informed
from ocdsl.derive.structure import Unfit
from ocdsl.model.calculus import degree
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, substitute
from ocdsl.model.model import Model, Quantity
from ocdsl.results.solution import Solution

_LIBRARIES = ("ocdsl", "numpy", "scipy", "casadi", "numba", "sympy")
_MOST_ENTRIES = 10**4  # of a param that is kept
_MOST_WALLS, _PROBES = 24, 2001


class Origin(Mapping[str, Any]):
    """It is worked out when it is first read, so a solve pays nothing for it. A copy is a dictionary."""

    def __init__(self, model: Model, solution: Solution | None = None, options: Any = None) -> None:
        """`options` is the method's dataclass of them."""
        self.model, self._options = model, options
        self._means, self._sds = (solution.trajectory, solution.sd) if solution else ({}, {})

    @cached_property
    def _facts(self) -> dict[str, Any]:
        model = self.model
        with suppress(Unfit):
            model = informed(model)
        params = {param.symbol.name: param.value for param in self.model.params}
        return {
            "name": PurePath(model.source.name).name,
            "text": model.source.text,
            "params": {name: v if v.size <= _MOST_ENTRIES else None for name, v in params.items()},
            "options": _chosen(self._options) if self._options else {},
            "versions": versions(),
            "endless": model.endless,
            "sets": {q.name: _set(model, q) for q in (*model.states, *model.controls)},
            "walls": list(self._walls(model))[:_MOST_WALLS],
            "readings": list(_readings(model)),
            "weights": _weights(self.model),
        }

    def __getitem__(self, key: str) -> Any:
        return self._facts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._facts,)

    def _walls(self, model: Model) -> Iterator[dict[str, Any]]:
        """The values of one quantity that a constraint rules out, always or at one time."""
        for constraint in model.constraints:
            for relation in relations(constraint.condition) if constraint.phases is None else ():
                test, when = relation.test, None
                if test.op == "at" and test.args[0].constant:
                    test, when = test.args[1], float(model.value(test.args[0]))
                elif test.op == "final" and model.time.end.constant:
                    test, when = test.args[0], float(model.value(model.time.end))
                moving = [s for s in test.symbols if not s.constant]
                if relation.over or relation.guard.symbols or test.whole or test.op == "eq":
                    continue
                if len(moving) == 1 and not moving[0].shape and (name := moving[0].name) in self._means:
                    values = _around(self._means[name], self._sds.get(name, np.zeros(1)))
                    barred = model.at({moving[0]: values})(test) == 0
                    if barred.any() and not barred.all():
                        yield {"name": name, "time": when, "values": values, "barred": barred}


def _around(mean: Array, sd: Array) -> Array:
    ends = np.append(mean - 3 * sd, mean + 3 * sd)
    known = ends[np.isfinite(ends)]
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    room = 2 * (high - low) or 1
    return np.linspace(low - room, high + room, _PROBES)


def _set(model: Model, quantity: Quantity) -> dict[str, Any]:
    def ends(pair: Sequence[Expr]) -> Array:
        return np.stack([np.broadcast_to(model.value(end), quantity.shape) for end in pair])

    domain = model.domains.get(quantity.symbol)
    return {
        "bounds": ends((quantity.set.lower, quantity.set.upper)),
        "domain": ends(domain) if domain else None,
        "real": quantity.set.real,
        "periodic": getattr(quantity, "boundary", None) == "periodic",
    }


def _readings(model: Model) -> Iterator[dict[str, Any]]:
    """Observations that are a state itself, with noise added."""
    for seen in model.observations:
        if seen.law.name == "normal" and (state := seen.law.arguments[0]) in model.x:
            times = np.ravel(model.value(seen.times))
            yield {"name": state.name, "t": times, "values": model.value(seen.data).reshape(len(times), -1)}


def _weights(model: Model) -> dict[str, list[str]]:
    """By the label of each term, the params that it is in proportion to."""
    return {
        term.label: [
            p.name
            for p in term.value.symbols
            if p.constant
            and not p.shape
            and degree(term.value, [p]) == 1
            and substitute(term.value, {p: ZERO}) is ZERO
        ]
        for term in (model.objective.terms if model.objective else ())
    }


def _chosen(options: Any) -> dict[str, str]:
    """Those that are not the defaults."""
    given = {field.name: (str(getattr(options, field.name)), str(field.default)) for field in fields(options)}
    return {name.removesuffix("_"): value for name, (value, default) in given.items() if value != default}


def versions() -> dict[str, str]:
    from importlib import metadata

    found = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"Python": platform.python_version()}
