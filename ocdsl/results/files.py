"""Solutions as JSON, CSV and `.npz`. Only `.npz` holds everything, and it needs no pickle."""

import csv
import io
import json
import math
import os
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.results import archive
from ocdsl.results.solution import Solution

Writer = Callable[[IO[bytes]], object]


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
    if not os.path.isdir(target.parent):
        raise ProblemError(f"cannot write '{target}': there is no folder '{target.parent}'")
    if os.path.isdir(target):
        raise ProblemError(f"cannot write '{target}': it is a folder")
    if not os.access(target.parent, os.W_OK):
        raise ProblemError(f"cannot write '{target}': the folder '{target.parent}' is read-only")
    return target


def write_atomically(path: Path, write: Writer) -> None:
    """Whatever goes wrong, an earlier file of that name stays whole."""
    write_together({path: write})


def write_together(writers: Mapping[Path, Writer]) -> None:
    """No file is replaced until all are on the disk."""
    from ocdsl_codegen.interrupts import uninterrupted

    drafts: dict[Path, Path] = {}
    with uninterrupted(even_to_exit=True):
        try:
            for path, write in writers.items():
                if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
                    with path.open("wb") as file:
                        write(file)
                    continue
                draft = drafts[path] = Path(os.path.realpath(path)).with_name(f".ocdsl-{os.urandom(6).hex()}")
                with draft.open("xb", buffering=0) as raw:
                    with open(raw.fileno(), "wb", closefd=False) as file:  # a writer may close this one
                        write(file)
                    os.fsync(raw.fileno())
                with suppress(OSError):
                    shutil.copymode(path, draft)
            for path, draft in drafts.items():
                draft.replace(os.path.realpath(path))
        except OSError as error:
            raise ProblemError(f"cannot write '{path}': {error.strerror or error}") from None
        finally:
            for draft in drafts.values():
                with suppress(OSError):
                    draft.unlink()


def _write_json(solution: Solution, file: IO[bytes]) -> None:
    write_json(summary(solution), file)


def write_json(content: Mapping[str, Any], file: IO[bytes]) -> None:
    file.write(json.dumps(content, allow_nan=False).encode() + b"\n")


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
    np.savez(file, **archive.packed(solution))


_WRITERS = {".csv": _write_csv, ".json": _write_json, ".npz": _write_npz}


def load_solution(path: str | PathLike[str]) -> Solution:
    """Read what `solution.save("….npz")` wrote."""
    with opened_npz(path, "a solution that ocdsl saved as .npz") as arrays:
        return archive.unpacked(dict(arrays), str(path))


@contextmanager
def opened_npz(path: str | PathLike[str], what: str, free: int = 2**26) -> Iterator[Mapping[str, Any]]:
    """Within, any failure is put down to the file. Beyond `free` bytes, it may not unpack a hundredfold."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            if size > max(free, 100 * os.fstat(file.fileno()).st_size):
                raise ProblemError(
                    f"'{path}' would unpack to {size / 1e6:,.0f} MB, over 100 times its size; "
                    "if you trust it, save it without compression"
                )
            yield arrays
    except ProblemError:
        raise
    except MemoryError:
        raise ProblemError(f"'{path}' needs more memory than there is, or it is damaged") from None
    except Exception as error:  # zipfile, zlib, NumPy and json each have several of their own
        if isinstance(error, OSError) and error.filename:
            raise ProblemError(f"cannot read '{path}': {error.strerror}") from None
        raise ProblemError(f"'{path}' is not {what}, or it is damaged") from None
