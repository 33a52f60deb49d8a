"""From a kernel, or a plain function, to machine code, through numba and the cache."""

import hashlib
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as memoised
from types import ModuleType
from typing import Any, TypeVar, cast

from ocdsl_codegen import cache
from ocdsl_codegen.interrupts import uninterrupted
from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.launch import Compiled
from ocdsl_codegen.targets.numba import print_numba
from ocdsl_codegen.values import Type

_Function = TypeVar("_Function", bound=Callable[..., Any])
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
            with uninterrupted():  # LLVM calls back into Python, where an exception would be lost
                _loaded[key] = _load(key, source) or _compile(key, source, name)
    entry: Callable[..., bool] = _loaded[key].entry_point
    return Compiled(arguments, lanes, entry, printed)


def assembly(kernel: Kernel) -> str:
    """The kernel's machine code as text."""
    return str(_jit(*_keyed(kernel.name, print_numba(kernel, _SYMBOL))).library.get_asm_str())


def _key(name: str, *texts: str) -> str:
    """A name that covers all that the machine code depends on."""
    import llvmlite
    import numba
    import numpy

    versions = (sys.version, numba.__version__, llvmlite.__version__, numpy.__version__)
    digest = hashlib.sha256(repr((texts, versions, _processor(), numba.config.OPT)).encode()).hexdigest()
    return f"{name}_{digest[:32]}"


def _keyed(name: str, source: str) -> tuple[str, str]:
    """A kernel's key, and its module's source."""
    key = _key(name, source)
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


def _compile(key: str, source: str, name: str) -> Any:
    result = _jit(key, source)
    compilations.append(name)
    _store(key, result)
    return result


def _load(key: str, source: str) -> Any:
    payload = cache.read(key)
    if payload is None:
        return None
    _module(key, source)
    return _restored(payload)


# numba's own cache has no checksum, crashes on a damaged file and needs a writable folder. What follows
# saves and restores a function by the calls that it uses.


def _store(key: str, result: Any) -> None:
    from numba.core.serialize import dumps

    cache.write(key, dumps(result._reduce()))


def _restored(payload: bytes) -> Any:
    from numba.core.compiler import CompileResult
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target

    with global_compiler_lock:
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def compile_function(function: _Function, **flags: Any) -> _Function:
    """numba's `njit`, with the kernels' cache. That watches only the function's own file for changes."""
    from numba import njit

    dispatcher = njit(function, nogil=True, error_model="numpy", **flags)
    dispatcher._cache = _Overloads(function)
    dispatcher.compile = uninterrupted()(dispatcher.compile)
    return cast(_Function, dispatcher)


@dataclass(frozen=True)
class _Overloads:
    """What a numba dispatcher asks of its cache."""

    function: Callable[..., Any]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        payload = cache.read(self._key(signature))
        return None if payload is None else _restored(payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        compilations.append(self.function.__name__)
        _store(self._key(signature), result)

    def _key(self, signature: Any) -> str:
        source = inspect.getsource(sys.modules[self.function.__module__])
        return _key(self.function.__name__, source, str(signature))
