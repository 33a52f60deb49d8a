import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from ocdsl_codegen import compile_kernel
from ocdsl_codegen.targets.c import print_c
from ocdsl_codegen.targets.numpy import evaluate

STRICT_C = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1", "-shared", "-fPIC"]


def run_c(kernel, tasks, arguments, folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = folder / f"{len(list(folder.iterdir()))}.so"
    command = ["gcc", *STRICT_C, "-x", "c", "-", "-o", library, "-lm"]
    built = subprocess.run(command, input=print_c(kernel), text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    values = []
    for argument in kernel.arguments:
        given = argument.bind(arguments)
        if argument.kind == "scalar":
            values.append(np.ctypeslib.as_ctypes_type(argument.type)(given))
        elif argument.kind == "scratch":
            values += [np.empty(given * kernel.lanes, argument.type).ctypes, given]
        else:
            values += [given.ctypes, given.size]
    function = getattr(ctypes.CDLL(str(library)), kernel.name)
    for task in range(tasks):
        function(task, *values)


@pytest.fixture(params=["numba", "numpy", "c"])
def run(request, tmp_path):
    """Launches a kernel on one of the back ends."""
    return {
        "numba": lambda kernel, tasks, arguments: compile_kernel(kernel)(tasks, arguments),
        "numpy": evaluate,
        "c": lambda kernel, tasks, arguments: run_c(kernel, tasks, arguments, tmp_path),
    }[request.param]


@pytest.fixture
def lanes(request):
    """The evaluator is quick only on wide blocks."""
    return 4096 if request.node.callspec.params["run"] == "numpy" else 16
