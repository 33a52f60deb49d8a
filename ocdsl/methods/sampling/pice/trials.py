"""Launching the learning kernel."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ocdsl.methods.sampling.devices import compiled_for, lanes_on
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.launches import Setting
from ocdsl.methods.sampling.pice.form import Form, Params
from ocdsl.methods.sampling.pice.kernel import CHUNK, LearningKernel
from ocdsl.methods.sampling.pice.sums import Sums
from ocdsl.methods.sampling.process import TINY, clock
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl_codegen import Rows

_STEP_WORK, _UNIT_WORK, _ROW_ENTRIES = 300, 60, 2**24
_FIRST_STREAM = 16  # the lower ones are the estimate's


class Trials:
    """Batches of paths on these times. `params` are all but the weights, which each batch is given."""

    def __init__(
        self,
        built: Diffusion,
        form: Form,
        setting: Setting,
        params: Params,
        times: Array,
        teacher: Sequence[Expr] | None = None,
    ) -> None:
        kernel = LearningKernel(built, form, teacher, setting.real, lanes_on(setting.device))
        self.setting, self.layout, self.lanes = setting, kernel.layout, kernel.kernel.lanes
        steps, self._spill = len(times) - 1, self.lanes * (kernel.noises + 2) * (form.cells > 1)
        # The operations for one path.
        self.work = steps * (_STEP_WORK + sum(4 * n * m + _UNIT_WORK * m for n, m in kernel.shapes))
        middles = (times[1:] + times[:-1]) / 2
        intervals = np.searchsorted(params[form.edges][1:-1], middles)
        changes = np.flatnonzero(np.diff(intervals, prepend=-1, append=-1))
        chunks = np.concatenate([np.arange(a, b, CHUNK) for a, b in pairwise(changes)])
        params = {**params, TINY: np.sqrt(np.finfo(setting.real).eps)}
        rows = Evaluator({**params, **clock(built.process.time, times[:-1], times[1:])})
        self._kernel = compiled_for(setting.device, kernel.kernel).given(
            kernel.lowering.arguments(Evaluator(params), rows)
            | {"chunks": np.append(chunks, steps), "intervals": intervals[chunks], "rates": self.layout.rates}
            | {"history": steps * kernel.record, "seed": setting.run.seed}
        )

    def __call__(
        self,
        weights: Sequence[Array],
        starts: Array,
        samples: int,
        batch: int,
        *,
        tempering: float,
        reach: Array,
        curved: bool,
    ) -> Sums:
        """Each number `batch` has noise of its own. The samples are rounded up to whole blocks."""
        blocks = math.ceil(samples / len(starts) / self.lanes)
        each = self._kernel.share(blocks, self.work * self.lanes, groups=len(starts))[0]
        each = min(each, max(1, _ROW_ENTRIES // (self.layout.width * len(starts))))
        rates = np.append(self.layout.rates, np.full(self.layout.width - len(self.layout.rates), tempering))
        arguments = {f"weights {n}": w for n, w in enumerate(weights)}
        arguments |= {f"transpose {n}": w[0, 1:].T for n, w in enumerate(weights)}
        arguments |= {
            "spill": np.zeros(len(starts) * each * self._spill),
            "reach": reach.clip(max=1e30),
        }
        arguments["starts"] = np.repeat(starts, each, axis=0)
        numbers = {"stream": _FIRST_STREAM + batch, "tempering": tempering, "curved": curved}
        numbers["blocks"] = math.ceil(blocks / each)
        table, threads = Rows("sums", len(starts), rates[None]), self.setting.threads
        rows = self._kernel.summed(len(starts) * each, arguments | numbers, table, threads, rows=["sums"])
        return self.layout.merged(rows, tempering)
