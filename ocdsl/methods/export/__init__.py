"""`generate`: a problem as numba, C or CUDA source that runs without ocdsl."""

import keyword
from collections.abc import Mapping
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from ocdsl.methods import driver
from ocdsl.methods.export import usage
from ocdsl.methods.export.contents import program
from ocdsl.methods.export.subject import Machine
from ocdsl.methods.method import Method
from ocdsl.methods.sampling.mppi import MPPI, PlanOptions
from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.model import Model
from ocdsl.results.files import destination, write_together
from ocdsl.results.solution import Solution
from ocdsl_codegen.targets.cuda import WARP
from ocdsl_codegen.targets.standalone.c99 import CFiles
from ocdsl_codegen.targets.standalone.cuda import CudaFiles
from ocdsl_codegen.targets.standalone.python import print_python
from ocdsl_codegen.targets.standalone.scalar import ascii_name

_SUFFIXES = {"numba": ".py", "c": ".c", "cuda": ".cu"}
_C_BLOCK = 256  # bytes of one register, over a block's lanes
_CUDA_TASKS = 4096


def generate(
    model: Model, target: str, path: Path, solution: Solution | None, options: Mapping[str, Any]
) -> list[Path]:
    """Writes the source, and for C and CUDA its header. The options are those of MPPI as a controller."""
    if target not in _SUFFIXES:
        raise ProblemError(
            f"there is no target {target!r}; {suggestion(str(target), _SUFFIXES, 'give numba, c or cuda')}"
        )
    path = destination(
        path if path.suffix or not path.name else path.with_suffix(_SUFFIXES[target]), [_SUFFIXES[target]]
    )
    if not model.states:
        raise ProblemError("there is no code to generate for a problem without states")
    if options.keys() & {"threads", "device", "seed"}:
        raise ProblemError(
            "generated code takes its threads and seeds from its caller, and its device from the target"
        )
    method: Method[Any] = MPPI
    settings, _ = driver.configured(model, replace(method, options=PlanOptions), options, 0)
    settings, real = replace(settings, device="cpu"), np.dtype(settings.precision)
    machine = {
        "numba": Machine(real),
        "c": Machine(real, _C_BLOCK // real.itemsize),
        "cuda": Machine(real, WARP, _CUDA_TASKS),
    }[target]
    made = program(model, solution, settings, machine)
    entries, name = [entry.name for entry in made.entries], ascii_name(path.stem, "model")
    if target == "numba":
        importable = path.stem.isidentifier() and not keyword.iskeyword(path.stem)
        texts = {path: print_python(made, usage.python(path.stem if importable else "model", entries))}
    else:
        name = path.stem if path.stem.isidentifier() and path.stem.isascii() else name
        files = (CudaFiles if target == "cuda" else CFiles)(made, name)
        header = files.header(usage.c(name, entries, cuda=target == "cuda"))
        texts = {path: files.source(header), path.with_suffix(".h"): header}
    write_together({file: methodcaller("write", text.encode()) for file, text in texts.items()})
    return list(texts)
