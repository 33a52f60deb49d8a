"""Running on a Dask cluster. The work is cut up as on one machine, so the answer is the same."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ocdsl.model.errors import ProblemError
from ocdsl_codegen import Argument, Compiled
from ocdsl_codegen.compiler import compile_source
from ocdsl_codegen.launch import Crew, crew

_PATIENCE = 10  # seconds, for a scheduler to answer


@contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """A `distributed.Client` as it is, or one for an address or a cluster, which is closed afterwards."""
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise ProblemError("a cluster needs Dask; install ocdsl with its extra 'cluster'") from None
    with ExitStack() as stack:
        client = cluster
        if not isinstance(cluster, distributed.Client):
            if not ((isinstance(cluster, str) and cluster) or hasattr(cluster, "scheduler_address")):
                raise ProblemError(f"the cluster cannot be {cluster!r}; give a Dask client or an address")
            try:
                client = stack.enter_context(
                    distributed.Client(cluster, timeout=_PATIENCE, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                raise ProblemError(f"cannot reach a Dask scheduler at '{cluster}': {error}") from None
        try:
            yield client
        except distributed.KilledWorker:
            raise ProblemError("one piece of work killed several workers; they may lack memory") from None
        except distributed.client.FutureCancelledError as error:
            raise ProblemError(f"the cluster dropped the work: {error}") from None


def slots(client: Any) -> int:
    """How many things it can do at once."""
    return max(1, sum(client.nthreads().values()))


@contextmanager
def spreading(client: Any) -> Iterator[None]:
    """Within this, the tasks of rollouts run on the workers."""
    token = crew.set(Crew(partial(_launch, client), slots(client)))
    try:
        yield
    finally:
        crew.reset(token)


def _launch(client: Any, kernel: Compiled, tasks: int, bound: list[Any], rows: list[int]) -> None:
    """Each piece carries all that it needs, so Dask can run it again if its worker dies."""
    arguments = [replace(argument, kernel=None) for argument in kernel.arguments]  # type: ignore[arg-type]
    values = [value.size if a.kind == "output" else value for a, value in zip(arguments, bound, strict=True)]
    # A partial hides the arguments from Dask, which would search them for futures.
    job = partial(_piece, kernel.source, arguments, kernel.lanes, values, rows, tasks)
    edges = np.linspace(0, tasks, min(tasks, slots(client)) + 1).astype(int).tolist()
    pieces = client.gather(client.map(job, edges[:-1], edges[1:], pure=False))
    for place, parts in zip(rows, zip(*pieces, strict=True), strict=True):
        bound[place][:] = np.concatenate(parts, axis=None)


def _piece(
    source: str,
    arguments: Sequence[Argument],
    lanes: int,
    values: list[Any],
    rows: list[int],
    tasks: int,
    first: int,
    last: int,
) -> list[Any]:
    """On a worker: these tasks' rows. An output comes as its size."""
    bound = [
        np.zeros(value, a.type) if a.kind == "output" else value
        for a, value in zip(arguments, values, strict=True)
    ]
    compile_source("kernel_piece", source, arguments, lanes).launch(last, bound, 1, first)
    return [bound[place].reshape(tasks, -1)[first:last] for place in rows]
