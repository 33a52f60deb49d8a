"""A whole solution as named arrays, one of which describes the others in JSON. See docs/files.md."""

import dataclasses
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocdsl.model.errors import ProblemError
from ocdsl.results.solution import Deferred, Solution, StateFunction

FORMAT_VERSION = 1
_UPGRADE = "upgrade ocdsl to read it"

# A file can name no other class. Each is imported only when a file has it.
KINDS = {
    "affine_feedback": "ocdsl.results.policies:AffineFeedback",
    "path_feedback": "ocdsl.results.policies:PathFeedback",
    "quadratic_value": "ocdsl.results.policies:QuadraticValue",
    "formula": "ocdsl.results.formulas:Formula",
    "grid_formula": "ocdsl.results.tables:GridFormula",
    "grid_value": "ocdsl.results.tables:GridValue",
    "grid_policy": "ocdsl.results.tables:GridPolicy",
    "belief_table": "ocdsl.results.beliefs:BeliefTable",
    "count_table": "ocdsl.results.beliefs:CountTable",
    "coordinated": "ocdsl.methods.agents.coordination.policy:Coordinated",
    "factored": "ocdsl.methods.agents.factored.policy:Factored",
}


def packed(solution: Solution) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    names: dict[int, tuple[str, object]] = {}  # an array that occurs twice is saved once

    def stored(value: Any, path: str) -> Any:
        match value:
            case np.ndarray() | np.generic():
                name = names.setdefault(id(value), (path, value))[0]
                arrays[name] = value
                return {"array": name}
            case Deferred():
                return stored(value.function, path)
            case StateFunction():
                return {"function": value.kind, "fields": stored(_fields(value), path)}
            case Mapping():
                items = {
                    key: stored(item, f"{path}.{key if str(key).isidentifier() else k}")
                    for k, (key, item) in enumerate(value.items())
                }
                return {"mapping": items}
            case list() | tuple():
                return [stored(item, f"{path}.{k}") for k, item in enumerate(value)]
        return value

    description = {name: stored(value, name) for name, value in _fields(solution).items()}
    return {"format_version": FORMAT_VERSION, "solution": json.dumps(description), **arrays}


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def unpacked(arrays: Mapping[str, Any], name: str) -> Solution:
    """Damage shows as one of Python's own errors."""

    def restored(value: Any) -> Any:
        match value:
            case {"array": entry}:
                return arrays[entry][()]
            case {"function": kind, "fields": fields}:
                if kind not in KINDS:
                    raise ProblemError(
                        f"'{name}' has a function of the unknown kind {kind!r:.40}; {_UPGRADE}"
                    )
                return pkgutil.resolve_name(KINDS[kind])(**restored(fields))
            case {"mapping": items}:
                return {key: restored(item) for key, item in items.items()}
            case list():
                return [restored(item) for item in value]
        return value

    if (version := int(arrays["format_version"])) > FORMAT_VERSION:
        raise ProblemError(f"'{name}' has format {version}, from a later release; {_UPGRADE}")
    fields = {key: restored(item) for key, item in json.loads(str(arrays["solution"])).items()}
    fields.update(notes=tuple(fields["notes"]), states=tuple(fields["states"]))
    solution = Solution(**fields)
    if not _is_whole(solution):
        raise ValueError("its parts do not fit together")
    return solution


def _is_whole(solution: Solution) -> bool:
    paths = [*solution.trajectory.values(), *solution.sd.values(), *solution.costate.values()]
    functions = (solution.feedback, solution.cost_to_go, solution.chosen_law)
    return (
        all(isinstance(figure, float) for figure in (solution.objective, solution.error))
        and solution.t.ndim == 1
        and all(path.dtype.kind in "biuf" and len(path) == len(solution.t) for path in (solution.t, *paths))
        and solution.trajectory.keys() >= set(solution.states)
        and all(isinstance(function, StateFunction | None) for function in functions)
    )
