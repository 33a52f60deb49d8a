"""Kernels that run one after another, again and again, on arrays that change in place."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ocdsl_codegen.gpu.driver import driver
from ocdsl_codegen.gpu.launch import OnGpu
from ocdsl_codegen.gpu.memory import Mirror
from ocdsl_codegen.launch import Compiled


def chained(
    stages: Sequence[tuple[Compiled | OnGpu, int]],
    arguments: Mapping[str, Any],
    shared: Collection[str],
    editions: Mapping[str, int],
    threads: int | None = None,
) -> Callable[[], None]:
    """A call that launches each kernel with its number of tasks, and allocates nothing.

    Between calls the host may read and write the `shared` arrays. It may write another if it then changes
    that array's entry in `editions`. The rest are the kernels' own.
    """
    if on_gpu := [(kernel, tasks) for kernel, tasks in stages if isinstance(kernel, OnGpu)]:
        return _GpuChain(on_gpu, arguments, shared, editions)
    launches = [k.prepared(tasks, arguments, threads) for k, tasks in stages if isinstance(k, Compiled)]

    def run() -> None:
        for launch in launches:
            launch()

    return run


class _GpuChain:
    def __init__(
        self,
        stages: Sequence[tuple[OnGpu, int]],
        arguments: Mapping[str, Any],
        shared: Collection[str],
        editions: Mapping[str, int],
    ) -> None:
        bounds = [kernel.bound(arguments) for kernel, _ in stages]
        arrays = {name: a for bound in bounds for name, a in bound.items() if isinstance(a, np.ndarray)}
        self._shared = Mirror({}, {name: arrays.pop(name) for name in shared})
        self._own = {name: Mirror({name: array}, {}) for name, array in arrays.items()}
        self._editions, self._sent, spans = editions, dict(editions), dict(self._shared.spans)
        for mirror in self._own.values():
            mirror.send()
            spans |= mirror.spans
        driver().wait()
        self._launches = [k.ready(tasks, b | spans) for (k, tasks), b in zip(stages, bounds, strict=True)]

    def __call__(self) -> None:
        for name, edition in self._editions.items():
            if edition != self._sent[name]:
                self._own[name].send()
                self._sent[name] = edition
        self._shared.send()
        for launch in self._launches:
            launch()
        self._shared.fetch()
