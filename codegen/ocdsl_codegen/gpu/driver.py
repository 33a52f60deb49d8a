"""All that is asked of CuPy: compiling, memory, copies and launches, on its current device and stream."""

import hashlib
from functools import cache as memoised
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocdsl_codegen import cache
from ocdsl_codegen.targets.cuda import WARP

OPTIONS = ("--std=c++17",)
_INSTALL = (
    "`pip install 'ocdsl[cuda12]'` or `pip install 'ocdsl[cuda13]'`, as `nvidia-smi` shows CUDA 12 or 13"
)


class NoGpu(Exception):
    """Its message says what is missing, and how to get it."""


class Driver:
    def __init__(self) -> None:
        try:
            import cupy
            import cupyx
        except ImportError as error:
            cause = "" if error.name == "cupy" else f", which does not load ({_first_line(error)})"
            raise NoGpu(f"CuPy{cause}: {_INSTALL}") from None
        self._cuda, self._runtime, self._pinned = cupy.cuda, cupy.cuda.runtime, cupyx.empty_pinned
        try:
            capability = cupy.cuda.Device().compute_capability
        except RuntimeError as error:
            raise NoGpu(
                f"an NVIDIA GPU, and CuPy finds none ({_first_line(error)}): install NVIDIA's driver, "
                "and check that `nvidia-smi` lists the card"
            ) from None
        try:
            self._target = (capability, cupy.cuda.nvrtc.getVersion())
        except (ImportError, OSError, RuntimeError) as error:
            raise NoGpu(f"NVIDIA's compiler NVRTC ({_first_line(error)}): {_INSTALL}") from None
        self._functions: dict[str, Any] = {}

    def function(self, name: str, source: str) -> Any:
        key = f"{name}_{hashlib.sha256(repr((source, OPTIONS, self._target)).encode()).hexdigest()[:32]}"
        if key not in self._functions:
            if (binary := cache.read(key)) is None:
                # `RawKernel` would flush subnormal numbers to zero, whatever the options.
                binary = self._cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]
                cache.write(key, binary)
            module = self._cuda.Module()
            module.load(binary)
            self._functions[key] = module.get_function(name)
        return self._functions[key]

    def launch(self, function: Any, values: tuple[np.generic, ...], warps: int) -> None:
        """It does not wait for the kernel."""
        function((int(warps),), (WARP,), values)

    def memory(self, size: int) -> Any:
        """Bytes on the GPU, from the address `ptr`, for as long as the result is kept."""
        return self._cuda.alloc(int(size))

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Bytes on the host that the GPU can reach."""
        array: NDArray[np.uint8] = self._pinned(size, np.uint8)
        return array

    def clear(self, device: int, size: int) -> None:
        self._runtime.memsetAsync(device, 0, size, self._stream())

    def send(self, device: int, host: int, size: int) -> None:
        self._runtime.memcpyAsync(device, host, size, self._runtime.memcpyHostToDevice, self._stream())

    def fetch(self, device: int, host: int, size: int) -> None:
        self._runtime.memcpyAsync(host, device, size, self._runtime.memcpyDeviceToHost, self._stream())

    def wait(self) -> None:
        self._runtime.streamSynchronize(self._stream())

    def _stream(self) -> int:
        stream: int = self._cuda.get_current_stream().ptr
        return stream


@memoised
def driver() -> Driver:
    """Raises NoGpu."""
    return Driver()


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)
