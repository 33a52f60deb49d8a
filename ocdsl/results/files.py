"""Solutions as JSON, CSV and `.npz`. Only `.npz` holds everything, and it needs no pickle."""

import csv
import dataclasses
import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.results.solution import Deferred, Solution, StateFunction

FORMAT_VERSION = 1


def summary(solution: Solution) -> dict[str, Any]:
    """Strict JSON: what is not finite is null."""
    keys = "status method reason problem_class seed objective error control control_error terms variables"
    content: dict[str, Any] = plain(
        {key: getattr(solution, key) for key in keys.split()}
        | {"trajectory": {_time_name(solution): solution.t, **solution.trajectory}}
        | {key: getattr(solution, key) for key in ("sd", "costate", "table", "diagnostics", "notes")}
    )
    return content


def _time_name(solution: Solution) -> str:
    """`t`, unless the problem's time has another name and `t` is one of its states or controls."""
    return next(name for name in ("t", "time", "(time)") if name not in solution.trajectory)


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return (
            np.where(np.isfinite(value), value, np.array(None)).tolist()
            if value.dtype.kind == "f"
            else value.tolist()
        )
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save(solution: Solution, path: str | PathLike[str]) -> None:
    writer = _WRITERS[destination(path, _WRITERS).suffix.lower()]
    if Path(path).name.lower().endswith(".table.csv"):
        writer = _write_by_state
    write_atomically(Path(path), lambda file: writer(solution, file))


def destination(path: str | PathLike[str], suffixes: Collection[str] = ()) -> Path:
    """The path, if a file of that kind can go there. It can be asked before a long solve."""
    target, known = Path(path), suffixes or _WRITERS
    if target.suffix.lower() not in known:
        raise ProblemError(f"cannot write '{target}': its name must end in {', '.join(known)}")
    if not target.parent.is_dir():
        raise ProblemError(f"cannot write '{target}': there is no folder '{target.parent}'")
    return target


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever goes wrong, an earlier file of that name stays whole."""
    target = path.resolve()
    scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with scratch.open("xb") as file:
            write(file)
        scratch.replace(target)
    except OSError as error:
        raise ProblemError(f"cannot write '{path}': {error.strerror}") from None
    finally:
        scratch.unlink(missing_ok=True)


def _write_json(solution: Solution, file: IO[bytes]) -> None:
    file.write(json.dumps(summary(solution), allow_nan=False).encode() + b"\n")


def _write_csv(solution: Solution, file: IO[bytes]) -> None:
    columns = {_time_name(solution): solution.t}
    for pattern, group in (
        ("{}", solution.trajectory),
        ("sd({})", solution.sd),
        ("costate({})", solution.costate),
    ):
        for name, values in group.items():
            columns |= {pattern.format(label): column for label, column in elements(name, values)}
    write_table(file, [columns, *np.column_stack(list(columns.values())).tolist()])


def _write_by_state(solution: Solution, file: IO[bytes]) -> None:
    if not solution.table:
        raise ProblemError(
            "this solution has no table by state; only a finite problem of modest size has one"
        )
    columns = dict(part for name, values in solution.table.items() for part in elements(name, values))
    write_table(file, [columns, *zip(*map(plain, columns.values()), strict=True)])


def write_table(file: IO[bytes], lines: Iterable[Iterable[Any]]) -> None:
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as text:
        csv.writer(text).writerows(lines)


def elements(name: str, values: Array) -> Iterator[tuple[str, Array]]:
    """Each element of an array along the path, with a name such as `x[2,1]`."""
    for at in np.ndindex(values.shape[1:]):
        yield f"{name}[{','.join(str(i + 1) for i in at)}]" if at else name, values[:, *at]


def _write_npz(solution: Solution, file: IO[bytes]) -> None:
    """A JSON description under `solution`, in which each array is the name of another entry."""
    arrays: dict[str, Any] = {}

    def stored(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            arrays[path] = value
            return {"array": path}
        if isinstance(value, Deferred):
            return stored(value.function, path)
        if isinstance(value, StateFunction):
            if not hasattr(value, "kind"):  # it solves anew at each call, so there is no table to save
                return None
            return {"function": value.kind, "fields": stored(_fields(value), path)}
        if isinstance(value, Mapping):
            return {
                "mapping": {
                    key: stored(item, f"{path}.{key}" if str(key).isidentifier() else f"{path}.{k}")
                    for k, (key, item) in enumerate(value.items())
                }
            }
        if isinstance(value, list | tuple):
            return [stored(item, f"{path}.{k}") for k, item in enumerate(value)]
        return value

    description = {name: stored(value, name) for name, value in _fields(solution).items()}
    np.savez(file, format_version=FORMAT_VERSION, solution=json.dumps(description), **arrays)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


_WRITERS = {".csv": _write_csv, ".json": _write_json, ".npz": _write_npz}


def load_solution(path: str | PathLike[str]) -> Solution:
    """Read what `solution.save("….npz")` wrote."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if arrays["format_version"] > FORMAT_VERSION:
                raise ProblemError(f"'{path}' was saved by a later release of ocdsl; upgrade to read it")
            fields = {
                name: _restored(item, arrays) for name, item in json.loads(str(arrays["solution"])).items()
            }
        fields.update(notes=tuple(fields["notes"]), states=tuple(fields["states"]))
        return Solution(**fields)
    except OSError as error:
        raise ProblemError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise ProblemError(f"'{path}' is not a solution that ocdsl saved as .npz, or it is damaged") from None


def _restored(value: Any, arrays: Mapping[str, Any]) -> Any:
    match value:
        case {"array": name}:
            return arrays[name][()]
        case {"function": kind, "fields": fields}:
            return _function_kinds()[kind](**_restored(fields, arrays))
        case {"mapping": items}:
            return {key: _restored(item, arrays) for key, item in items.items()}
        case list():
            return [_restored(item, arrays) for item in value]
    return value


def _function_kinds() -> dict[str, type[StateFunction]]:
    from ocdsl.results import beliefs, formulas, policies, tables

    classes = [
        c
        for c in (vars(beliefs) | vars(formulas) | vars(policies) | vars(tables)).values()
        if isinstance(c, type) and issubclass(c, StateFunction)
    ]
    return {c.kind: c for c in classes if hasattr(c, "kind")}
