"""From a kernel to machine code, through numba and the cache."""

import hashlib
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache as memoised
from types import ModuleType
from typing import Any

from ocdsl_codegen import cache
from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.launch import Compiled
from ocdsl_codegen.targets.numba import print_numba
from ocdsl_codegen.values import Type

_SYMBOL = "KERNEL_BODY"
_loaded: dict[str, Any] = {}
_lock = threading.Lock()

compilations: list[str] = []
"""The names of the kernels that this process has compiled, rather than found in a cache."""


@memoised
def _processor() -> tuple[str, ...]:
    """The triple, name and features that numba compiles for."""
    from numba.core.registry import cpu_target

    return tuple(cpu_target.target_context.codegen().magic_tuple())


def vector_lanes(type: Type) -> int:
    """How many numbers of this type the processor's widest vector holds."""
    features = _processor()[2].split(",")
    return (64 if "+avx512f" in features else 32 if "+avx" in features else 16) // type.itemsize


def compile_kernel(kernel: Kernel) -> Compiled:
    """The kernel, ready to launch. It is compiled only if neither this process nor the disk has it."""
    return compile_source(kernel.name, print_numba(kernel, _SYMBOL), kernel.arguments, kernel.lanes)


def compile_source(name: str, printed: str, arguments: Sequence[Argument], lanes: int) -> Compiled:
    """From what was printed for a kernel, here or on another machine."""
    key, source = _keyed(name, printed)
    with _lock:
        if key not in _loaded:
            _loaded[key] = _load(key, source) or _compile(key, source, name)
    entry: Callable[..., bool] = _loaded[key].entry_point
    return Compiled(arguments, lanes, entry, printed)


def assembly(kernel: Kernel) -> str:
    """The kernel's machine code as text."""
    return str(_jit(*_keyed(kernel.name, print_numba(kernel, _SYMBOL))).library.get_asm_str())


def _keyed(name: str, source: str) -> tuple[str, str]:
    """A name that covers all that the machine code depends on, and the module's source."""
    import llvmlite
    import numba
    import numpy

    versions = (sys.version, numba.__version__, llvmlite.__version__, numpy.__version__)
    digest = hashlib.sha256(repr((source, versions, _processor(), numba.config.OPT)).encode()).hexdigest()
    key = f"{name}_{digest[:32]}"
    return key, source.replace(f"@{_SYMBOL}(", f"@{key}(").replace(f'"{_SYMBOL}"', f'"{key}"')


def _module(key: str, source: str) -> ModuleType:
    """numba finds a compiled function's globals by importing its module."""
    module = sys.modules[key] = ModuleType(key)
    exec(compile(source, key, "exec"), module.__dict__)
    return module


def _jit(key: str, source: str) -> Any:
    module = _module(key, source)
    module.run.compile(module.SIGNATURE)
    return module.run.overloads[module.SIGNATURE]


# numba's own cache has no checksum, crashes on a damaged file and needs a writable folder. These two
# functions save and restore a function by the calls that it uses.


def _compile(key: str, source: str, name: str) -> Any:
    from numba.core.serialize import dumps

    result = _jit(key, source)
    compilations.append(name)
    cache.write(key, dumps(result._reduce()))
    return result


def _load(key: str, source: str) -> Any:
    from numba.core.compiler import CompileResult
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target

    payload = cache.read(key)
    if payload is None:
        return None
    _module(key, source)
    with global_compiler_lock:
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))
