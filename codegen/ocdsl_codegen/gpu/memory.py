"""Arrays on the GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from ocdsl_codegen.gpu.driver import driver

_ALIGNMENT = 128


@dataclass(frozen=True)
class Span:
    address: int
    size: int  # entries
    memory: Any  # which is freed with its last span


def workspace(size: int, itemsize: int, *, cleared: bool = False) -> Span:
    memory = driver().memory(size * itemsize)
    if cleared:
        driver().clear(memory.ptr, size * itemsize)
    return Span(memory.ptr, size, memory)


class Mirror:
    """Flat host arrays with twins on the GPU. They lie side by side, so that one copy moves them all."""

    def __init__(self, inputs: Mapping[str, NDArray[Any]], outputs: Mapping[str, NDArray[Any]]) -> None:
        arrays, self._driver = {**inputs, **outputs}, driver()
        starts = [0, *accumulate(-(-a.nbytes // _ALIGNMENT) * _ALIGNMENT for a in arrays.values())]
        self._size, self._returned = starts[-1], starts[len(inputs)]
        memory, staging = self._driver.memory(self._size), self._driver.pinned(self._size)
        self._device, self._host = memory.ptr, staging.ctypes.data
        places = list(zip(arrays.items(), starts, strict=False))
        self.spans = {name: Span(memory.ptr + start, a.size, memory) for (name, a), start in places}
        self._pairs = [(a, staging[start : start + a.nbytes].view(a.dtype)) for (_, a), start in places]
        self._outputs = self._pairs[len(inputs) :]

    def send(self) -> None:
        """The copy goes on in the background; wait before sending again."""
        for array, staged in self._pairs:
            staged[:] = array
        self._driver.send(self._device, self._host, self._size)

    def fetch(self) -> None:
        """The outputs, once all that was launched has finished."""
        first = self._returned
        self._driver.fetch(self._device + first, self._host + first, self._size - first)
        self._driver.wait()
        for array, staged in self._outputs:
            array[:] = staged
