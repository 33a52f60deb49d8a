"""Loops over an Mdp's arrays. They are plain Python, which numba compiles once a problem is large enough."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ocdsl_codegen.compiler import compile_function
from ocdsl_codegen.launch import available_threads, pool

_LEAST_PART = 20_000  # in states
Function = TypeVar("Function", bound=Callable[..., Any])
Integers = NDArray[np.integer]
Flags = NDArray[np.bool_]


def quick(function: Function, small: bool) -> Function:
    return function if small else _compiled(function)


def in_parts(loop: Callable[..., None], count: int, *arguments: Any) -> None:
    """Runs a loop, whose last two arguments bound its range, on threads."""
    parts = min(available_threads(), 1 + count // _LEAST_PART)
    ends = [count * k // parts for k in range(parts + 1)]
    others = [pool().submit(_compiled(loop), *arguments, *pair) for pair in pairwise(ends[1:])]
    _compiled(loop)(*arguments, *ends[:2])
    for other in others:
        other.result()


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    return compile_function(function, fastmath={"contract", "reassoc"})
